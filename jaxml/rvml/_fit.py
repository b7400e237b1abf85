"""RVML's front door."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxml._inputs import settings
from jaxml._model.features import KernelColumns, chain
from jaxml._runtime.blocks import on_every_device
from jaxml._runtime.compilation import compiled
from jaxml._runtime.progress import bar
from jaxml._solvers import training as _training
from jaxml._space import anchors as _anchors
from jaxml._space import coordinates as _coordinates
from jaxml._space import examples as _examples
from jaxml._space.coordinates import Basis
from jaxml._space.examples import Examples
from jaxml.rvml import _descent, _leave_one_out, _solve, _statistics, _targets
from jaxml.rvml._result import RVMLFit
from jaxml.rvml._targets import Targets


def check(x: Any, y: Any, targets: Any, anchors: Any, solver: str, **shared: Any) -> tuple[Examples, Any]:
    """The examples and the checked `targets`, with any refusal for size made before the work starts."""
    settings.choice(solver, "solver", _solve.SOLVERS)
    examples = _examples.check(x, y, labelled=y is not None or not _targets.are_given(targets), **shared)
    _anchors.require_room(examples, anchors)
    if examples.kernel is None:
        _solve.require_linear_room(len(examples.x), examples.x.shape[1], examples.x.dtype)
    return examples, _targets.check_given(targets, examples)


@compiled("solver")
def _solve_exact(
    kernel: Any, scaler: Any, x: Array, targets: Targets, weights: Any, lam: Array, solver: str
) -> tuple[Any, _solve.Solution]:
    v = targets.dense(x.dtype)
    if kernel is None:
        return scaler, _solve.solve_rows(scaler(x), v, weights, lam, solver)
    columns = _anchors.columns_at(kernel, scaler, x)
    return chain(scaler, columns), _solve.solve_dual(columns(columns.anchors), v, weights, lam, solver)


def closed_form(
    examples: Examples,
    targets: Targets,
    columns: KernelColumns | None,
    lam: Any,
    valid: Any,
    solver: str,
    progress: bool | None,
) -> RVMLFit:
    x, weights = examples.x, examples.weights
    if columns is not None or (examples.kernel is None and x.shape[1] <= len(x)):
        basis = (
            Basis(examples.rough_scaler) if columns is None else _coordinates.anchored_basis(examples.scaler, columns)
        )
        statistics = _statistics.accumulate(basis, x, targets, weights, progress)
        features, solution, _ = _statistics.solve_in(basis, statistics, lam, examples.standardize, solver)
    else:
        rows = on_every_device((x, targets, weights))
        features, solution = _solve_exact(examples.kernel, examples.scaler, *rows, lam, solver)
    converged = jnp.asarray(_solve.require_regular(solution.regular) & valid & examples.valid)
    return RVMLFit(
        examples.metric(features, solution.weights), solution.objective, converged, lam, None, targets.points
    )


def fit(
    x: Any,
    y: Any = None,
    *,
    kernel: Callable[..., Array] | None = None,
    targets: Any = "classes",
    lam: ArrayLike | None = None,
    anchors: Any = None,
    solver: str = "lu",
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int | None = None,
    max_steps: int = 20_000,
    tol: float = 1e-6,
    key: Array | None = None,
    standardize: bool | str = "auto",
    features: Callable[..., Array] | None = None,
    sample_weight: Any = None,
    num_classes: int | None = None,
    progress: bool | None = None,
) -> RVMLFit:
    """Learn a metric by ridge regression of each example onto its virtual point.

    The API reference describes the arguments that all learners share.

    Args:
        targets: "classes", "transport", an array with a row for each example, or a function of the
            scaled rows and integer labels, such as a partial of `virtual_points.transport`.
        lam: The ridge's weight. By default the power of ten with the best leave-one-out 1-NN
            accuracy or, with no `y`, squared error.
        solver: "lu", which is `jnp.linalg.solve`, or the faster "cholesky".
        optimizer: Descend to the optimum instead of solving for it, on all rows or `batch_size` a step.
        key: Needed to draw anchors or batches.

    >>> x = jnp.array([[0.0, 0.0], [0.1, 5.0], [1.0, 0.1], [1.1, 4.9]])
    >>> fit(x, ["a", "a", "b", "b"], lam=1e-3).metric.same(x[0], x).tolist()
    [True, True, False, False]
    """
    examples, targets = check(
        x, y, targets, anchors, solver, kernel=kernel, standardize=standardize, features=features,
        sample_weight=sample_weight, num_classes=num_classes,
    )  # fmt: skip
    valid, draws = True, 0
    if lam is not None:
        lam, valid = settings.number(lam, "lam", examples.x.dtype, zero_ok=True)
    plan = None if optimizer is None else _training.schedule(optimizer, max_steps, tol, chunk=100)
    if batch_size is not None and plan is None:
        raise ValueError("batch_size needs optimizer=: the closed form takes no steps. For batches, see fit_stream.")
    if batch_size is not None and settings.count(batch_size, "batch_size") < len(examples.x):
        draws, key = batch_size, settings.random_key(key, "batch_size=")

    with bar("RVML", progress, total=4, unit=" stages") as stages:
        examples = examples.with_width(sampled=anchors is not None)
        points, made = _targets.make(targets, examples)
        stages.update()
        lam = _leave_one_out.choose_lam(examples, points) if lam is None else lam
        stages.update()
        columns = _anchors.choose(examples, anchors, key, lam, progress)
        stages.update()
        if plan is None:
            return closed_form(examples, points, columns, lam, valid & made, solver, progress)
    coordinates = _coordinates.in_basis(examples, columns)
    problem = _descent.Regression(coordinates, points.dense(examples.x.dtype), examples.weights, lam, draws)
    feature_map, weights, value, descent = _descent.descend(problem, plan, key if draws else None, progress)
    converged = descent.converged & (valid & made & examples.valid)
    return RVMLFit(examples.metric(feature_map, weights), value, converged, lam, descent.history, points.points)
