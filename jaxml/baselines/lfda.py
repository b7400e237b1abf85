"""Local Fisher discriminant analysis."""

from typing import Unpack

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxml import learn
from jaxml._inputs import settings
from jaxml._model.result import Fit
from jaxml._pairs.classes import ClassIndex
from jaxml._runtime.numerics import dot, eigh, nonzero, safe_sqrt
from jaxml._runtime.placement import gather_shards
from jaxml._runtime.tracing import broadcasting, namespace, to_host
from jaxml._runtime.types import AnyArray
from jaxml._space.space import is_linear, with_same_pairs
from jaxml._space.starts import check_rank
from jaxml.baselines._options import LabelOptions, for_the_space
from jaxml.baselines._scatter import Scatter
from jaxml.typing import Labels, Rows

__all__ = ["fit"]

_BLOCK_NUMBERS = 2**22


def _pulls(x: AnyArray, codes: AnyArray, weights: AnyArray, k: int) -> AnyArray:
    """Σⱼ wᵢ wⱼ Aᵢⱼ (xᵢ - xⱼ) over the classmates j of each row i, in blocks. The rows are centred on their classes."""
    xp, norms, size = namespace(x, codes, weights), (x**2).sum(axis=1), max(_BLOCK_NUMBERS // len(x), 1)
    blocks, k = [slice(start, start + size) for start in range(0, len(x), size)], min(k, len(x))

    def table(rows: slice) -> tuple[AnyArray, AnyArray]:
        squares = xp.maximum(norms[rows, None] + norms - 2 * dot(x[rows], x.T), 0)
        return squares, (codes[rows, None] == codes) & (weights > 0)

    def kth_square(rows: slice) -> AnyArray:
        # Copies of a row do not count, or k of them would cut it off from its class.
        squares, mates = table(rows)
        distinct = mates & (squares > max(16 * np.finfo(x.dtype).eps, 1e-12) * norms[rows, None])
        squares = xp.where(distinct, squares, (squares * mates).max(axis=1, keepdims=True))
        return xp.partition(squares, k - 1, axis=1)[:, k - 1].copy()  # A view would keep every block alive.

    def pulls(rows: slice) -> AnyArray:
        squares, mates = table(rows)
        links = mates * weights[rows, None] * weights * xp.exp(-squares / nonzero(reach[rows, None] * reach))
        return links.sum(axis=1)[:, None] * x[rows] - dot(links, x)

    reach = safe_sqrt(xp.concatenate([kth_square(rows) for rows in blocks]))
    return xp.concatenate([pulls(rows) for rows in blocks])


def _pulls_by_class(x: AnyArray, codes: AnyArray, weights: AnyArray, k: int) -> AnyArray:
    """Run `_pulls` one class at a time, which skips the pairs across classes. That is not possible when traced."""
    if namespace(x, codes, weights) is not np:
        return _pulls(x, codes, weights, k)
    classes = ClassIndex.of(codes)
    pulls = [_pulls(x[rows], codes[rows], weights[rows], k) for rows in classes.members()]
    return np.concatenate(pulls)[np.argsort(classes.order)]


@broadcasting()
def fit(
    x: Rows, y: Labels, *, key: Array | None = None, rank: int | None = None, k: int = 7,
    lam: ArrayLike | None = None, **options: Unpack[LabelOptions],
) -> Fit:  # fmt: skip
    """Find Fisher's discriminant directions, with each same-class pair weighted by its affinity exp(-d² / σᵢσⱼ).

    Each direction has unit local scatter within classes, and is then weighted by the root of its eigenvalue.

    Args:
        rank: This many directions are kept. By default all are.
        k: The local scale σᵢ is the distance from row i to its k-th nearest classmate, not counting its duplicates.
        lam: This share of its mean eigenvalue is added to the diagonal of the within-class scatter. The default is
            0.001, or 0.1 with a kernel.
        **options: These are the keywords of `learn.space` except `targets`.

    Returns:
        A `Fit` whose `objective` is minus the sum of the eigenvalues kept.

    Examples:
        >>> import jax
        >>> x = [[0.0, 0.0], [0.1, 5.0], [0.0, 2.0], [1.0, 0.1], [1.1, 4.9], [1.1, 3.0]]
        >>> distances = fit(x, [0, 0, 0, 1, 1, 1], key=jax.random.key(0)).metric.distance(x[0], x)
        >>> bool(distances[2] < distances[3])
        True

    References:
        Sugiyama, Dimensionality Reduction of Multimodal Labeled Data by
        Local Fisher Discriminant Analysis, JMLR 8, 2007.
    """
    k = settings.count(k, "k")
    space = with_same_pairs(learn.space(x, y, key=key, **for_the_space(options, LabelOptions)))
    if lam is None:
        lam = 1e-3 if is_linear(space) else 0.1
    data, codes = Scatter.of(space, lam), to_host(gather_shards(space.codes))
    assert codes is not None
    u, weights, n = data.x, data.weights, data.weights.sum()
    rank, columns = check_rank(rank, u.shape[1], space)
    residuals, masses, counts = data.about_groups(codes)
    pulls = _pulls_by_class(residuals, codes, weights, k)
    within = dot(residuals.T / nonzero(masses), pulls)
    # Pairs across classes weigh 1/n. They are all the pairs, less those within a class.
    across = dot(u.T * weights, u) - dot(residuals.T * (weights * masses * (counts > 1) / n), residuals)
    between, whitener = across + dot(residuals.T, pulls) / n - within, data.whitener(within / n)
    values, vectors = (each[..., :rank] for each in eigh(dot(whitener.T, dot(between, whitener)) / n))
    return data.fit(dot(whitener, vectors) * safe_sqrt(values), columns, -values.sum())
