"""Virtual points: where RVML asks each example to land."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxml import distances
from jaxml._inputs import arrays, labels, settings
from jaxml._limits import require_memory
from jaxml._numerics import dot, safe_sqrt
from jaxml._pytree import compiled, describe, is_traced, pytree
from jaxml._transport import class_regularized_plan
from jaxml.landmarks import select

__all__ = ["classes", "transport"]

_PLAN_COPIES = 6


def _counted(y: Any, x: Any, num_classes: int | None) -> tuple[Any, int]:
    encoded = labels.encode(y, x, num_classes=num_classes)
    return encoded.codes, labels.known_count(encoded)


def classes(y: Any, num_classes: int | None = None) -> Array:
    """The unit vector of each example's class, with the classes in sorted order.

    >>> classes(["b", "a"]).tolist()
    [[0.0, 1.0], [1.0, 0.0]]
    """
    return jax.nn.one_hot(*_counted(y, y, num_classes))


@pytree
class Transport:
    points: Array
    """Each example's virtual point: the mean of the landmarks under its row of the plan."""
    landmarks: Array
    plan: Array
    marginal_error: Array
    """The L1 distance of the plan's column sums from uniform, in the worst round. Its row sums are exact."""
    converged: Array

    def __repr__(self) -> str:
        return describe("Transport", **vars(self))


def _destinations(x: Any, landmarks: Any, num_classes: int) -> tuple[Array, Any]:
    """The landmarks, and how many times each is listed."""
    if np.ndim(landmarks):
        points = arrays.cast(arrays.columns(landmarks, "landmarks"), x.dtype)
        arrays.same_width(points, "landmarks", x, "x")
        return jnp.asarray(points), np.ones(len(points), x.dtype)
    if landmarks is None or isinstance(landmarks, str):
        settings.choice(landmarks, "landmarks", (None, "sum", "farthest"))
        index = select(x, min(num_classes, len(x)), method=landmarks or "sum")
    else:
        index = select(x, count=settings.count(landmarks, "landmarks"))
    # Under jit the list is padded. Copies of the first landmark fill it, and change nothing.
    padding = index < 0
    copies = jnp.where(padding.at[0].set(True), 1 + padding.sum(), 1).astype(x.dtype)
    return jnp.asarray(x)[jnp.where(padding, index[0], index)], copies


@compiled()
def _cost(x: Array, landmarks: Array) -> Array:
    squares = distances.squared_euclidean(x, landmarks)
    # Each landmark is one of the rows, and the root would magnify the rounding in that 0.
    spread = jnp.sum((x - landmarks.mean(axis=0)) ** 2, axis=1, keepdims=True)
    return safe_sqrt(jnp.where(squares <= 8 * jnp.finfo(x.dtype).eps * spread, 0, squares))


@compiled()
def _barycentres(plan: Array, landmarks: Array) -> Array:
    return dot(plan, landmarks) / plan.sum(axis=1, keepdims=True)


def transport(
    x: Any,
    y: Any,
    *,
    landmarks: Any = "sum",
    epsilon: ArrayLike = 2.0,
    eta: ArrayLike = 10.0,
    rounds: int = 10,
    tol: float = 1e-4,
    max_iterations: int = 2000,
    sample_weight: Any = None,
    num_classes: int | None = None,
) -> Transport:
    """Move the examples to landmarks, so that each landmark draws on one class (Courty et al. 2014).

    The cost is the unsquared distance. The defaults suit data scaled to (x - mean) / 3σ, as
    `rvml.fit` passes it. The result has `points`, `landmarks`, `plan`, `marginal_error` and `converged`.

    Args:
        landmarks: A method of `landmarks.select`, a count, or the points themselves.
        epsilon: The weight of the entropy.
        eta: The weight of the class penalty, the sum of the square roots of each class's mass on each landmark.
        rounds: How many times the penalty is linearised.
        tol: The L1 error allowed in the plan's marginals.
        max_iterations: Sinkhorn iterations a round.

    >>> result = transport([[-1.0], [-0.9], [0.9], [1.0]], [0, 0, 1, 1])
    >>> jnp.round(result.points).ravel().tolist()
    [-1.0, -1.0, 1.0, 1.0]
    """
    x = arrays.columns(x, "x")
    x = arrays.cast(x, arrays.float_type(x))
    codes, num_classes = _counted(y, x, num_classes)
    epsilon, valid_epsilon = settings.number(epsilon, "epsilon", x.dtype)
    eta, valid_eta = settings.number(eta, "eta", x.dtype, zero_ok=True)
    limits = settings.number(tol, "tol", x.dtype)[0], settings.count(max_iterations, "max_iterations")
    weights, valid_weights = arrays.sample_weights(sample_weight, x)
    weights = np.ones(len(x), x.dtype) if weights is None else weights + np.finfo(x.dtype).eps ** 2
    rounds = settings.count(rounds, "rounds")

    points, copies = _destinations(x, landmarks, num_classes)
    job = f"A transport from {len(x)} rows to {len(points)} landmarks"
    require_memory(
        _PLAN_COPIES * len(x) * len(points) * x.dtype.itemsize, job, 'Pass landmarks="farthest", or a count.'
    )
    plan, error = class_regularized_plan(
        _cost(x, points), codes, weights, copies, epsilon, eta, *limits, num_classes, rounds
    )
    converged = (error <= tol) & (valid_epsilon & valid_eta & valid_weights)
    if not is_traced(converged) and not converged:
        message = (
            f"The transport did not converge: its marginals are off by {float(error):.1e}, above tol={tol}. "
            "Standardise x, or raise epsilon or max_iterations."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return Transport(_barycentres(plan, points), points, plan, error, converged)
