"""Virtual points: the targets onto which RVML regresses the examples."""

from collections.abc import Sized

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxml import _propagation, distances
from jaxml._inputs import arrays, frames, labels, settings
from jaxml._papers import rvml as paper
from jaxml._runtime.blocks import map_rows, with_settings
from jaxml._runtime.jit import jit
from jaxml._runtime.limits import require_memory
from jaxml._runtime.numerics import safe_sqrt
from jaxml._runtime.padding import padded_batch, trim
from jaxml._runtime.placement import gather_shards, take_rows
from jaxml._runtime.pytree import describe, pytree
from jaxml._runtime.tracing import as_jax, select, to_device, to_host, warn_unless
from jaxml._runtime.types import AnyArray
from jaxml._transport.landmarks import diverse_rows
from jaxml._transport.sinkhorn import class_regularized_plan
from jaxml.typing import Label, Labels, Numbers, Rows

__all__ = ["Transport", "classes", "propagate", "transport"]

_PLAN_COPIES = 6


def _counted(y: Labels, x: Sized, num_classes: int | None) -> tuple[AnyArray, int]:
    encoded = labels.encode(y, x, num_classes=num_classes)
    return encoded.codes, labels.known_count(encoded.num_classes)


def _one_hot(count: int, dtype: np.dtype, _: None, codes: Array) -> Array:
    return paper.class_points(codes, count, dtype)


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
    codes, count = _counted(y, range(labels.length(y)), num_classes)
    require_memory(
        8 * len(codes) * count, f"One-hot rows for {len(codes)} labels of {count} classes", "rvml.fit takes y itself."
    )
    return as_jax(map_rows(with_settings(_one_hot, (count, arrays.float_type(codes))), None, codes, width=count))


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
    x: AnyArray, origin: np.ndarray, weights: AnyArray | None, landmarks: str | int | Rows | None, num_classes: int
) -> tuple[AnyArray, AnyArray, int]:
    """The landmarks with any padding, how many times each is listed, and how many to report."""
    if arrays.shape(landmarks):
        points = arrays.columns(landmarks, "landmarks")
        arrays.same_width(points, "landmarks", x, "x")
        return arrays.less_offset(points, origin, x.dtype), np.ones(len(points), x.dtype), len(points)
    counted = None if weights is None else weights > 0
    if landmarks is None or isinstance(landmarks, str):
        settings.choice(landmarks, "landmarks", (None, "sum", "farthest"))
        index = diverse_rows(x, origin, min(num_classes, len(x)), False, None, landmarks or "sum", counted)
    else:
        wanted = settings.count(landmarks, "landmarks")
        index = diverse_rows(x, origin, wanted, True, None, "sum", counted)
        settings.require(len(index) == wanted, f"{wanted} landmarks were asked for, but only {len(index)} rows count.")
    # Each fold finds its own number of landmarks, and padding lets them share a compilation.
    padded, _, listed = padded_batch(index := to_host(index))
    # Padding, and each -1, is a copy of the first landmark. They share its mass, so nothing changes.
    spare = (padded < 0) | (listed == 0)
    copies = 1 + (spare | (np.arange(len(padded)) == 0)) * spare.sum()
    return take_rows(x, select(spare, index[0], padded)), copies.astype(x.dtype), len(index)


@jit()
def _cost(x: Array, landmarks: Array) -> Array:
    squares = distances.squared_euclidean(x, landmarks)
    # Each landmark is one of the rows, and the root would magnify the rounding in that 0.
    spread = jnp.sum((x - landmarks.mean(axis=0)) ** 2, axis=1, keepdims=True)
    return safe_sqrt(jnp.where(squares <= 8 * jnp.finfo(x.dtype).eps * spread, 0, squares))


@jit()
def _placed(plan: Array, landmarks: Array, origin: Array, count: Array) -> tuple[Array, Array, Array]:
    """The virtual points, the landmarks, and the plan with the mass of their padding moved to the first."""
    padding = plan.sum(axis=1, where=jnp.arange(len(landmarks)) >= count)
    return paper.transport_points(plan, landmarks) + origin, landmarks + origin, plan.at[:, 0].add(padding)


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
    landmarks = frames.matched(landmarks, frames.names_of(x), "landmarks", "x")
    x, origin = arrays.about_origin(gather_shards(arrays.columns(x, "x")))
    codes, num_classes = _counted(y, x, num_classes)
    epsilon, valid_epsilon = settings.number(epsilon, "epsilon", x.dtype)
    eta, valid_eta = settings.number(eta, "eta", x.dtype, zero_ok=True)
    limits = settings.number(tol, "tol", x.dtype)[0], min(settings.count(max_iterations, "max_iterations"), 2**30)
    weights, valid_weights = arrays.sample_weights(sample_weight, x)
    rounds = settings.count(rounds, "rounds")

    points, copies, count = _destinations(x, origin, weights, landmarks, num_classes)
    job = f"A transport from {len(x)} rows to {count} landmarks"
    require_memory(
        (_PLAN_COPIES * len(points) + 2 * num_classes) * len(x) * x.dtype.itemsize,
        job,
        'Pass landmarks="farthest", or a count.',
    )
    rows, codes, weights = padded_batch(x, gather_shards(codes), weights)
    weights = weights + np.finfo(x.dtype).eps ** 2  # Sinkhorn divides by the masses, so none may be quite 0.
    plan, error = class_regularized_plan(
        _cost(rows, points), codes, weights, copies, epsilon, eta, *limits, num_classes, rounds
    )
    error = to_host(error)
    converged = (error <= tol) & (valid_epsilon & valid_eta & valid_weights)
    warn_unless(
        converged,
        f"The transport did not converge: its marginal_error is above tol={tol}. "
        "Standardise x, or raise epsilon or max_iterations.",
    )
    placed, points, plan = _placed(plan, points, origin.astype(x.dtype), count)
    return to_device(Transport(trim(placed, len(x)), trim(points, count), trim(plan, len(x), count), error, converged))


def propagate(
    x: Rows,
    y: Labels,
    unlabeled: Label = -1,
    neighbors: int = 10,
    spread: ArrayLike = 0.9,
    shares: Numbers | str | None = None,
    *,
    sample_weight: Numbers | None = None,
    num_classes: int | None = None,
) -> Array:
    """Make virtual points for unlabelled rows too, by spreading the labels over a graph of neighbours.

    This is our extension of RVML, and not in its paper. Copies and near copies of a row become one node. Each node is
    linked to its nearest ones, with weight exp(-4 d² / sᵢsⱼ), where s is a node's distance to its last neighbour. Let A
    be that graph, made symmetric and scaled by its degrees, and Y the one-hot labels, each divided by its class's count
    of labels. They spread as (I - spread A)⁻¹ Y.

    Args:
        x: The Euclidean distance between these rows must already put most classmates together.
        y: Pass one label for each row.
        unlabeled: This value of `y` marks a row that has no label. NaN stands for any missing value.
        neighbors: Each row is linked to this many others.
        spread: It lies between 0 and 1, and labels travel farther as it nears 1.
        shares: If you know each class's share of the rows, pass those in sorted order, or "equal". A transport then
            gives each class its share. By default nothing is assumed, since the labels' own shares may mislead.
        sample_weight: It weighs a row's label, and its part in the shares. A row of weight 0 is not in the graph.
        num_classes: Pass the number of classes if `y` is traced.

    Returns:
        A point for each row, which sums to 1 over the classes in sorted order. A labelled row gets its class's unit
        vector, and so do its copies. A row that no label reaches gets the point of the nearest row that one does.

    Examples:
        >>> x = [[0.0], [0.1], [0.2], [5.0], [5.1], [5.2]]
        >>> propagate(x, [0, -1, -1, 1, -1, -1], neighbors=2).argmax(axis=1).tolist()
        [0, 0, 0, 1, 1, 1]

    References:
        Zhou, Bousquet, Lal, Weston and Schölkopf, Learning with Local and Global Consistency, NIPS 2004.
    """
    x = arrays.about_origin(gather_shards(arrays.columns(x, "x")))[0]
    x = x / arrays.unit_of(x, safe_exponent=16)
    encoded = labels.encode_partly(y, x, unlabeled, num_classes)
    count, neighbors = (
        labels.known_count(encoded.num_classes),
        min(settings.count(neighbors, "neighbors"), max(len(x) - 1, 1)),
    )
    spread, valid = settings.number(spread, "spread", x.dtype)
    valid &= settings.require(spread < 1, f"spread must lie below 1, got {spread}.") & encoded.valid
    weights, valid_weights = arrays.sample_weights(sample_weight, x)
    codes, rows = gather_shards(encoded.codes), len(x)
    known = (codes >= 0) & (True if weights is None else weights > 0)
    valid &= valid_weights & labels.require_two_classes(
        codes, known, "y must have labelled rows of at least 2 classes."
    )
    if isinstance(shares, str):
        settings.choice(shares, "shares", ("equal",))
        shares = np.ones(count, x.dtype)
    elif shares is not None:
        if (shares := arrays.cast(arrays.numbers(shares, "shares"), x.dtype)).shape != (count,):
            raise ValueError(f"shares must have one number for each of the {count} classes, got shape {shares.shape}.")
        valid &= settings.require(shares.min() > 0, "shares must all be positive.")
    job = f"Spreading {count} classes over {len(x)} rows"
    require_memory(8 * len(x) * (count + neighbors) * x.dtype.itemsize, job, "Pass fewer unlabelled rows.")
    node = _propagation.nodes(x, np.ones(rows) if weights is None else weights)
    x, (codes, node), weights = padded_batch(x, (codes, node), weights)
    points = _propagation.propagated(x, codes, weights, node, spread, shares, count, neighbors)
    return as_jax(settings.nan_unless(valid, trim(points, rows)))
