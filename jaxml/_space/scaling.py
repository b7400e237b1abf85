"""Fitting the map (x - mean) / 3σ, or x - mean, to a training set."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxml._model.features import Standardize
from jaxml._runtime.blocks import counted_weights, sum_rows
from jaxml._runtime.compilation import compiled, is_traced
from jaxml._runtime.numerics import dot, nonzero, safe_sqrt

# Up to this many numbers, NumPy is done before the passes on the device would have compiled.
_HOST_ELEMENTS = 2**20


def is_small(x: Any, weights: Any) -> bool:
    """Whether `on_host` is the quicker way."""
    arrays = [x] if weights is None else [x, weights]
    at_hand = not is_traced(arrays) and all(getattr(each, "is_fully_replicated", True) for each in arrays)
    return at_hand and x.size <= _HOST_ELEMENTS


def on_host(x: Any, weights: Any, standardize: bool) -> Standardize:
    rows = np.asarray(x, np.float64)
    weights = None if weights is None else np.asarray(weights, np.float64)
    # Going through an actual row leaves a constant column exactly 0.
    mean = rows[0] + np.average(rows - rows[0], axis=0, weights=weights)
    scale = np.ones_like(mean)
    if standardize:
        centred = rows - mean
        unit = np.maximum(np.abs(centred).max(axis=0), np.finfo(np.float64).tiny)  # Keeps the squares in range.
        deviation = unit * np.sqrt(np.average((centred / unit) ** 2, axis=0, weights=weights))
        scale = 1 / (3 * np.where(deviation < np.finfo(x.dtype).tiny, 1, deviation))
    return Standardize(*jax.device_put((mean.astype(x.dtype), scale.astype(x.dtype))))


@compiled("standardize")
def rough(sample: Array, standardize: bool) -> Standardize:
    """Centres and scales well enough for sums of squares to be accurate, from a sample alone."""
    sample = lax.stop_gradient(sample)
    mean = sample[0] + (sample - sample[0]).mean(axis=0)
    spread = nonzero(jnp.abs(sample - mean).max(axis=0))
    return Standardize(mean, 1 / spread if standardize else jnp.ones_like(mean))


def in_one_pass(rough: Standardize, x: Any, weights: Any, standardize: bool) -> Standardize:
    return _from_sums(rough, sum_rows(_column_sums, rough, x, weights, width=x.shape[1]), standardize)


def _column_sums(scaler: Standardize, counted: Array, x: Array, weights: Array | None) -> tuple[Array, ...]:
    weights, rough = counted_weights(counted, weights, x.dtype), scaler(x)
    return weights.sum(), dot(weights, rough), dot(weights, rough**2)


@compiled("standardize")
def _from_sums(rough: Standardize, sums: tuple[Array, ...], standardize: bool) -> Standardize:
    mean, square = sums[1] / sums[0], sums[2] / sums[0]
    return refine(rough, mean, square - mean**2, standardize)[0]


def refine(rough: Standardize, mean: Array, variance: Array, standardize: bool) -> tuple[Standardize, Array]:
    """The true scaler, from the moments of roughly scaled columns, and its scale relative to theirs."""
    factor = 1 / (3 * nonzero(safe_sqrt(variance))) if standardize else jnp.ones_like(mean)
    return Standardize(rough.mean + mean / rough.scale, rough.scale * factor), factor
