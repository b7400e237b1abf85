"""Where a value is: on the host, on a device, or in a trace."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import TypeVar, overload

import jax
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jaxml._runtime import devices, versions
from jaxml._runtime.progress import warn
from jaxml._runtime.types import AnyArray, Flag, Scalar

T = TypeVar("T")

# Beside an accelerator, so few numbers are checked and padded on the host before they cross.
_SMALL_NUMBERS = 2**17


def is_traced(*trees: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def under_transform(*trees: object) -> bool:
    """Whether results computed from `trees` are tracers.

    Inside `jit`, any operation gives a tracer, even on a constant. Naming a value is the cheapest such operation.
    """
    return is_traced(trees) or is_traced(checkpoint_name(np.float32(0), "probe"))


def known_true(holds: Flag) -> bool:
    """Whether a condition is known to hold. A traced one never is, so use this only for shortcuts and warnings."""
    return not is_traced(holds) and bool(holds)


def warn_unless(holds: Flag, message: str) -> Flag:
    """Warn if a condition is known to fail. It is returned, for the caller's status."""
    if not is_traced(holds) and not holds:
        warn(message)
    return holds


def select(holds: Flag, chosen: Scalar, otherwise: Scalar) -> AnyArray:
    """`where` for a door. It needs no program if all three are on the host."""
    in_jax = any(isinstance(each, jax.Array) for each in (holds, chosen, otherwise))
    return jax.numpy.where(holds, chosen, otherwise) if in_jax else np.where(holds, chosen, otherwise)


def upper_bound(count: Scalar, most: int) -> int:
    """A count for use as a shape: itself or, if it is traced, the `most` that it can be."""
    return most if is_traced(count) else int(count)


def constant(tree: T) -> T:
    """`stop_gradient`, which leaves NumPy's arrays on the host."""
    return jax.tree.map(lambda x: lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x, tree)


@contextlib.contextmanager
def broadcasting() -> Iterator[None]:
    """The library broadcasts on purpose, whatever checks its caller has turned on."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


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


def stays_on_host(x: AnyArray) -> bool:
    """Whether the host is the place to check, pad and trim `x`. A CPU's arrays share their memory with NumPy."""
    return (not accelerator_path() or x.size <= _SMALL_NUMBERS) and is_readable(x)


def native(x: np.ndarray) -> np.ndarray:
    """In this machine's byte order, which JAX needs and some file formats lack."""
    return x if x.dtype.isnative else x.astype(x.dtype.newbyteorder("="))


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
    return jax.tree.map(
        lambda leaf: leaf if isinstance(leaf, jax.Array) else jax.device_put(native(np.array(leaf))), tree
    )


def in_float64(core: Callable[..., T], *arguments: object) -> T:
    """Call a core in float64, with its result on the host. Under a transformation, the caller's precision stands."""
    if under_transform(arguments):
        return core(*arguments)
    if devices.platform() == "tpu":  # It has no linear algebra in float64.
        with jax.default_device("cpu"):
            return in_float64(core, *to_host(arguments))
    with versions.float64_allowed():
        return to_host(core(*arguments))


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


def is_finite(x: Scalar) -> Flag:
    """Whether all of `x` is. The host needs no program to tell."""
    return np.isfinite(x).all() if is_readable(x) else jax.numpy.isfinite(x).all()
