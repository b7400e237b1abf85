"""Virtual points: the targets onto which RVML regresses the examples."""

from collections.abc import Sized

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxml import distances
from jaxml._inputs import arrays, labels, settings
from jaxml._papers import rvml as paper
from jaxml._runtime.compilation import compiled
from jaxml._runtime.limits import require_memory
from jaxml._runtime.numerics import safe_sqrt
from jaxml._runtime.padding import pad_rows, pad_weights, size_for
from jaxml._runtime.placement import take_rows, whole
from jaxml._runtime.progress import warn
from jaxml._runtime.pytree import describe, pytree
from jaxml._runtime.tracing import is_traced, namespace, to_device, to_host
from jaxml._runtime.types import AnyArray
from jaxml._transport.landmarks import diverse_rows
from jaxml._transport.sinkhorn import class_regularized_plan
from jaxml.typing import Labels, Numbers, Rows

__all__ = ["Transport", "classes", "transport"]

_PLAN_COPIES = 6
_LANDMARK_STEP = 128


def _counted(y: Labels, x: Sized, num_classes: int | None) -> tuple[AnyArray, int]:
    encoded = labels.encode(y, x, num_classes=num_classes)
    return encoded.codes, labels.known_count(encoded)


def classes(y: Labels, num_classes: int | None = None) -> Array:
    """Make class-based virtual points: each example's is the unit vector of its class.

    Args:
        y: Pass one label for each example.
        num_classes: This sets the number of columns. Pass it if some classes are missing from `y`, or `y` is traced.

    Returns:
        One-hot rows, with the classes in sorted order.

    Examples:
        >>> classes(["b", "a"]).tolist()
        [[0.0, 1.0], [1.0, 0.0]]
    """
    codes, count = _counted(y, range(arrays.length(y)), num_classes)
    require_memory(
        8 * len(codes) * count, f"One-hot rows for {len(codes)} labels of {count} classes", "rvml.fit takes y itself."
    )
    return to_device(paper.class_points(codes, count, arrays.float_type(codes)))


@pytree
class Transport:
    """The result of `transport`: the virtual points, with the landmarks and the transport plan that gave them."""

    points: Array
    """Each example's virtual point: the mean of the landmarks under its row of the plan."""
    landmarks: Array
    plan: Array
    marginal_error: Array
    """The L1 distance of the plan's column sums from uniform, in the worst round. Its row sums are exact."""
    converged: Array

    def __repr__(self) -> str:
        return describe("Transport", **vars(self))


def _destinations(
    x: AnyArray, weights: AnyArray | None, landmarks: str | int | Rows | None, num_classes: int
) -> tuple[AnyArray, AnyArray, int]:
    """The landmarks with any padding, how many times each is listed, and how many to report."""
    if arrays.shape(landmarks):
        points = arrays.cast(arrays.columns(landmarks, "landmarks"), x.dtype)
        arrays.same_width(points, "landmarks", x, "x")
        return points, np.ones(len(points), x.dtype), len(points)
    counted = weights > 0 if weights is not None and is_traced(weights) else None
    if weights is not None and counted is None:
        x = take_rows(x, np.flatnonzero(weights))
    if landmarks is None or isinstance(landmarks, str):
        settings.choice(landmarks, "landmarks", (None, "sum", "farthest"))
        index = diverse_rows(x, min(num_classes, len(x)), False, None, landmarks or "sum", counted)
    else:
        index = diverse_rows(x, settings.count(landmarks, "landmarks"), True, None, "sum", counted)
    # Each fold finds its own number of landmarks, and padding lets them share a compilation.
    size = len(index) if is_traced(index) else -(-len(index) // _LANDMARK_STEP) * _LANDMARK_STEP
    return *_padded(x, to_host(index), size), len(index)


@compiled(("size",), portable=True)
def _padded(x: Array, index: Array, size: int) -> tuple[Array, Array]:
    """Pad the landmarks, and replace each -1, with copies of the first. They share its mass, so nothing changes."""
    xp = namespace(x, index)
    index = xp.pad(index, (0, size - len(index)), constant_values=-1)
    copies = xp.where((index < 0) | (xp.arange(size) == 0), 1 + xp.sum(index < 0), 1).astype(x.dtype)
    return x[xp.where(index < 0, index[0], index)], copies


@compiled()
def _cost(x: Array, landmarks: Array) -> Array:
    squares = distances.squared_euclidean(x, landmarks)
    # Each landmark is one of the rows, and the root would magnify the rounding in that 0.
    spread = jnp.sum((x - landmarks.mean(axis=0)) ** 2, axis=1, keepdims=True)
    return safe_sqrt(jnp.where(squares <= 8 * jnp.finfo(x.dtype).eps * spread, 0, squares))


@compiled(("rows", "count"), portable=True)
def _unpadded(plan: Array, landmarks: Array, rows: int, count: int) -> tuple[Array, Array, Array]:
    """The virtual points, the landmarks and the plan."""
    plan, xp = plan[:rows], namespace(plan)
    first = plan[:, :1] + plan[:, count:].sum(axis=1, keepdims=True)
    return (
        paper.transport_points(plan, landmarks),
        landmarks[:count],
        xp.hstack([first, plan[:, 1:count]]),
    )


def transport(
    x: Rows,
    y: Labels,
    *,
    landmarks: str | int | Rows = "sum",
    epsilon: ArrayLike = 2.0,
    eta: ArrayLike = 10.0,
    rounds: int = 10,
    tol: float = 1e-4,
    max_iterations: int = 2000,
    sample_weight: Numbers | None = None,
    num_classes: int | None = None,
) -> Transport:
    """Make virtual points by optimal transport to landmarks, with a penalty that favours one class at each landmark.

    The cost is the unsquared distance. The defaults suit data scaled to (x - mean) / 3σ, as
    `rvml.fit` passes it.

    Args:
        x: These rows are transported.
        y: Pass one label for each row.
        landmarks: Pass the name of a method of `landmarks.select`, a number of landmarks, or the points themselves.
        epsilon: The entropic regulariser has this weight.
        eta: The class penalty has this weight. It sums the square roots of each class's mass on each landmark.
        rounds: The class penalty is concave, so it is minimised in this many rounds of ordinary entropic transport,
            each with the penalty linearised at the previous plan. The first round ignores the penalty.
        tol: The plan's marginals may have this much L1 error.
        max_iterations: Each round runs at most this many Sinkhorn iterations.
        sample_weight: Each row's mass is proportional to its weight.
        num_classes: Pass the number of classes if `y` is traced.

    Returns:
        A `Transport`.

    Examples:
        >>> result = transport([[-1.0], [-0.9], [0.9], [1.0]], [0, 0, 1, 1])
        >>> jnp.round(result.points).ravel().tolist()
        [-1.0, -1.0, 1.0, 1.0]

    References:
        Courty, Flamary and Tuia, Domain Adaptation with Regularized Optimal Transport, ECML 2014.
    """
    x = whole(arrays.columns(x, "x"))
    x = arrays.floats(x)
    codes, num_classes = _counted(y, x, num_classes)
    epsilon, valid_epsilon = settings.number(epsilon, "epsilon", x.dtype)
    eta, valid_eta = settings.number(eta, "eta", x.dtype, zero_ok=True)
    limits = settings.number(tol, "tol", x.dtype)[0], min(settings.count(max_iterations, "max_iterations"), 2**30)
    weights, valid_weights = arrays.sample_weights(sample_weight, x)
    rounds = settings.count(rounds, "rounds")

    points, copies, count = _destinations(x, weights, landmarks, num_classes)
    job = f"A transport from {len(x)} rows to {count} landmarks"
    require_memory(
        (_PLAN_COPIES * len(points) + 2 * num_classes) * len(x) * x.dtype.itemsize,
        job,
        'Pass landmarks="farthest", or a count.',
    )
    size = size_for(x, codes, weights, points)
    rows, codes = pad_rows((x, whole(codes)), size)
    # Sinkhorn divides by the masses, so none may be quite 0.
    weights = pad_weights(weights, len(x), size, x.dtype) + np.finfo(x.dtype).eps ** 2
    plan, error = class_regularized_plan(
        _cost(rows, points), codes, weights, copies, epsilon, eta, *limits, num_classes, rounds
    )
    error = to_host(error)
    converged = (error <= tol) & (valid_epsilon & valid_eta & valid_weights)
    if not is_traced(converged) and not converged:
        message = (
            f"The transport did not converge: its marginals are off by {float(error):.1e}, above tol={tol}. "
            "Standardise x, or raise epsilon or max_iterations."
        )
        warn(message)
    return to_device(Transport(*_unpadded(plan, points, len(x), count), error, converged))
