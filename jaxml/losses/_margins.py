"""Costs of single pairs, from their margins."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxml._inputs import labels, settings
from jaxml._papers import maurer as paper
from jaxml._runtime.numerics import as_float
from jaxml.typing import Margin

# An optimum under the hinge moves in small jerks as pairs cross the corner. A narrower rounding would follow those,
# and not their trend.
_ROUNDING = 0.3


def _aligned(a: Array, b: Array) -> tuple[Array, Array]:
    """A column and a vector of one length go entry by entry, where broadcasting would make a table."""
    if b.ndim == 1 and a.shape == (len(b), 1):
        return a[:, 0], b
    if a.ndim == 1 and b.shape == (len(a), 1):
        return a, b[:, 0]
    return a, b


def hinge(t: ArrayLike, margin: ArrayLike = 1.0) -> Array:
    """max(0, 1 - t / margin).

    Args:
        t: The pairs' margins.
        margin: The t from which a pair costs nothing.

    Returns:
        Each pair's cost.

    Examples:
        >>> hinge(jnp.array([-1.0, 0.5, 2.0])).tolist()
        [2.0, 0.5, 0.0]

    References:
        Maurer, Learning Similarity with Operator-valued Large-margin Classifiers, JMLR 9, 2008.
    """
    return paper.hinge(as_float(t) / settings.positive(margin, "margin"))


def smooth_hinge(t: ArrayLike, margin: ArrayLike = 1.0, width: ArrayLike = 0.5) -> Array:
    """The hinge h with its corner rounded: h² / 2 width up to h = width, then h - width / 2.

    Args:
        t: The pairs' margins.
        margin: The t from which a pair costs nothing.
        width: How much of the corner is rounded.

    Returns:
        Each pair's cost.

    Examples:
        >>> smooth_hinge(jnp.array([-1.0, 0.75, 2.0])).tolist()
        [1.75, 0.0625, 0.0]
    """
    violation, width = hinge(t, margin), settings.positive(width, "width")
    return jnp.where(violation < width, violation**2 / (2 * width), violation - width / 2)


def squared(predictions: ArrayLike, targets: ArrayLike = 1.0) -> Array:
    """(predictions - targets)². With one argument it is a margin loss.

    Args:
        predictions: Any array.
        targets: An array that broadcasts against it.

    Returns:
        Each entry's cost.

    Examples:
        >>> squared(jnp.array([1.0, 3.0]), jnp.array([1.0, 1.0])).tolist()
        [0.0, 4.0]
    """
    predictions, targets = _aligned(as_float(predictions), as_float(targets))
    return (predictions - targets) ** 2


def pair_loss(
    squared_distances: ArrayLike, same: ArrayLike, margin: Margin = 1.0, loss: Callable[[Array], Array] = hinge
) -> Array:
    """`loss(t / margin)` for each pair.

    Args:
        squared_distances: The pairs' d².
        same: Booleans, 1 / 0 or +1 / -1.
        margin: One number, or one each for (same, different). An array that broadcasts against the pairs gives
            each pair its own margin, and any other array of two means (same, different). If there may be only one or
            two pairs, write `tuple(margin)` for that.
        loss: An elementwise function.

    Returns:
        Each pair's cost.

    Examples:
        >>> pair_loss(jnp.array([0.5, 0.5]), jnp.array([True, False]), margin=(1.0, 0.5)).tolist()
        [0.5, 2.0]
    """
    squares, flags = _aligned(as_float(squared_distances), jnp.asarray(labels.comparable_flags(same)))
    pairs = jnp.broadcast_shapes(squares.shape, flags.shape)
    margins = settings.split_margin(margin, per_pair=not pairs or pairs[-1] <= 2)
    same_margin, different_margin = (settings.positive(each, "margin") for each in margins)
    return paper.pair_loss(labels.nan_unless_flags(squares, flags), flags > 0, (same_margin, different_margin), loss)


def rounded_hinge(t: Array) -> Array:
    """max(0, 1 - t), with its corner rounded evenly on both sides. It stands in wherever a Hessian is needed."""
    return smooth_hinge(t - _ROUNDING / 2, width=_ROUNDING)
