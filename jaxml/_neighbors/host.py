"""Long lists of neighbours on a CPU, where NumPy sorts several times faster than XLA."""

from typing import NamedTuple

import numpy as np

from jaxml._neighbors.search import require_room
from jaxml._runtime import host
from jaxml._runtime.types import AnyArray

_BLOCK_KEYS, _CACHED_KEYS = 2**22, 2**17
_INFINITY = np.array(np.inf).view(np.int64)


class Ranked(NamedTuple):
    """Each query's nearest gallery rows, nearest first. An excluded row comes last."""

    values: AnyArray
    """They grow with the distance and are equal where it ties. Only those of one query can be compared."""
    rows: AnyArray


class HostGallery:
    """The lowest bits of each squared distance, in float64, are replaced by its row's number.

    One sort of these keys then ranks the rows and breaks ties.
    """

    def __init__(self, gallery: np.ndarray) -> None:
        require_room(gallery, 0)
        self._centre, self._scorer = host.typical_row(gallery), np.ones((len(gallery), gallery.shape[1] + 2)).T
        centred = np.subtract(gallery, self._centre, out=self._scorer[:-2].T, dtype=float)
        self._scorer[-2] = np.einsum("ij,ij->i", centred, centred)
        centred *= -2
        self._numbers, self._mask = np.arange(len(gallery)), (1 << len(gallery).bit_length()) - 1
        self.block_rows = 1 << max(_BLOCK_KEYS // len(gallery), 16).bit_length() - 1
        self._table = np.empty((self.block_rows, len(gallery)))  # Fresh memory for each block would be slow to map.

    def ranked(self, queries: np.ndarray, depth: int, excluded: AnyArray | None) -> Ranked:
        """For up to `block_rows` queries. Query i finds row `excluded[i]` last, and at an infinite distance."""
        centred = queries.astype(float) - self._centre
        # A little is added to each query's distances, which keeps them positive and rounds away the product's error.
        own = (1 + 2.0**-14) * np.sum(centred**2, axis=1)
        keys = np.matmul(np.column_stack([centred, np.ones(len(own)), own]), self._scorer, self._table[: len(own)])
        keys = keys.view(np.int64)
        values, rows = np.empty((len(keys), depth), np.int64), np.empty((len(keys), depth), np.int32)
        size = max(_CACHED_KEYS // keys.shape[1], 1)  # A few queries at a time stay in the cache through all passes.
        for part in (slice(start, start + size) for start in range(0, len(keys), size)):
            best = self._least(keys[part], depth, None if excluded is None else np.asarray(excluded)[part])
            np.bitwise_and(best, ~self._mask, out=values[part])
            np.bitwise_and(best, self._mask, out=rows[part], casting="unsafe")
        return Ranked(values.view(np.float64), rows)

    def _least(self, keys: np.ndarray, depth: int, excluded: np.ndarray | None) -> np.ndarray:
        keys &= ~self._mask
        if excluded is not None:
            keys[excluded >= 0, excluded[excluded >= 0]] = _INFINITY
        keys |= self._numbers
        if 2 * depth < keys.shape[1]:
            keys.partition(depth, axis=1)
            keys = keys[:, :depth]
        keys.sort(axis=1)
        return keys[:, :depth]
