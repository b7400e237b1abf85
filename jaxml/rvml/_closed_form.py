"""The closed form on checked examples, by whichever system is cheapest."""

import dataclasses
from typing import Any

import numpy as np
from jax import Array

from jaxml import _widths
from jaxml._inputs import labels, settings
from jaxml._model import kernel as _kernel
from jaxml._model.features import KernelColumns, chain
from jaxml._model.result import Fit, shared_fields
from jaxml._ridge import systems
from jaxml._runtime.compilation import compiled
from jaxml._runtime.limits import require_memory
from jaxml._runtime.numerics import dot
from jaxml._runtime.padding import pad_rows, trim
from jaxml._runtime.placement import gather_shards
from jaxml._runtime.progress import warn
from jaxml._runtime.status import Status, short_of, unless
from jaxml._runtime.tracing import is_traced, to_device, to_host
from jaxml._runtime.types import AnyArray, Flag, Scalar
from jaxml._space import examples as _examples
from jaxml._space.coordinates import Basis
from jaxml._space.examples import Examples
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
_LOST = "lam is lost in the rounding of the kernel's values: raise it, standardise x, or use float64."


def _require_room_for(examples: Examples, basis: Basis | None, targets: int) -> None:
    """For the right-hand sides and the weights, which in a linear fit have a row for each column."""
    n, d = examples.x.shape
    rows = 8 * (min(n, d) if examples.given_kernel is None else n if basis is None else basis.width(examples.x))
    rows += 2 * d * (examples.given_kernel is None and d > n)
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
    has_labels = y is not None
    if isinstance(targets, str) and labels.are_flags(y):
        y, targets = None, _targets.of_flags(y, x, targets)
    if (propagates := _targets.are_propagated(targets)) and holds_rows_out:
        raise ValueError("Propagated targets would leak the held-out labels. Use rvml.fit, or let adapt.fit choose.")
    labelled = not propagates and (y is not None or not _targets.are_given(targets))
    examples = _examples.check(x, y, labelled=labelled, **shared)
    if examples.given_kernel is None:
        _solve.require_linear_room(len(examples.x), examples.x.shape[1], examples.x.dtype)
        if isinstance(targets, str) and targets == "transport":
            _require_room_for(examples, None, examples.x.shape[1])
    if solver == "cg" and examples.anchors is None:
        raise ValueError('solver="cg" is for a kernel with anchors=, or for a linear fit on sparse rows.')
    if propagates:
        targets = _targets.propagated(targets, examples, y, shared["unlabeled"], shared["num_classes"])
    else:
        targets, intercept = _targets.check_given(targets, examples, rank is not None or intercept, has_labels)
    return examples, targets, Form.of(examples.standardize, solver, bool(intercept), rank)


def for_kernel(form: Form, kernel: _kernel.Kernel | None, size: int) -> Form:
    """Let "auto" use Cholesky on a large system, but only for built-in kernels, which are known to be semidefinite."""
    definite = isinstance(kernel, _kernel.BuiltInKernel) and kernel.name != _kernel.PRECOMPUTED
    return form._replace(solver="cholesky") if form.solver == "auto" and definite and size >= _CHOLESKY_FROM else form


@compiled(("form",))
def _solve_wide(
    scaler: Features, x: Array, targets: Targets, weights: Array, lam: Array, form: Form, probes: Array | None
) -> systems.Solution:
    x, v = scaler(x), targets.dense(x.dtype)
    v = v - dot(weights, v) / weights.sum() if form.intercept else v
    solution = systems.solve_rows(x, v, weights, lam, form.solver, True, form.traced_weights, probes)
    if form.rank is None:
        return solution
    return systems.at_rank(solution, dot(v.T * weights, dot(x, solution.weights)) / weights.sum(), form.rank)


@compiled(("form",))
def _solve_exact(
    kernel: _kernel.Kernel,
    scaler: Features,
    x: Array,
    targets: Targets,
    weights: Array,
    lam: Array,
    form: Form,
    probes: Array | None,
) -> tuple[_kernel.Kernel, Array, systems.Solution]:
    rows = scaler(x)
    if isinstance(kernel, _kernel.BuiltInKernel) and _kernel.lacks_width(kernel):
        gram, gamma = _widths.rbf_with_gamma(rows, weights)
        kernel = _kernel.at_width(kernel, gamma)
    else:
        gram = _kernel.gram(kernel, rows, rows)
    options = form.solver, form.intercept, form.rank, form.traced_weights, probes
    return kernel, rows, systems.solve_dual(gram, targets.dense(x.dtype), weights, lam, *options)


def _in_the_dual(
    examples: Examples, targets: Targets, lam: Scalar, form: Form, probes: Probes | None
) -> tuple[Features, systems.Solution]:
    (x, _, weights), n = examples.padded(cubic=True), len(examples.x)
    targets, form = pad_rows(gather_shards(targets), len(x)), form._replace(traced_weights=examples.traced_weights)
    centred = form.intercept or examples.given_kernel is None
    probing = None if probes is None else probes.in_the_dual(weights, centred)
    if examples.given_kernel is None:
        solution = _solve_wide(examples.scaler, x, targets, weights, lam, form, probing)
        return examples.scaler, _threshold.at_the_frame(solution, probes, weights, centred)
    # The RBF's width comes from the distances that its Gram matrix needs anyway.
    deferred = _kernel.is_named(examples.given_kernel, "rbf") and examples.anchors is None
    kernel = examples.given_kernel if deferred else examples.kernel
    kernel, rows, solution = _solve_exact(
        kernel, examples.scaler, x, targets, weights, lam, for_kernel(form, kernel, n), probing
    )
    columns = KernelColumns(kernel, trim(rows, n), np.ones((), x.dtype))
    solution = _threshold.at_the_frame(solution, probes, weights, centred)
    return chain(examples.scaler, columns), solution._replace(weights=trim(solution.weights, n))


def _in_the_primal(
    examples: Examples, basis: Basis, targets: Targets, lam: Scalar, form: Form, probes: Probes | None
) -> tuple[Features, systems.Solution]:
    centred = basis.columns is None and examples.weights is None
    statistics = _statistics.accumulate(
        basis, examples.x, targets, examples.weights, form.standardize, examples.progress, centred
    )
    if basis.columns is None:
        examples.scaling.review(_statistics.deviations(basis, statistics))
    statistics = dataclasses.replace(statistics, _noise=examples.scaling.noise)
    probed = None if probes is None else probes.in_the_primal(examples, targets)
    return _statistics.solve_in(basis, statistics, lam, form, probed)[:2]


def _solved(
    examples: Examples, targets: Targets, lam: Scalar, form: Form, probes: Probes | None
) -> tuple[Features, systems.Solution, Flag]:
    """The feature map, the solution, and whether an iterative solver reached its tolerance."""
    n, d = examples.x.shape
    basis = examples.basis if examples.given_kernel is not None else Basis(examples.scaling.rough) if d <= n else None
    _require_room_for(examples, basis, targets.width)
    if basis is None:
        return *_in_the_dual(examples, targets, lam, form, probes), True
    if basis.columns is not None:
        # A trace could not fall back on the direct solve, so there "auto" never takes conjugate gradients.
        free = form.solver == "auto" and not is_traced(examples.x, basis, targets, lam)
        if form.solver == "cg" or (free and _conjugate.is_cheaper(examples, basis, targets, lam)):
            solution, reached = _conjugate.solve(examples, basis, targets, lam, form)
            if form.solver == "cg" or is_traced(reached) or reached:
                return chain(basis.scaler, basis.columns), solution, reached
        form = for_kernel(form, examples.kernel, len(basis.columns.anchors))
    features, solution = _in_the_primal(examples, basis, targets, lam, form, probes)
    return features, solution, True


def closed_form(
    examples: Examples, targets: Targets, lam: Scalar, form: Form, made: Flag = True, valid: Flag = True
) -> RVMLFit:
    """Solve the ridge regression and build the result. `made` says whether the virtual points' solver converged."""
    features, solution, reached = _solved(examples, targets, lam, form, probes := Probes.of(examples))
    solution, reached = to_host((solution, reached))
    status = short_of(_solve.status_of(solution), reached, Status.OUT_OF_STEPS, NOT_REACHED)
    status = short_of(
        unless(made | (status != 0), Status.OUT_OF_STEPS, status), solution.resolved, Status.SINGULAR, _LOST
    )
    warn_of_rank(form, solution)
    z = examples.embedded(features, solution.weights, narrow=solution.residuals is None)
    fit = examples.frame.fit(
        features, solution.weights, z, solution.objective, status, lam=lam, valid=valid, cure="lower lam",
        threshold=_threshold.of(examples, z, solution, probes),
    )  # fmt: skip
    return finished(fit, examples, targets, form)


def threshold(examples: Examples, targets: Targets, lam: Scalar, form: Form) -> AnyArray | None:
    """The closed form's threshold, where it is not the training rows'. It is NaN if there is no solution."""
    if (probes := Probes.of(examples)) is None:
        return None
    features, solution, _ = _solved(examples, targets, lam, form, probes)
    found = _threshold.of(examples, examples.embedded(features, solution.weights, narrow=False), solution, probes)
    return None if found is None else settings.nan_unless(to_host(solution.regular), found)


def warn_of_rank(form: Form, solution: systems.Solution) -> None:
    if form.rank is not None and form.rank > solution.weights.shape[1]:
        warn(f"rank is {form.rank}, but the fit has only {solution.weights.shape[1]} dimensions.")


def finished(fit: Fit, examples: Examples, targets: Targets, form: Form) -> RVMLFit:
    classes = None if examples.labels is None or targets.num_classes is None else examples.labels.classes
    known = None if classes is None else tuple(classes.tolist())
    return RVMLFit(
        **shared_fields(fit),
        virtual_points=None if targets.points is None else to_device(targets.points),
        _labels=known,
        _plain=form.is_plain(examples.given_kernel is None),
    )
