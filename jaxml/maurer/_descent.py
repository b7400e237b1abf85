"""Maurer's classifier by gradient descent on an operator of limited rank."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxml import losses, regularizers
from jaxml._inputs import settings
from jaxml._runtime.blocks import sample_index
from jaxml._runtime.compilation import compiled
from jaxml._runtime.numerics import dot, nonzero
from jaxml._solvers import training as _training
from jaxml._solvers.pairs import LabelledPairs, Pairs
from jaxml._space.coordinates import Coordinates
from jaxml._space.examples import Examples
from jaxml.maurer import _problem
from jaxml.maurer._objective import Margin, check_terms
from jaxml.maurer._problem import MaurerFit, PairProblem

DEFAULT_RANK = 64
_POINTS_A_BATCH = 512
_PAIRS_A_BATCH = 1024
_PAIRS_A_CHUNK = 20_000
_RATE = 0.5


@compiled("rank", light=True)
def first_operator(coordinates: Coordinates, key: Array, rank: int) -> tuple[Array, Array]:
    """Random mixtures of the data, scaled so that distances are near the threshold, and a rate to suit."""
    sample = coordinates.at(sample_index(len(coordinates.rows), 512))
    sample = sample - sample.mean(axis=0)
    operator = dot(sample.T, jax.random.uniform(key, (len(sample), rank), sample.dtype, -1, 1))
    operator = operator / nonzero(jnp.abs(operator).max())
    operator = operator / jnp.sqrt(nonzero(jnp.sum(dot(sample, operator) ** 2) / len(sample)))
    return operator, _RATE * jnp.sqrt(jnp.mean(operator**2))


def check_rank(rank: int | None) -> int:
    return DEFAULT_RANK if rank is None else settings.count(rank, "rank")


def _descend(
    examples: Examples,
    pairs: Pairs,
    *,
    key: Array,
    rank: int | None,
    lam: Any,
    margin: Any,
    loss: Any,
    regularizer: Any,
    optimizer: Any,
    batch_size: int | None,
    max_steps: int | None,
    tol: float | None,
    anchors: Any,
    rescale: bool,
    progress: bool | None,
) -> MaurerFit:
    key, chosen_rank = settings.random_key(key), check_rank(rank)
    terms, valid = check_terms(lam, len(pairs), margin, loss, regularizer, examples.x.dtype)
    labelled = isinstance(pairs, LabelledPairs)
    if batch_size is None:
        batch_size = _POINTS_A_BATCH if labelled else _PAIRS_A_BATCH
        batch_size = len(pairs) if _training.wants_whole_batch(optimizer) else batch_size
    batch_size = settings.count(batch_size, "batch_size", 2 if labelled else 1)
    whole = batch_size >= len(pairs)
    # The stopping rule compares means over chunks, which need enough pairs to be steady.
    chunk = 25 if whole else max(25, _PAIRS_A_CHUNK // (batch_size * (batch_size - 1) // 2 if labelled else batch_size))
    tol = (1e-4 if whole else 2e-2) if tol is None else tol
    plan = _training.schedule(optimizer, 800 * chunk if max_steps is None else max_steps, tol, chunk)

    coordinates = _problem.coordinates_for(examples, terms, anchors, rescale, key, progress)
    problem = PairProblem(coordinates, pairs, terms, None if whole else batch_size)
    operator, rate = first_operator(coordinates, key, min(chosen_rank, coordinates.dimension) if rank is None else rank)
    descent = _training.minimize(
        problem,
        operator,
        plan,
        name="Maurer",
        key=key,
        progress=progress,
        rate=rate,
        baseline=terms.ceiling,
        valid=valid & examples.valid,
    )
    features, weights, objective = _problem.finish(problem, descent.weights)
    return MaurerFit(
        examples.metric(features, weights, 1.0),
        objective,
        descent.converged,
        terms.lam,
        descent.history,
        descent.steps,
        terms,
    )


def fit(
    x: Any,
    y: Any,
    *,
    key: Array,
    kernel: Callable[..., Array] | None = None,
    rank: int | None = None,
    lam: ArrayLike = 0.005,
    margin: Margin = 1.0,
    loss: Callable[[Array], Array] = losses.hinge,
    regularizer: Callable[[Array], Array] = regularizers.gram_norm,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int | None = None,
    max_steps: int | None = None,
    tol: float | None = None,
    anchors: Any = None,
    standardize: bool | str = "auto",
    rescale: bool = True,
    features: Callable[..., Array] | None = None,
    sample_weight: Any = None,
    num_classes: int | None = None,
    progress: bool | None = None,
) -> MaurerFit:
    """Learn a metric under which same-class pairs are closer than 1 and others are farther.

    It minimises `objective` over all the pairs, with same and different ones weighing half each.
    The API reference describes the arguments that all learners share.

    Args:
        rank: The embedding's dimension. By default 64, or the feature space's if that is less.
        lam: The regulariser's weight, before division by √n.
        margin: One number, or one each for (same, different) pairs.
        loss: An elementwise function of t / margin.
        regularizer: A function of the operator, such as `regularizers.trace`.
        batch_size: Points a step, all of whose pairs are used: by default 512, or all for L-BFGS.
            2 gives one pair a step.
        rescale: Scale the feature space to diameter at most 1.

    >>> x = jnp.array([[0.0, 0.0], [0.1, 5.0], [1.0, 0.1], [1.1, 4.9]])
    >>> metric = fit(x, ["a", "a", "b", "b"], key=jax.random.key(0)).metric
    >>> metric.same(x[0], x).tolist()
    [True, True, False, False]
    """
    examples, pairs = _problem.from_labels(
        x,
        y,
        kernel=kernel,
        standardize=standardize,
        features=features,
        sample_weight=sample_weight,
        num_classes=num_classes,
    )
    return _descend(
        examples, pairs, key=key, rank=rank, lam=lam, margin=margin, loss=loss, regularizer=regularizer,
        optimizer=optimizer, batch_size=batch_size, max_steps=max_steps, tol=tol, anchors=anchors,
        rescale=rescale, progress=progress,
    )  # fmt: skip


def fit_pairs(
    xa: Any,
    xb: Any,
    same: Any,
    *,
    key: Array,
    kernel: Callable[..., Array] | None = None,
    rank: int | None = None,
    lam: ArrayLike = 0.005,
    margin: Margin = 1.0,
    loss: Callable[[Array], Array] = losses.hinge,
    regularizer: Callable[[Array], Array] = regularizers.gram_norm,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int | None = None,
    max_steps: int | None = None,
    tol: float | None = None,
    anchors: Any = None,
    standardize: bool | str = "auto",
    rescale: bool = True,
    features: Callable[..., Array] | None = None,
    sample_weight: Any = None,
    progress: bool | None = None,
) -> MaurerFit:
    """Like `fit`, from pairs `(xa[i], xb[i])` and `same`: booleans, or +1 / -1.

    Each pair weighs the same, or as `sample_weight` says. `batch_size` counts pairs: 1024 by default.

    >>> xa, xb = jnp.zeros((2, 2)), jnp.array([[0.1, 5.0], [1.0, 0.1]])
    >>> fit_pairs(xa, xb, [1, -1], key=jax.random.key(0)).metric.same(xa, xb).tolist()
    [True, False]
    """
    examples, pairs = _problem.from_pairs(
        xa, xb, same, sample_weight, kernel=kernel, standardize=standardize, features=features
    )
    return _descend(
        examples, pairs, key=key, rank=rank, lam=lam, margin=margin, loss=loss, regularizer=regularizer,
        optimizer=optimizer, batch_size=batch_size, max_steps=max_steps, tol=tol, anchors=anchors,
        rescale=rescale, progress=progress,
    )  # fmt: skip
