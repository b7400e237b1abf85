"""Entropic transport with a class penalty, on ott-jax's Sinkhorn solver.

The penalty nearly decouples the classes, and Sinkhorn then needs thousands of iterations to move mass between them.
So each iteration scales the rows once, and then solves the small problem from whole classes to landmarks, which
settles just those slow directions. The penalty and the columns' scaling are one factor for each class and landmark, so
the large kernel stays as it is through all the rounds.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxml._papers import rvml as paper
from jaxml._runtime import versions
from jaxml._runtime.derivatives import differentiated_as
from jaxml._runtime.jit import jit
from jaxml._runtime.numerics import add_diagonal, dot, nonzero, searchsorted

_TILES_A_CLASS = 8
_CLASS_ITERATIONS = 300
_SCALINGS = 2000
# The logarithms of a class's factors may span this much before the kernel takes them in, well within float32's range.
_WIDEST_SPAN = 40


class _Ott(NamedTuple):
    kernel: Any
    problem: Any
    solver: Any


@functools.cache
def _ott() -> _Ott:
    """ott takes seconds to import, so only a transport pays for it."""
    from ott.geometry.geometry import Geometry
    from ott.problems.linear.linear_problem import LinearProblem
    from ott.solvers.linear.sinkhorn import Sinkhorn

    @jax.tree_util.register_pytree_node_class
    class FixedKernel(Geometry):
        """ott's own geometry raises the whole kernel to a power at every iteration."""

        def apply_kernel(self, vec: Array, eps: Any = None, axis: int = 0) -> Array:
            kernel: Any = self._kernel_matrix
            return dot(kernel, vec) if axis == 1 else dot(vec, kernel)

    return _Ott(FixedKernel, LinearProblem, Sinkhorn)


class _Problem(NamedTuple):
    """The rows come in tiles of classmates, so an iteration costs the same for any number of classes."""

    closeness: Array
    """Minus the cost over ε, as (tiles, rows, landmarks)."""
    row_masses: Array
    codes: Array
    """The class of each tile."""
    membership: Array
    """The same, one-hot, as (classes, tiles)."""
    column_masses: Array
    copies: Array
    strength: Array
    """η over ε."""

    def penalty(self, mass: Array) -> Array:
        return self.strength * paper.class_penalty_slope(mass * self.copies)

    def kernel(self, logs: Array) -> Array:
        """With the factors whose `logs` are given for each class, and with 1 as each row's largest entry."""
        return jnp.exp(_below_top(self.closeness + logs[self.codes, None]))


def _tiles(codes: Array, num_classes: int) -> tuple[Array, Array]:
    """The rows of each tile, filled with -1, and its class. Each class leaves at most one tile partly empty."""
    n, size = len(codes), max(len(codes) // (_TILES_A_CLASS * num_classes), 1)
    order = jnp.argsort(codes)
    starts = searchsorted(codes[order], jnp.arange(num_classes + 1, dtype=codes.dtype))
    counts, tiles = -(-jnp.diff(starts) // size), jnp.arange((n + num_classes * (size - 1)) // size)
    classes = jnp.minimum(searchsorted(counts.cumsum(), tiles, "right"), num_classes - 1)
    places = (starts[classes] + (tiles - (counts.cumsum() - counts)[classes]) * size)[:, None] + jnp.arange(size)
    return jnp.where(places < starts[classes + 1, None], order[places], -1), classes


class _State(NamedTuple):
    round: Array
    iterations: Array
    """Within this round."""
    logs: Array
    """Of the factor for each class and landmark."""
    penalty: Array
    solved: Array
    """The `logs` at which each round ended."""
    errors: Array


def _below_top(logs: Array) -> Array:
    return logs - logs.max(axis=-1, keepdims=True)


def _class_scaling(problem: _Problem, log_mass: Array, tol: Array) -> Array:
    """The logarithms of the columns' factors that would balance the plan if each class moved as one row."""
    ott, kernel = _ott(), jnp.exp(jnp.maximum(_below_top(log_mass), -_WIDEST_SPAN))
    masses = jnp.maximum(dot(problem.membership, problem.row_masses.sum(axis=1)), 1e-20), problem.column_masses
    # ott starts from factors of 1. That must be the present plan, or a solve that is cut short may gain nothing on it.
    kernel *= (masses[0] / kernel.sum(axis=1))[:, None]
    solver = ott.solver(lse_mode=False, threshold=tol, max_iterations=_CLASS_ITERATIONS)
    return solver(ott.problem(ott.kernel(kernel_matrix=kernel, epsilon=1.0), *masses)).g


def _solve_rounds(problem: _Problem, tol: Array, max_iterations: Array, rounds: int) -> _State:
    def iterate(kernel: Array, absorbed: Array, state: _State) -> _State:
        factors = jnp.exp(_below_top(state.logs - absorbed))
        rows = problem.row_masses / jnp.sum(kernel * factors[problem.codes, None], axis=2)
        mass = dot(problem.membership, jnp.sum(kernel * rows[:, :, None], axis=1)) * factors
        error = jnp.abs(mass.sum(axis=0) - problem.column_masses).sum()
        ended = ~(error > tol) | (state.iterations >= max_iterations)
        penalty = jnp.where(ended, problem.penalty(mass), state.penalty)
        change = state.penalty - penalty
        log_mass = jnp.log(jnp.maximum(mass, 1e4 * jnp.finfo(mass.dtype).tiny)) + change
        logs = _below_top(
            state.logs + change + _class_scaling(problem, log_mass, jnp.maximum(tol, error * ~ended) / 10)
        )
        records = state.solved.at[state.round].set(state.logs), state.errors.at[state.round].set(error)
        return _State(state.round + ended, (state.iterations + 1) * ~ended, logs, penalty, *records)

    def on_one_kernel(first: _State) -> _State:
        """Taking the factors into a new kernel whenever they grow too far apart means that no ε is too small."""

        def goes_on(state: _State) -> Array:
            return (state.round < rounds) & ~(_below_top(state.logs - first.logs).min() < -_WIDEST_SPAN)

        return lax.while_loop(goes_on, functools.partial(iterate, problem.kernel(first.logs), first.logs), first)

    # Every column starts with an entry of 1 in the kernel, so none begins empty.
    logs = jnp.tile(-_below_top(problem.closeness).max(axis=(0, 1)), (len(problem.membership), 1))
    records = jnp.zeros((rounds, *logs.shape), logs.dtype), jnp.zeros(rounds, logs.dtype)
    start = _State(jnp.int32(0), jnp.int32(0), logs, jnp.zeros_like(logs), *records)
    return lax.while_loop(lambda state: state.round < rounds, on_one_kernel, start)


@jax.custom_jvp
def _as_function_of(logits: Array, row_masses: Array, column_masses: Array, plan: Array) -> Array:
    """`plan`, with the derivative that it has as the scaling of exp(logits) to these row and column sums."""
    return plan


@_as_function_of.defjvp
def _plan_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    plan, change = _as_function_of(*primals), tangents[0]
    conditional = plan / nonzero(plan.sum(axis=1, keepdims=True))
    change = change - (conditional * change).sum(axis=1, keepdims=True)
    moved = plan * change + tangents[1][:, None] * conditional
    # The column sums determine the column potential's change, up to a constant.
    system = add_diagonal(-dot(plan.T, conditional), plan.sum(axis=0) * (1 + 16 * jnp.finfo(plan.dtype).eps))
    shift = jnp.linalg.solve(system + 1 / len(system) ** 2, tangents[2] - moved.sum(axis=0))
    return plan, moved + plan * (shift - dot(conditional, shift)[:, None])


def _plan(problem: _Problem, logs: Array) -> Array:
    return (kernel := problem.kernel(logs)) * (problem.row_masses / kernel.sum(axis=2))[:, :, None]


def _through_rounds(problem: _Problem, solved: Array) -> Array:
    """The last `_plan`, with the derivative that it has through the penalties of all the rounds."""

    def one_round(carry: tuple[Array, Array], logs: Array) -> tuple[tuple[Array, Array], None]:
        logits, found = problem.closeness - carry[0][problem.codes, None], _plan(lax.stop_gradient(problem), logs)
        plan = _as_function_of(logits[:, 0], problem.row_masses[:, 0], problem.column_masses, found[:, 0])
        return (problem.penalty(dot(problem.membership, plan)), plan[:, None]), None

    return lax.scan(one_round, (jnp.zeros_like(solved[0]), problem.closeness), solved)[0][1]


def _require_unchecked(*inputs: Array) -> None:
    if any(map(versions.varying_axes, inputs)):
        raise ValueError("ott-jax's Sinkhorn solver cannot run under shard_map's checks: pass check_vma=False to it.")


def scaled_to(kernel: Array, row_masses: Array, column_masses: Array) -> Array:
    """The positive `kernel`, with its rows and columns scaled to these sums. It is a transport at cost -log kernel."""
    _require_unchecked(kernel, row_masses, column_masses)
    ott, (fixed, rows, columns) = _ott(), lax.stop_gradient((kernel, row_masses, column_masses))
    solver = ott.solver(lse_mode=False, threshold=jnp.finfo(kernel.dtype).eps ** 0.6, max_iterations=_SCALINGS)
    found = solver(ott.problem(ott.kernel(kernel_matrix=fixed, epsilon=1.0), rows, columns))
    return _as_function_of(
        jnp.log(kernel), row_masses, column_masses, jnp.exp(found.f)[:, None] * fixed * jnp.exp(found.g)
    )


@jit("num_classes", "rounds")
def class_regularized_plan(
    cost: Array,
    codes: Array,
    weights: Array,
    copies: Array,
    epsilon: Array,
    eta: Array,
    tol: Array,
    max_iterations: Array,
    num_classes: int,
    rounds: int,
) -> tuple[Array, Array]:
    """The plan, and the L1 error of its column sums in the worst round.

    A landmark that stands in `copies` columns shares its mass among them.
    """
    _require_unchecked(cost, codes, weights, copies, epsilon, eta)
    closeness, masses, columns = -cost / epsilon, weights / weights.sum(), 1 / copies / jnp.sum(1 / copies)

    def in_tiles(closeness: Array, masses: Array, classes: Array) -> _Problem:
        membership = jax.nn.one_hot(classes, num_classes, axis=0, dtype=cost.dtype)
        return _Problem(closeness, masses, classes, membership, columns, copies, eta / epsilon)

    rows, classes = _tiles(codes, num_classes)
    tiled = in_tiles(closeness[rows], masses[rows] * (rows >= 0), classes)
    found = _solve_rounds(*lax.stop_gradient((tiled, tol)), max_iterations, rounds)
    by_rows = in_tiles(closeness[:, None], masses[:, None], codes)
    plan = differentiated_as(_through_rounds, _plan(by_rows, found.solved[-1]), by_rows, found.solved)
    return plan[:, 0], found.errors.max()
