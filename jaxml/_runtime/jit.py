"""`jax.jit` for the library's cores: with its compiler options, and safe for a call that holds a user's function."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Hashable
from typing import Generic, ParamSpec, TypeVar

import jax
import numpy as np

from jaxml._runtime import compiler, devices, versions
from jaxml._runtime.functions import holds_user_code
from jaxml._runtime.tracing import accelerator_path, broadcasting, under_transform
from jaxml._runtime.types import AnyArray

T = TypeVar("T")
P = ParamSpec("P")

_SMALL_NUMBERS = 2**15
_COPIED_BYTES = 2**18


@dataclasses.dataclass(frozen=True)
class _Trace:
    """What a call was seen to compute. Traces with equal keys share a program."""

    run: Callable[[list[jax.Array]], list[jax.Array]] = dataclasses.field(compare=False)
    key: Hashable


_Held = dict[Hashable, tuple[_Trace, list[AnyArray], jax.tree_util.PyTreeDef]]


class Core(Generic[T]):
    """A jitted function. Type checkers see only the result's type, since NumPy may stand in for an `Array`."""

    def __init__(self, function: Callable[..., T], static: tuple[str, ...], any_order: bool) -> None:
        self._function, self._static, self._any_order = function, static, any_order
        self._jitted = functools.cache(self._jit)
        functools.update_wrapper(self, function)

    def _jit(self, on_accelerator: bool, options: compiler.Options) -> Callable[..., T]:
        """A core may branch on `accelerator_path`, so each value of that has a `jax.jit` of its own."""
        return jax.jit(broadcasting()(self._function), static_argnames=self._static, compiler_options=dict(options))

    def __call__(self, *positional: object, **keywords: object) -> T:
        return self._call({}, *positional, **keywords)

    def for_a_loop(self) -> Callable[..., T]:
        """The same, but it traces a user's function once for each shape, and ignores later changes to its closure."""
        return functools.partial(self._call, {})

    def _call(self, held: _Held, *positional: object, **keywords: object) -> T:
        if holds_user_code(positional, keywords):
            return self._traced_afresh(held, inspect.signature(self._function).bind(*positional, **keywords).arguments)
        # JAX may read a NumPy array after the call has returned, so a small one is copied and a large one waited for.
        leaves, structure = jax.tree.flatten((positional, keywords))
        large = any(isinstance(leaf, np.ndarray) and leaf.nbytes > _COPIED_BYTES for leaf in leaves)
        leaves = [leaf.copy() if isinstance(leaf, np.ndarray) and not large else leaf for leaf in leaves]
        positional, keywords = jax.tree.unflatten(structure, leaves)
        if under_transform(leaves):  # JAX takes compiler options only from the outermost `jit`.
            return self._jitted(accelerator_path(), ())(*positional, **keywords)
        small = devices.platform() != "cpu" and all(getattr(leaf, "size", 1) <= _SMALL_NUMBERS for leaf in leaves)
        result = self._jitted(accelerator_path(), compiler.options(small, self._any_order))(*positional, **keywords)
        return jax.block_until_ready(result) if large else result

    def _traced_afresh(self, held: _Held, arguments: dict[str, object]) -> T:
        """`jax.jit` knows a function by its identity, so after a change to its closure it would run a stale program.

        A user's function is therefore traced at every call, and the lowered program is the key. The arrays that it
        closes over become inputs, so new weights need no new program.
        """
        statics = {name: arguments.pop(name) for name in self._static if name in arguments}
        leaves, structure = jax.tree.flatten(arguments)
        signature = *statics.values(), structure, *map(jax.typeof, leaves)
        if signature not in held:
            # JAX's caches see only the leaves, and so do not keep the user's function alive.
            function = broadcasting()(lambda leaves: self._function(**statics, **jax.tree.unflatten(structure, leaves)))
            jaxpr, output = jax.make_jaxpr(function, return_shape=True)(leaves)
            run, inputs = versions.taking_constants(jaxpr), [*jaxpr.consts, *leaves]
            if under_transform(inputs):  # Lowering drops the rules of custom derivatives, which may yet be needed.
                return jax.tree.unflatten(jax.tree.structure(output), jax.jit(run)(inputs))
            text = jax.jit(run).lower(inputs).as_text()
            key = object() if re.search("callback|is_host_transfer", text) else text  # It only points to Python code.
            held[signature] = _Trace(run, key), list(jaxpr.consts), jax.tree.structure(output)
        trace, constants, output = held[signature]
        return jax.tree.unflatten(output, _program(trace)([*constants, *leaves]))


def jit(*static: str, any_order: bool = False) -> Callable[[Callable[..., T]], Core[T]]:
    """`static` names arguments. With `any_order`, the function's scatters add only integers, so a GPU may race them."""
    return lambda function: Core(function, static, any_order)


def jitted(function: Callable[P, T]) -> Callable[P, T]:
    """For a public function of arrays, whose signature type checkers and documentation must see."""
    core = jit()(function)
    return functools.wraps(function)(lambda *positional, **keywords: core(*positional, **keywords))


@functools.lru_cache(maxsize=128)  # Bounded, since a closure that holds a changing number is a new program each time.
def _program(trace: _Trace) -> Core[list[jax.Array]]:
    return Core(trace.run, (), False)
