"""Choosing the rows on which a low-rank (Nyström) kernel rests."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jax.typing import DTypeLike

from jaxml._model import kernel as _kernel
from jaxml._runtime.jit import jit
from jaxml._runtime.limits import require_memory
from jaxml._runtime.numerics import dot, safe_sqrt
from jaxml._runtime.progress import bar
from jaxml._runtime.types import AnyArray
from jaxml.typing import Features

# What "auto" takes as λ for a method that has none.
NOMINAL_LAM = 1e-4
_CANDIDATES = 384
_PIVOTS = 128
# The factor has room for so many anchors at first, and doubles when it is full.
_FIRST_ROOM = 1024
# The residual's RMS entry must be within both multiples: of λ, and of the kernel's own deviation.
_RESIDUAL_PER_LAM = 6.0
_RESIDUAL_PER_DEVIATION = 1e-3
# Past this share of the rows, choosing anchors and solving on them costs more than the exact solve.
EXACT_SHARE = 0.25
# The search must be on course once it has this share of its anchors, which take 2% of the exact solve's time.
_TRIAL_SHARE = 0.25
_COPIES = 4

_State = tuple[Array, Array, Array]
"""The factor, the anchors, and which of their places are filled."""


def exact_bytes(n: int, dtype: DTypeLike) -> float:
    """The Gram matrix, its factor, and the copies that LAPACK and XLA make of them."""
    return _COPIES * n * n * np.dtype(dtype).itemsize


def require_room_for(count: int, dtype: DTypeLike) -> None:
    require_memory(2 * exact_bytes(count, dtype), f"A kernel on {count} anchors", "Pass a smaller count as anchors=.")


@jit("count")
def one_from_each(key: Array, n: Array, count: int) -> Array:
    """Draw one row from each of `count` equal ranges of the n rows. This covers ordered data, and needs no sort.

    They are distinct if there are enough rows. Otherwise every row is among them.
    """
    steps = jnp.arange(count + 1, dtype="uint32")
    whole_part, rest = jnp.divmod(n.astype("uint32"), jnp.uint32(count))
    edges = steps * whole_part + steps * rest // count  # This is steps * n // count, which would overflow.
    sizes = jnp.maximum(edges[1:] - edges[:-1], 1)
    return (edges[:-1] + jax.random.bits(key, sizes.shape, "uint32") % sizes).astype("int32")


def rounding_level(gram: AnyArray) -> AnyArray:
    return 16 * np.finfo(gram.dtype).eps * gram.diagonal().max()


def _excess(gram: Array, residual: Array, count: Array, n: Array, lam: Array) -> Array:
    """The residual kernel on `count` fresh rows of n, relative to what is allowed. Padding must be 0."""
    squares, count, n = residual**2, count * 1.0, n * 1.0
    on_diagonal = squares.trace()
    typical = (squares.sum() - on_diagonal) / (count * (count - 1) + (count == 1)) + on_diagonal / (count * n)
    variance = (gram**2).sum() / count**2 - (gram.sum() / count**2) ** 2
    allowed = jnp.minimum(_RESIDUAL_PER_LAM * lam, _RESIDUAL_PER_DEVIATION * safe_sqrt(variance))
    return jnp.minimum(jnp.sqrt(typical) / allowed, residual.diagonal().max() / rounding_level(gram))


def _is_on_course(counts: list[int], excesses: list[float], most: int) -> bool:
    """Whether the excess would reach 1 by `most` anchors, as the power of their count that it has been of late."""
    if len(counts) < 3 or counts[-1] < _TRIAL_SHARE * most:
        return True
    half = len(counts) // 2
    power = np.log(excesses[half] / excesses[-1]) / np.log(counts[-1] / counts[half])
    return bool(np.log(excesses[-1]) <= power * np.log(most / counts[-1]))


@jit()
def _grow(
    kernel: _kernel.Kernel,
    scaler: Features,
    state: _State,
    used: Array,
    rows: Array,
    count: Array,
    goal: tuple[Array, Array],
) -> tuple[_State, Array, Array]:
    """The factor and anchors with one more block, the rows chosen for it, padded with -1, and the excess before it."""
    (factor, anchors, filled), rows, fresh = state, scaler(rows), jnp.arange(len(rows)) < count
    gram = _kernel.gram(kernel, rows, rows) * (fresh[:, None] & fresh)
    known = solve_triangular(factor, _kernel.gram(kernel, anchors, rows) * (filled[:, None] & fresh), lower=True)
    residual = gram - dot(known.T, known)
    excess = _excess(gram, residual, count, *goal)
    wanted = (used == 0) | (excess > 1)

    def pivot(residual: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        best = residual.diagonal().argmax()
        taken = wanted & (residual[best, best] > rounding_level(gram))
        column = jnp.where(taken, residual[best] / jnp.sqrt(residual[best, best]), 0)
        return residual - jnp.outer(column, column), (jnp.where(taken, best, -1), column)

    best, columns = lax.scan(pivot, residual, length=_PIVOTS)[1]
    taken = best >= 0
    corner = jnp.where(taken[:, None], jnp.tril(columns[:, best].T), jnp.eye(_PIVOTS, dtype=gram.dtype))
    strip = lax.dynamic_update_slice_in_dim(known[:, best].T * taken[:, None], corner, used, 1)
    grown = jax.tree.map(
        lambda old, new: lax.dynamic_update_slice_in_dim(old, new, used, 0), state, (strip, rows[best], taken)
    )
    return grown, best, excess


@jit("room")
def _with_room(state: _State | None, scaler: Features, rows: Array, room: int) -> _State:
    empty = jnp.eye(room, dtype=rows.dtype), jnp.repeat(scaler(rows[:1]), room, axis=0), jnp.zeros(room, bool)
    if state is None:
        return empty
    return jax.tree.map(lambda new, old: lax.dynamic_update_slice(new, old, (0,) * old.ndim), empty, state)


def pivots(
    kernel: _kernel.Kernel,
    scaler: Features,
    rows_at: Callable[[np.ndarray], AnyArray],
    n: int,
    random: np.random.Generator,
    lam: float,
    most: int | None,
    progress: bool | None,
) -> np.ndarray | None:
    """Choose anchors by pivoted Cholesky on blocks of fresh random rows, until the residual is small relative to λ.

    Fresh rows give an unbiased estimate of the residual kernel's Frobenius norm, divided by n. That norm is spread
    over hundreds of similar eigenvalues, so each is then below λ, where regularisation makes it unimportant.

    The result is None as soon as it seems that more than `most` would be needed.
    """
    if most is not None and most < _FIRST_ROOM:
        return None
    counts, excesses = [], []
    state, chosen, grow = None, np.zeros(0, int), _grow.for_a_loop()
    with bar("anchors", progress, unit=" anchors") as shown:
        for used in itertools.count(0, _PIVOTS):
            if len(chosen) == n:
                break
            index = random.choice(n, min(n, _CANDIDATES + len(chosen)), replace=False)
            index = index[~np.isin(index, chosen)][:_CANDIDATES]
            rows = rows_at(np.resize(index, _CANDIDATES))
            require_room_for(len(chosen), rows.dtype)
            if state is None or used == len(state[0]):
                state = _with_room(state, scaler, rows, 2 * used or _FIRST_ROOM)
            state, picks, excess = grow(kernel, scaler, state, used, rows, len(index), (n, lam))
            if not len(best := np.asarray(picks)[np.asarray(picks) >= 0]):
                break
            counts.append(len(chosen))
            excesses.append(float(excess))
            if most is not None and not _is_on_course(counts, excesses, most):
                return None
            chosen = np.concatenate([chosen, index[best]])
            shown.update(len(best))
    return chosen if len(chosen) else np.zeros(1, int)
