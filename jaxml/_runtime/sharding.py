"""Lets a pure function take arrays that are sharded on explicit mesh axes.

On explicit axes, JAX refuses any step whose result has no obvious layout, such as comparing all the rows of a
batch with each other. These decorators hand the axes to the compiler for the length of the call, and state only the
layout of the result. An elementwise function needs neither.
"""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec

import jax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

P = ParamSpec("P")


def reduces_rows(function: Callable[P, Array]) -> Callable[P, Array]:
    """For a function that returns one number, such as a batch's loss. Every device gets that number."""
    return _on_automatic_axes(function, keep_rows=False)


def keeps_rows(function: Callable[P, Array]) -> Callable[P, Array]:
    """For a function that returns a table. The table's rows are sharded as its first argument's rows are."""
    return _on_automatic_axes(function, keep_rows=True)


def _explicit_sharding(x: object) -> NamedSharding | None:
    """An array's type shows its explicit axes, and no others."""
    if isinstance(x, Array) and any(axis is not None for axis in jax.typeof(x).sharding.spec):
        return jax.typeof(x).sharding
    return None


def _separate(x: Array) -> Array:
    """JAX 0.7 cannot add up the gradients of an array that enters `auto_axes` twice, as in `rbf(x, x)`."""
    return x.copy()


def _on_automatic_axes(function: Callable[P, Array], keep_rows: bool) -> Callable[P, Array]:
    first_name = next(iter(inspect.signature(function).parameters))

    @functools.wraps(function)
    def call(*positional: P.args, **keywords: P.kwargs) -> Array:
        leaves, structure = jax.tree.flatten((positional, keywords))
        sharding = next(filter(None, map(_explicit_sharding, leaves)), None)
        if sharding is None:
            return function(*positional, **keywords)

        def on_arrays(arrays: dict[int, Array]) -> Array:
            positional, keywords = jax.tree.unflatten(structure, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)])
            return function(*positional, **keywords)

        first = _explicit_sharding(positional[0] if positional else keywords.get(first_name))
        layout = PartitionSpec(first.spec[0]) if keep_rows and first else PartitionSpec()
        with jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh):
            arrays = {i: _separate(leaf) for i, leaf in enumerate(leaves) if isinstance(leaf, Array)}
            return jax.sharding.auto_axes(on_arrays, axes=sharding.mesh.explicit_axes, out_sharding=layout)(arrays)

    return call
