"""The stopping rule, which detects that the objective has reached a plateau.

Steps run in chunks, and the objective is averaged over a window of one or more chunks.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxml._inputs import settings
from jaxml._runtime.pytree import pytree, static
from jaxml._runtime.tracing import is_finite
from jaxml._runtime.types import Flag, Scalar

ANNEALING = 0.3
MOST_STEPS = 2**31 - 2**20
_PATIENCE = 5
# The default number of steps between two checks of the objective.
CHUNK = 25
_NOISY_CHUNKS = 4
# Windows grow as training goes on, because progress slows down. With chunks shorter than CHUNK, a window must span
# at least min(steps so far // _WINDOW_SHARE, CHUNK) steps.
_WINDOW_SHARE = 12
# The relative standard error allowed in a window's mean. It is large because a loss such as LMNN's varies widely
# between rows, even when the descent goes well.
_NOISE = 0.2
# The data count as separated once the objective is below this fraction of max(initial objective, 1). What remains
# of the objective is then mostly the regulariser.
_SEPARATED = 0.01
# These control warm restarts. A cycle starts at _CYCLE_RATE times the base learning rate, and is scored by the mean
# objective over its last _CYCLE_END of steps. Restarts end when the relative improvement is at most _CYCLE_GAIN.
_CYCLE_RATE, _CYCLE_END, _CYCLE_GAIN = 0.05, 0.2, 0.015
_CYCLE_CHUNKS = 24
# Growth of the objective by this factor counts as divergence. Adam might recover, but the learning rate is wrong.
_BLOW_UP = 1000


@pytree
class Rule:
    """When to stop. A window stalls if its mean objective improves on the best so far by at most a relative `tol`."""

    tol: float
    stalls: int
    """The number of stalls after which to stop. Unless `annealed`, they must be consecutive."""
    max_steps: int
    chunk: int = static()
    annealed: bool = static()
    """Whether each stall lowers the learning rate, as it does for the default optimisers."""
    noise: float
    """A window can count as a stall only if the relative standard error of its mean objective is at most this."""
    to_optimum: bool = static()
    """Whether to keep converging even when the objective is tiny, which suits regularised objectives."""
    takes_all_steps: bool = static()
    """Whether `tol` is 0."""
    enough: float | None = None
    """Stop once the objective falls to this share of its first value. It suits objectives whose minimum is 0."""

    @property
    def warns_after(self) -> int | None:
        """Running out of steps is no fault if `tol` is 0, which asks for all of them."""
        return None if self.takes_all_steps else self.max_steps

    @property
    def span(self) -> int:
        """The unit, in steps, for the lengths of noisy windows and cycles. It is one chunk, but at least `CHUNK`."""
        return max(self.chunk, CHUNK)


def rule(annealed: bool, max_steps: int, tol: float, chunk: int, to_optimum: bool = False) -> Rule:
    tol = float(settings.number(tol, "tol", zero_ok=True)[0])
    stalls = max(math.ceil(math.log(tol or 1, ANNEALING)), 2) if annealed else _PATIENCE
    max_steps = min(settings.count(max_steps, "max_steps"), MOST_STEPS)
    return Rule(
        tol,
        stalls if tol else MOST_STEPS,
        max_steps,
        chunk,
        annealed,
        max(tol, 0.01) if to_optimum else _NOISE,
        to_optimum,
        not tol,
    )


class Window(NamedTuple):
    steps: Array
    moves: Array
    total: Array
    variance: Array
    """The sum of the steps' variances."""


class Cycle(NamedTuple):
    """A range of steps over which the learning rate decays to 0. No cycle is running while `end` is 0."""

    start: Array
    end: Array
    before: Array
    """The lowest objective at the end of an earlier cycle."""


class Progress(NamedTuple):
    steps: Array
    first: Array
    best: Array
    latest: Array
    """The mean objective over the last chunk."""
    stalls: Array
    rate: Array
    period: Array
    """The number of steps up to the first update, or 0 until then. It exceeds 1 if gradients are accumulated."""
    window: Window
    cycle: Cycle


def begin(dtype: DTypeLike) -> Progress:
    count, zero, inf = jnp.zeros((), jnp.int32), jnp.zeros((), dtype), jnp.full((), jnp.inf, dtype)
    return Progress(
        count, inf, inf, inf, count, zero + 1, count, Window(count, count, zero, zero), Cycle(count, count, inf)
    )


def update(progress: Progress, values: Array, moved: Array, count: Array, rule: Rule, sampled: bool) -> Progress:
    """Update the progress after a chunk of `count` steps.

    `values` holds each step's objective, and `moved` whether it updated the weights. Later entries are ignored.
    """
    old = progress.window
    taken = jnp.arange(len(values)) < count
    values, moved = jnp.where(taken, values, 0), moved & taken
    counted = progress._replace(
        steps=progress.steps + count,
        first=jnp.where(progress.steps == 0, values[0], progress.first),
        latest=values.sum() / jnp.asarray(count, values.dtype),
    )
    if rule.takes_all_steps:  # Then there is no plateau to look for.
        return counted
    period = jnp.where((progress.period == 0) & moved.any(), progress.steps + moved.argmax() + 1, progress.period)
    # Successive differences measure the noise without the trend.
    variance = jnp.where(taken[1:], jnp.diff(values) ** 2, 0).sum() / 2 if sampled else 0
    progress = counted._replace(
        period=period.astype("int32"),
        window=Window(
            old.steps + count, old.moves + moved.sum(dtype="int32"), old.total + values.sum(), old.variance + variance
        ),
    )
    by_plateaus = _by_plateaus(progress, rule)
    if rule.enough is not None:
        reached = progress.latest <= rule.enough * progress.first
        by_plateaus = by_plateaus._replace(stalls=jnp.where(reached, rule.stalls, by_plateaus.stalls).astype("int32"))
    return _by_cycles(progress, by_plateaus, rule) if rule.to_optimum and rule.annealed else by_plateaus


def _mean(window: Window) -> Array:
    return window.total / window.steps.astype(window.total.dtype)


def _emptied(window: Window, closed: Flag) -> Window:
    return Window(*(jnp.where(closed, jnp.zeros_like(each), each) for each in window))


def _by_plateaus(progress: Progress, rule: Rule) -> Progress:
    window, value = progress.window, _mean(progress.window)
    size = jnp.maximum(abs(value), 1e-3 * jnp.abs(progress.first))
    updated = (window.moves >= rule.chunk) | ((progress.period > 0) & (window.steps // rule.chunk >= progress.period))
    if rule.chunk < CHUNK:
        updated &= window.steps >= jnp.minimum(progress.steps // _WINDOW_SHARE, CHUNK)
    # Cap the tolerance by the total improvement so far, so that a tiny learning rate is not mistaken for convergence.
    no_gain = progress.best - value <= rule.tol * jnp.minimum(size, abs(progress.first - value))
    scale = size if rule.to_optimum else jnp.maximum(size, abs(progress.first - value))
    precise = jnp.sqrt(window.variance) <= rule.noise * scale * window.steps.astype(size.dtype)
    # A window that is too noisy to judge keeps accumulating steps. If the noise persists, the learning rate may be
    # too high, so it is lowered without counting a stall.
    noise_persists = rule.annealed & (window.steps >= jnp.maximum(_NOISY_CHUNKS * rule.span, progress.steps // 2))
    closed = updated & (~no_gain | precise | noise_persists)
    stalls = jnp.where(closed & ~no_gain & (not rule.annealed), 0, progress.stalls + (closed & no_gain & precise))
    return progress._replace(
        best=jnp.where(closed, jnp.minimum(progress.best, value), progress.best),
        stalls=stalls.astype("int32"),
        rate=jnp.where(closed & no_gain & rule.annealed, ANNEALING * progress.rate, progress.rate),
        window=_emptied(window, closed),
    )


def _by_cycles(progress: Progress, by_plateaus: Progress, rule: Rule) -> Progress:
    """Use warm restarts on separated data, where the regulariser falls so slowly that it looks like a plateau.

    The learning rate is reset and decayed over ever longer cycles, until a whole cycle barely improves the objective.
    """
    cycle, value = progress.cycle, _mean(progress.window)
    cycling = cycle.end > 0
    ended = cycling & (progress.steps >= cycle.end)
    cycle_gained_little = ended & (cycle.before - value <= _CYCLE_GAIN * value) & (cycle.end < rule.max_steps)
    entered = (
        ~cycling
        & (by_plateaus.stalls >= jnp.minimum(rule.stalls, 3))
        & (value > 0)
        & (value < _SEPARATED * jnp.maximum(progress.first, 1))
    )
    renewed = entered | (ended & ~cycle_gained_little)
    end = progress.steps + jnp.minimum(
        jnp.maximum(progress.steps, _CYCLE_CHUNKS * rule.span), rule.max_steps - progress.steps
    )
    following = Cycle(
        progress.steps, end, jnp.where(entered, jnp.inf, jnp.minimum(value, cycle.before)).astype(value.dtype)
    )
    cycle = Cycle(*(jnp.where(renewed, new, old) for new, old in zip(following, cycle, strict=True)))
    left, length = cycle.end - progress.steps, jnp.maximum(cycle.end - cycle.start, 1)
    within = progress._replace(
        stalls=jnp.where(cycle_gained_little, rule.stalls, 0).astype("int32"),
        rate=_CYCLE_RATE * (left / length).astype(value.dtype) ** 3,
        window=_emptied(progress.window, left >= jnp.maximum(_CYCLE_END * length, rule.chunk)),
        cycle=cycle,
    )
    return jax.tree.map(lambda a, b: jnp.where(cycling | entered, a, b), within, by_plateaus)


def is_done(progress: Progress, rule: Rule, baseline: Scalar) -> Flag:
    blown_up = (progress.steps > 0) & ~_is_below(_BLOW_UP, progress.latest, progress.first, baseline)
    return (progress.stalls >= rule.stalls) | (progress.steps >= rule.max_steps) | blown_up


def _is_below(factor: float, value: Scalar, first: Scalar, baseline: Scalar) -> Flag:
    return (value <= factor * first) | (value <= -factor * first) | (value <= factor * baseline)


def require_stable(value: Scalar, first: Scalar, baseline: Scalar, strict: bool = True) -> Flag:
    """Check that the objective started finite and that the descent did not diverge.

    The final `value` may be at most twice the larger of |`first`| and `baseline`, or `_BLOW_UP` times if not `strict`.
    """
    settings.require(
        is_finite(first),
        "The objective is not finite at the start: the data overflows its float type, or the loss gives NaN. "
        "Rescale the data or pass standardize=True.",
    )
    return settings.require(
        _is_below(2 if strict else _BLOW_UP, value, first, baseline),
        "The objective grew or became NaN, so the descent diverged: lower the optimizer's learning rate.",
    )
