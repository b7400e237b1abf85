"""Kernels: pure functions from two sets of rows to their Gram matrix.

Bind parameters with `functools.partial`. A `gamma` left as None comes from the data: from the
training set in a fit, and from `b` in a direct call. A vector `gamma` gives each column its own.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxml import _widths, distances
from jaxml._inputs import settings
from jaxml._runtime.jit import jit, jitted
from jaxml._runtime.numerics import FEW_COLUMNS, as_float, dot, safe_sqrt, typical_row, unit_rows
from jaxml._runtime.sharding import keeps_rows
from jaxml._runtime.tracing import broadcasting, constant, varying_like

__all__ = ["hellinger_rbf", "laplacian", "linear", "normalized_rbf", "polynomial", "rbf"]

# The error in the Gaussian's exponent past which distances come from differences, not from a product.
_EXPONENT_ERROR = 3e-4


def _is_per_column(gamma: Array) -> bool:
    return gamma.ndim == 1 and gamma.size != 1


def _checked(a: Array, b: Array, gamma: ArrayLike | None, default: Callable[[Array], Array]) -> tuple[Array, ...]:
    """The rows and `gamma` as floats. A `gamma` of None is `default(b)`."""
    a, b = as_float(a), as_float(b)
    gamma = as_float(default(b) if gamma is None else gamma)
    if gamma.ndim > 1:
        raise ValueError(f"gamma must be one number, or one a column, but has shape {gamma.shape}. Use vmap to sweep.")
    if _is_per_column(gamma) and len(gamma) != a.shape[1]:
        raise ValueError(f"gamma has {len(gamma)} entries but the rows have {a.shape[1]} columns.")
    return a, b, gamma


@keeps_rows
@jitted
def linear(a: Float[Array, "n d"], b: Float[Array, "m d"]) -> Float[Array, "n m"]:
    """The linear kernel, ⟨a, b⟩.

    Args:
        a: Its n rows index the rows of the Gram matrix.
        b: Its m rows index the columns of the Gram matrix.

    Returns:
        The n × m Gram matrix.

    Examples:
        >>> linear(jnp.array([[1.0, 2.0]]), jnp.array([[3.0, 4.0]])).tolist()
        [[11.0]]
    """
    return dot(as_float(a), as_float(b).T)


@jit("degree")
def _polynomial(a: Array, b: Array, gamma: ArrayLike | None, degree: int, coef0: ArrayLike) -> Array:
    a, b, gamma = _checked(a, b, gamma, _widths.polynomial_gamma)
    products = linear(a * gamma, b) if _is_per_column(gamma) else gamma * linear(a, b)
    return (products + coef0) ** degree


@keeps_rows
def polynomial(
    a: Float[Array, "n d"],
    b: Float[Array, "m d"],
    gamma: ArrayLike | None = None,
    degree: int = 3,
    coef0: ArrayLike = 1.0,
) -> Float[Array, "n m"]:
    """The polynomial kernel, (γ ⟨a, b⟩ + coef0)^degree.

    Args:
        a: Its n rows index the rows of the Gram matrix.
        b: Its m rows index the columns of the Gram matrix.
        gamma: This scales the inner product. The default is 1 over the mean squared norm.
        degree: The polynomial has this degree.
        coef0: This constant sets the weight of the lower powers.

    Returns:
        The n × m Gram matrix.

    Examples:
        >>> polynomial(jnp.array([[1.0]]), jnp.array([[2.0]]), gamma=1.0, degree=2).tolist()
        [[9.0]]
    """
    return _polynomial(a, b, gamma, settings.count(degree, "degree"), coef0)


def _exponent(a: Array, b: Array, gamma: Array) -> Array:
    """It is linear in `gamma`, so a column whose width is 0 keeps its derivative."""
    if not _is_per_column(gamma):
        return -distances.squared_euclidean(a, b) * gamma
    centre = typical_row(constant(b))
    with broadcasting():
        a, b = a - centre, b - centre
        return dot(2 * a * gamma, b.T) - dot(a * a, gamma)[:, None] - dot(b * b, gamma)


@jax.custom_jvp
def _gaussian(a: Array, b: Array, gamma: Array) -> Array:
    if _is_per_column(gamma):
        with broadcasting():
            a, b, gamma = a * safe_sqrt(gamma), b * safe_sqrt(gamma), jnp.ones((), gamma.dtype)
    if a.shape[1] <= FEW_COLUMNS or not len(a):
        return jnp.exp(_exponent(a, b, gamma))
    norms = jnp.sum((b - typical_row(b)) ** 2, axis=1)
    # Only rows near some row of b matter, so b's reach bounds the error of the product.
    rough = jnp.finfo(b.dtype).eps * jnp.max(gamma) * norms.max() > _EXPONENT_ERROR

    def from_differences(row: Array, gram: Array) -> Array:
        squares = jnp.sum((lax.dynamic_slice_in_dim(a, row, 1) - b) ** 2, axis=1)
        return lax.dynamic_update_index_in_dim(gram, jnp.exp(-gamma * squares), row, 0)

    # Recompute from differences if the product is inexact. A loop of 0 iterations avoids the copy that `cond` makes.
    first, gram = varying_like((jnp.uint32(0), jnp.exp(_exponent(a, b, gamma))), a, b, gamma)
    return lax.fori_loop(first, rough * jnp.uint32(len(a)), from_differences, gram)


@_gaussian.defjvp
def _gaussian_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    gram = _gaussian(*primals)
    return gram, gram * jax.jvp(_exponent, primals, tangents)[1]


@keeps_rows
@jitted
def rbf(a: Float[Array, "n d"], b: Float[Array, "m d"], gamma: ArrayLike | None = None) -> Float[Array, "n m"]:
    """The Gaussian (RBF) kernel, exp(-γ ‖a - b‖²).

    Args:
        a: Its n rows index the rows of the Gram matrix.
        b: Its m rows index the columns of the Gram matrix.
        gamma: A larger value makes the kernel narrower. The default is 1 / 2σ², where σ is the mean distance.

    Returns:
        The n × m Gram matrix.

    Examples:
        >>> round(rbf(jnp.array([[0.0]]), jnp.array([[2.0]]), gamma=0.25).item(), 4)
        0.3679

    References:
        The width is from Perrot and Habrard, Regressive Virtual Metric Learning, NIPS 2015.
    """
    return _gaussian(*_checked(a, b, gamma, _widths.rbf_gamma))


@keeps_rows
@jitted
def laplacian(a: Float[Array, "n d"], b: Float[Array, "m d"], gamma: ArrayLike | None = None) -> Float[Array, "n m"]:
    """The Laplacian kernel, exp(-γ ‖a - b‖₁).

    Args:
        a: Its n rows index the rows of the Gram matrix.
        b: Its m rows index the columns of the Gram matrix.
        gamma: A larger value makes the kernel narrower. The default is 1 over the mean L1 distance.

    Returns:
        The n × m Gram matrix.

    Examples:
        >>> round(laplacian(jnp.array([[0.0]]), jnp.array([[2.0]]), gamma=0.5).item(), 4)
        0.3679
    """
    a, b, gamma = _checked(a, b, gamma, _widths.laplacian_gamma)
    if _is_per_column(gamma):
        return jnp.exp(-(jnp.abs(a[:, None] - b) * gamma).sum(axis=-1))
    return jnp.exp(-distances.manhattan(a, b) * gamma)


@keeps_rows
@jitted
def normalized_rbf(a: Float[Array, "n d"], b: Float[Array, "m d"], gamma: ArrayLike = 4.0) -> Float[Array, "n m"]:
    """Maurer's kernel on unit-length rows, ½ exp(-γ ‖a/‖a‖ - b/‖b‖‖²). Its feature space has diameter at most 1.

    Args:
        a: Its n rows index the rows of the Gram matrix.
        b: Its m rows index the columns of the Gram matrix.
        gamma: The default is the paper's 4. The rows are normalised, so it need not be estimated from the data.

    Returns:
        The n × m Gram matrix.

    Examples:
        >>> normalized_rbf(jnp.array([[1.0, 0.0]]), jnp.array([[7.0, 0.0]])).tolist()
        [[0.5]]

    References:
        Maurer, Learning Similarity with Operator-valued Large-margin Classifiers, JMLR 9, 2008.
    """
    return 0.5 * rbf(unit_rows(as_float(a)), unit_rows(as_float(b)), gamma)


@keeps_rows
@jitted
def hellinger_rbf(
    a: Float[Array, "n d"], b: Float[Array, "m d"], gamma: ArrayLike | None = None
) -> Float[Array, "n m"]:
    """A kernel for histograms and counts: `rbf` on the square roots of the rows, once each is scaled to sum to 1.

    Args:
        a: Its n rows index the rows of the Gram matrix.
        b: Its m rows index the columns of the Gram matrix.
        gamma: The default is that of `rbf`, computed on the square roots.

    Returns:
        The n × m Gram matrix.

    Examples:
        >>> hellinger_rbf(jnp.array([[1.0, 3.0]]), jnp.array([[2.0, 6.0]]), gamma=1.0).tolist()
        [[1.0]]
    """
    return rbf(_widths.root_histograms(as_float(a)), _widths.root_histograms(as_float(b)), gamma)
