"""Losses on all the pairs within a batch."""

from collections.abc import Callable

import jax
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxml._inputs import settings
from jaxml._runtime.numerics import as_float, nonzero
from jaxml._runtime.sharding import reduces_rows
from jaxml._runtime.tracing import broadcasting
from jaxml.losses._batch import Memory, comparisons, cosines, log_sum_exp, mean, squared_distances
from jaxml.losses._margins import hinge, pair_loss
from jaxml.typing import Label, Labels, Margin


@reduces_rows
@broadcasting()
def all_pairs_loss(
    z: Float[Array, "n r"],
    y: Labels,
    margin: Margin = 1.0,
    loss: Callable[[Array], Array] = hinge,
    *,
    memory: Memory | None = None,
    unlabeled: Label | None = None,
) -> Float[Array, ""]:
    """The mean `pair_loss` within a batch of embeddings, for training an encoder.

    Args:
        z: The embeddings.
        y: Pass one label a row, or a matrix of flags with a column for each label. Rows that share any are classmates.
        margin: One number, or one each for (same, different), as a tuple or an array.
        loss: An elementwise function.
        memory: `(z_more, y_more)`: further rows to compare with, such as the embeddings of earlier batches.
        unlabeled: Rows with this label are left out, as are rows with no flag. They may hold any finite values.

    Returns:
        A mean in which same and different pairs weigh half each, and no point is paired with itself.

    Examples:
        >>> import jax.numpy as jnp
        >>> all_pairs_loss(jnp.array([[0.0], [1.0], [5.0]]), jnp.array([0, 0, 1])).item()
        0.5
    """
    if not len(z):
        return as_float(z).sum()
    rows, others, positive, negative = comparisons(z, y, memory, unlabeled)
    costs = pair_loss(squared_distances(rows, others), ~negative, settings.split_margin(margin), loss)
    return (
        costs.sum(where=positive) / nonzero(positive.sum()) + costs.sum(where=negative) / nonzero(negative.sum())
    ) / 2


@reduces_rows
@broadcasting()
def multi_similarity_loss(
    z: Float[Array, "n r"], y: Labels, *, alpha: ArrayLike = 2.0, beta: ArrayLike = 50.0, base: ArrayLike = 0.5,
    memory: Memory | None = None,
    unlabeled: Label | None = None,
) -> Float[Array, ""]:  # fmt: skip
    """A soft maximum of how far each row's positives fall below the cosine `base`, and its negatives above it.

    With cosines s, a row costs log(1 + Σ₊ exp(alpha (base - s))) / alpha + log(1 + Σ₋ exp(beta (s - base))) / beta.
    It equals pytorch-metric-learning's `MultiSimilarityLoss`.

    Args:
        z: The embeddings.
        y: Pass one label a row, or a matrix of flags with a column for each label. Rows that share any are classmates.
        alpha: A larger value attends more to the farthest positives.
        beta: A larger value attends more to the nearest negatives.
        base: The cosine that should part positives from negatives.
        memory: `(z_more, y_more)`: further rows to compare with, such as the embeddings of earlier batches.
        unlabeled: Rows with this label are left out, as are rows with no flag. They may hold any finite values.

    Returns:
        The mean over the rows.

    Examples:
        >>> import jax.numpy as jnp
        >>> round(multi_similarity_loss(jnp.eye(2), [0, 0]).item(), 4)
        0.6566

    References:
        Wang and others, Multi-Similarity Loss with General Pair Weighting for Deep Metric Learning, CVPR 2019.
    """
    alpha, beta = settings.positive(alpha, "alpha"), settings.positive(beta, "beta")
    if not len(z):
        return as_float(z).sum()
    rows, others, positive, negative = comparisons(z, y, memory, unlabeled)
    excess = cosines(rows, others) - base
    pull, push = log_sum_exp(-(excess * alpha), positive), log_sum_exp(excess * beta, negative)
    return mean(jax.nn.softplus(pull) / alpha + jax.nn.softplus(push) / beta, (positive | negative).any(axis=1))


@reduces_rows
@broadcasting()
def circle_loss(
    z: Float[Array, "n r"], y: Labels, *, margin: ArrayLike = 0.4, scale: ArrayLike = 80.0,
    memory: Memory | None = None, unlabeled: Label | None = None,
) -> Float[Array, ""]:  # fmt: skip
    """A soft maximum of the gap between a row's negative and positive cosines, each weighted by how far it has to go.

    As in the paper, those weights count as constants in the gradient, which is therefore not the slope of the value.
    It equals pytorch-metric-learning's `CircleLoss`, whose `m` and `gamma` are `margin` and `scale`.

    Args:
        z: The embeddings.
        y: Pass one label a row, or a matrix of flags with a column for each label. Rows that share any are classmates.
        margin: Positives should have a cosine above 1 - margin, and negatives one below margin.
        scale: A larger value attends more to the worst pairs.
        memory: `(z_more, y_more)`: further rows to compare with, such as the embeddings of earlier batches.
        unlabeled: Rows with this label are left out, as are rows with no flag. They may hold any finite values.

    Returns:
        The mean over the rows that have both a positive and a negative, or 0 if there are none.

    Examples:
        >>> import jax.numpy as jnp
        >>> round(circle_loss(jnp.eye(3), [0, 0, 1]).item(), 2)
        54.4

    References:
        Sun and others, Circle Loss: A Unified Perspective of Pair Similarity Optimization, CVPR 2020.
    """
    if not len(z):
        return as_float(z).sum()
    rows, others, positive, negative = comparisons(z, y, memory, unlabeled)
    similar, scale = cosines(rows, others), settings.positive(scale, "scale")
    fixed = jax.lax.stop_gradient(similar)
    pull = log_sum_exp(jax.nn.relu(1 - fixed + margin) * (1 - similar - margin) * scale, positive)
    push = log_sum_exp(jax.nn.relu(fixed + margin) * (similar - margin) * scale, negative)
    return mean(jax.nn.softplus(pull + push), positive.any(axis=1) & negative.any(axis=1))
