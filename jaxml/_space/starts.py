"""Initialisers for the learned linear map, or operator, which is a matrix of shape (dimension, rank)."""

import numpy as np
from jax import Array

from jaxml._inputs import arrays, frames, settings
from jaxml._model.metric import Metric, column_names, require_one_side
from jaxml._ridge.systems import solve_rows
from jaxml._runtime.blocks import block_rows
from jaxml._runtime.compilation import compiled
from jaxml._runtime.limits import require_memory
from jaxml._runtime.numerics import A, dot, hashed, nonzero, principal_axes, weighted_mean
from jaxml._runtime.padding import pad_rows, pad_weights, size_for, trim
from jaxml._runtime.placement import take_rows
from jaxml._runtime.progress import warn
from jaxml._runtime.tracing import namespace, to_host, under_transform
from jaxml._runtime.types import AnyArray, Scalar
from jaxml._space.space import Space

_SAMPLE_ROWS, _CLASS_ROWS = 1024, 4096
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


def widened(matrix: A, columns: int) -> A:
    extra = columns - matrix.shape[1]
    return namespace(matrix).pad(matrix, ((0, 0), (0, extra))) if extra else matrix


def centred_sample(space: Space, size: int = _SAMPLE_ROWS) -> AnyArray:
    """Sample rows, then centre and scale them so that `rows.T @ rows` is their weighted covariance."""
    index = space.sample(size)
    return _centred(space.coordinates_at(index), take_rows(space._weights, index))


@compiled(portable=True)
def _centred(rows: AnyArray, weights: AnyArray) -> AnyArray:
    return (rows - weighted_mean(rows, weights)) * (namespace(weights).sqrt(weights / weights.sum() + 1e-30))[:, None]


@compiled(("rank",), portable=True)
def _principal(sample: Array, rank: int) -> AnyArray:
    return widened(principal_axes(sample, rank)[1], rank)


def principal(space: Space, rank: int) -> AnyArray:
    """The identity or, at lower rank, the projection on the principal axes of a sample."""
    if rank == space.dimension:
        return np.eye(space.dimension, rank, dtype=space.dtype)
    return _principal(centred_sample(space, max(_SAMPLE_ROWS, 2 * rank)), rank)


@compiled(portable=True)
def scaled_to_variance(operator: Array, sample: Array, variance: Scalar) -> Array:
    """Scale `operator` so that the embeddings of `sample`, a `centred_sample`, have total variance `variance`."""
    operator = operator / nonzero(abs(operator).max())
    return operator * (variance / nonzero((dot(sample, operator) ** 2).sum())) ** 0.5


@compiled(("rank",), portable=True)
def _mixtures(sample: Array, bits: Array, rank: int) -> Array:
    # Multiply-shift hashing of the key is random enough for a start, and avoids compiling a random generator.
    factors = np.random.default_rng(0).integers(2**32, size=(3, len(sample), rank), dtype=np.uint32)
    draws = factors[0] * bits[0] + factors[1] * bits[-1] + factors[2]
    return dot(sample.T, (draws >> 8).astype(sample.dtype) / 2**23 - 1)


def mixtures(space: Space, key: Array, rank: int) -> AnyArray:
    """Initialise the operator with random linear combinations of centred rows, scaled so that distances are near 1."""
    sample = centred_sample(space, 512)
    return scaled_to_variance(_mixtures(sample, settings.key_bits(key), rank), sample, 1.0)


@compiled(("rank",), portable=True)
def _mixing_coefficients(groups: Array, weights: Array, bits: Array, rank: int) -> AnyArray:
    xp = namespace(groups, weights, bits)
    columns = hashed(xp.arange(rank, dtype="uint32") + hashed(hashed(bits[:1]) ^ bits[-1:]))
    shared, own = (
        (hashed(hashed(each.astype("uint32"))[:, None] ^ columns) >> 8).astype(weights.dtype) / 2**24
        for each in (groups, ~xp.arange(len(groups)))
    )
    factors = shared + _ROW_COEFFICIENT * own
    return (factors - weighted_mean(factors, weights)) * (weights / weights.sum())[:, None]


@compiled(portable=True)
def _add_mixtures(rows: Array, factors: Array, total: AnyArray) -> AnyArray:
    return total + dot(rows.T, factors)


def class_mixtures(space: Space, groups: AnyArray, key: Array, rank: int) -> AnyArray:
    """Random linear combinations of the class means, with an arbitrary scale.

    Each row also gets a random coefficient of its own, so that the number of classes does not limit the rank.
    """
    index = space.sample(_CLASS_ROWS)
    total: AnyArray = np.zeros((space.dimension, rank), space.dtype)
    factors = _mixing_coefficients(*take_rows((groups, space._weights), index), settings.key_bits(key), rank)
    size = len(index) if under_transform(factors, space._coordinates) else block_rows(len(index), space.dimension, 512)
    for block in np.split(np.arange(len(index)), range(size, len(index), size)):
        total = _add_mixtures(space.coordinates_at(index[block]), take_rows(factors, block), total)
    return total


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
        rows, weights, size = space._padded_at(index), take_rows(space._weights, index), size_for(z, cubic=True)
        size = size if isinstance(rows, np.ndarray) else len(z)
        operator = _nearest_operator(*pad_rows((rows, z), size), pad_weights(weights, len(z), size, z.dtype))
    elif hasattr(init, "metric"):
        raise TypeError("init takes a metric, such as fit.metric, or an operator; got a whole result.")
    else:
        operator = space._admit(init, "init")
    if rank is not None and settings.count(rank, "rank") != operator.shape[1]:
        raise ValueError(
            f"rank is {rank}, but init has {operator.shape[1]} columns. Leave rank out, or use init.truncate."
        )
    return to_host(trim(operator, space.dimension))


@compiled()
def _nearest_operator(rows: Array, z: Array, weights: Array) -> AnyArray:
    rows, z = (each - weighted_mean(each, weights) for each in (rows, z))
    # The ridge is as small as rounding allows, yet keeps the system solvable when a column is constant.
    return solve_rows(rows, z, weights, 1e-9 * nonzero((rows**2).mean()), "cholesky").weights
