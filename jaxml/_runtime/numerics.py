"""Array arithmetic that is safe on every backend."""

import itertools
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxml._runtime import devices
from jaxml._runtime.tracing import accelerator_path, broadcasting, to_device, varying_like
from jaxml._runtime.types import AnyArray

_Two: TypeAlias = tuple[Array, Array]

# Up to this many columns, distances by differences are as fast as by a matrix product.
FEW_COLUMNS = 4
_PANEL = 256
# Threaded OpenBLAS crashes in `potrf` from about twice this many rows.
_LARGEST_FACTOR = 2**14


def dot(a: AnyArray, b: AnyArray) -> Array:
    """A product in full precision. The default is TF32 on GPUs and bfloat16 on TPUs."""
    return jnp.matmul(a, b, precision="highest")


def sum_error(terms: int) -> float:
    """How much more than a short sum's the rounding in a product's entries is, if each adds up so many terms.

    A CPU adds them in short runs. An accelerator may use one, whose error grows with its length.
    """
    return max(terms / 512, 1) ** 0.5 if accelerator_path() else 1


def as_float(x: ArrayLike) -> Array:
    """At least float32. Integers would wrap around in differences and squares, and half precision overflow in sums."""
    array = jnp.asarray(to_device(x) if isinstance(x, np.ndarray) else x)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return array.astype(float)
    return array.astype(jnp.float32) if array.dtype.itemsize < 4 else array


def safe_sqrt(x: ArrayLike) -> Array:
    """A square root whose value and gradient are 0 at and below 0. NaN stays NaN."""
    empty = jnp.less_equal(x, 0)
    return jnp.where(empty, 0, jnp.sqrt(jnp.where(empty, 1, x)))


def searchsorted(ordered: AnyArray, values: AnyArray, side: str = "left") -> Array:
    """Under `shard_map`, JAX 0.7's own needs both arrays to vary over the same axes."""
    return jnp.searchsorted(*varying_like((ordered, values)), side=side)


def nonzero(x: ArrayLike) -> Array:
    """`x` as a divisor: 1 where it is 0."""
    return jnp.where(x == 0, 1, x)


def ones_where(condition: Array) -> Array:
    """A mask to multiply by. On a CPU, choosing between constants is vectorised, and choosing between arrays is not."""
    return jnp.where(condition, 1.0, 0.0)


def hashed(x: AnyArray) -> Array:
    """MurmurHash3's mixing of 32 bits: random numbers with no generator to compile."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return jnp.asarray(x ^ (x >> 16))


def typical_row(x: AnyArray) -> Array:
    """The median of three rows: among the data like a mean, and not moved by a wild value."""
    first, middle, last = (x[len(x) * sixth // 6] for sixth in (1, 3, 5))
    return jnp.maximum(jnp.minimum(first, middle), jnp.minimum(jnp.maximum(first, middle), last))


def unit_rows(x: AnyArray) -> Array:
    """Rows of Euclidean norm 1. A blank row stays blank."""
    x = x / nonzero(lax.stop_gradient(jnp.abs(x).max(axis=1, keepdims=True)))  # Keeps the squares in range.
    return jnp.divide(x, nonzero(safe_sqrt((x * x).sum(axis=1, keepdims=True))))


def weighted_sum(values: AnyArray, weights: AnyArray) -> Array:
    """Over the rows of a matrix. Under `vmap`, XLA would transpose the matrices to take this as a product."""
    return jnp.sum(values * weights[:, None], axis=0)


def weighted_mean(values: AnyArray, weights: AnyArray) -> Array:
    """Over the first axis."""
    return dot(weights, values) / weights.sum()


def segment_sum(values: AnyArray, segments: AnyArray, count: int) -> Array:
    """The sum of the rows in each of `count` segments."""
    return jax.ops.segment_sum(values, segments, count)


def counted_rows(x: AnyArray, weights: AnyArray) -> Array:
    """For a use that ignores weights: `x`, with a row that counts in the place of each one of weight 0."""
    return jnp.where((weights > 0)[:, None], x, jnp.asarray(x)[jnp.argmax(weights > 0)])


def gathered(table: Array, index: AnyArray) -> Array:
    """`table[index]`, for a descent. Its gradient would be a scatter, which a GPU adds in order one index at a time."""
    return dot(jax.nn.one_hot(index, len(table), dtype=table.dtype), table) if accelerator_path() else table[index]


def add_diagonal(matrix: Array, value: ArrayLike) -> Array:
    return matrix + value * ones_where(jnp.eye(len(matrix), dtype=bool))


def _panels(size: int) -> list[tuple[int, int]]:
    count = min(max(size // _PANEL, 1), 4)
    return list(itertools.pairwise(size * i // count for i in range(count + 1)))


def outer_gram(a: AnyArray) -> Array:
    """`a @ a.T`. XLA has no symmetric product, so compute the lower panels and mirror them."""
    if len(panels := _panels(len(a))) == 1:
        return dot(a, a.T)
    lower = jnp.concatenate([jnp.pad(dot(a[i:j], a[:j].T), ((0, 0), (0, len(a) - j))) for i, j in panels])
    return jnp.tril(lower) + jnp.tril(lower, -1).T


def lower_dot(lower: Array, b: Array) -> Array:
    """`lower @ b` for a lower triangular matrix, skipping its panels of zeros."""
    return jnp.concatenate([dot(lower[i:j, :j], b[:j]) for i, j in _panels(len(lower))])


def solve_lower_transposed(lower: AnyArray, b: AnyArray) -> Array:
    # Transposed first, it is in the column order that LAPACK wants, which spares a copy.
    return jax.scipy.linalg.solve_triangular(lower.T, b, lower=False)


def cholesky(matrix: Array) -> Array:
    """On a CPU, a very large matrix is factorised in halves."""
    if len(matrix) <= _LARGEST_FACTOR or devices.platform() != "cpu":
        return lax.linalg.cholesky(matrix, symmetrize_input=False)
    half = len(matrix) // 2
    top = cholesky(matrix[:half, :half])
    left = lax.linalg.triangular_solve(top, matrix[half:, :half], lower=True, transpose_a=True)
    bottom = cholesky(matrix[half:, half:] - outer_gram(left))
    return jnp.block([[top, jnp.zeros_like(left.T)], [left, bottom]])


def _first_jitter(diagonal: Array) -> Array:
    """Enough for a Gram matrix's usual rounding errors. Rows of zeros, as padding has, do not change it."""
    rows = nonzero((diagonal != 0).sum(dtype=diagonal.dtype))
    return 4 * np.finfo(diagonal.dtype).eps * nonzero(jnp.abs(diagonal).sum() / rows**0.5)


@jax.custom_jvp
def jittered_cholesky(gram: Array) -> tuple[Array, Array]:
    """The factor of `gram + jitter I`, and the jitter: the least that rounding errors allow."""
    first = _first_jitter(jnp.diagonal(gram))

    def failed(state: tuple[Array, Array]) -> Array:
        factor, jitter = state
        # Past this the matrix is indefinite for real, and the caller reports the NaN.
        return jnp.isnan(factor[-1, -1]) & (jitter < 250 * first)

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        jitter = 8 * state[1]
        return cholesky(add_diagonal(gram, jitter).T), jitter

    return lax.while_loop(failed, attempt, varying_like((jnp.full_like(gram, jnp.nan), first / 8), gram))


@jittered_cholesky.defjvp
def _jittered_cholesky_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[_Two, _Two]:
    _, jitter = jittered_cholesky(lax.stop_gradient(primals[0]))
    return jax.jvp(lambda gram: (jnp.linalg.cholesky(add_diagonal(gram, jitter)), jitter), primals, tangents)


@jax.custom_jvp
def eigh(matrix: Array) -> _Two:
    """Eigenvalues and vectors, largest first, with fixed signs. Equal eigenvalues leave the gradient finite."""
    values, vectors = (each[..., ::-1] for each in jnp.linalg.eigh(matrix))
    # An eigenvector's sign is arbitrary and differs between backends.
    return values, vectors * jnp.sign(jnp.take_along_axis(vectors, jnp.abs(vectors).argmax(axis=0)[None], axis=0))


@eigh.defjvp
def _eigh_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[_Two, _Two]:
    values, vectors = eigh(*primals)
    with broadcasting():
        turned, gaps = dot(vectors.T, dot(tangents[0] + tangents[0].T, vectors)) / 2, values - values[:, None]
        distinct = jnp.abs(gaps) > 8 * jnp.finfo(values.dtype).eps * jnp.abs(values).max()
        turns = dot(vectors, turned * (distinct / jnp.where(distinct, gaps, 1)))
        return (values, vectors), (jnp.diagonal(turned), turns)


def principal_axes(rows: Array, rank: int) -> _Two:
    """The leading eigenvalues and vectors of `rows.T @ rows`, by the smaller Gram matrix. There may be fewer."""
    wide = rows.shape[1] > len(rows)
    values, vectors = (each[..., :rank] for each in eigh(outer_gram(rows if wide else rows.T)))
    if wide:
        vectors = dot(rows.T, vectors / jnp.sqrt(jnp.maximum(values, 1e-5 * nonzero(values[0]))))
    return jnp.maximum(values, 0), vectors
