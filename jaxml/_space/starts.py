"""Initialisers for the learned linear map, or operator, which is a matrix of shape (dimension, rank)."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxml._inputs import arrays, frames, settings
from jaxml._model.metric import Metric, column_names, require_one_side
from jaxml._ridge.systems import solve_rows
from jaxml._runtime.blocks import sum_rows
from jaxml._runtime.jit import jit
from jaxml._runtime.limits import require_memory
from jaxml._runtime.numerics import dot, hashed, nonzero, principal_axes, weighted_mean
from jaxml._runtime.padding import padded_batch, trim
from jaxml._runtime.placement import take_rows
from jaxml._runtime.progress import warn
from jaxml._runtime.tracing import to_host
from jaxml._runtime.types import AnyArray, Scalar
from jaxml._space.coordinates import Coordinates
from jaxml._space.space import Sampled, Space, sampled

SAMPLE_ROWS, SCALE_ROWS, CLASS_ROWS = 1024, 512, 4096
_ROW_COEFFICIENT = 0.5


def check_rank(rank: int | None, default: int, space: Space) -> tuple[int, int]:
    """The rank to learn, which is at most the space's dimension, and the number of columns to return."""
    if rank is None:
        return (min(default, space.dimension),) * 2
    rank = settings.count(rank, "rank")
    if rank > space.dimension:
        size = 8 * rank * max(space.dimension, 256)
        require_memory(
            size, f"A metric of rank {rank}", f"Pass a rank of at most {space.dimension}, the space's dimension."
        )
        warn(f"rank is {rank}, but the space has only {space.dimension} dimensions, so the other columns are 0.")
    return min(rank, space.dimension), rank


def for_axes(space: Space, rank: int) -> Sampled:
    return sampled(space, max(SAMPLE_ROWS, 2 * rank))


def principal(sample: Sampled, rank: int, full: bool) -> Array:
    """The identity if the rank is `full`, or else the projection on the principal axes of a sample `for_axes`."""
    if full:
        return jnp.eye(sample.coordinates.dimension, rank, dtype=sample.weights.dtype)
    axes = principal_axes(sample.centred(), rank)[1]
    return jnp.pad(axes, ((0, 0), (0, rank - axes.shape[1])))


def scaled_to_variance(operator: Array, sample: Sampled, variance: Scalar) -> Array:
    """Scale `operator` so that the embeddings of `sample` have that total variance."""
    operator = operator / nonzero(abs(operator).max())
    return operator * (variance / nonzero((dot(sample.centred(), operator) ** 2).sum())) ** 0.5


@jit("rank", "full")
def scaled_principal(sample: Sampled, rank: int, full: bool, variance: Scalar) -> Array:
    return scaled_to_variance(principal(sample, rank, full), sample, variance)


def _uniform(identities: Array, key: Array, rank: int, dtype: DTypeLike) -> Array:
    """A row of numbers in [0, 1) for each identity. Hashing is random enough for a start, and quick to compile."""
    bits = jax.random.key_data(key)
    columns = hashed(jnp.arange(rank, dtype="uint32") + hashed(hashed(bits[:1]) ^ bits[-1:]))
    return (hashed(hashed(identities.astype("uint32"))[:, None] ^ columns) >> 8).astype(dtype) / 2**24


@jit("rank")
def mixtures(sample: Sampled, key: Array, rank: int) -> Array:
    """Random linear combinations of centred rows, scaled so that distances are near 1."""
    rows = sample.centred()
    factors = 2 * _uniform(jnp.arange(len(rows)), key, rank, rows.dtype) - 1
    return scaled_to_variance(dot(rows.T, factors), sample, 1.0)


def _mixed(coordinates: Coordinates, counted: Array, index: Array, factors: Array) -> Array:
    return dot(coordinates.at(index).T, factors * counted[:, None])


def class_mixtures(sample: Sampled, groups: AnyArray, key: Array, rank: int) -> Array:
    """Random linear combinations of the class means, with an arbitrary scale.

    Each row also gets a random coefficient of its own, so that the number of classes does not limit the rank.
    """
    coordinates, index, weights = sample
    shared, own = (
        _uniform(jnp.asarray(each), key, rank, weights.dtype) for each in (groups[index], ~jnp.arange(len(index)))
    )
    factors = shared + _ROW_COEFFICIENT * own
    factors = (factors - weighted_mean(factors, weights)) * (weights / weights.sum())[:, None]
    return sum_rows(_mixed, coordinates, index, factors, width=coordinates.dimension, least=512)


def warm_start(init: object, space: Space, rank: int | None) -> AnyArray:
    """Return the operator for a warm start from `init`.

    An operator is used as given. For a metric, the operator is a least-squares fit to that metric's embeddings of
    this space's rows.
    """
    if isinstance(init, Metric):
        require_one_side(init, "init=")
        index, raw = space._raw
        if (order := frames.places(space._frame.names, column_names(init), "x", "init")) is not None:
            raw = raw[:, np.array(order)]
        z = arrays.cast(to_host(init._embed(raw, "For init=, x")), space.dtype)
        z, index, weights = padded_batch(z, index, take_rows(space._weights, index), cubic=True)
        operator: AnyArray = _nearest_operator(Sampled(space._coordinates, index, weights), z)
    elif hasattr(init, "metric"):
        raise TypeError("init takes a metric, such as fit.metric, or an operator; got a whole result.")
    else:
        operator = space._admit(init, "init")
    if rank is not None and settings.count(rank, "rank") != operator.shape[1]:
        raise ValueError(
            f"rank is {rank}, but init has {operator.shape[1]} columns. Leave rank out, or use init.truncate."
        )
    return to_host(trim(operator, space.dimension))


@jit()
def _nearest_operator(sample: Sampled, z: Array) -> AnyArray:
    weights = sample.weights
    rows, z = (each - weighted_mean(each, weights) for each in (sample.rows(), z))
    # The ridge is as small as rounding allows, yet keeps the system solvable when a column is constant.
    return solve_rows(rows, z, weights, 1e-9 * nonzero((rows**2).mean()), "cholesky").weights
