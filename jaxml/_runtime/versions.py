"""What differs among the supported versions of JAX."""

import importlib
from contextlib import AbstractContextManager
from typing import Any

import jax


def enable_x64(enabled: bool = True) -> AbstractContextManager[Any]:
    home = jax if hasattr(jax, "enable_x64") else importlib.import_module("jax.experimental")
    return home.enable_x64(enabled)


def float64_allowed() -> AbstractContextManager[Any]:
    """A context, so that no global setting changes. TPUs have no float64."""
    return enable_x64(jax.default_backend() != "tpu")
