"""What the losses on a batch share: the rows that each is compared with, and means that are safe when empty."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxml import distances
from jaxml._inputs import arrays, labels
from jaxml._runtime.numerics import as_float, dot, nonzero, unit_rows
from jaxml._runtime.tracing import constant
from jaxml.typing import Label, Labels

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


def tamed(rows: Array, known: Array, like: Array | None = None) -> Array:
    """Rows that are not `known` may hold anything, so a constant copy of an ordinary row takes their place."""
    ordinary = jnp.where(known.any(), rows[known.argmax()], 0) if like is None else like[0]
    return jnp.where(known[:, None], rows, constant(ordinary))


def _relations(ys: list[Labels], count: int, unlabeled: Label | None) -> tuple[Array, Array | None, Array]:
    """Which of all rows share a label with each of the first `count`, which have a label, and numbers that are NaN or
    fractional if traced labels are invalid.
    """
    if labels.are_flags(ys[0], count) or any(labels.are_flags(y, 0) for y in ys[1:]):
        if len({arrays.shape(y)[1:] for y in ys}) > 1:
            raise ValueError("y and memory[1] must both be flags, with the same number of columns.")
        flags = jnp.concatenate([labels.flag_table(y, "y") for y in ys])
        return dot(flags[:count], flags.T) != 0, flags.any(axis=1), flags
    known = None
    if unlabeled is not None:
        codes, known = map(jnp.asarray, labels.comparable_known(ys, unlabeled))
    elif len(ys) == 1:
        codes = jnp.asarray(labels.comparable(ys[0], range(count), "z"))
    else:
        codes = jnp.concatenate(codes_together(ys[0], "y", ys[1], "memory[1]"))
    return codes[:count, None] == codes, known, codes


def comparisons(z: Array, y: Labels, memory: Memory | None, unlabeled: Label | None) -> Comparisons:
    rows, ys = embeddings(z), [y]
    labels.require_one_each(y, rows, "y", "z")
    more = rows[:0]
    if memory is not None:
        if not isinstance(memory, tuple | list) or len(memory) != 2:
            raise ValueError("memory must be a pair (embeddings, labels).")
        more, ys = embeddings(memory[0], "memory"), [y, memory[1]]
        labels.require_one_each(memory[1], more, "memory[1]", "memory[0]")
        arrays.same_width(rows, "z", more, "memory")
    same, known, codes = _relations(ys, len(rows), unlabeled)
    positive, negative = same & ~jnp.eye(len(rows), len(rows) + len(more), dtype=bool), ~same
    if known is not None:
        rows = tamed(rows, known[: len(rows)])
        more, both = tamed(more, known[len(rows) :], rows), known[: len(rows), None] & known
        positive, negative = positive & both, negative & both
    others = rows if memory is None else jnp.concatenate([rows, more])
    return Comparisons(labels.nan_unless_classes(rows, codes), others, positive, negative)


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
    return jnp.where(jnp.isnan(costs).any(), jnp.nan, (costs * where).sum() / nonzero(where.sum()))
