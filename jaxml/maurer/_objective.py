"""The doors to Maurer's objective and step, for users' own loops."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import NamedSharding
from jax.typing import ArrayLike, DTypeLike

from jaxml import losses, regularizers
from jaxml._descent import optimizers
from jaxml._descent.optimizers import State
from jaxml._inputs import arrays, labels, settings
from jaxml._model import stored
from jaxml._pairs.sets import Differences, LabelledPairs, all_pairs
from jaxml._papers import maurer as paper
from jaxml._papers.maurer import Terms
from jaxml._runtime.blocks import map_rows
from jaxml._runtime.functions import Function
from jaxml._runtime.jit import jit
from jaxml._runtime.numerics import as_float, dot
from jaxml._runtime.placement import gather, row_sharding, shard_like
from jaxml._runtime.types import AnyArray, Flag
from jaxml.typing import Labels, Loss, Margin, Regularizer, Rows

Batch = tuple[Rows, Labels] | tuple[Rows, Rows, Labels]
stored.kind("maurer_terms", "lam num_examples margin loss regularizer")(Terms)


def ceiling(terms: Terms) -> AnyArray:
    """An upper bound on the hinge loss of a collapsed metric, in which all points coincide."""
    return 1 + 1 / terms.margin[0] + 1 / terms.margin[1]


def check_terms(
    lam: ArrayLike, num_examples: ArrayLike, margin: Margin, loss: Loss, regularizer: Regularizer, dtype: DTypeLike
) -> tuple[Terms, Flag]:
    margins = settings.split_margin(margin)
    weight, valid = settings.number(lam, "lam", dtype, zero_ok=True)
    (same, valid_same), (different, valid_different) = (settings.number(m, "margin", dtype) for m in margins)
    size, valid_size = settings.number(num_examples, "num_examples", dtype)
    terms = Terms(weight, size, (same, different), Function.of(loss, "loss"), Function.of(regularizer, "regularizer"))
    return terms, valid & valid_size & valid_same & valid_different


def _project(weights: Array, x: Array, other: Array | None = None) -> Array:
    return dot(as_float(x) if other is None else as_float(x) - as_float(other), weights)


def _read(
    weights: Array, batch: tuple[Array, ...], sharding: NamedSharding | None
) -> tuple[Callable[[Array], Array], paper.Pairs]:
    """What embeds a batch's rows or, for listed pairs, their differences; and its pairs."""
    *sides, known = batch
    arrays.same_width(sides[0], "The batch", weights.T, "the weights' input")
    for part in batch[1:]:
        arrays.same_length(sides[0], "The batch's first array", part, "another")

    def embed(weights: Array) -> Array:
        z = map_rows(_project, weights, *sides, width=sides[0].shape[1], sharding=sharding)
        return labels.nan_unless_classes(z, known) if len(sides) == 1 else labels.nan_unless_flags(z, known[:, None])

    if len(sides) == 2:
        return embed, Differences(known > 0, 1 / len(known))
    dtype = jnp.result_type(as_float(sides[0]), weights)
    return embed, dataclasses.replace(
        all_pairs(LabelledPairs.of(gather(known, sharding), None, dtype)), sharding=sharding
    )


@jit("sharding")
def _objective(weights: Array, batch: tuple[Array, ...], terms: Terms, sharding: NamedSharding | None) -> Array:
    embed, pairs = _read(weights, batch, sharding)
    return paper.objective(weights, embed(weights), pairs, terms)


def _prepare(
    weights: Array, batch: Batch, lam: ArrayLike, num_examples: ArrayLike | None, margin: Margin, loss: Loss,
    regularizer: Regularizer,
) -> tuple[tuple[object, ...], Terms, NamedSharding | None]:  # fmt: skip
    if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
        raise ValueError("batch must be (x, y) or (xa, xb, same).")
    *sides, given = batch
    n, sharding = arrays.shape(sides[0])[0], row_sharding(sides[0])
    known = (
        labels.comparable(given, range(n)) if len(sides) == 1 else labels.vector(labels.comparable_flags(given), "same")
    )
    dtype = jnp.promote_types(weights.dtype, jnp.float32)
    terms, valid = check_terms(lam, n if num_examples is None else num_examples, margin, loss, regularizer, dtype)
    terms = dataclasses.replace(terms, lam=settings.nan_unless(valid, terms.lam))
    return shard_like((*sides, known), sharding), terms, sharding


def objective(
    weights: Array,
    batch: Batch,
    *,
    lam: ArrayLike = 0.005,
    margin: Margin = 1.0,
    num_examples: ArrayLike | None = None,
    loss: Loss = losses.hinge,
    regularizer: Regularizer = regularizers.gram_norm,
) -> Array:
    """Compute Maurer's objective on one batch, for use in your own training loop.

    It is the mean of loss(r (1 - ‖(x - x') weights‖²) / margin), plus (lam / √m) regularizer(weights), where r is +1
    for a same pair and -1 for a different one. The arguments not listed here are those of `fit`.

    Args:
        weights: The operator is a matrix of shape (features, rank).
        batch: Pass `(x, y)` to use all the pairs among its rows, or `(xa, xb, same)`. The rows are not scaled.
        num_examples: This is m, the size of the whole training set. It defaults to the size of the batch.

    Returns:
        The objective, as a scalar.

    Examples:
        >>> pair = jnp.array([[0.5]]), jnp.array([[0.0]]), jnp.array([False])
        >>> objective(jnp.ones((1, 1)), pair, lam=0.25).item()
        2.0
    """
    return _objective(weights, *_prepare(weights, batch, lam, num_examples, margin, loss, regularizer))


def init(
    key: Array, num_features: int, rank: int, optimizer: optax.GradientTransformation, dtype: DTypeLike = float
) -> State:
    """Create a training state with random weights, scaled so that they roughly preserve distances.

    Args:
        key: The weights are drawn with this random key.
        num_features: Each batch has this many columns.
        rank: The embedding has this many dimensions.
        optimizer: Pass the optax optimiser that you will give to `step`.
        dtype: The weights have this float type.

    Returns:
        A `State` for `step`.

    Examples:
        >>> init(jax.random.key(0), 3, 2, optax.sgd(0.01))
        State(weights=<3×2>, steps=0)
    """
    shape = settings.count(num_features, "num_features"), settings.count(rank, "rank")
    weights = jax.random.normal(settings.random_key(key), shape, dtype) / rank**0.5
    return optimizers.start(weights, optimizers.keyed(optimizer))


@jit("optimizer", "sharding")
def _step(
    state: State,
    optimizer: optimizers.Optimizer,
    batch: tuple[Array, ...],
    terms: Terms,
    sharding: NamedSharding | None,
) -> tuple[State, Array]:
    embed, pairs = _read(state.weights, batch, sharding)
    weights, opt_state, value = paper.step(state.weights, state.opt_state, optimizer, embed, pairs, terms)
    return State(weights, opt_state, state.steps + 1), value


def step(
    state: State,
    batch: Batch,
    optimizer: optax.GradientTransformation,
    *,
    lam: ArrayLike = 0.005,
    margin: Margin = 1.0,
    num_examples: ArrayLike | None = None,
    loss: Loss = losses.hinge,
    regularizer: Regularizer = regularizers.gram_norm,
) -> tuple[State, Array]:
    """Take one compiled optimiser step on `objective`, which describes the keyword arguments.

    Args:
        state: Pass the state from `init` or from the previous step.
        batch: Pass `(x, y)` or `(xa, xb, same)`. If the rows are sharded, each device embeds its own.
        optimizer: Pass the same optimiser that `init` was given.

    Returns:
        The new state, and the objective before the step.

    Examples:
        >>> optimizer = optax.sgd(0.01)
        >>> step(init(jax.random.key(0), 2, 2, optimizer), (jnp.eye(2), jnp.array([0, 1])), optimizer)[0]
        State(weights=<2×2>, steps=1)
    """
    prepared = _prepare(state.weights, batch, lam, num_examples, margin, loss, regularizer)
    return _step(state, optimizers.keyed(optimizer), *prepared)
