"""How `learn.minimize` descends Maurer's objective: its batches, its start and its stopping rule."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxml import learn, losses, regularizers
from jaxml._descent import stopping
from jaxml._model.result import failed_unless, shared_fields
from jaxml._pairs.sets import AllPairs, LabelledPairs, ListedPairs, Pairs
from jaxml._pairs.sweeps import Sweep, over_pairs
from jaxml._papers import maurer as paper
from jaxml._runtime.functions import Function, is_exactly
from jaxml._runtime.padding import padded_size, size_for
from jaxml._runtime.placement import take_rows
from jaxml._runtime.pytree import pytree
from jaxml._runtime.status import Status
from jaxml._runtime.tracing import as_jax, namespace, to_device
from jaxml._runtime.types import AnyArray, Flag
from jaxml._space import starts
from jaxml._space.problem import Embed, SpaceProblem
from jaxml.losses._margins import rounded_hinge
from jaxml.maurer import _state, _whitening
from jaxml.maurer._objective import Terms, ceiling
from jaxml.maurer._problem import MaurerFit

RANK, RATE, THRESHOLD = 64, 0.5, 1.0
# The learning rate of a stream that resumes a finished fit. It is low so that the stream stays near that optimum.
RESUMING_RATE = 0.05
_POINTS_PER_BATCH = 512
_PAIRS_PER_BATCH = 1024
_PAIRS_PER_CHUNK = 20_000
# Batches that sweep through labelled rows have little noise, so convergence can be checked at shorter intervals.
# That holds for the default objective only. The `trace` regulariser, for example, shrinks weak directions too slowly.
_SWEEP_CHUNK, _SWEEP_RATE = 10, 0.35
# Above _ALL_PAIRS_ROWS labelled rows, the reported objective is a mean over _ESTIMATE_BATCHES random batches.
_ALL_PAIRS_ROWS, _ESTIMATE_BATCHES = 20_000, 64


@pytree
class _Listed:
    """Listed pairs. A batch is an array of their numbers."""

    pairs: ListedPairs
    terms: Terms

    def __call__(self, embed: Embed, batch: Array | None) -> tuple[Array, paper.Pairs]:
        return (embed(None), self.pairs) if batch is None else self.pairs.batch(embed, batch)


@pytree
class _Probes:
    """Fixed batches whose mean stands for all the pairs, when those are too many. Its z is stacked by batch."""

    batches: AllPairs

    def mean(self, cost: paper.Cost, z: AnyArray) -> Array:
        return jax.lax.map(lambda batch: batch[0].mean(cost, batch[1]), (self.batches, z)).mean()


@pytree
class _Labelled:
    """All the pairs of labelled rows. A batch is an array of row numbers."""

    points: AllPairs
    terms: Terms
    in_batches: AllPairs | None = None
    """The same rows, reweighted so that a batch's mean loss is an unbiased estimate of the full loss."""
    probes: AllPairs | None = None

    def __call__(self, embed: Embed, batch: Array | None) -> tuple[Array, paper.Pairs]:
        if batch is not None and self.in_batches is not None:
            points = take_rows(self.in_batches, batch.astype("int32"))
            return embed(jnp.asarray(points.identities)), points
        if self.probes is None:
            return embed(None), self.points
        return jax.lax.map(embed, jnp.asarray(self.probes.identities)), _Probes(self.probes)


@pytree
class _Problem(SpaceProblem):
    """Its `step_loss` only picks a step's embeddings and pairs. The paper's objective does the rest."""

    step_loss: _Listed | _Labelled  # type: ignore[assignment]

    def loss(self, weights: Array, batch: Array | None) -> Array:
        z, pairs = self.step_loss(functools.partial(self.embed, weights), batch)
        return paper.objective(weights[: self.dimension], z, pairs, self.step_loss.terms)


def _probes(sweep: Sweep, in_batches: AllPairs) -> AllPairs:
    rows = sweep.rows(np.zeros(1, np.uint32), np.zeros((), np.int32), _ESTIMATE_BATCHES)
    return jax.tree.map(lambda each: namespace(each, rows).asarray(each)[rows], in_batches)


class _PairObjective(learn.Objective):
    """The base of the objectives on labelled and listed pairs. Each instance serves one fit, on one space."""

    # `minimize` builds this in place of its own sum of loss and penalty, so only `paper.objective` adds the penalty.
    _problem = _Problem

    def __init__(self, pairs: Pairs, terms: Terms, space: learn.Space, valid: Flag) -> None:
        self.space, self._terms, self._valid = space, terms, valid
        self._whitening = functools.cache(lambda: _whitening.of(pairs, terms, space))

    def result(self, fit: learn.DescentFit) -> MaurerFit:
        state = _state.in_space(self.space, fit.metric, fit.operator, fit.steps, self._terms, RESUMING_RATE)
        fit = failed_unless(self._valid, Status.BAD_INPUT, fit)
        fit = dataclasses.replace(fit, lam=as_jax(to_device(self._terms.lam)))
        return MaurerFit(**shared_fields(fit), _terms=self._terms, state=state)

    def _stopping(self, pairs_a_batch: int | None, interval: int | None = None) -> learn.Stopping:
        # The stopping rule compares means over chunks of steps, so a chunk needs enough pairs to keep the noise low.
        span = stopping.CHUNK if pairs_a_batch is None else max(stopping.CHUNK, _PAIRS_PER_CHUNK // pairs_a_batch)
        return learn.Stopping(
            max_steps=800 * span, tol=1e-4 if pairs_a_batch is None else 2e-2, interval=interval or span,
            strict=True, baseline=ceiling(self._terms), check="descent",
        )  # fmt: skip

    @property
    def _smooth_terms(self) -> Terms:
        if not is_exactly(self._terms.loss, losses.hinge):
            return self._terms
        return dataclasses.replace(self._terms, loss=Function.of(rounded_hinge, "loss"))

    def preconditioner(self, space: learn.Space) -> learn.Preconditioner | None:
        return _whitening.for_steps(self._whitening(), space)


class OnListedPairs(_PairObjective):
    def __init__(self, pairs: ListedPairs, terms: Terms, space: learn.Space, valid: Flag) -> None:
        super().__init__(pairs, terms, space, valid)
        self._pairs = pairs

    def defaults(self, space: learn.Space) -> learn.Defaults:
        return learn.Defaults(
            name="Maurer", size=len(self._pairs), batch_size=_PAIRS_PER_BATCH, rank=RANK, rate=RATE,
            threshold=THRESHOLD, padded=True,
        )  # fmt: skip

    def loss(self, space: learn.Space, batch_size: int | None) -> Any:
        return _Listed(self._pairs.padded(size_for(self._pairs.left, self._pairs)), self._terms)

    def smooth_loss(self, space: learn.Space) -> Any:
        return dataclasses.replace(self.loss(space, None), terms=self._smooth_terms)

    def stopping(self, batch_size: int | None, default_optimizer: bool) -> learn.Stopping:
        return self._stopping(batch_size)

    def start(self, space: learn.Space, rank: int, key: Array | None) -> AnyArray:
        assert key is not None
        return starts.mixtures(space, key, rank)


class OnLabels(_PairObjective):
    def __init__(self, pairs: LabelledPairs, terms: Terms, space: learn.Space, valid: Flag) -> None:
        super().__init__(pairs, terms, space, valid)
        self._pairs, self._points = pairs, space.pad(pairs.points)
        self._sweep = functools.cache(lambda batch_size: over_pairs(pairs, batch_size, len(self._points)))

    def defaults(self, space: learn.Space) -> learn.Defaults:
        return learn.Defaults(
            name="Maurer", batch_size=_POINTS_PER_BATCH, smallest_batch=2, rank=RANK, optimizer="nadam",
            rate=_SWEEP_RATE, threshold=THRESHOLD, padded=True,
        )  # fmt: skip

    def sampler(self, space: learn.Space, batch_size: int) -> Sweep:
        return self._sweep(batch_size)[0]

    def loss(self, space: learn.Space, batch_size: int | None) -> Any:
        if batch_size is None:
            return _Labelled(self._points, self._terms)
        probes = _probes(*self._sweep(_POINTS_PER_BATCH)) if len(self._points) > padded_size(_ALL_PAIRS_ROWS) else None
        return _Labelled(self._points, self._terms, self._sweep(batch_size)[1], probes)

    def smooth_loss(self, space: learn.Space) -> Any:
        many = len(self._points) ** 2 > _ESTIMATE_BATCHES * _POINTS_PER_BATCH**2
        probes = _probes(*self._sweep(_POINTS_PER_BATCH)) if many else None
        return _Labelled(self._points, self._smooth_terms, None, probes)

    def stopping(self, batch_size: int | None, default_optimizer: bool) -> learn.Stopping:
        if batch_size is None:
            return self._stopping(None)
        usual = is_exactly(self._terms.loss, losses.hinge) and is_exactly(
            self._terms.regularizer, regularizers.gram_norm
        )
        steady = usual and default_optimizer and batch_size >= _POINTS_PER_BATCH
        return self._stopping(batch_size * (batch_size - 1) // 2, _SWEEP_CHUNK if steady else None)

    def start(self, space: learn.Space, rank: int, key: Array | None) -> AnyArray:
        """Initialise as in LDA, with the inverse covariance times random linear combinations of the class means."""
        assert key is not None
        mixtures = starts.class_mixtures(space, self._pairs.classes.first, key, rank)
        return starts.scaled_to_variance(
            _whitening.times_inverse_covariance(self._whitening(), mixtures), starts.centred_sample(space, 512), 1.0
        )
