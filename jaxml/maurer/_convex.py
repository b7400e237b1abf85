"""Maurer's problem solved to a certified optimum, and the certificate for any fit."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxml import losses, regularizers
from jaxml._inputs import settings
from jaxml._inputs.arrays import cast_floats
from jaxml._model import kernel as _kernel
from jaxml._model.metric import before_kernel, kernel_columns
from jaxml._runtime.limits import require_memory
from jaxml._runtime.numerics import jittered_cholesky
from jaxml._solvers.pairs import ListedPairs, Pairs
from jaxml._space import anchors as _anchors
from jaxml.maurer import _problem, _semidefinite
from jaxml.maurer._objective import Margin, Terms, check_terms
from jaxml.maurer._problem import MaurerFit


@contextlib.contextmanager
def _in_float64() -> Iterator[None]:
    """A gap near 1e-4 is a difference of sums that float32 cannot resolve. TPUs have no float64."""
    device = jax.devices("cpu")[0] if jax.default_backend() == "tpu" else jax.config.values["jax_default_device"]
    with jax.enable_x64(True), jax.default_device(device):
        yield


def _regularizer_name(terms: Terms) -> str:
    for name in _semidefinite.REGULARIZERS:
        if terms.regularizer.is_exactly(getattr(regularizers, name)) and terms.loss.is_exactly(losses.hinge):
            settings.number(terms.lam, "For a certificate, lam")
            return name
    raise ValueError("A certificate needs losses.hinge and one of the regularizers in jaxml.regularizers.")


def _require_room(pairs: Pairs, dimension: int) -> None:
    tables = len(pairs) * (dimension if isinstance(pairs, ListedPairs) else len(pairs))
    job = f"The convex problem on {len(pairs)} rows in {dimension} dimensions"
    require_memory(8 * 10 * tables, job, "Use fewer rows or anchors=, or descend with maurer.fit_pairs.")


def _program(points: Array, pairs: Pairs, terms: Terms) -> _semidefinite.Program:
    if isinstance(pairs, ListedPairs):
        rows, same, weights = points[pairs.left] - points[pairs.right], pairs.same, pairs.weights
    else:
        rows, (same, weights) = points - points.mean(axis=0), pairs.points.against(pairs.points)
    slopes = jnp.where(same, 1 / terms.margin[0], -1 / terms.margin[1])
    return _semidefinite.Program(rows, weights, slopes, terms.strength, _regularizer_name(terms))


def _limits(tol: float, max_steps: int) -> tuple[float, int]:
    return float(settings.number(tol, "tol")[0]), settings.count(max_steps, "max_steps")


def solve_convex(
    xa: Any,
    xb: Any,
    same: Any,
    *,
    kernel: Callable[..., Array] | None = None,
    lam: ArrayLike = 0.005,
    margin: Margin = 1.0,
    regularizer: Callable[[Array], Array] = regularizers.gram_norm,
    method: str = "lbfgs",
    tol: float = 1e-4,
    max_steps: int = 20_000,
    anchors: Any = None,
    key: Array | None = None,
    standardize: bool | str = "auto",
    rescale: bool = True,
    features: Callable[..., Array] | None = None,
    sample_weight: Any = None,
    progress: bool | None = None,
) -> MaurerFit:
    """Minimise the objective of `fit_pairs` over all positive semidefinite M, until `gap <= tol * objective`.

    `gap` is a proven bound on the distance from the global optimum. `method` is "lbfgs", on a factor
    of M, or the slower "projection", which steps on M and takes its square root. The work is done in
    float64, and the result is rounded to the input's type. `key` is needed only to draw anchors.

    >>> fit = solve_convex([[0.0, 0.0], [0.0, 0.0]], [[0.1, 5.0], [1.0, 0.1]], [True, False])
    >>> bool(fit.gap <= 1e-4 * fit.objective)
    True
    """
    settings.not_traced("solve_convex", xa, xb, same, lam, margin, sample_weight)
    settings.choice(method, "method", _semidefinite.METHODS)
    tol, max_steps = _limits(tol, max_steps)
    examples, pairs = _problem.from_pairs(
        xa, xb, same, sample_weight, kernel=kernel, standardize=standardize, features=features
    )
    dtype = examples.x.dtype
    _anchors.require_room(examples, anchors)
    if anchors is None:
        _require_room(pairs, examples.x.shape[1] if kernel is None else len(examples.x))
    with _in_float64():
        terms, _ = check_terms(lam, len(pairs), margin, losses.hinge, regularizer, np.float64)
        _regularizer_name(terms)
        x, weights, pairs = cast_floats((examples.x, examples.weights, pairs), np.float64)
        precise = dataclasses.replace(examples, x=x, weights=weights)
        coordinates = _problem.coordinates_for(precise, terms, anchors, rescale, key, progress)
        _require_room(pairs, coordinates.dimension)
        found = _semidefinite.solve(_program(coordinates.at(), pairs, terms), method, tol, max_steps, progress)
        feature_map, weights, objective = cast_floats(
            _problem.finish(_problem.PairProblem(coordinates, pairs, terms), found.operator), np.float64
        )
    gap = max(objective - found.lower_bound, 0.0)
    converged = gap <= tol * objective
    if not converged:
        message = f"solve_convex stopped at a relative gap of {gap / objective:.1e}: raise max_steps or tol."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    result = (feature_map, weights, objective, converged, found.history, np.int32(found.steps), terms, gap)
    feature_map, weights, objective, converged, history, steps, terms, gap = jax.device_put(cast_floats(result, dtype))
    return MaurerFit(
        examples.metric(feature_map, weights, 1.0), objective, converged, terms.lam, history, steps, terms, gap
    )


def certify(
    fit: MaurerFit,
    *data: Any,
    sample_weight: Any = None,
    tol: float = 1e-4,
    max_steps: int = 20_000,
    progress: bool | None = None,
) -> MaurerFit:
    """`fit` with its `gap` filled in. `data` is what it was fitted on: `x, y` or `xa, xb, same`.

    The optimum is over every rank and the exact kernel, and is found to within `tol`. That costs a
    `solve_convex`, and from labels it holds an n × n table.

    >>> from jaxml import maurer
    >>> data = [[0.0, 0.0], [0.1, 5.0], [1.0, 0.1], [1.1, 4.9]], [0, 0, 1, 1]
    >>> bool(certify(maurer.fit(*data, key=jax.random.key(0)), *data).gap < 1e-3)
    True
    """
    x, pairs = _problem.revisit(fit, data, sample_weight)
    name, limits = _regularizer_name(fit._terms), _limits(tol, max_steps)
    columns, inputs = kernel_columns(fit.metric), np.asarray(before_kernel(fit.metric, x), np.float64)
    _require_room(pairs, inputs.shape[1] if columns is None else len(inputs))
    z, singular_values = fit.metric(x), fit.metric.spectrum().singular_values
    with _in_float64():
        z, singular_values, columns, pairs, terms = jax.device_put(
            cast_floats((z, singular_values, columns, pairs, fit._terms), np.float64)
        )
        points = jnp.asarray(inputs)
        if columns is not None:
            # The jitter only enlarges the space, so the bound stays a bound.
            points, _ = jittered_cholesky(columns.scale * _kernel.gram(columns.kernel, points, points))
        penalty = terms.strength * getattr(regularizers, name)(jnp.diag(singular_values))
        objective = float(pairs.mean(terms, z) + penalty)
        bound = _semidefinite.solve(_program(points, pairs, terms), "lbfgs", *limits, progress).lower_bound
    objective, gap = jax.device_put(cast_floats((objective, max(objective - bound, 0.0)), fit.metric.weights.dtype))
    return dataclasses.replace(fit, objective=objective, gap=gap)
