"""Choosing a few diverse rows, as the destinations of a transport."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxml import _widths
from jaxml._inputs import arrays, settings
from jaxml._runtime.compilation import compiled, is_traced

__all__ = ["select"]

_EXACT_RADIUS_ROWS = 2**15


@compiled("method")
def _greedy(x: Array, least: int, most: int, radius: Array | None, method: str) -> tuple[Array, Array]:
    x = lax.stop_gradient(x)
    radius = _widths.mean_distance(x[:: -(-len(x) // _EXACT_RADIUS_ROWS)]) if radius is None else radius

    def wanted(state: tuple[Array, ...]) -> Array:
        count, _, _, nearest = state
        return (count < most) & ((count < least) | (nearest.max() > radius))

    def add(state: Any) -> Any:
        count, index, score, nearest = state
        row = jnp.argmax(score).astype(index.dtype)
        away = jnp.sqrt(jnp.sum((x - x[row]) ** 2, axis=1))
        score = jnp.where(count == 0, away, score + away if method == "sum" else jnp.minimum(score, away))
        return count + 1, index.at[count].set(row), score.at[row].set(-jnp.inf), jnp.minimum(nearest, away)

    norms = jnp.sum(x**2, axis=1)
    first = (jnp.int32(0), jnp.full(len(x), -1, jnp.int32), norms, jnp.full_like(norms, jnp.inf))
    count, index, _, _ = lax.while_loop(wanted, add, first)
    return index, count


def select(x: Any, min_count: int = 1, *, count: int | None = None, radius: Any = None, method: str = "sum") -> Array:
    """The indices of landmarks, starting from the row of largest norm (after Kar and Jain 2011).

    "sum", the paper's method, adds the row with the largest sum of distances to those chosen.
    "farthest" adds the row farthest from its nearest landmark, and needs far fewer.

    It stops at exactly `count`, if that is given. Otherwise it stops once there are `min_count` and
    every row is within `radius` of one: by default the mean distance. Under `jit` that count is not
    known, so the result has one entry a row, padded with -1.

    >>> select([[0.0], [1.0], [9.0], [10.0]]).tolist()
    [3, 0]
    """
    x = arrays.columns(x, "x")
    settings.choice(method, "method", ("sum", "farthest"))
    least = settings.count(min_count, "min_count") if count is None else settings.count(count, "count")
    if least > len(x):
        raise ValueError(f"{least} landmarks were asked for, but x has only {len(x)} rows.")
    x = arrays.cast(x, arrays.float_type(x))
    radius = None if radius is None else settings.number(radius, "radius", x.dtype, zero_ok=True)[0]
    if count is not None:
        return _greedy(x, least, least, x.dtype.type(0), method)[0][:least]
    index, found = _greedy(x, least, len(x), radius, method)
    return index if is_traced(found) else index[: int(found)]
