"""Maurer's problem solved to a certified optimum, and the certificate for any fit."""

import contextlib
import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxml import losses, regularizers
from jaxml._inputs import settings
from jaxml._inputs.arrays import cast_floats
from jaxml._model.features import Chain
from jaxml._model.result import shared_fields
from jaxml._model.training_rows import before_kernel, kernel_columns
from jaxml._pairs.sets import LabelledPairs, ListedPairs, TrainingPairs, all_pairs
from jaxml._papers import maurer as paper
from jaxml._runtime.driver import drive
from jaxml._runtime.functions import is_exactly
from jaxml._runtime.jit import jit
from jaxml._runtime.limits import require_memory
from jaxml._runtime.progress import warn
from jaxml._runtime.status import Status
from jaxml._runtime.tracing import to_device, to_host
from jaxml._runtime.versions import enable_x64
from jaxml._space import coordinates
from jaxml.maurer import _descent, _problem, _semidefinite, _state
from jaxml.maurer._objective import Terms, check_terms
from jaxml.maurer._pair_objective import RESUMING_RATE, THRESHOLD
from jaxml.maurer._problem import MaurerFit
from jaxml.typing import Anchors, Features, Kernel, Label, Labels, Margin, Numbers, Regularizer, Rows


@contextlib.contextmanager
def _in_float64() -> Iterator[None]:
    """Compute in float64, since float32 cannot resolve a gap near 1e-4. TPUs lack float64, so the CPU stands in."""
    device = jax.devices("cpu")[0] if jax.default_backend() == "tpu" else jax.config.values["jax_default_device"]
    with enable_x64(), jax.default_device(device):
        yield


def _regularizer_name(terms: Terms) -> str:
    for name in _semidefinite.REGULARIZERS:
        if is_exactly(terms.regularizer, getattr(regularizers, name)) and is_exactly(terms.loss, losses.hinge):
            settings.number(terms.lam, "For a certificate, lam")
            return name
    raise ValueError("A certificate needs losses.hinge and one of the regularizers in jaxml.regularizers.")


def _require_room(pairs: TrainingPairs, dimension: int) -> None:
    tables = len(pairs) * (dimension if isinstance(pairs, ListedPairs) else len(pairs))
    job = f"The convex problem on {len(pairs)} rows in {dimension} dimensions"
    way_out = "Use fewer rows or anchors=, or descend with maurer.fit_pairs."
    for on_host in (True, False):  # The tables are made on the host, and solved on the device.
        require_memory(8 * 10 * tables, job, way_out, on_host)


@jit()
def _table(pairs: LabelledPairs) -> tuple[Array, Array]:
    return (points := all_pairs(pairs)).against(points)


@jit()
def _objective(singular_values: Array, z: Array, pairs: TrainingPairs, terms: Terms) -> Array:
    return paper.objective(jnp.diag(singular_values), z, pairs, terms)


def _program(points: np.ndarray, pairs: TrainingPairs, terms: Terms) -> _semidefinite.Program:
    if isinstance(pairs, ListedPairs):
        rows, same, weights = points[pairs.left] - points[pairs.right], pairs.same, pairs.weights
    else:
        rows, (same, weights) = points - points.mean(axis=0), to_host(_table(pairs))
    slopes = np.where(same, 1 / terms.margin[0], -1 / terms.margin[1])
    return _semidefinite.Program(rows, weights, slopes, terms, _regularizer_name(terms))


def _limits(tol: float, max_steps: int) -> tuple[float, int]:
    return float(settings.number(tol, "tol")[0]), settings.count(max_steps, "max_steps")


def solve_convex(
    xa: Rows,
    xb: Rows,
    same: Labels,
    *,
    kernel: Kernel | None = None,
    lam: ArrayLike = 0.005,
    margin: Margin = 1.0,
    regularizer: Regularizer = regularizers.gram_norm,
    method: str = "lbfgs",
    tol: float = 1e-4,
    max_steps: int = 20_000,
    anchors: Anchors | None = None,
    key: Array | None = None,
    standardize: bool | str = "auto",
    rescale: bool = True,
    features: Features | None = None,
    sample_weight: Numbers | None = None,
    progress: bool | None = None,
) -> MaurerFit:
    """Minimise the objective of `fit_pairs` over all positive semidefinite M, until `gap <= tol * objective`.

    The work is done in float64, and the result is rounded to the input's type. The arguments not listed here are those
    of `fit_pairs`.

    Args:
        method: "lbfgs" runs L-BFGS on a factor of M. The slower "projection" takes projected gradient steps on M
            itself, and then takes its square root.
        tol: The solver stops once the duality gap is at most this share of the objective.
        max_steps: The solver gives up with a warning after this many steps, rounded up to a multiple of 100.
        key: A random key is needed only to draw anchors.

    Returns:
        A `MaurerFit` whose `gap` is a proven bound on its distance from the global optimum.

    Examples:
        >>> fit = solve_convex([[0.0, 0.0], [0.0, 0.0]], [[0.1, 5.0], [1.0, 0.1]], [True, False])
        >>> bool(fit.gap <= 1e-4 * fit.objective)
        True

    References:
        Maurer, Learning Similarity with Operator-valued Large-margin Classifiers, JMLR 9, 2008.
    """
    settings.require_eager("solve_convex", xa, xb, same, lam, margin, sample_weight)
    settings.choice(method, "method", _semidefinite.METHODS)
    tol, max_steps = _limits(tol, max_steps)
    examples, pairs = _problem.from_pairs(
        xa, xb, same, sample_weight, kernel=kernel, anchors=anchors, key=key, standardize=standardize,
        features=features, progress=progress,
    )  # fmt: skip
    if anchors is None:
        _require_room(pairs, examples.x.shape[1] if kernel is None else examples.rows)
    with _in_float64():
        terms, _ = check_terms(lam, len(pairs), margin, losses.hinge, regularizer, np.float64)
        _regularizer_name(terms)
        x, weights, pairs = cast_floats((examples.x, examples.weights, pairs), np.float64)
        space = _descent.space_for(dataclasses.replace(examples, x=x, weights=weights, dtype=x.dtype), terms, rescale)
        _require_room(pairs, space.dimension)
        program = _program(np.asarray(space.coordinates()), pairs, terms)
        found = drive(_semidefinite.solve(program, method, tol, max_steps), "convex", progress)
        operator, gap = found.state.operator, max(found.objective - found.state.lower_bound, 0.0)
        if found.status != Status.CONVERGED:
            warn(f"solve_convex stopped at a relative gap of {gap / found.objective:.1e}: raise max_steps or tol.")
        fit = space.fit(
            operator, found.objective, status=found.status, lam=terms.lam, history=found.history, steps=found.steps,
            threshold=THRESHOLD,
        )  # fmt: skip
        state = _state.in_space(space, fit.metric, operator, np.asarray(found.steps, np.int32), terms, RESUMING_RATE)
        result = MaurerFit(**shared_fields(fit), _terms=terms, gap=gap, state=state)  # type: ignore[arg-type]
        result = cast_floats(result, examples.x.dtype)
    return to_device(result)


def certify(
    fit: MaurerFit,
    *data: Rows | Labels,
    sample_weight: Numbers | None = None,
    unlabeled: Label | None = None,
    tol: float = 1e-4,
    max_steps: int = 20_000,
    progress: bool | None = None,
) -> MaurerFit:
    """Bound how far the objective of `fit` is above the global optimum, taken over every rank with the exact kernel.

    This costs as much as `solve_convex`. With labels instead of listed pairs, it holds an n × n matrix in memory.

    Args:
        fit: The result to certify must have used the hinge loss and a built-in regulariser.
        *data: Pass the training data, as `x, y` or `xa, xb, same`.
        sample_weight: Pass the same weights that the fit was given.
        unlabeled: Rows with this value in `y` are left out. Pass the value that the fit was given.
        tol: The optimum is found to this relative accuracy.
        max_steps: This limits the convex solver's steps. If it stops early, the gap is still valid but looser.

    Returns:
        `fit` with its `gap` filled in.

    Examples:
        >>> from jaxml import maurer
        >>> data = [[0.0, 0.0], [0.1, 5.0], [1.0, 0.1], [1.1, 4.9]], [0, 0, 1, 1]
        >>> bool(certify(maurer.fit(*data, key=jax.random.key(0)), *data).gap < 1e-3)
        True
    """
    x, pairs = _problem.revisit(fit, data, sample_weight, unlabeled)
    _regularizer_name(fit._terms)
    limits = _limits(tol, max_steps)
    columns, inputs = kernel_columns(fit.metric), np.asarray(before_kernel(fit.metric, x), np.float64)
    _require_room(pairs, inputs.shape[1] if columns is None else len(inputs))
    z, singular_values = fit.metric(x), fit.metric.spectrum().singular_values
    with _in_float64():
        z, singular_values, columns, pairs, terms = cast_floats((z, singular_values, columns, pairs, fit._terms), float)
        points = inputs
        if columns is not None:
            # The jitter only enlarges the space, so the bound stays a bound.
            exact = coordinates.exact(columns.kernel, Chain(()), inputs, np.ones(len(inputs), bool))
            points = np.sqrt(columns.scale) * np.asarray(exact.rows)
        objective = float(_objective(singular_values, z, pairs, terms))
        solver = _semidefinite.solve(_program(points, pairs, terms), "lbfgs", *limits)
        bound = drive(solver, "convex", progress).state.lower_bound
    objective, gap = jax.device_put(cast_floats((objective, max(objective - bound, 0.0)), fit.metric.weights.dtype))
    return dataclasses.replace(fit, objective=objective, gap=gap)
