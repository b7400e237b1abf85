"""A hashable summary of what a traced function computes."""

import hashlib
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from jaxml._runtime.tracing import is_readable


class ByIdentity:
    """Lets an unhashable value be part of a cache key."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByIdentity) and other.value is self.value


def hashable(value: Any) -> Any:
    try:
        hash(value)
    except TypeError:
        return ByIdentity(value)
    return value


def of_array(array: Any) -> Hashable:
    if not is_readable(array):
        return ByIdentity(array)
    if jax.dtypes.issubdtype(jax.typeof(array).dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    array = np.asarray(array)
    return array.shape, array.dtype, hashlib.blake2b(array.tobytes(), digest_size=16).digest()


def of_jaxpr(jaxpr: Any) -> Hashable:
    """Its operations and literals. The values of its own constants are left out."""
    places = {variable: index for index, variable in enumerate([*jaxpr.constvars, *jaxpr.invars])}
    parts: list[Hashable] = [tuple(variable.aval for variable in places)]

    def atoms(operands: Any) -> Hashable:
        return tuple(
            (each.aval, of_array(each.val)) if isinstance(each, Literal) else places[each] for each in operands
        )

    for equation in jaxpr.eqns:
        settings = tuple((name, _of_setting(value)) for name, value in sorted(equation.params.items()))
        parts.append((equation.primitive, atoms(equation.invars), settings))
        for variable in equation.outvars:
            places[variable] = len(places)
    return (*parts, atoms(jaxpr.outvars))


def with_constants(closed: Any) -> Hashable:
    return of_jaxpr(closed.jaxpr), tuple(map(of_array, closed.consts))


def _of_setting(value: Any) -> Hashable:
    if isinstance(value, ClosedJaxpr):
        return with_constants(value)
    if isinstance(value, Jaxpr):
        return of_jaxpr(value)
    if isinstance(value, tuple | list):
        return tuple(map(_of_setting, value))
    # A custom derivative is an untraced function, new at every trace, so its place in the source stands for it.
    if hasattr(value, "debug_info"):
        return value.debug_info.func_src_info
    if getattr(value, "__module__", "").startswith("jax._src.custom_derivatives"):
        return getattr(value, "__qualname__", None) or hashable(value)
    return hashable(value)
