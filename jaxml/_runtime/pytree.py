"""Frozen pytrees, and their reprs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar, dataclass_transform

import jax
import numpy as np

from jaxml._runtime.compilation import is_traced

T = TypeVar("T")


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """A field that belongs to the compiled program, not to its inputs."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass that JAX can flatten."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls))


def describe(name: str, **fields: Any) -> str:
    """A one-line repr: scalars by value, arrays by shape."""

    def short(value: Any) -> str:
        if not isinstance(value, jax.Array | np.ndarray | np.generic | float):
            return str(value)
        if np.ndim(value) or is_traced(value):
            return f"<{'×'.join(map(str, np.shape(value))) or 'traced'}>"
        scalar = np.asarray(value).item()
        return f"{scalar:.4g}" if isinstance(scalar, float) else str(scalar)

    return f"{name}({', '.join(f'{key}={short(value)}' for key, value in fields.items())})"


class _ByIdentity:
    """Lets an unhashable value be part of a compiled program's cache key."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.value is self.value


def _hashable(value: Any) -> Any:
    try:
        hash(value)
    except TypeError:
        return _ByIdentity(value)
    return value


@pytree
class Function:
    """Any callable as a pytree: its arrays are leaves and all else is static.

    Plain functions, partials and Equinox modules can then cross `jit`.
    """

    arrays: list[Any]
    others: tuple[Any, ...] = static()
    structure: Any = static()

    @staticmethod
    def of(function: Callable[..., Any], name: str) -> "Function":
        if isinstance(function, Function):
            return function
        if not callable(function):
            raise TypeError(f"{name} must be a function, got {function!r}.")
        parts: Any = (function, (), {})
        if type(function) is functools.partial:
            parts = (function.func, function.args, function.keywords)
        leaves, structure = jax.tree.flatten(parts)
        arrays = [leaf if isinstance(leaf, jax.Array | np.ndarray) else None for leaf in leaves]
        others = [_hashable(leaf) if a is None else None for leaf, a in zip(leaves, arrays, strict=True)]
        return Function(arrays, tuple(others), structure)

    def _parts(self) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
        others = [other.value if isinstance(other, _ByIdentity) else other for other in self.others]
        leaves = [other if a is None else a for a, other in zip(self.arrays, others, strict=True)]
        return jax.tree.unflatten(self.structure, leaves)

    def __call__(self, *inputs: Any) -> Any:
        function, args, keywords = self._parts()
        with jax.default_matmul_precision("highest"):
            return function(*args, *inputs, **keywords)

    def is_exactly(self, function: Callable[..., Any]) -> bool:
        own, args, keywords = self._parts()
        return own is function and not args and not keywords

    @property
    def name(self) -> str:
        function = self._parts()[0]
        function = getattr(function, "func", function)
        return getattr(function, "__name__", type(function).__name__)
