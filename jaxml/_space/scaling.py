"""Fitting the map that centres and scales a training set's columns."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxml._model.features import Standardize
from jaxml._runtime.blocks import Largest, counted_weights, sum_rows, with_settings
from jaxml._runtime.jit import jit
from jaxml._runtime.numerics import counted_rows, nonzero, safe_sqrt, weighted_sum
from jaxml._runtime.types import AnyArray, Scalar

# Fewer varying columns than this are taken for a table in mixed units.
_LEAST_SHARING = 32
# Spans of whole numbers often tie with a limit, and rounding must not decide those cases.
_TIE = 1.0001


@jit("standardize")
def rough(sample: Array, weights: Array, standardize: bool) -> Standardize:
    """Centres and scales well enough for sums of squares to be accurate, from a sample alone."""
    sample = counted_rows(lax.stop_gradient(sample), weights)
    # Going through an actual row leaves a constant column exactly 0.
    mean = sample[0] + (sample - sample[0]).mean(axis=0)
    spread = abs(sample - mean).max(axis=0)
    spread = jnp.where(spread < jnp.finfo(sample.dtype).tiny, jnp.maximum(abs(mean), 1), spread)
    return Standardize(mean, 1 / spread if standardize else jnp.ones_like(mean))


def fitted(
    first: Standardize, x: AnyArray, weights: AnyArray | None, noise: Scalar, standardize: bool | str
) -> tuple[Standardize, Array]:
    """(x - mean) / 3σ or x - mean, and the columns' deviations, by one pass from the `rough` scaler."""
    term = with_settings(_column_sums, (needs_spans(standardize, x.shape[1]),))
    return _from_sums(first, sum_rows(term, first, x, weights, width=x.shape[1]), noise, standardize)


def needs_spans(standardize: bool | str, columns: int) -> bool:
    return standardize == "auto" and columns >= _LEAST_SHARING


def reaches(rows: Array, weights: Array | None) -> Largest:
    """How far each column goes below 0, and above it. 0 must lie within the rows of positive weight."""
    rows = lax.stop_gradient(rows)
    rows = rows if weights is None else jnp.where(weights[:, None] > 0, rows, 0)
    return Largest(jnp.maximum(jnp.stack([-rows.min(axis=0), rows.max(axis=0)]), 0))


def _column_sums(
    with_spans: bool, scaler: Standardize, counted: Array, x: Array, weights: Array | None
) -> tuple[Array, Array, Array, Largest | None]:
    shares, rough = counted_weights(counted, weights, x.dtype), scaler(x)
    extent = reaches(rough, weights) if with_spans else None
    return shares.sum(), weighted_sum(rough, shares), weighted_sum(rough**2, shares), extent


@jit("standardize")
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
    varies, spans = deviations > 0, lax.stop_gradient(spans)
    count, ordered = varies.sum(), jnp.sort(jnp.where(varies, spans, np.finfo(spans.dtype).max / 64))
    low, high = ordered[count // 4], ordered[9 * count // 10]
    rare = varies & (deviations < spans / 8)
    is_table = (count < _LEAST_SHARING) | ((high > 4 * _TIE * low) & (2 * rare.sum() < count))
    odd = (spans > 30 * _TIE * high) | (varies & ~rare & ((spans > 4 * _TIE * high) | (spans < low / 10 / _TIE)))
    sharing = ~is_table & ~odd
    squares = jnp.where(sharing, deviations / nonzero(high), 0) ** 2  # In this unit, the squares stay in range.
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
    deviation = safe_sqrt(variance)
    factor = jnp.ones_like(mean)
    if standardize:
        # An exactly constant column keeps its units. Noise is removed, since a tree would split on it at any scale.
        varies, unit = deviation > noise * rough.scale, jnp.where(deviation > 0, deviation, rough.scale)
        if standardize == "auto" and spans is not None:
            sharing, shared = shared_deviation(deviation * varies / rough.scale, spans / rough.scale)
            unit = jnp.where(sharing, shared * rough.scale, unit)
        factor = ((deviation == 0) | varies) / (3 * unit)
    return Standardize(rough.mean + mean / rough.scale, rough.scale * factor), factor
