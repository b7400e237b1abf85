"""Passes over rows in blocks of bounded size, wherever the rows are.

Rows in host memory go to the device a block at a time, rows on a device are scanned, and
row-sharded arrays are scanned on each shard. `function` must be a module-level function, since it
is part of the cache key; what varies goes in `shared`.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxml._runtime.compilation import compiled, is_traced, under_transform
from jaxml._runtime.progress import bar

# Small enough to stay in a CPU's cache. Accelerators need larger blocks to stay busy.
_CPU_BLOCK_ELEMENTS = 2**21
_ACCELERATOR_BLOCK_ELEMENTS = 2**26
_MAX_BLOCK_ROWS = 2**16


def row_sharding(x: Any) -> NamedSharding | None:
    """How the rows of `x` are split over devices, or None if they are not."""
    sharding = jax.typeof(x).sharding if is_traced(x) else getattr(x, "sharding", None)
    if isinstance(sharding, NamedSharding) and len(sharding.spec) and sharding.spec[0] is not None:
        return NamedSharding(sharding.mesh, PartitionSpec(sharding.spec[0]))
    return None


def block_rows(n: int, width: int, least: int = 16) -> int:
    """Rows in each of the equal blocks that cover `n`, when a row needs `width` numbers of room."""
    budget = _CPU_BLOCK_ELEMENTS if jax.default_backend() == "cpu" else _ACCELERATOR_BLOCK_ELEMENTS
    most = min(max(budget // width, least), _MAX_BLOCK_ROWS)
    return -(-n // -(-n // most))


def round_up(n: int) -> int:
    """The next of a few sizes an octave, so that batches of varying size share compiled code."""
    step = max(1 << max(n.bit_length() - 4, 0), 8)
    return -(-n // step) * step


def pad_rows(x: np.ndarray, size: int) -> np.ndarray:
    """Repeat the last row, which unlike zeros is valid input for any function."""
    return x if len(x) == size else np.concatenate([x, np.repeat(x[-1:], size - len(x), axis=0)])


def _on_host(shared: Any, rows: tuple[Any, ...]) -> bool:
    return isinstance(rows[0], np.ndarray) and not under_transform(shared, rows)


def _host_blocks(rows: tuple[Any, ...], size: int, progress: bool | None) -> Iterator[tuple[int, Any]]:
    n, rows = len(rows[0]), jax.tree.map(np.asarray, rows)
    for start in bar("blocks", progress if n > size else False, range(0, n, size)):
        yield min(size, n - start), jax.tree.map(lambda x, i=start: pad_rows(x[i : i + size], size), rows)


def _window(rows: tuple[Any, ...], index: Array, size: int) -> tuple[Array, Any]:
    """Block `index`. The last block overlaps its neighbour, so that one shape serves all."""
    start = jnp.minimum(index * size, len(rows[0]) - size)
    return start, jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), rows)


@compiled("function")
def _call(function: Callable[..., Any], shared: Any, rows: tuple[Any, ...]) -> Any:
    return function(shared, *rows)


def _scan_map(function: Callable[..., Any], size: int, shared: Any, rows: tuple[Any, ...]) -> Any:
    n = len(rows[0])
    if n <= size:
        return function(shared, *rows)
    count = -(-n // size)
    blocks = lax.map(jax.checkpoint(lambda i: function(shared, *_window(rows, i, size)[1])), jnp.arange(count))
    overlap = count * size - n
    return jax.tree.map(lambda b: jnp.concatenate([b[:-1].reshape(-1, *b.shape[2:]), b[-1, overlap:]]), blocks)


def _scan_sum(function: Callable[..., Any], size: int, shared: Any, rows: tuple[Any, ...]) -> Any:
    n = len(rows[0])
    if n <= size:
        return function(shared, jnp.ones(n, bool), *rows)

    @jax.checkpoint
    def term(index: Array) -> Any:
        start, block = _window(rows, index, size)
        return function(shared, start + jnp.arange(size) >= index * size, *block)

    zero = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), jax.eval_shape(term, 0))
    indices = jnp.arange(-(-n // size))
    return lax.scan(lambda total, i: (jax.tree.map(jnp.add, total, term(i)), None), zero, indices)[0]


@compiled("function", "size", "sharding", "summed")
def _on_devices(
    function: Callable[..., Any], shared: Any, rows: Any, size: int, sharding: NamedSharding | None, summed: bool
) -> Any:
    scan = functools.partial(_scan_sum if summed else _scan_map, function, size)
    if sharding is None:
        return scan(shared, rows)

    def on_shard(shared: Any, rows: Any) -> Any:
        result = scan(shared, rows)
        return lax.psum(result, sharding.spec[0]) if summed else result

    whole = PartitionSpec()
    return jax.shard_map(
        on_shard,
        mesh=sharding.mesh,
        in_specs=(whole, sharding.spec),
        out_specs=whole if summed else sharding.spec,
        check_vma=False,
    )(shared, _split(rows, sharding))


def _split(rows: Any, sharding: NamedSharding) -> Any:
    """On explicit axes, `shard_map` will not split a replicated array by itself."""
    return jax.sharding.reshard(rows, sharding) if sharding.mesh.explicit_axes else rows


def to_device(tree: Any) -> Any:
    """Move the host's leaves once, ahead of many calls. The rest may span hosts, and stay put."""
    return jax.tree.map(lambda leaf: leaf if isinstance(leaf, jax.Array) else jax.device_put(leaf), tree)


def shard_like(rows: Any, sharding: NamedSharding | None) -> Any:
    """Split whatever is still on the host in the same way as the other rows."""

    def place(x: Any) -> Any:
        if sharding is None or is_traced(x) or row_sharding(x) == sharding:
            return x
        return jax.device_put(x, sharding)

    return jax.tree.map(place, rows)


def map_rows(
    function: Callable[..., Any],
    shared: Any,
    *rows: Any,
    width: int,
    least: int = 16,
    sharding: NamedSharding | None = None,
    progress: bool | None = False,
) -> Any:
    """`function(shared, *blocks)` for all rows, joined."""
    size = block_rows(len(rows[0]), width, least)
    if not _on_host(shared, rows):
        sharding = sharding or row_sharding(rows[0])
        return _on_devices(function, shared, shard_like(rows, sharding), size, sharding, summed=False)
    shared = to_device(shared)
    parts = [
        jax.tree.map(lambda out, count=count: np.asarray(out)[:count], _call(function, shared, block))
        for count, block in _host_blocks(rows, round_up(size), progress)
    ]
    return jax.tree.map(lambda *pieces: jax.device_put(np.concatenate(pieces)), *parts)


@compiled("function")
def _add_call(function: Callable[..., Any], total: Any, shared: Any, rows: tuple[Any, ...]) -> Any:
    return jax.tree.map(jnp.add, total, _call(function, shared, rows))


def sum_rows(
    function: Callable[..., Any],
    shared: Any,
    *rows: Any,
    width: int,
    least: int = 16,
    sharding: NamedSharding | None = None,
    progress: bool | None = False,
) -> Any:
    """The sum of `function(shared, counted, *blocks)`, which must leave out rows that are not `counted`."""
    size = block_rows(len(rows[0]), width, least)
    if not _on_host(shared, rows):
        sharding = sharding or row_sharding(rows[0])
        return _on_devices(function, shared, shard_like(rows, sharding), size, sharding, summed=True)
    total, size, shared = None, round_up(size), to_device(shared)
    for count, block in _host_blocks(rows, size, progress):
        arguments = shared, (np.arange(size) < count, *block)
        if count == len(rows[0]):
            return _call(function, *arguments)
        if total is None:
            shapes = jax.eval_shape(functools.partial(_call, function), *arguments)
            total = jax.tree.map(lambda like: jax.device_put(np.zeros(like.shape, like.dtype)), shapes)
        before, total = total, _add_call(function, total, *arguments)
        jax.block_until_ready(before)  # Keeps one block queued, not all of them.
    return total


def counted_weights(counted: Array, weights: Array | None, dtype: Any) -> Array:
    """The weight of each row of a block: 0 for padding."""
    return counted.astype(dtype) if weights is None else counted * weights


@compiled("sharding")
def _take(x: Array, index: Array, sharding: NamedSharding | None) -> Array:
    if sharding is None:
        return x[index]

    def on_shard(rows: Array, index: Array) -> Array:
        local = index - lax.axis_index(sharding.spec[0]) * len(rows)
        here = ((local >= 0) & (local < len(rows))).reshape(-1, *[1] * (rows.ndim - 1))
        return lax.psum(jnp.where(here, rows[local], 0), sharding.spec[0]).astype(rows.dtype)

    specs = (sharding.spec, PartitionSpec())
    return jax.shard_map(on_shard, mesh=sharding.mesh, in_specs=specs, out_specs=PartitionSpec())(x, index)


def take_rows(x: Any, index: Any) -> Any:
    """`x[index]`, on every device. Only the chosen rows of a sharded array travel."""
    if x is None:
        return None
    if isinstance(x, np.ndarray) and not is_traced(index):
        return x[np.asarray(index)]
    return _take(x, index, row_sharding(x))


def sample_index(n: int, size: int) -> np.ndarray:
    """A fixed, scattered choice of at most `size` rows. A stride would alias with ordered data."""
    return np.arange(n) if n <= size else np.sort(np.random.default_rng(0).choice(n, size, replace=False))


def on_every_device(arrays: Any) -> Any:
    """For work that needs all the rows at once, such as an exact kernel."""
    return jax.tree.map(lambda x: x if row_sharding(x) is None else gather(x, row_sharding(x)), arrays)


@compiled("sharding")
def gather(x: Any, sharding: NamedSharding | None) -> Any:
    """All the rows of narrow arrays, such as embeddings or labels, on every device."""
    if sharding is None:
        return x
    return jax.shard_map(
        lambda rows: lax.all_gather(rows, sharding.spec[0], tiled=True),
        mesh=sharding.mesh,
        in_specs=sharding.spec,
        out_specs=PartitionSpec(),
        check_vma=False,
    )(_split(x, sharding))
