"""Every candidate that labels allow, from one training set, sharing what can be shared."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxml import kernels, losses, maurer, rvml, virtual_points
from jaxml._inputs import settings
from jaxml._model.features import Standardize, chain
from jaxml._model.metric import Metric, embed
from jaxml._runtime import host
from jaxml._runtime.blocks import sample_index
from jaxml._runtime.numerics import dot
from jaxml._runtime.tracing import to_device
from jaxml._selection.folds import by_class
from jaxml._space import samples
from jaxml._space.wild_values import already_warned
from jaxml.adapt._linear_maps import DECAYS, STEPS, LinearMaps, contrastive_changes, principal, whitener
from jaxml.typing import Features

KERNEL_ROWS = 4096
MOMENT_ROWS = 32_768
_BATCH, _RUN = 512, 8
_MOST_RANK = 256


class KernelLearner(NamedTuple):
    width: float
    """The RBF's γ times the mean squared distance."""
    ridge: float | None
    """RVML's λn, or None for Maurer."""
    propagates: bool = False
    """Whether RVML also regresses the unlabelled rows, on propagated points."""

    def name(self, rank: int | None) -> str:
        if self.ridge is None:
            return "maurer"
        name = "propagated rvml" if self.propagates else "rvml"
        return f"{name}(width={self.width:g}, ridge={self.ridge:g}{f', rank={rank}' if rank else ''})"


KERNEL_LEARNERS = (*(KernelLearner(width, ridge) for width in (1, 3) for ridge in (0.1, 1)), KernelLearner(2, None))
PROPAGATING = KernelLearner(2, 0.3, propagates=True)


def _loss(changes: list[Array], batch: tuple[Array, Array]) -> Array:
    rows, codes = batch
    return losses.supervised_contrastive_loss(rows + dot(rows, changes[0]), codes)


class Candidates:
    """On `trial` they are only to be scored, which takes fewer steps: each contrastive map starts from the last."""

    def __init__(
        self, x: np.ndarray, codes: np.ndarray, key: Array, linear: bool, unlabelled: np.ndarray, trial: bool = False
    ) -> None:
        self._x, self._codes, self._key = x, np.unique(codes, return_inverse=True)[1].astype(np.int32), key
        self._linear, self._trial = linear, trial
        self._sample = samples.with_pairs(sample_index(len(x), MOMENT_ROWS), self._codes, None)
        self._all = np.concatenate([x, unlabelled]) if len(unlabelled) else x
        self._maps = LinearMaps(np.concatenate([x[self._sample], unlabelled]), linear)
        self.classes = int(self._codes.max()) + 1
        self._change, self._learned = functools.cache(self._descend), functools.cache(self._learn)

    @functools.cached_property
    def labelled(self) -> "Candidates":
        """The same without the unlabelled rows, which may come from other classes."""
        return Candidates(self._x, self._codes, self._key, self._linear, self._x[:0], self._trial)

    @functools.cached_property
    def _propagated_points(self) -> Array:
        codes = np.pad(self._codes, (0, len(self._all) - len(self._x)), constant_values=-1)
        return virtual_points.propagate(self._maps.directions(self._all), codes)

    @functools.cached_property
    def propagated(self) -> Metric:
        """Linear RVML on the labelled and the unlabelled rows."""
        rows = self._maps.centred(self._all) / self._maps.radius
        fit = rvml.fit(rows, targets=self._propagated_points, intercept=False, standardize=False, progress=False)
        return self._maps.metric(np.asarray(fit.metric.weights) / self._maps.radius)

    @functools.cached_property
    def whitening(self) -> Callable[[float], Metric]:
        rows, codes = self._maps.centred(self._x[self._sample]), self._codes[self._sample]
        sizes = np.bincount(codes, minlength=self.classes).astype(rows.dtype)
        matrix = whitener(rows - (host.segment_sum(rows, codes, self.classes) / host.nonzero(sizes)[:, None])[codes])
        return functools.cache(lambda weight: self._maps.metric(matrix(weight)))

    def contrastive(self, decay: float) -> Metric:
        return self._maps.metric(np.eye(self._maps.width) + self._change(decay))

    def _descend(self, decay: float) -> np.ndarray:
        random = settings.host_generator(self._key)
        runs: list[np.ndarray] = []

        def draw() -> tuple[np.ndarray, np.ndarray]:
            """Runs of classmates, so that a batch has matches however many classes there are."""
            if sum(map(len, runs[-_BATCH:])) < min(_BATCH, len(self._x)):
                fresh = [
                    rows[i : i + _RUN] for rows in by_class(self._codes, random) for i in range(0, len(rows), _RUN)
                ]
                runs[:] = [fresh[index] for index in random.permutation(len(fresh))]
            batch: list[int] = []
            while runs and len(batch) < _BATCH:
                batch.extend(runs.pop())
            return self._maps.directions(self._x[batch[:_BATCH]]), self._codes[batch[:_BATCH]]

        start, steps = np.zeros((self._maps.width,) * 2, self._maps.dtype), STEPS
        if self._trial:
            place, steps = DECAYS.index(decay), STEPS // len(DECAYS)
            start = self._change(DECAYS[place - 1]) if place else start
        return contrastive_changes(_loss, draw, [start], decay, steps)[0]

    def shortened(self, metric: Metric | None, rank: int) -> Metric:
        """The principal components of a candidate's embeddings or, for None, of the input."""
        short = principal(self._all[sample_index(len(self._all), KERNEL_ROWS)], rank, metric)
        return short if metric is None or self._linear else short.normalized()

    def _learn(self, learner: KernelLearner) -> tuple[Features, np.ndarray, np.ndarray]:
        """The learner's features, their means, and its matrix turned to the principal axes of its embeddings."""
        front = self._maps.metric(np.eye(self._maps.width))
        u = np.asarray(front(rows := self._all if learner.propagates else self._x))
        n, variance = len(u), (u if learner.propagates else u[self._sample]).var(axis=0).sum()
        kernel = functools.partial(kernels.rbf, gamma=learner.width / (2 * variance or 1))
        shared: dict[str, Any] = {"kernel": kernel, "anchors": KERNEL_ROWS if n > 2 * KERNEL_ROWS else None}
        shared |= {"key": self._key, "standardize": False, "progress": False}
        with already_warned():
            if learner.ridge is None:
                metric = maurer.fit(u, self._codes, max_steps=STEPS if self._trial else None, **shared).metric
            else:
                rank = _MOST_RANK if self.classes > 2 * _MOST_RANK else None
                shared |= (
                    {"targets": self._propagated_points, "intercept": False}
                    if learner.propagates
                    else {"y": self._codes}
                )
                metric = rvml.fit(u, lam=learner.ridge / n, rank=rank, **shared).metric
        columns = np.asarray(embed(features := chain(front, metric.features), rows[sample_index(n, KERNEL_ROWS)]))
        means, weights = columns.mean(axis=0, dtype=float).astype(u.dtype), np.asarray(metric.weights)
        axes = host.principal_axes((columns - means) @ weights, weights.shape[1])[1]
        return features, means, weights @ axes

    def with_kernel(self, learner: KernelLearner, rank: int | None) -> Metric:
        """Centre, unit length, the learner, centre, its leading axes, unit length."""
        features, means, axes = self._learned(learner)
        # With the centring before the matrix, the result is an ordinary kernel metric, which has a spectrum.
        centred = chain(features, Standardize(means, np.ones_like(means)))
        return to_device(Metric(centred, axes[:, :rank], 1.0, self._x.shape[1:])).normalized()

    def embedded(self, learner: KernelLearner, parts: list[np.ndarray]) -> list[np.ndarray]:
        """Before `with_kernel` cuts the rank and scales to unit length, so that one pass serves every rank."""
        features, means, axes = self._learned(learner)
        z = (np.asarray(embed(features, np.concatenate(parts))) - means) @ axes
        return np.split(z, np.cumsum([len(rows) for rows in parts[:-1]], dtype=int))
