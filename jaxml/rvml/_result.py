"""RVML's result."""

from jax import Array

from jaxml._model.result import Fit
from jaxml._runtime.pytree import pytree


@pytree
class RVMLFit(Fit):
    virtual_points: Array | None
    """The training rows' targets. None for class points and streams, where they would only take room."""
