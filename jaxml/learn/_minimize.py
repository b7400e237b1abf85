"""Descent on an operator, for any loss in any space."""

import dataclasses
from collections.abc import Callable

import jax
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxml import regularizers
from jaxml._descent import optimizers
from jaxml._descent.preconditioner import Preconditioner
from jaxml._inputs import arrays, settings
from jaxml._model import stored
from jaxml._model.metric import Metric
from jaxml._model.result import Fit, failed_unless, shared_fields
from jaxml._runtime.driver import Iterate, drive, wrap_callback
from jaxml._runtime.functions import Function, is_exactly
from jaxml._runtime.padding import trim, widened
from jaxml._runtime.pytree import pytree
from jaxml._runtime.status import Status
from jaxml._runtime.tracing import as_jax, constant, is_traced, known_true, to_device, to_host, under_transform
from jaxml._space import starts
from jaxml._space.problem import as_pytree
from jaxml._space.space import Space
from jaxml.learn._batch_loss import BatchLoss, require_room, without_derivative_in
from jaxml.learn._objective import Objective
from jaxml.learn._run import Descent, rule_for
from jaxml.learn._tuple_loss import TupleLoss
from jaxml.typing import Numbers, Regularizer, Rows


@stored.kind("descent_fit", "operator params")
@pytree
class DescentFit(Fit):
    """A `Fit` from `minimize`."""

    steps: Array = dataclasses.field()
    operator: Array
    """Of shape (dimension, rank), on the space's coordinates."""
    params: optax.Params
    """The loss's own parameters, as learned."""


def _as_objective(
    loss: Callable[..., Array] | Objective, space: Space, tuples: Rows | None, tuple_labels: Numbers | Rows | None
) -> Objective:
    if tuples is None:
        if tuple_labels is not None:
            raise ValueError("tuple_labels= needs tuples=.")
        return loss if isinstance(loss, Objective) else BatchLoss(loss)
    if isinstance(loss, Objective):
        raise TypeError("tuples= goes with a plain loss function. An Objective makes its own batches.")
    return TupleLoss(loss, space, tuples, tuple_labels)


def _preconditioner(objective: Objective, space: Space) -> Preconditioner | None:
    """A multiple of the identity is not worth its time in each step."""
    found = objective.preconditioner(space)
    if found is None or known_true(~to_host(found.extra).any()):
        return None
    return dataclasses.replace(found, axes=space._padded(found.axes))


def minimize(
    loss: Callable[..., Array] | Objective,
    space: Space,
    *,
    key: Array | None = None,
    tuples: Rows | None = None,
    tuple_labels: Numbers | Rows | None = None,
    rank: int | None = None,
    params: optax.Params = None,
    lam: ArrayLike | None = None,
    regularizer: Regularizer = regularizers.trace,
    init: Metric | ArrayLike | None = None,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int | None = None,
    max_steps: int | None = None,
    tol: float | None = None,
    callback: Callable[[DescentFit], bool | None] | None = None,
    progress: bool | None = None,
) -> DescentFit:
    """Minimise loss(u T, codes) + lam · regularizer(T) over the operator T, where u are the space's coordinates.

    Every learner that descends takes the arguments from `init` on in the same sense. SCML-Local has no `init`.

    Args:
        loss: `loss(z, codes)` or, with `params`, `loss(z, codes, params)`: one number from a batch's embeddings.
            If the space has `targets`, they stand in for the codes. A batch holds distinct rows in groups of 4
            classmates; weighted rows are drawn by weight, with replacement. Or a `RowLoss`, or another `Objective`.
        space: From `learn.space`.
        key: Needed to draw batches.
        tuples: Pairs, triplets or quadruplets, as row numbers of shape (m, k). A batch is then 1024 of these, and the
            loss gets embeddings of shape (batch, k, rank), with the batch's `tuple_labels` or None.
        tuple_labels: Numbers for each tuple, such as whether a pair is the same.
        rank: The embedding's dimension: by default 128, or the space's if that is less.
        params: Any pytree of floats, learned along with the operator.
        lam: The regulariser's weight. By default there is no penalty.
        regularizer: A function of the operator.
        init: A warm start: any metric on the same inputs, or an operator. By default the principal axes.
        optimizer: An optax optimiser, L-BFGS and SAM included. The default one cuts its rate at each plateau.
        batch_size: Rows a step: by default 256, or all for an optimiser that searches along lines.
        max_steps: By default 5000.
        tol: The relative gain below which descent has levelled off: 0.02 with batches, else 0.001. With 0 it
            runs all `max_steps`, and a derivative is that of those steps. Otherwise it is that of the optimum.
        callback: Called with the fit so far after each chunk of steps, usually 10 or 25. True stops the descent.
        progress: None shows a bar on long jobs that someone watches, True always, False never.

    Returns:
        A `DescentFit`. For a plain `loss` in batches, its `objective` is the mean over 16 of them.

    Examples:
        >>> from jaxml import learn, losses
        >>> x = [[0.0, 0.0], [0.1, 5.0], [1.0, 0.1], [1.1, 4.9]]
        >>> minimize(losses.all_pairs_loss, learn.space(x, [0, 0, 1, 1])).metric.same(x[0], x).tolist()
        [True, True, False, False]
    """
    if not isinstance(space, Space):
        raise TypeError(f"space must come from learn.space(x, y), got {type(space).__name__}.")
    objective = _as_objective(loss, space, tuples, tuple_labels)
    defaults = objective.defaults(space)
    settings.choice(defaults.optimizer, "Defaults.optimizer", optimizers.BUILT_IN)
    weight, valid = (None, True) if lam is None else settings.number(lam, "lam", space.dtype, zero_ok=True)
    valid &= objective.valid if isinstance(objective, TupleLoss) else True
    penalty = Function.of(regularizer, "regularizer")
    if lam is None and not is_exactly(penalty, regularizers.trace):
        raise ValueError("regularizer= needs lam=, its weight.")
    if not optimizers.wants_whole_batch(optimizer) and batch_size is None:
        batch_size = defaults.batch_size
    if batch_size is not None:
        batch_size = settings.count(batch_size, "batch_size", defaults.smallest_batch)
        batch_size = batch_size if batch_size < (defaults.size or len(space)) else None
    if key is not None or batch_size is not None:
        key = settings.random_key(key, "Drawing batches")
    rule = rule_for(objective.stopping(batch_size, optimizer is None), optimizer is None, max_steps, tol)

    if init is None:
        rank, columns = starts.check_rank(rank, defaults.rank, space)
        first = space._admit(objective.start(space, rank, key), "The objective's start")
    else:
        first = starts.warm_start(init, space, rank)
        columns = first.shape[1]
    first = space._padded(to_host(first))
    params = jax.tree.map(lambda leaf: arrays.cast(to_host(jax.numpy.asarray(leaf)), space.dtype), params)
    problem = objective._problem(
        space._coordinates, as_pytree(objective.loss(space, batch_size), "loss"), weight, penalty,
        rows=None if defaults.padded else len(space),
        dimension=space.dimension if penalty.user_supplied else None, has_params=params is not None,
    )  # fmt: skip
    sampler = None if batch_size is None else as_pytree(objective.sampler(space, batch_size), "sampler")
    weights = first if params is None else (first, params)
    problem = to_device(problem)
    descent = Descent(
        objective, defaults, space, problem, batch_size, sampler, key, lambda: _preconditioner(objective, space)
    )
    if rule.tol:  # The derivative of an optimum does not go through the steps.
        descent = dataclasses.replace(descent, problem=constant(problem), sampler=constant(sampler))
        weights = constant(weights)

    def result(last: Iterate) -> DescentFit:
        operator, params = problem.split(to_host(last.state))
        found = widened(trim(operator, space.dimension), columns)
        fit = space._result(found, last.objective, last.status, weight, last.history, last.steps, defaults.threshold)
        fields = shared_fields(failed_unless(valid, Status.BAD_INPUT, fit))
        return DescentFit(**fields, operator=as_jax(to_device(found)), params=to_device(params))

    if isinstance(objective, BatchLoss) and not under_transform(problem, weights):
        require_room(problem, weights, batch_size or len(space), batch_size is not None)
    if callback is not None:
        settings.require_eager("callback=", problem, weights)
    solver = descent.solver(weights, optimizer, rule)
    last = drive(solver, defaults.name, progress, wrap_callback(callback, result), rule.warns_after)
    last = descent.verified(last, first, optimizer, tol != 0 and not known_true(last.status != int(Status.CONVERGED)))
    if rule.tol and is_traced(problem, last):
        last = descent.differentiable(problem, last)
    if isinstance(objective, BatchLoss) and space._weighted and is_traced(space._weights):
        last = without_derivative_in(space._weights, last)
    return result(last)
