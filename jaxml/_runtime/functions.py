"""Users' functions as pytrees, and what they compute at the moment of a call."""

import dataclasses
import functools
import types
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxml._runtime import fingerprint
from jaxml._runtime.fingerprint import ByIdentity as _ByIdentity
from jaxml._runtime.pytree import pytree, static
from jaxml._runtime.tracing import own_trace


@pytree
class Function:
    """Any callable as a pytree: its arrays are leaves and all else is static.

    Plain functions, partials and Equinox modules can then cross `jit`.
    """

    arrays: list[Any]
    others: tuple[Any, ...] = static()
    structure: Any = static()
    role: str = static(default="A function")
    """The argument that it was passed as."""

    @staticmethod
    def of(function: Callable[..., Any], role: str) -> "Function":
        if isinstance(function, Function):
            return function
        if not callable(function):
            raise TypeError(f"{role} must be a function, got {function!r}.")
        parts: Any = (function, (), {})
        if type(function) is functools.partial:
            parts = (function.func, function.args, function.keywords)
        leaves, structure = jax.tree.flatten(parts)
        arrays = [leaf.copy() if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
        arrays = [leaf if isinstance(leaf, jax.Array | np.ndarray) else None for leaf in arrays]
        others = [fingerprint.hashable(leaf) if a is None else None for leaf, a in zip(leaves, arrays, strict=True)]
        return Function(arrays, tuple(others), structure, role)

    def _parts(self) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
        others = [other.value if isinstance(other, _ByIdentity) else other for other in self.others]
        leaves = [other if a is None else a for a, other in zip(self.arrays, others, strict=True)]
        return jax.tree.unflatten(self.structure, leaves)

    def __call__(self, *inputs: Any) -> Any:
        function, args, keywords = self._parts()
        try:
            with jax.default_matmul_precision("highest"):
                return function(*args, *inputs, **keywords)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise TypeError(
                f"{self.role} must be written in JAX, with no NumPy call or Python branch on its input, "
                f"and {self.name} is not. Rewrite it with jax.numpy, or apply it to the data beforehand."
            ) from error

    def is_exactly(self, function: Callable[..., Any]) -> bool:
        own, args, keywords = self._parts()
        return own is function and not args and not keywords

    @property
    def is_foreign(self) -> bool:
        """Whether it may compute something else tomorrow. The library's own functions cannot."""
        first, *rest = self.others or (None,)
        ours = isinstance(first, types.FunctionType) and (first.__module__ or "").startswith("jaxml.")
        return not (
            ours and "<" not in first.__qualname__ and all(isinstance(each, int | float | None) for each in rest)
        )

    @property
    def name(self) -> str:
        function = self._parts()[0]
        function = getattr(function, "func", function)
        return getattr(function, "__name__", type(function).__name__)


class Site(NamedTuple):
    """One way in which a program calls one of its functions."""

    function: int
    structure: Any
    inputs: tuple[tuple[Any, ...], ...]
    """The shape, type and weakness of each."""


class Trace(NamedTuple):
    jaxpr: Any
    constants: list[Any]
    """The arrays that the function closes over."""
    output: Any
    key: Hashable


def trace(function: Function, site: Site) -> Trace:
    """What `function` computes there now."""

    def call(arrays: Any, inputs: Any) -> Any:
        with own_trace():
            return dataclasses.replace(function, arrays=arrays)(*inputs)

    inputs = [jax.ShapeDtypeStruct(shape, dtype, weak_type=weak) for shape, dtype, weak in site.inputs]
    arrays = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), function.arrays)
    closed, output = jax.make_jaxpr(call, return_shape=True)(arrays, site.structure.unflatten(inputs))
    output = jax.tree.structure(output)
    return Trace(closed.jaxpr, list(closed.consts), output, (site, output, fingerprint.of_jaxpr(closed.jaxpr)))


@pytree
class Watched(Function):
    """A function inside a program's trace. It notes its calls, and takes what it closes over from the program."""

    constants: list[list[Any]] = dataclasses.field(kw_only=True)
    index: int = dataclasses.field(kw_only=True, metadata={"static": True})
    ledger: _ByIdentity = dataclasses.field(kw_only=True, metadata={"static": True})
    """Maps each site to its trace, or to None if it is newly seen."""

    def __call__(self, *inputs: Any) -> Any:
        leaves, structure = jax.tree.flatten(inputs)
        site = Site(self.index, structure, tuple((t.shape, t.dtype, t.weak_type) for t in map(jax.typeof, leaves)))
        known = self.ledger.value.setdefault(site, None)
        if known is None or not known.jaxpr.constvars:
            return super().__call__(*inputs)
        constants = self.constants[list(self.ledger.value).index(site)]
        return known.output.unflatten(
            jax.core.eval_jaxpr(known.jaxpr, constants, *jax.tree.leaves(self.arrays), *leaves)
        )
