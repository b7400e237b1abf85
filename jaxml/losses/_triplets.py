"""Triplet losses, which pull each row's positives nearer than its negatives."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxml._inputs import arrays, settings
from jaxml._runtime.numerics import as_float, nonzero, safe_sqrt, searchsorted, typical_row, unit_rows
from jaxml._runtime.sharding import reduces_rows
from jaxml._runtime.tracing import broadcasting, constant
from jaxml.losses._batch import Memory, comparisons, mean, squared_distances
from jaxml.losses._margins import hinge
from jaxml.typing import Label, Labels, Loss


def _costs(lead: Array, margin: ArrayLike, loss: Loss) -> Array:
    """From how much farther each negative is than its positive. The hinge needs no division, so its margin may be 0."""
    if loss is hinge:
        return jax.nn.relu(margin - lead)
    margin = settings.positive(margin, "With a loss other than the hinge, margin")
    return loss(lead / margin) * margin


@reduces_rows
@broadcasting()
def triplet_loss(
    anchor: Float[Array, "n r"], positive: Float[Array, "n r"], negative: Float[Array, "n r"], margin: ArrayLike = 1.0,
    *, loss: Loss = hinge,
) -> Float[Array, ""]:  # fmt: skip
    """The mean of max(0, ‖anchor - positive‖ - ‖anchor - negative‖ + margin).

    Args:
        anchor: Row i is the embedding of anchor i.
        positive: Row i is an embedding that should be near anchor i.
        negative: Row i is an embedding that should be far from anchor i.
        margin: The negative must be this much farther away than the positive.
        loss: A triplet whose negative is farther by t costs margin · loss(t / margin). Pass `smooth_hinge` if a fit on
            this loss is to have a derivative.

    Returns:
        The mean over the triplets, or 0 if there are none.

    Examples:
        >>> round(triplet_loss(jnp.array([[0.0]]), jnp.array([[3.0]]), jnp.array([[2.0]])).item(), 4)
        2.0

    References:
        Balntas, Riba, Ponsa and Mikolajczyk, Learning Local Feature Descriptors with Triplets, BMVC 2016.
    """
    for name, other in (("positive", positive), ("negative", negative)):
        arrays.same_length(anchor, "anchor", other, name)
        if len(arrays.shape(other)) != len(arrays.shape(anchor)):
            raise ValueError(f"anchor has shape {arrays.shape(anchor)} but {name} has {arrays.shape(other)}.")
    near, far = (safe_sqrt(((as_float(anchor) - as_float(other)) ** 2).sum(axis=-1)) for other in (positive, negative))
    costs = _costs(far - near, margin, loss)
    return costs.sum() / max(costs.size, 1)


def _count_below(values: Array, where: Array, limits: Array, side: str) -> Array:
    """Count, row by row, the `values` selected by `where` that are below each limit. Side "right" counts ties too."""
    ordered = jnp.sort(jnp.where(where, values, jnp.inf), axis=1)
    return jax.vmap(lambda row, at: searchsorted(row, at, side))(ordered, limits)


def _mean_violation(lengths: Array, positive: Array, negative: Array, margin: ArrayLike, semihard: bool) -> Array:
    """The mean loss over the triplets that violate the margin, computed without listing all triplets.

    Each distance is weighted by the number of violating triplets that contain it.
    """
    fixed, reach = constant((lengths, lengths + margin))
    as_positive = _count_below(fixed, negative, reach, "left")
    as_negative = positive.sum(axis=1, keepdims=True) - _count_below(reach, positive, fixed, "right")
    if semihard:
        as_positive -= _count_below(fixed, negative, fixed, "right")
        as_negative -= positive.sum(axis=1, keepdims=True) - _count_below(fixed, positive, fixed, "left")
    pulls, pushes = (
        (count.clip(0) * kind).astype(lengths.dtype)
        for count, kind in ((as_positive, positive), (as_negative, negative))
    )
    return ((pulls * (lengths + margin)) - pushes * lengths).sum() / nonzero(pulls.sum())


def _mean_cost(
    lengths: Array, positive: Array, negative: Array, margin: ArrayLike, loss: Loss, semihard: bool
) -> Array:
    """`_mean_violation` for any loss. Every triplet must then be looked at, which is done one anchor at a time."""

    @jax.checkpoint
    def of_anchor(row: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        lengths, positive, negative = row
        lead, chosen = lengths - lengths[:, None], positive[:, None] & negative
        chosen &= (lead > 0) & (lead < margin) if semihard else True
        costs = _costs(lead * chosen, margin, loss) * chosen
        return costs.sum(), (costs != 0).sum(dtype=costs.dtype)

    totals, counts = jax.lax.map(of_anchor, (lengths, positive, negative))
    return totals.sum() / nonzero(counts.sum())


@reduces_rows
@broadcasting()
def batch_triplet_loss(
    z: Float[Array, "n r"], y: Labels, *, mining: str = "all", margin: ArrayLike = 0.05, normalize: bool = True,
    memory: Memory | None = None, loss: Loss = hinge, unlabeled: Label | None = None,
) -> Float[Array, ""]:  # fmt: skip
    """The triplet loss max(0, d(anchor, positive) - d(anchor, negative) + margin), on triplets found within a batch.

    It matches pytorch-metric-learning's `TripletMarginLoss` with no miner ("all"), with `BatchHardMiner` ("hard"), or
    with a semihard `TripletMarginMiner` of the same margin. Memory scales with the number of pairs, not of triplets.

    Args:
        z: Each row is an embedding.
        y: Pass one label a row, or a matrix of flags with a column for each label. Rows that share any are classmates.
        mining: "all" takes every triplet. "hard" takes each row's farthest positive and nearest negative. "semihard"
            takes the triplets whose negative is farther than the positive, but by less than the margin.
        margin: The negative must be this much farther away than the positive.
        normalize: If True, the embeddings are first scaled to unit length.
        memory: A pair `(z_more, y_more)` adds rows to compare with, such as the embeddings of earlier batches.
        unlabeled: Rows with this label are left out, as are rows with no flag. They may hold any finite values.
        loss: As in `triplet_loss`. With any but the hinge, "all" and "semihard" take time cubic in the batch's size.

    Returns:
        The mean over the triplets whose loss is not 0, or 0 if there are none.

    Examples:
        >>> z = jnp.array([[0.0], [3.0], [1.0]])
        >>> round(batch_triplet_loss(z, [0, 0, 1], margin=1.0, normalize=False).item(), 4)
        2.5

    References:
        Schroff, Kalenichenko and Philbin, FaceNet, CVPR 2015.
        Hermans, Beyer and Leibe, In Defense of the Triplet Loss for Person Re-Identification, 2017.
    """
    settings.choice(mining, "mining", ("all", "hard", "semihard"))
    if not len(z):
        return as_float(z).sum()
    rows, others, positive, negative = comparisons(z, y, memory, unlabeled)
    rows, others = (unit_rows(rows), unit_rows(others)) if normalize else (rows, others)
    squares, norms = squared_distances(rows, others), constant(((others - typical_row(rows)) ** 2).sum(axis=1))
    # Zero the tiny squared distances of duplicates: the square root would magnify their rounding error and gradient.
    rounding = 4 * jnp.finfo(squares.dtype).eps * (norms[: len(rows), None] + norms)
    lengths = safe_sqrt(jnp.where(squares <= rounding, 0, squares))
    if mining == "hard":
        chosen = jnp.where(positive, lengths, -1).argmax(axis=1), jnp.where(negative, lengths, jnp.inf).argmin(axis=1)
        farthest, nearest = (lengths.sum(axis=1, where=jnp.arange(len(others)) == each[:, None]) for each in chosen)
        costs = _costs(nearest - farthest, margin, loss)
        return mean(costs, positive.any(axis=1) & negative.any(axis=1) & (costs != 0))
    if loss is hinge:
        return _mean_violation(lengths, positive, negative, margin, mining == "semihard")
    return _mean_cost(lengths, positive, negative, margin, loss, mining == "semihard")
