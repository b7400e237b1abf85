"""Fitting the map (x - mean) / 3σ, or x - mean, to a training set, and saying when that map is not to be trusted."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from jax import Array

from jaxml._model.features import Standardize
from jaxml._runtime.blocks import counted_weights, sum_rows
from jaxml._runtime.compilation import compiled
from jaxml._runtime.numerics import constant, dot, safe_sqrt
from jaxml._runtime.progress import warn
from jaxml._runtime.tracing import namespace

_HANDFUL = 20
# Values this many robust deviations out are wild, if they are rare and at least double their column's deviation.
_WILD, _RARE = 20.0, 0.03
_COLUMNS_INSPECTED = 8


@compiled(("standardize",), portable=True)
def rough(sample: Array, standardize: bool) -> Standardize:
    """Centres and scales well enough for sums of squares to be accurate, from a sample alone."""
    xp, sample = namespace(sample), constant(sample)
    # Going through an actual row leaves a constant column exactly 0.
    mean = sample[0] + (sample - sample[0]).mean(axis=0)
    spread = abs(sample - mean).max(axis=0)
    spread = xp.where(spread < np.finfo(sample.dtype).tiny, xp.maximum(abs(mean), 1), spread)
    return Standardize(mean, 1 / spread if standardize else xp.ones_like(mean))


def _column_sums(scaler: Standardize, counted: Array, x: Array, weights: Array | None) -> tuple[Array, ...]:
    weights, rough = counted_weights(counted, weights, x.dtype), scaler(x)
    return weights.sum(), dot(weights, rough), dot(weights, rough**2)


@compiled(("standardize",), portable=True)
def _from_sums(rough: Standardize, sums: Any, noise: Array, standardize: bool) -> tuple[Standardize, Array]:
    mean, square = sums[1] / sums[0], sums[2] / sums[0]
    return refine(rough, mean, square - mean**2, noise, standardize)[0], safe_sqrt(square - mean**2) / rough.scale


def in_one_pass(rough: Standardize, x: Any, weights: Any, noise: Any, standardize: bool) -> tuple[Standardize, Array]:
    """The scaler, and each column's deviation."""
    sums = sum_rows(_column_sums, rough, x, weights, width=x.shape[1], portable=True)
    return _from_sums(rough, sums, noise, standardize)


def refine(rough: Standardize, mean: Any, variance: Any, noise: Any, standardize: bool) -> tuple[Standardize, Array]:
    """The true scaler, from the moments of roughly scaled columns, and its scale relative to theirs.

    A column whose deviation is within its rounding `noise` is constant.
    """
    xp, deviation = namespace(mean, variance, rough.scale), safe_sqrt(variance)
    factor = xp.ones_like(mean)
    if standardize:
        # An exactly constant column keeps its units. Noise is removed, since a tree would split on it at any scale.
        factor = ((deviation == 0) | (deviation > noise * rough.scale)) / (
            3 * xp.where(deviation > 0, deviation, rough.scale)
        )
    return Standardize(rough.mean + mean / rough.scale, rough.scale * factor), factor


@contextlib.contextmanager
def already_warned() -> Iterator[None]:
    """For a learner that hands rows on to another, which would give the warnings below again."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Wild values|The deviations of")
        yield


def warn_of_few_rows(n: int, deviations: np.ndarray) -> None:
    varying = deviations[deviations > 0]
    if n <= _HANDFUL and len(varying) > 2 * n and np.quantile(varying, 0.9) > 10 * np.quantile(varying, 0.1):
        warn(
            f"The deviations of {len(deviations)} columns come from only {n} rows, so scaling by them may magnify "
            "noise. Pass standardize=False if the columns share a unit, or standardize=True to go ahead."
        )


def warn_of_wild_rows(
    sample: np.ndarray,
    deviations: np.ndarray,
    standardize: bool,
    column_at: Callable[[int], np.ndarray],
    name: Callable[[int], str],
) -> None:
    """The sample points to columns that may hold wild values, so that only those are read in full."""
    if len(sample) < 1 / _RARE:
        return
    low, median, high = np.sort(sample, axis=0)[[len(sample) * quarter // 4 for quarter in (1, 2, 3)]]
    # Flags, counts and the edges of images are mostly one value, and there a rare other one is not wild.
    robust = np.where((low < median) & (median < high), (high - low) / 1.35, np.inf)
    ratios = deviations / robust
    for column in np.argsort(-ratios)[: min(_COLUMNS_INSPECTED, np.sum(ratios > 1.5))]:
        away = column_at(column).astype(float) - median[column]
        wild = np.abs(away) > _WILD * robust[column]
        # Among many columns, a value matters only if it outweighs all the rest of a usual row.
        others = np.delete(deviations, column).astype(float)
        usual = deviations[column] * np.count_nonzero(others) ** 0.5 if standardize else np.linalg.norm(others)
        if (
            0 < wild.mean() <= _RARE
            and np.nanmax(np.abs(away)) > usual
            and np.nanstd(away) > 2 * np.nanstd(away[~wild])
        ):
            more = f" and {wild.sum() - 1} more" * int(wild.sum() > 1)
            warn(
                f"Wild values in {name(int(np.nanargmax(np.abs(away))))}{more} hold most of the variance of "
                f"column {column}, and may spoil the metric. Drop or clip them, or transform the column."
            )
            return
