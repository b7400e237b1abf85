"""Each row's nearest rows of its own class, or of other classes."""

import numpy as np

from jaxml._neighbors.host import HostGallery
from jaxml._neighbors.search import nearest
from jaxml._runtime.tracing import namespace, to_host
from jaxml._runtime.types import AnyArray

# Within these limits a k-d tree for each class beats comparing all pairs, and it needs no compilation.
_TREE_COLUMNS = 8
_TREE_CLASSES = 32
# Up to this many rows, NumPy has sorted a table of all distances before the search would have compiled.
_TABLE_ROWS = 512


def _by_all_pairs(
    z: AnyArray, codes: AnyArray, k: int, same: bool, allowed: AnyArray | None = None
) -> tuple[AnyArray, AnyArray]:
    squares, index = nearest(z, z, k, np.arange(len(z), dtype=np.int32), allowed, (codes, codes, same))
    return index, namespace(squares).isfinite(squares)


def _by_table(z: np.ndarray, codes: np.ndarray, k: int, same: bool) -> tuple[np.ndarray, np.ndarray]:
    values, index = HostGallery(z).ranked(z, k, np.arange(len(z)), (codes[:, None] == codes) == same)
    return np.asarray(index, np.int32), np.isfinite(values)


def _by_trees(z: np.ndarray, codes: np.ndarray, k: int, same: bool) -> tuple[np.ndarray, np.ndarray]:
    from scipy.spatial import KDTree

    index, exist = np.zeros((len(z), k), np.int32), np.zeros((len(z), k), bool)
    for code in np.unique(codes):
        rows, gallery = np.flatnonzero(codes == code), np.flatnonzero((codes == code) == same)
        lengths, places = KDTree(z[gallery]).query(z[rows], k + 1)
        found = gallery[np.minimum(places, len(gallery) - 1)]
        usable = np.isfinite(lengths) & (found != rows[:, None])
        # A row need not come first among its own copies.
        kept = np.argsort(~usable, axis=1, kind="stable")[:, :k]
        index[rows], exist[rows] = (np.take_along_axis(table, kept, axis=1) for table in (found, usable))
    return index, exist


def neighbors_by_class(
    z: AnyArray, codes: AnyArray, k: int, same: bool, weights: AnyArray | None = None
) -> tuple[AnyArray, AnyArray]:
    """The `k` row numbers for each row, nearest first, and which of them exist. Rows of weight 0 are never found."""
    k, (z, codes, weights) = min(k, len(z)), to_host((z, codes, weights))
    if namespace(z, codes, weights) is not np or (weights is not None and not weights.all()):
        return _by_all_pairs(z, codes, k, same, None if weights is None else weights > 0)
    if z.shape[1] <= _TREE_COLUMNS and np.asarray(codes).max() < _TREE_CLASSES:
        return _by_trees(np.asarray(z), np.asarray(codes), k, same)
    if len(z) <= _TABLE_ROWS and z.size <= 2**16:
        return _by_table(np.asarray(z), np.asarray(codes), k, same)
    return _by_all_pairs(z, codes, k, same)
