"""Greedy selection of diverse rows, used by `landmarks.select` and for the landmarks of optimal transport."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxml import _widths
from jaxml._runtime.jit import jit
from jaxml._runtime.padding import padded_batch, trim
from jaxml._runtime.tracing import upper_bound, varying_like
from jaxml._runtime.types import AnyArray, Scalar

_EXACT_RADIUS_ROWS = 2**15


class _Choice(NamedTuple):
    found: Array
    rows: Array
    score: Array
    """The row with the highest score is added next."""
    nearest: Array
    """Each row's distance from its nearest landmark."""


@jit("method")
def _greedy(
    x: Array, origin: Array, counted: Array, least: int, most: int, radius: Array | None, method: str
) -> tuple[Array, Array]:
    x, stride = lax.stop_gradient(x), -(-len(x) // _EXACT_RADIUS_ROWS)
    x = jnp.where(counted[:, None] > 0, x, x[counted.argmax()])
    reach = _widths.mean_distance(x[::stride], counted[::stride]) if radius is None else radius
    limit = jnp.minimum(most, jnp.count_nonzero(counted))

    def wanted(choice: _Choice) -> Array:
        return (choice.found < limit) & ((choice.found < least) | (choice.nearest.max() > reach))

    def add(choice: _Choice) -> _Choice:
        found, rows, score, nearest = choice
        row = jnp.argmax(jnp.where(counted > 0, score, -jnp.inf)).astype(rows.dtype)
        away = jnp.sqrt(jnp.sum((x - x[row]) ** 2, axis=1))
        score = jnp.where(found == 0, away, score + away if method == "sum" else jnp.minimum(score, away))
        return _Choice(found + 1, rows.at[found].set(row), score.at[row].set(-jnp.inf), jnp.minimum(nearest, away))

    norms = jnp.sum(x * (x + 2 * origin), axis=1)  # Up to a constant, those of the rows before their shift.
    first = _Choice(jnp.int32(0), jnp.full(len(x), -1, jnp.int32), norms, jnp.full_like(norms, jnp.inf))
    last = lax.while_loop(wanted, add, varying_like(first, x, reach))
    return last.rows, last.found


def diverse_rows(
    x: AnyArray,
    origin: AnyArray,
    least: int,
    exactly: bool,
    radius: Scalar | None,
    method: str,
    counted: AnyArray | None = None,
) -> AnyArray:
    """Greedily select `least` diverse rows, or more unless `exactly` is True, and return their indices.

    `origin` was subtracted from the rows. Only rows marked in `counted` are chosen. Under a trace, the result is
    padded with -1 to a static length.
    """
    if least > len(x):
        raise ValueError(f"{least} landmarks were asked for, but x has only {len(x)} rows.")
    most, radius = (least, x.dtype.type(0)) if exactly else (len(x), radius)
    rows, _, mask = padded_batch(x, None, None if counted is None else counted.astype(x.dtype))
    index, found = _greedy(rows, origin.astype(x.dtype), mask, least, most, radius, method)
    return trim(index, upper_bound(found, most))
