"""`Fit`, the result type that all learners share."""

import dataclasses
from typing import Any, ClassVar, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxml._model.metric import Metric
from jaxml._runtime.pytree import describe, pytree
from jaxml._runtime.status import Status, status_where
from jaxml._runtime.tracing import as_jax, to_host
from jaxml._runtime.types import Flag

F = TypeVar("F", bound="Fit")


@pytree
class Fit:
    """What every learner returns: a frozen pytree. Some add fields of their own."""

    metric: Metric
    objective: Array
    """The objective at the returned metric."""
    converged: Array
    """Whether `status` is `Status.CONVERGED`."""
    lam: Array | None
    """The regularisation strength, given or chosen. None if the method has none."""
    history: Array | None
    """The mean objective over each chunk of steps, padded with NaN under `jit`. None for a closed form."""
    steps: Array | None = dataclasses.field(default=None, kw_only=True)
    """How many steps the solver took. None for a closed form."""
    _status: Array | None = dataclasses.field(default=None, kw_only=True)

    _shown: ClassVar[tuple[str, ...]] = ()

    @property
    def status(self) -> Status | Array:
        """Why the fit ended. Under `jit` or for a `vmap` batch, integers that compare with the members of `Status`."""
        code = (
            status_where(self.converged, Status.CONVERGED, Status.OUT_OF_STEPS)
            if self._status is None
            else self._status
        )
        return (
            Status(int(code))
            if isinstance(to_host(code), np.ndarray | np.integer) and not np.ndim(code)
            else jnp.asarray(code)
        )

    def __repr__(self) -> str:
        fields = {name: getattr(self, name) for name in ("objective", "status", "lam", *self._shown, "steps", "metric")}
        return describe("Fit", **{name: value for name, value in fields.items() if value is not None})


def shared_fields(fit: Fit) -> dict[str, Any]:
    """For making a subclass's result from this one."""
    return {field.name: getattr(fit, field.name) for field in dataclasses.fields(Fit)}


def failed_unless(holds: Flag, failure: Status, fit: F) -> F:
    """`fit`, with the status `failure` where `holds` is false."""
    status = status_where(holds, to_host(fit.status), failure)
    return dataclasses.replace(fit, converged=as_jax(status == int(Status.CONVERGED)), _status=as_jax(status))
