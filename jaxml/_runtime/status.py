"""Why a fit ended."""

import enum

import numpy as np

from jaxml._runtime.tracing import select, to_host, warn_unless
from jaxml._runtime.types import AnyArray, Flag


class Status(enum.IntEnum):
    """Why a fit ended. Outside `jit`, bad input, divergence and a singular closed form raise an error instead."""

    CONVERGED = 0
    OUT_OF_STEPS = 1
    """It reached `max_steps`, the end of its stream, or an inner solver's limit."""
    DIVERGED = 2
    """The objective grew or became NaN."""
    SINGULAR = 3
    """A linear system or a Gram matrix is singular to working precision."""
    BAD_INPUT = 4
    """A check failed on a traced value."""
    COLLAPSED = 5
    """Every row is mapped to one point, or nearly so."""
    STOPPED = 6
    """The callback asked for it."""
    STALLED = 7
    """Your optimiser levelled off, but not at the optimum."""

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


def status_where(holds: Flag, status: Status | AnyArray, otherwise: Status | AnyArray) -> AnyArray:
    codes = (np.asarray(each, np.int32) if isinstance(each, Status) else each for each in (status, otherwise))
    return select(to_host(holds), *map(to_host, codes))


def short_of(status: Status | AnyArray, holds: Flag, failure: Status, warning: str) -> AnyArray:
    """A converged `status` becomes `failure` where `holds` is false, and that is warned of."""
    return status_where(warn_unless(to_host(holds) | (status != int(Status.CONVERGED)), warning), status, failure)
