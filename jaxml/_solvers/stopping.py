"""When a descent has levelled off. The rule runs on the host between chunks, or inside a traced loop."""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxml._inputs import settings
from jaxml._runtime.tracing import namespace

ANNEALING = 0.3
MOST_STEPS = 2**31 - 2**20
_PATIENCE = 5
# Adam can find its way back from any distance, but a rate that throws it this far is a mistake.
_BLOW_UP = 1000


class Rule(NamedTuple):
    """A window of steps stalls if its mean objective gains less than `tol` on the best so far."""

    tol: float
    stalls: int
    """The stalls after which to stop: in all if `annealed`, else in a row."""
    max_steps: int
    chunk: int
    annealed: bool
    """Whether each stall cuts the rate, as it does for the default optimisers."""
    noise: float
    """The standard error, relative to the objective, that a window must get below before it can stall."""


def rule(annealed: bool, max_steps: int, tol: float, chunk: int, noise: float = 2.5) -> Rule:
    """`noise` is in units of `tol`."""
    tol = float(settings.number(tol, "tol", zero_ok=True)[0])
    stalls = max(math.ceil(math.log(tol or 1, ANNEALING)), 2) if annealed else _PATIENCE
    max_steps = min(settings.count(max_steps, "max_steps"), MOST_STEPS)
    return Rule(tol, stalls if tol else MOST_STEPS, max_steps, chunk, annealed, max(noise * tol, 0.01))


class Window(NamedTuple):
    steps: Any
    moves: Any
    total: Any
    scatter: Any
    """The sum of the steps' variances."""


class Progress(NamedTuple):
    steps: Any
    first: Any
    best: Any
    latest: Any
    """The mean objective over the last chunk."""
    stalls: Any
    rate: Any
    period: Any
    """The steps that the first update took, or 0 before it. An accumulating optimiser needs many."""
    window: Window


def begin(dtype: Any) -> Progress:
    count, zero, inf = np.int32(0), np.zeros((), dtype), np.full((), np.inf, dtype)
    return Progress(count, inf, inf, inf, count, zero + 1, count, Window(count, count, zero, zero))


def after(seen: Progress, values: Any, moved: Any, count: Any, rule: Rule, sampled: bool) -> Progress:
    """Take in a chunk: its first `count` objectives, and whether each step was an update."""
    xp, dtype = namespace(values, seen.steps), values.dtype
    taken = xp.arange(len(values)) < count
    values, moved = xp.where(taken, values, 0), moved & taken
    first = xp.where(seen.steps == 0, values[0], seen.first)
    period = xp.where((seen.period == 0) & moved.any(), seen.steps + moved.argmax() + 1, seen.period).astype("int32")
    # Successive differences measure the noise without the trend.
    scatter = xp.where(taken[1:], xp.diff(values) ** 2, 0).sum() / 2 if sampled else 0
    old = seen.window
    window = Window(
        old.steps + count, old.moves + moved.sum(dtype="int32"), old.total + values.sum(), old.scatter + scatter
    )
    length = window.steps.astype(dtype)
    value = window.total / length
    size = xp.maximum(abs(value), 1e-3 * abs(first))
    # Steps too small to get anywhere also gain little, and that is not convergence.
    flat = seen.best - value <= rule.tol * xp.minimum(size, abs(first - value))
    updated = (window.moves >= rule.chunk) | ((period > 0) & (window.steps // rule.chunk >= period))
    closed = updated & (~flat | (xp.sqrt(window.scatter) / length <= rule.noise * size))
    stalled = closed & flat
    return Progress(
        seen.steps + count,
        first,
        xp.where(closed, xp.minimum(seen.best, value), seen.best),
        values.sum() / xp.asarray(count, dtype),
        xp.where(closed & ~flat & (not rule.annealed), 0, seen.stalls + stalled).astype("int32"),
        xp.where(stalled & rule.annealed & (rule.tol > 0), ANNEALING * seen.rate, seen.rate),
        period,
        Window(*(xp.where(closed, xp.zeros_like(each), each) for each in window)),
    )


def is_done(seen: Progress, rule: Rule, baseline: Any) -> Any:
    blown_up = (seen.steps > 0) & ~_is_below(_BLOW_UP, seen.latest, seen.first, baseline)
    return (seen.stalls >= rule.stalls) | (seen.steps >= rule.max_steps) | blown_up


def _is_below(factor: float, value: Any, first: Any, baseline: Any) -> Any:
    return (value <= factor * abs(first)) | (value <= factor * baseline)


def require_stable(value: Any, first: Any, baseline: Any, strict: bool = True) -> Any:
    """A working descent ends below its `first` value or `baseline`. Unless `strict`, only a blow-up counts."""
    settings.require(
        namespace(first).isfinite(first),
        "The objective is not finite at the start: the data overflows its float type, or the loss gives NaN. "
        "Rescale the data or pass standardize=True.",
    )
    return settings.require(
        _is_below(2 if strict else _BLOW_UP, value, first, baseline),
        "The objective grew or became NaN, so the descent diverged: lower the optimizer's learning rate.",
    )
