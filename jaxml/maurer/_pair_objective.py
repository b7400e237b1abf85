"""How `learn.minimize` descends Maurer's objective: its batches, its start and its stopping rule."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxml import learn, losses, regularizers
from jaxml._descent import stopping
from jaxml._descent.optimizers import Transformation
from jaxml._model.result import failed_unless, shared_fields
from jaxml._pairs.sets import AllPairs, LabelledPairs, ListedPairs, all_pairs
from jaxml._pairs.sweeps import Sweep, over_pairs
from jaxml._papers import maurer as paper
from jaxml._runtime.blocks import sample_index
from jaxml._runtime.functions import Function, is_exactly
from jaxml._runtime.jit import jit
from jaxml._runtime.padding import trim
from jaxml._runtime.pytree import pytree
from jaxml._runtime.status import Status
from jaxml._runtime.tracing import as_jax, to_device
from jaxml._runtime.types import AnyArray, Flag
from jaxml._space import starts
from jaxml._space.problem import Embed, SpaceProblem
from jaxml._space.space import Sampled, sampled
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


_Pick = Callable[[Embed], Array]
"""From the function that embeds rows by their numbers, the embeddings that a step needs."""


@pytree
class _Listed:
    """Listed pairs. A batch is an array of their numbers."""

    pairs: ListedPairs
    terms: Terms

    def __call__(self, batch: Array | None) -> tuple[_Pick, paper.Pairs]:
        if batch is None:
            return lambda embed: embed(None), self.pairs
        # The embeddings are split and not indexed, since the gradient of an index is a scatter, which is slow on a GPU.
        members = jnp.concatenate([self.pairs.left[batch], self.pairs.right[batch]])
        return lambda embed: jnp.subtract(*jnp.split(embed(members), 2)), self.pairs.batch(batch)


@pytree
class _FixedBatches:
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
    fixed: AllPairs | None = None

    def __call__(self, batch: Array | None) -> tuple[_Pick, paper.Pairs]:
        if batch is not None and self.in_batches is not None:
            points = jax.tree.map(lambda each: each[batch], self.in_batches)
            return lambda embed: embed(points.identities), points
        if (fixed := self.fixed) is None:
            return lambda embed: embed(None), self.points
        return lambda embed: jax.lax.map(embed, jnp.asarray(fixed.identities)), _FixedBatches(fixed)


@pytree
class _Problem(SpaceProblem):
    """Its `step_loss` only picks a step's embeddings and pairs. The paper's file does the rest."""

    step_loss: _Listed | _Labelled  # type: ignore[assignment]

    def loss(self, weights: Array, batch: Array | None) -> Array:
        embed, pairs = self._on(batch)
        return paper.objective(weights, embed(weights), pairs, self._terms)

    def step(
        self, weights: Array, opt_state: optax.OptState, optimizer: Transformation, batch: Array | None
    ) -> tuple[Array, optax.OptState, Array]:
        return paper.step(weights, opt_state, optimizer, *self._on(batch), self._terms, batch is None)

    @property
    def _terms(self) -> Terms:
        terms = self.step_loss.terms
        return dataclasses.replace(terms, regularizer=lambda operator: terms.regularizer(operator[: self.dimension]))

    def _on(self, batch: Array | None) -> tuple[Callable[[Array], Array], paper.Pairs]:
        """What takes the operator to a batch's embeddings, and the pairs among them."""
        pick, pairs = self.step_loss(batch)
        return lambda operator: pick(functools.partial(self.embed, operator)), pairs


@jit()
def _fixed_batches(sweep: Sweep, in_batches: AllPairs) -> AllPairs:
    rows = sweep.rows(jnp.zeros(1, jnp.uint32), jnp.int32(0), _ESTIMATE_BATCHES)
    return jax.tree.map(lambda each: each[rows], in_batches)


class _PairObjective(learn.Objective):
    """The base of the objectives on labelled and listed pairs. Each instance serves one fit, on one space."""

    # `minimize` builds this in place of its own sum of loss and penalty, so only `paper.objective` adds the penalty.
    _problem = _Problem

    def __init__(self, terms: Terms, space: learn.Space, valid: Flag) -> None:
        self.space, self._terms, self._valid = space, terms, valid
        # The start and the preconditioner need only the numbers, and must not be traced anew for a user's loss.
        self._numbers = dataclasses.replace(terms, loss=None, regularizer=None)  # type: ignore[arg-type]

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


@jit()
def _listed_whitening(sample: Sampled, pairs: ListedPairs, chosen: Array, terms: Terms) -> learn.Preconditioner:
    return _whitening.for_steps(_whitening.of_listed(sample, pairs, chosen, terms))


@jit()
def _labelled_whitening(sample: Sampled, pairs: LabelledPairs, terms: Terms) -> tuple[learn.Preconditioner, ...]:
    """The whole of it, for the start, and what the steps use."""
    return (whitening := _whitening.of_labels(sample, pairs, terms)), _whitening.for_steps(whitening)


@jit("rank")
def _as_in_lda(
    for_means: Sampled, for_scale: Sampled, groups: Array, whitening: learn.Preconditioner, key: Array, rank: int
) -> Array:
    """The inverse covariance times random linear combinations of the class means."""
    operator = _whitening.times_inverse_covariance(whitening, starts.class_mixtures(for_means, groups, key, rank))
    return starts.scaled_to_variance(operator, for_scale, 1.0)


class OnListedPairs(_PairObjective):
    def __init__(self, pairs: ListedPairs, terms: Terms, space: learn.Space, valid: Flag) -> None:
        super().__init__(terms, space, valid)
        self._count, self._pairs = len(pairs), pairs.padded()

    def defaults(self, space: learn.Space) -> learn.Defaults:
        return learn.Defaults(
            name="Maurer", size=self._count, batch_size=_PAIRS_PER_BATCH, rank=RANK, rate=RATE,
            threshold=THRESHOLD, padded=True,
        )  # fmt: skip

    def loss(self, space: learn.Space, batch_size: int | None) -> Any:
        return _Listed(self._pairs, self._terms)

    def smooth_loss(self, space: learn.Space) -> Any:
        return dataclasses.replace(self.loss(space, None), terms=self._smooth_terms)

    def stopping(self, batch_size: int | None, default_optimizer: bool) -> learn.Stopping:
        return self._stopping(batch_size)

    def start(self, space: learn.Space, rank: int, key: Array | None) -> AnyArray:
        return trim(starts.mixtures(sampled(space, starts.SCALE_ROWS), key, rank), space.dimension)

    def preconditioner(self, space: learn.Space) -> learn.Preconditioner:
        size = _whitening.sample_size(space.dimension)
        chosen = np.arange(len(self._pairs)) if self._count <= size else sample_index(self._count, size)
        return _listed_whitening(sampled(space, 1), self._pairs, chosen, self._numbers)


class OnLabels(_PairObjective):
    def __init__(self, pairs: LabelledPairs, terms: Terms, space: learn.Space, valid: Flag) -> None:
        super().__init__(terms, space, valid)
        self._pairs = space.pad(pairs)
        self._points, sample = all_pairs(self._pairs), sampled(space, _whitening.sample_size(space.dimension))
        self._sweep = functools.cache(functools.partial(over_pairs, self._pairs))
        self._whitening = functools.cache(lambda: _labelled_whitening(sample, self._pairs, self._numbers))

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
        fixed = _fixed_batches(*self._sweep(_POINTS_PER_BATCH)) if len(space) > _ALL_PAIRS_ROWS else None
        return _Labelled(self._points, self._terms, self._sweep(batch_size)[1], fixed)

    def smooth_loss(self, space: learn.Space) -> Any:
        many = len(self._points) ** 2 > _ESTIMATE_BATCHES * _POINTS_PER_BATCH**2
        fixed = _fixed_batches(*self._sweep(_POINTS_PER_BATCH)) if many else None
        return _Labelled(self._points, self._smooth_terms, None, fixed)

    def stopping(self, batch_size: int | None, default_optimizer: bool) -> learn.Stopping:
        if batch_size is None:
            return self._stopping(None)
        usual = is_exactly(self._terms.loss, losses.hinge) and is_exactly(
            self._terms.regularizer, regularizers.gram_norm
        )
        steady = usual and default_optimizer and batch_size >= _POINTS_PER_BATCH
        return self._stopping(batch_size * (batch_size - 1) // 2, _SWEEP_CHUNK if steady else None)

    def start(self, space: learn.Space, rank: int, key: Array | None) -> AnyArray:
        samples = sampled(space, starts.CLASS_ROWS), sampled(space, starts.SCALE_ROWS)
        return trim(_as_in_lda(*samples, self._pairs.classes.first, self._whitening()[0], key, rank), space.dimension)

    def preconditioner(self, space: learn.Space) -> learn.Preconditioner:
        return self._whitening()[1]
