"""Squared distances that keep their digits beside rows that lie far away."""

import jax.numpy as jnp
from jax import Array, lax

from jaxml import distances
from jaxml._runtime.numerics import FEW_COLUMNS, dot, typical_row

# A square must be this many times its rounding error.
_SAFE_DIGITS = 1000


def accurate_squares(a: Array, b: Array, counted: Array) -> Array:
    """Squared distances by a product or, if rounding could spoil any of those that are `counted`, by differences."""
    if a.shape[1] <= FEW_COLUMNS:
        return distances.squared_euclidean(a, b)
    left, right = a - typical_row(b), b - typical_row(b)
    norms = (left**2).sum(axis=1)[:, None] + (right**2).sum(axis=1)
    squares = jnp.maximum(norms - dot(2 * left, right.T), 0)
    doubtful = (counted & (squares < _SAFE_DIGITS * jnp.finfo(a.dtype).eps * norms)).any()
    return lax.cond(doubtful, lambda: jnp.sum((a[:, None] - b) ** 2, axis=-1), lambda: squares)
