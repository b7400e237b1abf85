"""Long lists of neighbours, a block of queries at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxml._runtime.numerics import typical_row
from jaxml._runtime.padding import pad_rows, trim
from jaxml._runtime.placement import take_rows
from jaxml._runtime.tracing import accelerator_path, to_device
from jaxml._solvers.neighbors import least_dissimilar, nearest

_BLOCK_NEIGHBOURS = 2**21
_BLOCK_KEYS = 2**21
# On a CPU, a list longer than this is found sooner by NumPy's selection than by XLA's.
_SHORT = 128


class _KeyedGallery:
    """Each squared distance, in float64, ends in its row's number, so one sort ranks and breaks ties."""

    def __init__(self, gallery: np.ndarray) -> None:
        self._centre = typical_row(gallery)
        centred = gallery.astype(float) - self._centre
        self._scorer = np.vstack([-2 * centred.T, np.sum(centred**2, axis=1), np.ones(len(gallery))])
        self._numbers, self._mask = np.arange(len(gallery)), (1 << len(gallery).bit_length()) - 1

    def ranked(self, queries: np.ndarray, depth: int, excluded: np.ndarray | None) -> np.ndarray:
        centred = queries.astype(float) - self._centre
        # A little is added to each query's distances, which keeps them positive and rounds away the product's error.
        own = (1 + 2.0**-14) * np.sum(centred**2, axis=1)
        keys = (np.column_stack([centred, np.ones(len(own)), own]) @ self._scorer).view(np.int64)
        keys &= ~self._mask
        keys |= self._numbers
        if excluded is not None:
            keys[excluded >= 0, excluded[excluded >= 0]] |= np.iinfo(np.int64).max & ~self._mask
        if 2 * depth < keys.shape[1]:
            keys.partition(depth, axis=1)
            keys = keys[:, :depth]
        keys.sort(axis=1)
        return keys[:, :depth] & self._mask


def in_blocks(
    queries: Any, gallery: Any, wanted: np.ndarray, depth: int, excluded: np.ndarray | None, dissimilarity: Any = None
) -> Iterator[tuple[np.ndarray, Any]]:
    """Some of the `wanted` query numbers, and their `depth` nearest gallery rows. An `excluded` row comes last."""
    keyed = (
        _KeyedGallery(np.asarray(gallery))
        if dissimilarity is None and depth > _SHORT and not accelerator_path()
        else None
    )
    size = max(_BLOCK_KEYS // len(gallery), 16) if keyed else min(max(_BLOCK_NEIGHBOURS // depth, 1), 8192)
    size *= 16 if accelerator_path() else 1
    gallery = gallery if keyed or len(wanted) <= size else to_device(gallery)
    for start in range(0, len(wanted), size):
        rows = wanted[start : start + size]
        if keyed:
            yield rows, keyed.ranked(queries[rows], depth, take_rows(excluded, rows))
            continue
        block, own = take_rows((queries, excluded), pad_rows(rows, min(size, len(wanted))))
        if dissimilarity is None:
            yield rows, trim(nearest(block, gallery, depth, own)[1], len(rows))
        else:
            yield rows, trim(least_dissimilar(block, gallery, depth, own, dissimilarity)[1], len(rows))
