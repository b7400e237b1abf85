"""Each row's nearest rows of its own class, or of other classes."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxml._runtime.compilation import compiled, is_traced
from jaxml._solvers.neighbors import nearest

# Within these limits a k-d tree for each class beats comparing all pairs, and it needs no compilation.
_TREE_COLUMNS = 8
_TREE_CLASSES = 32


@compiled("k")
def _by_all_pairs(z: Array, codes: Array, k: int, same: bool) -> tuple[Array, Array]:
    squares, index = nearest(z, z, k, jnp.arange(len(z), dtype=jnp.int32), classes=(codes, codes, same))
    return index, jnp.isfinite(squares)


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


def neighbors_by_class(z: Any, codes: Any, k: int, same: bool) -> tuple[Any, Any]:
    """The `k` row numbers for each row, nearest first, and which of them exist."""
    on_host = not is_traced(z) and isinstance(codes, np.ndarray) and getattr(z, "is_fully_addressable", True)
    if on_host and z.shape[1] <= _TREE_COLUMNS and codes.max() < _TREE_CLASSES:
        return _by_trees(np.asarray(z), codes, k, same)
    return _by_all_pairs(z, codes, k, same)
