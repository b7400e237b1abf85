"""What to expect at each place of a ranking, if tied rows come in random order (McSherry and Najork, ECIR 2008)."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxml._runtime.types import AnyArray


class Expected(NamedTuple):
    """Means over the tied orders, with a row for each query and a column for each place. A hit is a positive gain."""

    gain: AnyArray
    hit: AnyArray
    first_hit: AnyArray
    """The chance that the first hit is here."""
    hits_so_far: AnyArray
    """The count of hits up to here if this place is a hit, and otherwise 0."""


def _without_ties(gains: Array) -> Expected:
    counts = (hits := gains > 0) * hits.cumsum(axis=1, dtype="int32")
    return Expected(*(each.astype(float) for each in (gains, hits, counts == 1, counts)))


def _with_ties(gains: Array, tied: Array) -> Expected:
    depth = gains.shape[1]
    places, edge = jnp.arange(depth), jnp.zeros((len(gains), 1), bool)
    start = lax.cummax(jnp.where(jnp.hstack([edge, tied]), 0, places), axis=1)
    end = depth - lax.cummax(jnp.where(jnp.hstack([tied, edge])[:, ::-1], 0, places), axis=1)[:, ::-1]

    def before_and_within(amounts: Array) -> tuple[Array, Array]:
        totals = jnp.hstack([edge, amounts]).astype(gains.dtype).cumsum(axis=1)
        before = jnp.take_along_axis(totals, start, axis=1)
        return before, jnp.take_along_axis(totals, end, axis=1) - before

    (earlier, within), size, offset = before_and_within(gains > 0), end - start, places - start
    hit, if_none_yet = within / size, jnp.minimum(within / (size - offset), 1)
    none_yet = jnp.hstack([~edge, jnp.cumprod(1 - if_none_yet, axis=1)[:, :-1]])
    counts = earlier + 1 + offset * (within - 1) / jnp.maximum(size - 1, 1)
    return Expected(before_and_within(gains)[1] / size, hit, none_yet * if_none_yet, hit * counts)


def scored(score: Callable[[Expected], Array], values: AnyArray, gains: Array, left_out: Array | None = None) -> Array:
    """`score` of what is expected from the ranked distances and gains.

    Places that are `left_out` come last, and tie with nothing. Scoring inside each branch spares storing its tables.
    """
    tied = jnp.equal(values[:, 1:], values[:, :-1]) & (True if left_out is None else ~left_out[:, 1:])
    order_matters = (tied & (gains[:, 1:] != gains[:, :-1])).any()
    return lax.cond(
        order_matters, lambda: score(_with_ties(gains.astype(float), tied)), lambda: score(_without_ties(gains))
    )


def is_cut(values: AnyArray, needed: AnyArray | int) -> AnyArray:
    """For each query, whether a tie among the first `needed` places runs to the end of the list, and maybe past it."""
    return (values < values[:, -1:]).sum(axis=1) < needed
