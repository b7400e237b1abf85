"""A few sizes for all row counts, so that data sets share programs. The padding has weight 0."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxml._runtime.jit import jit
from jaxml._runtime.tracing import is_readable, stays_on_host, to_host
from jaxml._runtime.types import A, AnyArray

T = TypeVar("T")

# From so many rows on, there are so many sizes an octave. The larger a job, the less its compilation matters.
_SIZES_AN_OCTAVE = ((0, 1), (128, 2), (512, 8), (2048, 16))
_CUBIC_SIZES_AN_OCTAVE = ((0, 1), (128, 2), (256, 8), (1024, 32), (4096, 2**30))
# Padding is a copy, which a large array cannot afford.
_MOST_NUMBERS = 2**24


def padded_size(n: int, cubic: bool = False, least: int = 32) -> int:
    """The size that `n` rows take. A `cubic` cost is padded less."""
    sizes = max(count for start, count in (_CUBIC_SIZES_AN_OCTAVE if cubic else _SIZES_AN_OCTAVE) if n > start)
    step = max((1 << (n - 1).bit_length()) // (2 * sizes), 1)
    return max(-(-n // step) * step, least)


def size_for(x: AnyArray, *others: object, cubic: bool = False) -> int:
    """The size that these rows are to take: their own if they are traced, large, or on a device."""
    at_hand = isinstance(x, np.ndarray) and x.size <= _MOST_NUMBERS and is_readable(others)
    return padded_size(len(x), cubic) if at_hand else len(x)


def joined(parts: Sequence[AnyArray]) -> AnyArray:
    """The parts' rows, one after another. They stay on the host if all are there."""
    return jnp.concatenate(parts) if any(isinstance(part, jax.Array) for part in parts) else np.concatenate(parts)


def pad_rows(tree: T, size: int) -> T:
    """Repeat the last row, which unlike zeros is valid input for any function."""

    def pad(x: AnyArray) -> AnyArray:
        return x if len(x) == size else joined([x := to_host(x), x[-1:].repeat(size - len(x), axis=0)])

    return jax.tree.map(pad, tree)


def pad_zeros(tree: T, size: int) -> T:
    def pad(x: AnyArray) -> AnyArray:
        return x if len(x) == size else joined([to_host(x), np.zeros((size - len(x), *x.shape[1:]), x.dtype)])

    return jax.tree.map(pad, tree)


def widened(matrix: A, columns: int) -> A:
    """With columns of zeros."""
    return pad_zeros(matrix.T, columns).T if columns > matrix.shape[1] else matrix


def pad_weights(weights: AnyArray | None, n: int, size: int, dtype: DTypeLike) -> AnyArray:
    """The weights of `n` rows, 1 by default, then 0 for the padding."""
    return pad_zeros(np.ones(n, dtype) if weights is None else weights, size)


class Batch(NamedTuple):
    """Rows as a core takes them. Padding repeats the last row and its codes, at weight 0."""

    x: AnyArray
    codes: Any
    """Any arrays with an entry for each row, or None."""
    weights: AnyArray


def padded_batch(
    x: AnyArray, codes: object = None, weights: AnyArray | None = None, cubic: bool = False, size: int | None = None
) -> Batch:
    """The rows at that `size`, or at one that other sets share. The weights are 1 by default."""
    size = size or size_for(x, codes, weights, cubic=cubic)
    return Batch(*pad_rows((x, codes), size), pad_weights(weights, len(x), size, x.dtype))


@jit("shape")
def _corner(x: Array, shape: tuple[int, ...]) -> Array:
    return x[tuple(map(slice, shape))]


def trim(tree: T, *shape: int) -> T:
    """Cut the leading axes to `shape`. On the host that needs no program."""

    def cut(x: AnyArray) -> AnyArray:
        if x.shape[: len(shape)] == shape:
            return x
        on_host = isinstance(x, np.ndarray) or stays_on_host(x)
        return np.asarray(x)[tuple(map(slice, shape))] if on_host else _corner(x, shape)

    return jax.tree.map(cut, tree)
