"""Nearest-neighbour search over rows that are sharded across devices, without gathering them on one."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxml._neighbors.search import nearest
from jaxml._runtime.jit import jit
from jaxml._runtime.placement import row_sharding, rows_of_shards
from jaxml._runtime.tracing import to_host
from jaxml._runtime.types import AnyArray

_QUERIES_PER_BLOCK = 1024


@jit("k", "shardings", any_order=True)
def _search(
    queries: Array, gallery: Array, excluded: Array, allowed: Array, k: int,
    shardings: tuple[NamedSharding | None, NamedSharding | None],
) -> tuple[Array, Array]:  # fmt: skip
    """Send each block of queries to every device, search each device's gallery rows, and merge the k nearest."""
    (of_queries, of_gallery), count = shardings, len(queries)
    size, sharding = min(count, _QUERIES_PER_BLOCK), of_gallery or of_queries
    assert sharding is not None
    axis = sharding.spec[0]

    def on_device(queries: Array, gallery: Array, excluded: Array, allowed: Array) -> tuple[Array, Array]:
        first = lax.axis_index(axis)
        if of_gallery is None:  # Every device has the whole gallery, so its queries need not move.
            own = lax.dynamic_slice_in_dim(excluded, first * len(queries), len(queries))
            return lax.all_gather(nearest(queries, gallery, k, own, allowed), axis, tiled=True)
        first, here = first * len(gallery), lax.dynamic_slice_in_dim(allowed, first * len(gallery), len(gallery))

        def search_block(rows: Array) -> tuple[Array, Array]:
            block = queries[rows] if of_queries is None else rows_of_shards(queries, rows, of_queries)
            squares, index = nearest(block, gallery, min(k, len(gallery)), excluded[rows] - first, here)
            squares, index = lax.sort(lax.all_gather((squares, index + first), axis, axis=1, tiled=True), num_keys=2)
            return squares[:, :k], index[:, :k]

        blocks = jnp.minimum(jnp.arange(-(-count // size) * size), count - 1).reshape(-1, size)
        return jax.tree.map(lambda found: found.reshape(-1, k)[:count], lax.map(search_block, blocks))

    specs = *(PartitionSpec() if each is None else each.spec for each in shardings), PartitionSpec(), PartitionSpec()
    mapped = jax.shard_map(on_device, mesh=sharding.mesh, in_specs=specs, out_specs=PartitionSpec(), check_vma=False)
    return mapped(queries, gallery, excluded, allowed)


def nearest_on_devices(
    queries: AnyArray, gallery: AnyArray, k: int, excluded: AnyArray | None, allowed: AnyArray | None
) -> tuple[Array, Array]:
    """Like `neighbors.nearest`, but the queries, the gallery or both may be sharded."""
    if not any(shardings := (row_sharding(queries), row_sharding(gallery))):
        return nearest(queries, gallery, k, excluded, allowed)
    excluded = np.full(len(queries), -1, np.int32) if excluded is None else excluded
    allowed = np.ones(len(gallery), bool) if allowed is None else allowed
    return to_host(_search(queries, gallery, excluded, allowed, k, shardings))
