"""`jax.jit` for the library's cores: with its compiler options, and safe for a call that holds a user's function."""

import dataclasses
import functools
import hashlib
import inspect
import re
from collections.abc import Callable, Hashable, Iterator
from typing import Generic, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Literal

from jaxml._runtime import compiler, devices, versions
from jaxml._runtime.functions import Function, holds_user_code
from jaxml._runtime.tracing import accelerator_path, broadcasting, is_traced, native, under_transform
from jaxml._runtime.types import AnyArray

T = TypeVar("T")
P = ParamSpec("P")

_SMALL_NUMBERS = 2**15
_COPIED_BYTES = 2**18


_Held = dict[Hashable, tuple["Core[list[jax.Array]]", list[AnyArray], jax.tree_util.PyTreeDef]]


class Core(Generic[T]):
    """A jitted function. Type checkers see only the result's type, since NumPy may stand in for an `Array`."""

    def __init__(
        self, function: Callable[..., T], static: tuple[str, ...] = (), any_order: bool = False, key: Hashable = None
    ) -> None:
        """Cores with an equal `key` share their programs."""
        self._function, self._static, self._any_order, self._key = function, static, any_order, key or function
        functools.update_wrapper(self, function)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Core) and self._key == other._key

    def __call__(self, *positional: object, **keywords: object) -> T:
        return self._call({}, *positional, **keywords)

    def for_a_loop(self) -> Callable[..., T]:
        """The same, but it traces a user's function once for each shape, and ignores later changes to its closure."""
        return functools.partial(self._call, {})

    def _call(self, held: _Held, *positional: object, **keywords: object) -> T:
        leaves, structure = jax.tree.flatten((positional, keywords))
        # JAX may read a NumPy array after the call has returned, so a small one is copied and a large one waited for.
        large = any(isinstance(leaf, np.ndarray) and leaf.nbytes > _COPIED_BYTES for leaf in leaves)
        leaves = [native(leaf if large else leaf.copy()) if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
        positional, keywords = jax.tree.unflatten(structure, leaves)
        if holds_user_code(positional, keywords):
            return self._traced_afresh(held, inspect.signature(self._function).bind(*positional, **keywords).arguments)
        case = accelerator_path(), *(getattr(leaf, "shape", None) for leaf in leaves)
        if under_transform(leaves):  # JAX takes compiler options only from the outermost `jit`.
            return _jitted(self, (), case)(*positional, **keywords)
        small = devices.platform() != "cpu" and all(getattr(leaf, "size", 1) <= _SMALL_NUMBERS for leaf in leaves)
        result = _jitted(self, compiler.options(small, self._any_order), case)(*positional, **keywords)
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
            held[signature] = Core(run, key=_key(jaxpr, run, inputs)), list(jaxpr.consts), jax.tree.structure(output)
        replay, constants, output = held[signature]
        return jax.tree.unflatten(output, replay([*constants, *leaves]))


def _inner_arrays(jaxpr: ClosedJaxpr) -> Iterator[AnyArray]:
    """The arrays that are part of a trace and not its inputs, such as those that a user's own `jit` closes over."""
    for equation in jaxpr.eqns:
        yield from (each.val for each in equation.invars if isinstance(each, Literal) and np.ndim(each.val))
        for inner in jax.tree.leaves(equation.params):
            if hasattr(inner, "eqns"):
                yield from getattr(inner, "consts", ())
                yield from _inner_arrays(inner)


def _key(jaxpr: ClosedJaxpr, run: Callable[..., object], inputs: list[AnyArray]) -> Hashable:
    """Equal for traces that compute the same. It is None if the program calls Python, which its text cannot show."""
    text = jax.jit(run, keep_unused=True).lower(inputs).as_text()  # It must show which inputs are read.
    if re.search("callback|is_host_transfer", text):
        return None
    # The text may leave these out. JAX's arrays never change, and a cached program keeps its own alive.
    arrays = _inner_arrays(jaxpr)
    return text, *(
        id(x) if isinstance(x, jax.Array) else hashlib.sha1(np.asarray(x).tobytes()).digest() for x in arrays
    )


@functools.lru_cache(maxsize=1024)
def _jitted(core: Core[T], options: compiler.Options, case: Hashable) -> Callable[..., T]:
    """One `jax.jit` for each `case` of shapes, so that old programs can be let go.

    JAX would keep them all. Each holds some 25 memory maps, and a Linux process dies at 65,530.
    """
    return jax.jit(broadcasting()(core._function), static_argnames=core._static, compiler_options=dict(options))


def jit(*static: str, any_order: bool = False) -> Callable[[Callable[..., T]], Core[T]]:
    """`static` names arguments. With `any_order`, the function's scatters add only integers, so a GPU may race them."""
    return lambda function: Core(function, static, any_order)


def jitted(function: Callable[P, T]) -> Callable[P, T]:
    """For a public function of arrays, whose signature type checkers and documentation must see."""
    core = jit()(function)
    return functools.wraps(function)(lambda *positional, **keywords: core(*positional, **keywords))


def without_closure(function: Function, result: AnyArray, *examples: jax.ShapeDtypeStruct) -> Function:
    """The same encoder or kernel, with any tracers that it closes over as leaves, so that it can leave a `jit`.

    There are none unless a `result` that it went into is traced. It is traced on inputs like `examples`, and the
    trace is then mapped over blocks of that many rows.
    """

    def call(arrays: list[AnyArray | None], inputs: list[Array]) -> Array:
        with broadcasting():
            return dataclasses.replace(function, arrays=arrays)(*inputs)

    if not is_traced(result) or not is_traced((jaxpr := jax.make_jaxpr(call)(function.arrays, list(examples))).consts):
        return function
    replay = _Replay(versions.taking_constants(jaxpr), examples, function.name)
    return Function.of(functools.partial(replay, [*jaxpr.consts, *jax.tree.leaves(function.arrays)]), function.role)


class _Replay:
    """The trace of a function whose result has one leading axis for the rows of each input."""

    def __init__(
        self, run: Callable[[list[Array]], list[Array]], examples: tuple[jax.ShapeDtypeStruct, ...], name: str
    ):
        self._run, self._examples, self.__name__ = run, examples, name

    def __call__(self, bound: list[Array], *inputs: Array) -> Array:
        # Each level of the recursion cuts one input into blocks, and binds it.
        if (axis := len(self._examples) - len(inputs)) == len(self._examples):
            return self._run(bound)[0]
        rows, like = inputs[0], self._examples[axis]
        blocks = jnp.resize(rows, (-(-len(rows) // like.shape[0]), *like.shape)).astype(like.dtype)
        found = jax.vmap(lambda block: self([*bound, block], *inputs[1:]), out_axes=axis)(blocks)
        joined = jax.lax.collapse(found, axis, axis + 2)
        return jax.lax.slice_in_dim(joined, 0, len(rows), axis=axis)
