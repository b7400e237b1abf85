"""Checks on hyperparameters and other small arguments."""

import numbers
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._runtime.tracing import is_traced, to_host


def require(holds: Any, message: str) -> Any:
    """Raise unless `holds`. A traced condition is returned for the caller to carry."""
    if is_traced(holds):
        return holds
    if not holds:
        raise ValueError(message)
    return True


def number(value: Any, name: str, dtype: Any = float, *, zero_ok: bool = False) -> tuple[Any, Any]:
    """A positive, finite scalar of type `dtype`, and whether it is one."""
    if is_traced(value) and jnp.ndim(value) == 0:
        return value.astype(dtype), jnp.isfinite(value) & ((value >= 0) if zero_ok else (value > 0))
    if is_traced(value) or np.ndim(value) or np.asarray(value).dtype.kind not in "iuf":
        raise ValueError(f"{name} must be a single number, got {value!r}.")
    value = float(value)
    if not (np.isfinite(value) and (value >= 0 if zero_ok else value > 0)):
        raise ValueError(f"{name} must be finite and {'at least 0' if zero_ok else 'positive'}, got {value}.")
    if value > float(np.finfo(dtype).max):
        raise ValueError(f"{name} is {value}, which is too large for {np.dtype(dtype)}.")
    return np.asarray(value, dtype), True


def per_column(value: Any, name: str, dtype: Any) -> tuple[Any, Any]:
    """A positive number, or a vector of non-negative ones that are not all 0."""
    if not (jnp.ndim(value) if isinstance(value, jax.Array) else np.ndim(value)):
        return number(value, name, dtype)
    value = value.astype(dtype) if is_traced(value) else np.array(value, dtype)
    holds = value.ndim == 1 and ((value >= 0) & (value < np.inf)).all() & (value.max() > 0)
    return value, require(holds, f"{name} must be one number, or one a column: finite, at least 0 and not all 0.")


def share(value: Any, name: str) -> float:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < 1:
        raise ValueError(f"{name} must lie strictly between 0 and 1, got {value!r}.")
    return float(value)


def count(value: Any, name: str, least: int = 1) -> int:
    if is_traced(value):
        raise ValueError(f"{name} sets a shape, so it must be a Python integer, not a traced value.")
    integer = type(value) is int or (not np.ndim(value) and np.asarray(value).dtype.kind in "iu")
    if not integer or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}.")
    return int(value)


def choice(value: Any, name: str, options: Collection[Any]) -> None:
    if not isinstance(value, str | bool | None) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}; got {value!r}.")


def random_key(key: Any, purpose: str = "This function") -> jax.Array:
    """A typed key, from a typed or a legacy one."""
    if isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and key.shape == ():
        return key
    if getattr(key, "dtype", None) == np.uint32 and key.shape == (2,):
        return jax.random.wrap_key_data(key)
    raise ValueError(f"{purpose} needs key=, one random key such as jax.random.key(0); got {key!r}.")


def key_bits(key: jax.Array) -> Any:
    """The key's integers, on the host unless it is traced."""
    with jax.ensure_compile_time_eval():
        return to_host(jax.random.key_data(key))


def host_generator(key: jax.Array) -> np.random.Generator:
    """NumPy's generator, seeded by `key`, for choices made on the host."""
    return np.random.default_rng(key_bits(key).tolist())


def not_traced(what: str, *values: Any) -> None:
    if is_traced(values):
        raise ValueError(f"{what} makes choices on the host, so it cannot run under jit, vmap or grad.")
