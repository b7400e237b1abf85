"""Counting same and different pairs at each distance."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxml._runtime.blocks import map_rows
from jaxml._runtime.jit import jit
from jaxml._runtime.numerics import safe_sqrt, typical_row
from jaxml._runtime.padding import joined, padded_batch
from jaxml._runtime.progress import bar
from jaxml._runtime.tracing import constant, in_float64, is_traced, to_device, under_transform, varying_like
from jaxml._runtime.types import AnyArray
from jaxml._squares import accurate_squares

T = TypeVar("T")

# Up to this many rows, every distinct distance is its own level.
_EXACT_ROWS = 2048
_TILE, _LEAST_LEVELS = 1024, 4096
# A float32's leading bits order it, so they make bins 2⁻¹⁴ wide in relative terms over 64 octaves.
_DROPPED_BITS = 9
_BINS = 2**20


class Tally(NamedTuple):
    """How many pairs of each kind lie at each distance.

    The last level may be repeated, with counts of 0. Under a trace, the number of distinct distances is not known.
    """

    levels: AnyArray
    """Distances, ascending. A bin's level is its lower edge."""
    same: AnyArray
    different: AnyArray


def scored(score: Callable[..., T], tally: Tally, *options: object) -> T:
    """`score(tally, *options)` for a core, whose counts are floats. Eagerly it runs in float64, at a shared size."""
    size = None if is_traced(tally) or len(tally.levels) > _LEAST_LEVELS else _LEAST_LEVELS
    levels, _, counts = padded_batch(tally.levels, None, joined([each[None] for each in tally[1:]]).T, size=size)
    return in_float64(score, Tally(levels, *counts.T.astype(float)), *options)


@jit(any_order=True)
def _of_listed_in_jax(values: Array, same: Array) -> Tally:
    order = jnp.argsort(constant(values))
    ordered, same, size = values[order], same[order], len(values)
    starts_level = jnp.append(True, ordered[1:] != ordered[:-1])
    level = jnp.cumsum(starts_level) - 1
    counts = (jnp.bincount(level, kind.astype(jnp.int32), length=size) for kind in (same, ~same))
    return Tally(ordered[jnp.flatnonzero(starts_level, size=size, fill_value=size - 1)], *counts)


def of_listed(values: AnyArray, same: AnyArray) -> Tally:
    if is_traced(values, same):
        return _of_listed_in_jax(values, same)
    # NumPy sorts much faster than XLA does on a CPU.
    (levels, place), same = np.unique(values, return_inverse=True), np.asarray(same)
    return Tally(levels, *(np.bincount(place[kind], minlength=len(levels)) for kind in (same, ~same)))


def _squared_differences(gallery: Array, rows: Array) -> Array:
    return jnp.sum((rows[:, None] - gallery) ** 2, axis=-1)


@jit(any_order=True)
def _of_few_in_jax(z: Array, codes: Array) -> Tally:
    n, squares = len(z), map_rows(_squared_differences, z, z, width=z.size, least=256)
    # Pairing each row with the next n / 2, around a circle, lists every pair once before it repeats any.
    rows, count = jnp.arange(n, dtype="int32"), n * (n - 1) // 2
    partners = (rows + rows[1 : n // 2 + 1, None]) % n
    tally = _of_listed_in_jax(squares[rows, partners].ravel()[:count], (codes == codes[partners]).ravel()[:count])
    return tally._replace(levels=safe_sqrt(tally.levels))


def _of_few(z: AnyArray, codes: AnyArray) -> Tally:
    if under_transform(z, codes):
        return _of_few_in_jax(z, codes)
    z, codes, later = np.asarray(z), np.asarray(codes), ~np.tri(len(z), dtype=bool)
    squares = map_rows(_squared_differences, padded_batch(z).x, z, width=z.size, least=256)[:, : len(z)]
    tally = of_listed(squares[later], (codes[:, None] == codes)[later])
    return tally._replace(levels=np.sqrt(tally.levels))


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32) >> _DROPPED_BITS


@jit()
def _lowest_bin(z: Array) -> Array:
    radii = jnp.sum((z - typical_row(z)) ** 2, axis=1)
    # Wild rows share the top bin, rather than take the bins from all the rest.
    usual = jnp.exp(jnp.log(radii).mean(where=(radii > 0) & (radii < jnp.inf)))
    return jnp.maximum(_bits(4.1 * jnp.fmin(radii.max(), 2.0**32 * usual)) - _BINS + 1, 0)


@jit(any_order=True)
def _count_strip(z: Array, codes: Array, n: Array, lowest: Array, strip: Array) -> Array:
    """A histogram of the pairs from one tile of rows to all later rows."""
    size = min(_TILE, len(z))

    def tile(index: Array) -> tuple[Array, ...]:
        start = jnp.minimum(index * size, len(z) - size)
        rows = start + jnp.arange(size)
        return (*(lax.dynamic_slice_in_dim(each, start, size) for each in (z, codes)), rows, rows >= index * size)

    a, a_codes, a_rows, a_fresh = tile(strip)

    def add(index: Array, counts: Array) -> Array:
        b, b_codes, b_rows, b_fresh = tile(index)
        counted = (a_rows[:, None] < b_rows) & a_fresh[:, None] & b_fresh & (b_rows < n)
        squares = accurate_squares(a, b, counted)
        levels = jnp.maximum(jnp.clip(_bits(squares) - lowest, 0, _BINS - 1), jnp.isnan(squares) * (_BINS - 1))
        bins = 2 * levels + (a_codes[:, None] != b_codes)
        return counts.at[jnp.where(counted, bins, 2 * _BINS).ravel()].add(1, mode="promise_in_bounds")

    empty = varying_like(jnp.zeros(2 * _BINS + 1, jnp.uint32), z, codes)
    counts = lax.fori_loop(strip, -(-len(z) // size), add, empty)
    return counts[:-1].reshape(-1, 2)


@jit()
def _lower_edges(lowest: Array) -> Array:
    bins = jnp.arange(_BINS, dtype="int32")
    return jnp.sqrt(jnp.where(bins == 0, 0, ((bins + lowest) << _DROPPED_BITS).view("float32")))


@jit(any_order=True)
def _binned_in_one_program(z: Array, codes: Array) -> Tally:
    lowest = _lowest_bin(z)

    def add(strip: Array, total: Array) -> Array:
        return total + _count_strip(z, codes, len(z), lowest, strip)

    # Floats, since there may be more pairs than 32 bits can count.
    counts = lax.fori_loop(0, -(-len(z) // _TILE), add, varying_like(jnp.zeros((_BINS, 2), float), z, codes))
    used = jnp.flatnonzero(counts.any(axis=1), size=_BINS, fill_value=-1)
    return Tally(_lower_edges(lowest)[jnp.where(used < 0, used.max(), used)], *(counts[used].T * (used >= 0)))


def of_labelled(z: AnyArray, codes: AnyArray, progress: bool | None) -> Tally:
    """Every unordered pair of rows."""
    if len(z) <= _EXACT_ROWS:
        return _of_few(z, codes)
    if under_transform(z, codes):
        return _binned_in_one_program(constant(z), codes)
    n, (z, codes) = len(z), to_device(padded_batch(z, codes)[:2])
    lowest, counts = _lowest_bin(z), np.zeros((_BINS, 2), np.int64)
    for strip in bar("pairs", progress, range(-(-n // _TILE))):
        counts += np.asarray(_count_strip(z, codes, n, lowest, strip))
    used = np.flatnonzero(counts[:, 0] | counts[:, 1])
    return Tally(np.asarray(_lower_edges(lowest))[used], *counts[used].T)
