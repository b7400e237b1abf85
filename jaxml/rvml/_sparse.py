"""The linear closed form on sparse rows, by conjugate gradients. Their means are removed inside each product."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxml._inputs import arrays, frames, settings, sparse
from jaxml._inputs.sparse import SparseRows
from jaxml._model.features import Chain, Shift, Standardize, chain
from jaxml._papers import rvml as paper
from jaxml._ridge import systems
from jaxml._ridge.large_columns import Large
from jaxml._runtime.jit import jit
from jaxml._runtime.limits import require_memory
from jaxml._runtime.numerics import dot, nonzero, safe_sqrt
from jaxml._runtime.placement import gather_shards, take_rows
from jaxml._runtime.sparse_product import Chunks, chunked
from jaxml._runtime.status import Status, short_of, status_where
from jaxml._runtime.tracing import constant, to_device, to_host
from jaxml._runtime.types import AnyArray, Scalar
from jaxml._space import supervision
from jaxml._space.frame import of_rows
from jaxml._space.scaling import needs_spans, shared_deviation
from jaxml._space.supervision import Supervision
from jaxml._space.thresholds import midway
from jaxml.rvml import _closed_form, _lam_path, _targets, _threshold
from jaxml.rvml._result import RVMLFit
from jaxml.rvml._solve import Form, count_large, require_resolved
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
def _scaler(columns: Chunks, shares: Array, standardize: bool | str) -> tuple[Standardize, Array]:
    """The scaler that dense rows would get, except that it drops a constant column, and the variances after it."""
    of_entries = jnp.where(columns.stored, shares[columns.columns], 0)
    values, is_full = (
        jnp.where(of_entries > 0, columns.values, 0),
        columns.by_row(1 * (of_entries > 0)) == (shares > 0).sum(),
    )
    mean = columns.by_row(of_entries * columns.values)
    absent = jnp.maximum(1 - columns.by_row(of_entries), 0) * ~is_full
    variance = columns.by_row(of_entries * (columns.values - mean[columns.rows, None]) ** 2) + absent * mean**2
    varies = safe_sqrt(variance) > 16 * jnp.finfo(mean.dtype).eps * abs(mean)
    unit = safe_sqrt(variance) * varies
    if needs_spans(standardize, len(mean)):
        # An entry that is not stored is 0.
        above, below = (
            jnp.maximum(
                columns.by_row(jnp.where(of_entries > 0, each, -jnp.inf), jax.ops.segment_max),
                jnp.where(is_full, -jnp.inf, 0),
            )
            for each in constant((values, -values))
        )
        sharing, shared = shared_deviation(unit, above + below)
        unit = jnp.where(sharing, shared, unit)
    # A column of zeros stays, since its entries may have a derivative.
    scale = (varies | (mean == 0)) / (3 * nonzero(unit) if standardize else 1)
    return Standardize(mean, scale.astype(mean.dtype)), variance * scale**2


class _Centred(NamedTuple):
    """The scaled and centred rows X, as the products with them."""

    by_row: Chunks
    by_column: Chunks
    variance: Array
    shares: Array
    """Of the total weight."""

    def times(self, operator: Array) -> Array:
        z = self.by_row @ operator
        return z - dot(self.shares, z)

    def transposed_times(self, z: Array) -> Array:
        return self.by_column @ (z - self.shares[:, None] * z.sum(axis=0))

    def signatures(self) -> Array:
        return self.by_row.by_row(_threshold.marks(self.by_row.values, self.by_row.columns))

    def gram_times(self, large: Large, a: Array) -> Array:
        """With the rows weighted by their shares, and the `large` columns cut down."""
        root = safe_sqrt(self.shares)[:, None]
        return root * self.times(large.in_gram(self.transposed_times(root * a)))

    def in_the_dual(self, large: Large, solve: Callable[[Array], Array], v: AnyArray) -> tuple[Array, Array]:
        """The weighted rows' coefficients and the operator, given a `solve` for the system of `gram_times`."""
        root, count = safe_sqrt(self.shares)[:, None], len(large.numbers)
        chosen = jax.nn.one_hot(large.numbers, len(self.variance), dtype=v.dtype).T
        columns = root * self.times(chosen) if count else root[:, :0]
        return large.solve(solve, lambda a: self.transposed_times(root * a), columns, root * v)


@jit("axis")
def _scaled(x: Chunks, scale: Array, axis: int) -> Chunks:
    """With the lines along `axis` times their `scale`."""
    return dataclasses.replace(x, values=x.values * (scale[x.columns] if axis else scale[x.rows, None]))


def _conjugate_gradients(system: Callable[[Array], Array], right: Array) -> Array:
    """Each right-hand side takes steps of its own. JAX's would share them, and spend a product on its start of 0."""
    enough = _TOLERANCES[right.dtype.name] ** 2 * jnp.sum(right**2)

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, found, residual, direction, squares = state
        product = system(direction)
        length = squares / nonzero(jnp.sum(direction * product, axis=0))
        remaining = jnp.sum((residual := residual - length * product) ** 2, axis=0)
        turned = residual + remaining / nonzero(squares) * direction
        return count + 1, found + length * direction, residual, turned, remaining

    start: tuple[Array, ...] = jnp.int32(0), jnp.zeros_like(right), right, right, jnp.sum(right**2, axis=0)
    return jax.lax.while_loop(lambda state: (state[0] < _MOST_ITERATIONS) & (state[-1].sum() > enough), step, start)[1]


def _iterate(system: Callable[[Array], Array], right: Array, units: Scalar = 1) -> Array:
    """Solve for unknowns in these `units`, with the derivative of the exact solution."""

    def in_units(u: Array) -> Array:
        return system(u * units) * units

    return units * jax.lax.custom_linear_solve(in_units, right * units, _conjugate_gradients, symmetric=True)


@jit("form", "large_columns", "probed")
def _solve(
    x: _Centred, targets: Targets, lam: Array, form: Form, large_columns: int, probed: bool
) -> tuple[systems.Solution, AnyArray]:
    """The solution, which is `regular` if the iteration converged, and the rows' embeddings.

    If it is `probed`, one more target, of random signs that copies share, gives the rows' mean leverage h. The
    solution's `probed` is then 1 - h.
    """
    shares, weights, root = x.shares, x.shares[:, None], safe_sqrt(x.shares)[:, None]
    given, signs = targets.dense(shares.dtype), _threshold.signs(x.signatures(), shares.dtype)
    v = given - dot(shares, given)
    both = jnp.column_stack([v, signs - dot(shares, signs)]) if probed else v
    if len(x.variance) > len(shares) and not form.traced_weights:
        large = Large.of(x.variance, large_columns, lam)
        gram = functools.partial(x.gram_times, large)
        found, operator = x.in_the_dual(large, lambda right: paper.kernel_solution(gram, right, lam, 1, _iterate), both)
        z, residuals = x.times(operator), lam * found / nonzero(root)  # This form keeps the digits of a close fit.
        missed, wanted = root * (both - z) - lam * found, root * both
    else:
        # The unknowns are in units that give every column the same curvature.
        units, cross = constant(1 / jnp.sqrt(x.variance + lam))[:, None], x.transposed_times(weights * both)
        solve = functools.partial(_iterate, units=units)
        operator = paper.primal_solution(lambda u: x.transposed_times(weights * x.times(u)), cross, lam, solve)
        residuals = both - (z := x.times(operator))
        missed, wanted = units * (x.transposed_times(weights * residuals) - lam * operator), units * cross
    missed, wanted = map(optax.tree.norm, constant((missed, wanted)))
    operator, z = operator[:, : v.shape[1]], z[:, : v.shape[1]]
    objective = paper.objective(operator, z - (v if form.intercept else given), shares, lam)
    reached, finite = missed <= _SLACK * _TOLERANCES[shares.dtype.name] * wanted, jnp.isfinite(x.variance).all()
    solution = systems.Solution(operator, objective, reached, finite & jnp.isfinite(z).all())
    if probed:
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


def with_same_geometry(rows: SparseRows, scale: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Centred dense rows that lie as the scaled sparse ones do."""
    (n, d), matrix = rows.shape, sparse.without_offsets(rows)[0].matrix
    require_memory(32 * n * min(n, d), f"Leaving out each of {n} sparse rows", "Fit a sample of them.", on_host=True)
    return _with_equal_products(matrix, Standardize(matrix.mean(axis=0, dtype=float), scale)).astype(dtype)


def refitted(
    rows: SparseRows, scale: np.ndarray, targets: Targets, shares: np.ndarray, lam: Scalar
) -> tuple[AnyArray, AnyArray]:
    """The operator and all the rows' embeddings, if the rows have these `shares` and their columns this `scale`."""
    rows, dtype = sparse.without_offsets(rows)[0], shares.dtype
    by_row, by_column = (_scaled(chunked(rows.compressed(dtype, flip)), scale, 1 - flip) for flip in (False, True))
    variance = _scaler(by_column, shares, False)[1]
    centred, form = _Centred(by_row, by_column, variance, to_device(shares)), Form(False, "cg", True)
    solution, z = to_host(_solve(centred, targets, lam, form, count_large(variance, len(rows)), False))
    return solution.weights, z


@jit("large_columns")
def _spare(x: _Centred, codes: Array, lam: Array, large_columns: int) -> Array:
    """1 less each row's leverage, with its copies'. It is for a few rows, on which one probe would be too noisy."""
    large, signatures, shares = Large.of(x.variance, large_columns, lam), x.signatures(), x.shares
    gram = jax.lax.map(lambda row: x.gram_times(large, row[:, None])[:, 0], jnp.eye(len(shares), dtype=shares.dtype))
    copies, ridge = (
        (signatures[:, None] == signatures) & (codes[:, None] == codes),
        systems.dual_ridge(gram.diagonal(), lam),
    )
    found, _ = x.in_the_dual(
        large, lambda right: systems.solve_system(gram, right, ridge, "lu", shares)[0], copies - dot(shares, copies)
    )
    return ridge * found.diagonal() / nonzero(safe_sqrt(shares))


def _default_lam(
    known: Supervision, rows: SparseRows, scaler: Standardize, variance: Array, targets: Targets, form: Form
) -> AnyArray:
    settings.require_eager("The default lam on sparse rows", rows, scaler, targets)
    mean, scale = to_host((scaler.mean, scaler.scale))

    def as_dense(index: AnyArray, factors: Scalar) -> np.ndarray:
        return _with_equal_products(rows[index].matrix, Standardize(mean, scale * factors)).astype(known.dtype)

    return _lam_path.choose_sparse_lam(known, variance, as_dense, targets, form)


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
    require_memory(6 * (n + d) * targets.width * dtype.itemsize + 48 * rows.entries, job, "Use fewer columns.")
    by_row, by_column = (chunked(rows.compressed(dtype, transposed)) for transposed in (False, True))
    weights = np.ones(n, dtype) if known.weights is None else known.weights
    scaler, variance = _scaler(by_column, shares := weights / weights.sum(), form.standardize)
    valid = settings.require(arrays.all_finite(variance), "x is so large that its squares overflow: rescale it.")
    lam = _default_lam(known, rows, scaler, variance, targets, form) if lam is None else lam
    lam, valid_lam = settings.number(lam, "lam", dtype, zero_ok=True)
    # Without standardising, the scale only drops columns. The operator is then 0 there, so the rows may keep them.
    by_row, by_column = _scaled(by_row, scaler.scale, 1) if standardize else by_row, _scaled(by_column, scaler.scale, 0)
    centred = _Centred(by_row, by_column, variance, to_device(shares))
    probed, large = (
        known.codes is not None and _threshold.has_few_rows(n, d),
        0 if form.standardize else count_large(variance, n),
    )
    solution, z = to_host(_solve(centred, targets, lam, form, large, probed))
    if large:
        require_resolved(solution.regular, variance)
    frame = of_rows(known, Chain(()), (d,), frames.names_of(x))
    (z, residuals), threshold = take_rows((z, solution.residuals), frame.index), None
    if residuals is not None and frame.codes is not None:
        spare = _spare(centred, frame.codes, lam, large) if len(z) == n else solution.probed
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
