"""N-way K-shot accuracy."""

from typing import NamedTuple

import numpy as np
from jax import Array

from jaxml._inputs import labels, settings
from jaxml._runtime.limits import require_memory
from jaxml._runtime.pytree import describe
from jaxml._space.held_out import by_class
from jaxml.evaluate._embeddings import embeddings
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

    Example:
        >>> import jax
        >>> few_shot_accuracy([[0.0], [0.1], [5.0], [5.1]], [0, 0, 1, 1], key=jax.random.key(0), ways=2)
        FewShot(accuracy=1, interval=0, skipped=0)

    References:
        Snell, Swersky and Zemel, Prototypical Networks for Few-shot Learning, NIPS 2017.
    """
    settings.not_traced("few_shot_accuracy", z, y, key)
    (z,), _ = embeddings(z=z)
    ways, shots, queries = (
        settings.count(ways, "ways", 2),
        settings.count(shots, "shots"),
        settings.count(queries, "queries"),
    )
    episodes, random = settings.count(episodes, "episodes", 2), settings.host_generator(settings.random_key(key))
    require_memory(64 * episodes, f"Drawing {episodes} episodes", "Pass fewer episodes.")
    classes = by_class(np.asarray(labels.encode(y, z, x_name="z").codes), random)
    usable = [rows for rows in classes if len(rows) > shots]
    if len(usable) < ways:
        raise ValueError(f"ways is {ways}, but only {len(usable)} classes have more than shots={shots} rows.")
    z, scores = np.asarray(z), np.empty(episodes)
    for episode in range(episodes):
        chosen = [usable[index] for index in random.choice(len(usable), ways, replace=False)]
        drawn = [
            z[random.choice(rows, min(shots + queries, len(rows)), replace=False)].astype(float) for rows in chosen
        ]
        means = np.stack([rows[:shots].mean(axis=0) for rows in drawn])
        right = [
            np.sum((rows[shots:, None] - means) ** 2, axis=2).argmin(axis=1) == way for way, rows in enumerate(drawn)
        ]
        scores[episode] = np.concatenate(right).mean()
    return FewShot(float(scores.mean()), float(1.96 * scores.std(ddof=1) / episodes**0.5), len(classes) - len(usable))
