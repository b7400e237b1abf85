"""The choice between the input and the other candidates, and its report."""

import dataclasses
from typing import NamedTuple, TypeVar

import numpy as np

from jaxml._inputs import arrays, settings
from jaxml._inputs.frames import Names
from jaxml._model import stored
from jaxml._model.features import Chain, Shift
from jaxml._model.metric import Metric
from jaxml._model.result import Fit, shared_fields
from jaxml._runtime.limits import require_memory
from jaxml._runtime.progress import warn
from jaxml._runtime.pytree import describe, pytree, static
from jaxml._selection.contest import Contest
from jaxml._space.frame import Frame

T = TypeVar("T")

INPUT, PCA = "input", "pca"
_KEPT = {INPUT: "The input is kept as it is", PCA: "The input is kept, on its principal axes"}
# A candidate must surely gain this much on the input.
LEAST_GAIN = 0.005


@stored.kind("adapt_trial", "name score gain known new")
class Trial(NamedTuple):
    """One candidate."""

    name: str
    score: float
    """On held-out data: MAP@R from labels, the mean reciprocal rank from matches and triplets, nDCG@10 from
    judgements, average precision from flags, and Spearman's correlation from graded similarities."""
    gain: float
    """A 97.5% lower limit of its gain over the input, in which a loss on known or on new classes counts fourfold."""
    known: float | None = None
    """From labels, the score on held-out rows of classes that were trained on,"""
    new: float | None = None
    """and on held-out classes."""

    def __repr__(self) -> str:
        return describe("Trial", **{name: value for name, value in self._asdict().items() if value is not None})


@stored.kind("adapted_fit", "choice before after trials")
@pytree
class AdaptedFit(Fit):
    """A `Fit` with the held-out scores behind it. Its `objective` is 1 - `after`."""

    choice: str = static()
    """The winner's name, which is "input" or "pca" if nothing was clearly better."""
    before: float = static()
    """The held-out score of the input or, with `rank=`, of its principal components. Judged queries search the whole
    corpus. Labelled rows and listed matches search only what is held out with them, so they score higher than all
    the data together would."""
    after: float = static()
    """The winner's. It was chosen by that score, so it is a little optimistic."""
    trials: tuple[Trial, ...] = static()
    """All that was tried, the winner first."""

    @property
    def document_metric(self) -> Metric:
        """What embeds documents. It is `metric` itself, unless `sides=` led to a map for each side."""
        return self.metric.documents

    def __repr__(self) -> str:
        return describe("Fit", choice=self.choice, before=self.before, after=self.after, metric=self.metric)


def identity(rows: np.ndarray) -> Metric:
    """The metric that keeps such rows as they are, less any offset so large that their float type would blur them."""
    width, dtype = rows[0].size, arrays.float_type(rows)
    size = 3 * width**2 * dtype.itemsize
    require_memory(size, f"A metric that keeps all {width} columns", "Reduce the columns first.")
    metric, offset = Metric.linear(np.eye(width, dtype=dtype)), arrays.large_offset(rows)
    if offset is None or not arrays.is_blurred(rows, dtype):
        return metric
    return dataclasses.replace(metric, features=Shift.by(offset))


class Choice(Contest[str, T]):
    """A contest whose `baseline` wins unless another candidate is clearly better."""

    def __init__(self, weights: dict[str, float], baseline: str = INPUT) -> None:
        super().__init__(weights, LEAST_GAIN)
        self.baseline = baseline

    def _trial(self, name: str) -> Trial:
        means, gain = self.means(name), 0.0 if name == self.baseline else self.gain(name, self.baseline)
        return Trial(name, self.score(name), gain, means.get("known"), means.get("new"))

    def trials(self) -> dict[str, Trial]:
        """By falling gain."""
        return {trial.name: trial for trial in sorted(map(self._trial, self.recipes), key=lambda trial: -trial.gain)}

    def chosen(self, preferred: str = "") -> str:
        """A `preferred` candidate that beats the baseline yields only to a clear winner."""
        return self.winner(self.winner(self.baseline, {preferred} & self.recipes.keys()), self.trials())

    def result(
        self, winner: str, metric: Metric, frame: Frame, z: np.ndarray, why_kept: str, threshold: float | None = None
    ) -> AdaptedFit:
        """The fit of `metric`. Without a `threshold`, its embeddings `z` of the `frame`'s rows set one."""
        if winner == self.baseline and (winner in _KEPT or why_kept):
            kept = _KEPT.get(winner, f"{winner} is used untested")
            warn(f"{kept}: {why_kept or 'nothing was clearly better on held-out data'}.")
        trials = self.trials()
        before, first = trials[self.baseline].score, trials.pop(winner)
        fit = frame.fit(metric.features, metric.weights, z, z.dtype.type(1 - first.score), threshold=threshold)
        return AdaptedFit(
            **shared_fields(fit), choice=winner, before=before, after=first.score, trials=(first, *trials.values())
        )


def frame_of(input_shape: tuple[int, ...], codes: np.ndarray, dtype: np.dtype, names: Names | None) -> Frame:
    return Frame(Chain(()), input_shape, True, np.arange(len(codes)), codes, np.ones(len(codes), dtype), names)


def check_rank(rank: int | None, width: int) -> int | None:
    if rank is not None and settings.count(rank, "rank") > width:
        raise ValueError(f"rank is {rank}, but the input has only {width} columns.")
    return None if rank is None else int(rank)
