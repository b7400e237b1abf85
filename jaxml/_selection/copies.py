"""Finding repeated and augmented rows, which must not lie on both sides of a held-out split.

A near copy shows as a gap among a row's nearest neighbours: a few lie much closer than all the rest. In m dimensions,
the logarithm of the ratio of the distances to neighbours j + 1 and j is exponential with mean 1 / (j m), as in
Levina and Bickel's estimate of dimension (NIPS 2004). A gap must be far wider than that.
"""

import contextlib
import math

import jax.numpy as jnp
import numpy as np

from jaxml._inputs import arrays
from jaxml._neighbors.host import HostGallery
from jaxml._neighbors.search import nearest
from jaxml._pairs.classes import ClassIndex
from jaxml._runtime.blocks import sample_index
from jaxml._runtime.numerics import constant, dot, nonzero, typical_row
from jaxml._runtime.progress import silenced, warn
from jaxml._runtime.tracing import is_traced, known_true, namespace, to_host
from jaxml._runtime.types import AnyArray

_NEIGHBOURS = 40
# A copy lies within this share of the next row's distance, and chance leaves such a gap with probability e⁻⁹.
_RATIO, _EVIDENCE = 0.6, 9.0
# Fewer tight clusters than this are the structure of the data, not copies.
_LEAST_ORIGINALS = 16
_PROBES, _COLUMNS, _BLOCK_NUMBERS = 512, 64, 2**21
_TABLE_ROWS, _MOST_ROWS = 4096, 2**17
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


def _sketch(x: AnyArray) -> AnyArray:
    """Centred float32 rows of a typical size near 1. Wide ones are projected at random, which keeps their gaps."""
    xp, sample = namespace(x), arrays.flat(x[sample_index(len(x), 32)]).astype(float)
    centre, width = typical_row(sample), sample.shape[1]
    unit = nonzero(xp.median(abs(sample - centre).max(axis=1)))
    blocks = (((block - centre) / unit).clip(-1e12, 1e12).astype("float32") for block in _blocks(x))
    if width > _COLUMNS:
        projection = np.random.default_rng(0).standard_normal((width, _COLUMNS), np.float32)
        blocks = (dot(block, projection) for block in blocks)
    return xp.concatenate(list(blocks))


def _neighbours(z: AnyArray, rows: np.ndarray, allowed: AnyArray, k: int) -> tuple[AnyArray, AnyArray]:
    """The squared distances and numbers of the `allowed` rows nearest to each of `rows`, in order."""
    k = min(k, len(z) - 1)
    if is_traced(z, allowed) or len(rows) > _TABLE_ROWS:
        return nearest(z[rows], z, k, rows.astype(np.int32), allowed)
    gallery, found = HostGallery(np.asarray(z)), []  # NumPy is done before a search has compiled.
    for block in np.split(rows, range(gallery.block_rows, len(rows), gallery.block_rows)):
        values, index = gallery.ranked(np.asarray(z)[block], k, block, np.asarray(allowed))
        squares = np.where(np.isfinite(values), ((z[block, None] - z[index]) ** 2).sum(axis=2), np.inf)
        order = np.argsort(squares, axis=1)
        found.append([np.take_along_axis(each, order, axis=1) for each in (squares, index)])
    squares, index = map(np.concatenate, zip(*found, strict=True))
    return squares, index


def _first_near_copy(
    z: AnyArray, rows: np.ndarray, distinct: AnyArray, most: AnyArray, k: int = _NEIGHBOURS
) -> tuple[AnyArray, AnyArray]:
    """For each of `rows`, the least number among it and its near copies, and their count, if that is below `k`.

    Row i and its copies may be at most `most[i]` rows.
    """
    squares, index = _neighbours(z, rows, distinct, k)
    xp, places = namespace(z, distinct, most), np.arange(1, squares.shape[1])
    squares, index = xp.asarray(squares), xp.asarray(index)
    steps, real = xp.diff(xp.log(xp.clip(squares, 1e-30, 1e30)), axis=1) / 2, xp.isfinite(squares[:, 1:])
    wide, real = steps > -math.log(_RATIO), real & distinct[rows, None]
    by_chance = (steps * places).sum(where=real & ~wide) / nonzero((real & ~wide).sum())
    gaps = real & wide & (steps * places > _EVIDENCE * by_chance) & (places < most[rows, None])
    # Past the first gap, the neighbours come in clusters, each of which is evidence only once.
    size = xp.where(gaps, places, places[-1]).min(axis=1, keepdims=True) + 1
    gaps &= (places < size) | (steps * xp.maximum((places + 1) / size - 1, 1) > _EVIDENCE * by_chance)
    count = (gaps * places).max(axis=1, keepdims=True)
    linked = xp.where(places <= count, index[:, :-1], rows[:, None])
    first = xp.minimum(linked.min(axis=1), rows)
    if len(rows) == len(z):  # One row of a cluster may see a wider cluster than the others do. They must follow it.
        first = xp.minimum(first[linked].min(axis=1), first)
    return first, count[:, 0]


def _first_equal(x: AnyArray, z: AnyArray, counted: AnyArray) -> AnyArray:
    own = np.arange(len(x))
    if is_traced(x, counted):
        return jnp.where(counted, nearest(z, z, 1, allowed=counted)[1][:, 0], own)
    _, first, place = np.unique(hashes(x)[counted], return_index=True, return_inverse=True)
    own[counted] = own[counted][first[place]]
    return own


def already_named(groups: object) -> contextlib.AbstractContextManager[None]:
    """A user who passes `groups` needs no advice to do so."""
    return contextlib.nullcontext() if groups is None else silenced("Some rows")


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
    own, x = np.arange(len(x)), constant(x)
    counted = np.ones(len(x), bool) if counted is None else counted
    if len(x) < 3:
        return own
    xp, z = namespace(x, codes, counted), _sketch(x)
    z, counted = xp.asarray(z), xp.asarray(counted)
    equal = _first_equal(x, z, counted)
    distinct = counted & (equal == own)
    most = xp.full(len(x), distinct.sum() / _LEAST_ORIGINALS)
    if codes is not None:
        most = xp.minimum(most, ClassIndex.of(codes).totals(distinct.astype("int32")) / 2)
    # Comparing all the rows takes quadratic time, so a sample first shows whether that is needed.
    probes = sample_index(len(x), _PROBES)
    near, counts = _first_near_copy(z, probes, distinct, most)
    if len(probes) < len(x):
        wanted = (counts > 0).any()
        if len(x) > _MOST_ROWS and known_true(wanted):
            warn(f"Some rows are near copies of others, in too large a set to find them all. {_NAME_THEM}")
        searched = len(x) <= _MOST_ROWS and not known_true(~wanted)
        near = xp.where(wanted, _first_near_copy(z, own, distinct, most)[0], own) if searched else own
    if not is_traced(z, most) and (reach := min(int(most.max()), _MOST_COPIES)) > _NEIGHBOURS:
        counts = _first_near_copy(z, sample_index(len(x), _WIDE_PROBES), distinct, most, reach + 1)[1]
        if counts.max() >= _NEIGHBOURS:
            near = np.minimum(
                near, _in_large_clusters(np.asarray(z), to_host(codes), np.asarray(distinct), int(counts.max()))
            )
    first = xp.asarray(near)[equal]
    for _ in range(3):  # A copy of a copy goes with the original.
        first = first[first]
    return first


def to_hold_out(x: AnyArray, codes: AnyArray | None = None, counted: AnyArray | None = None) -> AnyArray:
    """`originals`, unless there are so few that they are the structure of the data, and new rows will repeat them."""
    first, own = originals(x, codes, counted), np.arange(len(x))
    enough = ((first == own) & (True if counted is None else counted)).sum() >= _LEAST_ORIGINALS
    return namespace(first, counted).where(enough, first, own)
