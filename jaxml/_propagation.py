"""Virtual points for unlabelled rows: labels spread over the distinct rows, then balanced if the shares are known."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxml._neighbors.graph import spread_labels
from jaxml._neighbors.search import nearest
from jaxml._papers import rvml as paper
from jaxml._runtime.jit import jit
from jaxml._runtime.numerics import dot, nonzero, segment_sum
from jaxml._runtime.progress import silenced
from jaxml._runtime.tracing import to_host, varying_like
from jaxml._runtime.types import AnyArray
from jaxml._selection import copies
from jaxml._transport.sinkhorn import scaled_to

# Every row keeps this much of every class, so that any shares can be reached.
_FLOOR = 1e-6


def nodes(x: AnyArray, weights: AnyArray) -> AnyArray:
    """For each row, the one that stands for it in the graph. Copies would otherwise link only to each other."""
    with silenced():  # Its warning is about held-out scores.
        return copies.originals(*to_host((x, None, weights > 0))).astype("int32")


def _spread(
    x: Array, codes: Array, weights: Array, node: Array, spread: Array, num_classes: int, neighbors: int
) -> tuple[Array, Array]:
    """Each row's point, or 0 if no label reaches it, and whether it or a copy of it has a label."""
    own, counted = paper.class_points(codes, num_classes, x.dtype), (weights > 0).astype(x.dtype)
    sizes = segment_sum(counted, node, len(x))
    centres = x + segment_sum((x - x[node]) * counted[:, None], node, len(x)) / nonzero(sizes)[:, None]
    seeds = segment_sum(weights[:, None] * own, node, len(x))
    # Every class sends out the same amount, however many labels it has.
    found = spread_labels(centres, sizes > 0, seeds / nonzero(seeds.sum(axis=0)), neighbors, spread)
    known = (codes >= 0) | seeds.any(axis=1)[node]
    found = jnp.where((codes >= 0)[:, None], own, jnp.where(known[:, None], seeds[node], found[node]))
    totals = found.sum(axis=1, keepdims=True)
    reached = totals > np.finfo(x.dtype).tiny ** 0.9
    return found / jnp.where(reached, totals, 1) * reached, known


def _filled(x: Array, points: Array, weights: Array) -> Array:
    """A row that no label reaches takes the point of the nearest row that one does."""
    reached = points.any(axis=1)

    def sources() -> Array:
        return jnp.where(reached, own, nearest(x, x, 1, allowed=reached & (weights > 0))[1][:, 0])

    own = varying_like(jnp.arange(len(x), dtype="int32"), x, points, weights)
    return points[lax.cond(reached.all(), lambda: own, sources)]


def _balanced(points: Array, known: Array, weights: Array, shares: Array) -> Array:
    """The rows that are not `known` supply what each class lacks of its share, by an entropic transport."""
    labelled = dot(weights * known, points)
    shares = shares * (labelled > 0)
    masses = weights * ~known + np.finfo(points.dtype).eps ** 2  # Sinkhorn divides by them, so none may be quite 0.
    lacking = jnp.maximum(shares / shares.sum() * weights.sum() - labelled, _FLOOR * masses.sum())
    plan = scaled_to(points * ~known[:, None] + _FLOOR, masses / masses.sum(), lacking / lacking.sum())
    return jnp.where(known[:, None], points, plan / nonzero(plan.sum(axis=1, keepdims=True)))


@jit("num_classes", "neighbors")
def propagated(
    x: Array, codes: Array, weights: Array, node: Array, spread: Array, shares: Array | None, num_classes: int,
    neighbors: int,
) -> Array:  # fmt: skip
    """For rows that are padded at weight 0 with copies of the last, and whose code is -1 if they have no label."""
    points, known = _spread(x, codes, weights, node, spread, num_classes, neighbors)
    points = _filled(x, points, weights)
    return points if shares is None else _balanced(points, known, weights, shares)
