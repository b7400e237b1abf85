"""SCML's local model, a dissimilarity that has no embedding."""

import jax.numpy as jnp
from jax import Array

from jaxml._model.metric import Metric, row_by_row, table_of
from jaxml._runtime.blocks import map_rows
from jaxml._runtime.numerics import dot, safe_sqrt, typical_row
from jaxml._runtime.placement import gather_shards
from jaxml._runtime.pytree import describe, pytree
from jaxml._runtime.tracing import as_jax, to_host
from jaxml.typing import Rows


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

    def weights(self, x: Rows) -> Array:
        """wᵢ(x) = (⟨slopeᵢ, z(x)⟩ + interceptᵢ)², for each basis."""
        z = self.location._embed(x, "x")
        found = map_rows(_weights, (self.slopes, self.intercepts), z.reshape(-1, z.shape[-1]), width=self.slopes.size)
        return as_jax(found if z.ndim == 2 else found[0])

    def distance(self, a: Rows, b: Rows) -> Array:
        """The dissimilarity from each `a[i]` to `b[i]`."""
        return row_by_row(_within_pairs, *to_host((self.projection(a), self.projection(b), self.weights(a))))

    def pairwise(self, a: Rows, b: Rows | None = None) -> Array:
        """The matrix of dissimilarities from every row of `a` to every row of `b`, or of `a`."""
        pa, pb = self.projection._both(a, b)
        weights = gather_shards(to_host(self.weights(a))).reshape(pa.shape)
        return table_of(_from_rows, pa, pb, weights, least=256)

    def __repr__(self) -> str:
        return describe("LocalMetric", slopes=self.slopes)


def _weights(affine: tuple[Array, Array], z: Array) -> Array:
    return (dot(z, affine[0]) + affine[1]) ** 2


def _within_pairs(_: None, pa: Array, pb: Array, weights: Array) -> Array:
    return safe_sqrt((weights * (pa - pb) ** 2).sum(axis=-1))


def _from_rows(pb: Array, pa: Array, weights: Array) -> Array:
    pa, pb = pa - typical_row(pb), pb - typical_row(pb)
    own = jnp.sum(weights * pa**2, axis=1, keepdims=True)
    return safe_sqrt(own + dot(jnp.hstack([weights, -2 * weights * pa]), jnp.hstack([pb**2, pb]).T))
