"""The one training loop: compiled chunks of optax steps, and the stopping rule between them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxml._runtime.compilation import compile_ahead, compiled
from jaxml._runtime.progress import bar
from jaxml._runtime.tracing import forward_only, to_device, to_host, under_transform
from jaxml._solvers import stopping
from jaxml._solvers.optimizers import Optimizer, State, propose, start
from jaxml._solvers.status import Status, unless, warn_of_steps
from jaxml._solvers.stopping import Progress, Rule

# A first batch can cost next to nothing by luck, and later ones should not look like divergence beside it.
NEGLIGIBLE = 0.01
_LONGEST_TRACED_HISTORY = 2**16
NO_REVERSE_MODE = (
    "A descent that stops by a rule or searches along lines has no reverse-mode derivative. Pass tol=0 with "
    "max_steps= and an optimiser without a line search to differentiate a fixed number of steps, or use jax.jacfwd."
)


class Problem:
    """A pytree that holds its data."""

    @property
    def draws(self) -> int:
        """The random integers that choose a batch: 0 if every step sees all the data."""
        return 0

    loss: Callable[[Any, Array], Array]
    """From the weights and a batch's random integers."""

    def draw(self, key: Array, first_step: Any, count: int) -> Any:
        """The integers of `count` steps."""
        return random_bits(key, first_step, (count, self.draws))

    def stretch(self, tree: Any) -> Any:
        """A symmetric preconditioner, for the default optimiser."""
        return tree

    def move(self, weights: Any, updates: Any, rate: Array) -> Any:
        return jax.tree.map(lambda w, update: (w + rate * update).astype(w.dtype), weights, updates)


def pick(bits: Array, count: Any) -> Array:
    """Uniform indices below `count`, from random 32-bit integers."""
    return (bits % jnp.asarray(count, jnp.uint32)).astype(jnp.int32)


class _Run(NamedTuple):
    state: State
    kept: Any
    """The best weights so far if the loss is exact, else the latest."""
    kept_value: Any


class Descent(NamedTuple):
    weights: Any
    value: Any
    """The objective at `weights` if the loss is exact, else the mean over the last chunk."""
    history: Any
    steps: Any
    status: Any


def _choose(condition: Array, a: Any, b: Any) -> Any:
    return jax.tree.map(lambda x, y: lax.select(condition, x, y), a, b)


@compiled(("shape",), effort="light")
def random_bits(key: Array, steps: Array, shape: tuple[int, int]) -> Array:
    """The generator is slow to optimise, so it is a program of its own."""
    return jax.random.bits(jax.random.fold_in(key, steps), shape, jnp.uint32)


@compiled(("optimizer", "reversible"), effort="normal")
def _take_steps(
    run: _Run, problem: Problem, bits: Array, count: Array, rate: Array, optimizer: Optimizer, reversible: bool
) -> tuple[_Run, Array, Array]:
    """The run after `count` steps, each one's objective, and whether each was an update."""

    def one_step(index: Array, carry: tuple[_Run, Array, Array]) -> tuple[_Run, Array, Array]:
        (state, kept, kept_value), values, moved = carry
        value, grad, updates, opt_state = propose(
            lambda weights: problem.loss(weights, lax.dynamic_index_in_dim(bits, index, keepdims=False)),
            state,
            optimizer,
            not problem.draws,
            problem.stretch,
        )
        value, weights = value.astype(values.dtype), problem.move(state.weights, updates, rate)
        if not problem.draws:
            kept, kept_value = _choose(value < kept_value, (state.weights, value), (kept, kept_value))
        if not optimizer.built_in:
            moving, sloped = (sum(jnp.any(x != 0) for x in jax.tree.leaves(each)) > 0 for each in (updates, grad))
            moved = lax.dynamic_update_index_in_dim(moved, moving | ~sloped, index, 0)
        run = _Run(State(weights, opt_state, state.steps + 1), kept, kept_value)
        return run, lax.dynamic_update_index_in_dim(values, value, index, 0), moved

    def if_wanted(carry: Any, index: Array) -> tuple[Any, None]:
        return _choose(index < count, one_step(index, carry), carry), None

    carry = run, jnp.zeros(len(bits), run.kept_value.dtype), jnp.ones(len(bits), bool)
    if reversible:
        run, values, moved = lax.scan(jax.checkpoint(if_wanted), carry, jnp.arange(len(bits)))[0]
    else:
        run, values, moved = lax.fori_loop(jnp.int32(0), count, one_step, carry)
    return run._replace(kept=run.state.weights) if problem.draws else run, values, moved


def _run_chunk(
    run: _Run, seen: Progress, problem: Problem, key: Any, optimizer: Optimizer, rule: Rule, reversible: bool = False
) -> tuple[_Run, Progress]:
    bits = problem.draw(key, seen.steps, rule.chunk) if problem.draws else np.zeros((rule.chunk, 0), np.uint32)
    count = (rule.max_steps - seen.steps).clip(max=rule.chunk).astype("int32")
    run, *steps = _take_steps(run, problem, bits, count, seen.rate, optimizer, reversible)
    with np.errstate(all="ignore"):
        values, moved = to_host(jax.tree.map(lax.stop_gradient, steps) if reversible else steps)
        return run, stopping.after(seen, values, moved, count, rule, bool(problem.draws))


@compiled(("optimizer", "rule", "reversible"), effort="normal")
def _run_all(
    run: _Run, seen: Progress, problem: Problem, key: Any, baseline: Any, optimizer: Any, rule: Rule, reversible: bool
) -> tuple[_Run, Progress, Array]:
    def one_chunk(carry: tuple[_Run, Progress, Array]) -> tuple[_Run, Progress, Array]:
        run, before, history = carry
        run, seen = _run_chunk(run, before, problem, key, optimizer, rule, reversible)
        return run, seen, history.at[before.steps // rule.chunk].set(seen.latest, mode="drop")

    chunks = -(-rule.max_steps // rule.chunk)
    carry = run, seen, jnp.full(min(chunks, _LONGEST_TRACED_HISTORY), jnp.nan, run.kept_value.dtype)
    if reversible:
        return lax.scan(jax.checkpoint(lambda carry, _: (one_chunk(carry), None)), carry, length=chunks)[0]
    carry = lax.while_loop(lambda carry: ~stopping.is_done(carry[1], rule, baseline), one_chunk, carry)
    return forward_only(carry, NO_REVERSE_MODE)


def minimize(
    problem: Problem,
    weights: Any,
    optimizer: Optimizer,
    rule: Rule,
    *,
    name: str,
    key: Array | None,
    progress: bool | None,
    baseline: Any = NEGLIGIBLE,
    searches: bool = False,
    quiet: bool = False,
    callback: Callable[[Descent], Any] | None = None,
    meanwhile: Callable[[], None] = lambda: None,
) -> Descent:
    """Descend until the objective levels off.

    `searches` says that the optimiser searches along lines. `meanwhile` is called while the step compiles.
    """
    dtype, problem = jax.tree.leaves(weights)[0].dtype, to_device(problem)
    run, seen = _Run(start(weights, optimizer), weights, np.full((), np.inf, dtype)), stopping.begin(dtype)
    history: Any = []

    def outcome(status: Any) -> Descent:
        value = seen.latest if problem.draws else run.kept_value
        return Descent(run.kept, value, np.array(history) if isinstance(history, list) else history, seen.steps, status)

    if optimizer.traced or under_transform(run, problem, key):
        if callback is not None:
            raise ValueError("callback= runs on the host between chunks, so it cannot run under jit, vmap or grad.")
        reversible = not rule.tol and not searches
        run, seen, history = _run_all(run, seen, problem, key, baseline, optimizer, rule, reversible)
        stable = stopping.require_stable(seen.latest, seen.first, baseline, strict=not rule.annealed)
        return outcome(unless(stable, Status.DIVERGED, unless(seen.stalls >= rule.stalls, Status.OUT_OF_STEPS)))
    run, baseline = to_device(run), to_host(baseline)
    bits = np.zeros((rule.chunk, problem.draws), np.uint32)
    compile_ahead(_take_steps, run, problem, bits, seen.steps, seen.rate, optimizer, False)
    meanwhile()
    with bar(name, progress, unit=" steps") as shown:
        while not stopping.is_done(seen, rule, baseline):
            before, (run, seen) = seen.steps, _run_chunk(run, seen, problem, key, optimizer, rule)
            history.append(seen.latest)
            stopping.require_stable(seen.latest, seen.first, baseline, strict=False)
            shown.set_postfix(objective=f"{seen.latest:.4g}", refresh=False)
            shown.update(int(seen.steps - before))
            if callback is not None and callback(so_far := outcome(unless(False, Status.STOPPED))):
                return so_far
    stopping.require_stable(seen.latest, seen.first, baseline, strict=not rule.annealed)
    if seen.stalls < rule.stalls and rule.tol and not quiet:
        warn_of_steps(name, rule.max_steps)
    return outcome(unless(seen.stalls >= rule.stalls, Status.OUT_OF_STEPS))
