"""Checks on rows of numbers: features, targets and weights."""

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxml._inputs import settings, sparse_forms
from jaxml._runtime import host, placement
from jaxml._runtime.blocks import sample_index
from jaxml._runtime.jit import jit
from jaxml._runtime.limits import require_memory
from jaxml._runtime.numerics import typical_row
from jaxml._runtime.progress import warn
from jaxml._runtime.tracing import is_readable, is_traced, native, select, to_host, under_transform
from jaxml._runtime.types import A, AnyArray, Flag, Scalar

T = TypeVar("T")

_FAR_DEVIATIONS = 10


class _Typed(Protocol):
    @property
    def dtype(self) -> np.dtype: ...


@jit()
def all_finite(x: jax.Array) -> jax.Array:
    return jnp.isfinite(x).all()


def _dense(x: Any, name: str) -> AnyArray:
    x = sparse_forms.standard(x) if sparse_forms.is_sparse(x) else x
    require_memory(
        math.prod(x.shape) * (x.dtype.itemsize + 4),
        f"Making the sparse {name} of shape {x.shape} dense",
        "Linear rvml.fit keeps rows sparse, and its metric as features= brings them to any other learner.",
        on_host=True,
    )
    return x.toarray() if hasattr(x, "toarray") else x.todense()


def has_nulls(x: Any) -> bool:
    """For a column of Arrow or Polars."""
    if not hasattr(type(x), "null_count") or hasattr(x, "columns"):
        return False
    return bool(x.null_count() if callable(x.null_count) else x.null_count)


def holds_vectors(x: Any) -> bool:
    """Whether cells hold arrays, as a frame's column of embeddings and MATLAB's cell arrays do."""
    first = np.asarray(x[:1]) if len(getattr(x, "shape", ())) in (1, 2) else np.empty(0)
    return first.dtype == object and any(map(np.ndim, first.flat))


def _unpacked(cells: np.ndarray) -> np.ndarray:
    if cells.ndim == 1:
        return native(np.asarray(cells.tolist()))
    return np.column_stack([flat(_unpacked(column)) for column in cells.T])


def to_numpy(x: Any, name: str) -> np.ndarray:
    """Lists, frames, tensors and sparse matrices as an array, with no copy where none is needed."""
    if hasattr(type(x), "toarray") or sparse_forms.is_sparse(x):
        return np.asarray(_dense(x, name))
    if hasattr(x, "detach"):
        tensor = x.detach().cpu()
        return (tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor).numpy()
    if has_nulls(x):  # Their own conversion takes a null for a category, and rounds the integers beside one.
        x = np.array(x.to_pylist() if hasattr(x, "to_pylist") else x.to_list(), object)
    elif hasattr(type(x), "itercolumns") and any(map(has_nulls, x.itercolumns())):
        x = np.column_stack([np.array(column.to_pylist(), object) for column in x.itercolumns()])
    if isinstance(x, np.ma.MaskedArray) and np.ma.is_masked(x):
        raise ValueError(f"{name} has a masked value at {place(np.argwhere(x.mask)[0])}.")
    if isinstance(x, list | tuple) and x and hasattr(x[0], "detach"):
        x = [to_numpy(row, name) for row in x]
    try:
        array = np.asarray(x)
        return _unpacked(array) if holds_vectors(array) else native(array)
    except ValueError as error:
        raise ValueError(f"{name} must have rows of one length: {error}") from None


def place(index: Iterable[int], columns: Sequence[object] | None = None) -> str:
    row, *rest = map(int, index)
    if not rest:
        return f"row {row}"
    if len(rest) > 1:
        return f"row {row}, column {tuple(rest)}"
    return f"row {row}, column {rest[0] if columns is None else repr(columns[rest[0]])}"


def _numeric(x: object, name: str) -> np.ndarray:
    array = to_numpy(x, name)
    if array.ndim == 0:
        raise ValueError(f"{name} must be an array with one row an example, got {x!r}.")
    if array.dtype.kind in "biuf" or jnp.issubdtype(array.dtype, jnp.floating):
        return array
    if array.dtype.kind not in "OUS":
        raise ValueError(f"{name} must hold real numbers, got {array.dtype}.")
    array = array if array.dtype == object else np.asarray(x, dtype=object)
    for index, value in np.ndenumerate(array):
        if isinstance(value, str | bytes) or not hasattr(value, "__float__"):
            where = place(index, getattr(x, "columns", None))
            raise ValueError(f"{name} must hold numbers, but has {value!r} at {where}.")
    return array.astype(np.float64)


def _require_finite(x: AnyArray, name: str, columns: Sequence[object] | None) -> None:
    if x.dtype.kind in "biu" or is_traced(x):
        return
    if isinstance(x, jax.Array):
        if is_readable(x) and under_transform():
            pass  # A constant inside `jit`, where a program would only give a tracer.
        elif is_traced(finite := all_finite(x)) or finite:
            return
        if not is_readable(x):
            raise ValueError(f"{name} has NaN or infinity.")
        x = np.asarray(x)
    largest = np.finfo(float_type(x)).max
    # Reductions need no temporary array. A sum of squares is the fastest, and usually settles it.
    with np.errstate(all="ignore"):
        if x.dtype == float_type(x) and x.flags.forc and np.isfinite(np.dot(line := x.ravel("K"), line)):
            return
    if not (x.min() >= -largest and x.max() <= largest):
        index = tuple(np.argwhere(~(np.abs(x) <= largest))[0])
        cause = "too large for float32" if np.isfinite(x[index]) else "not finite"
        found = "NaN" if np.isnan(x[index]) else x[index]
        raise ValueError(f"{name} has {found} at {place(index, columns)}, which is {cause}.")


def numbers(x: object, name: str) -> AnyArray:
    """A non-empty, finite array. It keeps its type, and is put where work on it is cheapest."""
    if isinstance(x, list | tuple) and x and isinstance(x[0], jax.Array) and is_traced(x):
        x = jnp.asarray(x)
    x = _dense(x, name) if hasattr(type(x), "nse") else x
    array = x if isinstance(x, jax.Array) and x.ndim and x.dtype.kind != "c" else _numeric(x, name)
    if array.size == 0:
        raise ValueError(f"{name} is empty: its shape is {array.shape}, and at least 1 row and column is needed.")
    array = placement.place(array)
    names = getattr(x, "columns", ())
    _require_finite(array, name, names if array.shape[1:] == (len(names),) else None)
    return array


def rows(x: object, name: str = "x") -> AnyArray:
    """Examples along the first axis."""
    array = numbers(x, name)
    if array.ndim == 1:
        raise ValueError(
            f"{name} must have one row an example, but its shape is {array.shape}. "
            f"For a single feature, use {name}.reshape(-1, 1)."
        )
    return array


def columns(x: object, name: str) -> AnyArray:
    """A matrix, where a vector stands for one column."""
    return flat(numbers(x, name))


def shape(x: object) -> tuple[int, ...]:
    """`np.shape`, typed for anything that `numbers` takes."""
    return tuple(x.shape) if hasattr(x, "shape") else np.asarray(x).shape


def length(x: object) -> int:
    """The number of rows of anything that `numbers` takes. A single value has none."""
    return len(x) if isinstance(x, list | tuple) else next(iter(shape(x)), 0)


def has_no_rows(x: object) -> bool:
    return (isinstance(x, list | tuple) and not x) or getattr(x, "shape", ())[:1] == (0,)


def flat(x: A) -> A:
    return x if x.ndim == 2 else x.reshape(len(x), -1)


def float_type(x: _Typed) -> np.dtype:
    """float32, or float64 if x64 is on and `x` is float64 or has no float type."""
    if jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize <= 4:
        return np.dtype(np.float32)
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


@jit("dtype")
def _cast(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    return x.astype(dtype)


def cast(x: A, dtype: DTypeLike) -> A:
    if x.dtype == dtype:
        return x
    return _cast(x, np.dtype(dtype)) if isinstance(x, jax.Array) else x.astype(dtype)


def floats(x: A) -> A:
    return cast(x, float_type(x))


def cast_floats(tree: T, dtype: DTypeLike) -> T:
    """A concrete pytree on the host, with its real leaves in `dtype`."""
    on_host = jax.tree.map(np.asarray, tree)
    return jax.tree.map(lambda leaf: cast(leaf, dtype) if leaf.dtype.kind == "f" else leaf, on_host)


def same_length(a: Sized, a_name: str, b: Sized, b_name: str) -> None:
    if len(a) != len(b):
        raise ValueError(f"{a_name} has {len(a)} rows but {b_name} has {len(b)}.")


def paired(a: AnyArray, b: AnyArray) -> None:
    """Row i of one goes with row i of the other, unless one is a single row."""
    if a.ndim == b.ndim == 2 and 1 not in (len(a), len(b)):
        same_length(a, "a", b, "b")


def same_width(a: AnyArray, a_name: str, b: AnyArray, b_name: str) -> None:
    if math.prod(a.shape[1:]) != math.prod(b.shape[1:]):
        raise ValueError(f"{a_name} has {math.prod(a.shape[1:])} features but {b_name} has {math.prod(b.shape[1:])}.")


def same_layout(a: AnyArray, a_name: str, b: AnyArray, b_name: str) -> None:
    """Flattening is harmless, but images of another height and width would be scrambled."""
    same_width(a, a_name, b, b_name)
    a_sides, b_sides = ([side for side in x.shape[1:] if side > 1] for x in (a, b))
    if len(a_sides) > 1 and len(b_sides) > 1 and a_sides != b_sides:
        raise ValueError(f"{a_name} has examples of shape {a.shape[1:]} but {b_name} has {b.shape[1:]}.")


def frequencies(sample_weight: object, x: AnyArray, x_name: str = "x") -> AnyArray | None:
    """Non-negative weights as they are, or None."""
    if sample_weight is None:
        return None
    weights = numbers(sample_weight, "sample_weight")
    if weights.ndim != 1:
        raise ValueError(f"sample_weight must have one number a row, but its shape is {weights.shape}.")
    same_length(x, x_name, weights, "sample_weight")
    if isinstance(weights := to_host(weights), np.ndarray) and weights.min() < 0:
        raise ValueError(f"sample_weight is negative at row {np.argmax(weights < 0)}.")
    return cast(weights, float_type(x))


def sample_weights(sample_weight: object, x: AnyArray, x_name: str = "x") -> tuple[AnyArray | None, Flag]:
    """Weights whose positive ones have mean 1, or None, and whether they are valid."""
    weights = placement.gather_shards(frequencies(sample_weight, x, x_name))
    if weights is None:
        return None, True
    valid = settings.require((weights.min() >= 0) & (weights.max() > 0), "sample_weight is zero in every row.")
    return normalized(weights), valid


def rows_to_keep(x: object, weights: AnyArray | None) -> np.ndarray | None:
    """The rows of positive weight, or None if all stay. Traced weights and sharded rows keep their shape."""
    if isinstance(weights, np.ndarray) and not weights.all() and placement.row_sharding(x) is None:
        return np.flatnonzero(weights)
    return None


def normalized(weights: A) -> A:
    """Weights that sum to the count of the positive ones."""
    weights = weights / weights.max()  # Their sum must not overflow.
    return weights * ((weights > 0).sum().astype(weights.dtype) / weights.sum())


def coarse(centre: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """An offset, rounded to a power of two near its column's `spread`, so that it is not any one row's value.

    Offsets are stored, and may come from rows that a traced fit leaves out.
    """
    step = np.ldexp(np.ones_like(centre), np.frexp(spread)[1] - 1)
    return np.where(spread > 0, np.round(centre / step) * step, centre)


def large_offset(x: AnyArray) -> np.ndarray | None:
    """A typical value of each column that lies far from 0, if there is one and `x` is on the host in a wide type.

    In a column of integers its entry is an integer, so subtracting it keeps them and their ties exact.
    """
    if not isinstance(x, np.ndarray) or x.dtype.itemsize < (8 if x.dtype.kind == "f" else 4):
        return None
    sample = np.sort(flat(x[:: max(len(x) // 256, 1)]).astype(np.float64), axis=0)
    median, spread = sample[len(sample) // 2], sample[-1 - len(sample) // 10] - sample[len(sample) // 10]
    return coarse(median, spread) * far if (far := np.abs(median) > 16 * spread).any() else None


@jit("safe_exponent")
def _unit(sample: jax.Array, safe_exponent: int) -> jax.Array:
    sizes = jnp.abs(jnp.diff(lax.stop_gradient(sample).astype(float), axis=0)).max(axis=1)
    # The geometric mean of the sizes that are not 0, which one wild row hardly moves.
    logarithms = jnp.log2(jnp.where(sizes > 0, sizes, 1))
    exponent = jnp.round(logarithms.sum() / jnp.maximum((sizes > 0).sum(), 1)).clip(-126, 126).astype("int32")
    exponent = jnp.where(abs(exponent) > safe_exponent, exponent, 0)
    return ((exponent + 127) << 23).astype("int32").view("float32")  # The bits of that power of two.


def unit_of(z: AnyArray, safe_exponent: int) -> Scalar:
    """A power of two near the size of the differences between rows, or 1 if its exponent is within the safe one."""
    spaced = np.minimum(np.arange(17) * max(len(z) // 17, 1), len(z) - 1)
    unit = _unit(floats(placement.take_rows(z, spaced)), safe_exponent)
    return unit.astype(float_type(z)) if is_traced(unit) else float(unit)


def rounding_noise(x: AnyArray, weights: AnyArray | None = None) -> AnyArray:
    """For each column, the deviation that rounding alone could give it. It tells nothing of a row of weight 0."""
    spaced: AnyArray = np.linspace(0, len(x) - 1, 9).astype(np.int32)
    if weights is not None:
        spaced = select(placement.take_rows(weights, spaced) > 0, spaced, weights.argmax())
    sample = flat(placement.take_rows(x, spaced))
    if x.dtype.kind in "biu":
        return np.zeros(sample.shape[1], float_type(x))
    eps: float | np.ndarray = float(jnp.finfo(x.dtype).eps)
    if isinstance(sample, np.ndarray) and x.dtype == np.float64:
        # A frame widens float32 columns, but not their accuracy. Whole numbers are exact in any type.
        widened = (sample == sample.astype(np.float32)).all(axis=0) & (sample != sample.round()).any(axis=0)
        eps = np.where(widened & (np.abs(sample).max(axis=0) < 2**10), np.finfo(np.float32).eps, eps)
    # Half precision is a way to store values, which were rounded once. Whole numbers that differ are exact.
    sample = cast(sample, sample.dtype if x.dtype.itemsize > 2 else np.float32)
    sizes = sample.__abs__()
    exact = (sample == sample.round()).all(axis=0) & (sample != sample[0]).any(axis=0) & (sizes.max(axis=0) <= 2 / eps)
    return cast((2 if x.dtype.itemsize > 2 else 0.5) * eps * sizes.min(axis=0) * ~exact, float_type(x))


def is_blurred(x: AnyArray, dtype: DTypeLike) -> bool:
    """Whether `x` lies so far from 0 that `dtype` would keep under three digits of some column's differences."""
    if np.dtype(dtype) != np.float32 or (offset := large_offset(x)) is None or x.dtype == dtype:
        return False
    spread = abs(flat(np.asarray(x[:: max(len(x) // 256, 1)])) - offset).max(axis=0)
    return bool(np.any((spread > 0) & (spread < 1000 * np.finfo(dtype).eps * abs(offset))))


def cast_targets(targets: A, dtype: DTypeLike, name: str) -> A:
    """For targets whose offset the user has asked to keep."""
    if is_blurred(targets, dtype):
        warn(f"The values of {name} lie so far from 0 that float32 blurs their differences: subtract their mean first.")
    return cast(targets, dtype)


def subtract_on_host(x: AnyArray, offset: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """`x - offset` in float64, rounded to `dtype` without a float64 copy of `x`."""
    x = flat(np.asarray(x))
    return np.subtract(x, offset, out=np.empty(x.shape, dtype), dtype=np.float64, casting="unsafe")


def about_origin(x: AnyArray) -> tuple[AnyArray, np.ndarray]:
    """A float matrix less any `large_offset`, and that offset, which is otherwise 0."""
    if (offset := large_offset(x)) is None:
        return floats(x), np.zeros(x.shape[1])
    return subtract_on_host(x, offset, float_type(x)), offset


@jit()
def _traced_offset(sample: jax.Array) -> jax.Array:
    centre = typical_row(sample := lax.stop_gradient(sample))
    spread = jnp.abs(sample - centre).mean(axis=0)
    step = jnp.ldexp(jnp.ones_like(centre), jnp.frexp(spread)[1] - 1)
    return (jnp.abs(centre) > 16 * spread) * jnp.where(spread > 0, jnp.round(centre / step) * step, centre)


def target_offset(points: AnyArray) -> AnyArray:
    """For each column, a `coarse` typical value if it lies far from 0, or else 0. On the host it is float64."""
    if not is_readable(sample := placement.take_rows(points, sample_index(len(points), 256))):
        return _traced_offset(floats(sample))
    centre = host.typical_row(sample := np.asarray(sample, np.float64))
    spread = np.abs(sample - centre).mean(axis=0)
    return np.where(np.abs(centre) > 16 * spread, coarse(centre, spread), 0)


def are_far_from_0(points: AnyArray) -> bool:
    """Whether targets are known to lie so far from 0 that they would spoil a kernel fit that has no intercept."""
    if not is_readable(sample := placement.take_rows(points, sample_index(len(points), 2048))):
        return False
    sample = np.asarray(sample, float)
    return bool(np.sum(sample.mean(axis=0) ** 2) > _FAR_DEVIATIONS**2 * sample.var(axis=0).sum() > 0)


def less_offset(points: AnyArray, offset: AnyArray, dtype: DTypeLike) -> AnyArray:
    """`points - offset` in `dtype`, rounded only afterwards."""
    if isinstance(offset, np.ndarray) and not offset.any():
        return cast(points, dtype)
    if isinstance(points, np.ndarray) and isinstance(offset, np.ndarray):
        return subtract_on_host(points, offset, dtype)
    return cast(floats(points) - offset.astype(float_type(points))[None], dtype)


def distinct_rows(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One index for each distinct row, in an order that ignores theirs, and each row's place among them."""
    table = np.ascontiguousarray(flat(x))
    as_bytes = table.view(np.dtype((np.void, table.shape[1] * table.itemsize))).ravel()
    _, first, place = np.unique(as_bytes, return_index=True, return_inverse=True)
    return first, place.astype(np.int32)


_row_names: contextvars.ContextVar[Callable[[int], str]] = contextvars.ContextVar("row_names", default="row {}".format)
row_names = _row_names.get


@contextlib.contextmanager
def naming_rows(name: Callable[[int], str]) -> Iterator[None]:
    """For callers that reorder or stack the user's rows, so that messages still use the user's numbers."""
    token = _row_names.set(name)
    try:
        yield
    finally:
        _row_names.reset(token)
