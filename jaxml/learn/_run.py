"""Running one descent on a space, and verifying how it ended."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxml._descent import loop, optimizers, stopping
from jaxml._descent.loop import Sampler
from jaxml._descent.preconditioner import Preconditioner, inverse
from jaxml._inputs import settings
from jaxml._runtime.driver import Iterate, Solver, drive
from jaxml._runtime.jit import jit
from jaxml._runtime.numerics import nonzero, safe_sqrt
from jaxml._runtime.status import Status, short_of, status_where
from jaxml._runtime.tracing import constant, to_host
from jaxml._runtime.types import AnyArray, Flag, Scalar
from jaxml._space.problem import SpaceProblem, as_pytree
from jaxml._space.space import Space
from jaxml.learn import _optimum
from jaxml.learn._objective import Defaults, Objective, Stopping

# The share of the objective that the default descent may still gain on a converged optimiser of the user's.
_STALL = 0.03
# A descent on a smooth loss that levels off with more than this share of the gradient at 0 has only stalled.
_GRADIENT_SHARE = 0.05
_SHORTFALLS = {
    Status.SINGULAR: "needs more of the kernel than the float type resolves: raise lam, or use float64.",
    Status.STALLED: "levelled off short of the optimum: change the optimizer's rate, or leave it out.",
}


@jit("by_norm")
def _step_sizes(
    weights: tuple[Array, optax.Params], preconditioner: Preconditioner | None, rows: Array, rate: Array, by_norm: bool
) -> tuple[Array, optax.Params]:
    """For the operator, of so many `rows` before its padding, and for the parameters.

    Adam moves every entry by about its rate, and NovoGrad the whole array.
    """

    def size(array: AnyArray, count: Scalar) -> Array:
        return rate * nonzero(safe_sqrt((array**2).sum() / (1 if by_norm else count)))

    operator = weights[0] if preconditioner is None else inverse(preconditioner)(weights[0])
    return size(operator, rows * operator.shape[1]), jax.tree.map(lambda each: size(each, each.size), weights[1])


@jit()
def _is_steady(first: Array, last: Array, steps: Array) -> Array:
    return (last**2).mean() ** 0.5 <= 2 * steps * (first**2).mean() ** 0.5 + 1


@jit()
def _total(problem: SpaceProblem, weights: optax.Params) -> Array:
    return dataclasses.replace(problem, as_served=True).loss(weights, None)


@jit()
def _is_flat(problem: SpaceProblem, weights: optax.Params) -> Array:
    slope = jax.grad(lambda at: problem.loss(at, None))
    last, first = (optax.tree.norm(slope(at)) for at in (weights, jax.tree.map(jnp.zeros_like, weights)))
    return last <= _GRADIENT_SHARE * first


def _is_not_below(value: AnyArray, limit: AnyArray) -> Flag:
    return ~(to_host(value) < to_host(limit))


def rule_for(plan: Stopping, default_optimizer: bool, max_steps: int | None, tol: float | None) -> stopping.Rule:
    limits = plan.max_steps if max_steps is None else max_steps, plan.tol if tol is None else tol
    rule = stopping.rule(default_optimizer, *limits, settings.count(plan.interval, "interval"), plan.strict)
    return dataclasses.replace(rule, enough=rule.tol if plan.stop_near_zero else None)


@dataclasses.dataclass(frozen=True)
class Descent:
    """An objective on a space, ready for descents from any start."""

    objective: Objective
    defaults: Defaults
    space: Space
    problem: SpaceProblem
    batch_size: int | None
    sampler: Sampler | None
    key: Array | None
    preconditioner: Callable[[], Preconditioner | None]

    def _for_default_optimizer(self, weights: optax.Params) -> SpaceProblem:
        """With the preconditioner, and steps in proportion to the weights."""
        problem, preconditioner, by_norm = self.problem, self.preconditioner(), self.defaults.optimizer == "novograd"
        sizes = _step_sizes(problem.split(weights), preconditioner, self.space.dimension, self.defaults.rate, by_norm)
        return dataclasses.replace(
            problem, preconditioner=preconditioner, step_sizes=sizes if problem.has_params else sizes[0]
        )

    def solver(
        self, weights: optax.Params, optimizer: optax.GradientTransformation | None, rule: stopping.Rule
    ) -> Solver[optax.Params]:
        problem = self._for_default_optimizer(weights) if optimizer is None else self.problem
        keyed = optimizers.BUILT_IN[self.defaults.optimizer] if optimizer is None else optimizers.keyed(optimizer)
        baseline = self.objective.stopping(self.batch_size, optimizer is None).baseline
        searches = optimizers.wants_whole_batch(optimizer)
        return loop.descend(problem, weights, keyed, rule, self.sampler, self.key, baseline, searches)

    def differentiable(self, problem: SpaceProblem, last: Iterate) -> Iterate:
        """The end of a descent on constant data, with the derivative that the optimum of `problem` has."""
        if (smooth := self.objective.smooth_loss(self.space)) is not None:
            problem = dataclasses.replace(problem, step_loss=as_pytree(smooth, "smooth_loss"))
        preconditioner = constant(self.preconditioner())
        converged, value = last.status == int(Status.CONVERGED), constant(last.objective)
        weights, value = _optimum.with_derivative(problem, last.state, value, preconditioner, converged)
        return last._replace(state=weights, objective=value)

    def _value(self, last: Iterate) -> Any:
        """The objective of the finished metric. A descent on all the data has it already."""
        known = self.sampler is None and self.problem.coordinates.jitter is None
        return last.objective if known else to_host(_total(self.problem, last.state))

    def _is_resolved(self, last: Iterate, value: AnyArray) -> Flag:
        """Whether the descent kept out of the jitter of an exact kernel, which the finished metric does not have."""
        coordinates = self.problem.coordinates
        jitter, scale, lam = to_host((coordinates.jitter, coordinates.scale, self.problem.lam))
        if jitter is None:
            return True
        as_descended = dataclasses.replace(coordinates, jitter=0 * jitter)
        promised = to_host(_total(dataclasses.replace(self.problem, coordinates=as_descended), last.state))
        as_reported = value <= (1 + _STALL / 3) * to_host(last.objective)
        outweighed = lam is not None and 100 * jitter * scale**2 <= lam
        return outweighed | as_reported | _is_not_below((1 + _STALL) * promised, value)

    def _gains_little_more(self, last: Iterate, value: AnyArray) -> Flag:
        again = dataclasses.replace(self, problem=constant(self.problem))
        rule = rule_for(self.objective.stopping(self.batch_size, True), True, None, None)
        further = drive(again.solver(to_host(constant(last.state)), None, rule), self.defaults.name, False)
        return _is_not_below(again._value(further), (1 - _STALL) * value)

    def verified(
        self, last: Iterate, first: AnyArray, optimizer: optax.GradientTransformation | None, levelled: bool
    ) -> Iterate:
        """The last iterate with its final status and objective. If it may have `levelled` off, that is checked too."""
        check = self.objective.stopping(self.batch_size, optimizer is None).check
        value, status = self._value(last), last.status
        passed: dict[Status, Flag] = {}
        if check == "weights" and optimizer is not None and not optimizers.wants_whole_batch(optimizer):
            steady: Flag = to_host(_is_steady(first, self.problem.split(last.state)[0], last.steps))
            steady = settings.require(steady, "The weights exploded: lower the optimizer's learning rate.")
            status = status_where(steady, status, Status.DIVERGED)
        elif levelled:
            if check == "gradient":
                passed[Status.STALLED] = _is_flat(*constant((self.problem, last.state)))
            elif check == "descent":
                passed[Status.SINGULAR] = self._is_resolved(last, value)
                passed[Status.STALLED] = optimizer is None or self._gains_little_more(last, value)
        for failure, holds in passed.items():
            status = short_of(status, holds, failure, f"{self.defaults.name} {_SHORTFALLS[failure]}")
        return last._replace(status=status, objective=value)
