"""Regression trees: kept as arrays, so that they run under `jit`."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxml._model.features import FeatureMap
from jaxml._runtime.numerics import dot
from jaxml._runtime.pytree import pytree
from jaxml._runtime.tracing import varying_like
from jaxml._runtime.types import AnyArray


class Tree(NamedTuple):
    """A complete binary tree in level order. A row goes right if its value is at least the threshold."""

    columns: AnyArray
    thresholds: AnyArray
    leaves: AnyArray


def leaf_of(columns: AnyArray, thresholds: AnyArray, x: AnyArray) -> AnyArray:
    """For NumPy or JAX arrays."""
    node, rows = np.zeros(len(x), np.int32), np.arange(len(x))
    for _ in range(len(columns).bit_length()):
        node = 2 * node + 1 + (x[rows, columns[node]] >= thresholds[node])
    return node - len(columns)


@pytree
class Forest(FeatureMap):
    """x ↦ x @ linear + the sum of the trees at x. The trees' arrays are stacked."""

    linear: AnyArray
    columns: AnyArray
    thresholds: AnyArray
    leaves: AnyArray

    def __call__(self, x: Array) -> Array:
        def add(total: Array, tree: Tree) -> tuple[Array, None]:
            return total + tree.leaves[leaf_of(tree.columns, tree.thresholds, x)], None

        trees = Tree(self.columns, self.thresholds, self.leaves)
        return lax.scan(add, varying_like(dot(jnp.asarray(x), self.linear), trees), trees)[0]
