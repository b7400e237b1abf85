"""Long lists of neighbours, a block of queries at a time.

Eagerly, `in_two_passes` scores each block in a Python loop, which can show progress. Under a trace,
`map_ranked` makes the same passes as one loop of the program.
"""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxml._inputs import settings
from jaxml._neighbors.host import HostGallery, Ranked
from jaxml._neighbors.search import dissimilarities, least_dissimilar, nearest
from jaxml._runtime.blocks import map_rows, with_settings
from jaxml._runtime.functions import Function
from jaxml._runtime.padding import padded_size, trim
from jaxml._runtime.placement import take_rows
from jaxml._runtime.progress import bar
from jaxml._runtime.tracing import accelerator_path, constant, to_device
from jaxml._runtime.types import AnyArray

_BLOCK_NEIGHBOURS = 2**21
# On a CPU, a list longer than this is found sooner by NumPy's selection than by XLA's.
_SHORT = 128
# A user's dissimilarities are sorted whole in NumPy, which pays once a list holds this share of the gallery.
_LONG_SHARE = 1 / 16


def _search(
    queries: AnyArray, gallery: AnyArray, depth: int, excluded: AnyArray | None, dissimilarity: Function | None
) -> Ranked:
    if dissimilarity is None:
        return Ranked(*nearest(queries, gallery, depth, excluded))
    return Ranked(*least_dissimilar(queries, gallery, depth, excluded, dissimilarity)[:2])


def _sorted_on_host(
    queries: AnyArray, gallery: AnyArray, depth: int, excluded: AnyArray | None, dissimilarity: Function
) -> Ranked:
    """Like `_search`, except that tied rows come in any order."""
    values = np.asarray(map_rows(dissimilarities, (dissimilarity, gallery), queries, width=len(gallery), least=256))
    values = values.astype(np.result_type(values, np.float32) if values.dtype.itemsize < 4 else values.dtype)
    own = np.reshape(-1 if excluded is None else np.asarray(excluded), (-1, 1))
    np.copyto(values, 0, where=np.arange(len(gallery)) == own)
    settings.require(not np.isnan(values).any(), "dissimilarity returned NaN.")
    rows = np.argsort(values, axis=1)
    if excluded is not None:
        rows = np.take_along_axis(rows, np.argsort(rows == own, axis=1, kind="stable"), axis=1)
    return Ranked(np.take_along_axis(values, rows[:, :depth], axis=1), rows[:, :depth])


def _in_blocks(
    queries: AnyArray,
    gallery: AnyArray,
    wanted: np.ndarray,
    depth: int,
    excluded: AnyArray | None,
    dissimilarity: Function | None = None,
) -> Iterator[tuple[np.ndarray, Ranked]]:
    """Some of the `wanted` query numbers at a time, with their `depth` nearest gallery rows."""
    on_host = len(wanted) and depth > _SHORT and not accelerator_path()
    keyed = HostGallery(np.asarray(gallery)) if on_host and dissimilarity is None else None
    size = keyed.block_rows if keyed else min(max(_BLOCK_NEIGHBOURS // depth, 1), 8192)
    size *= 16 if accelerator_path() else 1
    gallery = gallery if keyed or len(wanted) <= size else to_device(gallery)
    for start in range(0, len(wanted), size):
        rows = wanted[start : start + size]
        if keyed:
            yield rows, keyed.ranked(np.asarray(queries)[rows], depth, take_rows(excluded, rows))
            continue
        block, own = take_rows((queries, excluded), np.resize(rows, min(size, len(wanted))))
        if on_host and dissimilarity is not None and depth > _LONG_SHARE * len(gallery):
            found = _sorted_on_host(block, gallery, depth, own, dissimilarity)
        else:
            found = _search(block, gallery, depth, own, dissimilarity)
        yield rows, trim(found, len(rows))


def in_two_passes(
    score: Callable[[np.ndarray, Ranked], tuple[AnyArray, AnyArray]],
    table: np.ndarray,
    queries: AnyArray,
    gallery: AnyArray,
    wanted: np.ndarray,
    depth: int,
    excluded: AnyArray | None,
    dissimilarity: Function | None,
    progress: bool | None,
) -> np.ndarray:
    """Fill the `wanted` queries' rows of `table` from their `depth` nearest gallery rows, or from all if they need it.

    `score(numbers, ranked)` gives those queries' rows of the table, and which of them a longer list could change.
    """
    depth = min(padded_size(depth, least=4), len(gallery))  # A few depths let galleries share a program.
    with bar("ranking", progress, total=len(wanted), unit=" queries") as shown:
        for length in (depth, len(gallery)):
            settled = np.zeros(len(queries), bool)
            for rows, ranked in _in_blocks(queries, gallery, wanted, length, excluded, dissimilarity):
                table[rows], unsettled = score(rows, ranked)
                settled[rows] = (length == len(gallery)) | ~np.asarray(unsettled)
                shown.update(settled[rows].sum())
            wanted = wanted[~settled[wanted]]
    return table


def _score_block(
    score: Callable[..., AnyArray],
    is_unsettled: Callable[..., AnyArray] | None,
    depth: int,
    shared: tuple[Array, Function | None, object],
    queries: Array,
    excluded: Array | None,
    by_query: object,
) -> Array:
    gallery, dissimilarity, common = shared
    ranked = constant(_search(queries, gallery, depth, excluded, dissimilarity))
    table = score(ranked, common, by_query)

    def rank_all(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        left, table = carry
        row = jnp.argmax(left)
        query, own, asked = jax.tree.map(lambda each: jnp.asarray(each)[row][None], (queries, excluded, by_query))
        whole = constant(_search(query, gallery, len(gallery), own, dissimilarity))
        return left.at[row].set(False), table.at[row].set(score(whole, common, asked)[0])

    if is_unsettled is not None and depth < len(gallery):
        start = jnp.asarray(is_unsettled(ranked, by_query)), jnp.asarray(table)
        table = lax.while_loop(lambda carry: carry[0].any(), rank_all, start)[1]
    return jnp.where(jnp.isnan(ranked.values).any(axis=1, keepdims=True), jnp.nan, table)


def map_ranked(
    score: Callable[..., AnyArray],
    common: object,
    by_query: object,
    queries: AnyArray,
    gallery: AnyArray,
    depth: int,
    excluded: AnyArray | None,
    dissimilarity: Function | None,
    is_unsettled: Callable[..., AnyArray] | None = None,
) -> Array:
    """The rows of `score(ranked, common, by_query)` for all queries, with NaN where a dissimilarity is NaN.

    The arrays in `by_query` have a row for each query, and are cut into the same blocks. A query for which
    `is_unsettled(ranked, by_query)` holds is scored again, on a ranking of the whole gallery.
    """
    queries, gallery = constant((queries, gallery))
    block = with_settings(_score_block, (score, is_unsettled, depth))
    return map_rows(block, (gallery, dissimilarity, common), queries, excluded, by_query, width=depth)
