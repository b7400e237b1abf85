"""What differs among the supported versions of JAX."""

import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager

import jax
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun

from jaxml._runtime import devices


def enable_x64(enabled: bool = True) -> AbstractContextManager[object]:
    home = jax if hasattr(jax, "enable_x64") else importlib.import_module("jax.experimental")
    return home.enable_x64(enabled)


def float64_allowed() -> AbstractContextManager[object]:
    """A context, so that no global setting changes. TPUs have no float64."""
    return enable_x64(devices.platform() != "tpu")


def varying_axes(x: object) -> frozenset[str]:
    """The axes of a `shard_map` along which `x` differs from device to device."""
    kind = jax.typeof(x)
    return kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma


def as_varying(x: Array, axes: tuple[str, ...]) -> Array:
    return lax.pcast(x, axes, to="varying") if hasattr(lax, "pcast") else vars(lax)["pvary"](x, axes)


def operations(jaxpr: ClosedJaxpr) -> Jaxpr:
    """Older versions keep a trace's operations in a class of their own, apart from its constants."""
    return jaxpr if isinstance(jaxpr, Jaxpr) else jaxpr.jaxpr


def taking_constants(jaxpr: ClosedJaxpr) -> Callable[[list[Array]], list[Array]]:
    """The trace as a function of one list, its constants and then its inputs, which holds no constant itself."""
    if hasattr(jaxpr, "with_consts"):
        run = jaxpr_as_fun(jaxpr.with_consts([]))
        return lambda arrays: run(*arrays)
    bare, count = operations(jaxpr), len(jaxpr.consts)
    return lambda arrays: jaxpr_as_fun(ClosedJaxpr(bare, arrays[:count]))(*arrays[count:])
