"""What the estimators share."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxml import evaluate, kernels
from jaxml._inputs import arrays, labels, settings
from jaxml._model.metric import linear_part
from jaxml._runtime.versions import float64_allowed

_ARRAY = {"accept_sparse": "csr", "dtype": (np.float64, np.float32), "allow_nd": True}


def sides(pairs: Any) -> tuple[Any, Any]:
    pairs = np.asarray(arrays.numbers(pairs, "pairs"))
    if pairs.ndim < 3 or pairs.shape[1] != 2:
        raise ValueError(f"pairs must have shape (n, 2, features), got {pairs.shape}.")
    return pairs[:, 0], pairs[:, 1]


class MetricEstimator(BaseEstimator):
    """After `fit`, `result_` is the function's result and `metric_` its metric."""

    _function: ClassVar[Callable[..., Any]]

    def _keep(self, arguments: dict[str, Any]) -> None:
        """Store a constructor's arguments unchanged, as `clone` requires."""
        for name in self._get_param_names():
            setattr(self, name, arguments[name])

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle from an earlier release lacks the arguments added since."""
        super().__setstate__(type(self)().get_params(deep=False) | state)

    def _learn(self, *data: Any, **extra: Any) -> Self:
        options = {
            name: value for name, value in self.get_params(deep=False).items() if value is not None or name == "kernel"
        } | extra
        seed = check_random_state(options.pop("random_state", None)).randint(2**31 - 1)
        if isinstance(options.get("kernel"), str):
            settings.choice(options["kernel"], "kernel", kernels.__all__)
            options["kernel"] = getattr(kernels, options["kernel"])
        # A grid over kernels and widths also pairs widths with the linear model, which has none.
        if (gamma := options.pop("gamma", None)) is not None and options.get("kernel") not in (None, kernels.linear):
            options["kernel"] = functools.partial(options["kernel"], gamma=gamma)
        with float64_allowed():
            # NumPy arrays stay float64 outside this context and through pickle.
            self.result_ = jax.device_get(type(self)._function(*data, key=jax.random.key(seed), **options))
        self.metric_ = self.result_.metric
        return self

    def pair_distance(self, pairs: Any) -> np.ndarray:
        """The learned distance within each of `pairs`, of shape (n, 2, features)."""
        check_is_fitted(self, "metric_")
        with float64_allowed():
            return np.array(self.metric_.distance(*sides(pairs)))

    def pair_score(self, pairs: Any) -> np.ndarray:
        """Minus the distance: larger is more alike."""
        return -self.pair_distance(pairs)

    def get_metric(self) -> Callable[[Any, Any], float]:
        """The distance as a function of two rows. Transforming the data first is far faster."""
        check_is_fitted(self, "metric_")
        return functools.partial(_distance, self.metric_)


def _distance(metric: Any, a: Any, b: Any) -> float:
    with float64_allowed():
        return float(metric.distance(a, b))


class EmbeddingMethods:
    """For the estimators whose metric is an embedding."""

    metric_: Any
    pair_distance: Callable[[Any], np.ndarray]

    def get_mahalanobis_matrix(self) -> np.ndarray:
        """See `Metric.matrix`."""
        check_is_fitted(self, "metric_")
        with float64_allowed():
            return np.array(self.metric_.matrix())

    @property
    def components_(self) -> np.ndarray:
        """L, such that the embedding of a linear metric is `X @ L.T` plus a constant."""
        check_is_fitted(self, "metric_")
        with float64_allowed():
            linear, factor, _ = linear_part(self.metric_)
        if not linear:
            raise AttributeError("components_ exists only for a linear metric. Use transform or metric_.")
        return np.array(factor).T

    @property
    def threshold_(self) -> float:
        check_is_fitted(self, "metric_")
        return float(self.metric_.threshold)

    def set_threshold(self, threshold: float) -> Self:
        """Set the distance below which a pair counts as the same."""
        check_is_fitted(self, "metric_")
        self.metric_ = self.metric_.with_threshold(threshold)
        return self

    def calibrate_threshold(
        self,
        pairs: Any,
        y: Any,
        strategy: str = "accuracy",
        *,
        beta: float = 1.0,
        false_accept_rate: float | None = None,
    ) -> Self:
        """Set the threshold from held-out pairs. See `evaluate.calibrate_threshold`."""
        options: dict[str, Any] = {"strategy": strategy, "beta": beta, "false_accept_rate": false_accept_rate}
        return self.set_threshold(evaluate.calibrate_threshold(distances=self.pair_distance(pairs), same=y, **options))


class SupervisedTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, MetricEstimator):
    def _checked(self, X: Any, y: Any) -> tuple[np.ndarray, Any]:
        if y is None and not self.__sklearn_tags__().target_tags.required:
            return arrays.to_numpy(validate_data(self, X, **_ARRAY), "X"), None
        X, y = validate_data(self, X, y, **_ARRAY)
        return arrays.to_numpy(X, "X"), y

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn the metric from rows and their labels."""
        return self._learn(*self._checked(X, y))

    def _transform(self, X: Any) -> Any:
        return self.metric_(X)

    def transform(self, X: Any) -> np.ndarray:
        """Embed the rows."""
        check_is_fitted(self, "metric_")
        X = validate_data(self, X, reset=False, **_ARRAY)
        with float64_allowed():
            return np.array(self._transform(X), X.dtype)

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
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Learn the metric from rows and their labels.

        scikit-learn takes a weight of 2 and a repeated row to be the same thing. So repeats are merged
        into weights, which also keeps a copy from being its own neighbour or pair.
        """
        X, y = self._checked(X, y)
        encoded = labels.encode(y, X, x_name="X")
        with float64_allowed():
            weights = arrays.frequencies(sample_weight, X, "X")
        if np.ndim(getattr(self, "targets", "")):  # Such rows come with points of their own.
            return self._learn(X, y, sample_weight=weights)
        first, place = arrays.distinct_rows(np.column_stack([arrays.flat(X), encoded.codes.astype(X.dtype)]))
        weights = np.bincount(place, weights)
        first, weights = (each[weights > 0] if weights.any() else each for each in (first, weights))
        return self._learn(X[first], y[first], sample_weight=None if np.all(weights == 1) else weights)
