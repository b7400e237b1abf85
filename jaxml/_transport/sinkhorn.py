"""Entropic transport with a class penalty, on ott-jax's Sinkhorn solver.

The penalty nearly decouples the classes, and Sinkhorn then needs thousands of iterations to move
mass between them. So each cycle first solves the small problem from whole classes to landmarks,
which settles just those slow directions, and then runs a few iterations on all the rows.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxml._papers import rvml as paper
from jaxml._runtime import versions
from jaxml._runtime.jit import jit
from jaxml._runtime.numerics import add_diagonal, dot, nonzero

_ROW_ITERATIONS = 6
_CLASS_ITERATIONS = 300
_SCALINGS = 2000


class _Ott(NamedTuple):
    costs: Any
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

    return _Ott(Geometry, FixedKernel, LinearProblem, Sinkhorn)


class _Masses(NamedTuple):
    rows: Array
    columns: Array
    membership: Array
    """One-hot classes, as (classes, rows)."""
    codes: Array


def _log(mass: Array) -> Array:
    return jnp.log(jnp.maximum(mass, 1e4 * jnp.finfo(mass.dtype).tiny))


def _balance(
    closeness: Array, penalty: Array, masses: _Masses, warm: tuple[Array, Array], tol: Array, cycles: int
) -> tuple[Array, Array, Array]:
    """The plan for log-kernel `closeness - penalty[class]`, its column potential, and its marginal error."""
    ott = _ott()
    class_masses = jnp.maximum(dot(masses.membership, masses.rows), 1e-20)
    on_classes = ott.solver(lse_mode=True, threshold=tol / 10, max_iterations=_CLASS_ITERATIONS)
    on_rows = ott.solver(
        lse_mode=False, inner_iterations=1, min_iterations=_ROW_ITERATIONS, max_iterations=_ROW_ITERATIONS
    )

    def cycle(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, potential, log_mass, *_ = state
        coarse = on_classes(ott.problem(ott.costs(cost_matrix=-log_mass, epsilon=1.0), class_masses, masses.columns))
        potential = potential + coarse.g - coarse.g.mean()
        # The potentials live in the log domain and are absorbed here, so no ε is too small for the kernel.
        logits = closeness + (potential - penalty)[masses.codes]
        kernel = jnp.exp(logits - logits.max(axis=1, keepdims=True))
        rows, columns = masses.rows / kernel.sum(axis=1), jnp.ones_like(potential)
        fine = on_rows(
            ott.problem(ott.kernel(kernel_matrix=kernel, epsilon=1.0), masses.rows, masses.columns), (rows, columns)
        )
        rows, columns = jnp.exp(fine.f), jnp.exp(fine.g)
        mass = dot(masses.membership * rows, kernel) * columns
        error = jnp.abs(mass.sum(axis=0) - masses.columns).sum()
        return count + 1, potential + fine.g, _log(mass), error, rows, kernel, columns

    inf = jnp.full((), jnp.inf, closeness.dtype)
    first = jnp.int32(0), *warm, inf, masses.rows, closeness, masses.columns
    _, potential, _, error, rows, kernel, columns = lax.while_loop(
        lambda s: (s[0] < cycles) & (s[3] > tol), cycle, first
    )
    return rows[:, None] * kernel * columns, potential, error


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
    max_iterations: int,
    num_classes: int,
    rounds: int,
) -> tuple[Array, Array]:
    """The plan, and the L1 error of its column sums in the worst round.

    A landmark that stands in `copies` columns shares its mass among them.
    """
    _require_unchecked(cost, codes, weights, copies, epsilon, eta)
    closeness = -cost / epsilon
    membership = jax.nn.one_hot(codes, num_classes, axis=0, dtype=cost.dtype)
    row_masses = weights / weights.sum()
    masses = lax.stop_gradient(_Masses(row_masses, 1 / copies / jnp.sum(1 / copies), membership, codes))
    cycles = -(-max_iterations // _ROW_ITERATIONS)

    def one_round(state: tuple[Any, ...], _: None) -> tuple[tuple[Any, ...], Array]:
        penalty, warm, _ = state
        plan, potential, error = _balance(*lax.stop_gradient((closeness, penalty, masses, warm, tol)), cycles)
        plan = _as_function_of(closeness - penalty[codes], row_masses, masses.columns, plan)
        mass = dot(membership, plan)
        following = eta / epsilon * paper.class_penalty_slope(mass * copies)
        return (following, (potential, _log(mass) + penalty - following), plan), error

    # Every column starts with an entry of 1 in the kernel, so none begins empty.
    potential = -(closeness - closeness.max(axis=1, keepdims=True)).max(axis=0)
    balanced = _log(jnp.outer(dot(membership, masses.rows), masses.columns))
    first = jnp.zeros_like(balanced), (potential, balanced), cost
    (_, _, plan), errors = lax.scan(one_round, first, length=rounds)
    return plan, errors.max()
