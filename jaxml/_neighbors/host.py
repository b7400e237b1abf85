"""Long lists of neighbours on a CPU, where NumPy sorts several times faster than XLA."""

from typing import NamedTuple

import numpy as np

from jaxml._neighbors.search import require_room
from jaxml._runtime import host
from jaxml._runtime.types import AnyArray

_BLOCK_KEYS = 2**21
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
        self.block_rows = max(_BLOCK_KEYS // len(gallery), 16)

    def ranked(self, queries: np.ndarray, depth: int, excluded: AnyArray | None) -> Ranked:
        """Query i finds row `excluded[i]` last, and at an infinite distance."""
        centred = queries.astype(float) - self._centre
        # A little is added to each query's distances, which keeps them positive and rounds away the product's error.
        own = (1 + 2.0**-14) * np.sum(centred**2, axis=1)
        keys = (np.column_stack([centred, np.ones(len(own)), own]) @ self._scorer).view(np.int64)
        keys &= ~self._mask
        if excluded is not None:
            keys[excluded >= 0, excluded[excluded >= 0]] = _INFINITY
        keys |= self._numbers
        if 2 * depth < keys.shape[1]:
            keys.partition(depth, axis=1)
            keys = keys[:, :depth]
        keys.sort(axis=1)
        keys = keys[:, :depth]
        rows = keys & self._mask
        return Ranked((keys ^ rows).view(np.float64), rows)
