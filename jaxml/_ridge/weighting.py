"""True derivatives at a weight of 0.

Scaling rows by the roots of their weights keeps a system symmetric, which makes it fast and accurate.
But a root has no derivative at 0. So values come from the roots, and derivatives from formulas linear in the weights.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array, lax

from jaxml._runtime.numerics import dot, outer_gram, safe_sqrt
from jaxml._runtime.tracing import broadcasting
from jaxml._runtime.types import AnyArray

T = TypeVar("T")
_Arguments = tuple[AnyArray, ...]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _as_value_of(formula: Callable[..., T], value: T, arguments: _Arguments) -> T:
    return value


@_as_value_of.defjvp
def _formula_jvp(
    formula: Callable[..., T], primals: tuple[T, _Arguments], tangents: tuple[T, _Arguments]
) -> tuple[T, T]:
    with broadcasting():
        return _as_value_of(formula, *primals), jax.jvp(formula, primals[1], tangents[1])[1]


def differentiated_as(formula: Callable[..., T], value: T, *arguments: AnyArray) -> T:
    """`value`, which must equal `formula(*arguments)`. The formula runs only when a derivative is taken."""
    return _as_value_of(formula, lax.stop_gradient(value), arguments)


def _linear_gram(columns: Array, weights: Array) -> Array:
    return dot(columns * weights, columns.T)


def weighted_gram(columns: Array, weights: Array) -> Array:
    """The sum of each column's outer product with itself, times its weight."""
    gram = outer_gram(columns * safe_sqrt(weights))
    return differentiated_as(_linear_gram, gram, columns, weights)
