"""A checked training set: where every `fit` starts."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxml import distances
from jaxml._inputs import arrays, labels, settings
from jaxml._model import kernel as _kernel
from jaxml._model.features import Chain, Shift, Standardize, as_feature_map, chain
from jaxml._model.metric import Metric, embed
from jaxml._runtime.blocks import row_sharding, sample_index, take_rows
from jaxml._runtime.compilation import is_traced, under_transform
from jaxml._runtime.numerics import safe_sqrt
from jaxml._space import scaling as _scaling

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
    def rough_scaler(self) -> Standardize:
        """From a sample alone, for a learner whose own pass over the rows can refine it."""
        return _scaling.rough(self.sample().x, self.standardize)

    @functools.cached_property
    def scaler(self) -> Any:
        """(x - mean) / 3σ, or x - mean, or nothing."""
        if not (self.standardize or _kernel.traits(self.kernel).centred):
            return Chain(())
        if _scaling.is_small(self.x, self.weights):
            return _scaling.on_host(self.x, self.weights, self.standardize)
        return _scaling.in_one_pass(self.rough_scaler, self.x, self.weights, self.standardize)

    def with_width(self, sampled: bool) -> "Examples":
        """Give the kernel a width from the data if it has none. All pairs take time quadratic in n."""
        if not _kernel.lacks_width(self.kernel):
            return self
        assert isinstance(self.kernel, _kernel.BuiltInKernel)
        source = self.sample() if sampled else self
        bound = dataclasses.replace(self, kernel=_kernel.with_width(self.kernel, self.scaler, source.x, source.weights))
        vars(bound).update(scaler=self.scaler)
        return bound

    def metric(self, features: Any, weights: Array, threshold: Any = None) -> Metric:
        """The metric on raw inputs. With no `threshold`, it is `_midway` on a sample, or 1 without labels."""
        if threshold is None and self.labels is not None:
            sample = self.sample(256)
            threshold = _midway(embed(Metric(features, weights), sample.x), sample.codes)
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


def _midway(z: Any, codes: Any) -> Array:
    """Halfway between the RMS distances within and across classes."""
    xp: Any = jnp
    if under_transform(z, codes):
        squares, root = distances.squared_euclidean(z, z), safe_sqrt
    else:  # A few rows are not worth a compilation.
        z, codes, xp = np.asarray(z), np.asarray(codes), np
        centred = z - z.mean(axis=0, dtype=np.float64)
        norms, root = np.sum(centred**2, axis=1), xp.sqrt
        squares = xp.maximum(norms[:, None] + norms - 2 * np.einsum("ik,jk", centred, centred), 0)
    same = codes[:, None] == codes
    within = squares.sum(where=same) / xp.maximum(same.sum() - len(z), 1)
    across = squares.sum(where=~same) / xp.maximum((~same).sum(), 1)
    return jax.device_put(((root(within) + root(across)) / 2).astype(z.dtype))
