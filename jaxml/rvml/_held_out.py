"""What leaving rows out does to a ridge regression, for the choice of λ, the threshold and `leave_one_out`.

The fitted values are HV, so the residuals are R = (I - H)V. If a group g of rows is left out, and the ridge λn stays
as it is, their residuals become (I - H)_gg⁻¹ R_g. For one row that is a division by 1 - h, where h is its leverage.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.sparse.linalg import cg

from jaxml._runtime.numerics import dot, nonzero, segment_sum
from jaxml._runtime.types import AnyArray

# Up to so many rows, their block of I - H is formed even if it has a low rank.
_DIRECT_ROWS = 2048
_MOST_ITERATIONS = 1000


class Together(NamedTuple):
    """The rows that are to be left out in groups."""

    of_row: AnyArray
    """Each row's group, a number below the count of rows. A row of weight 0 has -1."""
    members: AnyArray
    """Batches of row numbers, filled with -1. Each batch holds whole groups."""


class Complement(NamedTuple):
    """The matrix I - H."""

    diagonal: Array
    solve: Callable[[Array, Array, Array], Array] | None = None
    """From some rows' numbers, groups and residuals, the solution with each group's own block."""


def _by_blocks(matrix: Array, groups: Array, right: Array) -> Array:
    same = (groups[:, None] == groups) & (groups >= 0)
    return jnp.linalg.solve(jnp.where(same, matrix, jnp.eye(len(matrix), dtype=matrix.dtype)), right)


def _by_iteration(left: Array, right: Array, groups: Array, count: int, residuals: Array) -> Array:
    """For I - left rightᵀ, without forming it. There are at most `count` groups."""
    left, right = (each * (groups >= 0)[:, None] for each in (left, right))
    spare, tol = nonzero(1 - jnp.sum(left * right, axis=1))[:, None], float(jnp.finfo(left.dtype).eps) ** 0.75

    def times(column: Array) -> Array:
        return column - jnp.sum(left * segment_sum(right * column[:, None], groups, count)[groups], axis=1)

    def system(unknowns: Array) -> Array:
        return lax.map(times, unknowns.T).T

    return cg(system, residuals, tol=tol, maxiter=_MOST_ITERATIONS, M=lambda each: each / spare)[0]


def of_matrix(matrix: Array) -> Complement:
    return Complement(jnp.diagonal(matrix), lambda rows, *rest: _by_blocks(matrix[rows][:, rows], *rest))


def of_factors(left: Array, right: Array, is_hat: bool) -> Complement:
    """From the symmetric `left @ right.T`, which is H or else I - H. The second keeps the digits of a close fit."""

    def solve(rows: Array, groups: Array, residuals: Array) -> Array:
        if is_hat and len(rows) > _DIRECT_ROWS:
            return _by_iteration(left[rows], right[rows], groups, len(left), residuals)
        block = dot(left[rows], right[rows].T)
        return _by_blocks(jnp.eye(len(rows), dtype=block.dtype) - block if is_hat else block, groups, residuals)

    diagonal = jnp.sum(left * right, axis=1)
    return Complement(1 - diagonal if is_hat else diagonal, solve)


def residuals(fitted: Array, complement: Complement, together: Together | None = None) -> Array:
    """The residuals that rows have when they are left out, from those that they have when they are `fitted`."""
    alone = fitted / nonzero(complement.diagonal)[:, None]
    if together is None:
        return alone
    members, solve = together.members, complement.solve
    assert solve is not None
    groups = jnp.where(members >= 0, jnp.asarray(together.of_row)[members], -1)
    found = lax.map(lambda each: solve(each[0], each[1], fitted[each[0]] * (each[1] >= 0)[:, None]), (members, groups))
    return alone.at[jnp.where(groups >= 0, members, len(alone))].set(found, mode="drop")
