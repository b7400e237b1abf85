"""Choosing a few diverse rows, as the destinations of a transport."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxml import _widths
from jaxml._inputs import arrays, settings
from jaxml._model.metric import released
from jaxml._runtime.compilation import compiled
from jaxml._runtime.padding import pad_rows, pad_weights, size_for, trim
from jaxml._runtime.placement import whole
from jaxml._runtime.tracing import is_traced
from jaxml.typing import Rows

__all__ = ["select"]

_EXACT_RADIUS_ROWS = 2**15


@compiled(("method",))
def _greedy(x: Array, counted: Array, least: int, most: int, radius: Array | None, method: str) -> tuple[Array, Array]:
    x = lax.stop_gradient(x)
    stride = -(-len(x) // _EXACT_RADIUS_ROWS)
    radius = _widths.mean_distance(x[::stride], counted[::stride]) if radius is None else radius

    def wanted(state: tuple[Array, ...]) -> Array:
        count, _, _, nearest = state
        return (count < most) & ((count < least) | (nearest.max() > radius))

    def add(state: Any) -> Any:
        count, index, score, nearest = state
        row = jnp.argmax(score).astype(index.dtype)
        away = jnp.sqrt(jnp.sum((x - x[row]) ** 2, axis=1))
        score = jnp.where(count == 0, away, score + away if method == "sum" else jnp.minimum(score, away))
        score = jnp.where(counted > 0, score, -jnp.inf)
        return count + 1, index.at[count].set(row), score.at[row].set(-jnp.inf), jnp.minimum(nearest, away)

    norms = jnp.sum(x**2, axis=1)
    first = (jnp.int32(0), jnp.full(len(x), -1, jnp.int32), norms, jnp.full_like(norms, jnp.inf))
    count, index, _, _ = lax.while_loop(wanted, add, first)
    return index, count


def select(
    x: Rows, min_count: int = 1, *, count: int | None = None, radius: ArrayLike | None = None, method: str = "sum"
) -> Array:
    """Choose landmarks greedily, starting from the row of largest norm.

    Args:
        x: The rows.
        min_count: It stops once there are so many and every row is within `radius` of one.
        count: Stop at exactly so many instead.
        radius: By default the mean distance.
        method: "sum", the paper's, adds the row with the largest sum of distances to those chosen. "farthest"
            adds the row farthest from its nearest landmark, and needs far fewer.

    Returns:
        Row numbers. Under `jit` with no `count`, one entry a row, padded with -1.

    Example:
        >>> select([[0.0], [1.0], [9.0], [10.0]]).tolist()
        [3, 0]

    References:
        Kar and Jain, Similarity-based Learning via Data Driven Embeddings, NIPS 2011.
    """
    x = whole(arrays.columns(x, "x"))
    settings.choice(method, "method", ("sum", "farthest"))
    least = settings.count(min_count, "min_count") if count is None else settings.count(count, "count")
    if least > len(x):
        raise ValueError(f"{least} landmarks were asked for, but x has only {len(x)} rows.")
    x = arrays.floats(x)
    radius = None if radius is None else settings.number(radius, "radius", x.dtype, zero_ok=True)[0]
    size, most = size_for(x), len(x) if count is None else least
    rows = pad_rows(x, size), pad_weights(None, len(x), size, x.dtype)
    index, found = _greedy(*rows, least, most, radius if count is None else x.dtype.type(0), method)
    return released(trim(index, most if is_traced(found) else int(found)))
