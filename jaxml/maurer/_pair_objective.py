"""Maurer's objective as a `learn.Objective`, for `learn.minimize`."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from jaxml import learn, losses, regularizers
from jaxml._descent import stopping
from jaxml._pairs.sets import AllPairs, LabelledPairs, ListedPairs, Pairs
from jaxml._pairs.sweeps import Sweep, over_pairs
from jaxml._runtime.functions import Function
from jaxml._runtime.padding import padded_size
from jaxml._runtime.placement import take_rows
from jaxml._runtime.pytree import pytree
from jaxml._runtime.tracing import is_traced, namespace
from jaxml._runtime.types import AnyArray
from jaxml._space import starts
from jaxml.losses._margins import rounded_hinge
from jaxml.maurer import _whitening
from jaxml.maurer._objective import Terms

RANK, RATE, THRESHOLD = 64, 0.5, 1.0
_POINTS_PER_BATCH = 512
_PAIRS_PER_BATCH = 1024
_PAIRS_PER_CHUNK = 20_000
# Batches that sweep through labelled rows have little noise, so convergence can be checked at shorter intervals.
# That holds for the default objective only. The `trace` regulariser, for example, shrinks weak directions too slowly.
_SWEEP_CHUNK, _SWEEP_RATE = 10, 0.35
# Above _ALL_PAIRS_ROWS labelled rows, the reported objective is a mean over _ESTIMATE_BATCHES random batches.
_ALL_PAIRS_ROWS, _ESTIMATE_BATCHES = 20_000, 64


@pytree
class _ListedLoss:
    """The loss over listed pairs. A batch is an array of pair indices."""

    pairs: ListedPairs
    terms: Terms

    def __call__(self, embed: Callable[[Array | None], Array], batch: Array | None, params: None) -> Array:
        return (
            self.pairs.mean(self.terms, embed(None))
            if batch is None
            else self.pairs.batch_mean(self.terms, embed, batch)
        )


@pytree
class _LabelledLoss:
    """The loss over all pairs of labelled rows. A batch is an array of row indices."""

    points: AllPairs
    terms: Terms
    in_batches: AllPairs | None = None
    """The same rows, reweighted so that a minibatch's mean loss is an unbiased estimate of the full loss."""
    probes: AllPairs | None = None
    """Fixed batches whose mean loss estimates the full loss, when there are too many pairs to compute it."""

    def __call__(self, embed: Callable[[Array | None], Array], batch: Array | None, params: None) -> Array:
        def of_batch(points: AllPairs) -> Array:
            return points.mean(self.terms, embed(jax.numpy.asarray(points.identities)))

        if batch is not None and self.in_batches is not None:
            return of_batch(take_rows(self.in_batches, batch.astype("int32")))
        if self.probes is not None:
            return jax.lax.map(of_batch, self.probes).mean()
        return self.points.mean(self.terms, embed(None))


def _probes(sweep: Sweep, in_batches: AllPairs) -> AllPairs:
    rows = sweep.rows(np.zeros(1, np.uint32), np.zeros((), np.int32), _ESTIMATE_BATCHES)
    return jax.tree.map(lambda each: namespace(each, rows).asarray(each)[rows], in_batches)


class _PairObjective(learn.Objective):
    """The base of the objectives on labelled and listed pairs. Each instance serves one fit, on one space."""

    def __init__(self, pairs: Pairs, terms: Terms, space: learn.Space) -> None:
        self._terms, self._whitening = terms, functools.cache(lambda: _whitening.of(pairs, terms, space))

    def _stopping(self, pairs_a_batch: int | None, interval: int | None = None) -> learn.Stopping:
        # The stopping rule compares means over chunks of steps, so a chunk needs enough pairs to keep the noise low.
        span = stopping.CHUNK if pairs_a_batch is None else max(stopping.CHUNK, _PAIRS_PER_CHUNK // pairs_a_batch)
        return learn.Stopping(
            max_steps=800 * span, tol=1e-4 if pairs_a_batch is None else 2e-2, interval=interval or span,
            strict=True, baseline=self._terms.ceiling, check="descent",
        )  # fmt: skip

    @property
    def _smooth_terms(self) -> Terms:
        if not self._terms.loss.is_exactly(losses.hinge):
            return self._terms
        return dataclasses.replace(self._terms, loss=Function.of(rounded_hinge, "loss"))

    def preconditioner(self, space: learn.Space) -> learn.Preconditioner | None:
        return _whitening.for_steps(self._whitening(), space)


class OnListedPairs(_PairObjective):
    def __init__(self, pairs: ListedPairs, terms: Terms, space: learn.Space) -> None:
        super().__init__(pairs, terms, space)
        self._pairs = pairs

    def defaults(self, space: learn.Space) -> learn.Defaults:
        return learn.Defaults(
            name="Maurer", size=len(self._pairs), batch_size=_PAIRS_PER_BATCH, rank=RANK, rate=RATE,
            threshold=THRESHOLD, padded=True,
        )  # fmt: skip

    def loss(self, space: learn.Space, batch_size: int | None) -> _ListedLoss:
        pairs = self._pairs
        return _ListedLoss(pairs if is_traced(pairs) else pairs.padded(padded_size(len(pairs))), self._terms)

    def smooth_loss(self, space: learn.Space) -> _ListedLoss:
        return dataclasses.replace(self.loss(space, None), terms=self._smooth_terms)

    def stopping(self, batch_size: int | None, default_optimizer: bool) -> learn.Stopping:
        return self._stopping(batch_size)

    def start(self, space: learn.Space, rank: int, key: Array | None) -> AnyArray:
        assert key is not None
        return starts.mixtures(space, key, rank)


class OnLabels(_PairObjective):
    def __init__(self, pairs: LabelledPairs, terms: Terms, space: learn.Space) -> None:
        super().__init__(pairs, terms, space)
        self._pairs, self._points = pairs, space.pad(pairs.points)
        self._sweep = functools.cache(lambda batch_size: over_pairs(pairs, batch_size, len(self._points)))

    def defaults(self, space: learn.Space) -> learn.Defaults:
        return learn.Defaults(
            name="Maurer", batch_size=_POINTS_PER_BATCH, smallest_batch=2, rank=RANK, optimizer="nadam",
            rate=_SWEEP_RATE, threshold=THRESHOLD, padded=True,
        )  # fmt: skip

    def sampler(self, space: learn.Space, batch_size: int) -> Sweep:
        return self._sweep(batch_size)[0]

    def loss(self, space: learn.Space, batch_size: int | None) -> _LabelledLoss:
        if batch_size is None:
            return _LabelledLoss(self._points, self._terms)
        probes = _probes(*self._sweep(_POINTS_PER_BATCH)) if len(self._points) > padded_size(_ALL_PAIRS_ROWS) else None
        return _LabelledLoss(self._points, self._terms, self._sweep(batch_size)[1], probes)

    def smooth_loss(self, space: learn.Space) -> _LabelledLoss:
        many = len(self._points) ** 2 > _ESTIMATE_BATCHES * _POINTS_PER_BATCH**2
        probes = _probes(*self._sweep(_POINTS_PER_BATCH)) if many else None
        return _LabelledLoss(self._points, self._smooth_terms, None, probes)

    def stopping(self, batch_size: int | None, default_optimizer: bool) -> learn.Stopping:
        if batch_size is None:
            return self._stopping(None)
        usual = self._terms.loss.is_exactly(losses.hinge) and self._terms.regularizer.is_exactly(regularizers.gram_norm)
        steady = usual and default_optimizer and batch_size >= _POINTS_PER_BATCH
        return self._stopping(batch_size * (batch_size - 1) // 2, _SWEEP_CHUNK if steady else None)

    def start(self, space: learn.Space, rank: int, key: Array | None) -> AnyArray:
        """Initialise as in LDA, with the inverse covariance times random linear combinations of the class means."""
        assert key is not None
        mixtures = starts.class_mixtures(space, self._pairs.classes.first, key, rank)
        return starts.scaled_to_variance(
            _whitening.times_inverse_covariance(self._whitening(), mixtures), starts.centred_sample(space, 512), 1.0
        )
