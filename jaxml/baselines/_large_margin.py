"""The large-margin loss that LMNN and GB-LMNN minimise."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxml import distances
from jaxml._model.metric import embed
from jaxml._runtime.pytree import pytree
from jaxml._solvers.classmates import neighbors_by_class
from jaxml._space.examples import Examples


@jax.custom_jvp
def _hinges(reach: Array, squares: Array) -> Array:
    """Σⱼ Σₗ [reach[i, j] - squares[i, l]]₊ for each i."""
    return jnp.sum(sum(jnp.maximum(each[:, None] - squares, 0) for each in reach.T), axis=1)


@_hinges.defjvp
def _hinges_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # By hand, because automatic differentiation keeps a table of its own for each j.
    reach, squares = primals
    active = [(each[:, None] > squares).astype(squares.dtype) for each in reach.T]
    impostors = jnp.stack([each.sum(axis=1) for each in active], axis=1)
    return _hinges(*primals), (impostors * tangents[0]).sum(axis=1) - (sum(active) * tangents[1]).sum(axis=1)


@pytree
class LargeMargin:
    targets: Array
    exist: Array
    """False where a class is too small to give that many targets."""
    push: Any

    def __call__(self, z: Array, codes: Array, rows: Array) -> Array:
        queries, exist = z[rows], self.exist[rows]
        pulls = jnp.sum((queries[:, None] - z[self.targets[rows]]) ** 2, axis=-1)
        squares = jnp.where(codes[rows, None] == codes, jnp.inf, distances.squared_euclidean(queries, z))
        return (1 - self.push) * (exist * pulls).sum(axis=1) + self.push * _hinges(
            jnp.where(exist, 1 + pulls, 0), squares
        )


def target_neighbors(examples: Examples, k: int) -> tuple[Array, Array]:
    """Each row's nearest classmates in the scaled input space, and which of them exist."""
    return neighbors_by_class(embed(examples.scaler, examples.x), examples.codes, k, True)
