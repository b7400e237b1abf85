"""The closed form on checked examples, by whichever system is cheapest."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxml import _widths
from jaxml._inputs import settings
from jaxml._model import kernel as _kernel
from jaxml._model.features import KernelColumns, chain
from jaxml._model.result import Fit, shared_fields
from jaxml._ridge import systems
from jaxml._runtime.jit import jit
from jaxml._runtime.limits import require_memory
from jaxml._runtime.numerics import dot, weighted_mean
from jaxml._runtime.padding import trim
from jaxml._runtime.placement import gather_shards, take_rows
from jaxml._runtime.progress import warn
from jaxml._runtime.status import Status, short_of, status_where
from jaxml._runtime.tracing import to_device, to_host, under_transform
from jaxml._runtime.types import AnyArray, Flag, Scalar
from jaxml._space import bases
from jaxml._space import examples as _examples
from jaxml._space.coordinates import Basis
from jaxml._space.examples import Examples, in_one_place, mean_squares, review, rough_scaler, scaled, scaler_of
from jaxml._space.frame import Frame, embedded, frame_of
from jaxml._space.supervision import Supervision
from jaxml.rvml import _conjugate, _solve, _statistics, _targets, _threshold
from jaxml.rvml._result import RVMLFit
from jaxml.rvml._solve import Form
from jaxml.rvml._targets import TargetRule, Targets
from jaxml.rvml._threshold import Probes
from jaxml.typing import Features, Labels, Rows

SOLVERS = (*_solve.SOLVERS, "cg")
# From this size on, "auto" solves a built-in kernel's system by Cholesky.
_CHOLESKY_FROM = 512
NOT_REACHED = 'The conjugate gradients did not converge: raise lam, or pass solver="cholesky".'


def _require_room_for(examples: Examples, basis: Basis | None, targets: int) -> None:
    """For the right-hand sides and the weights, which in a linear fit have a row for each column."""
    n, d = examples.rows, examples.x.shape[1]
    rows = 8 * (min(n, d) if examples.kernel is None else n if basis is None else basis.width(examples.x))
    rows += 2 * d * (examples.kernel is None and d > n)
    job = f"A fit to {targets} classes or targets"
    require_memory(rows * targets * examples.x.dtype.itemsize, job, "Use fewer features or anchors=.")


def check(
    x: Rows,
    y: Labels | None,
    targets: TargetRule,
    solver: str,
    intercept: bool | None = None,
    rank: int | None = None,
    holds_rows_out: bool = True,
    **shared: Any,
) -> tuple[Examples, TargetRule, Form]:
    """The examples, the checked `targets` and the form, with any refusal for size made before the work starts."""
    settings.choice(solver, "solver", SOLVERS)
    settings.choice(intercept, "intercept", (None, False, True))
    if (propagates := _targets.are_propagated(targets)) and holds_rows_out:
        raise ValueError("Propagated targets would leak the held-out labels. Use rvml.fit, or let adapt.fit choose.")
    classes, targets = _targets.read(x, y, targets)
    examples = _examples.check(x, classes, **shared)
    if examples.kernel is None:
        _solve.require_linear_room(examples.rows, examples.x.shape[1], examples.x.dtype)
        if isinstance(targets, str) and targets == "transport":
            _require_room_for(examples, None, examples.x.shape[1])
    if solver == "cg" and examples.anchors is None:
        raise ValueError('solver="cg" is for a kernel with anchors=, or for a linear fit on sparse rows.')
    examples = examples if _targets.are_fixed(targets) else scaled(examples)
    if propagates:
        targets = _targets.propagated(targets, examples, y, shared["unlabeled"], shared["num_classes"])
    else:
        targets, intercept = _targets.check_given(targets, examples, rank is not None or intercept, y is not None)
    form = Form.of(examples.standardize, solver, bool(intercept), rank)
    return examples, targets, form._replace(traced_weights=examples.traced_weights)


def for_kernel(form: Form, kernel: _kernel.Kernel | None, size: int) -> Form:
    """Let "auto" use Cholesky on a large system, but only for built-in kernels, which are known to be semidefinite."""
    definite = isinstance(kernel, _kernel.BuiltInKernel) and kernel.name != _kernel.PRECOMPUTED
    return form._replace(solver="cholesky") if form.solver == "auto" and definite and size >= _CHOLESKY_FROM else form


@jit("form", "large")
def solve_wide(
    scaler: Features,
    x: Array,
    targets: Targets,
    weights: Array,
    lam: Array,
    form: Form,
    large: int,
    probes: Probes | None,
) -> systems.Solution:
    x, v = scaler(x), targets.dense(x.dtype)
    v = v - weighted_mean(v, weights) if form.intercept else v
    solve = functools.partial(systems.solve_rows, x, v, weights, lam, form.solver, True, form.traced_weights, large)
    solution = _threshold.solve_with_probes(solve, probes, weights, centred=True)
    if form.rank is None:
        return solution
    return systems.at_rank(solution, dot(v.T * weights, dot(x, solution.weights)) / weights.sum(), form.rank)


@jit("form")
def solve_exact(
    kernel: _kernel.Kernel,
    scaler: Features,
    x: Array,
    targets: Targets,
    weights: Array,
    lam: Array,
    form: Form,
    probes: Probes | None,
) -> tuple[_kernel.Kernel, Array, systems.Solution]:
    rows = scaler(x)
    if isinstance(kernel, _kernel.BuiltInKernel) and _kernel.lacks_width(kernel):
        gram, gamma = _widths.rbf_with_gamma(rows, weights)
        kernel = _kernel.at_width(kernel, gamma)
    else:
        gram = _kernel.gram(kernel, rows, rows)
    options = form.solver, form.intercept, form.rank, form.traced_weights
    solve = functools.partial(systems.solve_dual, gram, targets.dense(x.dtype), weights, lam, *options)
    return kernel, rows, _threshold.solve_with_probes(solve, probes, weights, form.intercept)


def _in_the_dual(
    examples: Examples, targets: Targets, lam: Scalar, form: Form, probes: Probes | None
) -> tuple[Features, systems.Solution]:
    (x, _, weights), scaler, n = in_one_place(examples), scaler_of(examples), examples.rows
    if examples.kernel is None:
        squares = None if form.standardize else mean_squares(examples, x, weights)
        large = 0 if squares is None else _solve.count_large(squares, n)
        solution = solve_wide(scaler, x, gather_shards(targets), weights, lam, form, large, probes)
        if large and squares is not None:
            _solve.require_resolved(solution.resolved, squares)
        return scaler, solution
    form = for_kernel(form, examples.kernel, n)
    kernel, rows, solution = solve_exact(examples.kernel, scaler, x, gather_shards(targets), weights, lam, form, probes)
    columns = KernelColumns(kernel, trim(rows, n), np.ones((), x.dtype))
    return chain(scaler, columns), solution._replace(weights=trim(solution.weights, n))


def _in_the_primal(
    examples: Examples, basis: Basis, targets: Targets, lam: Scalar, form: Form, probes: Probes | None
) -> tuple[Features, systems.Solution]:
    centred = basis.columns is None and not examples.weighted
    statistics = _statistics.accumulate(
        basis, examples.x, targets, examples.weights, form.standardize, examples.progress, centred
    )
    if examples.scaler is None:
        review(examples, _statistics.deviations(basis, statistics))
    statistics = dataclasses.replace(statistics, _noise=examples.noise)
    probed = None if probes is None else _threshold.probed_rows(probes, examples, targets)
    return _statistics.solve_in(basis, statistics, lam, form, probed)[:2]


def feature_space(examples: Examples, lam: Scalar) -> tuple[Examples, Basis | None]:
    """The examples as the smaller system needs them, and the basis of the primal one. It is None for the dual."""
    if examples.kernel is None and examples.x.shape[1] <= examples.rows:
        return examples, Basis(rough_scaler(examples))  # The pass that sums the products refines the scaler too.
    # The exact RBF's width comes from the distances that its Gram matrix needs anyway.
    examples, is_rbf = scaled(examples), _kernel.is_named(examples.kernel, "rbf")
    if examples.kernel is None or (is_rbf and examples.anchors is None):
        return examples, None
    basis = bases.basis_of(with_width := bases.with_width(examples), lam)
    return examples if is_rbf and basis is None else with_width, basis


def _solved(
    examples: Examples, basis: Basis | None, targets: Targets, lam: Scalar, form: Form, probes: Probes | None
) -> tuple[Features, systems.Solution, Flag]:
    """The feature map, the solution, and whether an iterative solver reached its tolerance."""
    if basis is None:
        return *_in_the_dual(examples, targets, lam, form, probes), True
    if basis.columns is not None:
        # A trace could not fall back on the direct solve, so there "auto" never takes conjugate gradients.
        free = form.solver == "auto" and not under_transform(examples.x, basis, targets, lam)
        if form.solver == "cg" or (free and _conjugate.is_cheaper(examples, basis, targets, lam)):
            solution, reached = _conjugate.solve(examples, basis, targets, lam, form)
            if form.solver == "cg" or reached:
                return chain(basis.scaler, basis.columns), solution, reached
        form = for_kernel(form, examples.kernel, len(basis.columns.anchors))
    return *_in_the_primal(examples, basis, targets, lam, form, probes), True


class Outcome(NamedTuple):
    """A closed form, before it has been judged."""

    frame: Frame
    features: Features
    solution: systems.Solution
    reached: Flag
    z: AnyArray
    """The embeddings of the frame's rows."""
    threshold: AnyArray | None
    """None where the default one serves."""


def outcome(examples: Examples, basis: Basis | None, targets: Targets, lam: Scalar, form: Form) -> Outcome:
    _require_room_for(examples, basis, targets.width)
    probes = _threshold.probes_for(examples, basis, frame := frame_of(examples))
    features, solution, reached = to_host(_solved(examples, basis, targets, lam, form, probes))
    rows = take_rows(examples.x, frame.index)
    z = embedded(rows, features, solution.weights, narrow=solution.residuals is None)
    return Outcome(frame, features, solution, reached, z, _threshold.of(frame, rows, z, basis, solution, probes))


def closed_form(
    examples: Examples, basis: Basis | None, targets: Targets, lam: Scalar, form: Form, made: Flag, valid: Flag = True
) -> RVMLFit:
    """Solve the ridge regression and build the result. `made` says whether the virtual points' solver converged."""
    frame, features, solution, reached, z, threshold = outcome(examples, basis, targets, lam, form)
    status = short_of(_solve.status_of(solution), reached, Status.OUT_OF_STEPS, NOT_REACHED)
    status = status_where(made | (status != int(Status.CONVERGED)), status, Status.OUT_OF_STEPS)
    status = short_of(status, solution.resolved, Status.SINGULAR, _solve.LOST)
    warn_of_rank(form, solution)
    fit = frame.fit(
        features, solution.weights, z, solution.objective, status, lam=lam, valid=valid, cure="lower lam",
        threshold=threshold,
    )  # fmt: skip
    return finished(fit, examples, targets, form.is_plain(examples.kernel is None))


def warn_of_rank(form: Form, solution: systems.Solution) -> None:
    if form.rank is not None and form.rank > solution.weights.shape[1]:
        warn(f"rank is {form.rank}, but the fit has only {solution.weights.shape[1]} dimensions.")


def finished(fit: Fit, known: Supervision, targets: Targets, plain: bool) -> RVMLFit:
    classes = None if known.classes is None or targets.num_classes is None else tuple(known.classes.tolist())
    points = to_device(trim(targets.points, known.rows))
    return RVMLFit(**shared_fields(fit), virtual_points=points, _labels=classes, _plain=plain)
