"""The distance as a detector of same pairs.

Each function takes either embeddings and labels, `(z, y)`, for all their pairs, or listed pairs as
`distances=` and `same=`. Above 2048 rows, pairs of `z` are counted in bins of relative width 3e-5.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxml._inputs import arrays, labels, settings
from jaxml._runtime.compilation import compiled, is_traced
from jaxml._runtime.pytree import pytree
from jaxml._solvers.pairs import AllPairs, all_pairs
from jaxml.evaluate import _tally
from jaxml.evaluate._embeddings import embeddings, mean


class RocCurve(NamedTuple):
    """The rates when pairs closer than each threshold are called the same, from none to all."""

    false_accept_rate: np.ndarray
    true_accept_rate: np.ndarray
    thresholds: np.ndarray


def _check(z: Any, y: Any, distances: Any, same: Any, both_kinds: bool = True) -> tuple[bool, Any, Any]:
    """Whether the pairs are listed, then their distances and flags, or else embeddings and codes."""
    given = [each is not None for each in (z, y, distances, same)]
    if given == [True, True, False, False]:
        (z,) = embeddings(z=z)
        codes = labels.encode(y, z, x_name="z").codes
        labels.require_two_classes(codes)
        labels.require_same_pairs(codes)
        return False, z, codes
    if given != [False, False, True, True]:
        raise ValueError("Pass either z and y, or distances= and same=.")
    distances = arrays.numbers(distances, "distances")
    if distances.ndim != 1:
        raise ValueError(f"distances must have one number a pair, but its shape is {distances.shape}.")
    same = labels.same_flags(same, distances, "distances")
    if both_kinds:
        labels.require_both_kinds(same)
    return True, distances, same


def _count(listed: bool, values: Any, kinds: Any, progress: bool | None) -> _tally.Tally:
    return _tally.of_listed(np.asarray(values), kinds) if listed else _tally.of_labelled(values, kinds, progress)


def pair_auc(
    z: Any = None, y: Any = None, *, distances: Any = None, same: Any = None, progress: bool | None = None
) -> float:
    """The area under the ROC curve: the chance that a same pair is closer than a different one.

    >>> pair_auc([[0.0], [1.0], [5.0]], [0, 0, 1])
    1.0
    >>> pair_auc(distances=[1.0, 2.0, 2.0], same=[True, True, False])
    0.75
    """
    listed, values, kinds = _check(z, y, distances, same)
    if listed and is_traced(values, kinds):
        ordered = jnp.sort(jnp.where(kinds, values, jnp.inf))
        closer = sum(jnp.searchsorted(ordered, values, side=side) for side in ("left", "right")) / 2
        return jnp.mean(closer, where=~kinds) / kinds.sum()
    _, alike, unlike = _count(listed, values, kinds, progress)
    alike, unlike = alike / alike.sum(), unlike / unlike.sum()
    return mean((unlike * (alike.cumsum() - alike / 2)).sum().clip(0, 1))


def _curve(tally: _tally.Tally) -> RocCurve:
    levels = tally.levels.astype(np.result_type(tally.levels, np.float32))
    # Midway between levels, unless they are neighbouring floats.
    between = np.maximum((levels[:-1] + levels[1:]) / 2, np.nextafter(levels[:-1], np.inf))
    thresholds = np.concatenate([[min(levels[0], 0)], between, [np.inf]])
    rates = (np.concatenate([[0], counts.cumsum() / counts.sum()]) for counts in (tally.different, tally.same))
    return RocCurve(next(rates), next(rates), thresholds)


def roc_curve(
    z: Any = None, y: Any = None, *, distances: Any = None, same: Any = None, progress: bool | None = None
) -> RocCurve:
    """False-accept rates, true-accept rates and the thresholds that give them.

    >>> roc_curve(distances=[1.0, 3.0], same=[True, False]).thresholds.tolist()
    [0.0, 2.0, inf]
    """
    settings.not_traced("roc_curve", z, y, distances, same)
    return _curve(_count(*_check(z, y, distances, same), progress))


def equal_error_rate(
    z: Any = None, y: Any = None, *, distances: Any = None, same: Any = None, progress: bool | None = None
) -> float:
    """The rate at which false accepts equal false rejects, interpolated along the ROC curve.

    >>> equal_error_rate(distances=[1.0, 2.0, 3.0, 4.0], same=[True, False, True, False])
    0.5
    """
    false_accepts, true_accepts, _ = roc_curve(z, y, distances=distances, same=same, progress=progress)
    return float(np.interp(1, false_accepts + true_accepts, false_accepts))


def calibrate_threshold(
    z: Any = None,
    y: Any = None,
    *,
    distances: Any = None,
    same: Any = None,
    strategy: str = "accuracy",
    beta: float = 1.0,
    false_accept_rate: float | None = None,
    progress: bool | None = None,
) -> float:
    """The best threshold for `Metric.with_threshold`. Use data that the metric was not fitted on.

    `strategy` is "accuracy" or "f_beta". A `false_accept_rate` replaces it, and gives the largest
    threshold that stays within that rate. From labels, same and different pairs weigh half each.

    >>> calibrate_threshold(distances=[1.0, 2.0, 4.0], same=[True, True, False])
    3.0
    """
    settings.not_traced("calibrate_threshold", z, y, distances, same)
    settings.choice(strategy, "strategy", ("accuracy", "f_beta"))
    beta = float(settings.number(beta, "beta")[0])
    if false_accept_rate is not None and settings.number(false_accept_rate, "false_accept_rate", zero_ok=True)[0] > 1:
        raise ValueError(f"false_accept_rate must be at most 1, got {false_accept_rate}.")
    listed, values, kinds = _check(z, y, distances, same)
    tally = _count(listed, values, kinds, progress)
    false_accepts, true_accepts, thresholds = _curve(tally)
    thresholds[-1] = 1.001 * tally.levels[-1] or 1.0  # A metric's threshold must be finite.
    if false_accept_rate is not None:
        return float(thresholds[np.searchsorted(false_accepts, false_accept_rate, side="right") - 1])
    false_accepts = false_accepts * (tally.different.sum() / tally.same.sum() if listed else 1)
    if strategy == "accuracy":
        return float(thresholds[np.argmax(true_accepts - false_accepts)])
    return float(thresholds[np.argmax(true_accepts / (beta**2 + true_accepts + false_accepts))])


@pytree
class _Mistakes:
    threshold: Array

    def __call__(self, values: Array, same: Array) -> Array:
        return (same & (values >= self.threshold)) | (~same & (values <= self.threshold))


@compiled()
def _balanced_risk(pairs: AllPairs, z: Array, threshold: Array) -> Array:
    return pairs.mean(_Mistakes(threshold**2), z)


def pair_risk(z: Any = None, y: Any = None, *, distances: Any = None, same: Any = None, threshold: Any = 1.0) -> float:
    """Maurer's risk: the share of pairs on the wrong side of `threshold`, or on it.

    From labels, same and different pairs weigh half each.

    >>> pair_risk([[0.0], [2.0], [9.0]], [0, 0, 1])
    0.5
    """
    listed, values, kinds = _check(z, y, distances, same, both_kinds=False)
    threshold = settings.number(
        threshold, "threshold", values.dtype if values.dtype.kind == "f" else float, zero_ok=True
    )[0]
    if listed:
        return mean(_Mistakes(threshold)(values, kinds))
    return mean(_balanced_risk(all_pairs(kinds, None, values.dtype), values, threshold))
