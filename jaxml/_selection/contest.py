"""Choosing among candidates by their held-out scores, and telling a real gain from luck."""

from collections.abc import Hashable, Iterable
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from jaxml._runtime import host
from jaxml._runtime.types import AnyArray

N = TypeVar("N", bound=Hashable)
T = TypeVar("T")
_CONFIDENCE = 0.975
# What a candidate may lose on one kind of query counts so many times.
_HARM = 4.0
# Scores that differ by no more than rounding are equal.
TIE = 1e-6


class Scores(NamedTuple):
    """One score for each held-out query, and the cluster, such as its class, within which errors go together."""

    values: np.ndarray
    clusters: np.ndarray

    @staticmethod
    def joined(parts: "list[Scores]") -> "Scores":
        return Scores(*map(np.concatenate, zip(*parts, strict=True)))

    def sure_gain(self, other: "Scores") -> float:
        """A lower confidence limit on the mean gain over `other`, on the same queries."""
        from scipy.special import stdtrit

        gains = self.values - other.values
        sums = np.bincount(np.unique(self.clusters, return_inverse=True)[1], gains - gains.mean())
        if (count := len(sums)) < 2:
            return -1.0
        return float(
            gains.mean() - stdtrit(count - 1, _CONFIDENCE) * np.sqrt(count / (count - 1) * sums @ sums) / len(gains)
        )


def closeness(a: AnyArray, b: AnyArray) -> np.ndarray:
    """Minus half the squared distances, up to a constant in each row. It is additive over the parts of a blend."""
    a, b = np.asarray(a, float), np.asarray(b, float)
    a, b = a - host.typical_row(b), b - host.typical_row(b)
    return a @ b.T - np.sum(b * b, axis=1) / 2


def best(scores: np.ndarray, costs: np.ndarray) -> int:
    """The place of the highest score and, among equal ones, of the least cost."""
    return int(np.where(scores >= scores.max() - TIE, costs, np.inf).argmin())


class Contest(Generic[N, T]):
    """Named candidates, with their scores on each kind of held-out query. `weights` says how much each kind matters.

    A candidate yields only to one that surely gains over `least_gain` on it.
    """

    def __init__(self, weights: dict[str, float], least_gain: float = 0.0) -> None:
        self._weights = {kind: weight / sum(weights.values()) for kind, weight in weights.items()}
        self._scores: dict[N, dict[str, Scores]] = {}
        self._least_gain = least_gain
        self.recipes: dict[N, T] = {}

    def enter(self, name: N, scores: dict[str, Scores], recipe: T) -> float:
        """`recipe` says how to fit the candidate again. Returns its score."""
        self._scores[name], self.recipes[name] = scores, recipe
        return self.score(name)

    def means(self, name: N) -> dict[str, float]:
        return {kind: float(scores.values.mean()) for kind, scores in self._scores[name].items()}

    def score(self, name: N) -> float:
        return sum(self._weights[kind] * mean for kind, mean in self.means(name).items())

    def gain(self, name: N, rival: N, only: str | None = None) -> float:
        """A lower confidence limit on the gain over `rival`, on all kinds of query or on `only` one."""
        weights = self._weights if only is None else {only: 1.0}
        gains = {kind: self._scores[name][kind].sure_gain(self._scores[rival][kind]) for kind in weights}
        return sum(weights[kind] * min(gain, _HARM * gain) for kind, gain in gains.items())

    def winner(self, holder: N, challengers: Iterable[N]) -> N:
        """The first of the `challengers` that surely beats the `holder`, or else the holder."""
        return next((name for name in challengers if self.gain(name, holder) > self._least_gain), holder)
