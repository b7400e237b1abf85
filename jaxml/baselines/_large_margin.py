"""The large-margin loss that LMNN and GB-LMNN minimise."""

import functools

import jax.numpy as jnp
from jax import Array

from jaxml import distances
from jaxml._model.metric import embed
from jaxml._neighbors.classmates import neighbors_by_class
from jaxml._runtime.functions import Function
from jaxml._runtime.numerics import gathered, ones_where
from jaxml._runtime.padding import trim
from jaxml._runtime.placement import gather_shards
from jaxml._runtime.types import AnyArray, Scalar
from jaxml._space import supervision
from jaxml._space.examples import Examples, scaler_of
from jaxml.losses._margins import rounded_hinge


def _hinges(reach: Array, squares: Array, weights: Array) -> Array:
    """Σⱼ Σₗ weights[i, l] [reach[i, j] - squares[i, l]]₊ for each i."""
    # As linear terms over the active pairs, so that the gradient needs one table for all j.
    active = [ones_where(each[:, None] > squares) * weights for each in reach.T]
    impostors = jnp.stack([each.sum(axis=1) for each in active], axis=1)
    return (impostors * reach).sum(axis=1) - (sum(active) * squares).sum(axis=1)


def _rounded_hinges(reach: Array, squares: Array, weights: Array) -> Array:
    """The same with rounded corners. A reach of 0 stands for a missing target."""
    terms = [(each > 0) * (weights * rounded_hinge(1 + squares - each[:, None])).sum(axis=1) for each in reach.T]
    return jnp.stack(terms).sum(axis=0)


def _large_margin(
    targets: AnyArray,
    exist: AnyArray,
    push: Scalar,
    z: Array,
    codes: Array,
    weights: Array,
    rows: Array,
    *,
    smooth: bool,
) -> Array:
    """`exist` is false where a class is too small to give that many `targets`."""
    queries, exist = gathered(z, rows), exist[rows]
    pulls = jnp.sum((queries[:, None] - gathered(z, targets[rows])) ** 2, axis=-1)
    strangers = ones_where(codes[rows, None] != codes) * weights
    hinges = _rounded_hinges if smooth else _hinges
    pushes = hinges(jnp.where(exist, 1 + pulls, 0), distances.squared_euclidean(queries, z), strangers)
    return (1 - push) * (exist * pulls).sum(axis=1) + push * pushes


def row_loss(targets: AnyArray, exist: AnyArray, push: Scalar, smooth: bool = False) -> Function:
    return Function.of(functools.partial(_large_margin, targets, exist, push, smooth=smooth), "loss")


def target_neighbors(examples: Examples, k: int, points: AnyArray | None = None) -> tuple[AnyArray, AnyArray]:
    """Each row's nearest classmates among `points`, by default the scaled rows, and which of them exist."""
    codes, weights = supervision.unpadded(examples)
    assert codes is not None
    x = trim(gather_shards(embed(scaler_of(examples), examples.x)), examples.rows) if points is None else points
    return neighbors_by_class(x, codes, k, True, weights)
