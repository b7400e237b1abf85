"""Maurer's objective, and single steps on it for users' own loops."""

import dataclasses
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxml import losses, regularizers
from jaxml._inputs import labels, settings
from jaxml._runtime.blocks import gather, map_rows, row_sharding, shard_like, sum_rows
from jaxml._runtime.compilation import compiled, is_traced
from jaxml._runtime.numerics import dot
from jaxml._runtime.pytree import Function, pytree
from jaxml._solvers import training as _training
from jaxml._solvers.pairs import all_pairs
from jaxml._solvers.training import State

Margin = ArrayLike | tuple[ArrayLike, ArrayLike]


@pytree
class Terms:
    """The objective's settings. Called on squared distances and same flags, it gives each pair's loss."""

    lam: Any
    num_examples: Any
    margin: tuple[Any, Any]
    loss: Function
    regularizer: Function

    @property
    def strength(self) -> Any:
        return self.lam / self.num_examples**0.5

    @property
    def ceiling(self) -> Any:
        """More than the hinge costs when all points coincide."""
        return 1 + 1 / self.margin[0] + 1 / self.margin[1]

    def __call__(self, squared_distances: Array, same: Array) -> Array:
        return losses.pair_loss(squared_distances, same, self.margin, self.loss)

    def penalty(self, operator: Array) -> Array:
        return self.strength * self.regularizer(operator)


def check_terms(lam: Any, num_examples: Any, margin: Any, loss: Any, regularizer: Any, dtype: Any) -> tuple[Terms, Any]:
    margins = tuple(margin) if isinstance(margin, tuple | list) else (margin, margin)
    if len(margins) != 2:
        raise ValueError(f"margin must be one number, or two for (same, different); got {margin!r}.")
    lam, valid = settings.number(lam, "lam", dtype, zero_ok=True)
    (same, valid_same), (different, valid_different) = (settings.number(m, "margin", dtype) for m in margins)
    size = settings.number(num_examples, "num_examples", dtype)[0]
    terms = Terms(lam, size, (same, different), Function.of(loss, "loss"), Function.of(regularizer, "regularizer"))
    return terms, valid & valid_same & valid_different


def _project(weights: Array, x: Array) -> Array:
    return dot(x, weights)


def _listed_cost(shared: tuple[Terms, Array], counted: Array, xa: Array, xb: Array, same: Array) -> Array:
    terms, weights = shared
    return jnp.sum(counted * terms(jnp.sum(dot(xa - xb, weights) ** 2, axis=1), same))


@compiled("sharding")
def _objective(weights: Array, batch: tuple[Array, ...], terms: Terms, sharding: Any) -> Array:
    x = batch[0]
    chex.assert_shape(weights, (x.shape[1], None))
    chex.assert_equal_shape_prefix(batch, 1)
    if len(batch) == 3:
        risk = sum_rows(_listed_cost, (terms, weights), *batch, width=x.shape[1], sharding=sharding) / len(x)
    else:
        z = map_rows(_project, weights, x, width=x.shape[1], sharding=sharding)
        pairs = all_pairs(gather(batch[1], sharding), None, z.dtype)
        risk = dataclasses.replace(pairs, sharding=sharding).mean(terms, z)
    return risk + terms.penalty(weights)


def _prepare(weights: Array, batch: Any, lam: Any, num_examples: Any, *rest: Any) -> tuple[Any, Terms, Any]:
    if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
        raise ValueError("batch must be (x, y) or (xa, xb, same).")
    if len(batch) == 2 and not isinstance(batch[1], jax.Array) and not is_traced(batch[1]):
        batch = (batch[0], labels.encode(batch[1], batch[0]).codes)
    size = len(batch[0]) if num_examples is None else num_examples
    sharding = row_sharding(batch[0])
    margin, loss, regularizer = rest
    terms, _ = check_terms(lam, size, margin, loss, regularizer, weights.dtype)
    return shard_like(tuple(batch), sharding), terms, sharding


def objective(
    weights: Array,
    batch: tuple[Any, ...],
    *,
    lam: ArrayLike = 0.005,
    margin: Margin = 1.0,
    num_examples: ArrayLike | None = None,
    loss: Callable[[Array], Array] = losses.hinge,
    regularizer: Callable[[Array], Array] = regularizers.gram_norm,
) -> Array:
    """The mean of loss(r (1 - ‖(x - x') weights‖²) / margin), plus (lam / √m) regularizer(weights).

    `batch` is `(x, y)`, for all the pairs among its rows, or `(xa, xb, same)`. Its rows are used as
    they are. m is `num_examples`, the size of the whole training set: by default, of the batch.

    >>> pair = jnp.array([[0.5]]), jnp.array([[0.0]]), jnp.array([False])
    >>> objective(jnp.ones((1, 1)), pair, lam=0.25).item()
    2.0
    """
    return _objective(weights, *_prepare(weights, batch, lam, num_examples, margin, loss, regularizer))


def init(
    key: Array, num_features: int, rank: int, optimizer: optax.GradientTransformation, dtype: Any = float
) -> State:
    """A state with random weights that keep distances about as they are."""
    shape = settings.count(num_features, "num_features"), settings.count(rank, "rank")
    _training.check_optimizer(optimizer)
    return _training.start(jax.random.normal(settings.random_key(key), shape, dtype) / rank**0.5, optimizer)


@compiled("optimizer", "sharding")
def _step(state: State, optimizer: Any, batch: Any, terms: Terms, sharding: Any) -> tuple[State, Array]:
    return _training.advance(lambda weights: _objective(weights, batch, terms, sharding), state, optimizer)


def step(
    state: State,
    batch: tuple[Any, ...],
    optimizer: optax.GradientTransformation,
    *,
    lam: ArrayLike = 0.005,
    margin: Margin = 1.0,
    num_examples: ArrayLike | None = None,
    loss: Callable[[Array], Array] = losses.hinge,
    regularizer: Callable[[Array], Array] = regularizers.gram_norm,
) -> tuple[State, Array]:
    """One compiled step on `objective`: the new state, and the objective before the step.

    With a row-sharded batch, each device embeds its own rows.

    >>> optimizer = optax.sgd(0.01)
    >>> state = init(jax.random.key(0), 2, 2, optimizer)
    >>> state, value = step(state, (jnp.eye(2), jnp.array([0, 1])), optimizer)
    >>> state
    State(weights=<2×2>, steps=1)
    """
    return _step(state, optimizer, *_prepare(state.weights, batch, lam, num_examples, margin, loss, regularizer))
