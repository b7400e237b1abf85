"""How private functions are compiled, and what every layer needs to know about tracing."""

import functools
import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax

T = TypeVar("T")

_nothing = jax.jit(lambda: 0)


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def under_transform(*trees: Any) -> bool:
    """Whether results computed from `trees` are tracers. Inside `jit` they are, even from constants."""
    return is_traced(trees) or is_traced(_nothing())


def _is_open(option: str, value: Any) -> bool:
    """XLA's options come and go between versions, and one that the user has set stands."""
    if option in os.environ.get("XLA_FLAGS", ""):
        return False
    try:
        jax.jit(lambda: 0).lower().compile({option: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True


@functools.cache
def _cpu_options() -> dict[str, Any]:
    """On a CPU these halve the time to compile, and the matrix products that fill a run are not XLA's code."""
    wanted = {"xla_backend_optimization_level": 1, "xla_cpu_use_fusion_emitters": False}
    if jax.default_backend() != "cpu":
        return {}
    return {option: value for option, value in wanted.items() if _is_open(option, value)}


class Compiled(Generic[T]):
    """A jitted function. JAX takes compiler options only from the outermost call, so there are two forms."""

    def __init__(self, function: Callable[..., T], static_names: tuple[str, ...], light: bool) -> None:
        functools.update_wrapper(self, function)
        self._jit = functools.partial(jax.jit, function, static_argnames=static_names)
        self._nested, self._light = self._jit(), light

    @functools.cached_property
    def _outermost(self) -> Callable[..., T]:
        options = dict(_cpu_options())
        if self._light and "xla_backend_optimization_level" in options:
            options["xla_backend_optimization_level"] = 0
        return self._jit(compiler_options=options)

    def __call__(self, *arguments: Any, **keywords: Any) -> T:
        return (self._nested if under_transform(arguments, keywords) else self._outermost)(*arguments, **keywords)


def compiled(*static_names: str, light: bool = False) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """`jax.jit` for private functions. Any array may stand for an `Array`, so only the result keeps its type.

    A `light` function does so little elementwise work that optimising it would cost more than it saves.
    """
    return lambda function: Compiled(function, static_names, light)
