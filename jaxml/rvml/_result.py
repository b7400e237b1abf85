"""RVML's result."""

from jax import Array

from jaxml._pytree import pytree
from jaxml._result import Fit


@pytree
class RVMLFit(Fit):
    virtual_points: Array | None
    """The training rows' targets. None for class points and streams, where they would only take room."""
