"""Pairs, triplets and quadruplets of raw rows, as checked examples and row numbers into them."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxml._inputs import arrays, frames, labels, sparse
from jaxml._inputs.sparse import SparseRows
from jaxml._model.kernel import PRECOMPUTED
from jaxml._model.metric import rows_for
from jaxml._runtime.jit import jit
from jaxml._runtime.numerics import segment_sum
from jaxml._runtime.padding import joined, padded_batch, trim
from jaxml._runtime.placement import gather_shards, take_rows
from jaxml._runtime.types import AnyArray
from jaxml._space import examples as _examples
from jaxml._space import samples
from jaxml._space.examples import Examples
from jaxml._space.thresholds import Compared
from jaxml.typing import Features, Labels, Numbers, Rows

_PAIRS_OF_A_KIND = 256


class Tuples(NamedTuple):
    examples: Examples
    members: tuple[np.ndarray, ...]
    """For each place in a tuple, the row of each tuple's member."""
    same: AnyArray | None
    weights: AnyArray
    """They sum to 1."""


def stack(named: Mapping[str, object], features: Features | None = None) -> Any:
    """The arrays' rows, one array after another. Concrete sparse ones stay so, if `features` can take them."""
    features = features if sparse.can_stack(list(named.values())) else None
    (first_name, first), *_ = checked = [
        (name, gather_shards(rows_for(features, x, name))) for name, x in named.items()
    ]
    for name, x in checked:
        arrays.same_length(first, first_name, x, name)
        arrays.same_layout(first, first_name, x, name)
    if isinstance(first, SparseRows):
        return sparse.stacked([x for _, x in checked])
    return joined([x.reshape(first.shape) for _, x in checked])


def _compared(members: tuple[np.ndarray, ...], same: AnyArray | None, weights: AnyArray) -> Compared:
    """A sample of each kind of pair. A triplet or quadruplet is a same pair, and then a different one."""
    if same is None:
        same, weights = np.arange(2 * len(weights)) < len(weights), joined([weights, weights])
        members = np.append(members[0], members[0 if len(members) == 3 else 2]), np.append(members[1], members[-1])
    drawn = [samples.scattered(len(same), _PAIRS_OF_A_KIND, kind) for kind in (same, ~same)]
    shares = [take_rows(weights * kind, pairs) for kind, pairs in zip((same, ~same), drawn, strict=True)]
    index, _, weights = padded_batch(joined(drawn), None, joined(shares))
    return Compared(joined(take_rows(members, index)), take_rows(same, index), weights)


@jit()
def _totals(place: Array, _: None, weights: Array) -> Array:
    return segment_sum(weights, place, len(place))


def check(
    named: Mapping[str, Rows],
    flags: Labels | None = None,
    sample_weight: Numbers | None = None,
    both_kinds: bool = True,
    names: frames.Names | None = None,
    **shared: Any,
) -> Tuples:
    """Row i of each array is tuple i. Pairs come with `flags`, which most learners need to be of `both_kinds`."""
    if isinstance(shared.get("kernel"), str) and shared["kernel"] == PRECOMPUTED:
        raise ValueError(
            "Rows of kernel values do not say which column is their own, so tuples take a precomputed kernel as "
            "features=kpca.fit(gram, kernel='precomputed', rank=len(gram)).metric, with standardize=False."
        )
    named, columns = frames.together(dict(named))
    x, sides = stack(named, shared.get("features")), list(named)
    m = len(x) // len(sides)
    same = labels.same_flags(flags, range(m), sides[0]) if len(sides) == 2 else None
    weights, valid = arrays.sample_weights(sample_weight, np.empty((m, 0), x.dtype), sides[0])
    weights = np.ones(m) if weights is None else weights
    kept = np.arange(m) if (kept := arrays.rows_to_keep(x, weights)) is None else kept
    origin = (kept + m * np.arange(len(sides))[:, None]).ravel()
    if len(kept) < m:
        x, (same, weights) = take_rows(x, origin), take_rows((same, weights), kept)
    place = np.arange(len(x), dtype=np.int32)
    row_weights = None if sample_weight is None else joined([weights] * len(sides))
    if shared.get("kernel") is not None and (distinct := sparse.distinct_rows(x)) is not None:
        # Tuples usually share their points, and a kernel's cost is cubic in the number of points.
        first, place = distinct
        x, origin = take_rows(x, first), origin[first]
        row_weights = (
            np.bincount(place)
            if row_weights is None
            else trim(_totals(*padded_batch(place, None, row_weights)), len(x))
        )
    with arrays.naming_rows(lambda row: f"row {origin[row] % m} of {sides[origin[row] // m]}"):
        examples = _examples.check(x, sample_weight=row_weights, names=names or columns, **shared)
    valid = valid & examples.valid & (same is None or not both_kinds or labels.require_both_kinds(same, weights > 0))
    weights = arrays.cast(weights / weights.sum(), examples.x.dtype)
    members = tuple(place.reshape(len(sides), -1))
    examples = dataclasses.replace(examples, valid=valid, compared=_compared(members, same, weights))
    return Tuples(examples, members, same, weights)
