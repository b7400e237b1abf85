"""Giving a value another formula's derivative, or refusing one that would be wrong, only when it is asked for."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxml._runtime.tracing import broadcasting, constant

T = TypeVar("T")
_Arguments = tuple[object, ...]


def _refuse(*_: object, message: str, **__: object) -> Array:
    raise ValueError(message)


def _pass_or_refuse(tangent: T, *, message: str, forward_ok: bool) -> T:
    if not forward_ok:
        raise ValueError(message)
    return tangent


# It marks a tangent. Raising only when that is computed or transposed lets a user stop the gradient further on.
_marked = Primitive("refused_derivative")
_marked.def_impl(_pass_or_refuse)
_marked.def_abstract_eval(lambda tangent, **_: tangent)
mlir.register_lowering(_marked, lambda _, tangent, **settings: [_pass_or_refuse(tangent, **settings)])
batching.defvectorized(_marked)
ad.deflinear2(_marked, _refuse)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _identity(x: Array, message: str, forward_ok: bool) -> Array:
    return x


@_identity.defjvp
def _identity_jvp(message: str, forward_ok: bool, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return _identity(primals[0], message, forward_ok), _marked.bind(tangents[0], message=message, forward_ok=forward_ok)


def refusing_derivative(tree: T, message: str, forward_ok: bool = False) -> T:
    """`tree`, such that differentiating through it raises `message`: in reverse mode alone if `forward_ok`."""
    return jax.tree.map(lambda x: _identity(x, message, forward_ok) if x.dtype.kind == "f" else x, tree)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def refusing_factor(inputs: list[Array], message: str) -> Array:
    """1. What is multiplied by it raises `message` when it is differentiated in any of the `inputs`."""
    return jnp.ones((), jnp.float32)


@refusing_factor.defjvp
def _factor_jvp(message: str, primals: tuple[list[Array]], tangents: tuple[list[Array]]) -> tuple[Array, Array]:
    change = sum(each.sum().astype(jnp.float32) for each in tangents[0] if jnp.issubdtype(each.dtype, jnp.floating))
    return refusing_factor(primals[0], message), _marked.bind(change, message=message, forward_ok=False)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _as_value_of(formula: Callable[..., T], value: T, arguments: _Arguments) -> T:
    return value


@_as_value_of.defjvp
def _formula_jvp(
    formula: Callable[..., T], primals: tuple[T, _Arguments], tangents: tuple[T, _Arguments]
) -> tuple[T, T]:
    with broadcasting():
        return _as_value_of(formula, *primals), jax.jvp(formula, primals[1], tangents[1])[1]


def differentiated_as(formula: Callable[..., T], value: T, *arguments: object) -> T:
    """`value`, which must equal `formula(*arguments)`. The formula runs only when a derivative is taken."""
    return _as_value_of(formula, constant(value), arguments)
