"""SCML's local model, a dissimilarity that has no embedding."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxml._inputs import arrays
from jaxml._model.metric import Metric, require_matrix_room
from jaxml._runtime.blocks import map_rows
from jaxml._runtime.numerics import dot, safe_sqrt
from jaxml._runtime.pytree import describe, pytree


@pytree
class LocalMetric:
    """d(a, b)² = Σᵢ wᵢ(a) ⟨bᵢ, a - b⟩². The weights depend on the first argument, so it is not symmetric.

    For k-NN, pass raw rows to `jaxml.evaluate` with `dissimilarity=metric.pairwise`.
    """

    projection: Metric
    """Projects on the bases bᵢ."""
    location: Metric
    """The kernel PCA embedding z that the weights depend on."""
    slopes: Array
    intercepts: Array

    def weights(self, x: Any) -> Array:
        """wᵢ(x) = (⟨slopeᵢ, z(x)⟩ + interceptᵢ)², for each basis."""
        return (dot(self.location(x), self.slopes) + self.intercepts) ** 2

    def distance(self, a: Any, b: Any) -> Array:
        """The dissimilarity from each `a[i]` to `b[i]`."""
        pa, pb = self.projection(a), self.projection(b)
        arrays.paired(pa, pb)
        return safe_sqrt(jnp.sum(self.weights(a) * (pa - pb) ** 2, axis=-1))

    def pairwise(self, a: Any, b: Any = None) -> Array:
        """The matrix of dissimilarities from every row of `a` to every row of `b`, or of `a`."""
        weights, pa = jnp.atleast_2d(self.weights(a), self.projection(a))
        pb = pa if b is None else jnp.atleast_2d(self.projection(b))
        require_matrix_room(pa, pb)
        return map_rows(_from_rows, pb, pa, weights, width=len(pb), least=256)

    def __repr__(self) -> str:
        return describe("LocalMetric", slopes=self.slopes)


def _from_rows(pb: Array, pa: Array, weights: Array) -> Array:
    own = jnp.sum(weights * pa**2, axis=1, keepdims=True)
    return safe_sqrt(own + dot(jnp.hstack([weights, -2 * weights * pa]), jnp.hstack([pb**2, pb]).T))
