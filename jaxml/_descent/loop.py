"""The loop behind `learn.minimize`: compiled chunks of optax steps, and the stopping rule between them."""

import abc
import functools
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxml._descent import optimizers, stopping
from jaxml._descent.optimizers import Optimizer, Transformation
from jaxml._descent.stopping import Progress, Rule
from jaxml._runtime.derivatives import refusing_derivative
from jaxml._runtime.driver import Iterate, Solver
from jaxml._runtime.gradient_step import gradient_step
from jaxml._runtime.jit import jit
from jaxml._runtime.pytree import pytree, static
from jaxml._runtime.status import Status, status_where
from jaxml._runtime.tracing import in_shard_map, is_traced, to_device, to_host, under_transform, varying_like
from jaxml._runtime.types import AnyArray, Scalar

T = TypeVar("T")

# A first batch can cost next to nothing by luck, and later ones should not look like divergence beside it.
NEGLIGIBLE = 0.01
_LONGEST_TRACED_HISTORY = 2**16
_NO_REVERSE_MODE = (
    "With tol=0, the steps themselves are differentiated, and a line search has no reverse-mode derivative. "
    "Leave tol out for the derivative of the optimum, or use jax.jacfwd."
)

Sampler = Callable[[Array, AnyArray, int], AnyArray]
"""A callable pytree. From a key, the number of a first step and a count of steps, it gives each step's batch."""


class Problem(abc.ABC, Generic[T]):
    """A pytree that holds the data of a descent on weights of type T."""

    @abc.abstractmethod
    def loss(self, weights: T, batch: Array | None) -> Array:
        """On a batch from the sampler, or on all the data."""

    def steered(self, optimizer: Transformation) -> Transformation:
        """The optimiser with this problem's preconditioner and step sizes."""
        return optimizer

    def step(
        self, weights: T, opt_state: optax.OptState, optimizer: Transformation, batch: Array | None
    ) -> tuple[T, optax.OptState, Array]:
        """The next weights and state, and the loss before the step."""
        return gradient_step(functools.partial(self.loss, batch=batch), weights, opt_state, optimizer, batch is None)


def pick(bits: Array, count: Scalar) -> Array:
    """Uniform indices below `count`, from random 32-bit integers."""
    return (bits % jnp.asarray(count, jnp.uint32)).astype(jnp.int32)


def random_bits(key: Array, first_step: AnyArray, shape: tuple[int, int]) -> Array:
    return jax.random.bits(jax.random.fold_in(key, first_step), shape, jnp.uint32)


@pytree
class Uniform:
    """The sampler that draws numbers below `count` independently."""

    count: AnyArray | np.integer
    batch_size: int = static()

    def __call__(self, key: Array, first_step: AnyArray, steps: int) -> Array:
        return pick(random_bits(key, first_step, (steps, self.batch_size)), self.count)


class _Run(NamedTuple):
    weights: optax.Params
    opt_state: optax.OptState
    kept: optax.Params
    """The best weights so far if every step sees all the data, else the latest."""
    kept_value: Array
    progress: Progress
    done: Array


@pytree
class _Loop:
    """What stays the same throughout a descent."""

    problem: Problem[optax.Params]
    sampler: Sampler | None
    key: Array | None
    rule: Rule
    baseline: Scalar


def _choose(condition: Array, a: T, b: T) -> T:
    return jax.tree.map(lambda x, y: lax.select(condition, x, y), a, b)


def _watched(optimizer: Optimizer) -> Transformation:
    return optimizer if optimizer.built_in else optimizers.noting_updates(optimizer)


@jit("optimizer")
def _begin(weights: optax.Params, optimizer: Optimizer) -> _Run:
    progress = stopping.begin(jax.tree.leaves(weights)[0].dtype)
    return _Run(weights, _watched(optimizer).init(weights), weights, progress.best, progress, jnp.array(False))


def _batches(loop: _Loop, first_step: AnyArray, steps: int) -> AnyArray | None:
    return None if loop.sampler is None or loop.key is None else loop.sampler(loop.key, first_step, steps)


@jit("optimizer", "reversible")
def _take_chunk(run: _Run, loop: _Loop, optimizer: Optimizer, reversible: bool = False) -> _Run:
    """Take a chunk of steps, and let the stopping rule judge them."""
    rule, before = loop.rule, run.progress
    batches, count = _batches(loop, before.steps, rule.chunk), jnp.minimum(rule.max_steps - before.steps, rule.chunk)
    at_rate = optimizers.scaled(loop.problem.steered(_watched(optimizer)), before.rate)

    def one_step(index: Array, carry: tuple[_Run, Array, Array]) -> tuple[_Run, Array, Array]:
        run, values, moved = carry
        batch = None if batches is None else lax.dynamic_index_in_dim(batches, index, keepdims=False)
        weights, opt_state, value = loop.problem.step(run.weights, run.opt_state, at_rate, batch)
        value, current = value.astype(values.dtype), jnp.arange(rule.chunk) == index
        if batches is None:
            kept, least = _choose(value < run.kept_value, (run.weights, value), (run.kept, run.kept_value))
            run = run._replace(kept=kept, kept_value=least)
        moved = moved if optimizer.built_in else jnp.where(current, opt_state[1], moved)
        return run._replace(weights=weights, opt_state=opt_state), jnp.where(current, value, values), moved

    def if_wanted(carry: tuple[_Run, Array, Array], index: Array) -> tuple[tuple[_Run, Array, Array], None]:
        return _choose(index < count, one_step(index, carry), carry), None

    carry = varying_like((run, jnp.zeros(rule.chunk, run.kept_value.dtype), jnp.ones(rule.chunk, bool)))
    if reversible:
        run, values, moved = lax.scan(jax.checkpoint(if_wanted), carry, jnp.arange(rule.chunk))[0]
    else:
        run, values, moved = lax.fori_loop(varying_like(jnp.int32(0), count), count, one_step, carry)
    progress = stopping.update(before, lax.stop_gradient(values), moved, count, rule, batches is not None)
    run = run if batches is None else run._replace(kept=run.weights, kept_value=progress.latest)
    return run._replace(progress=progress, done=jnp.asarray(stopping.is_done(progress, rule, loop.baseline)))


@jit("optimizer", "chunks", "searches")
def _take_all_chunks(run: _Run, loop: _Loop, optimizer: Optimizer, chunks: int, searches: bool) -> tuple[_Run, Array]:
    """The whole descent and its history, for a caller that is being traced."""
    reversible = loop.rule.takes_all_steps and not searches

    def one_chunk(carry: tuple[_Run, Array]) -> tuple[_Run, Array]:
        run = _take_chunk(carry[0], loop, optimizer, reversible)
        return run, carry[1].at[carry[0].progress.steps // loop.rule.chunk].set(run.progress.latest, mode="drop")

    carry = run, jnp.full(min(chunks, _LONGEST_TRACED_HISTORY), jnp.nan, run.kept_value.dtype)
    if in_shard_map():
        # A user's loss or optimiser may close over what varies, which shows only in the result of a step.
        batch = jax.tree.map(lambda batches: batches[0], _batches(loop, run.progress.steps, 1))
        step = loop.problem.step(*varying_like((run.weights, run.opt_state), loop), _watched(optimizer), batch)
        carry = varying_like(carry, loop, step)
    if reversible:
        return lax.scan(jax.checkpoint(lambda carry, _: (one_chunk(carry), None)), carry, length=chunks)[0]
    carry = lax.while_loop(lambda carry: ~carry[0].done, one_chunk, carry)
    if loop.rule.takes_all_steps:
        return refusing_derivative(carry, _NO_REVERSE_MODE, forward_ok=True)
    # The derivative of steps that stop by a rule is noise. The caller supplies that of the optimum instead.
    return lax.stop_gradient(carry)


def descend(
    problem: Problem[T],
    weights: T,
    optimizer: Optimizer,
    rule: Rule,
    sampler: Sampler | None,
    key: Array | None,
    baseline: Scalar = NEGLIGIBLE,
    searches: bool = False,
) -> Solver[T]:
    """Descend until the objective levels off, on batches from `sampler` or, with none, on all the data.

    An eager call yields after each chunk of steps. A traced call runs the same chunks inside one program. `searches`
    says that the optimiser searches along lines. With batches, an iterate's objective is the mean over the last chunk.
    """
    loop = _Loop(*to_device((problem, sampler)), None if sampler is None else key, rule, baseline := to_host(baseline))
    run = first = _begin(weights, optimizer)
    history, traced, take_chunk = None, under_transform(first, loop), _take_chunk.for_a_loop()
    while not traced and not run.done:
        run = take_chunk(run, loop, optimizer)
        if not (traced := is_traced(run)):  # It is if a user's function closes over a tracer.
            value, latest, start, steps = to_host(
                (run.kept_value, run.progress.latest, run.progress.first, run.progress.steps)
            )
            stopping.require_stable(latest, start, baseline, strict=False)
            yield Iterate(run.kept, value, steps, recent=latest)
    if traced:
        run, history = _take_all_chunks(first, loop, optimizer, -(-rule.max_steps // rule.chunk), searches)
    value, seen = to_host((run.kept_value, run.progress))
    stable = stopping.require_stable(seen.latest, seen.first, baseline, strict=not rule.annealed)
    status = status_where(seen.stalls >= rule.stalls, Status.CONVERGED, Status.OUT_OF_STEPS)
    return Iterate(run.kept, value, seen.steps, status_where(stable, status, Status.DIVERGED), history=history)
