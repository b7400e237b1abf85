"""Fitting the map (x - mean) / 3σ, or x - mean, to a training set, and saying when that map is not to be trusted."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import numpy as np
from jax import Array

from jaxml._model.features import Chain, Standardize
from jaxml._runtime.blocks import counted_weights, sum_rows
from jaxml._runtime.compilation import compiled
from jaxml._runtime.numerics import constant, safe_sqrt, weighted_sum
from jaxml._runtime.placement import take_rows
from jaxml._runtime.progress import silenced, warn
from jaxml._runtime.tracing import is_readable, namespace
from jaxml._runtime.types import AnyArray, Scalar
from jaxml._space import samples

_HANDFUL = 20
_WIDE, _MOSTLY_ZERO = 1000, 0.1
# Values this many robust deviations out are wild, if they are rare and at least double their column's deviation.
_WILD, _RARE = 20.0, 0.03
_COLUMNS_INSPECTED, _ROWS_INSPECTED = 8, 256


@dataclasses.dataclass
class Scaling:
    """The scaling of one training set. Every fit on those rows shares it, so it takes one pass and warns once."""

    x: AnyArray
    weights: AnyArray | None
    standardize: bool
    centred: bool
    """Whether the columns are centred even if they are not standardised."""
    chosen: bool
    """Whether the user asked for `standardize`, and so needs no warning of few rows."""
    noise: Scalar
    """For each column, the deviation that rounding alone could give it."""
    name_row: Callable[[int], str]
    _warned: bool = False

    def _sample(self, size: int) -> AnyArray:
        return take_rows(self.x, samples.counted_only(samples.scattered(len(self.x), size, self.weights), self.weights))

    @functools.cached_property
    def rough(self) -> Standardize:
        """From a sample alone, for a learner whose own pass over the rows can `refine` it."""
        return _rough(self._sample(samples.SAMPLE_ROWS), self.standardize)

    @functools.cached_property
    def scaler(self) -> Standardize | Chain:
        """(x - mean) / 3σ, or x - mean, or nothing."""
        if not (self.standardize or self.centred):
            return Chain(())
        sums = sum_rows(_column_sums, self.rough, self.x, self.weights, width=self.x.shape[1], portable=True)
        scaler, deviations = _from_sums(self.rough, sums, self.noise, self.standardize)
        self.review(deviations)
        return scaler

    def review(self, deviations: AnyArray) -> None:
        """Refuse columns that overflow, and warn of rows that the scaling cannot be trusted with."""
        if self._warned or not is_readable(self.x, self.weights, deviations):
            return
        if not np.isfinite(deviations := np.asarray(deviations)).all():
            raise ValueError(
                f"Column {np.argmin(np.isfinite(deviations))} of x is so large that squares overflow {self.x.dtype}. "
                f"Rescale it{'' if self.standardize else ', or pass standardize=True'}."
            )
        self._warned = True
        sample = np.asarray(self._sample(_ROWS_INSPECTED))
        if self.standardize and not self.chosen:
            warn_of_few_rows(len(self.x) if self.weights is None else int(np.count_nonzero(self.weights)), deviations)
            warn_of_empty_columns(sample.shape[1], np.count_nonzero(sample) / sample.size)
        warn_of_wild_rows(
            sample, deviations, self.standardize, lambda column: np.asarray(self.x)[:, column], self.name_row
        )


@compiled(("standardize",), portable=True)
def _rough(sample: Array, standardize: bool) -> Standardize:
    """Centres and scales well enough for sums of squares to be accurate, from a sample alone."""
    xp, sample = namespace(sample), constant(sample)
    # Going through an actual row leaves a constant column exactly 0.
    mean = sample[0] + (sample - sample[0]).mean(axis=0)
    spread = abs(sample - mean).max(axis=0)
    spread = xp.where(spread < np.finfo(sample.dtype).tiny, xp.maximum(abs(mean), 1), spread)
    return Standardize(mean, 1 / spread if standardize else xp.ones_like(mean))


def _column_sums(scaler: Standardize, counted: Array, x: Array, weights: Array | None) -> tuple[AnyArray, ...]:
    shares, rough = counted_weights(counted, weights, x.dtype), scaler(x)
    return shares.sum(), weighted_sum(rough, shares), weighted_sum(rough**2, shares)


@compiled(("standardize",), portable=True)
def _from_sums(
    rough: Standardize, sums: tuple[Array, ...], noise: Array, standardize: bool
) -> tuple[Standardize, Array]:
    mean, square = sums[1] / sums[0], sums[2] / sums[0]
    return refine(rough, mean, square - mean**2, noise, standardize)[0], safe_sqrt(square - mean**2) / rough.scale


def refine(
    rough: Standardize, mean: AnyArray, variance: AnyArray, noise: Scalar, standardize: bool
) -> tuple[Standardize, Array]:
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


def already_warned() -> contextlib.AbstractContextManager[None]:
    """For a learner that hands rows on to another, which would give the warnings below again."""
    return silenced("Wild values", "The deviations of")


def warn_of_few_rows(n: int, deviations: np.ndarray) -> None:
    varying = deviations[deviations > 0]
    if n <= _HANDFUL and len(varying) > 2 * n and np.quantile(varying, 0.9) > 10 * np.quantile(varying, 0.1):
        warn(
            f"The deviations of {len(deviations)} columns come from only {n} rows, so scaling by them may magnify "
            "noise. Pass standardize=False if the columns share a unit, or standardize=True to go ahead."
        )


def warn_of_empty_columns(columns: int, filled: float) -> None:
    if columns >= _WIDE and filled < _MOSTLY_ZERO:
        warn(
            f"The deviations of {columns} mostly zero columns are tiny for the rarest, which standardising magnifies. "
            "Pass standardize=False for text or other counts, or standardize=True to go ahead."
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
