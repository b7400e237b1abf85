"""The contest among the candidates from pairs: closed forms first, and as few descents and folds as will settle it."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
from jax import Array

from jaxml import evaluate
from jaxml._inputs import arrays, settings
from jaxml._inputs.frames import Names
from jaxml._model.metric import Metric
from jaxml._runtime.blocks import sample_index
from jaxml._runtime.progress import bar, silenced, warn
from jaxml._selection import copies
from jaxml._selection.contest import Scores
from jaxml._selection.folds import FOLDS, LEAST_CLASSES, pair_folds, pair_members
from jaxml.adapt import _choice, _linear_maps
from jaxml.adapt._choice import INPUT, LEAST_GAIN, PCA, AdaptedFit, Choice
from jaxml.adapt._jobs import Job, Matches, Scored
from jaxml.adapt._linear_maps import WHITENINGS, contrastive_name, whitening_name
from jaxml.adapt._pair_maps import Maps, PairMaps, Start

Recipe = Callable[[PairMaps], Maps]
SideNames = tuple[Names | None, Names | None]
"""The names of the queries' columns, and of the documents'."""

_HELD = 2048
# A first fold settles the contest if it has this many clusters, and shows a sure gain of this size.
_ENOUGH_CLUSTERS, _CLEAR_GAIN = 30, 0.02
_ENOUGH_CASES = 300
# A start that was fitted already needs less change than the identity, and so a stronger pull.
_AFTER_A_FIT = 4.0
# The weight of a covariance beside a sphere, where the rows are to be shortened or the sides differ.
_WEIGHTS = (0.2, 0.5, 0.8)
_CALIBRATION_PAIRS, _THRESHOLD_PAIRS = 20_000, 512
# Rows are taken to recur, in future pairs too, if over this share of the pairs have a row that is in another pair.
_RECURRING_SHARE = 0.1


@dataclasses.dataclass
class PairSearch:
    job: Job
    key: Array
    sides: str
    rank: int | None
    linear: bool
    temperature: float
    progress: bool | None

    def __post_init__(self) -> None:
        self._one_width = self.job.queries[0].size == self.job.documents[0].size
        self._fitted: dict[tuple[str, PairMaps], Maps] = {}
        self._scores: dict[tuple[str, int], Scores] = {}
        self._correcting_hubs: set[str] = set()

    def _on(self, pairs: np.ndarray, epochs: int = 1) -> PairMaps:
        return PairMaps(self.job, pairs, self.key, self.linear, self.rank, self.temperature, epochs)

    def _split(self, groups: np.ndarray | None) -> str:
        """Make the folds. Returns any reason why nothing can be held out."""
        with copies.already_named(groups):
            members = pair_members(self.job.queries, self.job.documents, self.job.left, self.job.right)
        self._recurring = np.bincount(members.ravel())[members] > 1
        self._rows_recur = self._recurring.any(axis=1).mean() > _RECURRING_SHARE
        folds, clusters = pair_folds(members, groups, settings.host_generator(self.key))
        folds, why_not = [(trained, self.job.to_score(held, _HELD)) for trained, held in folds], ""
        folds = [fold for fold in folds if all(map(self.job.is_enough, fold))]
        if (count := clusters.max() + 1) < LEAST_CLASSES:
            why_not = f"{count} groups are too few to hold some out"
        elif not folds:
            why_not = "there are so few pairs, or shared rows link the pairs so closely, that none can be held out"
        if why_not:
            pairs = np.arange(len(clusters))
            folds = [(pairs, self.job.to_score(settings.host_generator(self.key).permutation(pairs), _HELD))]
        self._folds = [(self._on(trained), *self.job.scorer(held, clusters)) for trained, held in folds]
        self._first_held = folds[0][1]
        return why_not

    def _maps(self, name: str, recipe: Recipe, candidates: PairMaps) -> Maps:
        if (name, candidates) not in self._fitted:
            self._fitted[name, candidates] = recipe(candidates)
        return self._fitted[name, candidates]

    def _enter(self, name: str, recipe: Recipe) -> float:
        for number, (candidates, score, clusters) in enumerate(self._folds[: self._used]):
            if (name, number) not in self._scores:
                maps = (np.asarray, np.asarray) if name == INPUT else self._maps(name, recipe, candidates)
                self._scores[name, number] = Scores(score(*maps), clusters)
                self._shown.update()
        scores = Scores.joined([self._scores[name, number] for number in range(self._used)])
        return self._contest.enter(name, {"held": scores}, recipe)

    def _best_start(self, starts: dict[str, Callable[[PairMaps], Start]]) -> tuple[str, Callable[[PairMaps], Start]]:
        def maps(start: Callable[[PairMaps], Start], candidates: PairMaps) -> Maps:
            return start(candidates).maps()

        return max(starts.items(), key=lambda entry: self._enter(entry[0], functools.partial(maps, entry[1])))

    def _descents(self, label: str, recipe: Callable[..., Maps], decays: tuple[float, ...]) -> str:
        """Try the usual decay and the next, then go on if a direction clearly gains. Returns the first's name."""

        def enter(decay: float) -> float:
            return self._enter(label + contrastive_name(decay), functools.partial(recipe, decay=decay))

        lead = -enter(decays[0]) + enter(decays[1])
        for decay in decays[2:]:
            onward = (decay < decays[0]) == (decays[1] < decays[0])
            if lead > _CLEAR_GAIN if onward else lead < -LEAST_GAIN:
                enter(decay)
        return label + contrastive_name(decays[0])

    def _from(self, label: str, start: Callable[[PairMaps], Start], factor: float = _AFTER_A_FIT) -> str:
        """Descents from a start, at the job's decays times `factor`."""
        decays = tuple(decay * factor for decay in self.job.decays)
        return self._descents(label, lambda candidates, decay: candidates.descended(start(candidates), decay), decays)

    def _baseline(self) -> tuple[str, Recipe]:
        if self._one_width:
            return INPUT if self.rank is None else PCA, PairMaps.kept
        if self.sides == "queries":
            return "regression(0.5)", lambda candidates: candidates.onto_documents(0.5, None)
        return "cca(0.5)", lambda candidates: candidates.cca(0.5).maps()

    def _try_queries(self) -> str:
        recipes = {w: functools.partial(PairMaps.onto_documents, weight=w, decay=None) for w in _WEIGHTS}
        best = max(_WEIGHTS, key=lambda weight: self._enter(f"regression({weight:g})", recipes[weight]))
        name, usual = f"regression({best:g})", ""
        if not self._one_width or self._contest.gain(name, self._contest.baseline) > 0:
            usual = self._descents(
                f"{name} + ", functools.partial(PairMaps.onto_documents, weight=best), self.job.decays
            )
        if self._one_width:
            usual = self._descents("", functools.partial(PairMaps.onto_documents, weight=None), self.job.decays)
        return usual

    def _try_shared(self) -> str:
        weights = WHITENINGS if self.rank is None else _WEIGHTS
        starts: dict[str, Callable[[PairMaps], Start]]
        starts = {whitening_name(weight): functools.partial(PairMaps.whitening, weight=weight) for weight in weights}
        name, start = self._best_start(starts if self.rank is None else starts | {"cosine": PairMaps.cosine})
        if self.rank is None:
            # Flags and grades usually compare like with like, so with them one map is tried even for two sides.
            sides = 2 if self.sides == "both" and not isinstance(self.job, Scored) else 1
            return self._from("two-sided " * (sides - 1), lambda candidates: candidates.identity(sides), 1 / sides**2)
        mildest = whitening_name(_WEIGHTS[0])
        name, start = (name, start) if self._contest.gain(name, mildest) >= _CLEAR_GAIN else (mildest, starts[mildest])
        return self._from(f"{name} + ", start)

    def _try_cca(self, usual: str) -> str:
        name, start = self._best_start({f"cca({w:g})": functools.partial(PairMaps.cca, weight=w) for w in _WEIGHTS})
        if usual and self._contest.trials()[name].score < self._contest.trials()[usual].score - _CLEAR_GAIN:
            return usual
        descended = self._from(f"{name} + ", start)
        return usual or descended

    def _with_hubs(self, name: str, recipe: Recipe, candidates: PairMaps) -> Maps:
        """Where records recur from pair to pair, as in matching, a future pair's records will have been seen too."""
        seen = [candidates.pairs, candidates.pairs]
        if self._rows_recur:
            seen = [np.union1d(candidates.pairs, np.flatnonzero(side)) for side in self._recurring.T]
        return candidates.with_hubs(self._maps(name, recipe, candidates), seen)

    def _can_test_hubs(self) -> bool:
        """Hubs push a document away from all queries if training queries lie near it. In a fixed corpus, that favours
        the held-out documents, whose queries were not trained on, and harms the answers that are asked for again.
        """
        if self.sides != "both" or self.linear or self.rank is not None:  # Hubs need unit rows, and add two columns.
            return False
        return isinstance(self.job, Scored) or (isinstance(self.job, Matches) and not self._rows_recur)

    def _run(self, folds: int, only_baseline: bool) -> str:
        name, recipe = self._baseline()
        self._used = folds
        self._contest: Choice[Recipe] = Choice({"held": 1.0}, name)
        self._enter(name, recipe)
        if only_baseline:
            return name
        usual = self._try_queries() if self.sides == "queries" else self._try_shared() if self._one_width else ""
        usual = self._try_cca(usual) if self.sides == "both" else usual
        # Held-out scores hardly tell the decays apart, so the usual one wins unless another is clearly better.
        winner = self._contest.chosen(usual)
        if not self._can_test_hubs():
            return winner
        plain = whitening_name(0) if winner == INPUT else winner
        self._correcting_hubs.add(name := f"{plain} + hubs")
        self._enter(name, functools.partial(self._with_hubs, plain, self._contest.recipes[plain]))
        return self._contest.chosen(winner)

    def _winner(self, why_not: str) -> str:
        clusters = self._folds[0][2]
        if len(clusters) >= _ENOUGH_CASES and len(np.unique(clusters)) >= _ENOUGH_CLUSTERS:
            winner = self._run(1, bool(why_not))
            if len(self._first_held) == _HELD or self._contest.gain(winner, self._contest.baseline) >= _CLEAR_GAIN:
                return winner
        return self._run(len(self._folds), bool(why_not))

    def _midway(self, winner: str, maps: Maps) -> float:
        """Halfway between the RMS distances from a query to its match, and to the other pairs' documents."""
        pairs = sample_index(len(self.job.left), _THRESHOLD_PAIRS)
        if (
            winner in self._correcting_hubs
        ):  # The rows that a hub correction has stored are farther apart than new ones.
            pairs, maps = self._first_held[:_THRESHOLD_PAIRS], self._fitted[winner, self._folds[0][0]]
        a, b = (np.asarray(metric(rows), float) for metric, rows in zip(maps, self.job.rows(pairs), strict=True))
        within = np.sum((a - b) ** 2, axis=1).mean()
        overall = np.sum(a.var(axis=0) + b.var(axis=0) + (a.mean(axis=0) - b.mean(axis=0)) ** 2)
        across = overall + (overall - within) / max(len(pairs) - 1, 1)
        return float(within**0.5 + max(across, 0) ** 0.5) / 2

    def _best_f1(self, job: Scored, winner: str, maps: Maps) -> float:
        """The threshold with the best F1 on pairs that were not trained on, whose records recur as the data's do."""
        order = np.lexsort((settings.host_generator(self.key).random(len(job.values)), job.values))
        parts = [order[fold::FOLDS] for fold in range(FOLDS)][: 1 + _CALIBRATION_PAIRS * FOLDS // len(order)]
        found = []
        for held in parts:
            trained = np.setdiff1d(order, held)
            refit = winner != INPUT and job.is_enough(trained)
            found.append(job.distances(held, *(self._contest.recipes[winner](self._on(trained)) if refit else maps)))
        same = job.values[np.concatenate(parts)] > 0.5
        return evaluate.calibrate_threshold(distances=np.concatenate(found), same=same, strategy="f_beta")

    def _warn_of_hubs(self, winner: str) -> None:
        if winner in self._correcting_hubs and self._rows_recur:
            warn(
                "The correction for hubs won because records recur from pair to pair. Its gain and its threshold hold "
                'only for records that are among these. If future pairs bring new ones, pass sides="shared".'
            )

    def fit(self, groups: np.ndarray | None, names: SideNames) -> AdaptedFit:
        job, why_not = self.job, self._split(groups)
        held = 0 if why_not else (len(self._folds) + 1) * (len(WHITENINGS) + 2) * (1 if self.sides == "shared" else 3)
        width = max(job.queries[0].size, job.documents[0].size)
        _linear_maps.require_room(2 * len(job.left), width, arrays.float_type(job.queries), held)
        # A candidate that fails shows it in its score.
        with bar("adapt", self.progress, unit=" candidates") as self._shown, silenced():
            winner = self._winner(why_not)
            maps = self._contest.recipes[winner](
                self._on(np.arange(len(job.left)), 2 if isinstance(job, Matches) and self.sides != "both" else 1)
            )
            threshold = self._best_f1(job, winner, maps) if isinstance(job, Scored) else self._midway(winner, maps)
        self._warn_of_hubs(winner)
        sample = sample_index(len(job.left), _THRESHOLD_PAIRS)
        z = np.concatenate([np.asarray(metric(rows)) for metric, rows in zip(maps, job.rows(sample), strict=True)])
        one_map = maps.documents is maps.queries and (None in names or names[0] == names[1])
        names = (names[0] or names[1],) * 2 if one_map else names
        frame = _choice.frame_of(job.queries.shape[1:], np.tile(np.arange(len(sample)), 2), z.dtype, names[0])
        fit = self._contest.result(winner, maps.queries, frame, z, why_not, threshold)
        if one_map:
            return fit
        documents: Metric = dataclasses.replace(
            maps.documents, threshold=fit.metric.threshold, input_shape=job.documents.shape[1:], _columns=names[1]
        )
        return dataclasses.replace(fit, metric=dataclasses.replace(fit.metric, _documents=documents))
