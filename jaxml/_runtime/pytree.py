"""Frozen pytrees, and their reprs."""

import dataclasses
from typing import Any, TypeVar, dataclass_transform

import jax
import numpy as np

from jaxml._runtime.tracing import to_host

T = TypeVar("T")


def static(*, default: object = dataclasses.MISSING) -> Any:
    """A field that belongs to the compiled program, not to its inputs."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
def pytree(cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass that JAX can flatten."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls))


def describe(name: str, /, **fields: object) -> str:
    """A one-line repr: scalars by value, arrays by shape."""

    def short(value: object) -> str:
        if not isinstance(value, jax.Array | np.ndarray | np.generic | float):
            return str(value)
        if np.ndim(value) or isinstance(to_host(value), jax.Array):
            return f"<{'×'.join(map(str, np.shape(value))) or 'traced'}>"
        scalar = np.asarray(value).item()
        return f"{scalar:.4g}" if isinstance(scalar, float) else str(scalar)

    return f"{name}({', '.join(f'{key}={short(value)}' for key, value in fields.items())})"
