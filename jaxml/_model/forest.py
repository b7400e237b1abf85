"""Regression trees: grown by XGBoost, then kept as arrays so that they run under `jit`."""

import json
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxml._model.features import FeatureMap
from jaxml._runtime.extras import needs_extra
from jaxml._runtime.numerics import dot
from jaxml._runtime.pytree import pytree

# Splits are chosen on a random projection of wider targets, which keeps their geometry at less cost.
_SKETCH_COLUMNS = 16
_BINS = 64


class Tree(NamedTuple):
    """A complete binary tree in level order. A row goes right if its value is at least the threshold."""

    columns: Any
    thresholds: Any
    leaves: Any


def leaf_of(columns: Any, thresholds: Any, x: Any) -> Any:
    """For NumPy or JAX arrays."""
    node, rows = np.zeros(len(x), np.int32), np.arange(len(x))
    for _ in range(len(columns).bit_length()):
        node = 2 * node + 1 + (x[rows, columns[node]] >= thresholds[node])
    return node - len(columns)


@pytree
class Forest(FeatureMap):
    """x ↦ x @ linear + the sum of the trees at x. The trees' arrays are stacked."""

    linear: Array
    columns: Array
    thresholds: Array
    leaves: Array

    def __call__(self, x: Array) -> Array:
        def add(total: Array, tree: Tree) -> tuple[Array, None]:
            return total + tree.leaves[leaf_of(tree.columns, tree.thresholds, x)], None

        return lax.scan(add, dot(jnp.asarray(x), self.linear), Tree(self.columns, self.thresholds, self.leaves))[0]


class Grower:
    """Fits one tree after another to new targets on the same rows."""

    def __init__(self, x: np.ndarray, depth: int, random: np.random.Generator) -> None:
        with needs_extra("trees"):
            import xgboost

        self._xgboost, self._x, self._depth, self._random = xgboost, x, depth, random
        self._table = xgboost.QuantileDMatrix(x, max_bin=_BINS)

    def grow(self, targets: np.ndarray) -> tuple[Tree, np.ndarray]:
        """The tree, with the mean target in each leaf, and its output on the rows."""
        sketch = targets
        if targets.shape[1] > _SKETCH_COLUMNS:
            sketch = targets @ self._random.standard_normal((targets.shape[1], _SKETCH_COLUMNS), np.float32)
        self._table.set_label(sketch / (np.abs(sketch).max() or 1))
        options = {"max_depth": self._depth, "max_bin": _BINS, "multi_strategy": "multi_output_tree", "base_score": 0.0}
        model = json.loads(self._xgboost.train(options, self._table, 1).save_raw("json"))
        columns, thresholds = self._complete(model["learner"]["gradient_booster"]["model"]["trees"][0])
        leaf = leaf_of(columns, thresholds, self._x)
        sums = np.zeros((len(columns) + 1, targets.shape[1]), targets.dtype)
        np.add.at(sums, leaf, targets)
        leaves = sums / np.maximum(np.bincount(leaf, minlength=len(sums)), 1)[:, None].astype(targets.dtype)
        return Tree(columns, thresholds, leaves), leaves[leaf]

    def _complete(self, grown: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        """Below an early leaf, every row goes left."""
        size = 2**self._depth - 1
        columns, thresholds = np.zeros(size, np.int32), np.full(size, np.finfo(self._x.dtype).max, self._x.dtype)
        pending = [(0, 0)]
        while pending:
            source, place = pending.pop()
            if grown["left_children"][source] >= 0:
                columns[place] = grown["split_indices"][source]
                # XGBoost splits at a data value. Just below it, rounding in the scaling cannot switch sides.
                split = grown["split_conditions"][source]
                thresholds[place] = split - 1e-5 * (abs(split) + np.abs(self._x[:, columns[place]]).mean())
                pending += [
                    (grown["left_children"][source], 2 * place + 1),
                    (grown["right_children"][source], 2 * place + 2),
                ]
        return columns, thresholds
