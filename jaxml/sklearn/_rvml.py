"""RVML as a transformer and as a classifier."""

import copy
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from jaxml import rvml
from jaxml._inputs import arrays, labels
from jaxml._runtime.versions import float64_allowed
from jaxml.rvml import _classifier, _sparse
from jaxml.rvml._targets import TargetRule
from jaxml.sklearn._base import DescentParameters, KernelParameters, LabelParameters, parameters
from jaxml.sklearn._transformers import WeightedEmbedder
from jaxml.typing import Kernel, Labels, Numbers, Rows


def _has_statistics(estimator: "RVML") -> bool:
    plain = estimator.kernel is None and estimator.features is None and estimator.optimizer is None
    if not (plain and isinstance(estimator.targets, str) and estimator.targets == "classes") or estimator.lam is None:
        raise AttributeError("partial_fit needs lam=, and the linear closed form with class points.")
    return True


@parameters
class RVML(KernelParameters, DescentParameters, LabelParameters, WeightedEmbedder):
    """`rvml.fit` as a transformer.

    Examples:
        >>> from sklearn.datasets import load_wine
        >>> X, y = load_wine(return_X_y=True)
        >>> RVML().fit(X, y).transform(X).shape
        (178, 3)
    """

    targets: TargetRule = "classes"
    lam: float | None = None
    solver: str = "auto"
    intercept: bool | None = None
    rank: int | None = None

    _function = staticmethod(rvml.fit)

    def fit(self, X: Rows, y: Labels | None = None, sample_weight: Numbers | None = None) -> Self:
        """Learn the metric from rows and their labels. Repeated rows are merged into weights."""
        self.__dict__.pop("statistics_", None)
        self.__dict__.pop("_unsummed", None)
        super().fit(X, y, sample_weight)
        if (
            hasattr(self, "partial_fit")
            and not labels.are_flags(y, arrays.length(X))
            and self.n_features_in_ <= max(arrays.length(X), 1024)
        ):
            if self._keeps_sparse(X):  # Their statistics are dense, and far dearer than the fit. So they wait.
                self._unsummed = copy.deepcopy((X, y, sample_weight))
            else:
                self._add(X, y, sample_weight, reset=False)
        return self

    def _keeps_sparse(self, X: Any) -> bool:
        plain = all(each is None for each in (self.kernel, self.anchors, self.features, self.optimizer))
        return _sparse.serves(X, self.targets, self.lam, self.solver) if plain else super()._keeps_sparse(X)

    def _add(self, X: Any, y: Any, sample_weight: Any, reset: bool) -> None:
        X, y = self._validated(X, y, reset=reset)
        if self.unlabeled is not None and labels.are_unlabeled(y, self.unlabeled).all():
            return
        y, sample_weight = labels.labelled_only(y, sample_weight, self.unlabeled)
        with float64_allowed():
            seen = self.statistics_.classes if hasattr(self, "statistics_") else ()
            batch = rvml.Statistics._of(X, None, sample_weight, y, self.unlabeled is not None or -1 in seen)
            self.statistics_: Any = jax.device_get(
                self.statistics_.merge(batch) if hasattr(self, "statistics_") else batch
            )

    @available_if(_has_statistics)
    def partial_fit(self, X: Rows, y: Labels, sample_weight: Numbers | None = None) -> Self:
        """Add a batch, which may bring new classes, to all seen so far. There is a metric once there are 2 classes."""
        if hasattr(self, "_unsummed"):
            self._add(*self._unsummed, reset=False)
            del self._unsummed
        if hasattr(self, "metric_") and not hasattr(self, "statistics_"):
            raise ValueError("This fit kept no statistics to add to. Call partial_fit from the first batch on.")
        self._add(X, y, sample_weight, reset=not hasattr(self, "statistics_"))
        if not hasattr(self, "statistics_") or len(self.statistics_.classes) < 2 or not self.statistics_._count:
            return self
        with float64_allowed():
            options = {"standardize": self.standardize, "solver": self.solver, "rank": self.rank}
            return self._keep(self.statistics_.fit(self.lam, intercept=self.intercept, **options))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


@parameters
class RVMLClassifier(ClassifierMixin, KernelParameters, LabelParameters, WeightedEmbedder):
    """`rvml.fit` and then `rvml.classifier`, which is in `classifier_`. The kernel is the RBF unless you pass None.

    Examples:
        >>> from sklearn.datasets import load_wine
        >>> X, y = load_wine(return_X_y=True)
        >>> RVMLClassifier().fit(X, y).predict_proba(X).shape
        (178, 3)
    """

    kernel: Kernel | None = "rbf"
    lam: float | None = None
    solver: str = "auto"
    intercept: bool | None = None
    rank: int | None = None

    _function = staticmethod(rvml.fit)

    def _keeps_sparse(self, X: Any) -> bool:
        plain = all(each is None for each in (self.kernel, self.anchors, self.features))
        return _sparse.serves(X, "classes", self.lam, self.solver) if plain else super()._keeps_sparse(X)

    def _checked(self, X: Any, y: Any) -> tuple[Any, Any]:
        X, y = super()._checked(X, y)
        if self.unlabeled is None and y.dtype.kind == "f":
            check_classification_targets(y)
        return X, y

    def fit(
        self, X: Rows, y: Labels | None = None, sample_weight: Numbers | None = None, groups: Labels | None = None
    ) -> Self:
        """Learn and calibrate. Rows of one of the `groups` are left out together. Without them, repeats are merged."""
        if groups is None:
            return super().fit(X, y, sample_weight)
        return self._learn(*self._checked(X, y), sample_weight=sample_weight, groups=groups)

    def _learn(self, *data: Any, groups: Labels | None = None, **extra: Any) -> Self:
        super()._learn(*data, **extra)
        with float64_allowed():
            self.classifier_ = jax.device_get(
                rvml.classifier(self.result_, *data, groups=groups, unlabeled=self.unlabeled, **extra)
            )
        self.classes_ = self.classifier_.classes
        return self

    def _read(self, function: Callable[..., Any], X: Rows) -> np.ndarray:
        check_is_fitted(self, "classifier_")
        rows = self._rows(X)
        with float64_allowed():
            return np.array(self.classifier_._read(function, rows))

    def predict(self, X: Rows) -> np.ndarray:
        """Each row's likeliest label."""
        codes = self._read(_classifier.likeliest, X)
        return self.classes_[codes]

    def predict_proba(self, X: Rows) -> np.ndarray:
        """Each row's probabilities, in the order of `classes_`."""
        return self._read(_classifier.probabilities, X)

    def decision_function(self, X: Rows) -> np.ndarray:
        """The logits or, with two classes, the log-odds of the second."""
        logits = self._read(_classifier.logits, X)
        return logits[:, 1] - logits[:, 0] if logits.shape[1] == 2 else logits
