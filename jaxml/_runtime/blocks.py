"""Apply a function to rows in blocks, so that memory use stays bounded.

Rows in host memory go to the device a block at a time, rows on a device are scanned, and
row-sharded arrays are scanned on each shard. `function` must be a module-level function, or come
from `with_settings`, since it is part of the compilation cache's key. Pass values that vary in `shared`.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxml._runtime.jit import jit
from jaxml._runtime.padding import pad_rows, padded_size
from jaxml._runtime.placement import row_sharding, shard_like, split
from jaxml._runtime.progress import bar
from jaxml._runtime.tracing import accelerator_path, is_traced, to_device, under_transform, varying_like

T = TypeVar("T")
Blocks = tuple[object, ...]
"""A tuple of arrays or pytrees whose leading axis indexes the rows. Its first element must be an array."""

# Small enough to stay in a CPU's cache. Accelerators need larger blocks to stay busy.
_CPU_BLOCK_ELEMENTS = 2**21
_ACCELERATOR_BLOCK_ELEMENTS = 2**26
_MAX_BLOCK_ROWS = 2**16


@dataclasses.dataclass(frozen=True)
class with_settings(Generic[T]):
    """Bind leading arguments like `functools.partial`, but compare by value so that compiled programs are reused."""

    function: Callable[..., T]
    settings: tuple[object, ...]

    def __call__(self, *arguments: object) -> T:
        return self.function(*self.settings, *arguments)


class Largest(NamedTuple):
    """A part of a block's result that `sum_rows` combines by the maximum. It is at least 0, and has no derivative."""

    values: Array


def _combined(add: Callable[..., Array], most: Callable[..., Array], *trees: T) -> T:
    def combine(*parts: Array | Largest) -> Array | Largest:
        return jax.tree.map(most, *parts) if isinstance(parts[0], Largest) else add(*parts)

    return jax.tree.map(combine, *trees, is_leaf=lambda part: isinstance(part, Largest))


def _added(total: T, term: T) -> T:
    return _combined(jnp.add, jnp.maximum, total, term)


def block_rows(n: int, width: int, least: int = 16) -> int:
    """The block size that splits `n` rows evenly within the memory budget, if each row takes `width` numbers."""
    budget = _ACCELERATOR_BLOCK_ELEMENTS if accelerator_path() else _CPU_BLOCK_ELEMENTS
    most = min(max(budget // width, least), _MAX_BLOCK_ROWS)
    return -(-n // -(-n // most))


def _length(rows: Blocks) -> int:
    return len(jax.tree.leaves(rows)[0])


def _on_host(shared: object, rows: Blocks) -> bool:
    return isinstance(rows[0], np.ndarray) and not under_transform(shared, rows)


def _host_blocks(rows: Blocks, size: int, progress: bool | None) -> Iterator[tuple[int, Blocks]]:
    """Yield each block's number of real rows, together with the padded block."""
    n, rows = _length(rows), jax.tree.map(np.asarray, rows)
    size = padded_size(size, cubic=size < n) if size >= 16 or size == n else size
    for start in bar("blocks", progress, range(0, n, size)) if n > size else [0]:
        yield min(size, n - start), pad_rows(jax.tree.map(lambda x, i=start: x[i : i + size], rows), size)


def _window(rows: Blocks, index: Array, size: int) -> tuple[Array, Blocks]:
    """The start and the rows of block `index`. The last block overlaps the one before, so all have the same shape."""
    start = jnp.minimum(index * size, _length(rows) - size)
    return start, jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), rows)


@jit("function")
def _on_block(function: Callable[..., T], shared: object, rows: Blocks, total: T | None = None) -> T:
    result = function(shared, *rows)
    return result if total is None else _added(total, result)


def _scan_map(function: Callable[..., T], size: int, shared: object, rows: Blocks) -> T:
    n = _length(rows)
    if n <= size:
        return function(shared, *rows)
    count = -(-n // size)
    blocks = lax.map(jax.checkpoint(lambda i: function(shared, *_window(rows, i, size)[1])), jnp.arange(count))
    overlap = count * size - n
    return jax.tree.map(lambda b: jnp.concatenate([b[:-1].reshape(-1, *b.shape[2:]), b[-1, overlap:]]), blocks)


def _scan_sum(function: Callable[..., T], size: int, shared: object, rows: Blocks) -> T:
    n = _length(rows)
    if n <= size:
        return function(shared, jnp.ones(n, bool), *rows)

    @jax.checkpoint
    def term(index: Array) -> T:
        start, block = _window(rows, index, size)
        return function(shared, start + jnp.arange(size) >= index * size, *block)

    zero = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), jax.eval_shape(term, 0))
    indices = jnp.arange(-(-n // size))
    return lax.scan(lambda total, i: (_added(total, term(i)), None), varying_like(zero, shared, rows), indices)[0]


@jit("function", "size", "sharding", "summed")
def _on_devices(
    function: Callable[..., T], shared: object, rows: Blocks, size: int, sharding: NamedSharding | None, summed: bool
) -> T:
    scan = functools.partial(_scan_sum if summed else _scan_map, function, size)
    if sharding is None:
        return scan(*jax.tree.map(jnp.asarray, (shared, rows)))

    def on_shard(shared: object, rows: Blocks) -> T:
        result = scan(shared, rows)
        add, most = (functools.partial(each, axis_name=sharding.spec[0]) for each in (lax.psum, lax.pmax))
        return _combined(add, lambda values: most(lax.stop_gradient(values)), result) if summed else result

    everywhere = PartitionSpec()
    return jax.shard_map(
        on_shard,
        mesh=sharding.mesh,
        in_specs=(everywhere, sharding.spec),
        out_specs=everywhere if summed else sharding.spec,
        check_vma=False,
    )(shared, split(rows, sharding))


def map_rows(
    function: Callable[..., T],
    shared: object,
    *rows: object,
    width: int,
    least: int = 16,
    sharding: NamedSharding | None = None,
    progress: bool | None = False,
) -> T:
    """Concatenate `function(shared, *blocks)` over all blocks. The result is on the host if the rows were."""
    size, sharding = block_rows(_length(rows), width, least), sharding or row_sharding(rows[0])
    if not _on_host(shared, rows):
        return _on_devices(function, shared, shard_like(rows, sharding), size, sharding, summed=False)
    joined, start, shared = None, 0, shared if size == _length(rows) else to_device(shared)
    on_block = _on_block.for_a_loop()
    for count, block in _host_blocks(rows, size, progress):
        parts, structure = jax.tree.flatten(on_block(function, shared, block))
        if is_traced(parts):  # A user's function closes over a tracer.
            return _on_devices(function, shared, rows, size, None, summed=False)
        joined = joined or [np.empty((_length(rows), *part.shape[1:]), part.dtype) for part in parts]
        for table, part in zip(joined, parts, strict=True):
            table[start : start + count] = np.asarray(part)[:count]
        start += count
    return jax.tree.unflatten(structure, joined or [])


def sum_rows(
    function: Callable[..., T],
    shared: object,
    *rows: object,
    width: int,
    least: int = 16,
    sharding: NamedSharding | None = None,
    progress: bool | None = False,
) -> T:
    """Sum `function(shared, counted, *blocks)` over all blocks.

    `counted` is a mask that is False for padding and for rows seen in an earlier block. `function` must ignore those.
    """
    size, sharding = block_rows(_length(rows), width, least), sharding or row_sharding(rows[0])
    if not _on_host(shared, rows):
        return _on_devices(function, shared, shard_like(rows, sharding), size, sharding, summed=True)
    total, on_block = None, _on_block.for_a_loop()
    for count, block in _host_blocks(rows, size, progress):
        block = (np.arange(_length(block)) < count, *block)
        if count == _length(rows):
            return on_block(function, shared, block)
        if total is None:  # Starting from zeros lets all the blocks share one program.
            shapes, shared = jax.eval_shape(functools.partial(_on_block, function), shared, block), to_device(shared)
            total = to_device(jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), shapes))
        # Each block crosses while the one before is summed. Without the wait, they would fill the device's memory.
        previous, total = total, on_block(function, shared, jax.device_put(block), total)
        _wait_for(previous)
    assert total is not None
    return _wait_for(total)


def _wait_for(tree: T) -> T:
    return tree if is_traced(tree) else jax.block_until_ready(tree)


def counted_weights(counted: Array, weights: Array | None, dtype: DTypeLike) -> Array:
    """Return the weight of each row of a block, which is 0 wherever `counted` is False."""
    return counted.astype(dtype) if weights is None else counted * weights


def sample_index(n: int, size: int) -> np.ndarray:
    """Sample at most `size` row indices with a fixed seed. A strided sample could be biased if the data is ordered."""
    return np.arange(n) if n <= size else np.sort(np.random.default_rng(0).choice(n, size, replace=False))
