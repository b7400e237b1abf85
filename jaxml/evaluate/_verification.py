"""The distance as a detector of same pairs.

Each function takes either embeddings and labels, `(z, y)`, for all their pairs, or listed pairs as
`distances=` and `same=`. Above 2048 rows, pairs of `z` are counted in bins of relative width 3e-5.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxml._inputs import arrays, labels, settings
from jaxml._runtime.compilation import compiled
from jaxml._runtime.padding import pad_rows, size_for
from jaxml._runtime.placement import whole
from jaxml._runtime.pytree import pytree
from jaxml._runtime.tracing import is_traced, to_host
from jaxml._solvers.pairs import AllPairs, all_pairs
from jaxml.evaluate import _tally
from jaxml.evaluate._embeddings import embeddings, mean
from jaxml.typing import Labels, Numbers, Rows


class RocCurve(NamedTuple):
    """The rates when pairs closer than each threshold are called the same, from none to all."""

    false_accept_rate: np.ndarray
    true_accept_rate: np.ndarray
    thresholds: np.ndarray


class _Pairs(NamedTuple):
    listed: bool
    values: Any
    """Listed distances, or embeddings."""
    kinds: Any
    """Same flags, or codes."""
    unit: float = 1.0


def _check(z: Any, y: Any, distances: Any, same: Any, both_kinds: bool = True) -> _Pairs:
    given = [each is not None for each in (z, y, distances, same)]
    if given == [True, True, False, False]:
        (z,), unit = embeddings(z=z)
        codes = to_host(whole(labels.encode(y, z, x_name="z").codes))
        labels.require_two_classes(codes)
        labels.require_same_pairs(codes)
        return _Pairs(False, z, codes, unit)
    if given != [False, False, True, True]:
        raise ValueError("Pass either z and y, or distances= and same=.")
    distances = to_host(whole(arrays.numbers(distances, "distances")))
    if distances.ndim != 1:
        raise ValueError(f"distances must have one number a pair, but its shape is {distances.shape}.")
    same = labels.same_flags(same, distances, "distances")
    if both_kinds:
        labels.require_both_kinds(same)
    return _Pairs(True, distances, same)


def _count(pairs: _Pairs, progress: bool | None) -> _tally.Tally:
    if pairs.listed:
        return _tally.of_listed(pairs.values, pairs.kinds)
    tally = _tally.of_labelled(pairs.values, pairs.kinds, progress)
    return tally if pairs.unit == 1 else tally._replace(levels=tally.levels.astype(float) * pairs.unit)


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
        z: Embeddings, for all their pairs,
        y: with their labels.
        distances: Or listed pairs, by any score that is smaller for more alike,
        same: with their flags.

    Returns:
        An area from 0 to 1. A tie counts half.

    Example:
        >>> pair_auc([[0.0], [1.0], [5.0]], [0, 0, 1])
        1.0
        >>> pair_auc(distances=[1.0, 2.0, 2.0], same=[True, True, False])
        0.75
    """
    listed, values, kinds, _ = pairs = _check(z, y, distances, same)
    if listed and is_traced(values, kinds):
        ordered = jnp.sort(jnp.where(kinds, values, jnp.inf))
        closer = sum(jnp.searchsorted(ordered, values, side=side) for side in ("left", "right")) / 2
        return jnp.mean(closer, where=~kinds) / kinds.sum()
    _, alike, unlike = _count(pairs, progress)
    alike, unlike = alike / alike.sum(), unlike / unlike.sum()
    return mean((unlike * (alike.cumsum() - alike / 2)).sum().clip(0, 1))


def _curve(tally: _tally.Tally) -> RocCurve:
    levels = tally.levels.astype(np.result_type(tally.levels, np.float32))
    # Midway between levels, unless they are neighbouring floats.
    between = np.maximum(levels[:-1] / 2 + levels[1:] / 2, np.nextafter(levels[:-1], np.inf))
    thresholds = np.concatenate([[min(levels[0], 0)], between, [np.inf]])
    rates = (np.concatenate([[0], counts.cumsum() / counts.sum()]) for counts in (tally.different, tally.same))
    return RocCurve(next(rates), next(rates), thresholds)


def roc_curve(
    z: Rows | None = None,
    y: Labels | None = None,
    *,
    distances: Numbers | None = None,
    same: Labels | None = None,
    progress: bool | None = None,
) -> RocCurve:
    """False-accept rates, true-accept rates and the thresholds that give them.

    Args:
        z: Embeddings, for all their pairs,
        y: with their labels.
        distances: Or listed pairs, by any score that is smaller for more alike,
        same: with their flags.

    Returns:
        A `RocCurve`.

    Example:
        >>> roc_curve(distances=[1.0, 3.0], same=[True, False]).thresholds.tolist()
        [0.0, 2.0, inf]
    """
    settings.not_traced("roc_curve", z, y, distances, same)
    return _curve(_count(_check(z, y, distances, same), progress))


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
        z: Embeddings, for all their pairs,
        y: with their labels.
        distances: Or listed pairs, by any score that is smaller for more alike,
        same: with their flags.

    Returns:
        A rate from 0 to 1.

    Example:
        >>> equal_error_rate(distances=[1.0, 2.0, 3.0, 4.0], same=[True, False, True, False])
        0.5
    """
    false_accepts, true_accepts, _ = roc_curve(z, y, distances=distances, same=same, progress=progress)
    return float(np.interp(1, false_accepts + true_accepts, false_accepts))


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
    """The best threshold for `Metric.with_threshold`. Use data that the metric was not fitted on.

    From labels, same and different pairs weigh half each.

    Args:
        z: Embeddings, for all their pairs,
        y: with their labels.
        distances: Or listed pairs, by any score that is smaller for more alike,
        same: with their flags.
        strategy: What to maximise: "accuracy" or "f_beta".
        beta: The weight of recall in "f_beta".
        false_accept_rate: In place of `strategy`, the largest threshold that stays within this rate.
        true_accept_rate: In place of `strategy`, the smallest threshold that reaches this rate.

    Returns:
        The threshold.

    Example:
        >>> calibrate_threshold(distances=[1.0, 2.0, 4.0], same=[True, True, False])
        3.0
    """
    settings.not_traced("calibrate_threshold", z, y, distances, same)
    settings.choice(strategy, "strategy", ("accuracy", "f_beta"))
    beta = float(settings.number(beta, "beta")[0])
    for name, rate in {"false_accept_rate": false_accept_rate, "true_accept_rate": true_accept_rate}.items():
        if rate is not None and settings.number(rate, name, zero_ok=True)[0] > 1:
            raise ValueError(f"{name} must be at most 1, got {rate}.")
    if false_accept_rate is not None and true_accept_rate is not None:
        raise ValueError("Pass false_accept_rate or true_accept_rate, not both.")
    pairs = _check(z, y, distances, same)
    tally = _count(pairs, progress)
    false_accepts, true_accepts, thresholds = _curve(tally)
    thresholds[-1] = tally.levels[-1] + (abs(tally.levels[-1]) / 1000 or 1.0)  # A metric's threshold must be finite.
    if false_accept_rate is not None:
        return float(thresholds[np.searchsorted(false_accepts, false_accept_rate, side="right") - 1])
    if true_accept_rate is not None:
        return float(thresholds[np.searchsorted(true_accepts, true_accept_rate)])
    false_accepts = false_accepts * (tally.different.sum() / tally.same.sum() if pairs.listed else 1)
    if strategy == "accuracy":
        return float(thresholds[np.argmax(true_accepts - false_accepts)])
    return float(thresholds[np.argmax(true_accepts / (beta**2 + true_accepts + false_accepts))])


@pytree
class _Mistakes:
    threshold: Array

    def __call__(self, values: Array, same: Array) -> Array:
        # Written so that a distance that has overflowed to NaN counts as far.
        return (same & ~(values < self.threshold)) | (~same & (values <= self.threshold))


@compiled()
def _balanced_risk(pairs: AllPairs, z: Array, threshold: Array) -> Array:
    return pairs.mean(_Mistakes(threshold**2), z)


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
        z: Embeddings, for all their pairs,
        y: with their labels.
        distances: Or listed pairs, by any score that is smaller for more alike,
        same: with their flags.
        threshold: The distance that parts same from different.

    Returns:
        A share from 0 to 1.

    Example:
        >>> pair_risk([[0.0], [2.0], [9.0]], [0, 0, 1])
        0.5
    """
    listed, values, kinds, unit = _check(z, y, distances, same, both_kinds=False)
    # Listed scores, such as minus the cosine, may be negative.
    sign = -1 if listed and isinstance(threshold, float | int | np.floating) and threshold < 0 else 1
    dtype = np.promote_types(values.dtype, np.float32) if values.dtype.kind == "f" else float
    threshold = sign * settings.number(sign * threshold, "threshold", dtype, zero_ok=True)[0]
    if listed:
        return mean(_Mistakes(threshold)(values, kinds))
    size = size_for(values, kinds)
    return mean(_balanced_risk(all_pairs(kinds, None, dtype).padded(size), pad_rows(values, size), threshold / unit))
