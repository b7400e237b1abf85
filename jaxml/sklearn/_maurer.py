"""Maurer's method as a transformer, and as a classifier of pairs."""

from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin

from jaxml import maurer
from jaxml.sklearn._base import EmbeddingMethods, MetricEstimator, WeightedEmbedder, sides


class _Settings(MetricEstimator):
    """The arguments that `maurer.fit` and `maurer.fit_pairs` share."""

    def __init__(
        self,
        *,
        kernel: Any = None,
        gamma: float | None = None,
        anchors: Any = None,
        rank: int | None = None,
        lam: float = 0.005,
        margin: Any = 1.0,
        loss: Any = None,
        regularizer: Any = None,
        optimizer: Any = None,
        batch_size: int | None = None,
        max_steps: int | None = None,
        tol: float | None = None,
        rescale: bool = True,
        standardize: bool | str = "auto",
        features: Any = None,
        random_state: Any = None,
        progress: bool | None = None,
    ) -> None:
        self._keep(locals())


class Maurer(WeightedEmbedder, _Settings):
    """`maurer.fit` as a transformer."""

    _function = staticmethod(maurer.fit)


class PairClassifier(ClassifierMixin, EmbeddingMethods, _Settings):
    """`maurer.fit_pairs` as a classifier of pairs of shape (n, 2, features).

    >>> pairs = [[[0.0, 0.0], [0.1, 5.0]], [[0.0, 0.0], [1.0, 0.1]]]
    >>> PairClassifier(random_state=0).fit(pairs, [1, -1]).predict(pairs).tolist()
    [1, -1]
    """

    _function = staticmethod(maurer.fit_pairs)

    def fit(self, pairs: Any, y: Any, sample_weight: Any = None) -> Self:
        """`y` says which pairs are the same: booleans, 1 / 0 or +1 / -1."""
        xa, xb = sides(pairs)
        self._learn(xa, xb, y, sample_weight=sample_weight)
        self.classes_, self.n_features_in_ = np.unique(y), xa[0].size
        return self

    def decision_function(self, pairs: Any) -> np.ndarray:
        """The threshold minus the distance: positive for the same."""
        return self.pair_score(pairs) + self.threshold_

    def predict(self, pairs: Any) -> np.ndarray:
        """Same or different, in the labels that `fit` was given."""
        same = self.decision_function(pairs) > 0
        return self.classes_[same.astype(int)]
