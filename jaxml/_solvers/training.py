"""The one training loop: compiled chunks of optax steps, and a stopping rule between them."""

import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxml._inputs import settings
from jaxml._runtime.blocks import to_device
from jaxml._runtime.compilation import compiled, under_transform
from jaxml._runtime.progress import bar
from jaxml._runtime.pytree import describe, pytree, static

# Its rate is applied afterwards, as a traced number, so one compiled program serves every rate.
UNIT_ADAM = optax.adam(1.0, b2=0.99, eps=1e-12)
# Like it, with one second moment for the whole matrix, so that steps keep the gradient's direction.
UNIT_NOVOGRAD = optax.chain(
    optax.scale_by_novograd(b1=0.9, b2=0.99, eps=1e-12),
    optax.stateless_with_tree_map(lambda update, _: -0.1 * update.size**0.5 * update),
)
_ANNEALING = 0.3
_PATIENCE = 5
# Adam can find its way back from any distance, but a rate that throws it this far is a mistake.
_BLOW_UP = 1000
# A first batch can cost next to nothing by luck, and later ones should not look like divergence beside it.
_NEGLIGIBLE = 0.01


@pytree
class State:
    """What `init` returns and `step` advances."""

    weights: Any
    """The matrix being learned, of shape (features, rank): embeddings are `x @ weights`."""
    opt_state: Any
    steps: Array

    def __repr__(self) -> str:
        return describe("State", weights=self.weights, steps=self.steps)


def start(weights: Any, optimizer: optax.GradientTransformation) -> State:
    # Strong types from the start, or the second step would compile again.
    opt_state = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), optimizer.init(weights))
    return State(weights, opt_state, jnp.zeros((), jnp.int32))


def advance(
    loss: Callable[[Any], Array],
    state: State,
    optimizer: optax.GradientTransformation,
    rate: Any = None,
    same_loss: bool = False,
) -> tuple[State, Array]:
    """One step, and the loss before it. With the `same_loss` as last time, it reuses a line search's values."""
    if same_loss and _holds(state.opt_state, optax.ScaleByZoomLinesearchState):
        value, grad = optax.value_and_grad_from_state(loss)(state.weights, state=state.opt_state)
    else:
        value, grad = jax.value_and_grad(loss)(state.weights)
    with jax.default_matmul_precision("highest"):
        updates, opt_state = optax.with_extra_args_support(optimizer).update(
            grad, state.opt_state, state.weights, value=value, grad=grad, value_fn=loss
        )
    if rate is not None:
        updates = jax.tree.map(lambda update: rate * update, updates)
    opt_state = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), opt_state, state.opt_state)
    return State(optax.apply_updates(state.weights, updates), opt_state, state.steps + 1), value


def _holds(opt_state: Any, kinds: Any) -> bool:
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, kinds))
    return any(isinstance(node, kinds) for node in nodes)


def check_optimizer(optimizer: Any) -> None:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be an optax optimiser such as optax.adam(1e-2), got {optimizer!r}.")


def wants_whole_batch(optimizer: optax.GradientTransformation | None) -> bool:
    """Line searches and curvature estimates need the same loss at every step."""
    if optimizer is None:
        return False
    check_optimizer(optimizer)
    kinds = (optax.ScaleByLBFGSState, optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState)
    return _holds(jax.eval_shape(optimizer.init, np.zeros((2, 2), np.float32)), kinds)


class Problem(Protocol):
    """A pytree that holds its data."""

    @property
    def draws(self) -> int:
        """The random integers that choose a batch: 0 if every step sees all the data."""

    def loss(self, weights: Any, bits: Array) -> Array: ...


def pick(bits: Array, count: Any) -> Array:
    """Uniform indices below `count`, from random 32-bit integers."""
    return (bits % jnp.asarray(count, jnp.uint32)).astype(jnp.int32)


@pytree
class Schedule:
    """How a problem is descended. With no optimiser of the user's, the default one's rate falls at each plateau."""

    tol: Any
    stalls: Any
    """The plateaus after which to stop."""
    max_steps: Any
    optimizer: optax.GradientTransformation = static()
    chunk: int = static()
    annealed: bool = static()


def schedule(optimizer: Any, max_steps: int, tol: float, chunk: int = 25, default: Any = UNIT_ADAM) -> Schedule:
    tol = float(settings.number(tol, "tol", zero_ok=True)[0])
    if optimizer is not None:
        check_optimizer(optimizer)
    stalls = _PATIENCE if optimizer is not None else max(math.ceil(math.log(tol or 1, _ANNEALING)), 2)
    max_steps = settings.count(max_steps, "max_steps")
    stalls = stalls if tol else np.iinfo(np.int32).max
    return Schedule(tol, stalls, max_steps, optimizer or default, chunk, optimizer is None)


class Plateau(NamedTuple):
    first: Array
    best: Array
    stalls: Array

    def after(self, value: Array, tol: Any, cumulative: bool) -> tuple["Plateau", Array]:
        """Take in one chunk's objective, and say whether it stalled."""
        size = jnp.maximum(jnp.abs(value), 1e-3 * jnp.abs(self.first))
        # Steps too small to get anywhere also gain little, and that is not convergence.
        size = jnp.minimum(size, jnp.abs(self.first - value))
        stalled = self.best - value <= tol * size
        stalls = jnp.where(stalled, self.stalls + 1, self.stalls if cumulative else 0)
        return Plateau(self.first, jnp.minimum(self.best, value), stalls), stalled


class _Run(NamedTuple):
    state: State
    kept: Any
    """The best weights so far if the loss is exact, else the latest."""
    kept_value: Array
    plateau: Plateau
    rate: Array
    value: Array
    baseline: Array
    done: Array


class Descent(NamedTuple):
    weights: Any
    history: Array
    steps: Array
    converged: Array


def _choose(condition: Array, a: Any, b: Any) -> Any:
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), a, b)


@compiled(light=True)
def _begin(weights: Any, rate: Any, baseline: Any, plan: Schedule) -> _Run:
    dtype = jax.tree.leaves(weights)[0].dtype
    inf = jnp.full((), jnp.inf, dtype)
    plateau = Plateau(inf, inf, jnp.zeros((), jnp.int32))
    rate, baseline = jnp.asarray(rate, dtype), jnp.asarray(baseline, dtype)
    return _Run(start(weights, plan.optimizer), weights, inf, plateau, rate, inf, baseline, jnp.array(False))


@compiled("shape", light=True)
def _draw(key: Array, steps: Array, shape: tuple[int, int]) -> Array:
    return jax.random.bits(jax.random.fold_in(key, steps), shape, jnp.uint32)


def _run_chunk(run: _Run, problem: Problem, plan: Schedule, key: Array | None, project: Any) -> _Run:
    # The generator is slow to optimise, so it is a program of its own.
    shape = plan.chunk, problem.draws
    bits = _draw(key, run.state.steps, shape) if problem.draws else np.zeros(shape, np.uint32)
    return _take_steps(run, problem, plan, bits, project)


@compiled("project")
def _take_steps(run: _Run, problem: Problem, plan: Schedule, bits: Array, project: Any) -> _Run:
    def one_step(index: Array, carry: tuple[_Run, Array]) -> tuple[_Run, Array]:
        run, total = carry
        state, value = advance(
            lambda weights: problem.loss(weights, bits[index]),
            run.state,
            plan.optimizer,
            run.rate if plan.annealed else None,
            same_loss=not problem.draws and project is None,
        )
        if project is not None:
            state = dataclasses.replace(state, weights=project(state.weights))
        value = value.astype(total.dtype)
        run = run._replace(plateau=run.plateau._replace(first=jnp.where(state.steps == 1, value, run.plateau.first)))
        if not problem.draws:
            kept = _choose(value < run.kept_value, run.state.weights, run.kept)
            run = run._replace(kept=kept, kept_value=jnp.fmin(value, run.kept_value))
        return run._replace(state=state), total + value

    count = jnp.minimum(plan.chunk, plan.max_steps - run.state.steps).astype(jnp.int32)
    run, total = lax.fori_loop(jnp.int32(0), count, one_step, (run, jnp.zeros_like(run.value)))
    value = total / count
    plateau, stalled = run.plateau.after(value, plan.tol, cumulative=plan.annealed)
    blown_up = ~_is_below(_BLOW_UP, value, plateau.first, run.baseline)
    return run._replace(
        kept=run.state.weights if problem.draws else run.kept,
        plateau=plateau,
        rate=jnp.where(stalled & (plan.tol > 0), _ANNEALING * run.rate, run.rate),
        value=value,
        done=(plateau.stalls >= plan.stalls) | (run.state.steps >= plan.max_steps) | blown_up,
    )


@compiled("project", "chunks")
def _run_all(run: _Run, problem: Problem, plan: Schedule, key: Any, project: Any, chunks: int) -> tuple[_Run, Array]:
    def one_chunk(carry: tuple[_Run, Array]) -> tuple[_Run, Array]:
        run, history = carry
        after = _run_chunk(run, problem, plan, key, project)
        return after, history.at[run.state.steps // plan.chunk].set(after.value)

    history = jnp.full(chunks, jnp.nan, run.value.dtype)
    return lax.while_loop(lambda carry: ~carry[0].done, one_chunk, (run, history))


def _is_below(factor: float, value: Any, first: Any, baseline: Any) -> Any:
    return (value <= factor * abs(first)) | (value <= factor * baseline)


def require_stable(value: Any, first: Any, baseline: Any, strict: bool = True) -> Any:
    """A working descent ends below its `first` value or `baseline`. Unless `strict`, only a blow-up counts."""
    return settings.require(
        _is_below(2 if strict else _BLOW_UP, value, first, baseline),
        "The objective grew or became NaN, so the descent diverged: lower the optimizer's learning rate.",
    )


def minimize(
    problem: Problem,
    weights: Any,
    plan: Schedule,
    *,
    name: str,
    key: Array | None,
    progress: bool | None,
    rate: Any = 1.0,
    baseline: Any = _NEGLIGIBLE,
    valid: Any = True,
    project: Callable[[Any], Any] | None = None,
) -> Descent:
    """Descend until the objective levels off.

    `rate` is the default optimiser's first rate, and `valid` the outcome of the checks on traced input.
    """
    problem = to_device(problem)
    run = _begin(weights, rate, baseline, plan)
    if under_transform(run, problem, key):
        run, history = _run_all(run, problem, plan, key, project, -(-plan.max_steps // plan.chunk))
        stable = require_stable(run.value, run.plateau.first, baseline, strict=not plan.annealed)
        return Descent(run.kept, history, run.state.steps, valid & stable & (run.plateau.stalls >= plan.stalls))
    values: list[np.ndarray] = []
    with bar(name, progress, unit=" steps") as shown:
        # Not waiting before the first chunk lets its compilation overlap the work that is still queued.
        while not values or not run.done:
            run = _run_chunk(run, problem, plan, key, project)
            values.append(np.asarray(run.value))
            shown.set_postfix(objective=f"{values[-1]:.4g}", refresh=False)
            shown.update(int(run.state.steps) - shown.n)
    require_stable(values[-1], float(run.plateau.first), float(baseline), strict=not plan.annealed)
    converged = int(run.plateau.stalls) >= plan.stalls
    if not converged and plan.tol:
        message = f"{name} did not converge in {plan.max_steps} steps: raise max_steps or tol."
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    return Descent(run.kept, jax.device_put(np.array(values)), run.state.steps, jax.device_put(converged))
