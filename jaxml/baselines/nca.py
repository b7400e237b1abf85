"""Neighbourhood components analysis."""

from collections.abc import Callable

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxml import learn
from jaxml._inputs import settings
from jaxml._model.metric import Metric
from jaxml._pairs.row_losses import on_embeddings
from jaxml._runtime.numerics import dot, gathered, ones_where, typical_row
from jaxml._runtime.tracing import constant
from jaxml._space.space import with_same_pairs
from jaxml.typing import Anchors, Features, Kernel, Label, Labels, Numbers, Rows

__all__ = ["fit", "objective"]


def _neighbour_weights(z: Array, weights: Array, rows: Array) -> Array:
    """How likely each of `rows` is to draw each other row, up to a factor."""
    columns = (z - constant(typical_row(z))).T  # A common offset would cancel catastrophically.
    # Of -‖a - b‖² = 2 a·b - ‖b‖² - ‖a‖², the last term is part of the factor.
    scores = dot(2 * gathered(columns.T, rows), columns) - (
        (columns**2).sum(axis=0) + jnp.where(weights > 0, 0, jnp.inf)
    )
    scores += jnp.where(rows[:, None] == jnp.arange(len(z)), -jnp.inf, 0)
    return weights * jnp.exp(scores - constant(scores).max(axis=1, keepdims=True))


def _soft_error(z: Array, codes: Array, weights: Array, rows: Array) -> Array:
    odds = _neighbour_weights(z, weights, rows)
    return (odds * ones_where(codes[rows, None] != codes)).sum(axis=1) / odds.sum(axis=1)


def objective(z: Array, y: Labels) -> Array:
    """Compute NCA's loss: the chance of error when each row takes the label of another, drawn with odds exp(-d²).

    Args:
        z: Row i is the embedding of example i.
        y: Entry i is the label of example i.

    Returns:
        The mean over the rows.

    Examples:
        >>> objective(jnp.zeros((3, 1)), jnp.array([0, 0, 1])).item()
        0.666...
    """
    return on_embeddings(_soft_error, z, y)


def fit(
    x: Rows,
    y: Labels,
    *,
    key: Array,
    kernel: Kernel | None = None,
    anchors: Anchors | None = None,
    rank: int | None = None,
    lam: ArrayLike = 0.0,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int | None = None,
    max_steps: int = 5000,
    tol: float = 0.02,
    standardize: bool | str = "auto",
    features: Features | None = None,
    sample_weight: Numbers | None = None,
    unlabeled: Label | None = None,
    num_classes: int | None = None,
    init: Metric | None = None,
    callback: Callable[[learn.DescentFit], bool | None] | None = None,
    progress: bool | None = None,
) -> learn.DescentFit:
    """Minimise `objective`, the leave-one-out error of a soft nearest-neighbour rule.

    `learn.space` and `learn.minimize` describe the arguments that all learners share.

    Args:
        rank: The embedding has this many dimensions. The default is 128, or the feature space's dimension if that is
            less.
        lam: The penalty lam ‖T‖² is added. Without it, a larger scale is usually better still, so the objective has
            no minimum and the fit has no derivative.
        batch_size: Each step compares this many rows with all the others, 256 by default.
        sample_weight: A row's weight multiplies both its error and its odds of being drawn as a neighbour.

    Returns:
        A `DescentFit`.

    Examples:
        >>> import jax
        >>> x = jnp.array([[0.0, 0.0], [0.1, 5.0], [1.0, 0.1], [1.1, 4.9]])
        >>> bool(fit(x, [0, 0, 1, 1], key=jax.random.key(0)).objective < 0.01)
        True

    References:
        Goldberger, Roweis, Hinton and Salakhutdinov, Neighbourhood Components Analysis, NIPS 2004.
    """
    space = learn.space(
        x, y, kernel=kernel, anchors=anchors, key=key, standardize=standardize, features=features,
        sample_weight=sample_weight, unlabeled=unlabeled, num_classes=num_classes, progress=progress,
    )  # fmt: skip
    return learn.minimize(
        learn.RowLoss(_soft_error), with_same_pairs(space), key=key, rank=rank, init=init, optimizer=optimizer,
        lam=settings.optional_weight(lam, "lam"), batch_size=batch_size, max_steps=max_steps, tol=tol,
        callback=callback, progress=progress,
    )  # fmt: skip
