"""Losses: pure functions of arrays, summed in float32 at least.

A margin loss maps t = r (1 - d²) to a cost, where r is +1 for a same pair and -1 for a different
one. Any elementwise function of t can stand in for `hinge`.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxml import distances
from jaxml._inputs import labels
from jaxml._runtime.numerics import as_float, nonzero
from jaxml._runtime.tracing import broadcasting
from jaxml.typing import Labels, Margin

__all__ = ["all_pairs_loss", "hinge", "pair_loss", "smooth_hinge", "squared"]


def hinge(t: ArrayLike, margin: ArrayLike = 1.0) -> Array:
    """max(0, 1 - t / margin).

    Args:
        t: The pairs' margins.
        margin: The t from which a pair costs nothing.

    Returns:
        Each pair's cost.

    Example:
        >>> hinge(jnp.array([-1.0, 0.5, 2.0])).tolist()
        [2.0, 0.5, 0.0]

    References:
        Maurer, Learning Similarity with Operator-valued Large-margin Classifiers, JMLR 9, 2008.
    """
    return jax.nn.relu(1 - as_float(t) / margin)


def smooth_hinge(t: ArrayLike, margin: ArrayLike = 1.0, width: ArrayLike = 0.5) -> Array:
    """The hinge h with its corner rounded: h² / 2 width up to h = width, then h - width / 2.

    Args:
        t: The pairs' margins.
        margin: The t from which a pair costs nothing.
        width: How much of the corner is rounded.

    Returns:
        Each pair's cost.

    Example:
        >>> smooth_hinge(jnp.array([-1.0, 0.75, 2.0])).tolist()
        [1.75, 0.0625, 0.0]
    """
    violation = hinge(t, margin)
    return jnp.where(violation < width, violation**2 / (2 * width), violation - width / 2)


def squared(predictions: ArrayLike, targets: ArrayLike = 1.0) -> Array:
    """(predictions - targets)². With one argument it is a margin loss.

    Args:
        predictions: Any array.
        targets: An array that broadcasts against it.

    Returns:
        Each entry's cost.

    Example:
        >>> squared(jnp.array([1.0, 3.0]), jnp.array([1.0, 1.0])).tolist()
        [0.0, 4.0]
    """
    return (as_float(predictions) - as_float(targets)) ** 2


def pair_loss(
    squared_distances: ArrayLike, same: ArrayLike, margin: Margin = 1.0, loss: Callable[[Array], Array] = hinge
) -> Array:
    """`loss(t / margin)` for each pair.

    Args:
        squared_distances: The pairs' d².
        same: Booleans, 1 / 0 or +1 / -1.
        margin: One number, or one each for (same, different).
        loss: An elementwise function.

    Returns:
        Each pair's cost.

    Example:
        >>> pair_loss(jnp.array([0.5, 0.5]), jnp.array([True, False]), margin=(1.0, 0.5)).tolist()
        [0.5, 2.0]
    """
    same_margin, different_margin = margin if isinstance(margin, tuple | list) else (margin, margin)
    slack, same = 1 - as_float(squared_distances), as_float(same) > 0
    if slack.ndim == 1 and same.shape == (len(slack), 1):
        same = same[:, 0]
    return loss(jnp.where(same, slack * (1 / same_margin), -slack * (1 / different_margin)))


@broadcasting()
def all_pairs_loss(
    z: Float[Array, "n r"], y: Labels, margin: Margin = 1.0, loss: Callable[[Array], Array] = hinge
) -> Float[Array, ""]:
    """The mean `pair_loss` within a batch of embeddings, for training an encoder.

    Args:
        z: The embeddings.
        y: Their labels.
        margin: One number, or one each for (same, different).
        loss: An elementwise function.

    Returns:
        A mean in which same and different pairs weigh half each, and no point is paired with itself.

    Example:
        >>> all_pairs_loss(jnp.array([[0.0], [1.0], [5.0]]), jnp.array([0, 0, 1])).item()
        0.5
    """
    codes = jnp.asarray(labels.comparable(y, z, "z"))
    same = codes[:, None] == codes
    costs = pair_loss(distances.squared_euclidean(z, z), same, margin, loss)
    alike, unlike = same & ~jnp.eye(len(z), dtype=bool), ~same
    return (costs.sum(where=alike) / nonzero(alike.sum()) + costs.sum(where=unlike) / nonzero(unlike.sum())) / 2
