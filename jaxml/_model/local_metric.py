"""SCML's local model, a dissimilarity that has no embedding."""

import jax.numpy as jnp
from jax import Array

from jaxml._inputs import arrays
from jaxml._model.metric import Metric
from jaxml._runtime.blocks import map_rows
from jaxml._runtime.compilation import compiled
from jaxml._runtime.numerics import dot, safe_sqrt, typical_row
from jaxml._runtime.padding import pad_rows, size_for, trim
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
        return as_jax(_weights(self.location._embed(x, "x"), self.slopes, self.intercepts))

    def distance(self, a: Rows, b: Rows) -> Array:
        """The dissimilarity from each `a[i]` to `b[i]`."""
        pa, pb = self.projection(a), self.projection(b)
        arrays.paired(pa, pb)
        return as_jax(_within_pairs(self.weights(a), pa, pb))

    def pairwise(self, a: Rows, b: Rows | None = None) -> Array:
        """The matrix of dissimilarities from every row of `a` to every row of `b`, or of `a`."""
        pa, pb = self.projection._both(a, b)
        weights = gather_shards(to_host(self.weights(a))).reshape(pa.shape)
        table = map_rows(_from_rows, pad_rows(pb, size_for(pb)), pa, weights, width=len(pb), least=256)
        return as_jax(trim(table, len(pa), len(pb)))

    def __repr__(self) -> str:
        return describe("LocalMetric", slopes=self.slopes)


@compiled(portable=True)
def _weights(z: Array, slopes: Array, intercepts: Array) -> Array:
    return (dot(z, slopes) + intercepts) ** 2


@compiled(portable=True)
def _within_pairs(weights: Array, pa: Array, pb: Array) -> Array:
    return safe_sqrt((weights * (pa - pb) ** 2).sum(axis=-1))


def _from_rows(pb: Array, pa: Array, weights: Array) -> Array:
    pa, pb = pa - typical_row(pb), pb - typical_row(pb)
    own = jnp.sum(weights * pa**2, axis=1, keepdims=True)
    return safe_sqrt(own + dot(jnp.hstack([weights, -2 * weights * pa]), jnp.hstack([pb**2, pb]).T))
