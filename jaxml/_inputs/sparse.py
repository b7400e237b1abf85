"""Sparse rows that stay sparse."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxml._inputs import arrays
from jaxml._runtime.blocks import sample_index
from jaxml._runtime.limits import memory_limit
from jaxml._runtime.pytree import pytree
from jaxml._runtime.tracing import is_traced
from jaxml._runtime.types import AnyArray

# Up to so many cells, the dense routes are quicker, and compile less.
_SMALL = 2**22
_SIGNATURE = 32


@pytree
class SparseRows:
    """Checked rows, with each entry stored once."""

    matrix: Any
    """SciPy's CSR array or, if the rows are traced, JAX's BCOO."""

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: AnyArray) -> "SparseRows":
        """The rows with these numbers, which must be distinct if anything is traced."""
        if not is_traced(self, index):
            return SparseRows(self.matrix[np.asarray(index)])
        old = self.in_jax()
        # An entry whose row lies past the end is BCOO's padding.
        places = jnp.full(len(self) + 1, len(index), old.indices.dtype).at[index].set(jnp.arange(len(index)))
        indices = old.indices.at[:, 0].set(places[old.indices[:, 0]])
        return SparseRows(type(old)((old.data, indices), shape=(len(index), self.shape[1])))

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape

    @property
    def dtype(self) -> np.dtype:
        return self.matrix.dtype

    def toarray(self) -> np.ndarray:
        return self.matrix.toarray()

    def in_jax(self) -> Any:
        from jax.experimental.sparse import BCOO

        return self.matrix if is_traced(self) else BCOO.from_scipy_sparse(self.matrix)

    def both_ways(self, dtype: DTypeLike) -> tuple[Any, Any]:
        """The rows and their transpose as BCSR arrays, whose products are JAX's fastest."""
        from jax.experimental.sparse import BCSR

        def compressed(matrix: Any) -> Any:
            if not is_traced(self):
                parts = (matrix := matrix.tocsr()).data, matrix.indices, matrix.indptr
            else:  # Padding sorts to the end, where no row points to it.
                real = (matrix.indices < np.array(matrix.shape)).all(axis=1)
                order = jnp.argsort(lines := jnp.where(real, matrix.indices[:, 0], matrix.shape[0]))
                starts = jnp.searchsorted(lines[order], jnp.arange(matrix.shape[0] + 1))
                parts = (matrix.data * real)[order], (matrix.indices[:, 1] * real)[order], starts
            return BCSR((parts[0].astype(dtype), *(each.astype(np.int32) for each in parts[1:])), shape=matrix.shape)

        return compressed(self.matrix), compressed(self.matrix.T)


def is_sparse(x: object) -> bool:
    return (isinstance(x, SparseRows) or hasattr(x, "tocsr") or hasattr(type(x), "nse")) and len(arrays.shape(x)) == 2


def is_large(x: object) -> bool:
    """Whether `x` is sparse, and worth keeping so."""
    return isinstance(x, SparseRows) or (is_sparse(x) and math.prod(arrays.shape(x)) > min(_SMALL, memory_limit() / 64))


def rows(x: Any, name: str = "x") -> SparseRows:
    """SciPy's or JAX's sparse rows, in any format."""
    from scipy.sparse import csr_array

    if isinstance(x, SparseRows):
        return x
    if hasattr(type(x), "nse"):
        x = (x.to_bcoo() if hasattr(x, "to_bcoo") else x).update_layout(n_batch=0, n_dense=0)
        if is_traced(x):
            return SparseRows(x.sum_duplicates(nse=x.nse))
        real = (np.asarray(x.indices) < x.shape).all(axis=1)
        x = csr_array((np.asarray(x.data)[real], tuple(np.asarray(x.indices)[real].T)), x.shape)
    if x.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, got {x.dtype}.")
    matrix = csr_array(x, copy=True)  # Sorting its entries must not change the user's.
    matrix.sum_duplicates()
    if (bad := ~(abs(matrix.data) <= np.finfo(arrays.float_type(matrix.data)).max)).any():
        where = arrays.place((np.searchsorted(matrix.indptr, bad.argmax(), "right") - 1, matrix.indices[bad.argmax()]))
        raise ValueError(f"{name} has {matrix.data[bad.argmax()]} at {where}, which is not finite in its float type.")
    return SparseRows(matrix)


def can_stack(parts: list[object]) -> bool:
    return all(map(is_large, parts)) and not is_traced(parts)


def stacked(parts: list[SparseRows]) -> SparseRows:
    from scipy.sparse import vstack

    return SparseRows(vstack([part.matrix for part in parts], "csr"))


def signatures(x: AnyArray | SparseRows) -> np.ndarray:
    """Dense rows on the host, which are equal or close where those of `x` are."""
    if not isinstance(x, SparseRows):
        return np.asarray(x)
    return x.matrix @ np.random.default_rng(0).standard_normal((x.shape[1], _SIGNATURE), np.float32)


def distinct_rows(x: AnyArray | SparseRows) -> tuple[np.ndarray, np.ndarray] | None:
    """`arrays.distinct_rows`, or None if the rows are traced."""
    return None if is_traced(x) else arrays.distinct_rows(signatures(x))


def without_offsets(x: SparseRows) -> tuple[SparseRows, np.ndarray | None]:
    """A column with no zeros may lie far from 0, as a year does. Shifting it keeps its digits and adds no entry."""
    matrix = x.matrix
    if is_traced(x) or not (full := np.bincount(matrix.indices, minlength=x.shape[1]) == len(x)).any():
        return x, None
    sample, offset = matrix[sample_index(len(x), 16)][:, full].toarray().astype(float), np.zeros(x.shape[1])
    offset[full] = arrays.coarse(np.median(sample, axis=0), np.ptp(sample, axis=0))
    return SparseRows(
        type(matrix)((matrix.data - offset[matrix.indices], matrix.indices, matrix.indptr), x.shape)
    ), offset
