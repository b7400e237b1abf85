"""How each built-in kernel measures its input, and so takes its width from data."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxml import distances
from jaxml._runtime.numerics import as_float, dot, nonzero, safe_sqrt

_BLOCK_ELEMENTS = 2**21


def unit_rows(x: Array) -> Array:
    """Rows of Euclidean norm 1. A blank row stays blank."""
    x = as_float(x)
    return x / nonzero(safe_sqrt((x * x).sum(axis=1, keepdims=True)))


def root_histograms(x: Array) -> Array:
    """Square roots of rows that sum to 1. A negative entry keeps its sign."""
    x = as_float(x)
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


def rbf_gamma(x: Array, weights: Array | None = None) -> Array:
    return 0.5 / nonzero(mean_distance(x, weights)) ** 2


def hellinger_gamma(x: Array, weights: Array | None = None) -> Array:
    return rbf_gamma(root_histograms(x), weights)


def laplacian_gamma(x: Array, weights: Array | None = None) -> Array:
    return 1 / nonzero(_mean_over_pairs(distances.manhattan, x, weights))


def polynomial_gamma(x: Array, weights: Array | None = None) -> Array:
    return 1 / nonzero(_mean((as_float(x) ** 2).sum(axis=1), weights))
