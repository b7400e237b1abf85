"""Exact nearest neighbours in blocks. Ties go to the earlier gallery row.

A float32 matrix product shortlists candidates and true differences rank them. A query whose
shortlist rounding could have spoiled is searched again by differences alone.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxml import distances
from jaxml._runtime.blocks import map_rows
from jaxml._runtime.compilation import compiled
from jaxml._runtime.numerics import dot

# XLA's CPU `max` is several times faster than its `top_k`, so whole groups are ruled out first.
_GROUP = 64
_SPARE = 2
_FEW_COLUMNS = 4


class _Gallery(NamedTuple):
    points: Array
    allowed: Array
    codes: Any
    same: Any
    centre: Array
    scorer: Array
    """Columns (2g, -‖g‖²): a query's product with them orders the gallery by closeness."""


def _largest(scores: Array, k: int) -> tuple[Array, Array]:
    # Without the barrier, slicing the result turns `top_k` into a full sort.
    return lax.optimization_barrier(lax.top_k(scores, k))


def _smallest(values: Array, index: Array, k: int) -> tuple[Array, Array]:
    if k == 1:
        least = values.min(axis=-1, keepdims=True)
        return least, jnp.where(values == least, index, jnp.iinfo(index.dtype).max).min(axis=-1, keepdims=True)
    values, index = lax.sort((values, index), num_keys=2)
    return values[..., :k], index[..., :k]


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

    def eligible(row: Any, index: Array) -> Array:
        allowed = gallery.allowed[index] if excluded is None else gallery.allowed[index] & (index != excluded[row])
        return allowed if wanted is None else allowed & ((gallery.codes[index] == wanted[row]) == gallery.same)

    def true_distances(row: Array, index: Array) -> Array:
        return jnp.where(eligible(row, index), jnp.sum((points[index] - queries[row]) ** 2, axis=-1), jnp.inf)

    rows = jnp.arange(len(queries))
    if points.shape[1] <= _FEW_COLUMNS:
        squares = distances.squared_euclidean(queries, points).astype(jnp.float32)
        scores, norms = jnp.where(gallery.allowed, -squares, -jnp.inf), jnp.zeros(len(queries), jnp.float32)
    else:
        centred = (queries - gallery.centre).astype(jnp.float32)
        scores, norms = (
            dot(jnp.pad(centred, ((0, 0), (0, 1)), constant_values=1), gallery.scorer),
            jnp.sum(centred**2, axis=1),
        )
    if wanted is not None:
        scores = jnp.where((gallery.codes == wanted[:, None]) == gallery.same, scores, -jnp.inf)
    # An excluded row is usually the best candidate, and is dropped only after shortlisting.
    index, rest = _shortlist(scores, k + _SPARE + (excluded is not None))
    found = _smallest(jax.vmap(true_distances)(rows, index), index, k)
    last = found[0][:, -1]
    rounding = (2 + points.shape[1] ** 0.5) * jnp.finfo(jnp.float32).eps * (jnp.sqrt(norms) + jnp.sqrt(last)) ** 2
    doubtful = ~(norms - rest > last + 2 * rounding)

    def search_again(carry: tuple[Array, tuple[Array, Array]]) -> tuple[Array, tuple[Array, Array]]:
        doubtful, found = carry
        row = jnp.argmax(doubtful)
        squares = jnp.sum((points - queries[row]) ** 2, axis=-1)
        squares = jnp.where(eligible(row, columns), squares, jnp.inf)
        if k == 1:
            values, index = _smallest(squares, columns, 1)
        else:
            negated, index = _largest(-squares, k)
            values = -negated
        return doubtful.at[row].set(False), (found[0].at[row].set(values), found[1].at[row].set(index))

    return lax.while_loop(lambda carry: carry[0].any(), search_again, (doubtful, found))[1]


@functools.cache
def _with_k(function: Callable[..., Any], k: int) -> Callable[..., Any]:
    """One object for each k, since the compiled code is cached by it."""
    return functools.partial(function, k)


@compiled("k")
def nearest(
    queries: Array,
    gallery: Array,
    k: int,
    excluded: Array | None = None,
    allowed: Array | None = None,
    classes: tuple[Array, Array, bool] | None = None,
) -> tuple[Array, Array]:
    """The squared distances and indices of each query's `k` nearest gallery rows, nearest first.

    Query i never gets row `excluded[i]`, nor any row that is not `allowed`. With `classes`, the
    codes of queries and gallery and a flag, it gets only rows of its own class, or only others.
    Where too few rows are left, the distance is infinite.
    """
    queries, gallery = lax.stop_gradient((queries, gallery))
    n = len(gallery)
    padding = -(-max(n, k + _SPARE + 2) // _GROUP) * _GROUP - n
    allowed = jnp.pad(jnp.ones(n, bool) if allowed is None else allowed, (0, padding))
    centre = gallery.mean(axis=0)
    gallery = jnp.pad(gallery, ((0, padding), (0, 0)), mode="edge")
    centred = (gallery - centre).astype(jnp.float32)
    penalty = jnp.where(allowed, -jnp.sum(centred**2, axis=1), jnp.finfo(jnp.float32).min / 4)
    wanted, codes, same = classes or (None, None, None)
    shared = _Gallery(
        gallery,
        allowed,
        None if codes is None else jnp.pad(codes, (0, padding)),
        same,
        centre,
        jnp.vstack([2 * centred.T, penalty]),
    )
    width = max(len(gallery), k * gallery.shape[1])
    squares, index = map_rows(_with_k(_search_block, k), shared, queries, excluded, wanted, width=width, least=64)
    return squares, jnp.minimum(index, n - 1)


def _dissimilar_block(k: int, shared: tuple[Any, Array], queries: Array, excluded: Any) -> tuple[Array, Array]:
    dissimilarity, gallery = shared
    values = jnp.asarray(dissimilarity(queries, gallery))
    if values.shape != (len(queries), len(gallery)):
        raise ValueError(f"dissimilarity must return shape {(len(queries), len(gallery))}, got {values.shape}.")
    columns = jnp.arange(len(gallery), dtype=jnp.int32)
    if excluded is not None:
        values = jnp.where(columns == excluded[:, None], jnp.inf, values)
    if k == 1:
        return _smallest(values, columns, 1)
    negated, index = _largest(-values, k)
    return -negated, index


def least_dissimilar(queries: Any, gallery: Any, k: int, excluded: Any, dissimilarity: Any) -> tuple[Array, Array]:
    """Like `nearest`, under any function from two sets of rows to a matrix."""
    shared = (dissimilarity, gallery)
    return map_rows(_with_k(_dissimilar_block, k), shared, queries, excluded, width=len(gallery), least=256)
