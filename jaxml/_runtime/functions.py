"""Functions as pytrees, and telling the library's own from those that a user supplies."""

import functools
import sys
from collections.abc import Callable, Hashable

import jax
import numpy as np
from jax import Array

from jaxml._runtime.pytree import pytree, static
from jaxml._runtime.types import AnyArray


class _ByIdentity:
    """Lets an unhashable value be static."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.value is self.value


def _hashable(value: object) -> Hashable:
    try:
        hash(value)
    except TypeError:
        return _ByIdentity(value)
    return value


def is_built_in(value: object) -> bool:
    """Whether it is a function or class of the library. Names alone would not tell: `functools.wraps` copies them."""
    module, name = getattr(value, "__module__", None) or "", getattr(value, "__qualname__", "")
    return module.startswith("jaxml.") and getattr(sys.modules.get(module), name, None) is value


def holds_user_code(*trees: object) -> bool:
    """Whether any node says that it is `user_supplied`, and so may compute something else at the next call."""

    def is_users(node: object) -> bool:
        return getattr(node, "user_supplied", False) is True

    return any(map(is_users, jax.tree.leaves(trees, is_leaf=is_users)))


@pytree
class Function:
    """Any callable as a pytree: its arrays are leaves and all else is static.

    Plain functions, partials and Equinox modules can then cross `jit`.
    """

    arrays: list[AnyArray | None]
    others: tuple[Hashable, ...] = static()
    structure: jax.tree_util.PyTreeDef = static()
    role: str = static(default="A function")
    """The argument that it was passed as, for error messages."""

    @staticmethod
    def of(function: Callable[..., object], role: str) -> "Function":
        if isinstance(function, Function):
            return function
        if not callable(function):
            raise TypeError(f"{role} must be a function, got {function!r}.")
        parts: tuple[object, tuple[object, ...], dict[str, object]] = (function, (), {})
        if type(function) is functools.partial:
            parts = (function.func, function.args, function.keywords)
        leaves, structure = jax.tree.flatten(parts)
        arrays = [leaf.copy() if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
        arrays = [leaf if isinstance(leaf, jax.Array | np.ndarray) else None for leaf in arrays]
        others = [_hashable(leaf) if a is None else None for leaf, a in zip(leaves, arrays, strict=True)]
        return Function(arrays, tuple(others), structure, role)

    def parts(self) -> tuple[Callable[..., Array], tuple[object, ...], dict[str, object]]:
        others = [other.value if isinstance(other, _ByIdentity) else other for other in self.others]
        leaves = [other if a is None else a for a, other in zip(self.arrays, others, strict=True)]
        return jax.tree.unflatten(self.structure, leaves)

    def __call__(self, *inputs: object) -> Array:
        function, args, keywords = self.parts()
        try:
            with jax.default_matmul_precision("highest"):
                return function(*args, *inputs, **keywords)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise TypeError(
                f"{self.role} must be written in JAX, with no NumPy call or Python branch on its input, "
                f"and {self.name} is not. Rewrite it with jax.numpy, or apply it to the data beforehand."
            ) from error

    @property
    def user_supplied(self) -> bool:
        """False only for a function of the library with nothing but numbers and arrays bound to it."""
        first, *rest = self.others or (None,)
        # Besides its leaves, such a tree has three nodes: the whole, the arguments and the keywords.
        flat = self.structure.num_nodes == self.structure.num_leaves + 3
        return not (flat and is_built_in(first) and all(isinstance(each, int | float | None) for each in rest))

    @property
    def name(self) -> str:
        function = self.parts()[0]
        function = getattr(function, "func", function)
        name = getattr(function, "__name__", None)  # Equinox's wrappers of a module put a placeholder here.
        return name if isinstance(name, str) else type(function).__name__


def is_exactly(wrapped: Callable[..., object], function: Callable[..., object]) -> bool:
    """Whether `wrapped` is that function, with nothing bound to it."""
    own, args, keywords = Function.of(wrapped, "function").parts()
    return own is function and not args and not keywords
