"""Batches and episodes for training an encoder, as row numbers of a fixed shape.

Both functions can be traced in the key, so they go inside a compiled training step. Let that step close over the
labels: they are then sorted once, and an impossible request raises an error. Traced labels are sorted at every step,
and with them an impossible request gives -1 for every row.
"""

import jax.numpy as jnp
from jax import Array

from jaxml._inputs import labels, settings
from jaxml._pairs.classes import ClassIndex
from jaxml._pairs.episodes import draw
from jaxml._runtime.jit import jit
from jaxml._runtime.placement import gather_shards
from jaxml._runtime.tracing import to_host
from jaxml.typing import Labels

__all__ = ["balanced_batch", "episode"]


@jit("ways", "splits")
def _rows(
    key: Array, classes: ClassIndex, leaders: Array, usable: Array, ways: int, splits: tuple[int, ...]
) -> list[Array]:
    bits, first_episode = jnp.asarray(settings.key_bits(key)), jnp.zeros(1, jnp.uint32)
    rows = draw(classes, leaders, usable, bits, first_episode, ways, sum(splits))[0]
    rows = jnp.where(usable >= ways, rows[0].astype(jnp.int32), -1)
    return [part.ravel() for part in jnp.split(rows, splits[:-1], axis=1)]


def _sample(key: Array, y: Labels, name: str, ways: int, splits: tuple[int, ...], least_rows: int) -> list[Array]:
    key, ways = settings.random_key(key), settings.count(ways, name)
    codes = to_host(gather_shards(labels.encode(y, range(labels.length(y))).codes))
    settings.require(ways * least_rows <= len(codes), f"{name} is {ways}, but y has only {len(codes)} rows.")
    leaders, usable, _ = (classes := ClassIndex.of(codes)).leaders(least_rows)
    of_size = f" of at least {least_rows} rows" * (least_rows > 1)
    settings.require(usable >= ways, f"{name} is {ways}, but y has only {usable} classes{of_size}.")
    return _rows(key, classes, leaders, usable, ways, splits)


def balanced_batch(key: Array, y: Labels, *, classes: int = 32, each: int = 4) -> Array:
    """A batch with `each` rows from each of `classes` different classes, so that every row has positives.

    Every class is equally likely, whatever its size. One with fewer than `each` rows gives all of them, and then
    repeats them in turn.

    Args:
        key: Draws the batch.
        y: The label of every row of the data set.
        classes: How many classes the batch holds.
        each: How many rows it holds of each.

    Returns:
        A vector of `classes * each` row numbers, class by class.

    Examples:
        >>> import jax
        >>> sorted(balanced_batch(jax.random.key(0), ["a", "a", "b"], classes=2, each=2).tolist())
        [0, 1, 2, 2]
    """
    return _sample(key, y, "classes", classes, (settings.count(each, "each"),), 1)[0]


def episode(key: Array, y: Labels, *, ways: int = 5, shots: int = 1, queries: int = 15) -> tuple[Array, Array]:
    """An N-way K-shot episode: a few labelled examples of a few classes, and other rows of them to classify.

    No row comes twice, so a class with fewer than `shots + queries` rows is never drawn. The others are equally likely.

    Args:
        key: Draws the episode.
        y: The label of every row of the data set.
        ways: How many classes the episode holds.
        shots: How many support rows it holds of each.
        queries: How many query rows it holds of each.

    Returns:
        The `ways * shots` row numbers of the support, and the `ways * queries` of the queries. Both go class by
        class in the same order, so `jnp.repeat(jnp.arange(ways), shots)` labels the support within the episode.

    Examples:
        >>> import jax
        >>> support, queries = episode(jax.random.key(0), jnp.arange(40) % 10, ways=3, shots=1, queries=2)
        >>> support.shape, queries.shape
        ((3,), (6,))
    """
    splits = settings.count(shots, "shots"), settings.count(queries, "queries")
    support, asked = _sample(key, y, "ways", ways, splits, sum(splits))
    return support, asked
