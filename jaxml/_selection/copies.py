"""Finding repeated and augmented rows, which must not lie on both sides of a held-out split.

A near copy shows as a gap among a row's nearest neighbours: a few lie much closer than all the rest. In m dimensions,
the logarithm of the ratio of the distances to neighbours j + 1 and j is exponential with mean 1 / (j m), as in
Levina and Bickel's estimate of dimension (NIPS 2004). A gap must be far wider than that.
"""

import contextlib
import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxml._inputs import arrays
from jaxml._neighbors.host import HostGallery
from jaxml._neighbors.search import nearest
from jaxml._runtime.blocks import map_rows, sample_index
from jaxml._runtime.jit import jit
from jaxml._runtime.numerics import as_float, dot, hashed, nonzero, segment_sum, typical_row
from jaxml._runtime.padding import padded_batch
from jaxml._runtime.placement import take_rows
from jaxml._runtime.progress import silenced
from jaxml._runtime.tracing import constant, to_host, varying_like, warn_unless
from jaxml._runtime.types import AnyArray
from jaxml._space import samples

_NEIGHBOURS = 40
# A copy lies within this share of the next row's distance, and chance leaves such a gap with probability e⁻⁹.
_RATIO, _EVIDENCE = 0.6, 9.0
# Fewer tight clusters than this are the structure of the data, not copies.
_LEAST_ORIGINALS = 16
_PROBES, _SCALE_ROWS, _COLUMNS, _BLOCK_NUMBERS = 512, 32, 64, 2**21
_SEARCHED_AT_ONCE, _MOST_ROWS = 2048, 2**17
# A few rows are compared with far more neighbours, to tell whether there are more copies than the search finds.
_WIDE_PROBES, _MOST_COPIES = 16, 2048
_NAME_THEM = "Held-out scores may then be too high. Name the copies with groups=, in adapt, cross_validate or a search."


def _blocks(x: AnyArray) -> list[AnyArray]:
    size = max(_BLOCK_NUMBERS // math.prod(x.shape[1:]), 1)
    return [arrays.flat(x[start : start + size]) for start in range(0, len(x), size)]


def hashes(x: AnyArray) -> np.ndarray:
    """One number a row, which is equal for equal rows of any float type."""
    odd = np.random.default_rng(0).integers(2**63, size=2 * math.prod(x.shape[1:]), dtype=np.uint64) * 2 + 1
    words = ((np.array(block, float, order="C") + 0.0).view(np.uint32) for block in _blocks(x))  # -0 + 0 is 0.
    return np.concatenate([each.astype(np.uint64) @ odd for each in words])


def _sketch(sample: Array, rows: Array) -> tuple[Array, Array]:
    """Centred float32 rows of a typical size near 1, and two hashes of each.

    Wide rows are projected at random, which keeps their gaps.
    """
    centre, width = typical_row(sample := as_float(sample)), sample.shape[1]
    z = ((as_float(rows) - centre) / nonzero(jnp.median(abs(sample - centre).max(axis=1)))).astype("float32")
    salts = np.random.default_rng(0).integers(2**32, size=(2, 1, width), dtype=np.uint32)
    keys = hashed(jnp.where(z == 0, 0, z).view("uint32") ^ salts).sum(axis=2, dtype="uint32").T
    z = z.clip(-1e12, 1e12)
    return dot(
        z, np.random.default_rng(0).standard_normal((width, _COLUMNS), np.float32)
    ) if width > _COLUMNS else z, keys


def _first_equal(keys: list[Array]) -> Array:
    """For each row, the first one that has the same keys."""
    own = jnp.arange(len(keys[0]), dtype="int32")
    *ordered, order = lax.sort((*keys, own), num_keys=len(keys) + 1)
    changes = functools.reduce(jnp.logical_or, (each != jnp.roll(each, 1) for each in ordered))
    return own.at[order].set(order[lax.cummax(own * changes)], unique_indices=True)


@jit(any_order=True)
def _exact_copies(keys: Array, codes: Array | None, counted: Array) -> tuple[Array, Array, Array]:
    """Each row's first exact copy, which rows are distinct, and how many rows a cluster of near copies may have."""
    own = jnp.arange(len(keys), dtype="int32")
    equal = _first_equal([*keys.T, jnp.where(counted, -1, own)])
    distinct = counted & (equal == own)
    most = jnp.full(len(keys), distinct.sum() / _LEAST_ORIGINALS)
    if codes is not None:
        classes = _first_equal([codes])
        most = jnp.minimum(most, segment_sum(distinct.astype("int32"), classes, len(keys))[classes] / 2)
    return equal, distinct, most


@jit()
def _count_copies(squares: Array, distinct: Array, most: Array) -> Array:
    """How many of each row's nearest neighbours, at these squared distances, are its near copies."""
    places = jnp.arange(1, squares.shape[1])
    steps, real = jnp.diff(jnp.log(squares.clip(1e-30, 1e30)), axis=1) / 2, jnp.isfinite(squares[:, 1:])
    wide, real = steps > -math.log(_RATIO), real & distinct[:, None]
    by_chance = (steps * places).sum(where=real & ~wide) / nonzero((real & ~wide).sum())
    gaps = real & wide & (steps * places > _EVIDENCE * by_chance) & (places < most[:, None])
    # Past the first gap, the neighbours come in clusters, each of which is evidence only once.
    size = jnp.where(gaps, places, places[-1]).min(axis=1, keepdims=True) + 1
    gaps &= (places < size) | (steps * jnp.maximum((places + 1) / size - 1, 1) > _EVIDENCE * by_chance)
    return (gaps * places).max(axis=1)


@jit(any_order=True)
def _near_copies(z: Array, rows: Array, distinct: Array, most: Array) -> Array:
    """For each of `rows`, the numbers of its near copies, filled up with its own."""
    squares, index = nearest(z[rows], z, min(_NEIGHBOURS, len(z) - 1), rows, distinct)
    counts = _count_copies(squares, distinct[rows], most[rows])
    return jnp.where(jnp.arange(index.shape[1]) < counts[:, None], index, rows[:, None])


@jit(any_order=True)
def _first_near_copy(z: Array, blocks: Array | None, distinct: Array, most: Array) -> Array:
    """For each row, the least number among it and its near copies.

    Comparing all the rows takes quadratic time, so of random `blocks` of rows, the first shows whether that is needed.
    """
    own = jnp.arange(len(z), dtype="int32")
    if blocks is None:
        linked = _near_copies(z, own, distinct, most)
    else:

        def next_block(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            turn, _, linked = carry
            found = _near_copies(z, rows := blocks[turn], distinct, most)
            goes_on = (turn + 1 < len(blocks)) & ((turn > 0) | (found != rows[:, None]).any())
            return turn + 1, goes_on, linked.at[rows].set(found, unique_indices=True)

        start = jnp.int32(0), jnp.array(True), jnp.tile(own[:, None], _NEIGHBOURS)
        linked = lax.while_loop(lambda carry: carry[1], next_block, varying_like(start, z, distinct, most))[2]
    first = jnp.minimum(linked.min(axis=1), own)
    # One row of a cluster may see a wider cluster than the others do. They must follow it.
    return jnp.minimum(first[linked].min(axis=1), first)


def already_named(groups: object) -> contextlib.AbstractContextManager[None]:
    """A user who passes `groups` needs no advice to do so."""
    return contextlib.nullcontext() if groups is None else silenced("Some rows")


def _largest_cluster(z: np.ndarray, distinct: np.ndarray, most: np.ndarray) -> int:
    """The most near copies that any of a few rows has, among far more neighbours than the search lists."""
    rows = np.flatnonzero(distinct)
    probes = sample_index(len(rows), _WIDE_PROBES)
    depth = min(len(z) // _LEAST_ORIGINALS, _MOST_COPIES, len(rows) - 2) + 1
    index = HostGallery(z[rows]).ranked(z[rows[probes]], depth, probes).rows
    squares = np.sort(((z[rows[probes], None] - z[rows[index]]) ** 2).sum(axis=2), axis=1)
    return int(np.max(to_host(_count_copies(squares, distinct[rows[probes]], most[rows[probes]]))))


def _in_large_clusters(z: np.ndarray, codes: AnyArray | None, distinct: np.ndarray, size: int) -> np.ndarray:
    """For each row, the first of its near copies if it has about `size` of them, too many for a search of neighbours.

    A sample thins such clusters until they can be found. A row then joins one that is far nearer than all else.
    """
    own, rows = np.arange(len(z)), np.flatnonzero(distinct)
    rows = rows[sample_index(len(rows), len(rows) * (_NEIGHBOURS // 2) // size)]
    of_sample = np.asarray(originals(z[rows], None if codes is None else codes[rows]), np.int32)
    inside, found = (np.asarray(each)[:, 0] for each in nearest(z, z[rows], 1))
    outside = np.asarray(nearest(z, z[rows], 1, classes=(cluster := of_sample[found], of_sample, False))[0])[:, 0]
    joins = distinct & (np.bincount(of_sample)[cluster] > 1) & (inside < _RATIO**2 * outside)
    first = np.full(len(rows), len(z))
    np.minimum.at(first, cluster[joins], own[joins])
    return np.where(joins, first[cluster], own)


def originals(x: AnyArray, codes: AnyArray | None = None, counted: AnyArray | None = None) -> AnyArray:
    """For each row, the number of the first row that it is a copy or a near copy of, which may be its own.

    With `codes`, a tight cluster that holds over half of a class is that class, and not copies.
    """
    if (n := len(x)) < 3:
        return np.arange(n)
    x, counted = arrays.flat(constant(x)), np.ones(n, bool) if counted is None else counted
    x = arrays.about_origin(x)[0] if x.dtype.kind != "f" or arrays.large_offset(x) is not None else x
    sample = take_rows(x, samples.draw(n, _SCALE_ROWS, counted * np.float32(1), np.float32).numbers)
    sketches, keys = map_rows(_sketch, sample, x, width=2 * x.shape[1])
    z, (keys, codes), counted = padded_batch(sketches, (keys, codes), counted)
    equal, distinct, most = to_host(_exact_copies(keys, codes, counted))
    blocks = np.resize(np.random.default_rng(0).permutation(n).astype(np.int32), (-(-len(z) // _PROBES), _PROBES))
    if n > _MOST_ROWS:
        alone = (to_host(_near_copies(z, blocks[0], distinct, most)) == blocks[0][:, None]).all()
        warn_unless(alone, f"Some rows are near copies of others, in too large a set to find them all. {_NAME_THEM}")
        near: AnyArray = np.arange(len(z), dtype=np.int32)
    else:
        near = to_host(_first_near_copy(z, blocks if n > _SEARCHED_AT_ONCE else None, distinct, most))
    if isinstance(most, np.ndarray) and most.max() >= _NEIGHBOURS + 1:
        z, distinct = np.asarray(z), np.asarray(distinct)
        if (size := _largest_cluster(z, distinct, most)) >= _NEIGHBOURS:
            near = np.minimum(near, _in_large_clusters(z, to_host(codes), distinct, size))
    first = take_rows(near, equal)
    for _ in range(3):  # A copy of a copy goes with the original.
        first = first[first]
    return first[:n]


def to_hold_out(x: AnyArray, codes: AnyArray | None = None, counted: AnyArray | None = None) -> AnyArray:
    """`originals`, unless there are so few that they are the structure of the data, and new rows will repeat them."""
    first, own = originals(x, codes, counted), np.arange(len(x))
    enough = ((first == own) & (True if counted is None else counted)).sum() >= _LEAST_ORIGINALS
    return own + enough * (first - own)
