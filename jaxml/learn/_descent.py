"""Running one descent on a space, and verifying how it ended."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxml._descent import loop, optimizers, stopping
from jaxml._descent.loop import Descent, Sampler
from jaxml._descent.preconditioner import Preconditioner, inverse
from jaxml._inputs import settings
from jaxml._runtime.compilation import compiled
from jaxml._runtime.numerics import constant, nonzero, safe_sqrt
from jaxml._runtime.padding import pad_zeros, padded_size
from jaxml._runtime.progress import warn
from jaxml._runtime.status import Status, unless
from jaxml._runtime.tracing import is_traced, namespace, to_host
from jaxml._runtime.types import AnyArray, Flag, Scalar
from jaxml._space.space import Space
from jaxml.learn import _optimum
from jaxml.learn._objective import Defaults, Objective, Stopping
from jaxml.learn._problem import SpaceProblem, as_pytree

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
    return problem.total(weights)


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
class Job:
    """An objective on a space, ready for descents from any start."""

    objective: Objective
    defaults: Defaults
    space: Space
    problem: SpaceProblem
    batch_size: int | None
    sampler: Sampler | None
    key: Array | None
    progress: bool | None
    quiet: bool = False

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

    def descend(
        self,
        weights: optax.Params,
        optimizer: optax.GradientTransformation | None = None,
        max_steps: int | None = None,
        tol: float | None = None,
        callback: Callable[[Descent], object] | None = None,
    ) -> Descent:
        plan = self.objective.stopping(self.batch_size, optimizer is None)
        return loop.minimize(
            self._for_default_optimizer(weights) if optimizer is None else self.problem,
            weights,
            optimizers.BUILT_IN[self.defaults.optimizer] if optimizer is None else optimizers.keyed(optimizer),
            rule_for(plan, optimizer is None, max_steps, tol),
            name=self.defaults.name,
            sampler=self.sampler,
            key=self.key,
            progress=self.progress,
            baseline=plan.baseline,
            searches=optimizers.wants_whole_batch(optimizer),
            quiet=self.quiet,
            callback=callback,
        )

    def differentiable(self, problem: SpaceProblem, descent: Descent, value: Scalar) -> tuple[Descent, Scalar]:
        """The result of a descent on constant data, with the derivative that the optimum of `problem` has."""
        if (smooth := self.objective.smooth_loss(self.space)) is not None:
            problem = dataclasses.replace(problem, step_loss=as_pytree(smooth, "smooth_loss"))
        if (preconditioner := self.objective.preconditioner(self.space)) is not None:
            preconditioner = _padded(constant(preconditioner), problem.coordinates.dimension)
        converged = descent.status == int(Status.CONVERGED)
        weights, value = _optimum.with_derivative(problem, descent.weights, constant(value), preconditioner, converged)
        return descent._replace(weights=weights), value

    def value(self, descent: Descent) -> Scalar:
        """The objective of the finished metric. An eager descent on all the data has it already."""
        known = self.sampler is None and self.problem.coordinates.jitter is None and not is_traced(descent)
        return descent.value if known else to_host(_total(self.problem, descent.weights))

    def _is_resolved(self, descent: Descent, value: Scalar) -> Flag:
        """Whether the descent kept out of the jitter of an exact kernel, which the finished metric does not have."""
        coordinates = self.problem.coordinates
        jitter, scale, lam = to_host((coordinates.jitter, coordinates.scale, self.problem.lam))
        if jitter is None or not (lam is None or is_traced(jitter, scale, lam) or 100 * jitter * scale**2 > lam):
            return True
        if not is_traced(value, descent.value) and value <= (1 + _STALL / 3) * descent.value:
            return True
        as_descended = dataclasses.replace(coordinates, jitter=0 * jitter)
        promised = to_host(_total(dataclasses.replace(self.problem, coordinates=as_descended), descent.weights))
        return _is_not_below((1 + _STALL) * promised, value)

    def _gains_little_more(self, descent: Descent, value: Scalar) -> Flag:
        quiet = dataclasses.replace(self, progress=False, quiet=True, problem=constant(self.problem))
        further = quiet.descend(to_host(constant(descent.weights)))
        return _is_not_below(quiet.value(further), (1 - _STALL) * value)

    def verified(
        self, descent: Descent, first: AnyArray, optimizer: optax.GradientTransformation | None, tol: float | None
    ) -> tuple[Descent, Scalar]:
        """The descent with its final status, and its objective. Levelling off is not yet convergence."""
        check = self.objective.stopping(self.batch_size, optimizer is None).check
        value, status = self.value(descent), descent.status
        passed: dict[Status, Flag] = {}
        if check == "weights" and optimizer is not None and not optimizers.wants_whole_batch(optimizer):
            steady: Flag = _is_steady(first, self.problem.split(descent.weights)[0], descent.steps)
            steady = settings.require(steady, "The weights exploded: lower the optimizer's learning rate.")
            status = unless(steady, Status.DIVERGED, status)
        elif tol != 0 and (is_traced(status) or status == Status.CONVERGED):
            if check == "gradient":
                passed[Status.STALLED] = _is_flat(*constant((self.problem, descent.weights)))
            elif check == "descent":
                passed[Status.SINGULAR] = self._is_resolved(descent, value)
                passed[Status.STALLED] = optimizer is None or self._gains_little_more(descent, value)
        for failure, holds in passed.items():
            failed = (unless(holds, failure) == int(failure)) & (status == int(Status.CONVERGED))
            if not is_traced(failed) and failed:
                warn(f"{self.defaults.name} {_SHORTFALLS[failure]}")
            status = unless(~failed, failure, status)
        return descent._replace(status=status), value
