"""Rows of weight 0 that cannot be dropped, because the weights are traced or the rows are sharded.

A weight of 0 alone does not silence a row: its squares may overflow, and distances may be centred on it.
A kernel metric would also store it. So such a row is replaced by a copy of one that counts, unless its
weight is to have a derivative.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxml._runtime.blocks import map_rows
from jaxml._runtime.compilation import compiled
from jaxml._runtime.numerics import constant, nonzero
from jaxml._runtime.placement import gather_shards, take_rows
from jaxml._runtime.tracing import namespace
from jaxml._runtime.types import AnyArray

# The relative error in squared distances that a row of weight 0 may cause, if they are centred on it.
_TOLERATED_ERROR = 1e-5


def masked(values: AnyArray, weights: AnyArray) -> AnyArray:
    """One value a row, such as a label, where rows of weight 0 take that of a row that counts."""
    values = gather_shards(values)
    xp = namespace(values, weights)
    return xp.where(weights > 0, values, xp.asarray(values)[weights.argmax()])


@jax.custom_jvp
def is_differentiated(weights: Array) -> Array:
    """1 while a derivative is taken in the weights, and otherwise 0. A trace cannot tell, as `grad` may follow."""
    return jnp.zeros(())


is_differentiated.defjvp(lambda primals, tangents: (jnp.ones(()), jnp.zeros(())))


def _unless(stand_in: Array, x: Array, replaced: Array) -> Array:
    return jnp.where(replaced[:, None], stand_in, x)


def replace(x: AnyArray, weights: AnyArray, replaced: AnyArray) -> tuple[AnyArray, AnyArray]:
    """The rows and weights with a stand-in for each row that is `replaced`. Its weight then has derivative 0."""
    rows = map_rows(_unless, take_rows(x, weights.argmax(axis=0, keepdims=True)), x, replaced, width=x.shape[1])
    return rows, namespace(weights).where(replaced, 0, weights)


@compiled(("standardize", "exact_kernel"))
def wild(x: Array, weights: Array, standardize: bool, exact_kernel: bool) -> Array:
    """The rows of weight 0 that lie so far outside the others that they could spoil the arithmetic.

    An exact kernel may centre its distances on any row. Other fits only have to keep such a row's products finite.
    """
    x, counted, eps = constant(x), (weights > 0)[:, None], np.finfo(x.dtype).eps
    low, high = jnp.where(counted, x, jnp.inf).min(axis=0), jnp.where(counted, x, -jnp.inf).max(axis=0)
    units = nonzero(high - low if standardize else (high - low).max())
    squares = (((x - (low + high) / 2) / units) ** 2).sum(axis=1)
    squared_radius = (((high - low) / 2 / units) ** 2).sum()
    return (weights == 0) & ~(squares <= squared_radius * (_TOLERATED_ERROR if exact_kernel else 1) / eps)
