"""Where a value is: on the host, on a device, or in a trace."""

import contextlib
import contextvars
import os
from collections.abc import Iterator
from types import ModuleType
from typing import TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from jaxml._runtime import devices, versions
from jaxml._runtime.types import AnyArray, Flag, Scalar

T = TypeVar("T")

# Up to this many numbers, NumPy is done before a program would have compiled, or the numbers have crossed to a GPU.
_SMALL_ON_CPU = 2**23
_SMALL_ON_ACCELERATOR = 2**17

_in_own_trace = contextvars.ContextVar("in_own_trace", default=False)


def is_traced(*trees: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def under_transform(*trees: object) -> bool:
    """Whether results computed from `trees` are tracers.

    Inside `jit`, any operation gives a tracer, even on a constant. Naming a value is the cheapest such operation.
    """
    return in_own_trace() or is_traced(trees) or is_traced(checkpoint_name(np.float32(0), "probe"))


def known_true(holds: Flag) -> bool:
    """Whether a condition is known to hold. A traced one never is, so use this only for shortcuts and warnings."""
    return not is_traced(holds) and bool(holds)


def upper_bound(count: Scalar, most: int) -> int:
    """A count for use as a shape: itself or, if it is traced, the `most` that it can be."""
    return most if is_traced(count) else int(count)


def in_own_trace() -> bool:
    """Whether one of the library's programs is being traced."""
    return _in_own_trace.get()


@contextlib.contextmanager
def broadcasting() -> Iterator[None]:
    """The library broadcasts on purpose, whatever checks its caller has turned on."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@contextlib.contextmanager
def own_trace() -> Iterator[None]:
    token = _in_own_trace.set(True)
    try:
        with broadcasting():
            yield
    finally:
        _in_own_trace.reset(token)


def accelerator_path() -> bool:
    """Whether large arrays are kept on the device. JAXML_PATH overrides the backend, so that a CPU can test both."""
    chosen = os.environ.get("JAXML_PATH") or ("cpu" if devices.platform() == "cpu" else "accelerator")
    if chosen not in ("cpu", "accelerator"):
        raise ValueError(f"JAXML_PATH must be 'cpu' or 'accelerator', got {chosen!r}.")
    return chosen == "accelerator"


def is_readable(*trees: object) -> bool:
    """Whether the host can read every array."""
    return not is_traced(trees) and all(
        leaf.is_fully_addressable or leaf.is_fully_replicated
        for leaf in jax.tree.leaves(trees)
        if isinstance(leaf, jax.Array)
    )


def is_small(*trees: object) -> bool:
    """Whether NumPy is the quicker way to work on these arrays."""
    size = sum(getattr(leaf, "size", 1) for leaf in jax.tree.leaves(trees))
    return size <= (_SMALL_ON_ACCELERATOR if accelerator_path() else _SMALL_ON_CPU) and is_readable(trees)


def namespace(*arrays: object) -> ModuleType:
    """`jax.numpy` if any of the arrays is JAX's, else `numpy`."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def as_jax(result: Scalar | Flag) -> jax.Array:
    """Convert a newly computed result to a JAX array, to be returned to the user."""
    return result if isinstance(result, jax.Array) else jax.device_put(result)


def to_host(tree: T) -> T:
    """NumPy arrays wherever the host can read them."""
    return jax.tree.map(lambda x: np.asarray(x) if isinstance(x, jax.Array) and is_readable(x) else x, tree)


@overload
def to_device(tree: AnyArray) -> jax.Array: ...
@overload
def to_device(tree: T) -> T: ...
def to_device(tree: object) -> object:
    """Move the host's leaves. They are copied, since JAX may alias an array that its owner goes on to change."""
    return jax.tree.map(lambda leaf: leaf if isinstance(leaf, jax.Array) else jax.device_put(np.array(leaf)), tree)


def in_shard_map() -> bool:
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def varying_like(start: T, *inputs: object) -> T:
    """The start of a loop that reads `inputs`.

    Under `shard_map`, a loop's carry must vary over the same axes at its start as at its end.
    Anywhere else this returns `start` as it is.
    """
    if not in_shard_map():
        return start
    axes = frozenset().union(*map(versions.varying_axes, jax.tree.leaves((start, inputs))))
    return jax.tree.map(lambda x: versions.as_varying(x, tuple(sorted(axes - versions.varying_axes(x)))), start)
