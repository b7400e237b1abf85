"""The ROC curve of a tally of pairs, and what is read from it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxml._runtime.jit import jit
from jaxml._runtime.numerics import nonzero
from jaxml._runtime.types import AnyArray, Flag, Scalar
from jaxml.evaluate._tally import Tally


def _rates(counts: AnyArray) -> Array:
    """The share of the pairs below each threshold."""
    below = jnp.append(0, counts.cumsum())
    # XLA divides by way of a reciprocal, which would miss 1.
    return jnp.where(below == below[-1], 1, below / nonzero(below[-1]))


def _thresholds(levels: AnyArray) -> Array:
    """One below all the levels, one between each two, and infinity above the last."""
    levels = levels.astype(jnp.promote_types(levels.dtype, "float32") if levels.dtype.kind == "f" else float)
    lower, upper = levels[:-1], levels[1:]
    midway = lower / 2 + upper / 2
    between = jnp.where(midway > lower, midway, upper)  # Neighbouring floats have nothing between them.
    return jnp.hstack([jnp.minimum(levels[0], 0), jnp.where(lower == upper, jnp.inf, between), jnp.inf])


@jit()
def curve(tally: Tally) -> tuple[Array, Array, Array]:
    """The rates of false accepts and of true ones, and their thresholds."""
    return _rates(tally.different), _rates(tally.same), _thresholds(tally.levels)


@jit()
def area(tally: Tally) -> Array:
    closer = (tally.same.cumsum() - tally.same / 2) / tally.same.sum()
    return jnp.clip((tally.different * closer).sum() / tally.different.sum(), 0, 1)


@jit()
def equal_error(tally: Tally) -> Array:
    both = (false_accepts := _rates(tally.different)) + _rates(tally.same)
    return jnp.interp(jnp.ones_like(both[0]), both, false_accepts)


class Goal(NamedTuple):
    """What a threshold is chosen for: the first of the three that is given, or else accuracy."""

    most_false: Scalar | None
    least_true: Scalar | None
    beta: Scalar | None
    as_listed: Flag
    """Whether the two kinds of pair weigh as they were counted, and not alike."""


@jit()
def best_threshold(tally: Tally, goal: Goal) -> Array:
    false_accepts, true_accepts, thresholds = curve(tally)
    # Rounding must not decide between equals, or the choice would depend on the precision.
    slack = 2 * jnp.finfo(true_accepts.dtype).eps
    if goal.most_false is not None:
        best = (false_accepts <= goal.most_false * (1 + slack)).sum() - 1
        best = (true_accepts < true_accepts[best]).sum()
    elif goal.least_true is not None:
        best = (true_accepts < jnp.where(goal.least_true == 1, 1, goal.least_true * (1 - slack))).sum()
        best = (false_accepts <= false_accepts[best]).sum() - 1
    else:
        false_accepts = false_accepts * jnp.where(goal.as_listed, tally.different.sum() / tally.same.sum(), 1)
        merit = true_accepts - false_accepts
        if goal.beta is not None:
            merit = true_accepts * (1 + goal.beta**2) / nonzero(true_accepts + false_accepts + goal.beta**2)
        best = jnp.argmax(merit >= merit.max() - 2 * slack)
    above_all = tally.levels[-1] + nonzero(abs(tally.levels[-1]) / 1000)  # A metric's threshold must be finite.
    return jnp.where(thresholds[best] == jnp.inf, above_all, thresholds[best])
