"""Large-margin nearest neighbours (Weinberger and Saul, JMLR 10, 2009)."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from jaxml._inputs import settings
from jaxml._model.result import Fit
from jaxml._runtime.blocks import sample_index
from jaxml._runtime.compilation import compiled
from jaxml._runtime.numerics import nonzero
from jaxml._space.coordinates import Coordinates
from jaxml.baselines import _neighborhoods
from jaxml.baselines._large_margin import LargeMargin, target_neighbors

__all__ = ["fit", "objective"]

_RATE = 0.1
_MOST_VARIANCE = 16.0


@compiled()
def _at_working_scale(coordinates: Coordinates, operator: Array, row_loss: LargeMargin) -> Array:
    """Put target neighbours near the margin, unless that spreads the rest far beyond it.

    From a much smaller start, descent distorts the metric as it grows and stalls short of the optimum.
    """
    rows = sample_index(len(row_loss.targets), 1024)
    z, nearest = (coordinates.embed(operator, index) for index in (rows, row_loss.targets[rows, 0]))
    pull = jnp.mean(row_loss.exist[rows, 0] * jnp.sum((z - nearest) ** 2, axis=1))
    return operator / jnp.sqrt(nonzero(jnp.maximum(pull, z.var(axis=0).sum() / _MOST_VARIANCE)))


def objective(z: Array, y: Array, neighbors: Array, push: float = 0.5) -> Array:
    """The mean over rows i of Σⱼ (1 - push) d²(i, j) + push Σₗ [1 + d²(i, j) - d²(i, l)]₊.

    j runs over `neighbors[i]`, where -1 stands for none, and l over the rows of other classes.

    >>> objective(jnp.array([[0.0], [1.0], [9.0]]), jnp.array([0, 0, 1]), jnp.array([[1], [0], [-1]])).item()
    0.333...
    """
    neighbors = jnp.asarray(neighbors)
    return _neighborhoods.mean_loss(LargeMargin(neighbors, neighbors >= 0, push), jnp.asarray(z), jnp.asarray(y))


def fit(
    x: Any,
    y: Any,
    *,
    key: Array,
    kernel: Callable[..., Array] | None = None,
    anchors: Any = None,
    rank: int | None = None,
    k: int = 3,
    push: float = 0.5,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int | None = None,
    max_steps: int = 5000,
    tol: float = 0.02,
    standardize: bool | str = "auto",
    features: Callable[..., Array] | None = None,
    num_classes: int | None = None,
    progress: bool | None = None,
) -> Fit:
    """Pull each row's `k` nearest classmates in, and push other classes a margin beyond them.

    A step compares `batch_size` rows, by default 128 to 1024, with all the others, so memory is linear in n.
    `rank` is by default 128, or the feature space's dimension if that is less.

    >>> import jax
    >>> x = jnp.array([[0.0, 0.0], [0.1, 5.0], [1.0, 0.1], [1.1, 4.9]])
    >>> fit(x, [0, 0, 1, 1], key=jax.random.key(0)).metric.same(x[0], x).tolist()
    [True, True, False, False]
    """
    key, k, push = settings.random_key(key), settings.count(k, "k"), settings.share(push, "push")
    examples = _neighborhoods.check(
        x, y, kernel=kernel, standardize=standardize, features=features, num_classes=num_classes
    )
    # A few rows with many impostors carry the gradient, and larger sets have more extreme ones.
    default_size = min(max(len(examples.x) // 24, 128), 1024)
    plan, draws = _neighborhoods.plan_for(len(examples.x), optimizer, batch_size, max_steps, tol, default_size)
    coordinates, operator = _neighborhoods.space_for(examples, anchors, rank, key, progress)
    row_loss = LargeMargin(*target_neighbors(examples, k), examples.x.dtype.type(push))
    operator = _at_working_scale(coordinates, operator, row_loss)
    problem = _neighborhoods.Neighborhoods(coordinates, examples.codes, row_loss, draws)
    return _neighborhoods.descend(examples, problem, operator, plan, _RATE, name="LMNN", key=key, progress=progress)
