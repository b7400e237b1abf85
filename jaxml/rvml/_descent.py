"""RVML's objective, and its minimisation by an optax optimiser."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import NamedSharding
from jax.typing import ArrayLike, DTypeLike

from jaxml import learn
from jaxml._descent import optimizers
from jaxml._descent.optimizers import State
from jaxml._inputs import arrays, settings
from jaxml._model.metric import Metric
from jaxml._model.result import Fit, failed_unless
from jaxml._papers import rvml as paper
from jaxml._ridge.systems import solve_rows
from jaxml._runtime.blocks import map_rows
from jaxml._runtime.derivatives import differentiated_as
from jaxml._runtime.driver import Callback, wrap_callback
from jaxml._runtime.jit import jit
from jaxml._runtime.numerics import as_float, dot, weighted_mean
from jaxml._runtime.padding import trim
from jaxml._runtime.placement import gather_shards, row_sharding
from jaxml._runtime.pytree import pytree, static
from jaxml._runtime.status import Status
from jaxml._runtime.tracing import as_jax, constant, to_host
from jaxml._runtime.types import AnyArray, Flag, Scalar
from jaxml._space import bases
from jaxml._space.examples import Examples
from jaxml._space.problem import SpaceProblem
from jaxml._space.space import space_of
from jaxml.rvml import _closed_form, _threshold
from jaxml.rvml._closed_form import finished
from jaxml.rvml._result import RVMLFit
from jaxml.rvml._solve import Form
from jaxml.rvml._targets import Targets


def _project(weights: Array, x: Array) -> Array:
    return dot(as_float(x), weights)


def _embedding(weights: Array, batch: tuple[Array, Array], sharding: NamedSharding | None) -> Callable[[Array], Array]:
    x, v = batch
    if weights.ndim != 2 or len(weights) != x.shape[1] or v.shape != (len(x), weights.shape[1]):
        raise ValueError(
            f"x @ weights must have the shape of v, but they are {x.shape}, {weights.shape} and {v.shape}."
        )
    return lambda weights: map_rows(_project, weights, x, width=x.shape[1], sharding=sharding)


@jit("sharding")
def _objective(weights: Array, batch: tuple[Array, Array], lam: Array, sharding: NamedSharding | None) -> Array:
    residuals = _embedding(weights, batch, sharding)(weights) - as_float(batch[1])
    return paper.objective(as_float(weights), residuals, 1 / len(residuals), lam)


def objective(weights: Array, batch: tuple[Array, Array], *, lam: ArrayLike) -> Array:
    """Compute RVML's objective on one batch: ‖x weights - v‖² / n + lam ‖weights‖².

    Args:
        weights: The linear map is a matrix of shape (features, targets).
        batch: Pass `(x, v)`, the rows and their virtual points. They are neither centred nor scaled.
        lam: The ridge penalty has this weight.

    Returns:
        The objective.

    Examples:
        >>> objective(jnp.ones((1, 1)), (jnp.array([[2.0]]), jnp.array([[0.0]])), lam=1.0).item()
        5.0
    """
    return _objective(weights, batch, _ridge(lam, weights), row_sharding(batch[0]))


def _ridge(lam: ArrayLike, weights: Array) -> AnyArray:
    return settings.number_or_nan(lam, "lam", jnp.promote_types(weights.dtype, jnp.float32), zero_ok=True)


def init(
    num_features: int, num_targets: int, optimizer: optax.GradientTransformation, dtype: DTypeLike = float
) -> State:
    """Create a training state with zero weights. The objective is convex, so no random start is needed.

    Args:
        num_features: The rows x have this many columns.
        num_targets: The virtual points v have this many columns.
        optimizer: Pass the optax optimiser that you will give to `step`.
        dtype: The weights have this float type.

    Returns:
        A `State` for `step`.

    Examples:
        >>> init(3, 2, optax.sgd(0.01))
        State(weights=<3×2>, steps=0)
    """
    shape = settings.count(num_features, "num_features"), settings.count(num_targets, "num_targets")
    weights = np.zeros(shape, jax.dtypes.canonicalize_dtype(dtype))
    return optimizers.start(weights, optimizers.keyed(optimizer))


@jit("optimizer", "sharding")
def _step(
    state: State,
    batch: tuple[Array, Array],
    lam: Array,
    optimizer: optimizers.Optimizer,
    sharding: NamedSharding | None,
) -> tuple[State, Array]:
    embed = _embedding(state.weights, batch, sharding)
    weights, opt_state, value = paper.step(
        state.weights, state.opt_state, optimizer, lambda at: embed(at) - as_float(batch[1]), 1 / len(batch[1]), lam
    )
    return State(weights, opt_state, state.steps + 1), value


def step(
    state: State, batch: tuple[Array, Array], optimizer: optax.GradientTransformation, *, lam: ArrayLike
) -> tuple[State, Array]:
    """Take one compiled optimiser step on `objective`.

    Args:
        state: Pass the state from `init` or from the previous step.
        batch: Pass `(x, v)`, the rows and their virtual points. If they are sharded, each device works on its own.
        optimizer: Pass the same optimiser that `init` was given.
        lam: The ridge penalty has this weight.

    Returns:
        The new state, and the objective before the step.

    Examples:
        >>> optimizer = optax.sgd(0.25)
        >>> state, value = step(init(1, 1, optimizer), (jnp.ones((1, 1)), jnp.ones((1, 1))), optimizer, lam=1.0)
        >>> state.weights.item(), value.item()
        (0.5, 1.0)
    """
    keyed = optimizers.keyed(optimizer)
    return _step(state, batch, _ridge(lam, state.weights), keyed, row_sharding(batch[0]))


@pytree
class _Residuals:
    v: AnyArray
    weights: AnyArray
    count: np.int32
    """The rows before their padding."""
    intercept: bool = static()

    def __call__(self, z: Array, batch: Array | None) -> Array:
        """XL - V on a batch, from its embeddings."""
        rows = slice(None) if batch is None else batch
        residuals = z - self.v[rows]
        return residuals - weighted_mean(residuals, self.weights[rows] + 1e-30) if self.intercept else residuals

    def shares(self, batch: Array | None) -> AnyArray:
        """Its rows' shares of the mean."""
        if batch is None:
            return self.weights / self.weights.sum()
        # Centring a batch on itself takes one degree of freedom from it.
        factor = self.count.astype(self.weights.dtype) / max(len(batch) - self.intercept, 1)
        return self.weights[batch] * (factor / self.weights.sum())


@pytree
class _Problem(SpaceProblem):
    """Its `step_loss` only gives a step's residuals. The paper's file does the rest."""

    step_loss: _Residuals  # type: ignore[assignment]
    lam: AnyArray

    def loss(self, weights: Array, batch: Array | None) -> Array:
        return paper.objective(weights, self._residuals(batch, weights), self.step_loss.shares(batch), self.lam)

    def step(
        self, weights: Array, opt_state: optax.OptState, optimizer: optimizers.Transformation, batch: Array | None
    ) -> tuple[Array, optax.OptState, Array]:
        residuals = functools.partial(self._residuals, batch)
        return paper.step(
            weights, opt_state, optimizer, residuals, self.step_loss.shares(batch), self.lam, batch is None
        )

    def _residuals(self, batch: Array | None, weights: Array) -> Array:
        return self.step_loss(self.embed(weights, batch), batch)


@dataclasses.dataclass(frozen=True)
class _Regression(learn.Objective):
    points: AnyArray
    intercept: bool

    _problem = _Problem

    def defaults(self, space: learn.Space) -> learn.Defaults:
        return learn.Defaults(name="RVML", batch_size=len(space), padded=True)

    def stopping(self, batch_size: int | None, default_optimizer: bool) -> learn.Stopping:
        return learn.Stopping(interval=100, baseline=(self.points**2).sum(axis=1).mean(), check="gradient")

    def loss(self, space: learn.Space, batch_size: int | None) -> Any:
        return _Residuals(*space.pad((self.points, to_host(space.weights))), np.int32(len(space)), self.intercept)


def _optimum(intercept: bool, space: learn.Space, points: Array, lam: Array) -> Array:
    u, v = (each - weighted_mean(each, space.weights) * intercept for each in (space.coordinates(), points))
    return jnp.asarray(solve_rows(u, v, space.weights, lam, "lu").weights)


def _value_at(intercept: bool, operator: Array, space: learn.Space, points: Array, lam: Array) -> Array:
    residuals = _Residuals(points, space.weights, np.int32(len(space)), intercept)
    z = jnp.asarray(space.embed(operator, np.arange(len(space))))
    return paper.objective(operator, residuals(z, None), residuals.shares(None), lam)


def _differentiable(fit: learn.DescentFit, space: learn.Space, points: AnyArray, lam: Scalar, intercept: bool) -> Fit:
    """Give a fit that was run on constant data the derivatives of the closed form that it has converged to."""
    operator = differentiated_as(functools.partial(_optimum, intercept), fit.operator, space, points, lam)
    value = differentiated_as(functools.partial(_value_at, intercept), fit.objective, operator, space, points, lam)
    return dataclasses.replace(fit, metric=space.metric(operator), lam=as_jax(lam), objective=value)


@jit("dtype")
def _dense(targets: Targets, dtype: np.dtype) -> AnyArray:
    return targets.dense(dtype)


@jit()
def _threshold_if_optimal(converged: Array, regular: Array, optimal: Array, own: Array) -> Array:
    return jnp.where(converged & regular & (optimal >= 0), optimal, own)


def fit_by_descent(
    examples: Examples,
    targets: Targets,
    form: Form,
    made: Flag,
    *,
    lam: Scalar,
    optimizer: optax.GradientTransformation,
    batch_size: int | None,
    max_steps: int,
    tol: float,
    key: Array | None,
    init: Metric | None,
    callback: Callable[[RVMLFit], bool | None] | None,
    progress: bool | None,
) -> RVMLFit:
    """Fit with an optax optimiser. `made` says whether the virtual points' solver converged."""
    examples, plain = bases.with_width(examples), form.is_plain(examples.kernel is None)
    space, points = (
        space_of(examples, lam=lam),
        trim(to_host(_dense(gather_shards(targets), examples.dtype)), examples.rows),
    )
    if isinstance(init, Metric):  # Only the same columns can start a regression.
        arrays.same_width(init.weights, "init's embedding", points, "the virtual points")
    first = np.zeros((space.dimension, points.shape[1]), space.dtype) if init is None else constant(init)
    watch: Callback[Fit] = wrap_callback(callback, lambda fit: finished(fit, examples, targets, plain))
    found = learn.minimize(
        _Regression(constant(points), form.intercept), constant(space), lam=constant(lam), init=first, key=key,
        optimizer=optimizer, batch_size=batch_size, max_steps=max_steps, tol=tol, callback=watch, progress=progress,
    )  # fmt: skip
    fit = _differentiable(found, space, points, lam, form.intercept)
    fit = failed_unless(made | ~to_host(fit.converged), Status.OUT_OF_STEPS, fit)
    examples, basis = _closed_form.feature_space(examples, lam)
    if _threshold.needs_probes(examples, basis):
        # At the optimum, the rows that were left out would lie where they do in the closed form.
        exact = _closed_form.outcome(examples, basis, targets, lam, form)
        chosen = _threshold_if_optimal(fit.converged, exact.solution.regular, exact.threshold, fit.metric.threshold)
        fit = dataclasses.replace(fit, metric=dataclasses.replace(fit.metric, threshold=chosen))
    return finished(fit, examples, targets, plain)
