"""Choosing kernel, margin and λ on held-out classes or pairs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Unpack

import numpy as np
from jax import Array

from jaxml import kernels as built_in
from jaxml import learn, losses, regularizers
from jaxml._inputs import arrays, frames, labels, settings, sparse
from jaxml._inputs.sparse import SparseRows
from jaxml._model import kernel as _kernel
from jaxml._model import stored
from jaxml._model.metric import Metric, column_names
from jaxml._pairs.sets import ListedPairs, TrainingPairs
from jaxml._runtime.placement import take_rows
from jaxml._runtime.progress import bar, silenced, warn
from jaxml._runtime.pytree import describe, pytree, static
from jaxml._runtime.status import Status
from jaxml._runtime.tracing import to_device
from jaxml._runtime.types import AnyArray, Flag
from jaxml._selection import copies
from jaxml._selection.contest import Contest, Scores, closeness
from jaxml._selection.folds import FOLDS, LEAST_CLASSES, class_folds, pair_folds, pair_members
from jaxml._space import bases
from jaxml._space.examples import Examples, SpaceOptions
from jaxml.maurer import _descent, _problem
from jaxml.maurer._objective import Terms, check_terms
from jaxml.maurer._pair_objective import OnLabels, OnListedPairs
from jaxml.maurer._problem import MaurerFit
from jaxml.typing import Anchors, Features, Kernel, Label, Labels, Numbers, Rows

# Factors on the `gamma` that a kernel takes from the data. The paper's kernel is far narrower than RVML's.
_WIDTHS = (2.0, 8.0)
# Factors on the paper's own `gamma`.
_PAPERS_WIDTHS = (1.0, 0.25)
# Trials stop early. Later steps, thousands for a small λ, mostly lower the penalty and hardly change how pairs rank.
_TRIAL_STEPS = 500


@stored.kind("maurer_trial", "kernel gamma margin lam auc")
class Trial(NamedTuple):
    """One candidate of `search`."""

    kernel: str
    gamma: float | None
    margin: float
    lam: float
    auc: float
    """The held-out area under the ROC curve. With labels, it is computed for each held-out row and averaged."""

    def __repr__(self) -> str:
        return describe("Trial", **self._asdict())


@stored.kind("maurer_searched_fit", "kernel trials")
@pytree
class SearchedFit(MaurerFit):
    """The result of `search`: a `MaurerFit` that also lists the kernels, margins and values of λ that were tried."""

    kernel: _kernel.Kernel | None = None
    """The chosen kernel with its width, for `kernel=`. None if linear won."""
    trials: tuple[Trial, ...] = static(default=())
    """Every candidate that was tried, with the winner first."""

    _shown = ("kernel",)


def _shares_beaten(values: np.ndarray, rivals: np.ndarray) -> np.ndarray:
    """For each value, the share of `rivals` below it. A tie counts half."""
    rivals = np.sort(rivals)
    return (np.searchsorted(rivals, values, "left") + np.searchsorted(rivals, values, "right")) / (2 * len(rivals))


class _Data(NamedTuple):
    """Rows with labels, or pairs: then `y` holds each pair's second row."""

    x: Any
    y: np.ndarray
    same: np.ndarray | None
    weights: np.ndarray | None
    groups: np.ndarray | None
    names: frames.Names | None = None
    """The names of the columns."""

    @staticmethod
    def of(
        x: Rows,
        y: Labels | Rows,
        same: Labels | None,
        sample_weight: Numbers | None,
        unlabeled: Label | None,
        groups: Labels | None,
        features: Features | None,
    ) -> "_Data":
        """Without the rows or pairs of weight 0."""
        sources = None if groups is None else labels.group_codes(groups, range(arrays.length(x)))
        if same is None:
            rows, values, weights = _problem.labelled_rows(x, y, sample_weight, unlabeled, features)
            if sources is not None and weights is not None:
                sources = sources[np.flatnonzero(np.asarray(labels.labelled_only(y, sample_weight, unlabeled)[1]))]
            return _Data(rows if isinstance(rows, SparseRows) else np.asarray(rows), values, None, weights, sources)
        stacked, pairs = _problem.check_batch((x, y, same), sample_weight, unlabeled)
        assert isinstance(pairs, ListedPairs)
        xa, xb = np.split(np.asarray(stacked), 2)
        data = _Data(
            xa, xb, np.asarray(pairs.same), None if sample_weight is None else np.asarray(pairs.weights), sources
        )
        return data if data.weights is None else data.at(np.flatnonzero(data.weights))

    def at(self, index: np.ndarray) -> "_Data":
        return take_rows(self._replace(names=None), index)._replace(names=self.names)

    def checked(self, key: Array, **options: Unpack[SpaceOptions]) -> tuple[Examples, TrainingPairs]:
        if self.same is None:
            return _problem.from_labels(self.x, self.y, self.weights, key=key, names=self.names, **options)
        return _problem.from_pairs(self.x, self.y, self.same, self.weights, key, self.names, **options)

    def weighed(self, values: np.ndarray) -> np.ndarray:
        """Scores whose plain mean is their weighted mean."""
        return values if self.weights is None else values * self.weights / self.weights.mean()


_Scorer = Callable[[Metric], Scores]


def _hold_out_classes(data: _Data, max_rows: int, key: Array) -> tuple[_Data, _Scorer]:
    """The data to train on, and how to score a metric on the rest. With few classes, rows are held out instead."""
    codes = np.asarray(labels.encode(data.y, data.x).codes)
    kind = "new" if np.sum(np.bincount(codes) > 1) >= LEAST_CLASSES else "known"
    originals = None
    if data.groups is None:
        originals = np.asarray(copies.to_hold_out(sparse.signatures(data.x), codes))
    trained, folds = next(class_folds(codes, {kind}, max_rows, settings.host_generator(key), originals, data.groups))
    if kind not in folds:
        raise ValueError(
            f"y has too little to hold out: it needs {LEAST_CLASSES} classes of 2 rows, or 2 of 4 rows, "
            "not counting copies, and from several of any groups."
        )
    held = data.at(rows := folds[kind])
    same = codes[rows, None] == codes[rows]
    alike = same & ~np.eye(len(rows), dtype=bool)

    def score(metric: Metric) -> Scores:
        close = closeness(z := metric(held.x), z)
        areas = [
            _shares_beaten(row[mates], row[~own]).mean() for row, mates, own in zip(close, alike, same, strict=True)
        ]
        return Scores(
            held.weighed(np.array(areas)),
            codes[rows] if kind == "new" else rows if held.groups is None else held.groups,
        )

    return data.at(trained), score


def _hold_out_pairs(data: _Data, same: np.ndarray, max_rows: int, key: Array) -> tuple[_Data, _Scorer]:
    order = np.lexsort((settings.host_generator(key).random(len(same)), same))
    if min(same.sum(), (~same).sum()) < FOLDS:
        raise ValueError(f"same has too little to hold out: it needs {FOLDS} pairs of each kind.")
    split = np.delete(order, slice(None, None, FOLDS)), order[::FOLDS]
    with copies.already_named(data.groups):
        members = pair_members(data.x, data.y)
    folds, clusters = pair_folds(members, data.groups, settings.host_generator(key))
    if data.groups is not None or np.isin(members[split[1]], members[split[0]]).any():
        usable = [fold for fold in folds if all(0 < same[part].sum() < len(part) for part in fold)]
        if not usable:
            warn("The pairs share so many rows that none can be held out alone, so the search's scores are optimistic.")
        split = next(iter(usable), split)
    trained, rows = (each[np.linspace(0, len(each) - 1, min(len(each), max_rows)).astype(int)] for each in split)
    held, kind = data.at(rows), same[rows]

    def score(metric: Metric) -> Scores:
        far = np.asarray(metric.distance(held.x, held.y))
        # Each pair's part in the area, weighted so that the two kinds count alike.
        parts = np.where(
            kind, _shares_beaten(-far, -far[~kind]) / kind.mean(), _shares_beaten(far, far[kind]) / (~kind).mean()
        )
        return Scores(held.weighed(parts / 2), clusters[rows])

    return data.at(trained), score


class _Fitter(NamedTuple):
    """Fits at any margin and λ, in one space."""

    kernel: _kernel.Kernel | None
    space: learn.Space
    pairs: TrainingPairs

    @staticmethod
    def _terms(pairs: TrainingPairs, margin: float, lam: float, dtype: np.dtype) -> tuple[Terms, Flag]:
        return check_terms(lam, len(pairs), margin, losses.hinge, regularizers.gram_norm, dtype)

    @staticmethod
    def of(data: _Data, key: Array, lam: float, **options: Unpack[SpaceOptions]) -> "_Fitter":
        examples, pairs = data.checked(key, **options)
        terms = _Fitter._terms(pairs, 1.0, lam, examples.x.dtype)[0]
        return _Fitter(examples.kernel, _descent.space_for(examples, terms, rescale=True), pairs)

    def fit(self, margin: float, lam: float, **options: Any) -> MaurerFit:
        terms, valid = self._terms(self.pairs, margin, lam, self.space.dtype)
        kind: Any = OnListedPairs if isinstance(self.pairs, ListedPairs) else OnLabels
        objective = kind(self.pairs, terms, self.space, valid)
        return objective.result(
            learn.minimize(objective, self.space, lam=terms.strength, regularizer=terms.regularizer, **options)
        )


class _Candidate(NamedTuple):
    trial: Trial
    fitter: _Fitter
    operator: AnyArray | None
    """A start for other margins and values of λ, unless the fit collapsed."""


def _at_widths(kernel: Kernel | None, data: _Data, key: Array, shared: SpaceOptions) -> Sequence[_kernel.Kernel | None]:
    found = bases.at_widths(data.checked(key, **shared | {"kernel": kernel})[0], _WIDTHS)
    if isinstance(papers := found[0], _kernel.BuiltInKernel) and _kernel.has_default_width(kernel):
        return [_kernel.at_width(papers, papers.parameters["gamma"] * factor) for factor in _PAPERS_WIDTHS]
    return found


def search(
    x: Rows,
    y: Labels | Rows,
    same: Labels | None = None,
    *,
    key: Array,
    kernels: Sequence[Kernel | None] = (built_in.normalized_rbf, None, built_in.rbf),
    margins: Numbers = (1.0, 0.3),
    lams: Numbers = (0.005, 0.05, 0.0005),
    rank: int | None = None,
    max_rows: int = 2048,
    groups: Labels | None = None,
    anchors: Anchors | None = None,
    standardize: bool | str = "auto",
    features: Features | None = None,
    sample_weight: Numbers | None = None,
    unlabeled: Label | None = None,
    num_classes: int | None = None,
    progress: bool | None = None,
) -> SearchedFit:
    """Choose kernel, margin and λ by the ROC area on a held-out third of the classes, then fit on everything.

    The kernel is chosen first. The margins and values of λ are then tried with that kernel, warm-started from its
    fit. The first entry of each list wins unless another is significantly better. With fewer than 6 classes, rows
    are held out instead of classes. The arguments not listed here are those of `fit`.

    Args:
        x: These are the rows or, if `same` is given, the first member of each pair.
        y: These are the labels or, if `same` is given, the second member of each pair.
        same: Entry i says whether pair i is a same pair, as a boolean, 1 / 0 or +1 / -1. If it is given, a third of the
            pairs is held out.
        kernels: These kernels are tried, where None means linear. A built-in kernel is tried at two widths, unless you
            bind its `gamma`. For `normalized_rbf` they are the paper's γ = 4, and 1.
        margins: These margins are tried.
        lams: These values of λ are tried with each margin.
        max_rows: Each candidate is trained on at most this many rows or pairs, for at most 500 steps.
        groups: This names the source of each row or pair, and those from one source are held out together. Without it,
            duplicates and near duplicates are held out together. Pairs that share a row are kept on
            one side of the split, and a warning says if that is impossible.
        sample_weight: Each row or pair has this weight, both in training and in the held-out score.
        anchors: Only the final fit uses anchors. Without them it uses the exact kernel.

    Returns:
        A `SearchedFit`, which adds `kernel` and `trials`.

    Examples:
        >>> import jax
        >>> x = np.linspace(-1, 1, 40).reshape(40, 1)
        >>> search(x, abs(x[:, 0]) < 0.5, key=jax.random.key(0)).trials[0].kernel
        'rbf'
    """
    settings.require_eager("search", x, y, same, key, margins, lams, anchors, sample_weight, groups)
    key, max_rows = settings.random_key(key), settings.count(max_rows, "max_rows", 4)
    if callable(kernels) or not len(kernels) or any(isinstance(kernel, str) for kernel in kernels):
        raise ValueError("kernels must be a list of at least one kernel function, or None for linear.")
    margins, lams = (
        [float(settings.number(v, name)[0]) for v in arrays.numbers(values, name)]
        for name, values in (("margins", margins), ("lams", lams))
    )
    (x, y, *_), names = _problem.with_names((x, y) if same is None else (x, y, same), column_names(features))
    data = _Data.of(x, y, same, sample_weight, unlabeled, groups, features)._replace(names=names)
    if same is None:
        encoded = labels.encode(data.y, data.x, num_classes=num_classes)
        if unlabeled is None:
            labels.require_no_mark_in(encoded)
        data = data._replace(y=np.asarray(encoded.codes))
    shared = SpaceOptions(standardize=standardize, features=features)
    if any(kernel is not None for kernel in kernels):  # Bad data, or a final fit that is too large, should not wait.
        data.checked(key, **shared | {"kernel": next(filter(None, kernels)), "anchors": anchors})
    trained, score = (
        _hold_out_classes(data, max_rows, key) if data.same is None else _hold_out_pairs(data, data.same, max_rows, key)
    )
    contest: Contest[int, _Candidate] = Contest({"held": 1.0})

    def enter(fitter: _Fitter, margin: float, lam: float, first: AnyArray | None = None) -> int:
        fit = fitter.fit(margin, lam, key=key, rank=rank, init=first, max_steps=_TRIAL_STEPS, progress=False)
        scores, collapsed = score(fit.metric), fit.status == Status.COLLAPSED
        if collapsed:  # What is left of it may still rank well, but it decides nothing.
            scores = scores._replace(values=np.full_like(scores.values, 0.5))
        trial = Trial(*_kernel.name_and_gamma(fitter.kernel), margin, lam, float(scores.values.mean()))
        operator = None if collapsed or fit.state is None else fit.state.training.weights
        contest.enter(number := len(contest.recipes), {"held": scores}, _Candidate(trial, fitter, operator))
        return number

    with silenced():  # A candidate that fails shows it in its score.
        tried = [each for family in kernels for each in _at_widths(family, trained, key, shared)]
        rivals = [
            enter(_Fitter.of(trained, key, lams[0], **shared | {"kernel": kernel}), margins[0], lams[0])
            for kernel in bar("kernels", progress, tried)
        ]
        leader = contest.winner(0, sorted(rivals, key=contest.score, reverse=True))
        _, fitter, operator = contest.recipes[leader]
        grid = [(margin, lam) for margin in margins for lam in lams][1:]
        rivals = [enter(fitter, margin, lam, operator) for margin, lam in bar("margins", progress, grid)]
    winner = contest.recipes.pop(contest.winner(leader, sorted(rivals, key=contest.score, reverse=True))).trial
    shared |= {"kernel": fitter.kernel, "anchors": None if fitter.kernel is None else anchors, "progress": progress}
    final = _Fitter.of(data, key, winner.lam, **shared).fit(
        winner.margin, winner.lam, key=key, rank=rank, progress=progress
    )
    others = sorted((each.trial for each in contest.recipes.values()), key=lambda trial: -trial.auc)
    return SearchedFit(**vars(final), kernel=to_device(fitter.kernel), trials=(winner, *others))
