"""Maurer's objective, and single steps on it for users' own loops."""

import dataclasses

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
from jaxml._pairs.sets import all_pairs
from jaxml._runtime.blocks import map_rows, sum_rows
from jaxml._runtime.compilation import compiled
from jaxml._runtime.functions import Function
from jaxml._runtime.numerics import as_float, dot
from jaxml._runtime.placement import gather, row_sharding, shard_like
from jaxml._runtime.pytree import pytree
from jaxml._runtime.tracing import to_device
from jaxml._runtime.types import AnyArray, Flag
from jaxml.typing import Labels, Loss, Margin, Regularizer, Rows

Batch = tuple[Rows, Labels] | tuple[Rows, Rows, Labels]


@pytree
class Terms:
    """The objective's settings. Called on squared distances and same flags, it gives each pair's loss."""

    lam: AnyArray
    num_examples: AnyArray
    margin: tuple[AnyArray, AnyArray]
    loss: Function
    regularizer: Function

    @property
    def strength(self) -> AnyArray:
        return self.lam / self.num_examples**0.5

    @property
    def ceiling(self) -> AnyArray:
        """An upper bound on the hinge loss of a collapsed metric, in which all points coincide."""
        return 1 + 1 / self.margin[0] + 1 / self.margin[1]

    def __call__(self, squared_distances: Array, same: Array) -> Array:
        return losses.pair_loss(squared_distances, same, self.margin, self.loss)

    def penalty(self, operator: Array) -> Array:
        return self.regularizer(operator) * self.strength


def check_terms(
    lam: ArrayLike, num_examples: ArrayLike, margin: Margin, loss: Loss, regularizer: Regularizer, dtype: DTypeLike
) -> tuple[Terms, Flag]:
    margins = settings.split_margin(margin)
    weight, valid = settings.number(lam, "lam", dtype, zero_ok=True)
    (same, valid_same), (different, valid_different) = (settings.number(m, "margin", dtype) for m in margins)
    size = settings.number(num_examples, "num_examples", dtype)[0]
    terms = Terms(weight, size, (same, different), Function.of(loss, "loss"), Function.of(regularizer, "regularizer"))
    return terms, valid & valid_same & valid_different


def _project(weights: Array, x: Array) -> Array:
    return dot(as_float(x), weights)


def _listed_cost(shared: tuple[Terms, Array], counted: Array, xa: Array, xb: Array, same: Array) -> Array:
    terms, weights = shared
    return jnp.sum(counted * terms(jnp.sum(dot(as_float(xa) - as_float(xb), weights) ** 2, axis=1), same))


@compiled(("sharding",))
def _objective(weights: Array, batch: tuple[Array, ...], terms: Terms, sharding: NamedSharding | None) -> Array:
    x = batch[0]
    arrays.same_width(x, "The batch", weights.T, "the weights' input")
    for part in batch[1:]:
        arrays.same_length(x, "The batch's first array", part, "another")
    if len(batch) == 3:
        risk = sum_rows(_listed_cost, (terms, weights), *batch, width=x.shape[1], sharding=sharding) / len(x)
    else:
        z = map_rows(_project, weights, x, width=x.shape[1], sharding=sharding)
        z, pairs = labels.nan_unless_classes(z, batch[1]), all_pairs(gather(batch[1], sharding), None, z.dtype)
        risk = dataclasses.replace(pairs, sharding=sharding).mean(terms, z)
    return risk + terms.penalty(weights)


def _prepare(
    weights: Array, batch: Batch, lam: ArrayLike, num_examples: ArrayLike | None, margin: Margin, loss: Loss,
    regularizer: Regularizer,
) -> tuple[tuple[object, ...], Terms, NamedSharding | None]:  # fmt: skip
    if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
        raise ValueError("batch must be (x, y) or (xa, xb, same).")
    *sides, given = batch
    n, sharding = arrays.shape(sides[0])[0], row_sharding(sides[0])
    known = labels.comparable(given, range(n)) if len(sides) == 1 else labels.comparable_flags(given)
    dtype = jnp.promote_types(weights.dtype, jnp.float32)
    terms, _ = check_terms(lam, n if num_examples is None else num_examples, margin, loss, regularizer, dtype)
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
    return to_device(optimizers.start(weights, optimizers.keyed(optimizer)))


@compiled(("optimizer", "sharding"), effort="normal")
def _step(
    state: State,
    optimizer: optimizers.Optimizer,
    batch: tuple[Array, ...],
    terms: Terms,
    sharding: NamedSharding | None,
) -> tuple[State, Array]:
    return optimizers.advance(lambda weights: _objective(weights, batch, terms, sharding), state, optimizer)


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
