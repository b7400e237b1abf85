"""Functional metric learning in JAX."""

import importlib as _importlib
import typing as _typing

from jaxml import baselines, distances, evaluate, kernels, landmarks, losses, maurer, regularizers, rvml, virtual_points
from jaxml._model.metric import Metric
from jaxml._model.result import Fit
from jaxml._model.saving import load, save
from jaxml._moved import keep_released_paths as _keep_released_paths

_keep_released_paths()

__version__ = "0.1.0"

__all__ = [
    "Fit",
    "Metric",
    "baselines",
    "distances",
    "evaluate",
    "kernels",
    "landmarks",
    "load",
    "losses",
    "maurer",
    "regularizers",
    "rvml",
    "save",
    "virtual_points",
]


def __getattr__(name: str) -> _typing.Any:
    """The modules that need an extra load on first use."""
    if name in ("datasets", "plot", "sklearn"):
        return _importlib.import_module(f"jaxml.{name}")
    raise AttributeError(f"module 'jaxml' has no attribute {name!r}")
