"""RVML's objective, and its minimisation by an optax optimiser."""

import dataclasses
from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxml import losses, regularizers
from jaxml._inputs import settings
from jaxml._runtime.blocks import row_sharding, sum_rows
from jaxml._runtime.compilation import compiled
from jaxml._runtime.numerics import dot
from jaxml._runtime.pytree import pytree, static
from jaxml._solvers import training as _training
from jaxml._solvers.training import Descent, State
from jaxml._space.coordinates import Coordinates
from jaxml.rvml._solve import solve_rows

# A descent that levels off with more than this share of its first gradient has only stalled.
_GRADIENT_SHARE = 0.05


def _squared_error(weights: Array, counted: Array, x: Array, v: Array) -> Array:
    return jnp.sum(counted[:, None] * losses.squared(dot(x, weights), v))


def _objective(weights: Array, batch: tuple[Array, Array], lam: Any, sharding: Any) -> Array:
    x, v = batch
    chex.assert_shape(weights, (x.shape[1], None))
    chex.assert_shape(v, (len(x), weights.shape[1]))
    error = sum_rows(_squared_error, weights, x, v, width=x.shape[1], sharding=sharding)
    return error / len(x) + lam * regularizers.trace(weights)


def objective(weights: Array, batch: tuple[Array, Array], *, lam: ArrayLike) -> Array:
    """‖x weights - v‖² / n + lam ‖weights‖², for `batch = (x, v)`.

    >>> objective(jnp.ones((1, 1)), (jnp.array([[2.0]]), jnp.array([[0.0]])), lam=1.0).item()
    5.0
    """
    return _objective(
        weights, batch, settings.number(lam, "lam", weights.dtype, zero_ok=True)[0], row_sharding(batch[0])
    )


def init(num_features: int, num_targets: int, optimizer: optax.GradientTransformation, dtype: Any = float) -> State:
    """A state with weights of 0. The objective is convex, so no key is needed."""
    shape = settings.count(num_features, "num_features"), settings.count(num_targets, "num_targets")
    _training.check_optimizer(optimizer)
    return _training.start(jnp.zeros(shape, dtype), optimizer)


@compiled("optimizer", "sharding")
def _step(state: State, batch: Any, lam: Any, optimizer: Any, sharding: Any) -> tuple[State, Array]:
    return _training.advance(lambda weights: _objective(weights, batch, lam, sharding), state, optimizer)


def step(
    state: State, batch: tuple[Array, Array], optimizer: optax.GradientTransformation, *, lam: ArrayLike
) -> tuple[State, Array]:
    """One compiled step on `objective`: the new state, and the objective before the step.

    >>> optimizer = optax.sgd(0.25)
    >>> state, value = step(init(1, 1, optimizer), (jnp.ones((1, 1)), jnp.ones((1, 1))), optimizer, lam=1.0)
    >>> state.weights.item(), value.item()
    (0.5, 1.0)
    """
    lam = settings.number(lam, "lam", state.weights.dtype, zero_ok=True)[0]
    return _step(state, batch, lam, optimizer, row_sharding(batch[0]))


@pytree
class Regression:
    coordinates: Coordinates
    v: Array
    weights: Array | None
    lam: Array
    draws: int = static(default=0)

    def loss(self, operator: Array, bits: Any = ()) -> Array:
        rows = _training.pick(bits, len(self.v)) if len(bits) else slice(None)
        errors = losses.squared(self.coordinates.embed(operator, rows if len(bits) else None), self.v[rows]).sum(axis=1)
        return jnp.mean(
            errors if self.weights is None else errors * self.weights[rows]
        ) + self.lam * regularizers.trace(operator)


@jax.custom_jvp
def _as_optimum_of(problem: Regression, operator: Array) -> Array:
    """`operator`, with the optimum's derivative. A loop that stops by a rule has none in reverse mode."""
    return operator


@_as_optimum_of.defjvp
def _optimum_jvp(primals: tuple[Regression, Array], tangents: tuple[Regression, Array]) -> tuple[Array, Array]:
    def optimum(problem: Regression) -> Array:
        return solve_rows(problem.coordinates.at(), problem.v, problem.weights, problem.lam, "lu").weights

    return _as_optimum_of(*primals), jax.jvp(optimum, primals[:1], tangents[:1])[1]


@compiled()
def _finish(problem: Regression, operator: Array) -> tuple[Any, Array, Array, Array]:
    operator = _as_optimum_of(problem, operator)
    slope = jax.grad(lax.stop_gradient(dataclasses.replace(problem, draws=0)).loss)
    last, first = (jnp.sum(slope(at) ** 2) for at in (lax.stop_gradient(operator), jnp.zeros_like(operator)))
    return *problem.coordinates.model(operator), problem.loss(operator), last <= _GRADIENT_SHARE**2 * first


def descend(
    problem: Regression, plan: _training.Schedule, key: Array | None, progress: bool | None
) -> tuple[Any, Array, Array, Descent]:
    """The metric's feature map and matrix, the objective, and how the descent went."""
    fixed = lax.stop_gradient(problem)
    zero = jnp.zeros((problem.coordinates.dimension, problem.v.shape[1]), problem.v.dtype)
    descent = _training.minimize(
        fixed, zero, plan, name="RVML", key=key, progress=progress, baseline=jnp.sum(fixed.v**2) / len(fixed.v)
    )
    features, weights, value, stationary = _finish(problem, descent.weights)
    return features, weights, value, descent._replace(converged=descent.converged & stationary)
