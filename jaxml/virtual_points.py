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
from jaxml._runtime.compilation import compiled, is_traced
from jaxml._runtime.limits import require_memory
from jaxml._runtime.numerics import dot, safe_sqrt
from jaxml._runtime.pytree import describe, pytree
from jaxml._solvers.transport import class_regularized_plan
from jaxml.landmarks import select

__all__ = ["classes", "transport"]

_PLAN_COPIES = 6
_LANDMARK_STEP = 128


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


def _destinations(x: Any, landmarks: Any, num_classes: int) -> tuple[Array, Any, int]:
    """The landmarks with any padding, how many times each is listed, and how many to report."""
    if np.ndim(landmarks):
        points = arrays.cast(arrays.columns(landmarks, "landmarks"), x.dtype)
        arrays.same_width(points, "landmarks", x, "x")
        return jnp.asarray(points), np.ones(len(points), x.dtype), len(points)
    if landmarks is None or isinstance(landmarks, str):
        settings.choice(landmarks, "landmarks", (None, "sum", "farthest"))
        index = select(x, min(num_classes, len(x)), method=landmarks or "sum")
    else:
        index = select(x, count=settings.count(landmarks, "landmarks"))
    # Each fold finds its own number of landmarks, and padding lets them share a compilation.
    size = len(index) if is_traced(index) else -(-len(index) // _LANDMARK_STEP) * _LANDMARK_STEP
    return *_padded(x, index, size), len(index)


@compiled("size")
def _padded(x: Array, index: Array, size: int) -> tuple[Array, Array]:
    """Copies of the first landmark stand for -1 and fill the list. They share its mass, so they change nothing."""
    index = jnp.pad(index, (0, size - len(index)), constant_values=-1)
    copies = jnp.where((index < 0).at[0].set(True), 1 + jnp.sum(index < 0), 1).astype(x.dtype)
    return x[jnp.where(index < 0, index[0], index)], copies


@compiled()
def _cost(x: Array, landmarks: Array) -> Array:
    squares = distances.squared_euclidean(x, landmarks)
    # Each landmark is one of the rows, and the root would magnify the rounding in that 0.
    spread = jnp.sum((x - landmarks.mean(axis=0)) ** 2, axis=1, keepdims=True)
    return safe_sqrt(jnp.where(squares <= 8 * jnp.finfo(x.dtype).eps * spread, 0, squares))


@compiled("count")
def _unpadded(plan: Array, landmarks: Array, count: int) -> tuple[Array, Array, Array]:
    """The virtual points, the landmarks and the plan."""
    points = dot(plan, landmarks) / plan.sum(axis=1, keepdims=True)
    return points, landmarks[:count], plan[:, :count].at[:, 0].add(plan[:, count:].sum(axis=1))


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

    points, copies, count = _destinations(x, landmarks, num_classes)
    job = f"A transport from {len(x)} rows to {count} landmarks"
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
    return Transport(*_unpadded(plan, points, count), error, converged)
