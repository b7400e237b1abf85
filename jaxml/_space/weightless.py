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
from jaxml._runtime.jit import jit
from jaxml._runtime.numerics import nonzero
from jaxml._runtime.placement import gather_shards, take_rows
from jaxml._runtime.tracing import constant
from jaxml._runtime.types import AnyArray

# The relative error in squared distances that a row of weight 0 may cause, if they are centred on it.
_TOLERATED_ERROR = 1e-5


@jax.custom_jvp
def _is_differentiated(weights: Array) -> Array:
    """1 while a derivative is taken in the weights, and otherwise 0. A trace cannot tell, as `grad` may follow."""
    return jnp.zeros(())


_is_differentiated.defjvp(lambda primals, tangents: (jnp.ones(()), jnp.zeros(())))


def _with_stand_in(stand_in: Array, x: Array, replaced: Array) -> Array:
    return jnp.where(replaced[:, None], stand_in, x)


def replace(
    x: AnyArray, weights: AnyArray, linear_in_weights: bool, standardize: bool, exact_kernel: bool
) -> tuple[AnyArray, AnyArray]:
    """The rows and weights with a stand-in for each row of weight 0. Its weight then has derivative 0.

    For a learner that is `linear_in_weights`, only the wild ones are replaced while such a derivative is taken.
    """
    replaced = weights == 0
    if linear_in_weights:
        wild = gather_shards(_wild(x, weights, standardize, exact_kernel))
        replaced = jnp.where(_is_differentiated(weights) > 0, wild, replaced)
    stand_in = take_rows(x, weights.argmax(axis=0, keepdims=True))
    return map_rows(_with_stand_in, stand_in, x, replaced, width=x.shape[1]), weights * ~replaced


@jit("standardize", "exact_kernel")
def _wild(x: Array, weights: Array, standardize: bool, exact_kernel: bool) -> Array:
    """The rows of weight 0 that lie so far outside the others that they could spoil the arithmetic.

    An exact kernel may centre its distances on any row. Other fits only have to keep such a row's products finite.
    """
    x, counted, eps = constant(x), (weights > 0)[:, None], np.finfo(x.dtype).eps
    low, high = jnp.where(counted, x, jnp.inf).min(axis=0), jnp.where(counted, x, -jnp.inf).max(axis=0)
    units = nonzero(high - low if standardize else (high - low).max())
    squares = (((x - (low + high) / 2) / units) ** 2).sum(axis=1)
    squared_radius = (((high - low) / 2 / units) ** 2).sum()
    return (weights == 0) & ~(squares <= squared_radius * (_TOLERATED_ERROR if exact_kernel else 1) / eps)
