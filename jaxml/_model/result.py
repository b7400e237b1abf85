"""The one result."""

from typing import ClassVar

from jax import Array

from jaxml._model.metric import Metric
from jaxml._runtime.pytree import describe, pytree


@pytree
class Fit:
    """What every learner returns. Some add fields of their own."""

    metric: Metric
    objective: Array
    """The objective at the returned metric."""
    converged: Array
    """False if the solver ran out of steps or, under `jit`, if a check failed."""
    lam: Array | None
    """The regularisation strength, given or chosen. None if the method has none."""
    history: Array | None
    """The mean objective over each chunk of steps, padded with NaN under `jit`. None for a closed form."""

    _shown: ClassVar[tuple[str, ...]] = ()

    def __repr__(self) -> str:
        fields = {name: getattr(self, name) for name in ("objective", "converged", "lam", *self._shown, "metric")}
        return describe("Fit", **{name: value for name, value in fields.items() if value is not None})
