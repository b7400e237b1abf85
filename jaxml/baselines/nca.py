"""Neighbourhood components analysis (Goldberger, Roweis, Hinton and Salakhutdinov, NIPS 2004)."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxml import distances
from jaxml._inputs import settings
from jaxml._model.result import Fit
from jaxml._runtime.blocks import sample_index
from jaxml._runtime.compilation import compiled
from jaxml._runtime.numerics import nonzero
from jaxml._runtime.pytree import pytree
from jaxml._solvers import training as _training
from jaxml._space.coordinates import Coordinates
from jaxml.baselines import _neighborhoods

__all__ = ["fit", "objective"]

_RATE = 0.1
# At the start, the squared distance between typical rows. Much more would saturate the softmax.
_FIRST_SQUARED_DISTANCE = 4.0


@pytree
class _SoftError:
    def __call__(self, z: Array, codes: Array, rows: Array) -> Array:
        squares = jnp.where(rows[:, None] == jnp.arange(len(z)), jnp.inf, distances.squared_euclidean(z[rows], z))
        odds = jnp.exp(lax.stop_gradient(squares).min(axis=1, keepdims=True) - squares)
        return jnp.where(codes[rows, None] == codes, 0, odds).sum(axis=1) / odds.sum(axis=1)


def objective(z: Array, y: Array) -> Array:
    """The chance of error when each row takes the label of another, drawn with odds exp(-d²).

    >>> objective(jnp.zeros((3, 1)), jnp.array([0, 0, 1])).item()
    0.666...
    """
    return _neighborhoods.mean_loss(_SoftError(), jnp.asarray(z), jnp.asarray(y))


@compiled()
def _at_working_scale(coordinates: Coordinates, operator: Array) -> Array:
    z = coordinates.embed(operator, sample_index(len(coordinates.rows), 1024))
    return operator * jnp.sqrt(_FIRST_SQUARED_DISTANCE / nonzero(2 * z.var(axis=0).sum()))


def fit(
    x: Any,
    y: Any,
    *,
    key: Array,
    kernel: Callable[..., Array] | None = None,
    anchors: Any = None,
    rank: int | None = None,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int | None = None,
    max_steps: int = 5000,
    tol: float = 0.02,
    standardize: bool | str = "auto",
    features: Callable[..., Array] | None = None,
    num_classes: int | None = None,
    progress: bool | None = None,
) -> Fit:
    """Minimise `objective`, the leave-one-out error of a soft nearest-neighbour rule.

    `rank` and `batch_size`, here 256 by default, are as in `lmnn.fit`. Memory is linear in n.

    >>> import jax
    >>> x = jnp.array([[0.0, 0.0], [0.1, 5.0], [1.0, 0.1], [1.1, 4.9]])
    >>> bool(fit(x, [0, 0, 1, 1], key=jax.random.key(0)).objective < 0.01)
    True
    """
    key = settings.random_key(key)
    examples = _neighborhoods.check(
        x, y, kernel=kernel, standardize=standardize, features=features, num_classes=num_classes
    )
    # With no regulariser the path picks the optimum, and Adam's gives noise columns as much room as useful ones.
    plan, draws = _neighborhoods.plan_for(
        len(examples.x), optimizer, batch_size, max_steps, tol, default_optimizer=_training.UNIT_NOVOGRAD
    )
    coordinates, operator = _neighborhoods.space_for(examples, anchors, rank, key, progress)
    problem = _neighborhoods.Neighborhoods(coordinates, examples.codes, _SoftError(), draws)
    operator = _at_working_scale(coordinates, operator)
    return _neighborhoods.descend(examples, problem, operator, plan, _RATE, name="NCA", key=key, progress=progress)
