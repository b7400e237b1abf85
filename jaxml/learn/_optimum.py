"""The derivative of a descent's optimum, by the implicit function theorem.

At a minimum w of f(w, p), the gradient in w is 0 for every p. So a change dp moves the minimum by the dw that solves
H dw = -(∂²f/∂w∂p) dp, where H is the Hessian in w. That needs none of the descent's steps, only products with H.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxml._descent import optimizers
from jaxml._descent.preconditioner import Preconditioner, inverse
from jaxml._runtime import versions
from jaxml._runtime.derivatives import refusing_factor
from jaxml._runtime.jit import jit
from jaxml._runtime.numerics import dot, hashed, nonzero
from jaxml._runtime.tracing import broadcasting, varying_like
from jaxml._space.problem import SpaceProblem

Loss = Callable[[list[Array], optax.Params], Array]
"""From all the arrays that the objective reads, and the weights."""
Vectors = Callable[[Array], Array]

_LBFGS = optimizers.Optimizer(optax.lbfgs(memory_size=20), "lbfgs for polishing")
_MOST_POLISHING_STEPS, _MOST_ITERATIONS = 2000, 1000
# The polished point is an optimum if scaling the weights by 1 + ε could change the objective by at most this times ε.
# In float32, a line search can no longer see its gains from about a third of that.
_STATIONARY = 0.05
# It is the optimum that the descent found if it is within these shares of that one's objective and weights.
_MOST_GAIN, _MOST_MOVE = 0.5, 0.5
# The linear solve aims for the first relative residual, and has failed above the second.
_RESIDUAL, _WORST_RESIDUAL = 1e-3, 0.03
# A solve that fails is tried again with this many times the damping, up to so many times in all.
_RAISE, _ATTEMPTS = 4.0, 6
# The Hessian is checked by a step of this share of the weights, and may be off by the second share.
_PROBE, _MOST_CURVATURE_ERROR = 1e-3, 1.0
_NO_SECOND_DERIVATIVE = (
    "The optimum of a descent has only a first derivative here. For a second, take differences of the first, "
    "or pass tol=0 to differentiate a fixed number of steps."
)


def _polished(objective: Vectors, start: Array) -> tuple[Array, Array]:
    """The minimum near `start` to working precision, and whether there is one. A descent stops far sooner."""
    first, eps = objective(start), jnp.finfo(start.dtype).eps

    def slope(at: Array, value: Array, gradient: Array) -> Array:
        return jnp.linalg.norm(gradient) * jnp.linalg.norm(at) / nonzero(abs(value))

    def unfinished(carry: tuple[optimizers.State, Array, Array]) -> Array:
        state, _, idle = carry
        value, gradient = (optax.tree.get(state.opt_state, name) for name in ("value", "grad"))
        flat = (state.steps > 0) & (slope(state.weights, value, gradient) <= 10 * eps**0.75)
        return ~flat & (idle < 5) & (state.steps < _MOST_POLISHING_STEPS)

    def step(carry: tuple[optimizers.State, Array, Array]) -> tuple[optimizers.State, Array, Array]:
        state, best, idle = carry
        state, value = optimizers.advance(objective, state, _LBFGS, same_loss=True)
        return state, jnp.minimum(value, best), jnp.where(value < best - 4 * eps * abs(value), 0, idle + 1)

    carry = optimizers.start(start, _LBFGS), jnp.full_like(first, jnp.inf), jnp.int32(0)
    found = lax.while_loop(unfinished, step, varying_like(carry, first))[0].weights
    value, gradient = jax.value_and_grad(objective)(found)
    near = (first - value <= _MOST_GAIN * abs(first)) & (
        jnp.linalg.norm(found - start) <= _MOST_MOVE * jnp.linalg.norm(start)
    )
    return found, near & (slope(found, value, gradient) <= _STATIONARY)


def _scattered(size: int, dtype: np.dtype) -> Array:
    """A fixed direction of length about 1, which is unlikely to be special."""
    return (hashed(jnp.arange(1, size + 1, dtype=jnp.uint32)).astype(dtype) / 2.0**31 - 1) * (3 / size) ** 0.5


def _without_rotations(objective: Vectors, at: Array, shape: tuple[int, int]) -> Vectors:
    """The projection that removes rotations of the embedding from a change of the weights, if the loss ignores them.

    H is 0 along those, so the solve must stay out of them. The operator, of this `shape`, leads the flat weights.
    """
    size = shape[0] * shape[1]
    operator = at[:size].reshape(shape)
    elsewhere = at + 0.3 * jnp.linalg.norm(at) * _scattered(len(at), at.dtype)
    torque = dot(elsewhere[:size].reshape(shape).T, jax.grad(objective)(elsewhere)[:size].reshape(shape))
    ignored = jnp.linalg.norm(torque - torque.T) <= 1e-3 * jnp.linalg.norm(torque)
    values, axes = jnp.linalg.eigh(dot(operator.T, operator))
    turned = dot(operator, axes)
    factors = ignored / (values[:, None] + values + 100 * jnp.finfo(at.dtype).eps * nonzero(values[-1]))

    def project(change: Array) -> Array:
        overlap = dot(turned.T, dot(change[:size].reshape(shape), axes))
        rotation = dot(turned, dot(factors * (overlap - overlap.T), axes.T))
        return change - jnp.pad(rotation.ravel(), (0, len(at) - size))

    return project


def _solve(hessian: Vectors, right: Array, damping: Array, is_true: Callable[[Array], Array], usable: Array) -> Array:
    """Conjugate gradients, whose result is NaN if they fail, or if the system is not `usable` or `is_true` denies it.

    Polishing leaves some slope, so along nearly flat directions the Hessian may be slightly negative. The damping is
    then raised until it covers that.
    """

    def solve(_: Vectors, right: Array) -> Array:
        unit = nonzero(abs(right).max())
        right = right / unit

        def attempt(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            found, solved = _conjugate_gradients(lambda v: hessian(v) + damping * _RAISE ** carry[0] * v, right)
            return carry[0] + 1, found, solved

        first = varying_like((jnp.zeros((), right.dtype), right, jnp.array(False)), damping, right)
        found, solved = lax.while_loop(lambda carry: usable & ~carry[2] & (carry[0] < _ATTEMPTS), attempt, first)[1:]
        return jnp.where(solved & is_true(found), unit * found, jnp.nan)

    return lax.custom_linear_solve(lambda v: hessian(v) + damping * v, right, solve, symmetric=True)


def _conjugate_gradients(apply: Vectors, right: Array) -> tuple[Array, Array]:
    """The solution, and whether it is one. Unlike JAX's own, it stops at the first sign of negative curvature."""

    def unfinished(carry: tuple[Array, ...]) -> Array:
        count, _, residual, _, definite = carry
        return definite & (count < _MOST_ITERATIONS) & (jnp.linalg.norm(residual) > _RESIDUAL * jnp.linalg.norm(right))

    def step(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        count, found, residual, direction, _ = carry
        pushed, energy = apply(direction), dot(residual, residual)
        length = energy / dot(direction, pushed)
        residual = residual - length * pushed
        following = residual + dot(residual, residual) / energy * direction
        return count + 1, found + length * direction, residual, following, length > 0

    first: tuple[Array, ...] = varying_like((jnp.int32(0), 0 * right, right, right, jnp.array(True)), apply(right))
    _, found, residual, _, definite = lax.while_loop(unfinished, step, first)
    return found, definite & (jnp.linalg.norm(residual) <= _WORST_RESIDUAL * jnp.linalg.norm(right))


def _has_its_curvature(objective: Vectors, hessian: Vectors, at: Array, direction: Array) -> Array:
    """Whether the Hessian agrees with a difference of gradients along `direction`.

    Automatic differentiation sees no curvature at a corner, such as a hinge's, and a step across the corner does.
    """
    step = _PROBE * jnp.linalg.norm(at) * direction / nonzero(jnp.linalg.norm(direction))
    ahead, behind = lax.map(jax.grad(objective), jnp.stack([at + step, at - step]))
    claimed, seen = dot(step, hessian(step)), dot(step, ahead - behind) / 2
    return abs(seen - claimed) <= _MOST_CURVATURE_ERROR * claimed


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _optimum(
    loss: Loss, data: list[Array], found: tuple[optax.Params, Array], preconditioner: Preconditioner | None, ok: Array
) -> tuple[optax.Params, Array]:
    return found


@_optimum.defjvp
def _optimum_jvp(
    loss: Loss,
    primals: tuple[list[Array], tuple[optax.Params, Array], Preconditioner | None, Array],
    tangents: tuple[list[Array], object, object, object],
) -> tuple[tuple[optax.Params, Array], tuple[optax.Params, Array]]:
    data, (weights, _), preconditioner, converged = lax.stop_gradient(primals)
    (operator, *params), structure = jax.tree.flatten(weights)
    with broadcasting():
        # All the work is on one flat vector, in the coordinates that the preconditioner makes well scaled.
        start, unravel = ravel_pytree(
            [operator if preconditioner is None else inverse(preconditioner)(operator), params]
        )

        def weights_at(flat: Array) -> optax.Params:
            operator, params = unravel(flat)
            return jax.tree.unflatten(
                structure, [operator if preconditioner is None else preconditioner(operator), *params]
            )

        def objective(flat: Array, data: list[Array] = data) -> Array:
            return loss(data, weights_at(flat))

        at, found = _polished(objective, start)
        usable, project = converged & found, _without_rotations(objective, at, operator.shape)
        hessian = jax.linearize(jax.grad(objective), at)[1]
        # Other directions may be flat too, such as the scale under a loss on cosines. A little damping covers them.
        damping = jnp.finfo(at.dtype).eps ** 0.6 * jnp.linalg.norm(hessian(_scattered(len(at), at.dtype)))
        gain, push = jax.jvp(lambda data: jax.value_and_grad(objective)(at, data), (data,), (tangents[0],))[1]
        is_true = functools.partial(_has_its_curvature, objective, hessian, at)
        change = _solve(lambda v: project(hessian(project(v))), project(push), damping, is_true, usable)
        # All the above holds the data fixed, so a derivative of this derivative would miss most of its terms.
        once = refusing_factor(primals[0], _NO_SECOND_DERIVATIVE).astype(at.dtype)
        # The gradient in the weights is 0, so their change does not move the objective.
        moved = weights_at(-once * project(change)), gain * jnp.where(usable, once, jnp.nan)
        return _optimum(loss, *primals), moved


@jit()
def with_derivative(
    problem: SpaceProblem, weights: optax.Params, value: Array, preconditioner: Preconditioner | None, converged: Array
) -> tuple[optax.Params, Array]:
    """The `weights` and `value` that a descent found, with the derivatives that the smooth `problem`'s optimum has.

    Those are NaN if the descent has not `converged`, if there is no optimum near it, or if the linear solve fails.
    """
    # Tracing makes arguments of whatever a user's loss closes over, so that the rule above differentiates those too.
    jaxpr = jax.make_jaxpr(lambda problem, weights: problem.loss(weights, None))(problem, weights)
    run = versions.taking_constants(jaxpr)

    def loss(data: list[Array], weights: optax.Params) -> Array:
        return run([*data, *jax.tree.leaves(weights)])[0]

    return _optimum(loss, [*jaxpr.consts, *jax.tree.leaves(problem)], (weights, value), preconditioner, converged)
