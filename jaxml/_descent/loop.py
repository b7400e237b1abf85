"""The one training loop: compiled chunks of optax steps, and the stopping rule between them."""

import abc
import functools
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxml._descent import stopping
from jaxml._descent.optimizers import Optimizer, State, advance, start, with_gradient
from jaxml._descent.stopping import Progress, Rule
from jaxml._runtime.compilation import Traces, compiled, reusing_traces
from jaxml._runtime.derivatives import refusing_derivative
from jaxml._runtime.driver import Iterate, Solver
from jaxml._runtime.pytree import pytree, static
from jaxml._runtime.status import Status, unless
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

    def precondition(self, tree: T) -> T:
        """A symmetric map, for the default optimiser."""
        return tree

    def move(self, weights: T, updates: T, rate: Array) -> T:
        return jax.tree.map(lambda w, update: (w + rate * update).astype(w.dtype), weights, updates)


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

    # The generator is slow to optimise, so it is a light program of its own.
    @compiled(("steps",), effort="light")
    def __call__(self, key: Array, first_step: AnyArray, steps: int) -> Array:
        return pick(random_bits(key, first_step, (steps, self.batch_size)), self.count)


class _Run(NamedTuple):
    state: State
    kept: optax.Params
    """The best weights so far if every step sees all the data, else the latest."""
    kept_value: AnyArray


@pytree
class _Loop:
    """What stays the same throughout a descent."""

    problem: Problem[optax.Params]
    sampler: Sampler | None
    key: Array | None
    baseline: Scalar


def _choose(condition: Array, a: T, b: T) -> T:
    return jax.tree.map(lambda x, y: lax.select(condition, x, y), a, b)


@compiled(("optimizer", "length", "reversible"), effort="normal")
def _take_steps(
    run: _Run, problem: Problem[optax.Params], batches: Array | None, count: Array, rate: Array,
    optimizer: Optimizer, length: int, reversible: bool,
) -> tuple[_Run, Array, Array]:  # fmt: skip
    """The run after the first `count` of `length` steps, each one's objective, and whether each was an update."""
    whole = batches is None

    def one_step(index: Array, carry: tuple[_Run, Array, Array]) -> tuple[_Run, Array, Array]:
        (state, kept, kept_value), values, moved = carry
        batch = None if batches is None else lax.dynamic_index_in_dim(batches, index, keepdims=False)
        loss = functools.partial(problem.loss, batch=batch)
        value, grad = with_gradient(loss, state.opt_state, whole)(state.weights)
        updates, opt_state = optimizer.update(
            problem.precondition(grad), state.opt_state, state.weights, value=value, grad=grad, value_fn=loss
        )
        updates = problem.precondition(updates)
        value, weights = value.astype(values.dtype), problem.move(state.weights, updates, rate)
        if whole:
            kept, kept_value = _choose(value < kept_value, (state.weights, value), (kept, kept_value))
        current = jnp.arange(length) == index
        if not optimizer.built_in:
            moving, sloped = (sum(jnp.any(x != 0) for x in jax.tree.leaves(each)) > 0 for each in (updates, grad))
            moved = jnp.where(current, moving | ~jnp.asarray(sloped), moved)
        run = _Run(State(weights, opt_state, state.steps + 1), kept, kept_value)
        return run, jnp.where(current, value, values), moved

    def if_wanted(carry: tuple[_Run, Array, Array], index: Array) -> tuple[tuple[_Run, Array, Array], None]:
        return _choose(index < count, one_step(index, carry), carry), None

    carry = varying_like((run, jnp.zeros(length, run.kept_value.dtype), jnp.ones(length, bool)))
    if reversible:
        run, values, moved = lax.scan(jax.checkpoint(if_wanted), carry, jnp.arange(length))[0]
    else:
        run, values, moved = lax.fori_loop(varying_like(jnp.int32(0), count), count, one_step, carry)
    return run if whole else run._replace(kept=run.state.weights), values, moved


def _batches(loop: _Loop, first_step: AnyArray, steps: int) -> AnyArray | None:
    return None if loop.sampler is None or loop.key is None else loop.sampler(loop.key, first_step, steps)


def _next_chunk(loop: _Loop, seen: Progress, rule: Rule) -> tuple[AnyArray | None, AnyArray]:
    """The batches of the next chunk, and how many of its steps are to be taken."""
    return _batches(loop, seen.steps, rule.chunk), (rule.max_steps - seen.steps).clip(max=rule.chunk).astype("int32")


@compiled(("optimizer", "rule", "searches"), effort="normal")
def _run_all(
    run: _Run, seen: Progress, loop: _Loop, optimizer: Optimizer, rule: Rule, searches: bool
) -> tuple[_Run, Progress, Array]:
    """The whole descent as one program, for a caller that is being traced."""
    reversible = not rule.tol and not searches

    def one_chunk(carry: tuple[_Run, Progress, Array]) -> tuple[_Run, Progress, Array]:
        run, before, history = carry
        batches, count = _next_chunk(loop, before, rule)
        run, values, moved = _take_steps(
            run, loop.problem, batches, count, before.rate, optimizer, rule.chunk, reversible
        )
        seen = stopping.update(before, lax.stop_gradient(values), moved, count, rule, batches is not None)
        return run, seen, history.at[before.steps // rule.chunk].set(seen.latest, mode="drop")

    chunks = -(-rule.max_steps // rule.chunk)
    carry = run, seen, jnp.full(min(chunks, _LONGEST_TRACED_HISTORY), jnp.nan, run.kept_value.dtype)
    if in_shard_map():
        # A user's loss or optimiser may close over what varies, which shows only in the result of a step.
        batch = jax.tree.map(lambda batches: batches[0], _batches(loop, seen.steps, 1))
        step = advance(functools.partial(loop.problem.loss, batch=batch), varying_like(run.state, loop), optimizer)
        carry = varying_like(carry, loop, step)
    if reversible:
        return lax.scan(jax.checkpoint(lambda carry, _: (one_chunk(carry), None)), carry, length=chunks)[0]
    carry = lax.while_loop(lambda carry: ~stopping.is_done(carry[1], rule, loop.baseline), one_chunk, carry)
    # The derivative of steps that stop by a rule is noise. The caller supplies that of the optimum instead.
    return lax.stop_gradient(carry) if rule.tol else refusing_derivative(carry, _NO_REVERSE_MODE, forward_ok=True)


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

    An eager call yields after each chunk of steps, and runs the stopping rule on the host. A traced call runs the same
    chunks and the same rule inside one program. `searches` says that the optimiser searches along lines. With batches,
    an iterate's objective is the mean over the last chunk.
    """
    dtype = jax.tree.leaves(weights)[0].dtype
    loop = _Loop(to_device(problem), sampler, None if sampler is None else key, to_host(baseline))
    first = _Run(start(weights, optimizer), weights, np.full((), np.inf, dtype)), stopping.begin(dtype)
    (run, seen), history, traced = first, None, under_transform(first, loop)
    run, traces = run if traced else to_device(run), Traces()

    def iterate() -> Iterate[T]:
        value = run.kept_value if sampler is None else seen.latest
        return Iterate(run.kept, value, seen.steps, recent=seen.latest, history=history)

    while not traced and not stopping.is_done(seen, rule, loop.baseline):
        with reusing_traces(traces):
            batches, count = _next_chunk(loop, seen, rule)
            run, values, moved = _take_steps(run, loop.problem, batches, count, seen.rate, optimizer, rule.chunk, False)
        if not (traced := is_traced(run)):  # It is if a user's function closes over a tracer.
            with np.errstate(all="ignore"):
                seen = stopping.update(seen, *to_host((values, moved)), count, rule, batches is not None)
            stopping.require_stable(seen.latest, seen.first, loop.baseline, strict=False)
            yield iterate()
    if traced:
        run, seen, history = _run_all(*first, loop, optimizer, rule, searches)
    stable = stopping.require_stable(seen.latest, seen.first, loop.baseline, strict=not rule.annealed)
    status = unless(stable, Status.DIVERGED, unless(seen.stalls >= rule.stalls, Status.OUT_OF_STEPS))
    return iterate()._replace(status=status)
