"""The one product of a sparse matrix with a dense one, in memory bounded by a block.

Each row is cut into chunks of a few entries. A chunk's part of the product is a short sum of gathered rows, and a
sorted scatter then joins a row's chunks. So no table of entries × columns is formed, and a GPU has nothing to sort.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxml._runtime.blocks import block_rows
from jaxml._runtime.jit import jit
from jaxml._runtime.pytree import pytree, static
from jaxml._runtime.tracing import varying_like
from jaxml._runtime.types import AnyArray

CHUNK = 8
# A block of so many chunks as there are rows of this width stays in a CPU's cache.
_LEAST_WIDTH = 256


@pytree
class Compressed:
    """A matrix in CSR form, whose entries are padded to the room that its chunks take, and one more."""

    values: AnyArray
    columns: AnyArray
    """A column past the last marks a place that holds no entry."""
    starts: AnyArray
    width: int = static()


@pytree
class Chunks:
    """A sparse matrix with a row of `values` and of `columns` for each chunk. Spare places have the value 0."""

    values: Array
    columns: Array
    rows: Array
    """Each chunk's row, in ascending order. Spare chunks lie past the last."""
    shape: tuple[int, int] = static()

    @property
    def stored(self) -> Array:
        return self.columns < self.shape[1]

    def by_row(self, of_entries: Array, reduce: Callable[..., Array] = jax.ops.segment_sum) -> Array:
        """Combine a number for each place into one for each row. `reduce` is `segment_sum` or `segment_max`."""
        of_chunks = (
            of_entries.sum(axis=1, dtype=of_entries.dtype) if reduce is jax.ops.segment_sum else of_entries.max(axis=1)
        )
        return reduce(of_chunks, self.rows, self.shape[0], indices_are_sorted=True)

    def __matmul__(self, dense: Array) -> Array:
        @jax.checkpoint
        def parts(values: Array, columns: Array) -> Array:
            # Unrolled, the gathers fuse with their sum.
            terms = (values[:, i, None] * dense.at[columns[:, i]].get(mode="clip") for i in range(CHUNK))
            return functools.reduce(jnp.add, terms)

        def add_block(total: Array, block: tuple[Array, ...]) -> tuple[Array, None]:
            return total.at[block[2]].add(parts(*block[:2]), indices_are_sorted=True, mode="drop"), None

        most = block_rows(2**30, max(dense.shape[1], _LEAST_WIDTH))
        size = math.gcd(len(self.rows), 1 << most.bit_length() - 1)
        blocks = tuple(each.reshape(-1, size, *each.shape[1:]) for each in (self.values, self.columns, self.rows))
        start = jnp.zeros((self.shape[0], dense.shape[1]), jnp.result_type(self.values, dense))
        return lax.scan(add_block, varying_like(start, self, dense), blocks)[0]


@jit(any_order=True)
def chunked(matrix: Compressed) -> Chunks:
    # Without the barrier, XLA would do all this to constant rows while it compiles, and very slowly.
    starts, count = lax.optimization_barrier(jnp.asarray(matrix.starts)), len(matrix.values) // CHUNK
    ends = jnp.cumsum(-(-jnp.diff(starts) // CHUNK))
    rows = jnp.cumsum(jax.ops.segment_sum(jnp.ones_like(ends), ends, count, indices_are_sorted=True))
    first = starts[rows] + CHUNK * (jnp.arange(count, dtype=ends.dtype) - jnp.pad(ends, (1, 0))[rows])
    places = first[:, None] + jnp.arange(CHUNK, dtype=ends.dtype)
    inside = places < starts[jnp.minimum(rows + 1, len(ends))][:, None]
    cut = jax.vmap(functools.partial(lax.dynamic_slice_in_dim, slice_size=CHUNK), (None, 0))
    values, columns = cut(matrix.values, first), cut(matrix.columns, first)
    return Chunks(
        jnp.where(inside, values, 0), jnp.where(inside, columns, matrix.width), rows, (len(ends), matrix.width)
    )


@jit("shape")
def from_coordinates(values: Array, rows: Array, columns: Array, shape: tuple[int, int]) -> tuple[Array, Array, Array]:
    """The parts of the CSR form. Repeated entries are added, a stored 0 stays, and any outside `shape` are dropped."""
    rows = jnp.where((rows < shape[0]) & (columns < shape[1]), rows, shape[0])
    rows, columns, order = lax.sort((rows, columns, jnp.arange(len(rows), dtype=rows.dtype)), num_keys=2)
    first = ((rows != jnp.roll(rows, 1)) | (columns != jnp.roll(columns, 1))) | (jnp.arange(len(rows)) == 0)
    entry = jnp.cumsum(first) - 1
    totals = jax.ops.segment_sum(values[order], entry, len(rows), indices_are_sorted=True)
    counts = jax.ops.segment_sum(jnp.ones_like(rows), rows, shape[0], indices_are_sorted=True)
    return jnp.where(first, totals[entry], 0), jnp.where(first, columns, shape[1]), jnp.pad(jnp.cumsum(counts), (1, 0))
