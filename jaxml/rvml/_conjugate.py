"""Conjugate gradients for n rows and many anchors m. A pass takes time n m, where the direct solve takes n m².

As in Falkon (Rudi, Carratino and Rosasco, NIPS 2017), the preconditioner is the system that the
anchors alone would give.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve
from jax.sharding import NamedSharding

from jaxml._papers import rvml as paper
from jaxml._ridge import systems
from jaxml._runtime.blocks import counted_weights, sum_rows
from jaxml._runtime.jit import jit
from jaxml._runtime.limits import memory_limit
from jaxml._runtime.numerics import add_diagonal, cholesky, dot, lower_dot, nonzero, outer_gram
from jaxml._runtime.placement import row_sharding, shard_like
from jaxml._runtime.tracing import to_device, varying_like
from jaxml._runtime.types import Scalar
from jaxml._space.coordinates import Basis
from jaxml._space.examples import Examples
from jaxml.rvml._solve import Form
from jaxml.rvml._targets import Targets

# The solver stops once the remaining gain, extrapolated from recent passes, is below this share of the objective.
_TOLERANCE = 1e-3
_RECENT = 3
_EXPECTED_PASSES, _MOST_PASSES = 16, 100
# One kernel value's exponential and traffic take as long as about so many multiplications.
_KERNEL_COST = 60

_Linear = Callable[[Array], Array]


def is_cheaper(examples: Examples, basis: Basis, targets: Targets, lam: Scalar) -> bool:
    """Whether CG should take under half the direct solve's time."""
    (n, d), m = examples.x.shape, basis.width(examples.x)
    if not lam or examples.x.nbytes > memory_limit() / 4:
        return False
    return 2 * (_EXPECTED_PASSES * n * (d + 2 * targets.width + _KERNEL_COST) + 2 * m**2) < 1.25 * n * m


def _centred(basis: Basis, centre: Array, x: Array) -> Array:
    """Centre the kernel columns. A wide kernel's values are nearly equal, so whitening would magnify rounding."""
    return basis.features(x) - centre


def _moments(
    shared: tuple[Basis, Array], counted: Array, x: Array, targets: Targets, weights: Array | None
) -> tuple[Array, ...]:
    weights = counted_weights(counted, weights, x.dtype)
    rows = jnp.column_stack([_centred(*shared, x), jnp.ones(len(x), x.dtype)]) * weights[:, None]
    return weights.sum(), rows[:, :-1].sum(axis=0), targets.sums(rows), dot(weights, targets.squared_norms(x.dtype))


def _product(shared: tuple[Basis, Array, Array], counted: Array, x: Array, weights: Array | None) -> Array:
    basis, centre, coefficients = shared
    columns = _centred(basis, centre, x)
    return dot((counted_weights(counted, weights, x.dtype)[:, None] * dot(columns, coefficients)).T, columns).T


def _iterate(
    apply: _Linear, precondition: _Linear, right: Array, ceiling: Array, inputs: object
) -> tuple[Array, Array]:
    """Run CG on each column. `ceiling` is the objective at 0, and `inputs` are the arrays the two functions read."""

    def unfinished(state: tuple[Array, ...]) -> Array:
        passes, *_, gains, objective = state
        earlier, lately = gains[:_RECENT].sum(), gains[_RECENT:].sum()
        settled = lately**2 <= _TOLERANCE * objective * (earlier - lately)
        return (passes < 2 * _RECENT) | ~settled

    def one_pass(state: tuple[Array, ...]) -> tuple[Array, ...]:
        passes, found, residual, direction, energy, gains, objective = state
        pushed = apply(direction)
        length = energy / nonzero(jnp.sum(direction * pushed, axis=0))
        residual, gain = residual - length * pushed, jnp.sum(length * energy)
        steered = precondition(residual)
        left = jnp.sum(residual * steered, axis=0)
        following = steered + left / nonzero(energy) * direction
        return (
            passes + 1,
            found + length * direction,
            residual,
            following,
            left,
            jnp.append(gains[1:], gain),
            objective - gain,
        )

    steered = precondition(right)
    energy, gains = jnp.sum(right * steered, axis=0), jnp.zeros(2 * _RECENT, right.dtype)
    first: tuple[Array, ...] = jnp.int32(0), 0 * right, right, steered, energy, gains, ceiling
    last = lax.while_loop(
        lambda state: unfinished(state) & (state[0] < _MOST_PASSES), one_pass, varying_like(first, inputs)
    )
    return last[1], ~unfinished(last)


@jit("form", "sharding")
def _solve(
    basis: Basis,
    x: Array,
    targets: Targets,
    weights: Array | None,
    lam: Array,
    form: Form,
    sharding: NamedSharding | None,
) -> tuple[systems.Solution, Array]:
    assert basis.whitener is not None and basis.columns is not None
    whitener, summed = basis.whitener, functools.partial(sum_rows, width=basis.width(x), least=256, sharding=sharding)
    gram = lax.stop_gradient(basis.columns(basis.columns.anchors))
    centre = gram.mean(axis=0)
    n, column_sums, sums, square = summed(_moments, (basis, centre), x, targets, weights)
    drift, v = dot(whitener, column_sums) / n, sums[-1] / n
    # Without an intercept, the coordinates' mean goes back in.
    mean = (drift + dot(whitener, centre)) * (not form.intercept)
    cross, ceiling = dot(whitener, sums[:-1]) / n + (mean - drift)[:, None] * v, square / n - form.intercept * dot(v, v)
    cross = cross if form.rank is None else systems.narrowed(cross)
    # The anchors' own coordinates are the factor that the whitener inverts.
    anchors = lax.stop_gradient(lower_dot(whitener, gram))
    covariance = outer_gram(anchors) / len(anchors)
    floor = 8 * len(anchors) ** 0.5 * jnp.finfo(x.dtype).eps * jnp.diagonal(covariance)
    factor = cholesky(add_diagonal(covariance, jnp.maximum(lax.stop_gradient(lam), floor)))

    def covariance_times(operator: Array) -> Array:
        product = summed(_product, (basis, centre, basis.weights(operator)), x, weights)
        of_means = mean[:, None] * dot(mean, operator) - drift[:, None] * dot(drift, operator)
        return dot(whitener, product) / n + of_means

    def solve(apply: _Linear, right: Array) -> tuple[Array, Array]:
        # A derivative's right-hand side has another scale, so the tolerance is rescaled by its preconditioned norm.
        scale = jnp.sum(right * cho_solve((factor, True), right)) / nonzero(energy)
        return _iterate(apply, lambda residual: cho_solve((factor, True), residual), right, scale * fixed, factor)

    cross = varying_like(cross, lam)
    fixed, energy = lax.stop_gradient((ceiling, jnp.sum(cross * cho_solve((factor, True), cross))))
    by_iteration = functools.partial(lax.custom_linear_solve, solve=solve, symmetric=True, has_aux=True)
    operator, reached = paper.primal_solution(covariance_times, cross, lam, by_iteration)
    finite = jnp.isfinite(operator).all()
    solution = systems.Solution(
        operator, paper.primal_minimum(operator, cross, ceiling), finite, jnp.isfinite(cross).all()
    )
    solution = solution if form.rank is None else systems.at_rank(solution, dot(cross.T, operator), form.rank)
    return solution._replace(weights=basis.weights(solution.weights)), reached & finite


def solve(
    examples: Examples, basis: Basis, targets: Targets, lam: Scalar, form: Form
) -> tuple[systems.Solution, Array]:
    """The solution, and whether it reached the tolerance."""
    sharding = row_sharding(examples.x)
    return _solve(basis, *to_device(shard_like((examples.x, targets, examples.weights), sharding)), lam, form, sharding)
