"""Distances between every row of `a` and every row of `b`."""

from collections.abc import Callable
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxml._runtime.numerics import as_float, dot, safe_sqrt

__all__ = ["euclidean", "manhattan", "squared_euclidean"]

# Up to this many columns, differences are as fast as a matrix product.
_FEW_COLUMNS = 4

_F = TypeVar("_F", bound=Callable[..., Array])


def _jit(function: _F) -> _F:
    """`jax.jit` would erase a public signature for type checkers."""
    return cast(_F, jax.jit(function))


@_jit
def squared_euclidean(a: Float[Array, "n d"], b: Float[Array, "m d"]) -> Float[Array, "n m"]:
    """‖a - b‖², by a matrix product: fast, and accurate relative to the spread of the data.

    >>> squared_euclidean(jnp.array([[0.0, 0.0]]), jnp.array([[3.0, 4.0]])).tolist()
    [[25.0]]
    """
    a, b = as_float(a), as_float(b)
    if a.shape[1] == b.shape[1] <= _FEW_COLUMNS:
        return sum(((a[:, i, None] - b[:, i]) ** 2 for i in range(1, a.shape[1])), (a[:, :1] - b[:, 0]) ** 2)
    # A common offset would cancel catastrophically in the expansion.
    centre = lax.stop_gradient(b.mean(axis=0))
    a, b = a - centre, b - centre
    return jnp.maximum((a * a).sum(axis=1)[:, None] + (b * b).sum(axis=1) - dot(2 * a, b.T), 0)


@_jit
def euclidean(a: Float[Array, "n d"], b: Float[Array, "m d"]) -> Float[Array, "n m"]:
    """‖a - b‖, from differences: exactly 0 between equal rows, where its gradient is 0 too.

    >>> euclidean(jnp.array([[0.0, 0.0]]), jnp.array([[3.0, 4.0]])).tolist()
    [[5.0]]
    """
    return safe_sqrt(((as_float(a)[:, None] - as_float(b)) ** 2).sum(axis=-1))


@_jit
def manhattan(a: Float[Array, "n d"], b: Float[Array, "m d"]) -> Float[Array, "n m"]:
    """‖a - b‖₁.

    >>> manhattan(jnp.array([[0.0, 0.0]]), jnp.array([[3.0, 4.0]])).tolist()
    [[7.0]]
    """
    return jnp.abs(as_float(a)[:, None] - as_float(b)).sum(axis=-1)
