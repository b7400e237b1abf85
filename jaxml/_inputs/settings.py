"""Checks on hyperparameters and other small arguments."""

from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxml._runtime.tracing import is_traced, select, to_host, under_transform
from jaxml._runtime.types import AnyArray, Flag
from jaxml.typing import Margin


def require(holds: Flag, message: str) -> Flag:
    """Raise unless `holds`. A traced condition is returned for the caller to carry."""
    if is_traced(holds):
        return holds
    if not holds:
        raise ValueError(message)
    return True


def number(value: object, name: str, dtype: DTypeLike = float, *, zero_ok: bool = False) -> tuple[AnyArray, Flag]:
    """A positive, finite scalar of type `dtype`, and whether it is one."""
    if isinstance(value, jax.Array) and is_traced(value) and value.ndim == 0:
        return value.astype(dtype), jnp.isfinite(value) & ((value >= 0) if zero_ok else (value > 0))
    if is_traced(value) or (given := np.asarray(value)).ndim or given.dtype.kind not in "iuf":
        raise ValueError(f"{name} must be a single number, got {value!r}.")
    value = float(given)
    if not (np.isfinite(value) and (value >= 0 if zero_ok else value > 0)):
        raise ValueError(f"{name} must be finite and {'at least 0' if zero_ok else 'positive'}, got {value}.")
    if value > float(np.finfo(dtype).max):
        raise ValueError(f"{name} is {value}, which is too large for {np.dtype(dtype)}.")
    return np.asarray(value, dtype), True


def number_or_nan(value: object, name: str, dtype: DTypeLike = float, *, zero_ok: bool = False) -> AnyArray:
    """`number`, for a function whose result has no status. A traced one cannot be refused, so a bad one is NaN."""
    found, valid = number(value, name, dtype, zero_ok=zero_ok)
    return nan_unless(valid, found)


def nan_unless(valid: Flag, values: AnyArray) -> AnyArray:
    """What a function with no status returns where a check failed on a traced value."""
    return values if valid is True else select(valid, values, np.nan)


def optional_weight(value: object, name: str) -> AnyArray | None:
    """A penalty's weight, or None for a plain 0, which means that the method has no penalty."""
    if isinstance(value, jax.Array) and is_traced(value):
        return value
    weight = number(value, name, zero_ok=True)[0]
    return weight if weight else None


def per_column(value: object, name: str, dtype: DTypeLike) -> tuple[AnyArray, Flag]:
    """A positive number, or a vector of non-negative ones that are not all 0."""
    given = jnp.asarray(value) if is_traced(value) else np.asarray(value)
    if not given.ndim:
        return number(value, name, dtype)
    given = given.astype(dtype)
    holds = given.ndim == 1 and ((given >= 0) & (given < np.inf)).all() & (given.max() > 0)
    return given, require(holds, f"{name} must be one number, or one a column: finite, at least 0 and not all 0.")


def split_margin(margin: Margin, *, per_pair: bool = False) -> tuple[ArrayLike, ArrayLike]:
    """The margins of same and of different pairs, from one for both, or from a tuple, list or array of two.

    With `per_pair`, an array of two holds one margin for each pair, and so serves both kinds.
    """
    if isinstance(margin, tuple | list):
        if len(margin) != 2:
            raise ValueError(f"margin must be one number, or two for (same, different); got {margin!r}.")
        return margin[0], margin[1]
    if isinstance(margin, jax.Array | np.ndarray) and margin.shape == (2,) and not per_pair:
        return margin[0], margin[1]
    return margin, margin


def share(value: object, name: str, dtype: DTypeLike = float) -> tuple[AnyArray, Flag]:
    """A scalar strictly between 0 and 1, and whether it is one."""
    message = f"{name} must lie strictly between 0 and 1, got {value!r}."
    try:
        found, valid = number(value, name, dtype)
    except ValueError:
        raise ValueError(message) from None
    return found, valid & require(found < 1, message)


def positive(value: ArrayLike, name: str) -> ArrayLike:
    """For a pure function's setting, of any shape. A traced one cannot be refused, so it is NaN where it is bad."""
    if is_traced(value):
        return jnp.where(jnp.asarray(value) > 0, value, jnp.nan)
    require(np.all(np.asarray(value) > 0), f"{name} must be positive, got {value}.")
    return value


def count(value: object, name: str, least: int = 1) -> int:
    if is_traced(value):
        raise ValueError(f"{name} sets a shape, so it must be a Python integer, not a traced value.")
    given = np.asarray(value)
    integer = type(value) is int or (not given.ndim and given.dtype.kind in "iu")
    if not integer or given < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}.")
    return int(given)


def choice(value: object, name: str, options: Collection[object]) -> None:
    if not isinstance(value, str | bool | np.bool_ | None) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}; got {value!r}.")


def random_key(key: object, purpose: str = "This function") -> jax.Array:
    """A typed key, from a typed or a legacy one."""
    if isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and key.shape == ():
        return key
    if isinstance(key, jax.Array | np.ndarray) and key.dtype == np.uint32 and key.shape == (2,):
        return jax.random.wrap_key_data(jnp.asarray(key))
    raise ValueError(f"{purpose} needs key=, one random key such as jax.random.key(0); got {key!r}.")


def key_bits(key: jax.Array) -> AnyArray:
    """The key's integers, on the host unless it is traced."""
    with jax.ensure_compile_time_eval():
        return to_host(jax.random.key_data(key))


def host_generator(key: jax.Array) -> np.random.Generator:
    """NumPy's generator, seeded by `key`, for choices made on the host."""
    return np.random.default_rng(key_bits(key).tolist())


def require_eager(what: str, *values: object) -> None:
    if under_transform(values):
        raise ValueError(
            f"{what} works on the host, so it cannot run under jit, vmap or grad. "
            "Call it outside the transformation, and pass its result in."
        )
