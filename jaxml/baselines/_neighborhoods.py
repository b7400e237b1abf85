"""What LMNN and NCA share: a mean over query rows, each compared with all rows, descended in blocks."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxml._inputs import labels, settings
from jaxml._model.result import Fit
from jaxml._runtime.blocks import sample_index, sum_rows
from jaxml._runtime.compilation import compiled
from jaxml._runtime.numerics import dot, nonzero, outer_gram
from jaxml._runtime.pytree import pytree, static
from jaxml._solvers import training as _training
from jaxml._space import anchors as _anchors
from jaxml._space import coordinates as _coordinates
from jaxml._space import examples as _examples
from jaxml._space.coordinates import Coordinates
from jaxml._space.examples import Examples

DEFAULT_RANK = 128
_QUERIES_A_BATCH = 256

RowLoss = Callable[[Array, Array, Array], Array]
"""A callable pytree from all embeddings, all labels and some row numbers to those rows' losses."""


def _summed(shared: tuple[RowLoss, Array, Array], counted: Array, rows: Array) -> Array:
    row_loss, z, codes = shared
    return jnp.sum(counted * row_loss(z, codes, rows))


def mean_loss(row_loss: RowLoss, z: Array, codes: Array, rows: Array | None = None) -> Array:
    rows = jnp.arange(len(z)) if rows is None else rows
    return sum_rows(_summed, (row_loss, z, codes), rows, width=len(z), least=_QUERIES_A_BATCH) / len(rows)


@pytree
class Neighborhoods:
    coordinates: Coordinates
    codes: Array
    row_loss: RowLoss
    draws: int = static(default=0)

    def loss(self, operator: Array, bits: Any = ()) -> Array:
        rows = _training.pick(bits, len(self.codes)) if len(bits) else None
        return mean_loss(self.row_loss, self.coordinates.embed(operator), self.codes, rows)


@compiled("rank")
def principal_operator(coordinates: Coordinates, rank: int) -> Array:
    """The identity or, at lower rank, the projection on the principal axes of a sample."""
    if rank >= coordinates.dimension:
        return jnp.eye(coordinates.dimension, rank, dtype=coordinates.rows.dtype)
    sample = lax.stop_gradient(coordinates.at(sample_index(len(coordinates.rows), max(1024, 2 * rank))))
    sample = sample - sample.mean(axis=0)
    if sample.shape[1] <= len(sample):
        return jnp.linalg.eigh(outer_gram(sample.T))[1][:, ::-1][:, :rank]
    values, vectors = (each[..., ::-1][..., :rank] for each in jnp.linalg.eigh(outer_gram(sample)))
    lengths = jnp.sqrt(jnp.maximum(values, 1e-5 * nonzero(values[0])))
    return jnp.pad(dot(sample.T, vectors / lengths), ((0, 0), (0, rank - len(values))))


def check(x: Any, y: Any, **shared: Any) -> Examples:
    examples = _examples.check(x, y, **shared)
    labels.require_same_pairs(examples.codes)
    return examples


def plan_for(
    n: int,
    optimizer: Any,
    batch_size: int | None,
    max_steps: int,
    tol: float,
    default_size: int = _QUERIES_A_BATCH,
    default_optimizer: Any = _training.UNIT_ADAM,
) -> tuple[_training.Schedule, int]:
    """The schedule, and the queries a step: 0 for all of them."""
    if batch_size is None:
        batch_size = n if _training.wants_whole_batch(optimizer) else default_size
    batch_size = settings.count(batch_size, "batch_size")
    return _training.schedule(optimizer, max_steps, tol, default=default_optimizer), batch_size if batch_size < n else 0


def space_for(
    examples: Examples, anchors: Any, rank: int | None, key: Array, progress: bool | None
) -> tuple[Coordinates, Array]:
    """The coordinates, and the operator to start from."""
    rank = None if rank is None else settings.count(rank, "rank")
    coordinates = _coordinates.build(examples, anchors, key, _anchors.NOMINAL_LAM, progress)
    return coordinates, principal_operator(coordinates, rank or min(DEFAULT_RANK, coordinates.dimension))


@compiled()
def _finish(problem: Neighborhoods, operator: Array) -> tuple[Any, Array, Array]:
    return *problem.coordinates.model(operator), problem.loss(operator)


@compiled()
def _typical_entry(operator: Array) -> Array:
    return jnp.sqrt(jnp.mean(operator**2))


def descend(
    examples: Examples, problem: Neighborhoods, operator: Array, plan: _training.Schedule, rate: float, **options: Any
) -> Fit:
    """`rate` is the default optimiser's, relative to the operator's typical entry."""
    descent = _training.minimize(
        problem, operator, plan, rate=rate * _typical_entry(operator), valid=examples.valid, **options
    )
    sane = True
    if not plan.annealed and not _training.wants_whole_batch(plan.optimizer):
        # NCA's objective is bounded, so there a wild rate shows only in the weights.
        steady = _typical_entry(descent.weights) <= 2 * descent.steps * _typical_entry(operator) + 1
        sane = settings.require(steady, "The weights exploded: lower the optimizer's learning rate.")
    features, weights, objective = _finish(problem, descent.weights)
    return Fit(examples.metric(features, weights), objective, descent.converged & sane, None, descent.history)
