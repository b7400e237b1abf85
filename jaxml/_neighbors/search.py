"""Exact nearest neighbours in blocks. Ties go to the earlier gallery row.

A matrix product shortlists candidates, and true differences rank them.
Where ties or rounding could have spoiled the shortlist, a query is searched again with a longer and more precise one,
and if that fails too, by differences alone.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxml import distances
from jaxml._inputs import settings
from jaxml._runtime.blocks import block_rows, map_rows, with_settings
from jaxml._runtime.functions import Function
from jaxml._runtime.jit import jit
from jaxml._runtime.limits import require_memory
from jaxml._runtime.numerics import FEW_COLUMNS, dot, typical_row
from jaxml._runtime.padding import padded_batch, trim
from jaxml._runtime.tracing import varying_like
from jaxml._runtime.types import AnyArray, Flag

# XLA's CPU `max` is several times faster than its `top_k`, so whole groups are ruled out first.
_GROUP = 64
_SPARE = 2
# Doubtful queries are searched again up to so many at a time, with so many spare candidates.
_ROUND, _LONG_SPARE = 24, 24
# In a search of fewer products, the longer shortlist takes longer to compile than it can save.
_LARGE = 2**30
# Doubtful queries are grouped within pools. A pool is as large as a block of rows of this width.
_POOL_WIDTH = 2**9
# In a gallery of so few numbers, a shortlist takes longer to compile than it saves.
_TINY = 2**12
_UNROLLED_COLUMNS = 32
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


class _Queries(NamedTuple):
    points: Array
    excluded: Array | None
    wanted: Array | None


class _Found(NamedTuple):
    squares: Array
    rows: Array
    doubtful: Array
    """Whether ties or rounding could have kept one of a query's nearest rows off its shortlist."""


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


def _scores(gallery: _Gallery, queries: Array) -> tuple[Array, Callable[[Array], Array]]:
    """Scores that order the gallery for each query, and the least that a row within a squared distance can get."""
    if queries.shape[1] <= FEW_COLUMNS:
        squares = distances.squared_euclidean(queries, gallery.points).astype(jnp.float32)
        return jnp.where(gallery.allowed, -squares, -jnp.inf), lambda last: -last - _rounding(queries) * last
    centred = (queries - gallery.centre).astype(jnp.float32)
    norms = jnp.sum(centred**2, axis=1)
    scores = dot(jnp.pad(centred, ((0, 0), (0, 1)), constant_values=1), gallery.scorer)
    return scores, lambda last: norms - last - _rounding(queries) * (jnp.sqrt(norms) + jnp.sqrt(last)) ** 2


def _scores_around(gallery: _Gallery, queries: Array, pivot: Array) -> tuple[Array, Callable[[Array], Array]]:
    """Like `_scores`, with an error that shrinks as a query q nears the `pivot` p.

    ‖q - g‖² = ‖g - p‖² - 2 (q - p)·(g - p) + ‖q - p‖², and only the first term is taken by differences.
    """
    steps, far = (queries - pivot).astype(jnp.float32), (pivot - gallery.centre).astype(jnp.float32)
    from_pivot = jnp.where(gallery.allowed, jnp.sum((gallery.points - pivot) ** 2, axis=1), jnp.inf)
    scores = dot(jnp.pad(steps, ((0, 0), (0, 1))), gallery.scorer) - from_pivot.astype(jnp.float32)
    norms = jnp.sum(steps**2, axis=1)

    def least(last: Array) -> Array:
        size = (jnp.sqrt(norms) + jnp.sqrt(last)) ** 2 + 4 * jnp.sqrt(norms * jnp.sum(far**2))
        return norms + 2 * jnp.sum(steps * far, axis=1) - last - _rounding(queries) * size

    return scores, least


def _rounding(rows: Array) -> float:
    """A bound on the error of a sum over the columns, relative to the size of its terms."""
    return 2 * (2 + rows.shape[1] ** 0.5) * float(jnp.finfo(jnp.float32).eps)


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


def _eligible(gallery: _Gallery, queries: _Queries, index: Array) -> Array:
    """Whether each query may find its row of `index`."""
    eligible = gallery.allowed[index]
    if queries.excluded is not None:
        eligible &= index != queries.excluded[:, None]
    if queries.wanted is not None and gallery.codes is not None:
        eligible &= (gallery.codes[index] == queries.wanted[:, None]) == gallery.same
    return eligible


def _from_table(k: int, gallery: _Gallery, queries: _Queries, squares: Array) -> _Found:
    columns = jnp.arange(len(gallery.points), dtype=jnp.int32)
    squares, index = _first_smallest(jnp.where(_eligible(gallery, queries, columns[None]), squares, jnp.inf), k)
    return _Found(squares, index, jnp.zeros(len(index), bool))


def _by_shortlist(
    k: int, spare: int, gallery: _Gallery, queries: _Queries, scores: Array, least: Callable[[Array], Array]
) -> _Found:
    if queries.wanted is not None:
        scores = jnp.where((gallery.codes == queries.wanted[:, None]) == gallery.same, scores, -jnp.inf)
    # An excluded row is usually the best candidate, and is dropped only after shortlisting.
    index, rest = _shortlist(scores, min(k + spare + (queries.excluded is not None), scores.shape[1] - 1))
    squares = jnp.sum((gallery.points[index] - queries.points[:, None]) ** 2, axis=-1)
    squares, index = _smallest(jnp.where(_eligible(gallery, queries, index), squares, jnp.inf), index, k)
    return _Found(squares, index, ~(rest < least(squares[:, -1])))


def _first_pass(k: int, size: int, gives_up: bool, gallery: _Gallery, queries: _Queries) -> _Found:
    """Search `size` queries at a time. A pass that `gives_up` leaves the rest in doubt once most so far are."""
    n = len(queries.points)
    if n <= size:
        return _by_shortlist(k, _SPARE, gallery, queries, *_scores(gallery, queries.points))

    def goes_on(carry: tuple[Array, _Found]) -> Array:
        start, found = carry
        return (start < n) & (not gives_up or 2 * jnp.sum(~found.doubtful) >= start)

    def next_block(carry: tuple[Array, _Found]) -> tuple[Array, _Found]:
        start, found = carry
        block = jax.tree.map(lambda each: lax.dynamic_slice_in_dim(each, start, size), queries)
        new = _by_shortlist(k, _SPARE, gallery, block, *_scores(gallery, block.points))
        return start + size, jax.tree.map(lambda a, b: lax.dynamic_update_slice_in_dim(a, b, start, 0), found, new)

    dtype = jnp.result_type(gallery.points, queries.points)
    nothing = _Found(jnp.zeros((n, k), dtype), jnp.zeros((n, k), jnp.int32), jnp.ones(n, bool))
    return lax.while_loop(goes_on, next_block, varying_like((jnp.int32(0), nothing), gallery, queries))[1]


def _revised(found: _Found, rows: Array, again: _Found) -> _Found:
    """`found`, with those of its `rows` replaced that a search `again` is sure of."""
    rows = jnp.where(again.doubtful, len(found.doubtful) + jnp.arange(len(rows)), rows)
    return jax.tree.map(lambda old, new: old.at[rows].set(new, mode="drop", unique_indices=True), found, again)


def _around_pivots(k: int, size: int, gallery: _Gallery, queries: _Queries, found: _Found) -> _Found:
    """Search again for the `size` doubtful queries nearest to one of them, and so on until each has had its turn."""

    def next_round(carry: tuple[Array, _Found]) -> tuple[Array, _Found]:
        waiting, found = carry
        pivot = queries.points[jnp.argmax(waiting)]
        apart = jnp.nan_to_num(jnp.sum((queries.points - pivot) ** 2, axis=1))
        rows = _first_smallest(jnp.where(waiting, apart, jnp.inf), size)[1]
        near = jax.tree.map(lambda each: each[rows], queries)
        again = _by_shortlist(k, _LONG_SPARE, gallery, near, *_scores_around(gallery, near.points, pivot))
        # A query may do better around a nearer pivot, but gets no further turn from a round that was mostly wasted.
        paid = 4 * jnp.sum(waiting[rows] & ~again.doubtful) >= size
        waiting = waiting.at[rows].set(waiting[rows] & again.doubtful & paid, unique_indices=True)
        return waiting, _revised(found, rows, again)

    start = varying_like((found.doubtful, found), gallery, queries)
    return lax.while_loop(lambda carry: carry[0].any(), next_round, start)[1]


def _by_differences(k: int, size: int, gallery: _Gallery, queries: _Queries, found: _Found) -> _Found:
    """Settle every doubtful query, `size` at a time."""

    def next_round(found: _Found) -> _Found:
        rows = _largest(found.doubtful.astype(jnp.float32), size)[1]
        some = jax.tree.map(lambda each: each[rows], queries)
        squares = jnp.sum((some.points[:, None] - gallery.points) ** 2, axis=-1)
        return _revised(found, rows, _from_table(k, gallery, some, squares))

    return lax.while_loop(lambda found: found.doubtful.any(), next_round, varying_like(found, gallery, queries))


def _small_search(k: int, gallery: _Gallery, *block: Array) -> _Found:
    return _from_table(k, gallery, _Queries(*block), squares_by_differences(block[0], gallery.points))


def _search_pool(k: int, width: int, fewest: int, gallery: _Gallery, *pool: Array) -> _Found:
    queries, n = _Queries(*pool), len(pool[0])
    size, large = block_rows(n, width, fewest), n * gallery.points.size >= _LARGE
    found = _first_pass(k, size, large, gallery, queries)
    if large:
        found = _around_pivots(k, min(size, _ROUND), gallery, queries, found)
    return _by_differences(k, min(size, _ROUND, block_rows(n, gallery.points.size, 1)), gallery, queries, found)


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
    wanted, codes, same = classes or (None, None, None)
    queries, (excluded, wanted), _ = padded_batch(queries, (excluded, wanted))
    gallery, codes, allowed = padded_batch(gallery, codes, np.ones(n, bool) if allowed is None else allowed)
    return trim(_nearest(queries, gallery, k, excluded, allowed, classes and (wanted, codes, same), n), count)


@jit("k", any_order=True)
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
    if gallery.size <= _TINY or 2 * k > len(gallery):  # A shortlist would rule out too few rows to pay.
        search = with_settings(_small_search, (k,))
    else:
        search, width = with_settings(_search_pool, (k, width, fewest)), _POOL_WIDTH
    squares, index, _ = map_rows(search, shared, queries, excluded, wanted, width=width, least=fewest)
    return squares, jnp.minimum(index, n - 1)


def dissimilarities(shared: tuple[Function, Array], queries: Array) -> Array:
    """The table of a user's function, from a block of queries to a gallery."""
    dissimilarity, gallery = shared
    values = jnp.asarray(dissimilarity(queries, gallery))
    if values.shape != (len(queries), len(gallery)):
        raise ValueError(f"dissimilarity must return shape {(len(queries), len(gallery))}, got {values.shape}.")
    return values.astype(jnp.int32) if values.dtype == bool else values


def _dissimilar_block(
    k: int, shared: tuple[Function, Array, Array | None], queries: Array, excluded: Array | None
) -> tuple[Array, Array]:
    dissimilarity, gallery, allowed = shared
    values = dissimilarities((dissimilarity, gallery), queries)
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
) -> tuple[Array, Array, Flag]:
    """Like `nearest`, under any function from two sets of rows to a matrix.

    A NaN in that matrix raises an error. Under a trace, it makes all the values of its query NaN, and the flag false.
    """
    shared = (dissimilarity, gallery, allowed)
    block = with_settings(_dissimilar_block, (k,))
    values, index = map_rows(block, shared, queries, excluded, width=len(gallery), least=256)
    return values, index, settings.require((values == values).all(), "dissimilarity returned NaN.")
