"""Ridge systems, solved directly, with a test for singularity that rounding cannot hide."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from jaxml._papers import rvml as paper
from jaxml._ridge.large_columns import Large
from jaxml._runtime.derivatives import differentiated_as
from jaxml._runtime.jit import jit
from jaxml._runtime.numerics import cholesky, dot, eigh, nonzero, outer_gram, safe_sqrt, sum_error, weighted_mean
from jaxml._runtime.types import AnyArray, Flag, Scalar

# A fit is not the one asked for if its ridge was multiplied by this much, and that moved its values by this share.
_RAISED, _MOVED = 10, 0.01


class Solution(NamedTuple):
    weights: AnyArray
    objective: AnyArray
    regular: Array
    """False if the system is singular to working precision."""
    finite: Array
    """False if the system itself had overflowed."""
    resolved: Flag = True
    """False if the ridge had to be raised above rounding, and that changed the fit."""
    residuals: AnyArray | None = None
    """If probes were given, the virtual points less their fitted values."""
    probed: AnyArray | None = None
    """The same for the probes, which are further targets that reveal leverages."""


class Probed(NamedTuple):
    """Some rows of a primal system, centred as it is, with their virtual points and their probes' targets."""

    rows: Any
    points: Any
    probes: AnyArray
    shares: AnyArray
    """Of the total weight."""


def _rounding(diagonal: Array) -> Array:
    """Rows of zeros, as padding has, do not count."""
    return nonzero((diagonal != 0).sum(dtype=diagonal.dtype)) ** 0.5 * jnp.finfo(diagonal.dtype).eps


def _above_rounding(diagonal: Array, ridge: Array, terms: int = 0) -> Array:
    """A positive ridge smaller than the rounding already in the matrix of this `diagonal` would leave it indefinite.

    Each entry is a sum of so many `terms`.
    """
    floor = 8 * sum_error(terms) * _rounding(diagonal) * lax.stop_gradient(diagonal)
    return jnp.where(ridge > 0, jnp.maximum(ridge, floor), ridge)


def dual_ridge(diagonal: Array, ridge: Array, terms: int = 0) -> Array:
    """The same for all rows, since uneven ridges in the dual would weigh them unevenly."""
    return _above_rounding(diagonal, ridge, terms).max()


def _by_cholesky(matrix: Array, right: Array) -> Array:
    # The matrix is symmetric, so its transpose is free, and is in the column order that LAPACK wants.
    return cho_solve((cholesky(matrix.T), True), right)


def solve_system(
    gram: Array, right: AnyArray, ridge: Array, solver: str, row_weights: AnyArray | None = None,
    diagonal: Array | None = None,
) -> tuple[Array, Array]:  # fmt: skip
    """(gram + ridge I)⁻¹ right, and whether that matrix is far enough from singular.

    It is the paper's primal system or, given `row_weights`, its kernel system, which leaves out padding.
    Given its `diagonal`, a `gram` that is computed on the way in need never be stored.
    """
    diagonal = jnp.diagonal(gram) if diagonal is None else diagonal
    counted = True if row_weights is None else row_weights > 0
    ridge = jnp.where(counted, _above_rounding(diagonal, ridge), 1)
    # Rounding hides singularity from both factorisations. One step of inverse iteration exposes it.
    scale = lax.stop_gradient(jnp.sqrt(jnp.abs(diagonal + ridge)))
    trial = jnp.where(counted, np.random.default_rng(0).standard_normal(len(gram)).astype(gram.dtype), 0)
    right = jnp.column_stack([right, trial * scale])
    solve = _by_cholesky if solver == "cholesky" else jnp.linalg.solve
    if row_weights is None:
        solved = paper.primal_solution(gram, right, ridge, solve)
    else:
        solved = paper.kernel_solution(gram, right, ridge, 1, solve)
    response = lax.stop_gradient(solved[:, -1] * scale)
    least_eigenvalue = jnp.sum(response * trial) / jnp.sum(response**2)
    regular = jnp.abs(least_eigenvalue) > 2 * _rounding(diagonal)
    return solved[:, :-1], regular & jnp.isfinite(solved).all()


def _is_finite(diagonal: Array, right: AnyArray) -> Array:
    return jnp.isfinite(diagonal.sum()) & jnp.isfinite(right).all()


def narrowed(matrix: AnyArray, like: AnyArray | None = None) -> Array:
    """A matrix with the same `matrix @ matrix.T`, and no more columns than rows. Or its columns turned as `like`'s."""
    like = matrix if like is None else like
    if like.shape[1] <= len(like):
        return jnp.asarray(matrix)
    # Holding the basis fixed gives that product its true derivative, without the imprecise products in QR's own.
    return dot(matrix, jnp.linalg.qr(lax.stop_gradient(like).T)[0])


def at_rank(solution: Solution, explained: AnyArray, rank: int) -> Solution:
    """Reduced-rank regression: keep the directions among the targets in which most is `explained`."""
    values, directions = eigh((explained + explained.T) / 2)
    weights, objective = dot(solution.weights, directions[:, :rank]), solution.objective + values[rank:].sum()
    residuals = None if solution.residuals is None else dot(solution.residuals, directions[:, :rank])
    return solution._replace(weights=weights, objective=objective, residuals=residuals)


def _linear_dual(gram: Array, v: Array, weights: Array, ridge: Array, lam: Array) -> tuple[AnyArray, ...]:
    """The coefficients, the objective and what is explained, from a system that is linear in the weights."""
    weighted = weights[:, None] * v
    ridges = jnp.where((weights > 0) | (ridge > 0), ridge, 1)
    found = paper.kernel_solution(weights[:, None] * gram, weighted, ridges, 1, jnp.linalg.solve)
    return found, paper.kernel_minimum(found, v, lam), dot(v.T, weighted - ridge * found) / weights.sum()


def _gram_without(large: Large, x: Array) -> Array:
    return outer_gram(x * large.kept**0.5 if len(large.numbers) else x)


def _linear_wide(x: Array, v: Array, weights: Array, ridge: Array, lam: Array, large: Large) -> tuple[AnyArray, ...]:
    def solve(right: Array) -> Array:
        return jnp.asarray(_linear_dual(_gram_without(large, x), right, weights, ridge, lam)[0])

    found, operator = large.solve(solve, functools.partial(dot, x.T), x[:, large.numbers], v)
    return operator, paper.kernel_minimum(found, v, lam)


def _is_resolved(found: Array, v: Array, ridge: Array, asked: Array, seen: Flag = True) -> Array:
    """Whether the coefficients `found` at a `ridge` are those at the one `asked` for.

    Raising the ridge moves the fitted values. The square of that move is about what the ridge takes, to first order,
    from the explained part of the targets, if all of that is still `seen`. It cannot exceed the squared residual.
    """
    residual = ridge * found
    taken = jnp.where(seen, abs((ridge - asked) * jnp.sum(found * (v - residual))), jnp.inf)
    return (ridge <= _RAISED * asked) | (jnp.minimum(taken, jnp.sum(residual**2)) <= _MOVED**2 * jnp.sum(v**2))


def solve_dual(
    gram: Array,
    v: AnyArray,
    weights: AnyArray,
    lam: Array,
    solver: str,
    intercept: bool = False,
    rank: int | None = None,
    traced_weights: bool = False,
    probes: Array | None = None,
) -> Solution:
    """The coefficients of the rows, from their Gram matrix. `weights` sum to the count of rows.

    With `traced_weights`, a weight of 0 has its true derivative, which costs that derivative a second factorisation.
    """
    root, n = safe_sqrt(weights)[:, None], weights.sum()
    diagonal = uncentred = jnp.diagonal(gram)
    if intercept:
        # The constant fills the direction that centring empties, which the centred targets never use.
        means, v = dot(gram, weights) / n, v - weighted_mean(v, weights)
        shift = dot(weights, means) / n + dot(weights, diagonal) / n**2
        gram, diagonal = gram - means - means[:, None] + shift, diagonal - 2 * means + shift
    diagonal, scaled = weights * diagonal, root * v
    ridge = dual_ridge(jnp.maximum(diagonal, weights * uncentred), lam * n)  # Centring leaves the rounding as it was.
    found, regular = solve_system(system := root * gram * root.T, scaled, ridge, solver, weights, diagonal)
    found = found - root * dot(root.T, found) / n if intercept else found
    parts: tuple[AnyArray, ...] = (
        root * found,
        paper.kernel_minimum(found, scaled, lam),
        dot(scaled.T, scaled - ridge * found) / n,
    )
    if traced_weights:
        parts = differentiated_as(_linear_dual, parts, gram, v, weights, ridge, lam)
    solution = Solution(
        parts[0], parts[1], regular, _is_finite(diagonal, scaled), _is_resolved(found, scaled, ridge, lam * n)
    )
    if probes is not None:  # XLA shares the factorisation with this solve, and drops the solve if nothing uses it.
        probed = ridge * solve_system(system, root * probes, ridge, solver, weights, diagonal)[0]
        solution = solution._replace(residuals=ridge * found / nonzero(root), probed=probed / nonzero(root))
    return solution if rank is None else at_rank(solution, parts[2], rank)


def solve_primal(
    covariance: Array, cross: AnyArray, target_square: Scalar, lam: Array, solver: str, rank: int | None = None,
    probed: Probed | None = None,
) -> Solution:  # fmt: skip
    """From the means of xᵀx, xᵀv and ‖v‖²."""
    given, cross = cross, jnp.asarray(cross if rank is None else narrowed(cross))
    operator, regular = solve_system(covariance, cross, lam, solver)
    objective = paper.primal_minimum(operator, cross, target_square)
    solution = Solution(operator, objective, regular, _is_finite(jnp.diagonal(covariance), cross))
    if probed is not None:
        rows, points, probes, shares = probed
        points = points if rank is None else narrowed(points, given)
        fitted = dot(rows, solve_system(covariance, dot(rows.T, probes * shares[:, None]), lam, solver)[0])
        solution = solution._replace(residuals=points - dot(rows, operator), probed=probes - fitted)
    return solution if rank is None else at_rank(solution, dot(cross.T, operator), rank)


@jit("solver", "wide", "traced_weights", "large_columns")
def solve_rows(
    x: Array, v: Array, weights: Array, lam: Array, solver: str, wide: bool | None = None, traced_weights: bool = False,
    large_columns: int = 0, probes: Array | None = None,
) -> Solution:  # fmt: skip
    """By whichever of the two systems is smaller: the dual if the rows, less their padding, are `wide`.

    The dual treats so many `large_columns` apart.
    """
    root, n = safe_sqrt(weights)[:, None], weights.sum()
    given, x, v = (x, v), root * x, root * v
    if not (x.shape[1] > len(x) if wide is None else wide):
        return solve_primal(outer_gram(x.T) / n, dot(x.T, v) / n, jnp.sum(v**2) / n, lam, solver)
    large = Large.of((x**2).sum(axis=0), large_columns, lam * n)
    gram = _gram_without(large, x)
    ridge, regular = dual_ridge(jnp.diagonal(gram), lam * n, x.shape[1]), []

    def solve_kept(right: Array) -> Array:
        found, is_regular = solve_system(gram, right, ridge, solver, weights)
        regular.append(is_regular)
        return found

    solve = functools.partial(large.solve, solve_kept, functools.partial(dot, x.T), x[:, large.numbers])
    coefficients, rough = solve(v)
    # Dependent rows have huge coefficients that must cancel. One refinement removes what rounding leaves of them.
    refined = rough + solve(v - dot(x, rough) - ridge * coefficients)[1]
    parts: tuple[AnyArray, ...] = refined, paper.kernel_minimum(coefficients, v, lam)
    if traced_weights:
        parts = differentiated_as(_linear_wide, parts, *given, weights, ridge, lam, large)
    # Centred rows cannot fit the targets' mean at any ridge.
    varying = coefficients - root * dot(root.T, coefficients) / n if large_columns else coefficients
    resolved = _is_resolved(varying, v, ridge, lam * n, large.are_all)
    solution = Solution(parts[0], parts[1], regular[0], _is_finite(jnp.diagonal(gram), v), resolved)
    if probes is None:
        return solution
    unit = ridge / nonzero(root)
    return solution._replace(residuals=unit * coefficients, probed=unit * solve(root * probes)[0])
