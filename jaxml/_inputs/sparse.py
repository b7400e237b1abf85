"""Sparse rows that stay sparse."""

import functools
import itertools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxml._inputs import arrays, sparse_forms
from jaxml._runtime.blocks import sample_index
from jaxml._runtime.limits import memory_limit
from jaxml._runtime.padding import pad_rows, pad_zeros, padded_size
from jaxml._runtime.pytree import pytree
from jaxml._runtime.sparse_product import CHUNK, Compressed, from_coordinates
from jaxml._runtime.tracing import is_traced
from jaxml._runtime.types import AnyArray

# Up to so many cells, the dense routes are quicker, and compile less.
_SMALL = 2**22
_SIGNATURE = 32
_LEAST_CHUNKS = 256


@pytree
class SparseRows:
    """Checked rows."""

    matrix: Any
    """SciPy's CSR array or, if the rows are traced, JAX's BCOO. Either may repeat an entry."""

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

    @property
    def entries(self) -> int:
        return len(self.matrix.data)

    def toarray(self) -> np.ndarray:
        return self.matrix.toarray()

    def in_jax(self) -> Any:
        from jax.experimental.sparse import BCOO

        return self.matrix if is_traced(self) else BCOO.from_scipy_sparse(self.matrix)

    def compressed(self, dtype: DTypeLike, transposed: bool = False, pads_rows: bool = False) -> Compressed:
        """For a core. On the host, matrices of about as many entries get one shape, and so share programs."""
        n, width = self.shape[::-1] if transposed else self.shape
        if is_traced(self):
            rows, columns = self.matrix.indices.astype(np.int32).T[:: -1 if transposed else 1]
            values, columns, starts = from_coordinates(self.matrix.data.astype(dtype), rows, columns, (n, width))
            chunks = len(values) // CHUNK + min(n, len(values))
        else:
            matrix = self.matrix.tocsc() if transposed else self.matrix
            if transposed:  # Variances need each entry once. Transposing has sorted them, so that is cheap here.
                matrix.sum_duplicates()
            values, columns, starts = matrix.data.astype(dtype, copy=False), matrix.indices, matrix.indptr
            columns, starts = columns.astype(np.int32, copy=False), starts.astype(np.int32)
            chunks, n = int((-(-np.diff(starts) // CHUNK)).sum()), padded_size(n) if pads_rows else n
        step = max(1 << max(chunks.bit_length() - 3, 0), _LEAST_CHUNKS)  # Four sizes an octave.
        size = CHUNK * step * (chunks // step + 1)
        return Compressed(*pad_zeros((values, columns), size), pad_rows(starts, n + 1), width)


def is_sparse(x: object) -> bool:
    return (isinstance(x, SparseRows) or sparse_forms.is_sparse(x)) and len(arrays.shape(x)) == 2


def is_large(x: object) -> bool:
    """Whether `x` is sparse, and worth keeping so."""
    return isinstance(x, SparseRows) or (is_sparse(x) and math.prod(arrays.shape(x)) > min(_SMALL, memory_limit() / 64))


def rows(x: Any, name: str = "x") -> SparseRows:
    """From any sparse form."""
    from scipy.sparse import csr_array

    if isinstance(x, SparseRows):
        return x
    if hasattr(type(x := sparse_forms.standard(x)), "nse"):
        if is_traced(x := x.update_layout(n_batch=0, n_dense=0)):
            return SparseRows(x)
        real = (np.asarray(x.indices) < x.shape).all(axis=1)
        x = csr_array((np.asarray(x.data)[real], tuple(np.asarray(x.indices)[real].T)), x.shape)
    if x.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, got {x.dtype}.")
    matrix = csr_array(x, copy=True)  # Sorting its entries must not change the user's.
    if x.dtype.kind != "f":  # Repeated booleans and integers add up in their own type.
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
    """Dense rows on the host, which are close where those of `x` are. Only `identities` tells which are equal."""
    if not isinstance(x, SparseRows):
        return np.asarray(x)
    return x.matrix @ np.random.default_rng(0).standard_normal((x.shape[1], _SIGNATURE), np.float32)


def identities(x: AnyArray | SparseRows) -> np.ndarray:
    """Dense rows on the host, which are equal just where those of `x` are."""
    if not isinstance(x, SparseRows):
        return arrays.flat(np.asarray(x))
    (matrix := x.matrix.copy()).sum_duplicates()
    matrix.eliminate_zeros()
    parts = (slice(*ends) for ends in itertools.pairwise(matrix.indptr))
    entries = np.array([matrix.indices[part].tobytes() + matrix.data[part].tobytes() for part in parts], object)
    return np.unique(entries, return_inverse=True)[1][:, None]


def distinct_rows(x: AnyArray | SparseRows) -> tuple[np.ndarray, np.ndarray] | None:
    """`arrays.distinct_rows`, or None if the rows are traced."""
    return None if is_traced(x) else arrays.distinct_rows(identities(x))


def in_used_columns(matrix: Compressed) -> tuple[Compressed, np.ndarray | None]:
    """The matrix on just the columns that it uses, and their numbers, if that spares reading most of a wide one."""
    if is_traced(matrix) or 4 * len(matrix.columns) > matrix.width:
        return matrix, None
    used, columns = np.unique(matrix.columns, return_inverse=True)
    return Compressed(matrix.values, columns.astype(np.int32), matrix.starts, len(columns)), pad_rows(
        used, len(columns)
    )


def without_offsets(x: SparseRows) -> tuple[SparseRows, np.ndarray | None]:
    """A column with no zeros may lie far from 0, as a year does. Shifting it keeps its digits and adds no entry."""
    if is_traced(x):
        return x, None
    matrix = x.matrix
    if not functools.reduce(
        np.intersect1d, np.split(matrix.indices, matrix.indptr[1:17])[:-1]
    ).size:  # That usually settles it.
        return x, None
    matrix.sum_duplicates()
    if not (full := np.bincount(matrix.indices, minlength=x.shape[1]) == len(x)).any():
        return x, None
    sample, offset = matrix[sample_index(len(x), 16)][:, full].toarray().astype(float), np.zeros(x.shape[1])
    offset[full] = arrays.coarse(np.median(sample, axis=0), np.ptp(sample, axis=0))
    return SparseRows(
        type(matrix)((matrix.data - offset[matrix.indices], matrix.indices, matrix.indptr), x.shape)
    ), offset
