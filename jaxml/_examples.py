"""A checked training set: where every `fit` starts."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxml import _kernel, distances
from jaxml._blocks import row_sharding, sample_index, sum_rows, take_rows
from jaxml._features import Chain, Shift, Standardize, as_feature_map, chain
from jaxml._inputs import arrays, labels, settings
from jaxml._metric import Metric, embed
from jaxml._numerics import dot, nonzero, safe_sqrt
from jaxml._pytree import compiled, is_traced

SAMPLE_ROWS = 2048


@dataclasses.dataclass(frozen=True)
class Examples:
    x: Any
    """A float matrix, after `front`. It stays on the host if it came from there."""
    labels: labels.Labels | None
    weights: Any
    """Positive with mean 1, or None."""
    kernel: _kernel.Kernel | None
    front: Chain
    """The user's feature map, or the removal of a large offset."""
    standardize: bool
    input_shape: tuple[int, ...]
    given_rows: int
    kept: np.ndarray | None
    """The rows left after dropping those of weight 0, or None for all."""
    valid: Any

    @property
    def codes(self) -> Any:
        assert self.labels is not None
        return self.labels.codes

    @property
    def num_classes(self) -> int:
        assert self.labels is not None
        return labels.known_count(self.labels)

    def take(self, index: Any) -> "Examples":
        subset = self.labels and self.labels._replace(codes=take_rows(self.codes, index))
        weights = None if self.weights is None else take_rows(self.weights, index)
        weights = None if weights is None else weights / weights.mean()
        return dataclasses.replace(self, x=take_rows(self.x, index), labels=subset, weights=weights)

    def sample(self, size: int = SAMPLE_ROWS) -> "Examples":
        if len(self.x) <= size and row_sharding(self.x) is None:
            return self
        return self.take(sample_index(len(self.x), size))

    def admit(self, x: Any, name: str) -> Any:
        """More raw rows, such as anchors or a later batch, checked and passed through `front`."""
        return admit(self.front, arrays.rows(x, name), name, self.input_shape, self.x.dtype)

    @functools.cached_property
    def rough_scaler(self) -> Standardize | None:
        """Centres and scales well enough for sums of squares to be accurate, from a sample alone."""
        if not (self.standardize or _kernel.traits(self.kernel).centred):
            return None
        return _rough_scaler(self.sample().x, self.standardize)

    @functools.cached_property
    def scaler(self) -> Any:
        """(x - mean) / 3σ, or x - mean, or nothing."""
        if self.rough_scaler is None:
            return Chain(())
        sums = sum_rows(_column_sums, self.rough_scaler, self.x, self.weights, width=self.x.shape[1])
        return _scaler_from_sums(self.rough_scaler, sums, self.standardize)

    def with_width(self, sampled: bool) -> "Examples":
        """Give the kernel a width from the data if it has none. All pairs take time quadratic in n."""
        if not _kernel.lacks_width(self.kernel):
            return self
        assert isinstance(self.kernel, _kernel.BuiltInKernel)
        source = self.sample() if sampled else self
        bound = dataclasses.replace(self, kernel=_kernel.with_width(self.kernel, self.scaler, source.x, source.weights))
        vars(bound).update(scaler=self.scaler, rough_scaler=self.rough_scaler)
        return bound

    def metric(self, features: Any, weights: Array, threshold: Any = None) -> Metric:
        """The metric on raw inputs. With no `threshold`, it is `midway` on a sample, or 1 without labels."""
        if threshold is None and self.labels is not None:
            sample = self.sample(256)
            threshold = midway(embed(Metric(features, weights), sample.x), sample.codes)
        threshold = 1.0 if threshold is None else threshold
        threshold = threshold if isinstance(threshold, jax.Array) else np.asarray(threshold, weights.dtype)
        return Metric(chain(self.front, features), weights, threshold, self.input_shape)


def admit(front: Chain, x: Any, name: str, input_shape: tuple[int, ...], dtype: Any) -> Any:
    arrays.same_width(x, name, np.empty((0, *input_shape)), "the training data")
    if front.stages:
        x = embed(front, x if x.shape[1:] == input_shape else x.reshape(-1, *input_shape))
    return arrays.cast(arrays.flat(x), dtype)


def check(
    x: Any,
    y: Any = None,
    *,
    kernel: Callable[..., Array] | None = None,
    standardize: bool | str = "auto",
    features: Callable[..., Array] | None = None,
    sample_weight: Any = None,
    num_classes: int | None = None,
    labelled: bool = True,
) -> Examples:
    """Check the arguments that all learners share."""
    settings.choice(standardize, "standardize", ("auto", True, False))
    x = arrays.rows(x)
    input_shape = x.shape[1:]
    encoded = labels.encode(y, x, num_classes=num_classes) if labelled else None
    front = Chain(())
    if features is not None:
        front = chain(as_feature_map(features))
        x = features(x) if isinstance(features, Metric) else embed(front, x)
        x = arrays.rows(x, "features(x)")
    dtype = arrays.float_type(x)
    weights, valid = arrays.sample_weights(sample_weight, x)
    bound, valid_kernel = _kernel.bind(kernel, dtype)
    traits = _kernel.traits(bound)
    scaled = traits.standardized if standardize == "auto" else bool(standardize)
    if (scaled or traits.centred) and (offset := arrays.large_offset(x)) is not None:
        front = chain(shift := Shift.by(offset))
        x = arrays.subtract_on_host(x, shift.offset, dtype)
    x = arrays.cast(arrays.flat(x), dtype)
    examples = Examples(x, encoded, weights, bound, front, scaled, input_shape, len(x), None, valid & valid_kernel)
    if isinstance(weights, np.ndarray) and not weights.all() and row_sharding(x) is None:
        kept = np.flatnonzero(weights)
        examples = dataclasses.replace(examples.take(kept), kept=kept)
    if encoded is not None:
        valid = examples.valid & encoded.valid & labels.require_two_classes(examples.codes)
        examples = dataclasses.replace(examples, valid=valid)
    if is_traced(x):
        examples = dataclasses.replace(examples, valid=examples.valid & jnp.isfinite(x).all())
    return examples


@compiled()
def midway(z: Array, codes: Array) -> Array:
    """Halfway between the RMS distances within and across classes."""
    squares, same = distances.squared_euclidean(z, z), codes[:, None] == codes
    within = squares.sum(where=same) / nonzero(same.sum() - len(z))
    return (safe_sqrt(within) + safe_sqrt(squares.sum(where=~same) / nonzero((~same).sum()))) / 2


def counted_weights(counted: Array, weights: Array | None, dtype: Any) -> Array:
    """The weight of each row of a block: 0 for padding."""
    return counted.astype(dtype) if weights is None else counted * weights


@compiled("standardize")
def _rough_scaler(sample: Array, standardize: bool) -> Standardize:
    sample = lax.stop_gradient(sample)
    # Going through an actual row leaves a constant column exactly 0.
    mean = sample[0] + (sample - sample[0]).mean(axis=0)
    spread = nonzero(jnp.abs(sample - mean).max(axis=0))
    return Standardize(mean, 1 / spread if standardize else jnp.ones_like(mean))


def _column_sums(scaler: Standardize, counted: Array, x: Array, weights: Array | None) -> tuple[Array, ...]:
    weights, rough = counted_weights(counted, weights, x.dtype), scaler(x)
    return weights.sum(), dot(weights, rough), dot(weights, rough**2)


@compiled("standardize")
def _scaler_from_sums(rough: Standardize, sums: tuple[Array, ...], standardize: bool) -> Standardize:
    mean, square = sums[1] / sums[0], sums[2] / sums[0]
    return refine(rough, mean, square - mean**2, standardize)[0]


def refine(rough: Standardize, mean: Array, variance: Array, standardize: bool) -> tuple[Standardize, Array]:
    """The true scaler, from the moments of roughly scaled columns, and its scale relative to theirs."""
    factor = 1 / (3 * nonzero(safe_sqrt(variance))) if standardize else jnp.ones_like(mean)
    return Standardize(rough.mean + mean / rough.scale, rough.scale * factor), factor
