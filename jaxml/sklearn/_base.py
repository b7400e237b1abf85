"""What the estimators share."""

import dataclasses
import functools
import math
import pickle
from collections.abc import Callable
from typing import Any, ClassVar, Self, SupportsIndex, TypeVar, dataclass_transform

import cloudpickle
import jax
import numpy as np
import optax
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from jaxml import evaluate, kernels
from jaxml._inputs import arrays, frames, settings
from jaxml._model import stored
from jaxml._model.kernel import PRECOMPUTED
from jaxml._model.local_metric import LocalMetric
from jaxml._model.metric import Metric, column_names, is_linear_map
from jaxml._runtime.versions import float64_allowed
from jaxml.typing import Anchors, Features, Kernel, Label, Labels, Numbers, Rows

T = TypeVar("T")


@dataclass_transform(kw_only_default=True)
def parameters(cls: type[T]) -> type[T]:
    """The class's fields, and those of its bases, become keyword arguments that are stored unchanged."""
    return dataclasses.dataclass(kw_only=True, eq=False, repr=False, match_args=False)(cls)


class _ByValue:
    """Optax's optimisers are closures, which plain pickle cannot name."""

    def __init__(self, value: Any) -> None:
        self._pickled = cloudpickle.dumps(value)

    def __reduce__(self) -> Any:
        return pickle.loads, (self._pickled,)


def _named(metric: Metric | LocalMetric, names: frames.Names | None) -> Metric | LocalMetric:
    """scikit-learn hands the learner an array, and keeps the names of its columns apart."""
    if isinstance(metric, LocalMetric):
        parts: dict[str, Any] = {part: _named(getattr(metric, part), names) for part in ("projection", "location")}
        return dataclasses.replace(metric, **parts)
    return dataclasses.replace(metric, _columns=names or metric._columns)


@parameters
class MetricEstimator(BaseEstimator):
    """After `fit`, `result_` is the function's result and `metric_` its metric."""

    random_state: int | np.random.RandomState | None = None
    progress: bool | None = None

    _function: ClassVar[Callable[..., Any]]

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """A pickle names the class by its public name, so that the class is free to move."""
        if not type(self).__module__.startswith("jaxml."):
            return super().__reduce_ex__(protocol)
        return stored.blank, (f"jaxml.sklearn:{type(self).__name__}",), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return state if state.get("optimizer") is None else state | {"optimizer": _ByValue(state["optimizer"])}

    @property
    def _names(self) -> frames.Names | None:
        return tuple(self.feature_names_in_) if hasattr(self, "feature_names_in_") else None

    def _options(self) -> dict[str, Any]:
        given = self.get_params(deep=False)
        options = {name: value for name, value in given.items() if value is not None or name == "kernel"}
        options.pop("preprocessor", None)
        if frames.places(self._names, column_names(options.get("features")), "X", "features=") is not None:
            raise ValueError("X must have the columns that features= was fitted on, in the same order.")
        if "anchors" in options:
            options["anchors"] = frames.matched(options["anchors"], self._names, "anchors")
        options["key"] = jax.random.key(check_random_state(options.pop("random_state", None)).randint(2**31 - 1))
        if isinstance(options.get("kernel"), str):
            settings.choice(options["kernel"], "kernel", [*kernels.__all__, PRECOMPUTED])
            options["kernel"] = getattr(kernels, options["kernel"], PRECOMPUTED)
        # A grid over kernels and widths also pairs widths with the kernels that have none.
        gamma, kernel = options.pop("gamma", None), options.get("kernel")
        if gamma is not None and kernel not in (None, kernels.linear, PRECOMPUTED):
            options["kernel"] = functools.partial(options["kernel"], gamma=gamma)
        return options

    def _keep(self, result: Any) -> Self:
        # NumPy arrays stay float64 outside the context, and through pickle.
        self.result_ = jax.device_get(dataclasses.replace(result, metric=_named(result.metric, self._names)))
        self.metric_ = self.result_.metric
        return self

    def _learn(self, *data: Any, **extra: Any) -> Self:
        with float64_allowed():
            return self._keep(type(self)._function(*data, **self._options() | extra))

    def _looked_up(self, numbers: Any, ndim: int) -> Any:
        """With a `preprocessor`, an array of `ndim` axes holds row numbers."""
        preprocessor = getattr(self, "preprocessor", None)
        if preprocessor is None or np.ndim(numbers) != ndim:
            return numbers
        flat = np.asarray(numbers).ravel()
        if callable(preprocessor):
            rows = arrays.to_numpy(preprocessor(flat), "preprocessor's result")
        elif flat.dtype.kind not in "iu" or not np.all((flat >= 0) & (flat < np.shape(preprocessor)[0])):
            raise ValueError(
                f"With preprocessor=, row numbers must be integers from 0 to {np.shape(preprocessor)[0] - 1}."
            )
        else:
            rows = arrays.to_numpy(preprocessor, "preprocessor")[flat]
        return rows.reshape(*np.shape(numbers), *rows.shape[1:])

    def _members(self, tuples: Any, size: int) -> list[np.ndarray]:
        name = {2: "pairs", 3: "triplets", 4: "quadruplets"}[size]
        tuples = np.asarray(arrays.numbers(self._looked_up(tuples, 2), name))
        if tuples.ndim < 3 or tuples.shape[1] != size:
            raise ValueError(
                f"{name} must have shape (n, {size}, features), or (n, {size}) with preprocessor=; got {tuples.shape}."
            )
        return list(tuples.swapaxes(0, 1))

    def _distances(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        check_is_fitted(self, "metric_")
        with float64_allowed():
            return np.array(self.metric_.distance(a, b))

    def pair_distance(self, pairs: Rows) -> np.ndarray:
        """The learned distance within each of `pairs`, of shape (n, 2, features)."""
        return self._distances(*self._members(pairs, 2))

    def pair_score(self, pairs: Rows) -> np.ndarray:
        """Minus the distance: larger is more alike."""
        return -self.pair_distance(pairs)

    def get_metric(self) -> Callable[..., float]:
        """The distance as a function `(u, v, squared=False)` of two rows. Transforming the data first is far faster."""
        check_is_fitted(self, "metric_")
        if isinstance(self.metric_, Metric) and is_linear_map(self.metric_):
            return functools.partial(_linear_distance, self.metric_.affine()[0])
        return functools.partial(_distance, self.metric_)


def _linear_distance(factor: np.ndarray, u: Any, v: Any, squared: bool = False) -> float:
    u, v = np.asarray(u, float).ravel(), np.asarray(v, float).ravel()
    if not len(u) == len(v) == len(factor):
        raise ValueError(f"The rows have {len(u)} and {len(v)} features, but the metric takes {len(factor)}.")
    difference = np.dot(u - v, factor)
    if not math.isfinite(square := float(np.dot(difference, difference))):
        raise ValueError("The rows have NaN or infinity.")
    return square if squared else math.sqrt(square)


def _distance(metric: Any, a: Any, b: Any, squared: bool = False) -> float:
    with float64_allowed():
        return np.asarray(metric.distance(a, b)).item() ** (1 + squared)


@parameters
class InputParameters:
    standardize: bool | str = "auto"
    features: Features | None = None


@parameters
class KernelParameters(InputParameters):
    kernel: Kernel | None = None
    gamma: float | Numbers | None = None
    anchors: Anchors | None = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()  # type: ignore[misc]
        tags.input_tags.pairwise = self.kernel == PRECOMPUTED
        return tags


@parameters
class StopParameters:
    max_steps: int | None = None
    tol: float | None = None


@parameters
class DescentParameters(StopParameters):
    optimizer: optax.GradientTransformation | None = None
    batch_size: int | None = None


@parameters
class LabelParameters:
    unlabeled: Label | None = None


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
        if not is_linear_map(self.metric_):
            raise AttributeError("components_ exists only for a linear metric. Use transform or metric_.")
        return self.metric_.affine()[0].T.astype(self.metric_.weights.dtype)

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
        pairs: Rows,
        y: Labels,
        strategy: str = "accuracy",
        *,
        beta: float = 1.0,
        false_accept_rate: float | None = None,
        min_rate: float | None = None,
    ) -> Self:
        """Set the threshold from held-out pairs, as `evaluate.calibrate_threshold` finds it.

        "max_tpr" keeps the true-negative rate at `min_rate` or above, and "max_tnr" the true-positive rate.
        """
        options: dict[str, Any] = {"strategy": strategy, "beta": beta, "false_accept_rate": false_accept_rate}
        if (strategy in ("max_tpr", "max_tnr")) != (min_rate is not None):
            raise ValueError('min_rate= goes with strategy "max_tpr" or "max_tnr", and they need it.')
        if min_rate is not None:
            # Rounded, so that 1 - 0.9 still admits a rate of exactly 0.1.
            limit = (
                {"false_accept_rate": round(1 - min_rate, 12)}
                if strategy == "max_tpr"
                else {"true_accept_rate": min_rate}
            )
            options = {"false_accept_rate": false_accept_rate} | limit
        return self.set_threshold(evaluate.calibrate_threshold(distances=self.pair_distance(pairs), same=y, **options))
