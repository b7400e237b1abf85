"""Each row's nearest rows of its own class, or of other classes."""

import numpy as np

from jaxml._neighbors.search import nearest
from jaxml._runtime.tracing import to_host
from jaxml._runtime.types import AnyArray


def neighbors_by_class(
    z: AnyArray, codes: AnyArray, k: int, same: bool, weights: AnyArray | None = None
) -> tuple[AnyArray, AnyArray]:
    """The `k` row numbers for each row, nearest first, and which of them exist. Rows of weight 0 are never found."""
    own, allowed = np.arange(len(z), dtype=np.int32), None if weights is None else weights > 0
    squares, index = to_host(nearest(z, z, min(k, len(z)), own, allowed, (codes, codes, same)))
    return index, squares < np.inf
