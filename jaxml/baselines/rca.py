"""Relevant component analysis."""

from typing import Unpack

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxml import learn
from jaxml._inputs import arrays, settings
from jaxml._model.result import Fit
from jaxml._runtime.jit import jit
from jaxml._runtime.numerics import dot, eigh
from jaxml._runtime.placement import gather_shards
from jaxml._runtime.tracing import broadcasting
from jaxml._space import tuples
from jaxml._space.space import space_of, with_same_pairs
from jaxml.baselines import _scatter
from jaxml.baselines._options import LabelOptions, TupleOptions, for_the_space
from jaxml.typing import Labels, Rows

__all__ = ["fit", "fit_pairs"]


@jit("largest", "reduced")
def _whiten(data: _scatter.Groups, largest: int, reduced: bool) -> tuple[Array, Array]:
    residuals, _, counts = data.residuals()
    weights = data.weights * (counts > 1)  # A row that is alone in its group says nothing of the spread within groups.
    within = dot(residuals.T * weights, residuals) / weights.sum()
    operator = data.whitener(within)
    if reduced:
        z = dot(data.x, operator)
        operator = dot(operator, eigh(dot(z.T * data.weights, z))[1])
    return operator, (operator * dot(within, operator)).sum(axis=0)


@broadcasting()
def fit(
    x: Rows, y: Labels, *, key: Array | None = None, rank: int | None = None, lam: ArrayLike = 0.1,
    **options: Unpack[LabelOptions],
) -> Fit:  # fmt: skip
    """Whiten by the covariance C within groups: M = C⁻¹.

    Args:
        y: This gives each row's class, or its group of rows known to be alike (a chunklet). Use `unlabeled` to mark
            rows in no group.
        rank: This many directions are kept: those with the largest ratio of total to within-group variance. By default
            all are.
        lam: This share of its mean eigenvalue is added to the diagonal of C. The paper uses 0.
        **options: These are the keywords of `learn.space` except `targets`.

    Returns:
        A `Fit` whose `objective` is the variance left within groups.

    Examples:
        >>> import jax
        >>> x = [[0.0, 0.0], [0.1, 5.0], [0.0, 2.0], [1.0, 0.1], [1.1, 4.9], [1.1, 3.0]]
        >>> distances = fit(x, [0, 0, 0, 1, 1, 1], key=jax.random.key(0)).metric.distance(x[0], x)
        >>> bool(distances[2] < distances[3])
        True

    References:
        Bar-Hillel, Hertz, Shental and Weinshall, Learning Distance Functions using Equivalence Relations, ICML 2003.
    """
    space = with_same_pairs(learn.space(x, y, key=key, **for_the_space(options, LabelOptions)))
    assert space.codes is not None
    return _scatter.fit(_whiten, space, gather_shards(space.codes), rank, lam)


def fit_pairs(
    xa: Rows, xb: Rows, same: Labels, *, key: Array | None = None, rank: int | None = None, lam: float = 0.1,
    **options: Unpack[TupleOptions],
) -> Fit:  # fmt: skip
    """Learn an RCA metric from a list of pairs. The other arguments are those of `fit`.

    Rows that are linked by a chain of same pairs form a group. Different pairs are not used.

    Args:
        xa: Row i is the first member of pair i.
        xb: Row i is the second member of pair i.
        same: Entry i says whether pair i is a same pair, as a boolean, 1 / 0 or +1 / -1.

    Returns:
        A `Fit`.

    Examples:
        >>> xa, xb = [[0.0, 0.0], [0.0, 0.0]], [[0.1, 5.0], [1.0, 0.1]]
        >>> fit_pairs(xa, xb, [1, -1]).metric.distance(xa, xb).argmin().item()
        0
    """
    from scipy.sparse import coo_array, csgraph

    pairs = tuples.check({"xa": xa, "xb": xb}, same, key=key, both_kinds=False, **for_the_space(options, TupleOptions))
    space = space_of(pairs.examples)
    settings.require_eager("rca.fit_pairs", space, pairs.same)
    if pairs.same is None or not pairs.same.any():
        raise ValueError("same has no same pair, and RCA learns from those alone.")
    first, place = arrays.distinct_rows(np.asarray(pairs.examples.x)[: len(space)])
    left, right = (place[side[pairs.same]] for side in pairs.members)
    links = coo_array((np.ones(len(left)), (left, right)), shape=(len(first),) * 2)
    # A row counts once however many pairs it is in, so only one of its copies keeps a weight: their mean.
    weights, shares = np.asarray(space.weights, float), np.zeros(len(space))
    shares[first] = np.bincount(place, weights) / np.bincount(place) / weights[first]
    return _scatter.fit(
        _whiten, space, csgraph.connected_components(links, directed=False)[1][place], rank, lam, shares
    )
