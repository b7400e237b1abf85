"""The large-margin loss that LMNN and GB-LMNN minimise."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxml import distances
from jaxml._model.metric import embed
from jaxml._runtime.functions import Function
from jaxml._runtime.padding import pad_zeros
from jaxml._runtime.placement import whole
from jaxml._runtime.tracing import to_host
from jaxml._solvers.classmates import neighbors_by_class
from jaxml._space.examples import Examples


@jax.custom_jvp
def _hinges(reach: Array, squares: Array, weights: Array) -> Array:
    """Σⱼ Σₗ weights[l] [reach[i, j] - squares[i, l]]₊ for each i."""
    return jnp.sum(sum(jnp.maximum(each[:, None] - squares, 0) for each in reach.T) * weights, axis=1)


@functools.partial(_hinges.defjvp, symbolic_zeros=True)
def _hinges_jvp(primals: tuple[Array, Array, Array], tangents: tuple[Array, Array, Array]) -> tuple[Array, Array]:
    # By hand, because automatic differentiation keeps a table of its own for each j.
    reach, squares, weights = primals
    is_zero = [isinstance(each, jax.custom_derivatives.SymbolicZero) for each in tangents]
    active = [jnp.where(each[:, None] > squares, weights[None], 0) for each in reach.T]
    impostors = jnp.stack([each.sum(axis=1) for each in active], axis=1)
    factors = zip((impostors, -sum(active)), tangents, is_zero, strict=False)
    change = sum(
        ((factor * tangent).sum(axis=1) for factor, tangent, zero in factors if not zero), jnp.zeros_like(reach[:, 0])
    )
    if not is_zero[2]:
        change += jax.jvp(functools.partial(_hinges.fun, reach, squares), primals[2:], tangents[2:])[1]
    return _hinges(*primals), change


def _large_margin(
    targets: Array, exist: Array, push: Any, z: Array, codes: Array, weights: Array, rows: Array
) -> Array:
    """`exist` is false where a class is too small to give that many `targets`."""
    queries, exist = z[rows], exist[rows]
    pulls = jnp.sum((queries[:, None] - z[targets[rows]]) ** 2, axis=-1)
    squares = jnp.where(codes[rows, None] == codes, jnp.inf, distances.squared_euclidean(queries, z))
    pushes = _hinges(jnp.where(exist, 1 + pulls, 0), squares, weights)
    return (1 - push) * (exist * pulls).sum(axis=1) + push * pushes


def row_loss(targets: Any, exist: Any, push: Any) -> Function:
    return Function.of(functools.partial(_large_margin, targets, exist, push), "loss")


def target_neighbors(examples: Examples, k: int, size: int, space: Any = None) -> tuple[Array, Array]:
    """Each row's nearest classmates in the scaled input space, and which of them exist, padded to `size` rows."""
    x = whole(embed(examples.scaler, examples.x)) if space is None else space.coordinates()
    return pad_zeros(to_host(neighbors_by_class(x, whole(examples.codes), k, True, examples.weights)), size)
