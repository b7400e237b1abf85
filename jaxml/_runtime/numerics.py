"""Array arithmetic that is safe on every backend."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

_PANEL = 256


def dot(a: ArrayLike, b: ArrayLike) -> Array:
    """A product in full precision. The default is TF32 on GPUs and bfloat16 on TPUs."""
    return jnp.matmul(a, b, precision="highest")


def as_float(x: ArrayLike) -> Array:
    """Integers would wrap around in differences and squares."""
    x = jnp.asarray(x)
    return x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(float)


def safe_sqrt(x: Array) -> Array:
    """A square root whose value and gradient are 0 at and below 0. NaN stays NaN."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


def nonzero(x: Array) -> Array:
    """`x` as a divisor: 1 where it is 0."""
    return jnp.where(x == 0, 1, x)


def add_diagonal(matrix: Array, value: ArrayLike) -> Array:
    return matrix + value * jnp.eye(len(matrix), dtype=matrix.dtype)


def _panels(size: int) -> list[tuple[int, int]]:
    count = min(max(size // _PANEL, 1), 4)
    return list(itertools.pairwise(size * i // count for i in range(count + 1)))


def outer_gram(a: Array) -> Array:
    """`a @ a.T`. XLA has no symmetric product, so compute the lower panels and mirror them."""
    panels = _panels(len(a))
    if len(panels) == 1:
        return dot(a, a.T)
    lower = jnp.concatenate([jnp.pad(dot(a[i:j], a[:j].T), ((0, 0), (0, len(a) - j))) for i, j in panels])
    return jnp.tril(lower) + jnp.tril(lower, -1).T


def lower_dot(lower: Array, b: Array) -> Array:
    """`lower @ b` for a lower triangular matrix, skipping its panels of zeros."""
    return jnp.concatenate([dot(lower[i:j, :j], b[:j]) for i, j in _panels(len(lower))])


def cholesky(matrix: Array) -> Array:
    return lax.linalg.cholesky(matrix, symmetrize_input=False)


@jax.custom_jvp
def jittered_cholesky(gram: Array) -> tuple[Array, Array]:
    """The factor of `gram + jitter I`, and the jitter: the least that rounding errors allow."""
    level = jnp.finfo(gram.dtype).eps * len(gram) ** 0.5 * nonzero(jnp.abs(jnp.diagonal(gram)).mean())

    def failed(state: tuple[Array, Array]) -> Array:
        factor, jitter = state
        # Past this the matrix is indefinite for real, and the caller reports the NaN.
        return jnp.isnan(factor[-1, -1]) & (jitter < 1000 * level)

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        jitter = 8 * state[1]
        return cholesky(add_diagonal(gram, jitter)), jitter

    return lax.while_loop(failed, attempt, (jnp.full_like(gram, jnp.nan), level / 2))


@jittered_cholesky.defjvp
def _jittered_cholesky_jvp(primals: tuple[Array], tangents: tuple[Array]) -> Any:
    _, jitter = jittered_cholesky(lax.stop_gradient(primals[0]))
    return jax.jvp(lambda gram: (jnp.linalg.cholesky(add_diagonal(gram, jitter)), jitter), primals, tangents)
