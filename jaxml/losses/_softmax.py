"""Losses that pick a row's match by a softmax."""

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float

from jaxml import distances
from jaxml._inputs import arrays, labels, settings
from jaxml._runtime.numerics import as_float, dot, nonzero
from jaxml._runtime.sharding import reduces_rows
from jaxml._runtime.tracing import broadcasting, constant
from jaxml._squares import accurate_squares
from jaxml.losses._batch import Memory, codes_together, comparisons, cosines, embeddings, log_sum_exp, mean, tamed
from jaxml.typing import Label, Labels


@reduces_rows
@broadcasting()
def in_batch_softmax_loss(
    queries: Float[Array, "n r"],
    documents: Float[Array, "m r"],
    temperature: ArrayLike = 0.05,
    allowed: Bool[Array, "n m"] | None = None,
) -> Float[Array, ""]:
    """The cross-entropy of picking each query's match among a batch's documents, by cosine over `temperature`.

    Args:
        queries: Embeddings.
        documents: Row i is the match of query i. Any further rows are more negatives.
        temperature: Lower attends more to the nearest negatives.
        allowed: Which documents count against each query, if some are matches too. Its own always does.

    Returns:
        The mean over the queries.

    Examples:
        >>> round(in_batch_softmax_loss(jnp.ones((2, 3)), jnp.ones((2, 3))).item(), 4)
        0.6931

    References:
        Van den Oord, Li and Vinyals, Representation Learning with Contrastive Predictive Coding, 2018.
    """
    if len(documents) < len(queries):
        raise ValueError(f"queries has {len(queries)} rows but documents has only {len(documents)}.")
    if not len(queries):
        return as_float(queries).sum()
    logits = cosines(queries, documents) / settings.positive(temperature, "temperature")
    if allowed is not None:
        allowed = jnp.asarray(allowed)
        fits = all(side in (1, size) for side, size in zip(allowed.shape[::-1], logits.shape[::-1], strict=False))
        if allowed.dtype.kind not in "biu" or allowed.ndim > 2 or not fits:
            raise ValueError(
                f"allowed must hold a boolean for each query and each document, in shape {logits.shape}; "
                f"got {allowed.dtype} in shape {allowed.shape}."
            )
        logits = jnp.where(allowed | jnp.eye(len(queries), len(documents), dtype=bool), logits, -jnp.inf)
    return optax.losses.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(len(logits))).mean()


@reduces_rows
@broadcasting()
def supervised_contrastive_loss(
    z: Float[Array, "n r"], y: Labels, temperature: ArrayLike = 0.1, *, memory: Memory | None = None,
    unlabeled: Label | None = None,
) -> Float[Array, ""]:  # fmt: skip
    """The cross-entropy of picking a row's classmates among all other rows, by cosine over `temperature`.

    Args:
        z: The embeddings.
        y: Pass one label a row, or a matrix of flags with a column for each label. Rows that share any are classmates.
        temperature: Lower attends more to the nearest rows.
        memory: `(z_more, y_more)`: further rows to compare with, such as the embeddings of earlier batches.
        unlabeled: Rows with this label are left out, as are rows with no flag. They may hold any finite values.

    Returns:
        The mean over the rows that have a classmate in the batch.

    Examples:
        >>> round(supervised_contrastive_loss(jnp.ones((3, 2)), [0, 0, 1]).item(), 4)
        0.6931

    References:
        Khosla and others, Supervised Contrastive Learning, NeurIPS 2020.
    """
    if not len(z):
        return as_float(z).sum()
    rows, others, positive, negative = comparisons(z, y, memory, unlabeled)
    logits, counts = cosines(rows, others) / settings.positive(temperature, "temperature"), positive.sum(axis=1)
    costs = log_sum_exp(logits, positive | negative) - logits.sum(axis=1, where=positive) / nonzero(counts)
    return mean(costs, counts > 0)


@reduces_rows
@broadcasting()
def prototype_loss(
    z_support: Float[Array, "n r"], y_support: Labels, z_query: Float[Array, "m r"], y_query: Labels, *,
    temperature: ArrayLike = 1.0, unlabeled: Label | None = None,
) -> Float[Array, ""]:  # fmt: skip
    """The cross-entropy of picking each query's class, by its squared distance from each class's mean support row.

    Args:
        z_support: The embeddings whose means stand for the classes. `sampling.episode` draws such rows.
        y_support: Their labels.
        z_query: The embeddings to classify.
        y_query: Their labels.
        temperature: The squared distances are divided by this.
        unlabeled: Rows with this label are left out. They may hold any finite values.

    Returns:
        The mean over the queries whose class has support, or 0 if there are none.

    Examples:
        >>> round(prototype_loss(jnp.array([[-1.0], [1.0]]), ["a", "b"], jnp.zeros((1, 1)), ["a"]).item(), 4)
        0.6931

    References:
        Snell, Swersky and Zemel, Prototypical Networks for Few-shot Learning, NIPS 2017.
    """
    support, queries = embeddings(z_support, "z_support"), embeddings(z_query, "z_query")
    labels.require_one_each(y_support, support, "y_support", "z_support")
    labels.require_one_each(y_query, queries, "y_query", "z_query")
    arrays.same_width(support, "z_support", queries, "z_query")
    if not len(support) or not len(queries):
        return 0 * queries.sum()
    given = asked = None
    if unlabeled is None:
        codes, wanted = codes_together(y_support, "y_support", y_query, "y_query")
    else:
        both = labels.comparable_known([y_support, y_query], unlabeled)
        (codes, wanted), (given, asked) = (jnp.split(jnp.asarray(each), [len(support)]) for each in both)
        queries = tamed(queries, asked, support := tamed(support, given))
    # The number of classes may be unknown, so each class's first support row stands for it.
    mates = (codes[:, None] == codes) & (True if given is None else given[:, None] == given)
    first = ~jnp.tril(mates, -1).any(axis=1) & (True if given is None else given)
    means = dot(mates.astype(support.dtype), support) / mates.sum(axis=1)[:, None]
    # A product loses the digits of near prototypes to any that lie far away. Its derivative hardly does, and is cheap.
    rough = distances.squared_euclidean(means, queries).T
    squares = accurate_squares(*constant((means, queries)), first[:, None]).T + (rough - constant(rough))
    logits = -squares / settings.positive(temperature, "temperature")
    logits, own = labels.nan_unless_classes(logits, jnp.append(codes, wanted)), first & (wanted[:, None] == codes)
    counted = True if asked is None else asked
    return mean(log_sum_exp(logits, first) - logits.sum(axis=1, where=own), own.any(axis=1) & counted)
