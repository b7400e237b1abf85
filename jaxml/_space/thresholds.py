"""The default threshold: halfway between the RMS distances of same pairs and of different ones."""

from typing import NamedTuple

import numpy as np
from jax import Array

from jaxml._pairs.classes import ClassIndex
from jaxml._runtime.blocks import sample_index
from jaxml._runtime.compilation import compiled
from jaxml._runtime.numerics import constant, dot, nonzero, safe_sqrt, segment_sum, typical_row
from jaxml._runtime.tracing import is_traced, namespace
from jaxml._runtime.types import AnyArray

_PAIRS_OF_A_KIND = 256


@compiled(portable=True)
def _midway(z: Array, classes: Array, weights: Array) -> Array:
    """Halfway between the RMS distances within and across classes, from the classes' moments."""
    unit = nonzero(constant(abs(z - typical_row(z)).max()))
    z, masses = (z - typical_row(z)) / unit, segment_sum(weights, classes, len(z))
    means = segment_sum(weights[:, None] * z, classes, len(z)) / nonzero(masses)[:, None]
    scatters = segment_sum(weights * ((z - means[classes]) ** 2).sum(axis=1), classes, len(z))
    total, centre = masses.sum(), dot(masses, means) / masses.sum()
    between = dot(masses, ((means - centre) ** 2).sum(axis=1))
    within = 2 * dot(masses, scatters) / nonzero(dot(weights, masses[classes] - weights))
    across = 2 * (dot(total - masses, scatters) + total * between) / nonzero(dot(masses, total - masses))
    return unit * (safe_sqrt(within) + safe_sqrt(across)) / 2


def midway(z: AnyArray, codes: AnyArray, weights: AnyArray) -> AnyArray:
    """From embeddings and their labels."""
    return _midway(z, ClassIndex.of(codes).first, weights)


class Compared(NamedTuple):
    """Listed pairs. `rows` has the numbers of all their first members, and then of their second ones."""

    rows: AnyArray
    same: AnyArray
    weights: AnyArray

    @staticmethod
    def of(members: tuple[np.ndarray, ...], same: AnyArray | None, weights: AnyArray) -> "Compared":
        """A sample of each kind of pair. A triplet or quadruplet is a same pair, and then a different one."""
        if same is None:
            same, weights = np.arange(2 * len(weights)) < len(weights), namespace(weights).tile(weights, 2)
            members = np.append(members[0], members[0 if len(members) == 3 else 2]), np.append(members[1], members[-1])
        kinds = [np.arange(len(same))] if is_traced(same) else [np.flatnonzero(same), np.flatnonzero(~same)]
        index = np.concatenate([pairs[sample_index(len(pairs), _PAIRS_OF_A_KIND)] for pairs in kinds])
        return Compared(np.concatenate([side[index] for side in members]), same[index], weights[index])


@compiled(portable=True)
def midway_of_pairs(z: Array, same: Array, weights: Array) -> Array:
    """From the embeddings of `Compared.rows`. With no different pair, any two of those rows stand in for one."""
    unit = nonzero(constant(abs(z - typical_row(z)).max()))
    z, alike, unlike = (z - typical_row(z)) / unit, weights * same, weights * ~same
    squares = ((z[: len(same)] - z[len(same) :]) ** 2).sum(axis=1)
    within, across = (dot(each, squares) / nonzero(each.sum()) for each in (alike, unlike))
    across = namespace(z, unlike).where(unlike.any(), across, 2 * z.var(axis=0).sum())
    return unit * (safe_sqrt(within) + safe_sqrt(across)) / 2
