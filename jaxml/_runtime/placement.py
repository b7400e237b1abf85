"""Moving rows between the host, one device and many."""

import functools
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxml._runtime import devices
from jaxml._runtime.jit import jit
from jaxml._runtime.limits import memory_limit
from jaxml._runtime.tracing import is_traced, stays_on_host, to_host, under_transform
from jaxml._runtime.types import AnyArray

T = TypeVar("T")

# The share of an accelerator's memory that one array of rows may take. Larger ones cross in blocks.
_RESIDENT_SHARE = 0.25


def row_sharding(x: object) -> NamedSharding | None:
    """How the rows of `x` are split over devices, or None if they are not."""
    sharding = jax.typeof(x).sharding if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
    if isinstance(sharding, NamedSharding) and len(sharding.spec) and sharding.spec[0] is not None:
        return NamedSharding(sharding.mesh, PartitionSpec(sharding.spec[0]))
    return None


def place(x: AnyArray) -> AnyArray:
    """`x` where work on it is cheapest. On a CPU that is NumPy, which shares its memory and needs no programs."""
    if is_traced(x) or row_sharding(x) is not None:
        return x
    if stays_on_host(x):
        return to_host(x)
    # A wider type would be rounded on its way, before its offset is taken off.
    fits = isinstance(x, np.ndarray) and x.dtype.itemsize <= 4 and x.nbytes <= _RESIDENT_SHARE * memory_limit()
    if not fits or x.dtype in (np.int32, np.uint32) or under_transform():
        return x
    return jax.device_put(x.copy() if devices.platform() == "cpu" else x).block_until_ready()


def differentiable_on_mesh(x: AnyArray) -> AnyArray:
    """JAX takes a gradient on explicit axes only under `jax.set_mesh`. Without that, they are made automatic.

    A trace cannot change its mesh, so there the rows are gathered.
    """
    if is_traced(x):
        return gather_shards(x)
    sharding = row_sharding(x)
    if sharding is None or not isinstance(sharding.mesh, Mesh) or not jax.sharding.get_abstract_mesh().empty:
        return x
    return jax.device_put(
        x,
        NamedSharding(
            Mesh(sharding.mesh.devices, sharding.mesh.axis_names, (AxisType.Auto,) * len(sharding.mesh.axis_names)),
            sharding.spec,
        ),
    )


def split(rows: T, sharding: NamedSharding) -> T:
    """On explicit axes, `shard_map` will not split a replicated array by itself."""
    return jax.sharding.reshard(rows, sharding) if sharding.mesh.explicit_axes else rows


def shard_like(rows: T, sharding: NamedSharding | None) -> T:
    """Split whatever is still on the host in the same way as the other rows."""

    def put(x: AnyArray) -> AnyArray:
        if sharding is None or is_traced(x) or row_sharding(x) == sharding:
            return x
        return jax.device_put(np.array(x) if isinstance(x, np.ndarray) else x, sharding)

    return jax.tree.map(put, rows)


def rows_of_shards(shard: Array, index: Array, sharding: NamedSharding) -> Array:
    """Inside `shard_map`: the rows `index` of the whole array, on every device."""
    local = index - lax.axis_index(sharding.spec[0]) * len(shard)
    here = ((local >= 0) & (local < len(shard))).reshape(-1, *[1] * (shard.ndim - 1))
    return lax.psum(jnp.where(here, shard[local], 0), sharding.spec[0]).astype(shard.dtype)


@jit("sharding")
def _take(x: Array, index: Array, sharding: NamedSharding | None) -> Array:
    if sharding is None:
        return jnp.asarray(x)[index]

    specs = (sharding.spec, PartitionSpec())
    return jax.shard_map(
        functools.partial(rows_of_shards, sharding=sharding),
        mesh=sharding.mesh,
        in_specs=specs,
        out_specs=PartitionSpec(),
    )(split(x, sharding), index)


def take_rows(tree: T, index: AnyArray, sharding: NamedSharding | None = None) -> T:
    """`x[index]` for each array. Only the chosen rows of a sharded one travel.

    A trace does not show automatic axes, so there the `sharding` must be given.
    """

    def take(x: AnyArray) -> AnyArray:
        if hasattr(x, "tocsr"):  # SciPy's sparse rows.
            return x[np.asarray(index)]
        if is_traced(x) and sharding is not None:
            return _take(x, index, sharding)
        if (
            is_traced(x)
            and row_sharding(x) is None
            and not is_traced(index)
            and np.array_equal(index, np.arange(len(x)))
        ):
            return x
        if isinstance(x := place(x) if isinstance(x, jax.Array) else x, np.ndarray) and not is_traced(index):
            return x[np.asarray(index)]
        rows = _take(x, index, row_sharding(x))
        return place(rows if row_sharding(x) is None else to_host(rows))

    return jax.tree.map(take, tree)


@jit("sharding")
def gather(x: T, sharding: NamedSharding | None) -> T:
    """All the rows of narrow arrays, such as embeddings or labels, on every device."""
    if sharding is None:
        return x
    return jax.shard_map(
        lambda rows: lax.all_gather(rows, sharding.spec[0], tiled=True),
        mesh=sharding.mesh,
        in_specs=sharding.spec,
        out_specs=PartitionSpec(),
        check_vma=False,
    )(split(x, sharding))


def gather_shards(tree: T) -> T:
    """Sharded arrays in one place, for work that needs all the rows at once."""

    def join(x: AnyArray) -> AnyArray:
        if row_sharding(x) is None or isinstance(x, np.ndarray):
            return x
        return to_host(x if not is_traced(x) and x.is_fully_addressable else gather(x, row_sharding(x)))

    return jax.tree.map(join, tree)
