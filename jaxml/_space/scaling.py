"""Fitting the map that centres and scales a training set's columns, and saying when it is not to be trusted."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import numpy as np
from jax import Array

from jaxml._model.features import Chain, Standardize
from jaxml._runtime.blocks import Largest, counted_weights, sum_rows, with_settings
from jaxml._runtime.compilation import compiled
from jaxml._runtime.numerics import constant, nonzero, safe_sqrt, weighted_sum
from jaxml._runtime.placement import take_rows
from jaxml._runtime.progress import silenced, warn
from jaxml._runtime.tracing import is_readable, namespace
from jaxml._runtime.types import AnyArray, Scalar
from jaxml._space import samples

# Fewer varying columns than this are taken for a table in mixed units.
_LEAST_SHARING = 32
# Spans of whole numbers often tie with a limit, and rounding must not decide those cases.
_TIE = 1.0001
# Values this many robust deviations out are wild, if they are rare and at least double their column's deviation.
_WILD, _RARE = 20.0, 0.03
_COLUMNS_INSPECTED, _ROWS_INSPECTED = 8, 256


@dataclasses.dataclass
class Scaling:
    """The scaling of one training set. Every fit on those rows shares it, so it takes one pass and warns once."""

    x: AnyArray
    weights: AnyArray | None
    standardize: bool | str
    """True divides each column by its own 3σ, and "auto" lets columns that share a unit share their σ."""
    centred: bool
    """Whether the columns are centred even if they are not standardised."""
    noise: Scalar
    """For each column, the deviation that rounding alone could give it."""
    name_row: Callable[[int], str]
    _warned: bool = False

    def _sample(self, size: int) -> AnyArray:
        return take_rows(self.x, samples.counted_only(samples.scattered(len(self.x), size, self.weights), self.weights))

    @functools.cached_property
    def rough(self) -> Standardize:
        """From a sample alone, for a learner whose own pass over the rows can `refine` it."""
        return _rough(self._sample(samples.SAMPLE_ROWS), bool(self.standardize))

    @functools.cached_property
    def scaler(self) -> Standardize | Chain:
        """(x - mean) / 3σ, or x - mean, or nothing."""
        if not (self.standardize or self.centred):
            return Chain(())
        term = with_settings(_column_sums, (needs_spans(self.standardize, self.x.shape[1]),))
        sums = sum_rows(term, self.rough, self.x, self.weights, width=self.x.shape[1], portable=True)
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
        warn_of_wild_rows(
            sample, deviations, bool(self.standardize), lambda column: np.asarray(self.x)[:, column], self.name_row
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


def needs_spans(standardize: bool | str, columns: int) -> bool:
    return standardize == "auto" and columns >= _LEAST_SHARING


def reaches(rows: Array, weights: Array | None) -> Largest:
    """How far each column goes below 0, and above it. 0 must lie within the rows of positive weight."""
    xp, rows = namespace(rows, weights), constant(rows)
    rows = rows if weights is None else xp.where(weights[:, None] > 0, rows, 0)
    return Largest(xp.maximum(xp.stack([-rows.min(axis=0), rows.max(axis=0)]), 0))


def _column_sums(
    with_spans: bool, scaler: Standardize, counted: Array, x: Array, weights: Array | None
) -> tuple[Array, Array, Array, Largest | None]:
    shares, rough = counted_weights(counted, weights, x.dtype), scaler(x)
    extent = reaches(rough, weights) if with_spans else None
    return shares.sum(), weighted_sum(rough, shares), weighted_sum(rough**2, shares), extent


@compiled(("standardize",), portable=True)
def _from_sums(
    rough: Standardize, sums: tuple[Array, Array, Array, Largest | None], noise: Array, standardize: bool | str
) -> tuple[Standardize, Array]:
    mean, square, spans = sums[1] / sums[0], sums[2] / sums[0], None if sums[3] is None else sums[3].values.sum(axis=0)
    scaler = refine(rough, mean, square - mean**2, spans, noise, standardize)[0]
    return scaler, safe_sqrt(square - mean**2) / rough.scale


def shared_deviation(deviations: AnyArray, spans: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Which columns are in one unit, as pixels, words and embeddings are, and the RMS of their deviations.

    Dividing such columns by their own deviations would magnify the rarest. A column that does not vary has 0 for both.
    """
    xp, varies, spans = namespace(deviations, spans), deviations > 0, constant(spans)
    count, ordered = varies.sum(), xp.sort(xp.where(varies, spans, np.finfo(spans.dtype).max / 64))
    low, high = ordered[count // 4], ordered[9 * count // 10]
    rare = varies & (deviations < spans / 8)
    is_table = (count < _LEAST_SHARING) | ((high > 4 * _TIE * low) & (2 * rare.sum() < count))
    odd = (spans > 30 * _TIE * high) | (varies & ~rare & ((spans > 4 * _TIE * high) | (spans < low / 10 / _TIE)))
    sharing = ~is_table & ~odd
    squares = xp.where(sharing, deviations / nonzero(high), 0) ** 2  # In this unit, the squares stay in range.
    return sharing, high * safe_sqrt(squares.sum() / nonzero((sharing & varies).sum(dtype=spans.dtype)))


def refine(
    rough: Standardize,
    mean: AnyArray,
    variance: AnyArray,
    spans: AnyArray | None,
    noise: Scalar,
    standardize: bool | str,
) -> tuple[Standardize, Array]:
    """The true scaler, from the moments and spans of roughly scaled columns, and its scale relative to theirs.

    A column whose deviation is within its rounding `noise` is constant.
    """
    xp, deviation = namespace(mean, variance, rough.scale), safe_sqrt(variance)
    factor = xp.ones_like(mean)
    if standardize:
        # An exactly constant column keeps its units. Noise is removed, since a tree would split on it at any scale.
        varies, unit = deviation > noise * rough.scale, xp.where(deviation > 0, deviation, rough.scale)
        if standardize == "auto" and spans is not None:
            sharing, shared = shared_deviation(deviation * varies / rough.scale, spans / rough.scale)
            unit = xp.where(sharing, shared * rough.scale, unit)
        factor = ((deviation == 0) | varies) / (3 * unit)
    return Standardize(rough.mean + mean / rough.scale, rough.scale * factor), factor


def already_warned() -> contextlib.AbstractContextManager[None]:
    """For a learner that hands rows on to another, which would give the warnings below again."""
    return silenced("Wild values")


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
