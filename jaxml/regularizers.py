"""Regularisers: pure functions of an operator T, which may be stored either way round."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxml._runtime.numerics import dot, safe_sqrt

__all__ = ["gram_norm", "squared_gram_norm", "trace"]


def gram_norm(operator: Float[Array, "d r"]) -> Float[Array, ""]:
    """‖T*T‖_F, the Frobenius norm of the Mahalanobis matrix (Maurer 2008).

    >>> gram_norm(jnp.array([[2.0, 0.0]])).item()
    4.0
    """
    return safe_sqrt(squared_gram_norm(operator))


def squared_gram_norm(operator: Float[Array, "d r"]) -> Float[Array, ""]:
    """‖T*T‖_F² (Jin, Wang and Zhou 2009).

    >>> squared_gram_norm(jnp.array([[2.0, 0.0]])).item()
    16.0
    """
    # Both Gram matrices have this norm, so form the smaller.
    tall = operator if operator.shape[0] >= operator.shape[1] else operator.T
    return jnp.sum(dot(tall.T, tall) ** 2)


def trace(operator: Float[Array, "d r"]) -> Float[Array, ""]:
    """‖T‖_F², the trace of the Mahalanobis matrix.

    >>> trace(jnp.array([[2.0, 1.0]])).item()
    5.0
    """
    return jnp.sum(operator**2)
