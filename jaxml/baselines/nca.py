"""Neighbourhood components analysis."""

from collections.abc import Callable

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxml import learn
from jaxml._inputs import settings
from jaxml._model.metric import Metric
from jaxml._pairs import sweeps
from jaxml._pairs.classes import ClassIndex
from jaxml._pairs.row_losses import on_embeddings
from jaxml._runtime.numerics import dot, gathered, nonzero, ones_where, typical_row
from jaxml._runtime.pytree import pytree, static
from jaxml._runtime.tracing import constant, to_host
from jaxml._runtime.types import AnyArray
from jaxml._space.problem import Embed, StepLoss
from jaxml._space.space import with_same_pairs
from jaxml.typing import Anchors, Features, Kernel, Label, Labels, Numbers, Rows

__all__ = ["fit", "objective"]

_SAMPLE_ROWS = 1024


def _neighbour_weights(z: Array, weights: Array, rows: Array) -> Array:
    """How likely each of `rows` is to draw each other row, up to a factor."""
    columns = (z - constant(typical_row(z))).T  # A common offset would cancel catastrophically.
    # Of -‖a - b‖² = 2 a·b - ‖b‖² - ‖a‖², the last term is part of the factor.
    scores = dot(2 * gathered(columns.T, rows), columns) - (
        (columns**2).sum(axis=0) + jnp.where(weights > 0, 0, jnp.inf)
    )
    scores += jnp.where(rows[:, None] == jnp.arange(len(z)), -jnp.inf, 0)
    return weights * jnp.exp(scores - constant(scores).max(axis=1, keepdims=True, initial=jnp.finfo(z.dtype).min))


def _soft_error(z: Array, codes: Array, weights: Array, rows: Array) -> Array:
    odds = _neighbour_weights(z, weights, rows)
    return (odds * ones_where(codes[rows, None] != codes)).sum(axis=1) / nonzero(odds.sum(axis=1))


@pytree
class _WithinSample:
    """A batch is a sample of rows. The first few draw their neighbours from all of it."""

    whole: StepLoss
    codes: Array
    weights: Array
    queries: int = static()

    def __call__(self, embed: Embed, batch: Array | None, params: None) -> Array:
        if batch is None:
            return self.whole(embed, None, params)
        weights = self.weights[batch]
        errors = _soft_error(embed(batch), self.codes[batch], weights, jnp.arange(self.queries))
        return dot(weights[: self.queries], errors) / nonzero(weights[: self.queries].sum())


def _codes(space: learn.Space) -> Array:
    assert space.codes is not None
    return space.codes


class _Sampled(learn.RowLoss):
    """Steps whose cost does not grow with the training set."""

    def _sample_size(self, space: learn.Space, batch_size: int | None) -> int | None:
        size = batch_size and max(_SAMPLE_ROWS, 2 * batch_size)
        return size if size and 2 * size <= len(space) else None

    def loss(self, space: learn.Space, batch_size: int | None) -> StepLoss:
        whole = super().loss(space, batch_size)
        if batch_size is None or self._sample_size(space, batch_size) is None:
            return whole
        return _WithinSample(whole, *space.pad(to_host((_codes(space), space.weights))), batch_size)

    def sampler(self, space: learn.Space, batch_size: int) -> Callable[[Array, AnyArray, int], AnyArray]:
        if (size := self._sample_size(space, batch_size)) is None:
            return super().sampler(space, batch_size)
        # Rows come in groups of classmates, so each has some in the sample however many classes there are.
        return sweeps.over_rows(space.pad(ClassIndex.of(to_host(_codes(space)))), size)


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
        batch_size: Each step finds neighbours for this many rows, 256 by default. From 2048 rows on, and without
            `lam`, it looks among a fresh sample of 1024 rows, or of twice the batch.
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
    penalty = settings.optional_weight(lam, "lam")
    # A penalty gives the objective a minimum, which a sample of neighbours would move.
    loss = (_Sampled if penalty is None else learn.RowLoss)(_soft_error)
    return learn.minimize(
        loss, with_same_pairs(space), key=key, rank=rank, init=init, optimizer=optimizer,
        lam=penalty, batch_size=batch_size, max_steps=max_steps, tol=tol,
        callback=callback, progress=progress,
    )  # fmt: skip
