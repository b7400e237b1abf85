"""Estimators that learn from pairs, triplets or quadruplets, and judge new ones."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from jaxml._inputs import arrays
from jaxml._runtime.versions import float64_allowed
from jaxml.sklearn._base import EmbeddingMethods, MetricEstimator, parameters
from jaxml.typing import Labels, Numbers, Rows


@parameters
class TupleEstimator(EmbeddingMethods, MetricEstimator):
    """With a `preprocessor`, an array of rows or a function of row numbers, tuples may be row numbers."""

    preprocessor: Rows | Callable[[np.ndarray], Rows] | None = None

    def transform(self, X: Rows) -> np.ndarray:
        """Embed single rows."""
        check_is_fitted(self, "metric_")
        with float64_allowed():
            return np.array(self.metric_(arrays.rows(self._looked_up(X, 1), "X")))


class PairEstimator(ClassifierMixin, TupleEstimator):
    _calibrated: ClassVar[bool] = True
    """Whether `fit` sets the threshold, for a method that has none of its own."""

    def fit(self, pairs: Rows, y: Labels, sample_weight: Numbers | None = None) -> Self:
        """`y` says which pairs are the same: booleans, 1 / 0 or +1 / -1."""
        xa, xb = self._members(pairs, 2)
        self._learn(xa, xb, y, sample_weight=sample_weight)
        self.classes_, self.n_features_in_ = np.unique(np.asarray(y)), xa[0].size
        counted: Any = slice(None) if sample_weight is None else np.asarray(sample_weight) > 0
        return (
            self.calibrate_threshold(np.stack([xa, xb], 1)[counted], np.asarray(y)[counted])
            if self._calibrated
            else self
        )

    def decision_function(self, pairs: Rows) -> np.ndarray:
        """The threshold minus the distance: positive for the same."""
        return self.pair_score(pairs) + self.threshold_

    def predict(self, pairs: Rows) -> np.ndarray:
        """Same or different, in the labels that `fit` was given."""
        same = self.decision_function(pairs) > 0
        return self.classes_[same.astype(int)]


class ComparisonEstimator(TupleEstimator):
    """A triplet says d(a, b) < d(a, c), and a quadruplet d(a, b) < d(c, d)."""

    _size: ClassVar[int]

    def fit(self, tuples: Rows, y: None = None, sample_weight: Numbers | None = None) -> Self:
        """Learn from tuples that are all in the right order."""
        members = self._members(tuples, self._size)
        self.n_features_in_ = members[0][0].size
        return self._learn(*members, sample_weight=sample_weight)

    def decision_function(self, tuples: Rows) -> np.ndarray:
        """The second distance minus the first: positive where the order holds."""
        a, b, *rest = self._members(tuples, self._size)
        return self._distances(*[a, *rest][-2:]) - self._distances(a, b)

    def predict(self, tuples: Rows) -> np.ndarray:
        """+1 where the order holds, else -1."""
        return np.where(self.decision_function(tuples) > 0, 1, -1)

    def score(self, tuples: Rows, y: None = None) -> float:
        """The share of tuples whose order holds."""
        return float(np.mean(self.decision_function(tuples) > 0))
