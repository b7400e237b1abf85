"""The closed form."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve
from jax.typing import ArrayLike

from jaxml._inputs import arrays, settings
from jaxml._runtime.compilation import compiled
from jaxml._runtime.limits import require_memory
from jaxml._runtime.numerics import add_diagonal, cholesky, dot, outer_gram

SOLVERS = ("lu", "cholesky")


class Solution(NamedTuple):
    weights: Array
    objective: Array
    regular: Array
    """False if the system is singular to working precision."""


def _rounding(gram: Array) -> Any:
    return len(gram) ** 0.5 * jnp.finfo(gram.dtype).eps


def _above_rounding(gram: Array, ridge: Array) -> Array:
    """A positive ridge smaller than the rounding already in `gram` would leave the matrix indefinite."""
    floor = 8 * _rounding(gram) * lax.stop_gradient(jnp.diagonal(gram))
    return jnp.where(ridge > 0, jnp.maximum(ridge, floor), ridge)


def dual_ridge(gram: Array, ridge: Array) -> Array:
    """The same for all rows, since uneven ridges in the dual would weigh them unevenly."""
    return _above_rounding(gram, ridge).max()


def solve_system(gram: Array, right: Array, ridge: Array, solver: str) -> tuple[Array, Array]:
    """(gram + ridge I)⁻¹ right, and whether that matrix is far enough from singular."""
    ridge = _above_rounding(gram, ridge)
    # Symmetric, so the transpose is free and is the column order that LAPACK wants.
    matrix = add_diagonal(gram, ridge).T
    # Rounding hides singularity from both factorisations. One step of inverse iteration exposes it.
    scale = lax.stop_gradient(jnp.sqrt(jnp.abs(jnp.diagonal(gram) + ridge)))
    probe = np.random.default_rng(0).standard_normal(len(gram)).astype(gram.dtype)
    right = jnp.column_stack([right, probe * scale])
    solved = jnp.linalg.solve(matrix, right) if solver == "lu" else cho_solve((cholesky(matrix), True), right)
    response = lax.stop_gradient(solved[:, -1] * scale)
    least_eigenvalue = jnp.sum(response * probe) / jnp.sum(response**2)
    regular = jnp.abs(least_eigenvalue) > 2 * _rounding(gram)
    return solved[:, :-1], regular & jnp.isfinite(solved).all()


def solve_dual(gram: Array, v: Array, weights: Array | None, lam: Array, solver: str) -> Solution:
    """The coefficients of the rows, from their Gram matrix. `weights` have mean 1."""
    if weights is not None:
        root = jnp.sqrt(weights)[:, None]
        gram, v = root * gram * root.T, root * v
    coefficients, regular = solve_system(gram, v, dual_ridge(gram, lam * len(v)), solver)
    objective = lam * jnp.sum(coefficients * v)
    return Solution(coefficients if weights is None else root * coefficients, objective, regular)


def solve_primal(gram: Array, cross: Array, target_square: Array, lam: Array, solver: str) -> Solution:
    """From the means of xᵀx, xᵀv and ‖v‖²."""
    weights, regular = solve_system(gram, cross, lam, solver)
    return Solution(weights, jnp.maximum(target_square - jnp.sum(weights * cross), 0), regular)


@compiled("solver")
def solve_rows(x: Array, v: Array, weights: Array | None, lam: Array, solver: str) -> Solution:
    """By whichever of the two systems is smaller."""
    if weights is not None:
        x, v = (jnp.sqrt(weights)[:, None] * each for each in (x, v))
    if x.shape[1] <= len(x):
        return solve_primal(outer_gram(x.T) / len(x), dot(x.T, v) / len(x), jnp.sum(v**2) / len(x), lam, solver)
    gram = outer_gram(x)
    dual, ridge = solve_dual(gram, v, None, lam, solver), dual_ridge(gram, lam * len(x))
    # Dependent rows have huge coefficients that must cancel. One refinement removes what rounding leaves of them.
    rough = dot(x.T, dual.weights)
    residual = v - dot(x, rough) - ridge * dual.weights
    return dual._replace(weights=rough + dot(x.T, solve_system(gram, residual, ridge, solver)[0]))


def require_linear_room(n: int, d: int, dtype: Any) -> None:
    size = 4 * min(n, d) ** 2 * np.dtype(dtype).itemsize
    require_memory(
        size, f"A linear fit on {n} × {d}", "Reduce the columns, or pass kernel=kernels.linear with anchors=."
    )


def require_regular(regular: Array) -> Any:
    return settings.require(
        regular,
        "The system is singular to working precision, or overflows: raise lam. "
        "lam=0 needs independent columns, and a kernel must be finite and positive semidefinite.",
    )


def solve(x: Any, v: Any, lam: ArrayLike, *, solver: str = "lu") -> Array:
    """The L that minimises ‖xL - v‖² / n + lam ‖L‖², with x as it is: there is no intercept.

    It solves the smaller of the primal and dual systems. `solver` is "lu", which is
    `jnp.linalg.solve`, or "cholesky", which takes half the operations. It is differentiable in x, v and lam.

    >>> solve(jnp.array([[1.0], [-1.0]]), jnp.array([[2.0], [-2.0]]), 1.0).tolist()
    [[1.0]]
    """
    x, targets = arrays.flat(arrays.rows(x)), arrays.columns(v, "v")
    arrays.same_length(x, "x", targets, "v")
    settings.choice(solver, "solver", SOLVERS)
    dtype = arrays.float_type(x)
    lam = settings.number(lam, "lam", dtype, zero_ok=True)[0]
    require_linear_room(*x.shape, dtype)  # type: ignore[call-arg]
    solution = solve_rows(arrays.cast(x, dtype), arrays.cast(targets, dtype), None, lam, solver)
    require_regular(solution.regular)
    return solution.weights[:, 0] if np.ndim(v) == 1 else solution.weights
