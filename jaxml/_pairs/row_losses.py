"""Summing a loss in which each row is compared with all the others, in memory linear in their number."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxml._inputs import labels
from jaxml._runtime.blocks import block_rows, sum_rows, with_settings
from jaxml._runtime.functions import Function
from jaxml._runtime.jit import jit
from jaxml._runtime.limits import memory_limit
from jaxml._runtime.numerics import as_float
from jaxml._runtime.placement import gather_shards
from jaxml._runtime.tracing import broadcasting
from jaxml._runtime.types import AnyArray

T = TypeVar("T")

_ROWS_PER_BLOCK = 256
# A block's table against all the rows, and what its gradient makes of it, may take about half the memory.
_TABLES = 20


class Arguments(NamedTuple):
    """A `RowLoss`'s function, and its arguments but for the row numbers."""

    function: Function
    z: Array
    codes: AnyArray | None
    weights: AnyArray
    params: optax.Params = None


def block_size(weights: AnyArray) -> int:
    """Fewer rows a block where the usual number would pass the memory limit."""
    return int(np.clip(memory_limit() // (_TABLES * len(weights) * weights.dtype.itemsize), 1, _ROWS_PER_BLOCK))


def _summed(arguments: Arguments, counted: Array, rows: Array) -> Array:
    function, z, codes, weights, params = arguments
    values = function(z, codes, weights, rows, *(() if params is None else (params,)))
    if jnp.shape(values) != rows.shape:
        raise ValueError(f"A RowLoss must return one number for each of its rows, got shape {jnp.shape(values)}.")
    return jnp.sum(counted * weights[rows] * values)


def _summed_with_slopes(
    moving: tuple[int, ...], arguments: Arguments, counted: Array, rows: Array
) -> tuple[Array, dict[int, Array]]:
    leaves, structure = jax.tree.flatten(arguments)

    def total(moved: dict[int, Array]) -> Array:
        merged = [moved.get(index, leaf) for index, leaf in enumerate(leaves)]
        return _summed(jax.tree.unflatten(structure, merged), counted, rows)

    return jax.value_and_grad(total)({index: leaves[index] for index in moving})


def _sum_blocks(summand: Callable[..., T], block: int, arguments: Arguments, rows: Array) -> T:
    return sum_rows(summand, arguments, rows, width=len(arguments.z), least=block)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _in_one_pass(block: int, arguments: Arguments, rows: Array) -> Array:
    return _sum_blocks(_summed, block, arguments, rows)


@functools.partial(_in_one_pass.defjvp, symbolic_zeros=True)
def _in_one_pass_jvp(
    block: int, primals: tuple[Arguments, Array], tangents: tuple[Arguments, Array]
) -> tuple[Array, Array]:
    # Each block's gradient is taken with its value. Otherwise its table would be computed twice, or kept.
    changes = jax.tree.leaves(tangents[0])
    moving = tuple(
        index
        for index, change in enumerate(changes)
        if not isinstance(change, jax.custom_derivatives.SymbolicZero) and change.dtype.kind == "f"
    )
    with broadcasting():
        value, slopes = _sum_blocks(with_settings(_summed_with_slopes, (moving,)), block, *primals)
        return value, sum(((slopes[index] * changes[index]).sum() for index in moving), jnp.zeros_like(value))


def weighted_sum(arguments: Arguments, rows: Array, block: int) -> Array:
    """The losses of `rows`, times their weights."""
    # A user's function may close over what is being differentiated, which a derivative of our own would miss.
    if arguments.function.user_supplied or block_rows(len(rows), len(arguments.z), block) == len(rows):
        return _sum_blocks(_summed, block, arguments, rows)
    return _in_one_pass(block, arguments, rows)


@jit()
def mean_over_rows(function: Function, z: Array, codes: Array, weights: Array) -> Array:
    return (
        _sum_blocks(_summed, _ROWS_PER_BLOCK, Arguments(function, z, codes, weights), jnp.arange(len(z)))
        / weights.sum()
    )


def on_embeddings(function: Callable[..., Array], z: Array, y: object) -> Array:
    """The objective as a pure function."""
    z = gather_shards(as_float(z))
    codes = gather_shards(labels.comparable(y, z, "z"))
    z = labels.nan_unless_classes(z, codes)
    return mean_over_rows(Function.of(function, "loss"), z, codes, np.ones(len(z), z.dtype))
