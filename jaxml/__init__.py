"""Functional metric learning in JAX."""

import importlib as _importlib
import typing as _typing

from jaxml import (
    adapt,
    baselines,
    distances,
    evaluate,
    kernels,
    landmarks,
    learn,
    losses,
    maurer,
    regularizers,
    rvml,
    sampling,
    typing,
    virtual_points,
)
from jaxml._descent.optimizers import State
from jaxml._model.bounds import Bound
from jaxml._model.metric import Metric
from jaxml._model.result import Fit
from jaxml._model.saving import load, save
from jaxml._model.spectrum import Spectrum
from jaxml._old_pickles import keep_released_paths as _keep_released_paths
from jaxml._runtime.compiler import cache_compilations
from jaxml._runtime.limits import TooLargeError
from jaxml._runtime.status import Status

_keep_released_paths()

__version__ = "0.2.0"

__all__ = [
    "Bound",
    "Fit",
    "Metric",
    "Spectrum",
    "State",
    "Status",
    "TooLargeError",
    "adapt",
    "baselines",
    "cache_compilations",
    "distances",
    "evaluate",
    "kernels",
    "landmarks",
    "learn",
    "load",
    "losses",
    "maurer",
    "regularizers",
    "rvml",
    "sampling",
    "save",
    "typing",
    "virtual_points",
]


def __getattr__(name: str) -> _typing.Any:
    """The modules that need an extra load on first use."""
    if name in ("datasets", "plot", "sklearn"):
        return _importlib.import_module(f"jaxml.{name}")
    raise AttributeError(f"module 'jaxml' has no attribute {name!r}")
