"""What the losses on a batch share: the rows that each is compared with, and means that are safe when empty."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxml import distances
from jaxml._inputs import arrays, labels
from jaxml._runtime.numerics import as_float, dot, nonzero, unit_rows
from jaxml.typing import Labels

Memory = tuple[Array, Labels]


class Comparisons(NamedTuple):
    rows: Array
    others: Array
    """The rows themselves, then any memory."""
    positive: Array
    """For each row, which of the others share its label. It is not its own positive."""
    negative: Array


def embeddings(z: Array, name: str = "z") -> Array:
    if (rows := as_float(z)).ndim != 2:
        raise ValueError(f"{name} must have shape (rows, rank), got {rows.shape}.")
    return rows


def codes_together(a: Labels, a_name: str, b: Labels, b_name: str) -> tuple[Array, Array]:
    """Vectors that are equal where the labels are. Labels that are on a device stay there."""
    if isinstance(a, jax.Array) and isinstance(b, jax.Array) and {a.dtype.kind, b.dtype.kind} <= set("biu"):
        return jnp.asarray(labels.comparable(a, a)), jnp.asarray(labels.comparable(b, b))
    first, second = labels.encode_together(a, a_name, b, b_name)
    return jnp.asarray(first), jnp.asarray(second)


def comparisons(z: Array, y: Labels, memory: Memory | None) -> Comparisons:
    rows = others = embeddings(z)
    if memory is None:
        codes = all_codes = jnp.asarray(labels.comparable(y, rows, "z"))
    else:
        if not isinstance(memory, tuple | list) or len(memory) != 2:
            raise ValueError("memory must be a pair (embeddings, labels).")
        more, (codes, more_codes) = embeddings(memory[0], "memory"), codes_together(y, "y", memory[1], "memory[1]")
        arrays.same_length(rows, "z", codes, "y")
        arrays.same_length(more, "memory[0]", more_codes, "memory[1]")
        arrays.same_width(rows, "z", more, "memory")
        others, all_codes = jnp.concatenate([rows, more]), jnp.concatenate([codes, more_codes])
    rows, same = labels.nan_unless_classes(rows, all_codes), codes[:, None] == all_codes
    return Comparisons(rows, others, same & ~jnp.eye(len(rows), len(others), dtype=bool), ~same)


def squared_distances(rows: Array, others: Array) -> Array:
    """From the batch to itself and the memory. Rounding grows with the distance from the centre of the second argument
    of `squared_euclidean`, so that is always the batch: a memory may be mostly unused slots, far from everything.
    """
    within = distances.squared_euclidean(rows, others[: len(rows)])
    if len(others) == len(rows):
        return within
    return jnp.hstack([within, distances.squared_euclidean(others[len(rows) :], rows).T])


def cosines(a: Array, b: Array) -> Array:
    return dot(unit_rows(as_float(a)), unit_rows(as_float(b)).T)


def log_sum_exp(logits: Array, where: Array, axis: int = 1) -> Array:
    """Over the entries `where`. With none it is hugely negative, but finite, and so is its gradient."""
    return jax.nn.logsumexp(jnp.where(where, logits, -1e30), axis=axis)


def mean(costs: Array, where: Array) -> Array:
    """0 if there is nothing to average. A NaN among the costs is never hidden."""
    return (costs * where).sum() / nonzero(where.sum())
