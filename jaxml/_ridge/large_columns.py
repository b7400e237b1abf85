"""Columns so much larger than the rest that a Gram matrix of the rows would round the rest away.

Such a column c enters the Gram matrix at the size of the rest. What remains of c cᵀ is put back exactly, by Woodbury's
identity, in a small system that has a row for each such column.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxml._runtime.jit import jit
from jaxml._runtime.numerics import add_diagonal, dot, nonzero, weighted_mean
from jaxml._runtime.types import Flag, Scalar

# A column of this many times the usual total hides the rest so well that no test of the solution shows their loss.
_HIDING = 1e4


def usual_total(squares: Array) -> Array:
    """The sum of the columns' mean `squares`, if each had their typical size, which a few large ones do not move."""
    squares, varying = lax.stop_gradient(squares), squares > 0
    count, logarithms = nonzero(varying.sum(dtype=squares.dtype)), jnp.log(nonzero(squares))
    total: Scalar = jnp.inf
    for _ in range(4):
        total = jnp.log(count) + jnp.minimum(logarithms, total).sum(where=varying) / count
    return jnp.exp(total)


@jit()
def mean_squares(x: Array, weights: Array, origin: Scalar = 0) -> Array:
    return lax.stop_gradient(weighted_mean((x - origin) ** 2, weights))


@jit()
def count(squares: Array) -> Array:
    return (squares > usual_total(squares)).sum()


class Large(NamedTuple):
    """The largest columns, which may be none."""

    numbers: Array
    kept: Scalar
    """For every column, the share of its square that stays in the Gram matrix."""
    are_all: Flag
    """False if others are left that would hide the rest."""

    @staticmethod
    def of(squares: Array, count: int, least: Array) -> "Large":
        """So many columns, cut down to share the others' total, but not below any of those, nor below `least`."""
        if not count:
            return Large(jnp.zeros(0, "int32"), 1.0, True)
        squares, least = lax.stop_gradient((squares, least))
        numbers = jnp.sort(lax.optimization_barrier(lax.top_k(squares.astype("float32"), count)[1]))
        others = squares.at[numbers].set(0, indices_are_sorted=True, unique_indices=True)
        size = nonzero(jnp.maximum(jnp.maximum(others.sum() / count, others.max()), least))
        return Large(numbers, size / jnp.maximum(squares, size), others.max() <= _HIDING * usual_total(squares))

    def in_gram(self, by_column: Array) -> Array:
        """Each row of `by_column`, times its column's kept share."""
        return by_column * jnp.reshape(self.kept, (-1, 1)) if len(self.numbers) else by_column

    def solve(
        self, solve: Callable[[Array], Array], pull_back: Callable[[Array], Array], columns: Array, right: Array
    ) -> tuple[Array, Array]:
        """The dual coefficients A of the whole system, and XᵀA.

        `solve` is for the system of what is kept, `pull_back` multiplies by Xᵀ, and `columns` are the large ones of X.
        """
        if not len(self.numbers):
            return (found := solve(right)), pull_back(found)
        excess = jnp.sqrt(1 - jnp.asarray(self.kept)[self.numbers])
        # An iterative solver needs all the right-hand sides at one size.
        sizes = jnp.linalg.norm(lax.stop_gradient(columns), axis=0) / nonzero(jnp.linalg.norm(lax.stop_gradient(right)))
        sizes = nonzero(sizes * excess)
        sides = columns * (excess / sizes)
        plain, responses = jnp.split(solve(jnp.hstack([right, sides])), [right.shape[1]], axis=1)
        system = dot(sides.T, responses)
        # Large columns may be copies of one another, so their ridge stays above rounding.
        floor = 8 * len(sizes) ** 0.5 * jnp.finfo(system.dtype).eps * lax.stop_gradient(system.diagonal())
        own = jnp.linalg.solve(add_diagonal(system, jnp.maximum(sizes**-2, floor)), dot(sides.T, plain))
        found, rest = plain - dot(responses, own), (excess / sizes)[:, None] * own
        return found, self.in_gram(pull_back(found)).at[self.numbers].add(rest, indices_are_sorted=True)
