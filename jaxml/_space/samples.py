"""Which rows stand for a training set when a width, a λ or a threshold is estimated."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxml._inputs import arrays
from jaxml._pairs.classes import ClassIndex
from jaxml._runtime.blocks import sample_index
from jaxml._runtime.jit import jit
from jaxml._runtime.padding import padded_batch
from jaxml._runtime.placement import gather_shards, take_rows
from jaxml._runtime.tracing import is_traced
from jaxml._runtime.types import AnyArray

SAMPLE_ROWS = 2048
_GROUP = 4
_LEAST_OUTSIDERS = 8


class Sample(NamedTuple):
    """Row numbers, and weights that sum to their count. Padding repeats the last number, at weight 0."""

    numbers: AnyArray
    weights: AnyArray


def of_rows(index: AnyArray, size: int, weights: AnyArray | None, dtype: DTypeLike) -> Sample:
    """The rows `index` of a set with these `weights`, as a sample of `size`."""
    own = np.ones(len(index), dtype) if weights is None else arrays.normalized(take_rows(weights, index))
    batch = padded_batch(index, None, own, size=size)
    return Sample(batch.x, batch.weights)


def draw(n: int, size: int, weights: AnyArray | None, dtype: DTypeLike, codes: AnyArray | None = None) -> Sample:
    """A sample of `size` rows out of n, or of all. With `codes`, it holds same and different pairs."""
    index = scattered(n, size, weights)
    if codes is not None and n > size and is_traced(weights, codes):
        counted = np.ones(n, bool) if weights is None else weights > 0
        index = _with_traced_pairs(index, ClassIndex.of(gather_shards(codes)), counted)
    elif codes is not None and n > size:
        index = with_pairs(np.asarray(index), np.asarray(gather_shards(codes)), weights)
    return of_rows(index, min(n, size), weights, dtype)


def scattered(n: int, size: int, weights: AnyArray | None) -> AnyArray:
    """At most `size` rows, none of weight 0. With traced weights, such rows only fill what is left.

    Traced weights give the same sample, unless some are 0 and more than `size` are not. NumPy's choice then
    depends on a count that is unknown while tracing, so the rows of weight 0 give way to other random ones.
    """
    if weights is not None and not is_traced(weights):
        counted = np.flatnonzero(weights)
        return counted[sample_index(len(counted), size)]
    usual = sample_index(n, size)
    if weights is None or n <= size:
        return usual
    spare = np.random.default_rng(0).permutation(np.setdiff1d(np.arange(n), usual))
    preferred = jnp.asarray(np.concatenate([usual, spare]), jnp.int32)
    return jnp.sort(preferred[jnp.argsort(weights[preferred] == 0, stable=True)[:size]])


@jit()
def _with_traced_pairs(index: Array, classes: ClassIndex, counted: Array) -> Array:
    """`with_pairs` for traced labels or weights. The other rows are runs of classmates, from the smallest class on."""
    codes, among, count = classes.first[index], counted[index], counted.sum()
    classmates = ((codes[:, None] == codes) & among).sum(axis=1) * among
    enough = (2 * (classmates > 1).sum() >= among.sum()) & (among.sum() - classmates.max() >= _LEAST_OUTSIDERS)
    sizes, places = classes.totals(counted.astype("int32")), jnp.arange(len(index))
    order, paired = jnp.lexsort((classes.first, sizes, sizes < 2, ~counted)), (counted & (sizes > 1)).sum()
    stride = jnp.maximum(jnp.maximum(paired, len(index)) // -(-len(index) // _GROUP), _GROUP)
    runs = order[places // _GROUP * stride + places % _GROUP]
    return jnp.where(enough | (count <= len(index)), index, runs.astype(index.dtype))


def with_pairs(index: np.ndarray, codes: np.ndarray, weights: AnyArray | None) -> np.ndarray:
    """`index`, or as many other rows if it has too few same or different pairs to speak for the set."""
    counted = np.arange(len(codes)) if weights is None else np.flatnonzero(weights)
    if len(index) == len(counted):
        return index
    sizes, sampled = np.bincount(codes if weights is None else codes[counted]), np.bincount(codes[index])
    if np.sum(sampled[codes[index]] > 1) < len(index) / 2 and sizes.max() > 1:
        index = _in_groups(counted, codes, sizes, len(index))
        sampled = np.bincount(codes[index])
    others = len(counted) - sizes[sampled.argmax()]
    if len(index) - sampled.max() < min(_LEAST_OUTSIDERS, others) < len(index) / 2:
        outsiders = counted[codes[counted] != sampled.argmax()]
        added = outsiders[sample_index(len(outsiders), _LEAST_OUTSIDERS)]
        index = np.concatenate([added, index[codes[index] == sampled.argmax()]])[: len(index)]
    return np.sort(index)


def _in_groups(counted: np.ndarray, codes: np.ndarray, sizes: np.ndarray, size: int) -> np.ndarray:
    """Small groups of classmates in random order, then the rows that have none."""
    random = np.random.default_rng(0)
    rows = random.permutation(counted)
    rows = rows[np.argsort(codes[rows], kind="stable")]
    starts = (np.cumsum(sizes) - sizes)[codes[rows]]
    groups = starts + (np.arange(len(rows)) - starts) // _GROUP * _GROUP
    return rows[np.argsort(random.random(len(rows))[groups] + (sizes[codes[rows]] < 2), kind="stable")[:size]]
