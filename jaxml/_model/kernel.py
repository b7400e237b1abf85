"""A kernel with its parameters bound, and what the learners need to know about it."""

import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxml import _widths, kernels
from jaxml._inputs import settings
from jaxml._runtime.functions import Function
from jaxml._runtime.jit import jit
from jaxml._runtime.pytree import describe, pytree, static
from jaxml._runtime.types import AnyArray, Flag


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
# Its rows are kernel values against the training rows. Each training row also ends in its own number.
PRECOMPUTED = "precomputed"


@pytree
class BuiltInKernel:
    """Real parameters are leaves, so a new width needs no compilation and has a gradient."""

    parameters: dict[str, AnyArray]
    name: str = static()
    degree: int | None = static(default=None)

    def __post_init__(self) -> None:
        settings.choice(self.name, "kernel", [*_TRAITS, PRECOMPUTED])

    def __call__(self, a: Array, b: Array) -> Array:
        if self.name == PRECOMPUTED:
            return jnp.asarray(a)[:, jnp.asarray(b)[:, -1].astype(jnp.int32)]
        degree = {} if self.degree is None else {"degree": self.degree}
        return getattr(kernels, self.name)(a, b, **self.parameters, **degree)

    def __repr__(self) -> str:
        return describe(self.name, **self.parameters)


Kernel = BuiltInKernel | Function


def is_named(kernel: object, name: str) -> bool:
    return isinstance(kernel, BuiltInKernel) and kernel.name == name


def traits(kernel: Kernel | None) -> Traits:
    if isinstance(kernel, Function) or is_named(kernel, PRECOMPUTED):
        return Traits()
    return _TRAITS["linear" if kernel is None else kernel.name]


def _unwrapped(kernel: Callable[..., Array]) -> tuple[Callable[..., Array], dict[str, object]]:
    """The function inside any partials, and the keywords that they bind."""
    if not isinstance(kernel, functools.partial) or kernel.args:
        return kernel, {}
    function, given = _unwrapped(kernel.func)
    return function, given | kernel.keywords


def bind(kernel: Callable[..., Array] | str | None, dtype: DTypeLike) -> tuple[Kernel | None, Flag]:
    """The user's `kernel` argument as a pytree, and whether its parameters are valid."""
    if kernel is None or isinstance(kernel, BuiltInKernel):
        return kernel, True
    if isinstance(kernel, str):
        if kernel == PRECOMPUTED:
            return BuiltInKernel({}, PRECOMPUTED), True
        raise TypeError(
            f"kernel must be a function such as jaxml.kernels.rbf or 'precomputed', got the string {kernel!r}."
        )
    function, given = _unwrapped(kernel)
    name = next((name for name in _TRAITS if getattr(kernels, name) is function), None)
    if name is None:
        return Function.of(kernel, "kernel"), True
    # Defaults are stored too, so that a saved metric never depends on them.
    call = inspect.signature(function).bind(None, None, **given)
    call.apply_defaults()
    degree = settings.count(call.arguments["degree"], "degree") if "degree" in call.arguments else None
    parameters: dict[str, AnyArray] = {}
    valid: Flag = True
    if call.arguments.get("gamma") is not None:
        parameters["gamma"], valid = settings.per_column(call.arguments["gamma"], "gamma", dtype)
    if "coef0" in call.arguments:
        parameters["coef0"], fine = settings.number(call.arguments["coef0"], "coef0", dtype, zero_ok=True)
        valid &= fine
    return BuiltInKernel(parameters, name, degree), valid


def has_default_width(kernel: Callable[..., Array] | str | None) -> bool:
    """Whether the user's argument is Maurer's kernel, whose width is fixed, with no `gamma` bound."""
    function, given = _unwrapped(kernel) if callable(kernel) else (None, {})
    return function is kernels.normalized_rbf and "gamma" not in given


def lacks_width(kernel: Kernel | None) -> bool:
    return traits(kernel).default_gamma is not None and "gamma" not in getattr(kernel, "parameters", ())


@jit()
def with_width(kernel: BuiltInKernel, scaler: Callable[[Array], Array], x: Array, weights: Array) -> BuiltInKernel:
    default_gamma = _TRAITS[kernel.name].default_gamma
    assert default_gamma is not None
    return at_width(kernel, default_gamma(scaler(x), weights))


def at_width(kernel: BuiltInKernel, gamma: AnyArray) -> BuiltInKernel:
    return BuiltInKernel(kernel.parameters | {"gamma": gamma}, kernel.name, kernel.degree)


def name_and_gamma(kernel: Kernel | None) -> tuple[str, float | None]:
    """For a report. There is no γ unless it is one number."""
    gamma = getattr(kernel, "parameters", {}).get("gamma")
    return "linear" if kernel is None else kernel.name, None if gamma is None or jnp.ndim(gamma) else float(gamma)


def gram(kernel: Kernel, a: AnyArray, b: AnyArray) -> Array:
    matrix = jnp.asarray(kernel(jnp.asarray(a), jnp.asarray(b)), jnp.result_type(a, b))
    if matrix.shape != (len(a), len(b)):
        raise ValueError(f"kernel must return a Gram matrix of shape {(len(a), len(b))}, got {matrix.shape}.")
    return matrix


@jit()
def numbered(gram: Array) -> Array:
    """The training rows of a precomputed kernel, from their Gram matrix."""
    return jnp.column_stack([gram, jnp.arange(len(gram), dtype=gram.dtype)])


@jit()
def diagonal(kernel: Kernel, x: Array) -> Array:
    return jax.vmap(lambda row: gram(kernel, row[None], row[None])[0, 0])(x)
