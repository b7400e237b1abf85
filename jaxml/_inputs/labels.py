"""Checks on class labels and same/different flags.

Labels are encoded on the host, since JAX has no strings and would cut integers to 32 bits.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._inputs import arrays, settings
from jaxml._runtime.compilation import is_traced


class Labels(NamedTuple):
    codes: Any
    """Integers from 0."""
    classes: Any
    """The user's label for each code, or None if the labels never reached the host."""
    num_classes: int | None
    valid: Any = True


def _stays_on_device(y: Any) -> bool:
    return is_traced(y) or not getattr(y, "is_fully_addressable", True)


def _vector(y: Any, name: str) -> Any:
    if y.ndim == 2 and y.shape[1] == 1:
        return y[:, 0]
    if y.ndim != 1:
        raise ValueError(
            f"{name} must have one label a row, but its shape is {y.shape}. "
            "For one-hot rows or regression targets, use rvml.fit(x, targets=...)."
        )
    return y


def _is_missing(label: Any) -> bool:
    try:
        return label is None or bool(label != label)
    except TypeError:  # pandas.NA has no truth value.
        return True


def values(y: Any, name: str = "y") -> np.ndarray:
    """The labels on the host, with none missing and none fractional."""
    if y is None:
        raise ValueError(f"{name} is missing: this needs one label a row.")
    array = _vector(arrays.to_numpy(y, name), name)
    if array.dtype.kind in "US" and isinstance(y, list | tuple):
        # NumPy would spell a NaN among strings as "nan".
        array = _vector(np.asarray(y, dtype=object), name)
    if array.dtype == object:
        for row, label in enumerate(array):
            if _is_missing(label):
                raise ValueError(f"{name} has a missing label at row {row}.")
        if len({isinstance(label, str | bytes) for label in array}) > 1:
            raise ValueError(f"{name} mixes text and numbers.")
        array = np.asarray(array.tolist())
    if array.dtype.kind == "f":
        if not np.isfinite(array).all():
            raise ValueError(f"{name} has a missing or infinite label at row {np.argmin(np.isfinite(array))}.")
        if (fractional := array != np.round(array)).any():
            row = int(np.argmax(fractional))
            raise ValueError(
                f"{name} must hold class labels, but has the continuous value {array[row]} at row {row}. "
                "For regression targets, use rvml.fit(x, targets=...)."
            )
    return array


def _unique(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if y.dtype.kind == "i" and len(y) and y.min() >= 0 and y.max() < len(y):
        present = np.bincount(y) > 0  # Linear time, where sorting would dominate a large linear fit.
        return np.flatnonzero(present).astype(y.dtype), (np.cumsum(present, dtype=np.int32) - 1)[y]
    classes, codes = np.unique(y, return_inverse=True)
    return classes, codes.astype(np.int32)


def encode(y: Any, x: Any, name: str = "y", x_name: str = "x", num_classes: int | None = None) -> Labels:
    """One code for each row of `x`. Labels on a device must be codes already."""
    if num_classes is not None:
        num_classes = settings.count(num_classes, "num_classes", 2)
    if _stays_on_device(y):
        y = _vector(y, name)
        arrays.same_length(x, x_name, y, name)
        if y.dtype.kind not in "biu":
            raise ValueError(f"{name} must hold integers when it is traced or spans hosts, got {y.dtype}.")
        codes = y.astype(jnp.int32)
        in_range = True if num_classes is None else (codes.min() >= 0) & (codes.max() < num_classes)
        return Labels(codes, None, num_classes, settings.require(in_range, f"{name} must lie in 0..num_classes-1."))
    array = values(y, name)
    arrays.same_length(x, x_name, array, name)
    classes, codes = _unique(array)
    if num_classes is None:
        return Labels(codes, classes, len(classes))
    if len(classes) > num_classes:
        raise ValueError(f"{name} has {len(classes)} classes but num_classes is {num_classes}.")
    if array.dtype.kind in "iu" and classes[0] >= 0 and classes[-1] < num_classes:
        return Labels(array.astype(np.int32), np.arange(num_classes), num_classes)
    return Labels(codes, classes, num_classes)


def known_count(encoded: Labels) -> int:
    if encoded.num_classes is None:
        raise ValueError("y is traced or spans hosts, so its classes cannot be counted: pass num_classes=.")
    return encoded.num_classes


def encode_together(a: Any, a_name: str, b: Any, b_name: str) -> tuple[Any, Any]:
    """Codes that agree between two sets of labels."""
    if is_traced(a, b):
        return _vector(jnp.asarray(a), a_name), _vector(jnp.asarray(b), b_name)
    a, b = values(a, a_name), values(b, b_name)
    if (a.dtype.kind in "US") != (b.dtype.kind in "US"):
        raise ValueError(f"{a_name} and {b_name} must both be text or both be numbers.")
    codes = _unique(np.concatenate([a, b]))[1]
    return codes[: len(a)], codes[len(a) :]


def require_two_classes(codes: Any, name: str = "y") -> Any:
    if isinstance(codes, jax.Array) and not _stays_on_device(codes):
        codes = np.asarray(codes)
    message = f"{name} has 1 class in {len(codes)} rows, and at least 2 classes are needed."
    return settings.require(codes.min() != codes.max(), message)


def require_same_pairs(codes: Any, name: str = "y") -> None:
    if not _stays_on_device(codes) and np.bincount(codes).max() < 2:
        raise ValueError(f"{name} has {len(codes)} classes in {len(codes)} rows, so no two rows are the same class.")


def same_flags(same: Any, x: Any, x_name: str) -> Any:
    """Booleans, from booleans, 1 / 0 or +1 / -1."""
    flags = _vector(arrays.numbers(same, "same"), "same")
    arrays.same_length(x, x_name, flags, "same")
    if not _stays_on_device(flags):
        flags = np.asarray(flags)
        if (other := ~np.isin(flags, (1, -1 if flags.min() < 0 else 0))).any():
            row = np.argmax(other)
            raise ValueError(f"same must hold booleans, or +1 and -1, but has {flags[row]} at row {row}.")
    return flags > 0


def require_both_kinds(same: Any) -> Any:
    message = f"same has 1 kind of pair in {len(same)} rows, and 2 are needed: same and different."
    return settings.require(same.any() & ~same.all(), message)
