"""Distances between every row of `a` and every row of `b`."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxml._runtime.jit import jitted
from jaxml._runtime.numerics import FEW_COLUMNS, as_float, dot, safe_sqrt, typical_row
from jaxml._runtime.sharding import keeps_rows
from jaxml._runtime.tracing import broadcasting, constant

__all__ = ["euclidean", "manhattan", "squared_euclidean"]


def _centred(a: Array, b: Array) -> tuple[Array, Array]:
    """A common offset would cancel catastrophically in the expansion of the square."""
    centre = typical_row(constant(b))
    return a - centre, b - centre


@jax.custom_jvp
def _squares(a: Array, b: Array) -> Array:
    if a.shape[1] == b.shape[1] <= FEW_COLUMNS:
        return sum(((a[:, i, None] - b[:, i]) ** 2 for i in range(1, a.shape[1])), (a[:, :1] - b[:, 0]) ** 2)
    a, b = _centred(a, b)
    return jnp.maximum((a * a).sum(axis=1)[:, None] + (b * b).sum(axis=1) - 2 * dot(a, b.T), 0)


@_squares.defjvp
def _squares_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # By hand, so that a gradient is two products, with no other pass over the table. The small factors are
    # stacked as rows, since a CPU is slow at a product with the table transposed.
    def factors(own: Array, change: Array, other: Array) -> tuple[Array, Array]:
        moved = jnp.vstack([-2 * change.T, 2 * (own * change).sum(axis=1)])
        return moved, jnp.vstack([other.T, jnp.ones(len(other), other.dtype)])

    with broadcasting():
        a, b = _centred(*primals)
        (da, at_b), (db, at_a) = factors(a, tangents[0], b), factors(b, tangents[1], a)
        return _squares(*primals), dot(da.T, at_b) + dot(at_a.T, db)


@keeps_rows
@jitted
def squared_euclidean(a: Float[Array, "n d"], b: Float[Array, "m d"]) -> Float[Array, "n m"]:
    """‖a - b‖², by a matrix product: fast, and accurate relative to the spread of the data.

    Args:
        a: n rows.
        b: m rows of the same width.

    Returns:
        The n × m matrix, never negative.

    Examples:
        >>> squared_euclidean(jnp.array([[0.0, 0.0]]), jnp.array([[3.0, 4.0]])).tolist()
        [[25.0]]
    """
    return _squares(as_float(a), as_float(b))


@keeps_rows
@jitted
def euclidean(a: Float[Array, "n d"], b: Float[Array, "m d"]) -> Float[Array, "n m"]:
    """‖a - b‖, from differences: exactly 0 between equal rows, where its gradient is 0 too.

    Args:
        a: n rows.
        b: m rows of the same width.

    Returns:
        The n × m matrix.

    Examples:
        >>> euclidean(jnp.array([[0.0, 0.0]]), jnp.array([[3.0, 4.0]])).tolist()
        [[5.0]]
    """
    return safe_sqrt(((as_float(a)[:, None] - as_float(b)) ** 2).sum(axis=-1))


@keeps_rows
@jitted
def manhattan(a: Float[Array, "n d"], b: Float[Array, "m d"]) -> Float[Array, "n m"]:
    """‖a - b‖₁.

    Args:
        a: n rows.
        b: m rows of the same width.

    Returns:
        The n × m matrix.

    Examples:
        >>> manhattan(jnp.array([[0.0, 0.0]]), jnp.array([[3.0, 4.0]])).tolist()
        [[7.0]]
    """
    return jnp.abs(as_float(a)[:, None] - as_float(b)).sum(axis=-1)
