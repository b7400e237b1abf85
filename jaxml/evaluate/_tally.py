"""Counting same and different pairs at each distance."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxml import distances
from jaxml._runtime.blocks import map_rows
from jaxml._runtime.compilation import compiled
from jaxml._runtime.numerics import FEW_COLUMNS, dot, typical_row
from jaxml._runtime.padding import pad_rows, size_for
from jaxml._runtime.progress import bar
from jaxml._runtime.tracing import to_device, under_transform

# Up to this many rows, every distinct distance is its own level.
_EXACT_ROWS = 2048
_TILE = 1024
# A float32's leading bits order it, so they make bins 2⁻¹⁴ wide in relative terms over 64 octaves.
_DROPPED_BITS = 9
_BINS = 2**20


class Tally(NamedTuple):
    levels: Any
    """Distances, ascending. A bin's level is its lower edge."""
    same: Any
    different: Any


def of_listed(values: np.ndarray, same: np.ndarray) -> Tally:
    levels, place = np.unique(values, return_inverse=True)
    return Tally(levels, *(np.bincount(place[kind], minlength=len(levels)) for kind in (same, ~same)))


def _squared_differences(gallery: Array, rows: Array) -> Array:
    return jnp.sum((rows[:, None] - gallery) ** 2, axis=-1)


def _of_few(z: Any, codes: np.ndarray) -> Tally:
    z, later = np.asarray(z), ~np.tri(len(z), dtype=bool)
    squares = map_rows(_squared_differences, pad_rows(z, size_for(z)), z, width=z.size, least=256)[:, : len(z)]
    tally = of_listed(squares[later], (codes[:, None] == codes)[later])
    return tally._replace(levels=np.sqrt(tally.levels))


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32) >> _DROPPED_BITS


@compiled()
def _frame(z: Array) -> tuple[Array, Array]:
    """The origin and the lowest bin. Unlike a mean, this origin keeps integers and their ties exact."""
    radii = jnp.sum((z - typical_row(z)) ** 2, axis=1)
    # Wild rows share the top bin, rather than take the bins from all the rest.
    usual = jnp.exp(jnp.log(radii).mean(where=(radii > 0) & (radii < jnp.inf)))
    return typical_row(z), jnp.maximum(_bits(4.1 * jnp.fmin(radii.max(), 2.0**32 * usual)) - _BINS + 1, 0)


@compiled(any_order=True)
def _count_strip(z: Array, codes: Array, n: Array, frame: tuple[Array, Array], strip: Array) -> Array:
    """A histogram of the pairs from one tile of rows to all later rows."""
    size, (origin, lowest) = min(_TILE, len(z)), frame

    def tile(index: Array) -> tuple[Array, ...]:
        start = jnp.minimum(index * size, len(z) - size)
        rows = start + jnp.arange(size)
        return (*(lax.dynamic_slice_in_dim(each, start, size) for each in (z, codes)), rows, rows >= index * size)

    a, a_codes, a_rows, a_fresh = tile(strip)

    def add(index: Array, counts: Array) -> Array:
        b, b_codes, b_rows, b_fresh = tile(index)
        left, right = a - origin, b - origin
        products = dot(2 * left, right.T)
        squares = (left**2).sum(axis=1)[:, None] + (right**2).sum(axis=1) - products
        squares = distances.squared_euclidean(a, b) if z.shape[1] <= FEW_COLUMNS else squares
        levels = jnp.maximum(jnp.clip(_bits(squares) - lowest, 0, _BINS - 1), jnp.isnan(squares) * (_BINS - 1))
        bins = 2 * levels + (a_codes[:, None] != b_codes)
        counted = (a_rows[:, None] < b_rows) & a_fresh[:, None] & b_fresh & (b_rows < n)
        return counts.at[jnp.where(counted, bins, 2 * _BINS).ravel()].add(1, mode="promise_in_bounds")

    counts = lax.fori_loop(strip, -(-len(z) // size), add, jnp.zeros(2 * _BINS + 1, jnp.uint32))
    return counts[:-1].reshape(-1, 2)


def of_labelled(z: Any, codes: Any, progress: bool | None) -> Tally:
    """Every unordered pair of rows. Under a transformation, only the counts are filled in."""
    n, strips = len(z), -(-len(z) // _TILE)
    if under_transform(z, codes):
        z = lax.stop_gradient(z)
        frame = _frame(z)

        def add(strip: Array, total: Array) -> Array:
            return total + _count_strip(z, codes, n, frame, strip)

        return Tally(None, *lax.fori_loop(0, strips, add, jnp.zeros((_BINS, 2), jnp.float32)).T)
    if len(z) <= _EXACT_ROWS:
        return _of_few(z, np.asarray(codes))
    z, codes = to_device(pad_rows((z, codes), size_for(z)))
    frame, counts = _frame(z), np.zeros((_BINS, 2), np.int64)
    for strip in bar("pairs", progress, range(strips)):
        counts += np.asarray(_count_strip(z, codes, n, frame, strip))
    used = np.flatnonzero(counts[:, 0] | counts[:, 1])
    edges = ((used + int(frame[1])).astype(np.int32) << _DROPPED_BITS).view(np.float32)
    return Tally(np.sqrt(np.where(used == 0, 0, edges)), *counts[used].T)
