"""How each built-in kernel measures its input, and so takes its width from data."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxml import distances
from jaxml._papers import rvml as paper
from jaxml._runtime.numerics import dot, nonzero, ones_where, safe_sqrt

_BLOCK_ELEMENTS = 2**21


def root_histograms(x: Array) -> Array:
    """Square roots of rows that sum to 1. A negative entry keeps its sign."""
    return jnp.sign(x) * safe_sqrt(jnp.abs(x) / nonzero(jnp.abs(x).sum(axis=1, keepdims=True)))


def _mean(values: Array, weights: Array | None) -> Array:
    return values.mean(axis=-1) if weights is None else dot(values, weights) / weights.sum()


def _mean_over_pairs(distance: Callable[[Array, Array], Array], x: Array, weights: Array | None) -> Array:
    def row_mean(row: tuple[Array, Array]) -> Array:
        point, index = row
        # The square root would turn rounding on the diagonal into a visible error.
        return _mean(jnp.where(jnp.arange(len(x)) == index, 0, distance(point[None], x)[0]), weights)

    block = max(_BLOCK_ELEMENTS // len(x), 64)
    return _mean(lax.map(row_mean, (x, jnp.arange(len(x))), batch_size=block), weights)


def mean_distance(x: Array, weights: Array | None = None) -> Array:
    """The paper's σ: the mean of the Euclidean distance matrix, diagonal included."""
    return _mean_over_pairs(lambda a, b: safe_sqrt(distances.squared_euclidean(a, b)), x, weights)


def _gamma_for(distance: Array) -> Array:
    return paper.rbf_gamma(nonzero(distance))


def rbf_gamma(x: Array, weights: Array | None = None) -> Array:
    return _gamma_for(mean_distance(x, weights))


def rbf_with_gamma(x: Array, weights: Array) -> tuple[Array, Array]:
    """The Gram matrix of `x` and its width, from one table of distances."""
    squares = distances.squared_euclidean(x, x) * ones_where(~jnp.eye(len(x), dtype=bool))
    gamma = _gamma_for(_mean(jnp.sum(safe_sqrt(squares) * weights, axis=1) / weights.sum(), weights))
    return jnp.exp(-gamma * squares), gamma


def hellinger_gamma(x: Array, weights: Array | None = None) -> Array:
    return rbf_gamma(root_histograms(x), weights)


def laplacian_gamma(x: Array, weights: Array | None = None) -> Array:
    return 1 / nonzero(_mean_over_pairs(distances.manhattan, x, weights))


def polynomial_gamma(x: Array, weights: Array | None = None) -> Array:
    return 1 / nonzero(_mean((x**2).sum(axis=1), weights))
