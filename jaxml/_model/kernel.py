"""A kernel with its parameters bound, and what the learners need to know about it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxml import _widths, kernels
from jaxml._inputs import settings
from jaxml._runtime.compilation import compiled
from jaxml._runtime.pytree import Function, describe, pytree, static


class Traits(NamedTuple):
    standardized: bool = False
    """Whether `standardize="auto"` scales the columns."""
    centred: bool = False
    """Whether the columns are centred even so."""
    squared_diameter: float | None = None
    """A bound that holds for all inputs, if there is one."""
    default_gamma: Callable[[Array, Array | None], Array] | None = None


_TRAITS = {
    "linear": Traits(True, True),
    "polynomial": Traits(True, False, None, _widths.polynomial_gamma),
    "rbf": Traits(True, True, 2.0, _widths.rbf_gamma),
    "laplacian": Traits(True, True, 2.0, _widths.laplacian_gamma),
    "normalized_rbf": Traits(False, False, 1.0),
    "hellinger_rbf": Traits(False, False, 2.0, _widths.hellinger_gamma),
}


@pytree
class BuiltInKernel:
    """Real parameters are leaves, so a new width needs no compilation and has a gradient."""

    parameters: dict[str, Any]
    name: str = static()
    degree: int | None = static(default=None)

    def __post_init__(self) -> None:
        settings.choice(self.name, "kernel", _TRAITS)

    def __call__(self, a: Array, b: Array) -> Array:
        degree = {} if self.degree is None else {"degree": self.degree}
        return getattr(kernels, self.name)(a, b, **self.parameters, **degree)

    def __repr__(self) -> str:
        return describe(self.name, **self.parameters)


Kernel = BuiltInKernel | Function


def traits(kernel: Kernel | None) -> Traits:
    if isinstance(kernel, Function):
        return Traits()
    return _TRAITS["linear" if kernel is None else kernel.name]


def bind(kernel: Callable[..., Array] | None, dtype: Any) -> tuple[Kernel | None, Any]:
    """The user's `kernel` argument as a pytree, and whether its parameters are valid."""
    if kernel is None or isinstance(kernel, BuiltInKernel):
        return kernel, True
    if isinstance(kernel, str):
        raise TypeError(f"kernel must be a function such as jaxml.kernels.rbf, got the string {kernel!r}.")
    function: Any = kernel
    given: dict[str, Any] = {}
    while isinstance(function, functools.partial) and not function.args:
        function, given = function.func, function.keywords | given
    name = next((name for name in _TRAITS if getattr(kernels, name) is function), None)
    if name is None:
        return Function.of(kernel, "kernel"), True
    # Defaults are stored too, so that a saved metric never depends on them.
    call = inspect.signature(function).bind(None, None, **given)
    call.apply_defaults()
    degree = settings.count(call.arguments["degree"], "degree") if "degree" in call.arguments else None
    parameters, valid = {}, True
    for key in ("gamma", "coef0"):
        if call.arguments.get(key) is not None:
            parameters[key], fine = settings.number(call.arguments[key], key, dtype, zero_ok=key == "coef0")
            valid &= fine
    return BuiltInKernel(parameters, name, degree), valid


def lacks_width(kernel: Kernel | None) -> bool:
    return isinstance(kernel, BuiltInKernel) and kernel.name != "linear" and "gamma" not in kernel.parameters


@compiled()
def with_width(kernel: BuiltInKernel, scaler: Callable[[Array], Array], x: Array, weights: Any) -> BuiltInKernel:
    default_gamma = _TRAITS[kernel.name].default_gamma
    assert default_gamma is not None
    gamma = default_gamma(scaler(x), weights)
    return BuiltInKernel(kernel.parameters | {"gamma": gamma}, kernel.name, kernel.degree)


def gram(kernel: Kernel, a: Array, b: Array) -> Array:
    matrix = jnp.asarray(kernel(a, b), jnp.result_type(a, b))
    if matrix.shape != (len(a), len(b)):
        raise ValueError(f"kernel must return a Gram matrix of shape {(len(a), len(b))}, got {matrix.shape}.")
    return matrix


def diagonal(kernel: Kernel, x: Array) -> Array:
    return jax.vmap(lambda row: gram(kernel, row[None], row[None])[0, 0])(x)
