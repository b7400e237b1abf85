"""Drawing a few classes, and a few rows of each, in a time that does not grow with the data."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxml._pairs.sweeps import shuffled
from jaxml._runtime.numerics import hashed
from jaxml._runtime.tracing import namespace
from jaxml._runtime.types import AnyArray

# A draw takes only a shuffle's first places. Their chance of staying put, 2 ** -rounds, must be far below 1 / classes.
_ROUNDS = 32


class Classes(NamedTuple):
    """Where the rows of each class are. Every array has one entry a row, so that the labels may be traced."""

    order: AnyArray
    """The rows, sorted by class."""
    starts: AnyArray
    """Where each class starts in `order`. The classes that are large enough come first."""
    sizes: AnyArray


def classes_of(codes: AnyArray, least_rows: int) -> tuple[Classes, AnyArray, AnyArray]:
    """The classes, the number that have `least_rows` or more, and the number of the others."""
    xp = namespace(codes)
    order = xp.argsort(codes, stable=True)
    first, end = (xp.searchsorted(codes[order], codes[order], side=side) for side in ("left", "right"))
    sizes = (end - first) * (first == xp.arange(len(codes)))
    starts, usable = xp.argsort(sizes < least_rows, stable=True), (sizes >= least_rows).sum()
    found = Classes(*(each.astype("uint32") for each in (order, starts, sizes[starts])))
    return found, usable, (sizes > 0).sum() - usable


def draw(
    classes: Classes, usable: Array, key_bits: Array, episodes: Array, ways: int, slots: int
) -> tuple[Array, Array]:
    """Row numbers of shape (episodes, ways, slots), and the sizes of their classes. A small class's rows repeat.

    An episode's rows follow from the key and its number alone.
    """
    seeds = hashed(hashed(episodes[:, None] + hashed(key_bits[0])) ^ key_bits[-1])
    way, slot = jnp.arange(ways, dtype=jnp.uint32), jnp.arange(slots, dtype=jnp.uint32)
    chosen = shuffled(way, usable, seeds, _ROUNDS)
    starts, sizes = classes.starts[chosen][..., None], classes.sizes[chosen][..., None]
    places = shuffled(slot % sizes, sizes, hashed(hashed(seeds) + way)[..., None], _ROUNDS)
    return jnp.asarray(classes.order[starts + places]), jnp.asarray(sizes)
