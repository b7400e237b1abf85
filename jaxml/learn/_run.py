"""Running one descent on a space, and verifying how it ended."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxml._descent import loop, optimizers, stopping
from jaxml._descent.loop import Sampler
from jaxml._descent.preconditioner import Preconditioner, inverse
from jaxml._inputs import settings
from jaxml._runtime.compilation import compiled
from jaxml._runtime.driver import Iterate, Solver, drive
from jaxml._runtime.numerics import constant, nonzero, safe_sqrt
from jaxml._runtime.padding import pad_zeros, padded_size
from jaxml._runtime.status import Status, short_of, unless
from jaxml._runtime.tracing import is_traced, known_true, namespace, to_host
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


@compiled(("by_norm",), portable=True)
def _step_sizes(weights: optax.Params, counts: optax.Params, rate: Array, by_norm: bool) -> optax.Params:
    """Adam moves every entry by about its rate, and NovoGrad the whole array."""

    def size(array: Array, count: Array) -> Array:
        return rate * nonzero(safe_sqrt((array**2).sum() / (1 if by_norm else count)))

    return jax.tree.map(size, weights, counts)


@compiled(portable=True)
def _as_the_optimizer_sees(preconditioner: Preconditioner, operator: Array) -> AnyArray:
    return inverse(preconditioner)(operator)


def _padded(preconditioner: Preconditioner, size: int) -> Preconditioner:
    """With axes of zeros, for the padded coordinates of an exact kernel."""
    if len(preconditioner.axes) == size:
        return preconditioner
    count = min(padded_size(len(preconditioner.extra)), size)
    axes, extra = pad_zeros((pad_zeros(preconditioner.axes, size).T, preconditioner.extra), count)
    return Preconditioner(axes.T, extra, preconditioner.rest)


@compiled(portable=True)
def _is_steady(first: Array, last: Array, steps: Array) -> Array:
    return (last**2).mean() ** 0.5 <= 2 * steps * (first**2).mean() ** 0.5 + 1


@compiled()
def _total(problem: SpaceProblem, weights: optax.Params) -> Array:
    return dataclasses.replace(problem, as_served=True).loss(weights, None)


@compiled()
def _is_flat(problem: SpaceProblem, weights: optax.Params) -> Array:
    slope = jax.grad(lambda at: problem.loss(at, None))
    last, first = (optax.tree.norm(slope(at)) for at in (weights, jax.tree.map(jnp.zeros_like, weights)))
    return last <= _GRADIENT_SHARE * first


def _is_not_below(value: Scalar, limit: Scalar) -> Flag:
    return namespace(value, limit).logical_not(value < limit)


def rule_for(plan: Stopping, default_optimizer: bool, max_steps: int | None, tol: float | None) -> stopping.Rule:
    limits = plan.max_steps if max_steps is None else max_steps, plan.tol if tol is None else tol
    rule = stopping.rule(default_optimizer, *limits, settings.count(plan.interval, "interval"), plan.strict)
    return rule._replace(enough=rule.tol * plan.stop_near_zero)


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

    def _for_default_optimizer(self, weights: optax.Params) -> SpaceProblem:
        """With the preconditioner, and steps in proportion to the weights."""
        problem, preconditioner = self.problem, self.objective.preconditioner(self.space)
        operator, params = problem.split(weights)
        counts = self.space.dimension * operator.shape[1], jax.tree.map(np.size, params)
        if preconditioner is not None:
            preconditioner = _padded(preconditioner, len(operator))
        seen = operator if preconditioner is None else _as_the_optimizer_sees(preconditioner, operator), params
        sizes = _step_sizes(seen, counts, self.defaults.rate, self.defaults.optimizer == "novograd")
        sizes = sizes if problem.has_params else sizes[0]
        return dataclasses.replace(problem, preconditioner=preconditioner, step_sizes=sizes)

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
        if (preconditioner := self.objective.preconditioner(self.space)) is not None:
            preconditioner = _padded(constant(preconditioner), problem.coordinates.dimension)
        converged, value = last.status == int(Status.CONVERGED), constant(last.objective)
        weights, value = _optimum.with_derivative(problem, last.state, value, preconditioner, converged)
        return last._replace(state=weights, objective=value)

    def _value(self, last: Iterate) -> Scalar:
        """The objective of the finished metric. An eager descent on all the data has it already."""
        known = self.sampler is None and self.problem.coordinates.jitter is None and not is_traced(last)
        return last.objective if known else to_host(_total(self.problem, last.state))

    def _is_resolved(self, last: Iterate, value: Scalar) -> Flag:
        """Whether the descent kept out of the jitter of an exact kernel, which the finished metric does not have."""
        coordinates = self.problem.coordinates
        jitter, scale, lam = to_host((coordinates.jitter, coordinates.scale, self.problem.lam))
        if jitter is None or (lam is not None and known_true(100 * jitter * scale**2 <= lam)):
            return True
        if known_true(value <= (1 + _STALL / 3) * to_host(last.objective)):
            return True
        as_descended = dataclasses.replace(coordinates, jitter=0 * jitter)
        promised = to_host(_total(dataclasses.replace(self.problem, coordinates=as_descended), last.state))
        return _is_not_below((1 + _STALL) * promised, value)

    def _gains_little_more(self, last: Iterate, value: Scalar) -> Flag:
        again = dataclasses.replace(self, problem=constant(self.problem))
        rule = rule_for(self.objective.stopping(self.batch_size, True), True, None, None)
        further = drive(again.solver(to_host(constant(last.state)), None, rule), self.defaults.name, False)
        return _is_not_below(again._value(further), (1 - _STALL) * value)

    def verified(
        self, last: Iterate, first: AnyArray, optimizer: optax.GradientTransformation | None, tol: float | None
    ) -> Iterate:
        """The last iterate with its final status and objective. Levelling off is not yet convergence."""
        check = self.objective.stopping(self.batch_size, optimizer is None).check
        value, status = self._value(last), last.status
        passed: dict[Status, Flag] = {}
        if check == "weights" and optimizer is not None and not optimizers.wants_whole_batch(optimizer):
            steady: Flag = _is_steady(first, self.problem.split(last.state)[0], last.steps)
            steady = settings.require(steady, "The weights exploded: lower the optimizer's learning rate.")
            status = unless(steady, Status.DIVERGED, status)
        elif tol != 0 and not known_true(status != int(Status.CONVERGED)):
            if check == "gradient":
                passed[Status.STALLED] = _is_flat(*constant((self.problem, last.state)))
            elif check == "descent":
                passed[Status.SINGULAR] = self._is_resolved(last, value)
                passed[Status.STALLED] = optimizer is None or self._gains_little_more(last, value)
        for failure, holds in passed.items():
            status = short_of(status, holds, failure, f"{self.defaults.name} {_SHORTFALLS[failure]}")
        return last._replace(status=status, objective=value)
