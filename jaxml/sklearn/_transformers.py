"""Estimators that learn from rows and labels, and embed rows."""

from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxml._inputs import arrays, labels, sparse
from jaxml._model.metric import takes_sparse
from jaxml._runtime.versions import float64_allowed
from jaxml.rvml._targets import are_propagated
from jaxml.sklearn._base import EmbeddingMethods, MetricEstimator
from jaxml.typing import Labels, Numbers, Rows

ARRAY = {"accept_sparse": "csr", "dtype": (np.float64, np.float32), "allow_nd": True}


def _readable(X: Any) -> Any:
    """The forms that the functions take and scikit-learn does not."""
    if sparse.is_sparse(X):
        return X if hasattr(X, "tocsr") or hasattr(X, "columns") else sparse.rows(X, "X").matrix
    return arrays.to_numpy(X, "X") if arrays.holds_vectors(X) else X


class SupervisedTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, MetricEstimator):
    def _validated(self, X: Any, y: Any, reset: bool = True, multi_output: bool = False) -> tuple[Any, Any]:
        X, y = _readable(X), arrays.to_numpy(y, "y") if arrays.has_nulls(y) or arrays.holds_vectors(y) else y
        y = np.asarray(y)[0] if getattr(y, "shape", ())[:-1] == (1,) and arrays.length(X) > 1 else y
        if y is None or getattr(self, "unlabeled", None) is None:
            return validate_data(self, X, y, reset=reset, multi_output=multi_output, **ARRAY)
        X = validate_data(self, X, reset=reset, **ARRAY)  # scikit-learn would refuse a missing label.
        arrays.same_length(range(X.shape[0]), "X", y, "y")
        return X, y

    def _keeps_sparse(self, X: Any) -> bool:
        return sparse.is_large(X) and takes_sparse(getattr(self, "features", None))

    def _checked(self, X: Any, y: Any) -> tuple[Any, Any]:
        if y is None and not self.__sklearn_tags__().target_tags.required:
            X = validate_data(self, _readable(X), **ARRAY)
        else:
            X, y = self._validated(X, y, multi_output=self.__sklearn_tags__().target_tags.multi_output)
        return sparse.rows(X, "X") if self._keeps_sparse(X) else arrays.to_numpy(X, "X"), y

    def fit(self, X: Rows, y: Labels | None = None) -> Self:
        """Learn the metric from rows and their labels."""
        return self._learn(*self._checked(X, y))

    def _rows(self, X: Any) -> Any:
        return validate_data(self, _readable(X), reset=False, **ARRAY)

    def _transform(self, X: Any) -> Any:
        return self.metric_(X)

    def transform(self, X: Rows) -> np.ndarray:
        """Embed the rows."""
        check_is_fitted(self, "metric_")
        rows = self._rows(X)
        with float64_allowed():
            return np.array(self._transform(rows), rows.dtype)

    @property
    def _n_features_out(self) -> int:
        return self.metric_.weights.shape[1]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required, tags.input_tags.sparse = True, True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


class Embedder(EmbeddingMethods, SupervisedTransformer):
    """A transformer whose output's Euclidean distance is the learned one."""


class WeightedEmbedder(Embedder):
    def fit(self, X: Rows, y: Labels | None = None, sample_weight: Numbers | None = None) -> Self:
        """Learn the metric from rows and their labels.

        scikit-learn takes a weight of 2 and a repeated row to be the same thing. So repeats are merged
        into weights, which also keeps a copy from being its own neighbour or pair.
        """
        X, y = self._checked(X, y)
        if are_propagated(getattr(self, "targets", None)):  # The unlabelled rows stay, and copies stay neighbours.
            return self._learn(X, y, sample_weight=sample_weight)
        with float64_allowed():
            y, weights = labels.labelled_only(
                y, arrays.frequencies(sample_weight, X, "X"), getattr(self, "unlabeled", None)
            )
        # Rows with points of their own, several labels or a column each cannot be merged.
        if (
            np.ndim(getattr(self, "targets", ""))
            or labels.are_flags(y, len(X))
            or self.__sklearn_tags__().input_tags.pairwise
        ):
            return self._learn(X, y, sample_weight=weights)
        codes = np.asarray(labels.encode(y, X, x_name="X").codes)
        rows = sparse.identities(X)
        first, place = arrays.distinct_rows(np.column_stack([rows, codes.astype(rows.dtype)]))
        totals = np.bincount(place, weights)
        if totals.any():
            first, totals = first[totals > 0], totals[totals > 0]
        with arrays.naming_rows(lambda row: f"row {first[row]}"):
            return self._learn(X[first], np.asarray(y)[first], sample_weight=None if np.all(totals == 1) else totals)
