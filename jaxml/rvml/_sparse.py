"""The linear closed form on sparse rows, by conjugate gradients. Their means are removed inside each product."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.scipy.sparse.linalg import cg
from jax.typing import ArrayLike

from jaxml._inputs import arrays, settings, sparse
from jaxml._inputs.sparse import SparseRows
from jaxml._model.features import Chain, Shift, Standardize, chain
from jaxml._papers import rvml as paper
from jaxml._ridge import systems
from jaxml._runtime.jit import jit
from jaxml._runtime.limits import require_memory
from jaxml._runtime.numerics import dot, nonzero, safe_sqrt
from jaxml._runtime.placement import gather_shards, take_rows
from jaxml._runtime.status import Status, short_of, status_where
from jaxml._runtime.tracing import constant, to_host
from jaxml._runtime.types import AnyArray, Scalar
from jaxml._space import supervision
from jaxml._space.frame import of_rows
from jaxml._space.scaling import needs_spans, shared_deviation
from jaxml._space.supervision import Supervision
from jaxml._space.thresholds import midway
from jaxml.rvml import _closed_form, _leave_one_out, _targets, _threshold
from jaxml.rvml._result import RVMLFit
from jaxml.rvml._solve import Form
from jaxml.rvml._targets import TargetRule, Targets
from jaxml.typing import Labels, Rows

_TOLERANCES = {"float32": 1e-4, "float64": 1e-9}
_MOST_ITERATIONS = 2000
# Rounding leaves the true residual above the one that the iteration keeps.
_SLACK = 30


def serves(x: Rows, targets: TargetRule, lam: ArrayLike | None, solver: str) -> bool:
    """Whether a linear closed form is to keep these rows sparse."""
    wanted = sparse.is_sparse(x) if solver == "cg" else solver == "auto" and sparse.is_large(x)
    return wanted and _targets.are_fixed(targets) and (lam is None or settings.optional_weight(lam, "lam") is not None)


@jit("standardize")
def _scaler(columns: Any, shares: Array, standardize: bool | str) -> tuple[Standardize, Array]:
    """The scaler that dense rows would get, except that it drops a constant column, and the variances after it."""

    def total(values: Array) -> Array:
        return type(columns)((values, columns.indices, columns.indptr), shape=columns.shape) @ shares

    mean = total(columns.data)
    column_of = jnp.repeat(jnp.arange(len(mean)), jnp.diff(columns.indptr), total_repeat_length=columns.nse)
    absent = jnp.maximum(1 - total(jnp.ones_like(columns.data)), 0) * (jnp.diff(columns.indptr) < len(shares))
    variance = total((columns.data - mean[column_of]) ** 2) + absent * mean**2
    varies = safe_sqrt(variance) > 16 * jnp.finfo(mean.dtype).eps * abs(mean)
    unit = safe_sqrt(variance) * varies
    if needs_spans(standardize, len(mean)):
        sharing, shared = shared_deviation(unit, _spans(columns, column_of, shares > 0))
        unit = jnp.where(sharing, shared, unit)
    scale = varies / (3 * nonzero(unit) if standardize else 1)
    return Standardize(mean, scale.astype(mean.dtype)), variance * scale**2


def _spans(columns: Any, column_of: Array, counted: Array) -> Array:
    """Each column's largest value less its least, over the `counted` rows. An entry that is not stored is 0."""
    stored = counted[columns.indices] & (jnp.arange(columns.nse) < columns.indptr[-1])
    by_column = {"segment_ids": column_of, "num_segments": columns.shape[0], "indices_are_sorted": True}
    floor = jnp.where(jax.ops.segment_sum(stored.astype(jnp.int32), **by_column) < counted.sum(), 0, -jnp.inf)
    above, below = (
        jnp.maximum(jax.ops.segment_max(jnp.where(stored, values, -jnp.inf), **by_column), floor)
        for values in constant((columns.data, -columns.data))
    )
    return above + below


@jit("form", "probed")
def _solve(
    x: tuple[Any, Any], scaler: Standardize, variance: Array, targets: Targets, shares: Array, lam: Array, form: Form,
    probed: bool,
) -> tuple[systems.Solution, AnyArray]:  # fmt: skip
    """The solution, which is `regular` if the iteration converged, and the rows' embeddings.

    If it is `probed`, one more target, of random signs that copies share, gives the rows' mean leverage h. The
    solution's `probed` is then 1 - h.
    """
    given, scale, weights = targets.dense(shares.dtype), scaler.scale[:, None], shares[:, None]
    v, tol = given - dot(shares, given), _TOLERANCES[shares.dtype.name]
    signs = (
        _threshold.signs(x[0] @ (scaler.scale * _threshold.multipliers(len(scale), shares.dtype))) if probed else None
    )
    both = v if signs is None else jnp.column_stack([v, signs - dot(shares, signs)])

    def embed(operator: Array) -> Array:
        z = x[0] @ (scale * operator)
        return z - dot(shares, z)

    def pull_back(z: Array) -> Array:
        """The transpose of `embed`."""
        return scale * (x[1] @ (z - weights * z.sum(axis=0)))

    # The primal unknowns are in units that give every column the same curvature.
    units, root = constant(1 / jnp.sqrt(variance + lam))[:, None], safe_sqrt(weights)

    def by_iteration(system: Callable[[Array], Array], right: Array, units: Scalar = 1) -> tuple[Array, Array]:
        def in_units(u: Array) -> Array:
            return system(u * units) * units

        found = cg(in_units, right := right * units, tol=tol, maxiter=_MOST_ITERATIONS)[0]
        missed, wanted = map(optax.tree.norm, constant((in_units(found) - right, right)))
        return units * found, missed <= _SLACK * tol * wanted

    if wide := len(variance) > len(shares) and not form.traced_weights:
        found, reached = paper.kernel_solution(
            lambda a: root * embed(pull_back(root * a)), root * both, lam, 1, by_iteration
        )
    else:
        solve = functools.partial(by_iteration, units=units)
        found, reached = paper.primal_solution(
            lambda u: pull_back(weights * embed(u)), pull_back(weights * both), lam, solve
        )
    z = embed(operator := pull_back(root * found) if wide else found)
    residuals = lam * found / nonzero(root) if wide else both - z  # The first form keeps the digits of a close fit.
    operator, z = operator[:, : v.shape[1]], z[:, : v.shape[1]]
    objective = paper.objective(operator, z - (v if form.intercept else given), shares, lam)
    solution = systems.Solution(operator, objective, reached, jnp.isfinite(variance).all() & jnp.isfinite(z).all())
    if signs is not None:
        solution = solution._replace(residuals=residuals[:, :-1], probed=dot(shares * signs, residuals[:, -1]))
    if form.rank is None:
        return solution, z
    turned = systems.at_rank(solution._replace(weights=jnp.vstack([operator, z])), dot((weights * v).T, z), form.rank)
    return turned._replace(weights=turned.weights[: len(operator)]), turned.weights[len(operator) :]


def _with_equal_products(rows: Any, scaler: Standardize) -> np.ndarray:
    """Dense rows with the inner products of the scaled sparse ones, and no more columns than rows."""
    from scipy.linalg.lapack import dpstrf

    scaled, mean = rows.astype(float).multiply(scaler.scale).tocsr(), (scaler.mean * scaler.scale).astype(float)
    if rows.shape[1] <= rows.shape[0]:
        return scaled.toarray() - mean
    along = scaled @ mean
    factor, order, rank, _ = dpstrf((scaled @ scaled.T).toarray() - along - along[:, None] + mean @ mean, lower=1)
    return np.tril(factor)[np.argsort(order), : max(rank, 1)] * bool(rank)


@jit()
def _spare(x: tuple[Any, Any], scaler: Standardize, codes: Array, shares: Array, lam: Array) -> Array:
    """1 less each row's leverage, with its copies'. It is for a few rows, on which one probe would be too noisy."""

    def products(row: Array) -> Array:
        found = x[0] @ (scaler.scale**2 * (x[1] @ (row - shares)))
        return found - dot(shares, found)

    marks, root = x[0] @ (scaler.scale * _threshold.multipliers(len(scaler.scale), shares.dtype)), safe_sqrt(shares)
    copies = (marks[:, None] == marks) & (codes[:, None] == codes)
    gram = root[:, None] * jax.lax.map(products, jnp.eye(len(shares), dtype=shares.dtype)) * root
    centred = root[:, None] * (copies - dot(shares, copies))
    return lam * systems.solve_system(gram, centred, lam, "lu", shares)[0].diagonal() / nonzero(root)


def _default_lam(known: Supervision, rows: SparseRows, scaler: Standardize, targets: Targets, form: Form) -> AnyArray:
    settings.require_eager("The default lam on sparse rows", rows, scaler, targets)

    def as_dense(index: AnyArray) -> np.ndarray:
        return _with_equal_products(rows[index].matrix, to_host(scaler))

    return _leave_one_out.choose_sparse_lam(known, rows.shape[1], as_dense, targets, form.intercept)


def fit(
    x: Rows,
    y: Labels | None,
    rule: TargetRule,
    lam: ArrayLike | None,
    intercept: bool | None,
    rank: int | None,
    standardize: bool | str,
    **shared: Any,
) -> RVMLFit:
    settings.choice(standardize, "standardize", ("auto", True, False))
    settings.choice(intercept, "intercept", (None, False, True))
    (classes, rule), raw = _targets.read(x, y, rule), sparse.rows(x)
    known = supervision.check(raw, classes, **shared)
    rule, intercept = _targets.check_given(rule, known, rank is not None or intercept, y is not None)
    form = Form.of(standardize, "cg", intercept, rank)._replace(traced_weights=known.traced_weights)
    targets, dtype = gather_shards(_targets.fixed(rule, known)), known.dtype
    rows, offset = sparse.without_offsets(raw if known.kept is None else raw[known.kept])
    (n, d), job = rows.shape, f"A fit of {rows.shape[1]} sparse columns to {targets.width} classes or targets"
    require_memory(6 * (n + d) * targets.width * dtype.itemsize, job, "Use fewer columns.")
    both_ways, weights = rows.both_ways(dtype), np.ones(n, dtype) if known.weights is None else known.weights
    scaler, variance = _scaler(both_ways[1], shares := weights / weights.sum(), form.standardize)
    valid = settings.require(arrays.all_finite(variance), "x is so large that its squares overflow: rescale it.")
    lam = _default_lam(known, rows, scaler, targets, form) if lam is None else lam
    lam, valid_lam = settings.number(lam, "lam", dtype, zero_ok=True)
    probed = known.codes is not None and _threshold.has_few_rows(n, d)
    solution, z = to_host(_solve(both_ways, scaler, variance, targets, shares, lam, form, probed))
    frame = of_rows(known, Chain(()), (d,), None)
    (z, residuals), threshold = take_rows((z, solution.residuals), frame.index), None
    if residuals is not None and frame.codes is not None:
        spare = _spare(both_ways, scaler, frame.codes, shares, lam) if len(z) == n else solution.probed
        threshold = midway(_threshold.held_out(z, residuals, spare), frame.codes, frame.weights)
    status = short_of(Status.CONVERGED, solution.regular, Status.OUT_OF_STEPS, _closed_form.NOT_REACHED)
    _closed_form.warn_of_rank(form, solution)
    status = status_where(solution.finite, status, Status.BAD_INPUT)
    features = chain(None if offset is None else Shift.by(offset), scaler)
    found = frame.fit(
        features, solution.weights, z, solution.objective, status, lam=lam, valid=valid & valid_lam,
        threshold=threshold, cure="lower lam",
    )  # fmt: skip
    return _closed_form.finished(found, known, targets, form.is_plain(True))
