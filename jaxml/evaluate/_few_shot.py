"""N-way K-shot accuracy."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxml._inputs import labels, settings
from jaxml._pairs.classes import ClassIndex
from jaxml._pairs.episodes import draw
from jaxml._runtime.blocks import map_rows, with_settings
from jaxml._runtime.limits import require_memory
from jaxml._runtime.padding import padded_batch
from jaxml._runtime.pytree import describe
from jaxml._runtime.tracing import broadcasting, constant, to_host, upper_bound
from jaxml.evaluate._embeddings import count_beside, embeddings, mean, unsharded
from jaxml.typing import Labels, Rows


class FewShot(NamedTuple):
    """The mean accuracy over the episodes."""

    accuracy: float
    interval: float
    """The half-width of its 95% confidence interval. That covers the draw of episodes, not of the classes."""
    skipped: int
    """The classes left out for having no row beyond the shots."""

    def __repr__(self) -> str:
        return describe("FewShot", **self._asdict())


def _accuracies(
    ways: int, shots: int, queries: int, shared: tuple[Array, ClassIndex, Array, Array, Array], episodes: Array
) -> Array:
    """The accuracy in each of the numbered `episodes`, whose rows follow from the key and the number alone."""
    z, classes, leaders, usable, key_bits = shared
    rows, sizes = draw(classes, leaders, usable, key_bits, episodes, ways, shots + queries)
    drawn = z[rows]  # Episodes × ways × slots × columns.
    # Comparing with a class's sum, not its mean, keeps ties between integer embeddings exact.
    sums = drawn[:, :, :shots].sum(axis=2)
    squares = jnp.sum((shots * drawn[:, :, shots:, None] - sums[:, None, None]) ** 2, axis=-1)
    right = squares.argmin(axis=-1) == jnp.arange(ways)[:, None]
    return jnp.mean(right, axis=(1, 2), where=shots + jnp.arange(queries) < sizes, dtype=z.dtype)


@broadcasting()
def few_shot_accuracy(
    z: Rows, y: Labels, *, key: Array, ways: int = 5, shots: int = 1, queries: int = 15, episodes: int = 1000
) -> FewShot:
    """The accuracy of the nearest class mean, in random episodes of a few classes with a few examples each.

    Args:
        z: The embeddings.
        y: Their labels.
        key: Draws the episodes.
        ways: The classes in an episode.
        shots: The examples of each, whose mean stands for it.
        queries: The other rows of each that are classified, or all of them if there are fewer.
        episodes: The episodes to average over.

    Returns:
        A `FewShot`.

    Examples:
        >>> import jax
        >>> few_shot_accuracy([[0.0], [0.1], [5.0], [5.1]], [0, 0, 1, 1], key=jax.random.key(0), ways=2)
        FewShot(accuracy=1, interval=0, skipped=0)

    References:
        Snell, Swersky and Zemel, Prototypical Networks for Few-shot Learning, NIPS 2017.
    """
    (z,), valid, *_ = embeddings({"z": z})
    ways, shots = settings.count(ways, "ways", 2), settings.count(shots, "shots")
    queries, episodes = settings.count(queries, "queries"), settings.count(episodes, "episodes", 2)
    key_bits = settings.key_bits(settings.random_key(key))
    require_memory(64 * episodes, f"Drawing {episodes} episodes", "Pass fewer episodes.")
    classes = ClassIndex.of(labels.encode(unsharded(y), z, x_name="z").codes)
    leaders, usable, skipped = classes.leaders(shots + 1)
    enough = settings.require(
        usable >= ways, f"ways is {ways}, but only {usable} classes have more than shots={shots} rows."
    )
    queries = max(min(queries, upper_bound(classes.size.max(), len(z)) - shots), 1)
    rows, (classes, leaders), _ = padded_batch(constant(z), (classes, leaders))
    shared = rows, classes, leaders, usable.astype("uint32"), key_bits
    block, width = with_settings(_accuracies, (ways, shots, queries)), ways * (shots + queries) * max(ways, z.shape[1])
    scores = to_host(map_rows(block, shared, np.arange(episodes, dtype=np.uint32), width=width, least=1))
    valid = valid & enough
    accuracy = mean(scores, valid)
    interval = mean(1.96 * scores.astype(float).std(ddof=1) / episodes**0.5, valid)
    return FewShot(accuracy, interval, count_beside(accuracy, skipped))
