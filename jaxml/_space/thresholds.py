"""The default threshold: halfway between the RMS distances of same pairs and of different ones."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxml._runtime.jit import jit
from jaxml._runtime.numerics import dot, nonzero, safe_sqrt, typical_row, weighted_mean
from jaxml._runtime.types import AnyArray


def _normalized(z: Array) -> tuple[Array, Array]:
    """The embeddings near 0 and within 1, and the unit that they are then in."""
    unit = nonzero(lax.stop_gradient(abs(z - typical_row(z)).max()))
    return (z - typical_row(z)) / unit, unit


@jit()
def midway(z: Array, codes: Array, weights: Array) -> Array:
    """From a few hundred embeddings and their labels, by the classes' moments."""
    (z, unit), mates = _normalized(z), (codes[:, None] == codes) * weights
    masses, total = mates.sum(axis=1), weights.sum()
    means = dot(mates, z) / nonzero(masses)[:, None]
    inside = weights * ((z - means) ** 2).sum(axis=1)
    between = dot(weights, ((means - weighted_mean(z, weights)) ** 2).sum(axis=1))
    within = 2 * dot(masses, inside) / nonzero(dot(weights, masses - weights))
    across = 2 * (dot(total - masses, inside) + total * between) / nonzero(dot(weights, total - masses))
    return unit * (safe_sqrt(within) + safe_sqrt(across)) / 2


class Compared(NamedTuple):
    """Listed pairs. `rows` has the numbers of all their first members, and then of their second ones."""

    rows: AnyArray
    same: AnyArray
    weights: AnyArray


def midway_of_pairs(z: Array, same: Array, weights: Array) -> Array:
    """From the embeddings of `Compared.rows`. With no different pair, any two of those rows stand in for one."""
    (z, unit), alike, unlike = _normalized(z), weights * same, weights * ~same
    squares = ((z[: len(same)] - z[len(same) :]) ** 2).sum(axis=1)
    within, across = (dot(each, squares) / nonzero(each.sum()) for each in (alike, unlike))
    across = jnp.where(unlike.any(), across, 2 * z.var(axis=0, where=jnp.tile(weights > 0, 2)[:, None]).sum())
    return unit * (safe_sqrt(within) + safe_sqrt(across)) / 2
