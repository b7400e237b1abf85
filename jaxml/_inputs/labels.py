"""Checks on class labels and same/different flags.

Labels are encoded on the host, since JAX has no strings and would cut integers to 32 bits. Only
large arrays of small integers that are on an accelerator already are encoded there.
"""

import collections
import contextlib
import numbers
from collections.abc import Sequence, Sized
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._inputs import arrays, settings
from jaxml._runtime.jit import jit
from jaxml._runtime.numerics import segment_sum
from jaxml._runtime.placement import gather_shards, place, row_sharding
from jaxml._runtime.progress import warn
from jaxml._runtime.tracing import is_readable, is_traced, to_host, under_transform
from jaxml._runtime.types import A, AnyArray, Flag

Y = TypeVar("Y")
W = TypeVar("W")


MISSING = "y is missing: this needs one label a row."


class Encoded(NamedTuple):
    codes: AnyArray
    """Integers from 0."""
    classes: np.ndarray | None
    """The user's label for each code, or None if the labels never reached the host."""
    num_classes: int | None
    valid: Flag = True


def length(y: object, rows: int | None = None) -> int:
    """How many rows `y` labels. One row of values, as MATLAB keeps a vector, labels many, unless `rows` is 1."""
    count = arrays.length(y)
    return arrays.shape(y)[1] if count == 1 != rows and len(arrays.shape(y)) == 2 else count


def require_one_each(y: object, x: Sized, name: str = "y", x_name: str = "x") -> None:
    arrays.same_length(x, x_name, range(length(y, len(x))), name)


def vector(y: A, name: str) -> A:
    if y.ndim == 2 and 1 in y.shape:
        return y[:, 0] if y.shape[1] == 1 else y[0]
    if y.ndim != 1:
        raise ValueError(
            f"{name} must have one label a row, but its shape is {y.shape}. "
            "For one-hot rows or regression targets, use rvml.fit(x, targets=...)."
        )
    return y


def _is_missing(label: object) -> bool:
    try:
        return label is None or bool(label != label)
    except TypeError:  # pandas.NA has no truth value.
        return True


def _on_host(y: object, name: str) -> np.ndarray:
    """NumPy would spell a NaN among strings as "nan", and round 64-bit integers that stand beside a missing value."""
    array = arrays.to_numpy(y, name)
    if isinstance(y, list | tuple) and array.dtype.kind in "USf" and not hasattr(next(iter(y), None), "shape"):
        array = np.asarray(y, dtype=object)
    elif array.dtype.kind == "f" and hasattr(y, "isna") and hasattr(y, "astype") and np.isnan(array).any():
        array = np.asarray(y.astype(object))
    elif array.dtype.kind == "T":  # NumPy's strings of variable width can hold a missing value.
        array = array.astype(object)
    return vector(array, name)


def _are_exact(ids: AnyArray) -> AnyArray:
    """Whether floats are so small that no other whole number is rounded to them."""
    limit = 2 / float(jnp.finfo(ids.dtype).eps)
    return (ids > -limit) & (ids < limit)


def values(y: object, name: str = "y") -> np.ndarray:
    """The labels on the host, with none missing and none fractional."""
    if y is None:
        raise ValueError(f"{name} is missing: this needs one label a row.")
    array = _on_host(y, name)
    if array.dtype.kind in "mM" and np.isnat(array).any():
        raise ValueError(f"{name} has a missing label at row {np.argmax(np.isnat(array))}.")
    if array.dtype == object:
        for row, label in enumerate(array):
            if _is_missing(label):
                raise ValueError(f"{name} has a missing label at row {row}.")
        if len({isinstance(label, str | bytes) for label in array}) > 1:
            raise ValueError(f"{name} mixes text and numbers.")
        exact, array = array, np.asarray(array.tolist())
        if array.dtype.kind == "f" and all(isinstance(label, numbers.Integral) for label in exact):
            return exact  # They are integers that no one type holds.
    if array.dtype.kind == "f":
        if not np.isfinite(array).all():
            raise ValueError(f"{name} has a missing or infinite label at row {np.argmin(np.isfinite(array))}.")
        if (fractional := array != np.round(array)).any():
            row = int(np.argmax(fractional))
            raise ValueError(
                f"{name} must hold class labels, but has the continuous value {array[row]} at row {row}. "
                "For regression targets, use rvml.fit(x, targets=...)."
            )
        if (merged := ~_are_exact(array)).any():
            raise ValueError(
                f"{name} has {array[merged][0]:.0f} at row {merged.argmax()}, where {array.dtype} cannot tell one id "
                "from the next. Pass ids as integers or text."
            )
    return array


def _warn_of_lookalikes(classes: np.ndarray, name: str) -> None:
    """Single letters keep their case, since "a" and "A" are two classes in character recognition."""
    seen: dict[str, str] = {}
    for label in classes.tolist() if classes.dtype.kind in "US" else ():
        plain = label.strip() if len(label.strip()) < 2 else label.strip().lower()
        if seen.setdefault(plain, label) != label:
            warn(f"{name} has both {seen[plain]!r} and {label!r}, which count as two classes. Check their spelling.")
            return


def unique(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The classes among some `values`, and a code for each."""
    if y.dtype.kind == "i" and len(y) and y.min() >= 0 and y.max() < len(y):
        present = np.bincount(y) > 0  # Linear time, where sorting would dominate a large linear fit.
        return np.flatnonzero(present).astype(y.dtype), (np.cumsum(present, dtype=np.int32) - 1)[y]
    if y.dtype == object:  # Such labels may have no order. They then keep that of their first rows.
        found = list(dict.fromkeys(y))
        with contextlib.suppress(TypeError):
            found = sorted(found)
        code_of = {label: code for code, label in enumerate(found)}
        return np.fromiter(found, object), np.fromiter(map(code_of.get, y), np.int32)
    classes, codes = np.unique(y, return_inverse=True)
    return classes, codes.astype(np.int32)


@jit(any_order=True)
def _unique_on_device(y: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Whether the labels are below their count, which of those values occur, and the codes."""
    y = y.astype(jnp.int32)
    present = jnp.zeros(len(y), jnp.int32).at[y].add(1) > 0
    return (y.min() >= 0) & (y.max() < len(y)), present, (jnp.cumsum(present, dtype=jnp.int32) - 1)[y]


def _classes_and_codes(y: object, name: str) -> tuple[np.ndarray, AnyArray]:
    if isinstance(y, jax.Array) and y.ndim == 1 and y.dtype.kind in "iu" and y.dtype.itemsize <= 4:
        resident = isinstance(place(y), jax.Array) and row_sharding(y) is None
        if resident and not under_transform():
            small, present, codes = _unique_on_device(y)
            if small:
                return np.flatnonzero(present).astype(y.dtype), codes
    classes, host_codes = unique(values(y, name))
    _warn_of_lookalikes(classes, name)
    return classes, host_codes


def encode(y: object, x: Sized, name: str = "y", x_name: str = "x", num_classes: int | None = None) -> Encoded:
    """One code for each row of `x`. Labels on a device must be codes already."""
    if num_classes is not None:
        num_classes = settings.count(num_classes, "num_classes", 2)
    if isinstance(y, jax.Array) and not is_readable(y):
        y = vector(y, name)
        arrays.same_length(x, x_name, y, name)
        if y.dtype.kind not in "biu":
            raise ValueError(f"{name} must hold integers when it is traced or spans hosts, got {y.dtype}.")
        given = y if y.dtype.itemsize > 4 and num_classes is None else y.astype(jnp.int32)  # Ids must not be cut.
        in_range = True if num_classes is None else ((given == y) & (given >= 0) & (given < num_classes)).all()
        return Encoded(given, None, num_classes, settings.require(in_range, f"{name} must lie in 0..num_classes-1."))
    classes, codes = _classes_and_codes(y, name)
    arrays.same_length(x, x_name, codes, name)
    if num_classes is None:
        return Encoded(codes, classes, len(classes))
    if len(classes) > num_classes:
        raise ValueError(f"{name} has {len(classes)} classes but num_classes is {num_classes}.")
    if classes.dtype.kind in "iu" and classes[0] >= 0 and classes[-1] < num_classes:
        return Encoded(
            codes if classes[-1] < len(classes) else classes.astype(np.int32)[codes],
            np.arange(num_classes),
            num_classes,
        )
    return Encoded(codes, classes, num_classes)


def decode(classes: np.ndarray, codes: AnyArray) -> AnyArray:
    """The user's labels for some codes."""
    if not is_traced(codes):
        return classes[np.asarray(codes)]
    if classes.dtype.kind not in "biuf" or not _holds(dtype := jax.dtypes.canonicalize_dtype(classes.dtype), classes):
        raise ValueError(
            f"A traced prediction is a JAX array, which cannot hold these {classes.dtype} labels. "
            "Train on integer codes, such as np.unique(y, return_inverse=True)[1], or predict outside the trace."
        )
    return jnp.asarray(classes.astype(dtype))[codes]


def group_codes(groups: object, x: Sized, x_name: str = "x") -> np.ndarray:
    """A code for each row's source."""
    codes = unique(values(groups, "groups"))[1]
    arrays.same_length(x, x_name, codes, "groups")
    return codes


def _as_given(y: object) -> np.ndarray:
    """A list may mix text with a number or NaN as its mark, which NumPy would turn into text."""
    return vector(np.asarray(y, object), "y") if isinstance(y, list | tuple) else _on_host(y, "y")


def _spellings(mark: object, width: int) -> set[str]:
    """What a mark becomes when it is put among text labels, which NumPy cuts to a `width`."""
    if _is_missing(mark):
        return {"nan"}
    if not isinstance(mark, numbers.Real):
        return set()
    spelled = {str(float(mark)), str(float(mark)).removesuffix(".0")}
    return spelled | ({"-"} if width == 1 and float(mark) < 0 else set())


def are_unlabeled(y: object, unlabeled: object) -> np.ndarray:
    if not is_readable(y):
        raise ValueError("This drops unlabeled= rows on the host, so it needs labels from outside any jit.")
    given, missing = _as_given(y), _is_missing(unlabeled)
    given = given.astype(str) if given.dtype.kind == "S" else given
    mark = unlabeled.decode() if isinstance(unlabeled, bytes) else unlabeled
    spellings = _spellings(mark, given.dtype.itemsize // 4 if given.dtype.kind == "U" else 0)
    if given.dtype.kind == "U":
        return np.isin(given, [*spellings, str(mark)])
    if given.dtype != object:
        return given != given if missing else given == unlabeled

    def is_marked(label: object) -> bool:
        if _is_missing(label):  # pandas.NA cannot be compared.
            return missing
        return (isinstance(label, str) and label in spellings) or (not missing and label == unlabeled)

    return np.array(list(map(is_marked, given)), bool)


def _require_no_wrapped_mark(given: np.ndarray, unlabeled: object) -> None:
    if given.dtype.kind == "u" and isinstance(unlabeled, int | np.integer) and unlabeled < 0:
        wrapped = int(np.asarray(unlabeled).astype(given.dtype))
        if wrapped in given and wrapped - 1 not in given:
            raise ValueError(
                f"y is {given.dtype}, which turns {unlabeled} into {wrapped}. If that marks the rows with no label, "
                f"pass unlabeled={wrapped}. If it is a class, give y a signed type."
            )


def require_no_mark(found: AnyArray, counts: AnyArray) -> Flag:
    """For a fit with no `unlabeled`: refuse a lone -1 beside other classes, which elsewhere means "no label".

    `found` are labels, with their `counts` of rows. -1 is taken for a class among other negative ones, beside a single
    other class, and in -1, 0, 1 unless most rows have it.
    """
    if found.dtype.kind in "US":  # Any other text stands for a class above 1.
        numbered, text = {"-1": -1, "-1.0": -1, "0": 0, "1": 1}, np.asarray(found).astype(str).tolist()
        found = np.array([numbered.get(each, -2 if each[:1] == "-" else 2 + place) for place, each in enumerate(text)])
    if found.dtype.kind not in "if":
        return True
    if isinstance(counts, jax.Array):
        found = jnp.asarray(found)
    lacking, others = (counts * (found == -1)).sum(), (counts > 0) & (found >= 0)
    most = (found * others).max()
    lone = (lacking > 0) & ~((counts > 0) & (found < -1)).any() & (others & (found < most)).any()
    return settings.require(
        ~(lone & ((most > 1) | (2 * lacking > counts.sum()))),
        "y has -1 beside other classes. If it marks rows with no label, pass unlabeled=-1 or leave those rows out. "
        "If it is a class, give it another label.",
    )


def labelled_only(y: Y, sample_weight: W, unlabeled: object) -> tuple[Y | AnyArray, W | AnyArray]:
    """Rows whose label is `unlabeled` get weight 0, and another row's label. NaN stands for any missing value."""
    if unlabeled is None:
        return y, sample_weight
    if is_traced(unlabeled):
        raise ValueError("unlabeled must be a plain value such as -1, not a traced one.")
    if is_traced(y):
        given: AnyArray = vector(jnp.asarray(y), "y")
        lacking: AnyArray = _are_marked(given, unlabeled)
        # The largest of the real labels. Indexing for the first one would fail on sharded rows.
        filled: AnyArray = jnp.where(lacking, jnp.where(lacking, given.min(), given).max(), given)
    else:
        given = _as_given(y)
        _require_no_wrapped_mark(given, unlabeled)
        lacking = are_unlabeled(given, unlabeled)
        if lacking.all():
            raise ValueError(f"Every row of y is unlabeled={unlabeled!r}.")
        if not lacking.any():
            return y, sample_weight
        filled = np.where(lacking, given[lacking.argmin()], given)
    weights = arrays.frequencies(sample_weight, lacking, "y")
    return filled, (np.ones(len(given), arrays.float_type(lacking)) if weights is None else to_host(weights)) * ~lacking


def require_no_mark_in(encoded: Encoded, weights: AnyArray | None = None) -> Flag:
    """`require_no_mark` for the rows of positive weight."""
    if encoded.classes is None:
        codes = gather_shards(encoded.codes)
        return require_no_mark(codes, np.ones(len(codes), bool) if weights is None else weights > 0)
    if not {-1, "-1", "-1.0", b"-1"} & set(encoded.classes.tolist()):
        return True
    codes, count = np.asarray(gather_shards(encoded.codes)), len(encoded.classes)
    if weights is not None and is_traced(weights):
        return require_no_mark(encoded.classes, segment_sum(jnp.greater(weights, 0).astype(int), codes, count))
    return require_no_mark(encoded.classes, np.bincount(codes if weights is None else codes[weights > 0], None, count))


class SeenLabels:
    """Counts a stream's labels, to refuse a lone -1 as a fit on all the rows would."""

    def __init__(self) -> None:
        self._counts: collections.Counter[object] = collections.Counter()

    def add(self, y: object) -> None:
        if not is_readable(y):
            return
        found, codes = unique(values(y))
        self._counts.update(dict(zip(found.tolist(), np.bincount(codes).tolist(), strict=True)))
        if self._counts.keys() & {-1, "-1"}:
            require_no_mark(np.array(list(self._counts)), np.array(list(self._counts.values())))


def encode_partly(y: object, x: Sized, unlabeled: object, num_classes: int | None = None) -> Encoded:
    """Like `encode`, with code -1 for the rows whose label is `unlabeled`."""
    require_one_each(y, x)
    y, known = labelled_only(y, None, unlabeled)
    encoded = encode(y, x, num_classes=num_classes)
    if known is None:
        return encoded
    return encoded._replace(codes=(encoded.codes + 1) * (known > 0) - 1)


def are_flags(y: object, rows: int) -> bool:
    """Whether `y` has a column for each label, so that each of so many `rows` may have several."""
    shape = y.shape if hasattr(y, "shape") else () if y is None else arrays.to_numpy(y, "y").shape
    return len(shape) == 2 and shape[1] > 1 and (shape[0] != 1 or rows == 1)


def flags(y: object, name: str = "y") -> np.ndarray:
    table = np.asarray(arrays.numbers(y, name))
    if table.ndim != 2 or not np.isin(table, (0, 1)).all():
        raise ValueError(
            f"{name} must have one label a row, or a column of 0 and 1 for each label, but is neither. "
            "For regression targets, use rvml.fit(x, targets=...)."
        )
    return table > 0


def flag_table(y: object, name: str) -> jax.Array:
    """For pure functions: `flags` as floats. Traced values other than 0 and 1 cannot be refused, and become NaN."""
    table = jnp.asarray(y if is_traced(y) else flags(y, name), float)
    return jnp.where((table == 0) | (table == 1), table, jnp.nan)


def comparable(y: object, x: Sized, x_name: str = "x") -> AnyArray:
    """For pure functions: a vector that is equal where the labels are. Pass it to `nan_unless_classes` too."""
    if is_traced(y) and not isinstance(y, jax.Array):
        y = jnp.asarray(y)
    if isinstance(y, jax.Array) and not (jnp.issubdtype(y.dtype, jnp.floating) and is_readable(y)):
        codes: AnyArray = vector(y, "y")
    else:
        codes = unique(values(y))[1]
    arrays.same_length(x, x_name, codes, "y")
    return codes


def comparable_known(parts: Sequence[object], unlabeled: object) -> tuple[AnyArray, AnyArray]:
    """`comparable` for several vectors of labels, joined, and which are not `unlabeled`. All of them may be."""
    if is_traced(parts):
        given = jnp.concatenate(_in_one_type([(y, "y") for y in parts]))
        known = ~_are_marked(given, unlabeled)
        return jnp.where(known, given, 0), known
    listed = np.concatenate([_as_given(y).astype(object) for y in parts])
    codes, found = np.zeros(len(listed), np.int32), ~are_unlabeled(listed, unlabeled)
    if found.any():
        codes[found] = unique(values(listed[found].tolist()))[1]
    return codes, found


def _require_number(mark: object) -> float:
    if not isinstance(mark, int | float | np.number):
        raise ValueError(f"Traced labels are numbers, so their special value must be a plain number too; got {mark!r}.")
    return mark.item() if isinstance(mark, np.number) else mark


def _holds(dtype: np.dtype, numbers: object) -> bool:
    """Whether `numbers` stay as they are in that type."""
    with np.errstate(all="ignore"):
        return np.array_equal(np.asarray(numbers).astype(dtype), np.asarray(numbers), equal_nan=True)


def _are_marked(given: AnyArray, mark: object) -> jax.Array:
    """For traced labels. A mark that their type cannot hold is nowhere, and must not be wrapped or rounded into it."""
    if not _holds(given.dtype, number := _require_number(mark)):
        return jnp.zeros_like(given, bool)
    return jnp.isnan(given) if _is_missing(number) else jnp.equal(given, np.asarray(number, given.dtype))


def holding(dtype: np.dtype, unknown: object) -> np.dtype:
    """A type that holds `unknown`, and every traced label of type `dtype` exactly."""
    number = _require_number(unknown)
    for candidate in map(jax.dtypes.canonicalize_dtype, (dtype, np.int16, np.int32, np.int64, np.float32, np.float64)):
        rounds = candidate.kind == "f" and dtype.kind in "iu" and candidate.itemsize <= dtype.itemsize
        if np.can_cast(dtype, candidate) and not rounds and _holds(candidate, number):
            return candidate
    raise ValueError(
        f"No type holds both unknown={unknown!r} and every traced {dtype} label. Pass an unknown of that type, such "
        f"as {-1 if dtype.kind == 'i' else np.iinfo(dtype).max}, or close over the labels instead of tracing them."
    )


def _in_one_type(sides: Sequence[tuple[object, str]]) -> list[jax.Array]:
    """Named vectors of labels, of which some are traced. The others take their type, if that changes no label."""
    traced = [jnp.asarray(y) for y, _ in sides if is_traced(y)]
    dtype = jnp.result_type(*traced, np.int32 if all(y.dtype.itemsize < 4 for y in traced) else traced[0])

    def converted(y: object, name: str) -> jax.Array:
        if is_traced(y):
            return vector(jnp.asarray(y), name).astype(dtype)
        given = _on_host(y, name)
        given = np.asarray(given.tolist()) if given.dtype == object else given
        if given.dtype.kind not in "biuf" or not _holds(dtype, given):
            raise ValueError(f"{name} has labels that {dtype}, the type of the traced ones, cannot hold. Encode both.")
        return jnp.asarray(given.astype(dtype))

    return [converted(*side) for side in sides]


def are_classes(*codes: AnyArray) -> Flag:
    """Traced labels cannot be refused, so this says whether none is missing, fractional, or too large for its float."""
    floats = [each for each in codes if jnp.issubdtype(each.dtype, jnp.floating)]
    return jnp.stack([((each % 1 == 0) & _are_exact(each)).all() for each in floats]).all() if floats else True


def nan_unless_classes(result: jax.Array, codes: AnyArray) -> jax.Array:
    """`result`, or NaN with a gradient of NaN unless the `codes` pass `are_classes`."""
    valid = are_classes(codes)
    return result if valid is True else result * jnp.where(valid, 1, jnp.nan)


def require_flags(same: AnyArray) -> None:
    """Refuse anything but booleans, 1 / 0 or +1 / -1, if the values can be read."""
    if same.dtype != bool and same.size and is_readable(same):
        given = np.atleast_1d(same)
        if (other := ~np.isin(given, (1, -1 if given.min() < 0 else 0))).any():
            where = arrays.place(np.argwhere(other)[0])
            raise ValueError(f"same must hold booleans, or +1 and -1, but has {given[other][0]} at {where}.")


def comparable_flags(same: object) -> AnyArray:
    """For pure functions: an array that is positive for same pairs. Pass it to `nan_unless_flags` too."""
    given = (
        same if isinstance(same, jax.Array) else jnp.asarray(same) if is_traced(same) else arrays.to_numpy(same, "same")
    )
    require_flags(given)
    return given


def nan_unless_flags(values: jax.Array, same: AnyArray) -> jax.Array:
    """Traced flags cannot be refused, so a pair's value is made NaN if it has anything else."""
    return values if same.dtype == bool else values * jnp.where((same == 0) | (abs(same) == 1), 1, jnp.nan)


def numbered(y: object, x: Sized, x_name: str) -> AnyArray:
    """For pure functions: labels that are row numbers, and so must not be encoded."""
    numbers = values(y) if is_readable(y) else comparable(y, x, x_name)
    arrays.same_length(x, x_name, numbers, "y")
    return numbers


def known_count(num_classes: int | None) -> int:
    if num_classes is None:
        raise ValueError("y is traced or spans hosts, so its classes cannot be counted: pass num_classes=.")
    return num_classes


def encode_together(a: object, a_name: str, b: object, b_name: str) -> tuple[AnyArray, AnyArray]:
    """Codes that agree between two sets of labels."""
    if is_traced(a, b):
        sides = (a, a_name), (b, b_name)
        first, second = _in_one_type([(y if is_traced(y) else values(y, name), name) for y, name in sides])
        return first, second
    a, b = values(a, a_name), values(b, b_name)
    if (a.dtype.kind in "US") != (b.dtype.kind in "US"):
        raise ValueError(f"{a_name} and {b_name} must both be text or both be numbers.")
    rounded = a.dtype.kind in "iu" and b.dtype.kind in "iu" and np.result_type(a, b).kind == "f"
    classes, codes = unique(np.concatenate([a, b], dtype=object if rounded else None))
    _warn_of_lookalikes(classes, f"{a_name}, with {b_name},")
    return codes[: len(a)], codes[len(a) :]


@jit()
def _vary(codes: jax.Array, weights: jax.Array | None) -> jax.Array:
    counted = True if weights is None else weights > 0
    return jnp.where(counted, codes, codes.max()).min() < jnp.where(counted, codes, codes.min()).max()


def require_two_classes(codes: AnyArray, weights: AnyArray | None = None, message: str = "") -> Flag:
    """Among the rows of positive weight."""
    if isinstance(codes, np.ndarray) and not is_traced(weights):
        codes = codes if weights is None else codes[np.asarray(weights) > 0]
        varied = len(codes) > 0 and codes.min() != codes.max()
    else:
        varied = _vary(codes if weights is None else gather_shards(codes), weights)
    return settings.require(
        varied, message or f"y has 1 class in {len(codes)} rows, and at least 2 classes are needed."
    )


def require_same_pairs(codes: AnyArray) -> None:
    if is_readable(codes) and np.bincount(codes).max() < 2:
        raise ValueError(f"y has {len(codes)} classes in {len(codes)} rows, so no two rows are the same class.")


def same_flags(same: object, x: Sized, x_name: str) -> AnyArray:
    """Booleans, from booleans, 1 / 0 or +1 / -1."""
    flags = vector(gather_shards(arrays.numbers(same, "same")), "same")
    arrays.same_length(x, x_name, flags, "same")
    require_flags(flags)
    return to_host(flags) > 0


def require_both_kinds(same: AnyArray, counted: Flag = True) -> Flag:
    message = f"same has 1 kind of pair in {len(same)} rows, and 2 are needed: same and different."
    return settings.require((same & counted).any() & (~same & counted).any(), message)
