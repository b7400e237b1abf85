"""The public `solve`, and the options and status that all closed forms share."""

from typing import NamedTuple

import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxml._inputs import arrays, settings
from jaxml._ridge import large_columns
from jaxml._ridge.systems import Solution, solve_rows
from jaxml._runtime.limits import require_memory
from jaxml._runtime.padding import padded_batch
from jaxml._runtime.placement import gather_shards
from jaxml._runtime.status import Status, status_where
from jaxml._runtime.tracing import as_jax, to_host, upper_bound
from jaxml._runtime.types import AnyArray, Flag
from jaxml.typing import Rows

SOLVERS = ("auto", "lu", "cholesky")
_LARGE_STEP = 4
LOST = "lam is lost in the rounding of the Gram matrix: raise it, standardise x, or use float64."


class Form(NamedTuple):
    """The choices that shape a solve."""

    standardize: bool | str
    solver: str
    intercept: bool = False
    rank: int | None = None
    traced_weights: bool = False
    """Whether a derivative may be taken in the sample weights."""

    @staticmethod
    def of(standardize: bool | str, solver: str, intercept: bool, rank: int | None) -> "Form":
        """A rank implies an intercept."""
        rank = None if rank is None else settings.count(rank, "rank")
        return Form(
            "auto" if standardize == "auto" else bool(standardize), solver, bool(intercept) or rank is not None, rank
        )

    def is_plain(self, linear: bool) -> bool:
        """Whether the metric is the paper's. A linear fit centres its rows, so there an intercept changes nothing."""
        return self.rank is None and (linear or not self.intercept)


def require_linear_room(n: int, d: int, dtype: DTypeLike) -> None:
    """A wide fit also holds copies of all its rows."""
    size = (4 * min(n, d) ** 2 + 5 * n * d * (d > n)) * np.dtype(dtype).itemsize
    require_memory(
        size, f"A linear fit on {n} × {d}", "Reduce the columns, or pass kernel=kernels.linear with anchors=."
    )


def count_large(squares: AnyArray, rows: int) -> int:
    """How many columns the dual system is to treat apart, from their mean `squares`. Nearby counts share a program.

    With as many as there are rows, their own system would be singular.
    """
    found = upper_bound(large_columns.count(squares), _LARGE_STEP)
    return min(-(-found // _LARGE_STEP) * _LARGE_STEP, 3 * rows // 4, len(squares))


def require_resolved(resolved: Flag, squares: AnyArray) -> None:
    """For a fit with large columns. Under a trace, its status tells."""
    settings.require(
        resolved,
        f"For this lam and float type, column {to_host(squares).argmax()} of x and others like it are too large "
        "beside the rest. Rescale them, pass standardize=True, or raise lam.",
    )


def status_of(solution: Solution) -> AnyArray:
    finite = settings.require(
        solution.finite,
        "The system overflows its float type, or the kernel's values are not finite: "
        "rescale x and the targets, or pass standardize=True.",
    )
    regular = settings.require(
        solution.regular,
        "The system is singular to working precision: raise lam. "
        "lam=0 needs independent columns, and a kernel must be positive semidefinite.",
    )
    return status_where(finite, status_where(regular, Status.CONVERGED, Status.SINGULAR), Status.BAD_INPUT)


def solve(x: Rows, v: Rows, lam: ArrayLike, *, solver: str = "lu") -> Array:
    """Find the L that minimises ‖xL - v‖² / n + lam ‖L‖², by the smaller of the primal and dual systems.

    Args:
        x: The rows are used as given, with no centring, scaling or intercept.
        v: Row i is the target of row i of `x`.
        lam: The ridge penalty has this weight.
        solver: "lu" uses `jnp.linalg.solve`. "cholesky" takes half as many operations.

    Returns:
        L, which is differentiable in x, v and lam. Under a trace, it is NaN for input that a plain call refuses.

    Examples:
        >>> solve([[1.0], [-1.0]], [[2.0], [-2.0]], 1.0).tolist()
        [[1.0]]

    References:
        Perrot and Habrard, Regressive Virtual Metric Learning, NIPS 2015.
    """
    x, targets = gather_shards((arrays.floats(arrays.flat(arrays.rows(x))), arrays.columns(v, "v")))
    arrays.same_length(x, "x", targets, "v")
    settings.choice(solver, "solver", SOLVERS)
    (n, d), (lam, valid) = x.shape, settings.number(lam, "lam", x.dtype, zero_ok=True)
    require_linear_room(n, d, x.dtype)
    batch = padded_batch(x, arrays.cast_targets(targets, x.dtype, "v"), cubic=d > n)
    large = count_large(squares := large_columns.mean_squares(batch.x, batch.weights), n) if d > n else 0
    solution = to_host(solve_rows(*batch, lam, solver, d > n, large_columns=large))
    if large:
        require_resolved(solution.resolved, squares)
    valid &= settings.require(solution.resolved, LOST)
    weights = settings.nan_unless(valid & (status_of(solution) == int(Status.CONVERGED)), to_host(solution.weights))
    return as_jax(weights[:, 0] if len(arrays.shape(v)) == 1 else weights)
