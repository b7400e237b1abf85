"""Exact nearest neighbours in blocks. Ties go to the earlier gallery row.

A matrix product shortlists candidates, and true differences rank them.
A query whose shortlist rounding could have spoiled is searched again by differences alone.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxml import distances
from jaxml._inputs import settings
from jaxml._runtime.blocks import map_rows, with_settings
from jaxml._runtime.compilation import compiled
from jaxml._runtime.functions import Function
from jaxml._runtime.limits import require_memory
from jaxml._runtime.numerics import FEW_COLUMNS, dot, typical_row
from jaxml._runtime.padding import pad_rows, pad_weights, size_for, trim
from jaxml._runtime.tracing import namespace, varying_like
from jaxml._runtime.types import AnyArray

# XLA's CPU `max` is several times faster than its `top_k`, so whole groups are ruled out first.
_GROUP = 64
_SPARE = 2
# In a gallery of so few numbers, a shortlist takes longer to compile than it saves.
_TINY = 2**12
_UNROLLED_COLUMNS = 32
# A square must be this many times its rounding error.
_SAFE_DIGITS = 1000
# A block has up to so many queries to keep its product efficient, if their shortlists stay within so many numbers.
_EFFICIENT_QUERIES, _SHORTLISTED = 64, 2**23


class _Gallery(NamedTuple):
    points: Array
    allowed: Array
    codes: Array | None
    same: Array | None
    centre: Array
    scorer: Array
    """Columns (2g, -‖g‖²): a query's product with them orders the gallery by closeness."""


def _largest(scores: Array, k: int) -> tuple[Array, Array]:
    # Without a barrier, slicing the result turns `top_k` into a full sort. Each output needs its own, because
    # one barrier around both makes XLA abort the process when the rows are sharded.
    values, index = lax.top_k(scores, k)
    return lax.optimization_barrier(values), lax.optimization_barrier(index)


def _smallest(values: Array, index: Array, k: int) -> tuple[Array, Array]:
    if k == 1:
        # A GPU may compute a fused expression twice, with different rounding, so that nothing equals its minimum.
        values = lax.optimization_barrier(values)
        least = values.min(axis=-1, keepdims=True)
        return least, jnp.where(values == least, index, jnp.iinfo(index.dtype).max).min(axis=-1, keepdims=True)
    values, index = lax.sort((values, index), num_keys=2)
    return values[..., :k], index[..., :k]


def _first_smallest(values: Array, k: int) -> tuple[Array, Array]:
    if k == 1:
        return values.min(axis=-1, keepdims=True), values.argmin(axis=-1, keepdims=True).astype(jnp.int32)
    flip = (
        jnp.negative if jnp.issubdtype(values.dtype, jnp.floating) else jnp.invert
    )  # Unsigned values have no negative.
    flipped, index = _largest(flip(values), k)
    return flip(flipped), index


def squares_by_differences(a: Array, b: Array) -> Array:
    """With few columns, adding them one by one lets XLA vectorise over the rows of `b`."""
    if a.shape[1] > _UNROLLED_COLUMNS:
        return jnp.sum((a[:, None] - b) ** 2, axis=-1)
    columns = lax.optimization_barrier(b.T)
    return functools.reduce(jnp.add, ((a[:, i, None] - columns[i]) ** 2 for i in range(a.shape[1])))


def _scores(gallery: _Gallery, queries: Array) -> tuple[Array, Array]:
    """For each query q, ‖q‖² - d² to every row, and ‖q‖²."""
    if queries.shape[1] <= FEW_COLUMNS:
        squares = distances.squared_euclidean(queries, gallery.points).astype(jnp.float32)
        return jnp.where(gallery.allowed, -squares, -jnp.inf), jnp.zeros(len(queries), jnp.float32)
    centred = (queries - gallery.centre).astype(jnp.float32)
    norms = jnp.sum(centred**2, axis=1)
    return dot(jnp.pad(centred, ((0, 0), (0, 1)), constant_values=1), gallery.scorer), norms


def _rounding(gallery: _Gallery, norms: Array, last: Array) -> Array:
    """How far off the score can be for a row within squared distance `last`."""
    root, reach = gallery.points.shape[1] ** 0.5, jnp.sqrt(norms) + jnp.sqrt(last)
    return 2 * (2 + root) * jnp.finfo(jnp.float32).eps * reach**2


def _shortlist(scores: Array, size: int) -> tuple[Array, Array]:
    """The `size` best columns of each row, and the best score among the rest."""
    if 2 * (size + 1) * _GROUP > scores.shape[1]:
        best, index = _largest(scores, size + 1)
        return index[:, :size], best[:, size]
    grouped = scores.reshape(len(scores), -1, _GROUP)
    maxima, groups = _largest(grouped.max(axis=2), size + 1)
    members = jnp.take_along_axis(grouped, groups[:, :size, None], axis=1, mode="promise_in_bounds")
    best, place = _largest(members.reshape(len(scores), -1), size + 1)
    place = place[:, :size]
    index = jnp.take_along_axis(groups, place // _GROUP, axis=1) * _GROUP + place % _GROUP
    return index, jnp.maximum(maxima[:, size], best[:, size])


def _search_block(
    k: int, gallery: _Gallery, queries: Array, excluded: Array | None, wanted: Array | None
) -> tuple[Array, Array]:
    points, columns = gallery.points, jnp.arange(len(gallery.points), dtype=jnp.int32)

    def eligible(row: Array, index: Array) -> Array:
        allowed = gallery.allowed[index] if excluded is None else gallery.allowed[index] & (index != excluded[row])
        if wanted is None or gallery.codes is None:
            return allowed
        return allowed & ((gallery.codes[index] == wanted[row]) == gallery.same)

    def true_distances(row: Array, index: Array) -> Array:
        return jnp.where(eligible(row, index), jnp.sum((points[index] - queries[row]) ** 2, axis=-1), jnp.inf)

    rows = jnp.arange(len(queries))
    if points.size <= _TINY or 2 * k > len(points):  # A shortlist would rule out too few rows to pay.
        squares = squares_by_differences(queries, points)
        return _first_smallest(jnp.where(eligible(rows[:, None], columns), squares, jnp.inf), k)
    scores, norms = _scores(gallery, queries)
    if wanted is not None:
        scores = jnp.where((gallery.codes == wanted[:, None]) == gallery.same, scores, -jnp.inf)
    # An excluded row is usually the best candidate, and is dropped only after shortlisting.
    index, rest = _shortlist(scores, k + _SPARE + (excluded is not None))
    found = _smallest(jax.vmap(true_distances)(rows, index), index, k)
    last = found[0][:, -1]
    doubtful = ~(norms - rest > last + _rounding(gallery, norms, last))

    def search_again(carry: tuple[Array, tuple[Array, Array]]) -> tuple[Array, tuple[Array, Array]]:
        doubtful, found = carry
        row = jnp.argmax(doubtful)
        squares = jnp.sum((points - queries[row]) ** 2, axis=-1)
        values, index = _first_smallest(jnp.where(eligible(row, columns), squares, jnp.inf), k)
        return doubtful.at[row].set(False), (found[0].at[row].set(values), found[1].at[row].set(index))

    start = varying_like((doubtful, found), gallery, queries, excluded, wanted)
    return lax.while_loop(lambda carry: carry[0].any(), search_again, start)[1]


def require_room(gallery: AnyArray, queries: int) -> None:
    n, d = gallery.shape
    need = (4 * n + queries) * d * gallery.dtype.itemsize
    require_memory(need, f"A search among {n} × {d} rows", "Reduce the columns, or pass a sample of the rows.")


def nearest(
    queries: AnyArray,
    gallery: AnyArray,
    k: int,
    excluded: AnyArray | None = None,
    allowed: AnyArray | None = None,
    classes: tuple[AnyArray, AnyArray, bool] | None = None,
) -> tuple[Array, Array]:
    """The squared distances and indices of each query's `k` nearest gallery rows, nearest first.

    Query i never gets row `excluded[i]`, nor any row that is not `allowed`. With `classes`, the
    codes of queries and gallery and a flag, it gets only rows of its own class, or only others.
    Where too few rows are left, the distance is infinite. The distances carry no derivative.
    """
    count, n = len(queries), len(gallery)
    require_room(gallery, count)
    size = size_for(queries, gallery, excluded, allowed, classes)
    room = size_for(gallery, queries, excluded, allowed, classes)
    if classes is not None:
        classes = pad_rows(classes[0], size), pad_rows(classes[1], room), classes[2]
    queries, excluded = pad_rows((queries, excluded), size)
    allowed = pad_weights(allowed, n, room, bool)
    return trim(_nearest(queries, pad_rows(gallery, room), k, excluded, allowed, classes, n), count)


@compiled(("k",), any_order=True)
def _nearest(
    queries: Array,
    gallery: Array,
    k: int,
    excluded: Array | None,
    allowed: Array,
    classes: tuple[Array, Array, Array] | None,
    n: Array,
) -> tuple[Array, Array]:
    queries, gallery = lax.stop_gradient((queries, gallery))
    least = k + _SPARE + 2
    padding = 0 if gallery.size <= _TINY else -(-max(len(gallery), least) // _GROUP) * _GROUP - len(gallery)
    allowed, centre = jnp.pad(allowed, (0, padding)), typical_row(gallery)
    gallery = jnp.pad(gallery, ((0, padding), (0, 0))) if padding else jnp.asarray(gallery)
    centred = jnp.where(allowed[:, None], gallery - centre, 0).astype(jnp.float32)
    penalty = jnp.where(allowed, -jnp.sum(centred**2, axis=1), jnp.finfo(jnp.float32).min / 4)
    wanted, codes, same = classes or (None, None, None)
    codes = None if codes is None else jnp.pad(codes, (0, padding))
    shared = _Gallery(gallery, allowed, codes, same, centre, jnp.vstack([2 * centred.T, penalty]))
    shortlisted = k * gallery.shape[1]
    width, fewest = max(len(gallery), shortlisted), max(min(_SHORTLISTED // shortlisted, _EFFICIENT_QUERIES), 1)
    block = with_settings(_search_block, (k,))
    squares, index = map_rows(block, shared, queries, excluded, wanted, width=width, least=fewest)
    return squares, jnp.minimum(index, n - 1)


def accurate_squares(a: Array, b: Array, counted: Array) -> Array:
    """Squared distances by a product or, if rounding could spoil any of those that are `counted`, by differences."""
    if a.shape[1] <= FEW_COLUMNS:
        return distances.squared_euclidean(a, b)
    left, right = a - typical_row(b), b - typical_row(b)
    norms = (left**2).sum(axis=1)[:, None] + (right**2).sum(axis=1)
    squares = jnp.maximum(norms - dot(2 * left, right.T), 0)
    doubtful = (counted & (squares < _SAFE_DIGITS * jnp.finfo(a.dtype).eps * norms)).any()
    return lax.cond(doubtful, lambda: jnp.sum((a[:, None] - b) ** 2, axis=-1), lambda: squares)


def _dissimilar_block(
    k: int, shared: tuple[Function, Array, Array | None], queries: Array, excluded: Array | None
) -> tuple[Array, Array]:
    dissimilarity, gallery, allowed = shared
    values = jnp.asarray(dissimilarity(queries, gallery))
    if values.shape != (len(queries), len(gallery)):
        raise ValueError(f"dissimilarity must return shape {(len(queries), len(gallery))}, got {values.shape}.")
    values = values.astype(jnp.int32) if values.dtype == bool else values
    if allowed is not None:
        values = values if excluded is None else jnp.where(jnp.arange(len(gallery)) == excluded[:, None], 0, values)
        columns = jnp.broadcast_to(jnp.arange(len(gallery), dtype=jnp.int32), values.shape)
        barred = jnp.broadcast_to(~allowed, values.shape) | (
            False if excluded is None else columns == excluded[:, None]
        )
        values = jnp.where(allowed, values, 0)
        least, index = (each[:, :k] for each in lax.sort((barred, values, columns), num_keys=2)[1:])
    elif excluded is None:
        least, index = _first_smallest(values, k)
    else:
        # No value could mark the excluded row, since others may be infinite too. So it is moved to the end.
        own = jnp.arange(len(gallery)) == excluded[:, None]
        values = jnp.where(own, 0, values)
        least, index = _first_smallest(values, min(k + 1, len(gallery)))
        order = jnp.argsort(index == excluded[:, None], axis=1, stable=True)[:, :k]
        least, index = (jnp.take_along_axis(each, order, axis=1) for each in (least, index))
    if jnp.issubdtype(values.dtype, jnp.floating):
        # Whether a NaN is ranked first or last depends on its sign bit, so it could go unseen.
        least = jnp.where(jnp.isnan(values).any(axis=1, keepdims=True), jnp.nan, least)
    return least, index


def least_dissimilar(
    queries: AnyArray,
    gallery: AnyArray,
    k: int,
    excluded: AnyArray | None,
    dissimilarity: Function,
    allowed: AnyArray | None = None,
) -> tuple[Array, Array]:
    """Like `nearest`, under any function from two sets of rows to a matrix.

    A NaN in that matrix raises an error. Under a trace, it makes all the values of its query NaN.
    """
    shared = (dissimilarity, gallery, allowed)
    block = with_settings(_dissimilar_block, (k,))
    values, index = map_rows(block, shared, queries, excluded, width=len(gallery), least=256)
    settings.require(~namespace(values).isnan(values).any(), "dissimilarity returned NaN.")
    return values, index
