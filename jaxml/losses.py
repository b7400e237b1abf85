"""Losses: pure functions of arrays.

A margin loss maps t = r (1 - d²) to a cost, where r is +1 for a same pair and -1 for a different
one. Any elementwise function of t can stand in for `hinge`.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from jaxml import distances
from jaxml._runtime.numerics import nonzero

__all__ = ["all_pairs_loss", "hinge", "pair_loss", "smooth_hinge", "squared"]

_Margin = ArrayLike | tuple[ArrayLike, ArrayLike]


def hinge(t: ArrayLike, margin: ArrayLike = 1.0) -> Array:
    """max(0, 1 - t / margin) (Maurer 2008).

    >>> hinge(jnp.array([-1.0, 0.5, 2.0])).tolist()
    [2.0, 0.5, 0.0]
    """
    return jax.nn.relu(1 - jnp.asarray(t) / margin)


def smooth_hinge(t: ArrayLike, margin: ArrayLike = 1.0, width: ArrayLike = 0.5) -> Array:
    """The hinge h with its corner rounded: h² / 2 width up to h = width, then h - width / 2.

    >>> smooth_hinge(jnp.array([-1.0, 0.75, 2.0])).tolist()
    [1.75, 0.0625, 0.0]
    """
    violation = hinge(t, margin)
    return jnp.where(violation < width, violation**2 / (2 * width), violation - width / 2)


def squared(predictions: ArrayLike, targets: ArrayLike = 1.0) -> Array:
    """(predictions - targets)², elementwise. With one argument it is a margin loss.

    >>> squared(jnp.array([1.0, 3.0]), jnp.array([1.0, 1.0])).tolist()
    [0.0, 4.0]
    """
    return (jnp.asarray(predictions) - targets) ** 2


def pair_loss(
    squared_distances: ArrayLike, same: ArrayLike, margin: _Margin = 1.0, loss: Callable[[Array], Array] = hinge
) -> Array:
    """`loss(t / margin)` for each pair. `margin` is one number, or one each for (same, different).

    >>> pair_loss(jnp.array([0.5, 0.5]), jnp.array([True, False]), margin=(1.0, 0.5)).tolist()
    [0.5, 2.0]
    """
    same_margin, different_margin = margin if isinstance(margin, tuple | list) else (margin, margin)
    slack = 1 - jnp.asarray(squared_distances)
    return loss(jnp.where(jnp.asarray(same) > 0, slack * (1 / same_margin), -slack * (1 / different_margin)))


def all_pairs_loss(
    z: Float[Array, "n r"], y: Int[Array, " n"], margin: _Margin = 1.0, loss: Callable[[Array], Array] = hinge
) -> Float[Array, ""]:
    """The mean `pair_loss` within a batch of embeddings, for training an encoder.

    Same and different pairs weigh half each, and no point is paired with itself.

    >>> all_pairs_loss(jnp.array([[0.0], [1.0], [5.0]]), jnp.array([0, 0, 1])).item()
    0.5
    """
    same = jnp.asarray(y)[:, None] == jnp.asarray(y)
    costs = pair_loss(distances.squared_euclidean(z, z), same, margin, loss)
    alike, unlike = same & ~jnp.eye(len(z), dtype=bool), ~same
    return (costs.sum(where=alike) / nonzero(alike.sum()) + costs.sum(where=unlike) / nonzero(unlike.sum())) / 2
