"""Drawing a few classes, and a few rows of each, in a time that does not grow with the data."""

import jax.numpy as jnp
from jax import Array

from jaxml._pairs.classes import ClassIndex
from jaxml._pairs.sweeps import shuffled
from jaxml._runtime.numerics import hashed

# A draw takes only a shuffle's first places. Their chance of staying put, 2 ** -rounds, must be far below 1 / classes.
_ROUNDS = 32


def draw(
    classes: ClassIndex, leaders: Array, usable: Array, key_bits: Array, episodes: Array, ways: int, slots: int
) -> tuple[Array, Array]:
    """Row numbers of shape (episodes, ways, slots), and the sizes of their classes. A small class's rows repeat.

    `leaders` and `usable` come from `ClassIndex.leaders`. An episode's rows follow from the key and its number alone.
    """
    seeds = hashed(hashed(episodes[:, None] + hashed(key_bits[0])) ^ key_bits[-1])
    way, slot = jnp.arange(ways, dtype=jnp.uint32), jnp.arange(slots, dtype=jnp.uint32)
    chosen = leaders[shuffled(way, usable.astype(jnp.uint32), seeds, _ROUNDS)]
    starts, sizes = (each[chosen][..., None].astype(jnp.uint32) for each in (classes.first, classes.size))
    places = shuffled(slot % sizes, sizes, hashed(hashed(seeds) + way)[..., None], _ROUNDS)
    return jnp.asarray(classes.order[starts + places]), jnp.asarray(sizes)
