"""True derivatives at a weight of 0.

Scaling rows by the roots of their weights keeps a system symmetric, which makes it fast and accurate.
But a root has no derivative at 0. So values come from the roots, and derivatives from formulas linear in the weights.
"""

from jax import Array

from jaxml._runtime.derivatives import differentiated_as
from jaxml._runtime.numerics import dot, outer_gram, safe_sqrt


def _linear_gram(columns: Array, weights: Array) -> Array:
    return dot(columns * weights, columns.T)


def weighted_gram(columns: Array, weights: Array) -> Array:
    """The sum of each column's outer product with itself, times its weight."""
    gram = outer_gram(columns * safe_sqrt(weights))
    return differentiated_as(_linear_gram, gram, columns, weights)
