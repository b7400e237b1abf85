"""The convex problem in M, by an augmented Lagrangian whose multipliers certify the result.

The hinge is max over α in [0, 1] of α u, with u = 1 - t/γ. Each round smooths it around the current
α, minimises, and moves α to the new slopes. Any α gives a lower bound on the optimum.

Give pair i the weight pᵢ and the difference δᵢ. Let G = Σ pᵢ αᵢ (rᵢ / γ) δᵢ δᵢᵀ, b = Σ pᵢ αᵢ (1 - rᵢ / γ) and
c = λ / √m, and let N be -G with its negative eigenvalues set to 0. The bound is then b min(1, c / ‖N‖_F) for
`gram_norm`, b min(1, c / ‖N‖₂) for `trace`, and b - ‖N‖_F² / 4c for `squared_gram_norm`.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxml import distances
from jaxml._descent import optimizers
from jaxml._papers import maurer as paper
from jaxml._runtime.driver import Iterate, Solver
from jaxml._runtime.jit import jit
from jaxml._runtime.numerics import dot, nonzero, safe_sqrt
from jaxml._runtime.padding import padded_batch
from jaxml._runtime.pytree import pytree, static
from jaxml._runtime.status import Status, status_where
from jaxml._runtime.tracing import to_device
from jaxml._runtime.types import AnyArray

METHODS = ("lbfgs", "projection")
REGULARIZERS = ("gram_norm", "squared_gram_norm", "trace")
ROUND_STEPS = 100
_FIRST_RANK = 96
_WIDTHS = (0.3, 0.5, 0.01)  # The first smoothing width, its factor a round, and the least.
_LBFGS = optimizers.Optimizer(optax.lbfgs(memory_size=12), "lbfgs")


@pytree
class Program:
    """`rows` are pair differences if the other arrays are vectors, and points if they are matrices."""

    rows: AnyArray
    weights: AnyArray
    slopes: AnyArray
    """r / γ, so that u = 1 - slope (1 - d²)."""
    terms: paper.Terms
    regularizer: str = static()

    def mean(self, cost: paper.Cost, z: AnyArray) -> Array:
        return jnp.sum(self.weights * cost(self.squared(jnp.asarray(z)), jnp.asarray(self.slopes > 0)))

    def squared(self, z: Array) -> Array:
        return jnp.sum(z**2, axis=1) if self.weights.ndim == 1 else distances.squared_euclidean(z, z)

    def scatter(self, coefficients: AnyArray) -> AnyArray:
        """The sum of coefficient · δδᵀ over the pairs."""
        if coefficients.ndim == 1:
            return dot(self.rows.T * coefficients, self.rows)
        both = coefficients + coefficients.T
        return dot(self.rows.T, both.sum(axis=1)[:, None] * self.rows - dot(both, self.rows))

    def violations(self, operator: Array) -> Array:
        return 1 - self.slopes * (1 - self.squared(dot(self.rows, operator)))


_Trial = tuple[Array, Array, Array, Array, Array]
"""A step's length, whether that is too long, and the root, matrix and violations that it reaches."""


class Certified(NamedTuple):
    operator: np.ndarray
    lower_bound: float


def _slopes_at(violations: Array, alpha: Array, width: Array) -> Array:
    return jnp.clip(alpha + violations / width, 0, 1)


@jit()
def _lbfgs_round(program: Program, operator: Array, alpha: Array, width: Array, variances: Array) -> Array:
    """On a factor of M, in whitened coordinates. At full rank it has no spurious local minimum."""
    scale = lax.rsqrt(variances + program.terms.strength)[:, None]

    def smoothed(whitened: Array) -> Array:
        violations = program.violations(scale * whitened)
        slopes = lax.stop_gradient(_slopes_at(violations, alpha, width))
        costs = slopes * violations - width / 2 * (slopes - alpha) ** 2
        return jnp.sum(program.weights * costs) + paper.penalty(scale * whitened, program.terms)

    def one_step(_: Array, state: optimizers.State) -> optimizers.State:
        return optimizers.advance(smoothed, state, _LBFGS, same_loss=True)[0]

    found = scale * lax.fori_loop(0, ROUND_STEPS, one_step, optimizers.start(operator / scale, _LBFGS)).weights
    return jnp.where(jnp.isfinite(found).all(), found, operator)


def _proximal_root(program: Program, matrix: Array, step: Array) -> Array:
    """Project on the semidefinite cone, shrink by the regulariser, and take the square root."""
    values, vectors = jnp.linalg.eigh(matrix)
    values, shrink = jax.nn.relu(values), step * program.terms.strength
    if program.regularizer == "trace":
        values = jax.nn.relu(values - shrink)
    elif program.regularizer == "gram_norm":
        values = values * jax.nn.relu(1 - shrink / nonzero(jnp.linalg.norm(values)))
    else:
        values = values / (1 + 2 * shrink)
    return vectors * safe_sqrt(values)


@jit()
def _projection_round(program: Program, operator: Array, alpha: Array, width: Array, variances: Array) -> Array:
    """Accelerated projected gradient steps on M, each as long as the curvature along it allows."""

    def one_step(index: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        root, matrix, violations, matrix_before, violations_before, step = state
        momentum = index / (index + 3)
        ahead = matrix + momentum * (matrix - matrix_before)
        violations_ahead = violations + momentum * (violations - violations_before)
        slopes = _slopes_at(violations_ahead, alpha, width)
        gradient = program.scatter(program.weights * slopes * program.slopes)

        def attempt(trial: _Trial) -> _Trial:
            step = trial[0] / 2
            root = _proximal_root(program, ahead - step * gradient, step)
            matrix, violations = dot(root, root.T), program.violations(root)
            turn = (_slopes_at(violations, alpha, width) - slopes) * (violations - violations_ahead)
            return (
                step,
                step * jnp.sum(program.weights * turn) > jnp.sum((matrix - ahead) ** 2),
                root,
                matrix,
                violations,
            )

        step, _, root, *reached = lax.while_loop(
            lambda trial: trial[1], attempt, (2.2 * step, jnp.array(True), root, matrix, violations)
        )
        return root, *reached, matrix, violations, step

    here = dot(operator, operator.T), program.violations(operator)
    return lax.fori_loop(0, ROUND_STEPS, one_step, (operator, *here, *here, 1 / variances.max() ** 2))[0]


@jit()
def _review(program: Program, operator: Array, alpha: Array, width: Array) -> tuple[Array, Array, Array]:
    """The next α, the objective, and the lower bound that α gives."""
    alpha = _slopes_at(program.violations(operator), alpha, width)
    pulls = program.weights * alpha
    scatter, gain = program.scatter(pulls * program.slopes), jnp.sum(pulls * (1 - program.slopes))
    value = paper.objective(operator, dot(program.rows, operator), program, program.terms)
    return alpha, value, paper.lower_bound(scatter, gain, program.terms.strength, program.regularizer)


@jit()
def _scatter(program: Program) -> AnyArray:
    return program.scatter(program.weights)


def _padded(program: Program) -> Program:
    if program.weights.ndim > 1:
        return program
    rows, slopes, weights = padded_batch(program.rows, program.slopes, program.weights)
    return dataclasses.replace(program, rows=rows, weights=weights, slopes=slopes)


def _principal_axes(program: Program) -> tuple[np.ndarray, np.ndarray]:
    """The directions in which the pairs differ, and their variances. The optimum lies in that span."""
    rows, span = np.asarray(program.rows), None
    if rows.shape[1] > len(rows):
        span, upper = np.linalg.qr(rows.T)
        program = dataclasses.replace(program, rows=upper.T)
    variances, axes = np.linalg.eigh(_scatter(_padded(program)))
    kept = variances >= min(1e-14 * variances[-1], variances[-1])
    return (axes if span is None else span @ axes)[:, kept], np.maximum(variances[kept], 1e-100)


def solve(program: Program, method: str, tol: float, max_steps: int) -> Solver[Certified]:
    """Iterate until the relative gap is within `tol`. It needs float64."""
    axes, variances = _principal_axes(program)
    program = to_device(_padded(dataclasses.replace(program, rows=np.asarray(program.rows) @ axes)))
    size, random = len(variances), np.random.default_rng(0)

    def noise(columns: int) -> np.ndarray:
        return random.standard_normal((size, columns)) / np.sqrt(
            (variances[:, None] + float(program.terms.strength)) * size * columns
        )

    operator: AnyArray = noise(size if method == "projection" else min(size, _FIRST_RANK))
    alpha: AnyArray = (np.asarray(program.slopes) >= 0).astype(np.float64)
    best, width = np.zeros((size, 1)), _WIDTHS[0]
    upper, lower = float(_review(program, best, alpha, np.float64(width))[1]), 0.0
    run_round = _lbfgs_round if method == "lbfgs" else _projection_round
    rounds = 0
    while upper - lower > tol * upper and ROUND_STEPS * rounds < max_steps:
        operator, rounds = run_round(program, operator, alpha, np.float64(width), variances), rounds + 1
        alpha, value, bound = _review(program, operator, alpha, np.float64(width))
        operator = np.asarray(operator)
        if value < upper:
            best, upper = operator, float(value)
        lower, width = max(lower, float(bound)), max(width * _WIDTHS[1], _WIDTHS[2])
        if method == "lbfgs":
            singular, rank = np.linalg.svd(operator, compute_uv=False), operator.shape[1]
            if rank < size and rounds > 2 and singular[-1] > 0.01 * singular[0]:
                operator = np.hstack([operator, np.zeros((size, min(rank, size - rank)))])
            # A column that has shrunk to 0 has no gradient, so a little noise lets it grow back if needed.
            operator = operator + 0.01 * min(1 - lower / upper, 1) * noise(operator.shape[1])
        yield Iterate(Certified(axes @ best, lower), upper, ROUND_STEPS * rounds)
    status = status_where(upper - lower <= tol * upper, Status.CONVERGED, Status.OUT_OF_STEPS)
    return Iterate(Certified(axes @ best, lower), upper, ROUND_STEPS * rounds, status)
