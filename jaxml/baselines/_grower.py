"""Regression trees, grown by XGBoost and handed over as arrays."""

import json
from typing import Any

import numpy as np

from jaxml._model.forest import Tree, leaf_of
from jaxml._runtime import host
from jaxml._runtime.extras import needs_extra
from jaxml._runtime.limits import require_memory

# Splits are chosen on a random projection of wider targets, which keeps their geometry at less cost.
_SKETCH_COLUMNS = 16
_BINS = 64


def require_room(n: int, d: int, depth: int) -> None:
    """XGBoost keeps a histogram for each node, column and target, and sketches each column's quantiles."""
    size = d * (16 * _BINS * min(d, _SKETCH_COLUMNS) * min(2**depth, n) + 36 * min(n, 2048) + 8 * n)
    require_memory(
        size,
        f"Growing trees of depth {depth} on {n} × {d}",
        "Reduce the columns, or pass a smaller depth.",
        on_host=True,
    )


class Grower:
    """Fits one tree after another to new targets on the same rows."""

    def __init__(
        self, x: np.ndarray, depth: int, random: np.random.Generator, weights: np.ndarray | None = None
    ) -> None:
        with needs_extra("trees"):
            import xgboost

        self._xgboost, self._x, self._depth, self._random = xgboost, x, depth, random
        self._weights = np.ones(len(x), x.dtype) if weights is None else weights
        self._table = xgboost.QuantileDMatrix(x, max_bin=_BINS, weight=None if np.all(self._weights == 1) else weights)

    def grow(self, targets: np.ndarray) -> tuple[Tree, np.ndarray]:
        """The tree, with the mean target in each leaf, and its output on the rows."""
        sketch = targets
        if targets.shape[1] > _SKETCH_COLUMNS:
            sketch = targets @ self._random.standard_normal((targets.shape[1], _SKETCH_COLUMNS), np.float32)
        self._table.set_label(sketch / (np.abs(sketch).max() or 1))
        options = {"max_depth": self._depth, "max_bin": _BINS, "multi_strategy": "multi_output_tree", "base_score": 0.0}
        model = json.loads(self._xgboost.train(options, self._table, 1).save_raw("json"))
        columns, thresholds = self._complete(model["learner"]["gradient_booster"]["model"]["trees"][0])
        leaf = np.asarray(leaf_of(columns, thresholds, self._x))
        sums, masses = (
            host.segment_sum(each, leaf, len(columns) + 1) for each in (self._weights[:, None] * targets, self._weights)
        )
        leaves = sums / host.nonzero(masses)[:, None]
        return Tree(columns, thresholds, leaves), np.asarray(leaves[leaf])

    def _complete(self, grown: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        """Store XGBoost's tree as a complete binary tree. Below a leaf that ends early, every row goes left."""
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
