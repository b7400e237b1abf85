"""RVML's result."""

import dataclasses

import numpy as np
from jax import Array

from jaxml._model import stored
from jaxml._model.result import Fit
from jaxml._runtime.pytree import pytree
from jaxml.typing import Label


@stored.kind("rvml_fit", "virtual_points labels plain")
@pytree
class RVMLFit(Fit):
    """The result of RVML: a `Fit` that also keeps its virtual points."""

    virtual_points: Array | None
    """The training rows' targets. To save memory, this is None for class points and for streams."""
    _labels: tuple[Label | None, ...] | None = dataclasses.field(default=None, kw_only=True, metadata={"static": True})
    """The label of each column of class points, where they are known."""
    _plain: bool = dataclasses.field(default=True, kw_only=True, metadata={"static": True})
    """False with a limited rank or a kernel's intercept, which the paper's bounds do not cover."""


def columns_of(fitted: tuple[Label | None, ...], classes: np.ndarray) -> np.ndarray:
    """The column of each of `classes`, among class points whose columns have the labels `fitted`."""
    columns = {label: column for column, label in enumerate(fitted)}
    if unknown := [label for label in classes.tolist() if label not in columns]:
        raise ValueError(f"y has the label {unknown[0]!r}, which the fit never saw.")
    return np.array([columns[label] for label in classes.tolist()], np.int32)
