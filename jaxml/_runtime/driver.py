"""The one driver of iterative solvers. They yield their states, and it owns the bar, the history and the callback."""

from collections.abc import Callable, Generator
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from jaxml._runtime.progress import bar
from jaxml._runtime.status import Status
from jaxml._runtime.tracing import warn_unless
from jaxml._runtime.types import AnyArray, Scalar

S = TypeVar("S")
T = TypeVar("T")


class Iterate(NamedTuple, Generic[S]):
    """Where a solver stands."""

    state: S
    objective: Scalar
    steps: Scalar
    status: Status | AnyArray = Status.STOPPED
    """Why the solver ended. An iterate on the way ends a fit only if the callback stops it."""
    recent: Scalar | None = None
    """What goes into the history, if that is not the objective of `state`."""
    history: AnyArray | None = None
    """The driver fills this in, unless the solver ran as one traced program and kept its own."""


Solver = Generator[Iterate[S], None, Iterate[S]]
"""It yields an iterate now and then, and returns the last one with its status."""
OwnLoop = Callable[[Callable[[Iterate[S]], None]], Iterate[S]]
"""A solver that owns its loop, as SciPy's do, cannot yield. It is a function that takes a way to report instead."""
Callback = Callable[[T], bool | None] | None


class _Stopped(Exception):
    """Leaves a solver from within. It holds the last iterate."""


class _Carried(Exception):
    """Takes a callback's `StopIteration` through SciPy's solvers, which would swallow it."""


def wrap_callback(callback: Callback[T], convert: Callable[[S], T]) -> Callback[S]:
    """A user's callback, for a layer below the one whose results it takes."""
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function of the fit so far, got {callback!r}.")
    return callback and (lambda so_far: callback(convert(so_far)))


def drive(
    solver: Solver[S] | OwnLoop[S],
    name: str,
    progress: bool | None,
    callback: Callback[Iterate[S]] = None,
    max_steps: int | None = None,
) -> Iterate[S]:
    """Run a solver to its end, or until `callback` returns True. With `max_steps`, it warns if the steps run out."""
    history: list[Scalar] = []

    def report(iterate: Iterate[S]) -> None:
        history.append(iterate.objective if iterate.recent is None else iterate.recent)
        shown.set_postfix(objective=f"{history[-1]:.4g}", refresh=False)
        shown.update(int(iterate.steps) - shown.n)
        try:
            if callback is not None and callback(so_far := iterate._replace(history=np.array(history))):
                raise _Stopped(so_far)
        except StopIteration as error:
            raise _Carried(error) from None

    with bar(name, progress, unit=" steps") as shown:
        try:
            last = solver(report) if callable(solver) else _exhaust(solver, report)
        except _Stopped as stop:
            return stop.args[0]
        except _Carried as carried:
            raise carried.args[0] from None
    if max_steps is not None:
        advice = f"{name} did not converge in {max_steps} steps: raise max_steps or tol."
        warn_unless(last.status != int(Status.OUT_OF_STEPS), advice)
    return last._replace(history=np.array(history)) if last.history is None else last


def _exhaust(solver: Solver[S], report: Callable[[Iterate[S]], None]) -> Iterate[S]:
    while True:
        try:
            iterate = next(solver)
        except StopIteration as end:
            return end.value
        report(iterate)
