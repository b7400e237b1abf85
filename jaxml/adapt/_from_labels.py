"""Adapting to labels: chosen on held-out classes and rows."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable

import numpy as np
from jax import Array

from jaxml._inputs import arrays, frames, labels, settings
from jaxml._model.metric import Metric
from jaxml._runtime import host
from jaxml._runtime.blocks import sample_index
from jaxml._runtime.placement import gather_shards, take_rows
from jaxml._runtime.progress import bar, silenced
from jaxml._selection import copies
from jaxml._selection.contest import Scores, closeness
from jaxml._selection.folds import LEAST_CLASSES, class_folds, joined
from jaxml._space import samples
from jaxml._space.thresholds import midway
from jaxml.adapt import _choice, _linear_maps, _wild_rows
from jaxml.adapt._candidates import KERNEL_LEARNERS, KERNEL_ROWS, MOMENT_ROWS, PROPAGATING, Candidates, KernelLearner
from jaxml.adapt._choice import INPUT, PCA, AdaptedFit, Choice
from jaxml.typing import Label, Labels, Rows

_RANKS = (16, 32, 64)
_SHARES = (0.125, 0.25, 0.5, 0.75, 1.0)
_THRESHOLD_ROWS = 1024
_FINALISTS, _LINEAR_FINALISTS = 8, 3
_LEAST_KEPT = 0.95
_DIRECT_CALL = (
    'With so few labels, call rvml.fit(x, y, targets="propagate", unlabeled=..., kernel=kernels.rbf) directly'
)

_LINEAR = {_linear_maps.whitening_name(weight): ("whitening", weight) for weight in _linear_maps.WHITENINGS} | {
    _linear_maps.contrastive_name(decay): ("contrastive", decay) for decay in _linear_maps.DECAYS
}


Recipe = Callable[[Candidates], Metric]


def _linear(name: str, candidates: Candidates) -> Metric:
    kind, setting = _LINEAR[name]
    return getattr(candidates, kind)(setting)


def _average_precisions(close: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Each row's AP@R among the others, or 0 if it has no classmate."""
    relevant = np.bincount(codes)[codes] - 1
    far, depth = -close, max(relevant.max(), 1)
    np.fill_diagonal(far, np.inf)
    near = np.argpartition(far, depth - 1, axis=1)[:, :depth]
    near = np.take_along_axis(near, np.argsort(np.take_along_axis(far, near, axis=1), axis=1), axis=1)
    hits = (codes[near] == codes[:, None]) & (np.arange(depth) < relevant[:, None])
    return (hits * hits.cumsum(axis=1)) @ (1 / np.arange(1, depth + 1)) / np.maximum(relevant, 1)


def _can_train(codes: np.ndarray) -> bool:
    return 1 < len(np.unique(codes)) < len(codes)


def _of_one_size(folds: list[np.ndarray], codes: np.ndarray) -> list[np.ndarray]:
    """Training rows, less a few where that makes the folds equally large, so that they share their compilations."""
    least = min(map(len, folds))
    return [
        rows[samples.with_pairs(sample_index(len(rows), least), codes[rows], None)]
        if least >= _LEAST_KEPT * len(rows)
        else rows
        for rows in folds
    ]


class _Search:
    def __init__(
        self,
        x: np.ndarray,
        codes: np.ndarray,
        candidates: Callable[..., Candidates],
        folds: list[tuple[np.ndarray, dict[str, np.ndarray]]],
        weights: dict[str, float],
        links: np.ndarray,
    ) -> None:
        self._x, self._codes, self._links, self._weights = x, codes, links, weights
        self.contest: Choice[Recipe] = Choice(weights)
        trained = _of_one_size([rows for rows, _ in folds], codes)
        self._folds = [candidates(x[rows], codes[rows], trial=True) for rows in trained]
        self._held = [
            (each, kind, held[kind]) for each, (_, held) in zip(self._folds, folds, strict=True) for kind in weights
        ]

    def _enter(self, name: str, tables: list[np.ndarray], recipe: Recipe) -> None:
        scores: dict[str, list[Scores]] = {kind: [] for kind in self._weights}
        for table, (_, kind, rows) in zip(tables, self._held, strict=True):
            # Future queries of known classes come from these very classes, so only their rows are a sample.
            clusters = self._codes[rows] if kind == "new" else self._links[rows]
            scores[kind].append(Scores(_average_precisions(table, self._codes[rows]), clusters))
        self.contest.enter(name, {kind: Scores.joined(parts) for kind, parts in scores.items()}, recipe)

    def _tables(self, recipe: Recipe) -> list[np.ndarray]:
        metric = functools.cache(recipe)
        return [closeness(z := metric(fold)(self._x[rows]), z) for fold, _, rows in self._held]

    def try_input(self) -> None:
        tables = [closeness(z := self._x[rows], z) for *_, rows in self._held]
        self._enter(INPUT, tables, lambda _: _choice.identity(self._x))

    def try_linear(self, name: str) -> None:
        self._enter(name, self._tables(recipe := functools.partial(_linear, name)), recipe)

    def try_propagated(self) -> None:
        self._enter("propagated linear rvml", self._tables(recipe := operator.attrgetter("propagated")), recipe)

    def try_blends(self, learner: KernelLearner) -> None:
        """The kernel's half serves known classes, so its partner is the linear map that is best on new ones."""
        partner = max(
            _LINEAR, key=lambda name: self.contest.gain(name, INPUT, only="new" if "new" in self._weights else "known")
        )
        # Both halves have unit length, so single precision is enough.
        firsts = [table.astype(np.float32) for table in self._tables(self.contest.recipes[partner])]
        parts = {fold: [self._x[rows] for each, _, rows in self._held if each is fold] for fold in self._folds}
        embedded = [z for fold in self._folds for z in fold.embedded(learner, parts[fold])]
        ranks = [rank for rank in _RANKS if learner.ridge and rank < min(fold.classes for fold in self._folds) - 1]

        def make(rank: int | None, share: float, candidates: Candidates) -> Metric:
            second = candidates.with_kernel(learner, rank)
            return second if share == 1 else _linear(partner, candidates).blend(second, share)

        def try_rank(rank: int | None, shares: Iterable[float]) -> dict[float, float]:
            seconds = [closeness(unit := host.unit_rows(z[:, :rank]), unit).astype(np.float32) for z in embedded]
            gains = {}
            for share in shares:
                name = learner.name(rank) if share == 1 else f"{1 - share:g} {partner} + {share:g} {learner.name(rank)}"
                tables = [(1 - share) * first + share * second for first, second in zip(firsts, seconds, strict=True)]
                self._enter(name, tables, functools.partial(make, rank, share))
                gains[share] = self.contest.gain(name, INPUT)
            return gains

        gains = try_rank(None, _SHARES)
        for rank in ranks:
            try_rank(rank, [max(gains, key=gains.__getitem__)])

    def shorten(self, rank: int, has_unlabelled: bool) -> None:
        """A second contest, among the principal components of the input and of the first one's leaders."""
        names = [name for name in self.contest.trials() if name != INPUT]
        leaders = dict.fromkeys(names[:_FINALISTS] + [name for name in names if name in _LINEAR][:_LINEAR_FINALISTS])
        recipes, self.contest = self.contest.recipes, Choice(self._weights, PCA)

        def make(name: str | None, alone: bool, candidates: Candidates) -> Metric:
            candidates = candidates.labelled if alone else candidates
            return candidates.shortened(None if name is None else recipes[name](candidates), rank)

        for name, alone in itertools.product((None, *leaders), (False, True)[: 1 + has_unlabelled]):
            recipe, title = functools.partial(make, name, alone), PCA if name is None else f"pca of {name}"
            self._enter(title + ", on the labelled rows" * alone, self._tables(recipe), recipe)

    def threshold(self, winner: str) -> float:
        """The usual one, on held-out rows. A kernel puts the classmates that it was trained on far closer."""
        metric, found = functools.cache(self.contest.recipes[winner]), []
        for fold, _, rows in self._held:
            z = np.asarray(metric(fold)(self._x[rows]))
            found.append(midway(z, self._codes[rows], np.ones(len(z), z.dtype)))
        return float(np.average(found, weights=[self._weights[kind] for _, kind, _ in self._held]))


def fit(
    x: Rows,
    y: Labels,
    *,
    key: Array,
    rank: int | None = None,
    new_classes: float = 0.5,
    groups: Labels | None = None,
    linear: bool = False,
    unlabeled: Label | None = None,
    progress: bool | None = None,
) -> AdaptedFit:
    """Choose a metric by MAP@R on held-out classes and rows, then fit it on everything.

    The candidates are the input, whitening, a contrastive map shrunk toward the identity, kernel RVML,
    Maurer's method, and blends of a linear one with a kernel one. If none is clearly better than the
    input, that is kept, with a warning.

    Args:
        x: Embeddings or pixels, whose columns share a unit.
        y: One label a row.
        key: Draws the folds and the batches.
        rank: The number of columns to shrink to. The input's principal components then take its place as the baseline.
        new_classes: The share of future queries that will come from classes not in `y`. Above 0 it needs 6 classes.
        groups: Each row's source, such as its speaker or its original image. Rows of one source are held out
            together. So are repeated rows and near copies, which are found without this.
        linear: Keep to a matrix and an offset, for `metric.affine`.
        unlabeled: This value of `y` marks a row that has no label. Up to 32,768 such rows help to centre the input and
            to find its principal axes, and RVML on `virtual_points.propagate` becomes a candidate.
        progress: None shows a bar on long jobs that someone watches, True always, False never.

    Returns:
        An `AdaptedFit`, with the held-out score `before` and `after`, the `choice` and all `trials`.

    Examples:
        >>> import jax
        >>> random, y = np.random.default_rng(0), np.arange(240) % 12
        >>> x = random.normal(size=(12, 8))[y] + random.normal(size=(240, 8)) * np.repeat([0.1, 1.5], 4)
        >>> found = fit(x, y, key=jax.random.key(0), linear=True)
        >>> found.after > found.before
        True
    """
    settings.require_eager("adapt.fit", x, y, key, groups)
    key, raw = settings.random_key(key), np.asarray(gather_shards(arrays.rows(x)))
    if (share := float(settings.number(new_classes, "new_classes", zero_ok=True)[0])) > 1:
        raise ValueError(f"new_classes is a share, from 0 to 1; got {new_classes}.")
    encoded = labels.encode_partly(labels.values(y) if unlabeled is None else y, raw, unlabeled)
    if unlabeled is None:
        labels.require_no_mark_in(encoded)
    codes = np.asarray(encoded.codes)
    sources = None if groups is None else labels.group_codes(groups, raw)
    if not (tame := _wild_rows.are_tame(raw, "x")).all():
        raw, codes, sources = take_rows((raw, codes, sources), np.flatnonzero(tame))
    spare = arrays.flat(raw)[(lacking := np.flatnonzero(codes < 0))[sample_index(len(lacking), MOMENT_ROWS)]]
    if len(spare):
        raw, codes, sources = take_rows((raw, codes, sources), np.flatnonzero(codes >= 0))
    rows, candidates = arrays.flat(raw), functools.partial(Candidates, key=key, linear=linear, unlabelled=spare)
    rank = _choice.check_rank(rank, rows.shape[1])
    labels.require_two_classes(codes)
    if not len(spare):
        labels.require_same_pairs(codes)
    elif np.bincount(codes).max() < 2:
        raise ValueError(f"With one label a class, no candidate can be judged. {_DIRECT_CALL}.")
    weights = {kind: weight for kind, weight in (("new", share), ("known", 1 - share)) if weight}
    with copies.already_named(groups):
        originals = np.asarray(copies.originals(rows, codes))
    folds = list(class_folds(codes, set(weights), KERNEL_ROWS, settings.host_generator(key), originals, sources))
    weights = {kind: weight for kind, weight in weights.items() if all(kind in held for _, held in folds)}
    sample, why_kept = samples.with_pairs(sample_index(len(rows), _THRESHOLD_ROWS), codes, None), ""
    if share and (usable := np.sum(np.bincount(codes) > 1)) < LEAST_CLASSES:
        why_kept = f"{usable} classes are too few to test on new ones. If none will come, pass new_classes=0"
    elif not weights or not all(_can_train(codes[trained]) for trained, _ in folds):
        why_kept = "the classes have too few rows to hold some out, once copies and groups are kept together"
    if why_kept:
        folds, weights = [(sample, {"known": sample})], {"known": 1.0}
        why_kept += f". {_DIRECT_CALL}" * bool(len(spare))
    maps = 0 if why_kept else (len(folds) + 1) * (len(_LINEAR) + len(KERNEL_LEARNERS) * (not linear))
    _linear_maps.require_room(len(rows), rows.shape[1], arrays.float_type(rows), maps)
    links = originals if sources is None else joined(originals, sources)
    search = _Search(rows, codes, candidates, folds, weights, links)
    search.try_input()
    stages: list[Callable[[], None]] = [functools.partial(search.try_linear, name) for name in _LINEAR]
    stages += [functools.partial(search.try_blends, learner) for learner in KERNEL_LEARNERS if not linear]
    if len(spare):
        stages.append(search.try_propagated if linear else functools.partial(search.try_blends, PROPAGATING))
    with silenced():  # A candidate that fails shows it in its score.
        for stage in bar("adapt", progress, [] if why_kept else stages, unit=" candidates"):
            stage()
        if rank is not None:
            search.shorten(rank, bool(len(spare)))
        winner = search.contest.chosen()
        threshold = None if winner == search.contest.baseline else search.threshold(winner)
    metric = search.contest.recipes[winner](candidates(rows, codes))
    z = np.asarray(metric(rows[sample]))
    frame = _choice.frame_of(raw.shape[1:], codes[sample], z.dtype, frames.names_of(x))
    return search.contest.result(winner, metric, frame, z, why_kept, threshold)
