"""Kernels: pure functions from two sets of rows to their Gram matrix.

Bind parameters with `functools.partial`. A `gamma` left as None comes from the data: from the
training set in a fit, and from `b` in a direct call.
"""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxml import _widths, distances
from jaxml._runtime.numerics import as_float, dot

__all__ = ["hellinger_rbf", "laplacian", "linear", "normalized_rbf", "polynomial", "rbf"]


def linear(a: Float[Array, "n d"], b: Float[Array, "m d"]) -> Float[Array, "n m"]:
    """⟨a, b⟩.

    >>> linear(jnp.array([[1.0, 2.0]]), jnp.array([[3.0, 4.0]])).tolist()
    [[11.0]]
    """
    return dot(as_float(a), as_float(b).T)


def polynomial(
    a: Float[Array, "n d"],
    b: Float[Array, "m d"],
    gamma: ArrayLike | None = None,
    degree: int = 3,
    coef0: ArrayLike = 1.0,
) -> Float[Array, "n m"]:
    """(γ ⟨a, b⟩ + coef0)^degree. By default 1/γ is the mean squared norm.

    >>> polynomial(jnp.array([[1.0]]), jnp.array([[2.0]]), gamma=1.0, degree=2).tolist()
    [[9.0]]
    """
    gamma = _widths.polynomial_gamma(b) if gamma is None else gamma
    return (gamma * linear(a, b) + coef0) ** degree


def rbf(a: Float[Array, "n d"], b: Float[Array, "m d"], gamma: ArrayLike | None = None) -> Float[Array, "n m"]:
    """exp(-γ ‖a - b‖²). By default γ = 1 / 2σ², with σ the mean distance (Perrot and Habrard 2015).

    >>> round(rbf(jnp.array([[0.0]]), jnp.array([[2.0]]), gamma=0.25).item(), 4)
    0.3679
    """
    gamma = _widths.rbf_gamma(b) if gamma is None else gamma
    return jnp.exp(-distances.squared_euclidean(a, b) * gamma)


def laplacian(a: Float[Array, "n d"], b: Float[Array, "m d"], gamma: ArrayLike | None = None) -> Float[Array, "n m"]:
    """exp(-γ ‖a - b‖₁). By default 1/γ is the mean L1 distance.

    >>> round(laplacian(jnp.array([[0.0]]), jnp.array([[2.0]]), gamma=0.5).item(), 4)
    0.3679
    """
    gamma = _widths.laplacian_gamma(b) if gamma is None else gamma
    return jnp.exp(-distances.manhattan(a, b) * gamma)


def normalized_rbf(a: Float[Array, "n d"], b: Float[Array, "m d"], gamma: ArrayLike = 4.0) -> Float[Array, "n m"]:
    """½ exp(-γ ‖a/‖a‖ - b/‖b‖‖²), whose feature space has diameter at most 1 (Maurer 2008).

    The rows are normalised, so the paper's γ = 4 needs no data.

    >>> normalized_rbf(jnp.array([[1.0, 0.0]]), jnp.array([[7.0, 0.0]])).tolist()
    [[0.5]]
    """
    return 0.5 * rbf(_widths.unit_rows(a), _widths.unit_rows(b), gamma)


def hellinger_rbf(
    a: Float[Array, "n d"], b: Float[Array, "m d"], gamma: ArrayLike | None = None
) -> Float[Array, "n m"]:
    """`rbf` on the square roots of rows scaled to sum to 1: a kernel for histograms and counts.

    >>> hellinger_rbf(jnp.array([[1.0, 3.0]]), jnp.array([[2.0, 6.0]]), gamma=1.0).tolist()
    [[1.0]]
    """
    return rbf(_widths.root_histograms(a), _widths.root_histograms(b), gamma)
