"""The distance as a detector of same pairs.

Each function takes either embeddings and labels, `(z, y)`, for all their pairs, or listed pairs as
`distances=` and `same=`. Above 2048 rows, pairs of `z` are counted in bins of relative width 3e-5.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxml._inputs import arrays, labels, settings
from jaxml._inputs.settings import nan_unless
from jaxml._pairs.sets import AllPairs, LabelledPairs, all_pairs
from jaxml._runtime.blocks import sum_rows
from jaxml._runtime.jit import jit
from jaxml._runtime.padding import padded_batch, trim
from jaxml._runtime.placement import gather_shards
from jaxml._runtime.tracing import broadcasting, constant, to_host, warn_unless
from jaxml._runtime.types import AnyArray, Flag, Scalar
from jaxml._squares import accurate_squares
from jaxml.evaluate import _roc, _tally
from jaxml.evaluate._embeddings import all_finite, as_array, embeddings, mean, unsharded
from jaxml.typing import Labels, Numbers, Rows


class RocCurve(NamedTuple):
    """The rates when pairs closer than each threshold are called the same, from none to all."""

    false_accept_rate: np.ndarray
    true_accept_rate: np.ndarray
    thresholds: np.ndarray


class _Pairs(NamedTuple):
    listed: bool
    values: AnyArray
    """Listed distances, or embeddings."""
    kinds: AnyArray
    """Same flags, or codes."""
    valid: Flag
    unit: Scalar = 1.0


def _check(
    z: Rows | None, y: Labels | None, distances: Numbers | None, same: Labels | None, both_kinds: bool = True
) -> _Pairs:
    if z is not None and y is not None and distances is None and same is None:
        (rows,), valid, unit, _ = embeddings({"z": z})
        codes = to_host(labels.encode(unsharded(y), rows, x_name="z").codes)
        labels.require_two_classes(codes)
        labels.require_same_pairs(codes)
        settings.require(len(codes) > 2, f"z has {len(codes)} rows, too few to hold both a same and a different pair.")
        return _Pairs(False, rows, codes, valid, unit)
    if z is not None or y is not None or distances is None or same is None:
        raise ValueError("Pass either z and y, or distances= and same=.")
    values = to_host(gather_shards(arrays.numbers(distances, "distances")))
    if values.ndim != 1:
        raise ValueError(f"distances must have one number a pair, but its shape is {values.shape}.")
    flags = labels.same_flags(same, values, "distances")
    if both_kinds:
        labels.require_both_kinds(flags)
    return _Pairs(True, values, flags, all_finite(values))


def _count(pairs: _Pairs, progress: bool | None) -> tuple[_tally.Tally, Flag]:
    """The tally, and whether its pairs are valid and of both kinds."""
    if pairs.listed:
        tally = _tally.of_listed(pairs.values, pairs.kinds)
    else:
        tally = _tally.of_labelled(pairs.values, pairs.kinds, progress)
        tally = tally._replace(levels=tally.levels * pairs.unit)
    return tally, pairs.valid & tally.same.any() & tally.different.any()


@broadcasting()
def pair_auc(
    z: Rows | None = None,
    y: Labels | None = None,
    *,
    distances: Numbers | None = None,
    same: Labels | None = None,
    progress: bool | None = None,
) -> float:
    """The area under the ROC curve: the chance that a same pair is closer than a different one.

    Args:
        z: The embeddings, all of whose pairs are scored.
        y: Their labels, which say whether a pair is the same.
        distances: In place of `z` and `y`, a number for each listed pair that is smaller for more alike.
        same: Whether each listed pair is the same.

    Returns:
        An area from 0 to 1. A tie counts half.

    Examples:
        >>> pair_auc([[0.0], [1.0], [5.0]], [0, 0, 1])
        1.0
        >>> pair_auc(distances=[1.0, 2.0, 2.0], same=[True, True, False])
        0.75
    """
    tally, valid = _count(_check(z, y, distances, same), progress)
    return mean(_tally.scored(_roc.area, tally), valid)


@broadcasting()
def roc_curve(
    z: Rows | None = None,
    y: Labels | None = None,
    *,
    distances: Numbers | None = None,
    same: Labels | None = None,
    progress: bool | None = None,
) -> RocCurve:
    """False-accept rates, true-accept rates and the thresholds that give them.

    The curve has a point for each distinct distance, and one to start from. A trace needs a static shape, so there
    it has a point for each pair, or above 2048 rows for each of 2²⁰ bins, and the end point (1, 1, inf) is
    repeated to fill them. Plots and areas come out the same.

    Args:
        z: The embeddings, all of whose pairs are scored.
        y: Their labels, which say whether a pair is the same.
        distances: In place of `z` and `y`, a number for each listed pair that is smaller for more alike.
        same: Whether each listed pair is the same.

    Returns:
        A `RocCurve`.

    Examples:
        >>> roc_curve(distances=[1.0, 3.0], same=[True, False]).thresholds.tolist()
        [0.0, 2.0, inf]
    """
    tally, valid = _count(_check(z, y, distances, same), progress)
    curve = trim(_tally.scored(_roc.curve, tally), len(tally.levels) + 1)
    return RocCurve._make(nan_unless(valid, each) for each in curve)


@broadcasting()
def equal_error_rate(
    z: Rows | None = None,
    y: Labels | None = None,
    *,
    distances: Numbers | None = None,
    same: Labels | None = None,
    progress: bool | None = None,
) -> float:
    """The rate at which false accepts equal false rejects, interpolated along the ROC curve.

    Args:
        z: The embeddings, all of whose pairs are scored.
        y: Their labels, which say whether a pair is the same.
        distances: In place of `z` and `y`, a number for each listed pair that is smaller for more alike.
        same: Whether each listed pair is the same.

    Returns:
        A rate from 0 to 1.

    Examples:
        >>> equal_error_rate(distances=[1.0, 2.0, 3.0, 4.0], same=[True, False, True, False])
        0.5
    """
    tally, valid = _count(_check(z, y, distances, same), progress)
    return mean(_tally.scored(_roc.equal_error, tally), valid)


_LEAST_FALSE_ACCEPTS = 3
_TOO_FEW = (
    "There are too few different pairs for that false_accept_rate, so new data may exceed it by far. "
    f"Pass at least {_LEAST_FALSE_ACCEPTS} / false_accept_rate of them, and better ten times as many."
)


def _rate(value: float | None, name: str) -> tuple[Scalar | None, Flag]:
    if value is None:
        return None, True
    rate, valid = settings.number(value, name, zero_ok=True)
    return rate, valid & settings.require(rate <= 1, f"{name} must be at most 1, got {value}.")


@broadcasting()
def calibrate_threshold(
    z: Rows | None = None,
    y: Labels | None = None,
    *,
    distances: Numbers | None = None,
    same: Labels | None = None,
    strategy: str = "accuracy",
    beta: float = 1.0,
    false_accept_rate: float | None = None,
    true_accept_rate: float | None = None,
    progress: bool | None = None,
) -> float:
    """The best threshold for `Metric.with_threshold` or `knn_predict`.

    Calibrate on identities that the metric was not fitted on, with the very comparison that will be served. If you
    enrol the mean of several rows, pass distances to such means. If you search a gallery, pass each probe's distance to
    its nearest row in a gallery of that size. Otherwise many times more strangers can be accepted than you asked for.

    From labels, same and different pairs weigh half each.

    Args:
        z: The embeddings, all of whose pairs are scored.
        y: Their labels, which say whether a pair is the same.
        distances: In place of `z` and `y`, a number for each listed pair that is smaller for more alike.
        same: Whether each listed pair is the same.
        strategy: What to maximise: "accuracy" or "f_beta".
        beta: The weight of recall in "f_beta". At 0, only precision counts.
        false_accept_rate: In place of `strategy`, accept as many same pairs as this rate allows, and no different
            pair that is not needed for that. It warns if that rate is under 3 of the different pairs.
        true_accept_rate: In place of `strategy`, accept as few different pairs as this rate allows, and every same
            pair that this costs nothing more.

    Returns:
        The threshold. Of several that are equally good, it is the smallest.

    Examples:
        >>> calibrate_threshold(distances=[1.0, 2.0, 4.0], same=[True, True, False])
        3.0
    """
    settings.choice(strategy, "strategy", ("accuracy", "f_beta"))
    weight, valid_beta = settings.number(beta, "beta", zero_ok=True)
    most_false, valid_false = _rate(false_accept_rate, "false_accept_rate")
    least_true, valid_true = _rate(true_accept_rate, "true_accept_rate")
    if most_false is not None and least_true is not None:
        raise ValueError("Pass false_accept_rate or true_accept_rate, not both.")
    pairs = _check(z, y, distances, same)
    tally, valid = _count(pairs, progress)
    if most_false is not None:
        expected = most_false * tally.different.sum() * (1 + 1e-6)  # Rounding must not decide a case on the limit.
        warn_unless((most_false == 0) | (expected >= _LEAST_FALSE_ACCEPTS), _TOO_FEW)
    goal = _roc.Goal(most_false, least_true, None if strategy == "accuracy" else weight, pairs.listed)
    return mean(_tally.scored(_roc.best_threshold, tally, goal), valid & valid_beta & valid_false & valid_true)


def _mistakes(values: AnyArray, same: AnyArray, threshold: AnyArray) -> AnyArray:
    # Written so that a distance that has overflowed to NaN counts as far.
    return (same & ~(values < threshold)) | (~same & (values <= threshold))


def _block_risk(shared: tuple[AllPairs, Array, Array], counted: Array, z: Array, points: AllPairs) -> Array:
    all_points, all_z, threshold = shared
    same, weights = points.against(all_points)
    weights = weights * counted[:, None]
    return jnp.sum(weights * _mistakes(accurate_squares(z, all_z, weights > 0), same, threshold**2))


@jit()
def _balanced_risk(labelled: LabelledPairs, z: Array, threshold: Array) -> Array:
    """It is NaN without pairs of both kinds."""
    pairs = all_pairs(labelled)
    risk = sum_rows(_block_risk, (pairs, z, threshold), z, pairs, width=4 * len(z), least=64)
    return jnp.where(pairs.same_factors.any() & pairs.different_factors.any(), risk, jnp.nan)


@broadcasting()
def pair_risk(
    z: Rows | None = None,
    y: Labels | None = None,
    *,
    distances: Numbers | None = None,
    same: Labels | None = None,
    threshold: ArrayLike = 1.0,
) -> float:
    """Maurer's risk: the share of pairs on the wrong side of `threshold`, or on it.

    From labels, same and different pairs weigh half each.

    Args:
        z: The embeddings, all of whose pairs are scored.
        y: Their labels, which say whether a pair is the same.
        distances: In place of `z` and `y`, a number for each listed pair that is smaller for more alike.
        same: Whether each listed pair is the same.
        threshold: The distance that parts same from different.

    Returns:
        A share from 0 to 1.

    Examples:
        >>> pair_risk([[0.0], [2.0], [9.0]], [0, 0, 1])
        0.5
    """
    listed, values, kinds, valid, unit = _check(z, y, distances, same, both_kinds=False)
    # Listed scores, such as minus the cosine, may be negative.
    signed = listed and as_array(threshold).dtype.kind in "if"
    sign = 1 - 2 * (as_array(threshold) < 0).astype("int8") if signed else 1
    dtype = np.promote_types(values.dtype, np.float32) if values.dtype.kind == "f" else float
    size, valid_threshold = settings.number(sign * threshold, "threshold", dtype, zero_ok=True)
    valid = valid & valid_threshold
    if listed:
        return mean(_mistakes(values, kinds, sign * size), valid)
    rows, kinds, weights = padded_batch(constant(values), kinds)
    return mean(_balanced_risk(LabelledPairs.of(kinds, weights, dtype), rows, size / unit), valid)
