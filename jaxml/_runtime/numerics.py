"""Array arithmetic that is safe on every backend. Most of it takes NumPy's arrays as well as JAX's."""

import itertools
from typing import TypeAlias, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxml._runtime import devices
from jaxml._runtime.tracing import accelerator_path, broadcasting, namespace, to_device, varying_like
from jaxml._runtime.types import AnyArray

T = TypeVar("T")
# For a function that returns the kind of array that it was given.
A = TypeVar("A", Array, np.ndarray, AnyArray)
_Two: TypeAlias = tuple[Array, Array]

# Up to this many columns, distances by differences are as fast as by a matrix product.
FEW_COLUMNS = 4
_PANEL = 256
# Threaded OpenBLAS crashes in `syrk`, and so in `potrf`, from about twice this many rows.
LARGEST_SYMMETRIC_PRODUCT = 2**14


@overload
def dot(a: Array, b: AnyArray) -> Array: ...
@overload
def dot(a: np.ndarray, b: A) -> A: ...
def dot(a: AnyArray, b: AnyArray) -> AnyArray:
    """A product in full precision. The default is TF32 on GPUs and bfloat16 on TPUs."""
    return jnp.matmul(a, b, precision="highest") if namespace(a, b) is jnp else namespace(a).matmul(a, b)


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


def constant(tree: T) -> T:
    """`stop_gradient`, which leaves NumPy's arrays on the host."""
    return jax.tree.map(lambda x: lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x, tree)


def safe_sqrt(x: A) -> A:
    """A square root whose value and gradient are 0 at and below 0. NaN stays NaN."""
    xp = namespace(x)
    return xp.where(x <= 0, 0, xp.sqrt(xp.where(x <= 0, 1, x)))


def searchsorted(ordered: AnyArray, values: A, side: str = "left") -> A:
    """Under `shard_map`, JAX 0.7's own needs both arrays to vary over the same axes."""
    return namespace(ordered, values).searchsorted(*varying_like((ordered, values)), side=side)


def nonzero(x: A) -> A:
    """`x` as a divisor: 1 where it is 0."""
    return namespace(x).where(x == 0, 1, x)


def ones_where(condition: Array) -> Array:
    """A mask to multiply by. On a CPU, choosing between constants is vectorised, and choosing between arrays is not."""
    return jnp.where(condition, 1.0, 0.0)


def hashed(x: A) -> A:
    """MurmurHash3's mixing of 32 bits: random numbers with no generator to compile."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def typical_row(x: A) -> A:
    """The median of three rows: among the data like a mean, and not moved by a wild value."""
    xp, (first, middle, last) = namespace(x), (x[len(x) * sixth // 6] for sixth in (1, 3, 5))
    return xp.maximum(xp.minimum(first, middle), xp.minimum(xp.maximum(first, middle), last))


def unit_rows(x: A) -> A:
    """Rows of Euclidean norm 1. A blank row stays blank."""
    x = x / nonzero(constant(namespace(x).abs(x).max(axis=1, keepdims=True)))  # Keeps the squares in range.
    return x / nonzero(safe_sqrt((x * x).sum(axis=1, keepdims=True)))


def weighted_sum(values: A, weights: A) -> A:
    """Over the rows of a matrix. Under `vmap`, XLA would transpose the matrices to take this as a product."""
    return dot(weights, values) if namespace(values, weights) is np else (values * weights[:, None]).sum(axis=0)


def weighted_mean(values: A, weights: A | None) -> A:
    """Over the first axis."""
    return values.mean(axis=0) if weights is None else dot(weights, values) / weights.sum()


@overload
def segment_sum(values: Array, segments: AnyArray, count: int) -> Array: ...
@overload
def segment_sum(values: np.ndarray, segments: A, count: int) -> A: ...
def segment_sum(values: AnyArray, segments: AnyArray, count: int) -> AnyArray:
    """The sum of the rows in each of `count` segments."""
    if namespace(values, segments) is jnp:
        return jax.ops.segment_sum(values, segments, count)
    sums = np.zeros((count, *values.shape[1:]), values.dtype)
    np.add.at(sums, segments, values)
    return sums


def gathered(table: Array, index: AnyArray) -> Array:
    """`table[index]`, for a descent. Its gradient would be a scatter, which a GPU adds in order one index at a time."""
    return dot(jax.nn.one_hot(index, len(table), dtype=table.dtype), table) if accelerator_path() else table[index]


def add_diagonal(matrix: Array, value: ArrayLike) -> Array:
    if namespace(matrix, value) is np:
        return matrix + value * np.eye(len(matrix), dtype=matrix.dtype)
    return matrix + value * ones_where(jnp.eye(len(matrix), dtype=bool))


def _panels(size: int) -> list[tuple[int, int]]:
    count = min(max(size // _PANEL, 1), 4)
    return list(itertools.pairwise(size * i // count for i in range(count + 1)))


@overload
def outer_gram(a: Array) -> Array: ...
@overload
def outer_gram(a: np.ndarray) -> np.ndarray: ...
def outer_gram(a: AnyArray) -> AnyArray:
    """`a @ a.T`. XLA has no symmetric product, so compute the lower panels and mirror them."""
    panels = _panels(len(a))
    if len(panels) == 1 or namespace(a) is np:
        return dot(a, a.T if len(a) <= LARGEST_SYMMETRIC_PRODUCT else a.T.copy())  # NumPy would call `syrk`.
    lower = jnp.concatenate([jnp.pad(dot(a[i:j], a[:j].T), ((0, 0), (0, len(a) - j))) for i, j in panels])
    return jnp.tril(lower) + jnp.tril(lower, -1).T


def lower_dot(lower: Array, b: Array) -> Array:
    """`lower @ b` for a lower triangular matrix, skipping its panels of zeros."""
    return jnp.concatenate([dot(lower[i:j, :j], b[:j]) for i, j in _panels(len(lower))])


@overload
def solve_lower_transposed(lower: Array, b: AnyArray) -> Array: ...
@overload
def solve_lower_transposed(lower: np.ndarray, b: A) -> A: ...
def solve_lower_transposed(lower: AnyArray, b: AnyArray) -> AnyArray:
    if namespace(lower, b) is jnp:
        # Transposed first, it is in the column order that LAPACK wants, which spares a copy.
        return jax.scipy.linalg.solve_triangular(lower.T, b, lower=False)
    from scipy.linalg import solve_triangular

    return solve_triangular(lower, b, lower=True, trans="T", check_finite=False)


def cholesky(matrix: Array) -> Array:
    """On a CPU, a very large matrix is factorised in halves."""
    if len(matrix) <= LARGEST_SYMMETRIC_PRODUCT or devices.platform() != "cpu":
        return lax.linalg.cholesky(matrix, symmetrize_input=False)
    half = len(matrix) // 2
    top = cholesky(matrix[:half, :half])
    left = lax.linalg.triangular_solve(top, matrix[half:, :half], lower=True, transpose_a=True)
    bottom = cholesky(matrix[half:, half:] - outer_gram(left))
    return jnp.block([[top, jnp.zeros_like(left.T)], [left, bottom]])


def first_jitter(diagonal: A) -> A:
    """Enough for a Gram matrix's usual rounding errors. Rows of zeros, as padding has, do not change it."""
    rows = nonzero((diagonal != 0).sum(dtype=diagonal.dtype))
    return 4 * np.finfo(diagonal.dtype).eps * nonzero(namespace(diagonal).abs(diagonal).sum() / rows**0.5)


@jax.custom_jvp
def jittered_cholesky(gram: Array) -> tuple[Array, Array]:
    """The factor of `gram + jitter I`, and the jitter: the least that rounding errors allow."""
    first = first_jitter(jnp.diagonal(gram))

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


def _ordered_eigh(matrix: A) -> tuple[A, A]:
    return _largest_first(*namespace(matrix).linalg.eigh(matrix))


def _largest_first(values: A, vectors: A) -> tuple[A, A]:
    xp, values, vectors = namespace(vectors), values[..., ::-1], vectors[..., ::-1]
    # An eigenvector's sign is arbitrary and differs between backends.
    return values, vectors * xp.sign(xp.take_along_axis(vectors, xp.abs(vectors).argmax(axis=0)[None], axis=0))


_differentiable_eigh = jax.custom_jvp(_ordered_eigh)


@_differentiable_eigh.defjvp
def _eigh_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[_Two, _Two]:
    values, vectors = _differentiable_eigh(*primals)
    with broadcasting():
        turned, gaps = dot(vectors.T, dot(tangents[0] + tangents[0].T, vectors)) / 2, values - values[:, None]
        distinct = jnp.abs(gaps) > 8 * jnp.finfo(values.dtype).eps * jnp.abs(values).max()
        return (values, vectors), (
            jnp.diagonal(turned),
            dot(vectors, turned * (distinct / jnp.where(distinct, gaps, 1))),
        )


def eigh(matrix: A) -> tuple[A, A]:
    """Eigenvalues and vectors, largest first, with fixed signs. Equal eigenvalues leave the gradient finite."""
    return _ordered_eigh(matrix) if namespace(matrix) is np else _differentiable_eigh(matrix)


def _leading(matrix: A, count: int) -> tuple[A, A]:
    """At least the first `count` of `eigh`. On the host, a few of many cost far less than all."""
    if namespace(matrix) is jnp or len(matrix) < max(3 * _PANEL, 4 * count) or not np.isfinite(matrix).all():
        return eigh(matrix)
    from scipy import linalg

    found = linalg.eigh(matrix, subset_by_index=(len(matrix) - count, len(matrix) - 1), check_finite=False)
    return _largest_first(*found) if len(found[0]) == count else eigh(matrix)  # LAPACK can drop tied values.


def principal_axes(rows: A, rank: int) -> tuple[A, A]:
    """The leading eigenvalues and vectors of `rows.T @ rows`, by the smaller Gram matrix. There may be fewer."""
    if rows.shape[1] <= len(rows):
        values, vectors = _leading(outer_gram(rows.T), rank)
        return namespace(rows).maximum(values[:rank], 0), vectors[:, :rank]
    xp, (values, vectors) = namespace(rows), _leading(outer_gram(rows), rank)
    lengths = xp.sqrt(xp.maximum(values[:rank], 1e-5 * nonzero(values[0])))
    return xp.maximum(values[:rank], 0), dot(rows.T, vectors[:, :rank] / lengths)
