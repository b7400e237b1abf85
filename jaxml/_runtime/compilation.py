"""How a call to one of the library's functions becomes a compiled program. docs/programs.md tells the whole story."""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Generic, NamedTuple, ParamSpec, TypeVar

import jax
import numpy as np

from jaxml._runtime import compiler, fingerprint, versions
from jaxml._runtime.functions import holds_user_code
from jaxml._runtime.tracing import accelerator_path, in_own_trace, is_small, own_trace, to_host, under_transform
from jaxml._runtime.types import AnyArray

T = TypeVar("T")
P = ParamSpec("P")

# Each program holds a few megabytes, and memory maps, of which Linux allows a process 65530.
_MOST_PROGRAMS = 160
# On arrays within both limits, optimising a program takes longer than running it.
_LIGHT_SIDE, _LIGHT_SIZE = 256, 2**15
_COPIED_BYTES = 2**18


class _Program(Generic[T]):
    """A jitted function of one list of arrays.

    JAX takes compiler options only from the outermost `jit`, so a call under a transformation goes without them.
    """

    def __init__(self, run: Callable[[list[AnyArray]], T], name: str, options: Callable[[], compiler.Options]) -> None:
        run.__name__ = run.__qualname__ = name
        self._run, self._options, self.nested = run, options, jax.jit(run)

    @functools.cached_property
    def outermost(self) -> jax.stages.Wrapped:
        return jax.jit(self._run, compiler_options=self._options())

    def __call__(self, arrays: list[AnyArray]) -> T:
        return (self.nested if under_transform(arrays) else self.outermost)(arrays)


class _Trace(NamedTuple):
    """What a call that holds a user's function was seen to compute."""

    program: _Program
    constants: list[AnyArray]
    """The arrays that it closed over. They are the program's first inputs, so new values need no new program."""
    output: jax.tree_util.PyTreeDef


Traces = dict[Hashable, _Trace]

_programs: collections.OrderedDict[Hashable, _Program] = collections.OrderedDict()
_traces: contextvars.ContextVar[Traces | None] = contextvars.ContextVar("traces", default=None)
_waiting = contextvars.ContextVar("waiting", default=True)


@contextlib.contextmanager
def reusing_traces(traces: Traces | None = None) -> Iterator[None]:
    """Within this, repeated calls trace a user's function only once.

    Changes to what the function closes over are ignored meanwhile. A callback's own calls to the library must see them,
    so a loop that calls back makes one dictionary `traces`, and enters this around each of its own turns.
    """
    token = _traces.set(next((each for each in (traces, _traces.get()) if each is not None), {}))
    try:
        yield
    finally:
        _traces.reset(token)


@contextlib.contextmanager
def without_waiting() -> Iterator[None]:
    """For a loop over NumPy blocks that waits for the last result itself, so that each call overlaps the one before."""
    token = _waiting.set(False)
    try:
        yield
    finally:
        _waiting.reset(token)


def _cached(key: Hashable, program: Callable[[], _Program]) -> _Program:
    """The program kept under `key`, or a new one. Those that have gone longest unused are dropped."""
    _programs[key] = found = _programs.pop(key, None) or program()
    while len(_programs) > _MOST_PROGRAMS:
        _programs.popitem(last=False)
    return found


def _trace(run: Callable[[list[AnyArray]], T], arrays: list[AnyArray], compile: Callable[..., _Program]) -> _Trace:
    """Trace the whole call, and reuse an earlier program only if the two traces prove that it is the same."""
    jaxpr, output = jax.make_jaxpr(run, return_shape=True)(arrays)
    constants, evaluate = list(jaxpr.consts), versions.taking_constants(jaxpr)
    key = fingerprint.of_jaxpr(jaxpr, may_be_differentiated=under_transform(arrays, constants))
    program = compile(evaluate) if key is None else _cached(key, lambda: compile(evaluate))
    return _Trace(program, constants, jax.tree.structure(output))


def _is_large_numpy(leaf: object) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.nbytes > _COPIED_BYTES


def _run(program: _Program[T], arrays: list[AnyArray]) -> T:
    """JAX may read a NumPy array after the call has returned, so a small one is copied and a large one waited for."""
    if not any(map(_is_large_numpy, arrays)):
        return program([leaf.copy() if isinstance(leaf, np.ndarray) else leaf for leaf in arrays])
    result = program(arrays)
    if _waiting.get():
        jax.block_until_ready([leaf for leaf in jax.tree.leaves(result) if not isinstance(leaf, jax.core.Tracer)])
    return result


@dataclasses.dataclass(frozen=True)
class compiled:
    """`jax.jit` for the library. Type checkers see only the result's type, since NumPy may stand in for an `Array`."""

    static_names: tuple[str, ...] = ()
    effort: compiler.Effort | None = None
    """How hard XLA optimises. By default it follows the size of the arrays, but a long loop deserves "normal"."""
    any_order: bool = False
    """Whether its scatters add only integers, whose sum does not depend on the order."""
    portable: bool = False
    """Whether it is written against `namespace`, so that NumPy runs it on small arrays with no compilation."""

    def __call__(self, function: Callable[..., T]) -> Callable[..., T]:
        names = list(inspect.signature(function).parameters)

        @functools.wraps(function)
        def call(*positional: object, **keywords: object) -> T:
            if in_own_trace():
                return function(*positional, **keywords)
            arguments = dict(zip(names, positional, strict=False))
            if len(arguments) < len(positional) or not keywords.keys() <= set(names[len(positional) :]):
                inspect.signature(function).bind(*positional, **keywords)  # This raises Python's own TypeError.
            arguments |= keywords
            statics = {name: arguments.pop(name) for name in self.static_names if name in arguments}
            if self.portable and is_small(arguments):
                return in_numpy(functools.partial(function, **statics), **arguments)
            return self._dispatch(function, statics, arguments)

        return call

    def _dispatch(self, function: Callable[..., T], statics: dict[str, object], arguments: dict[str, object]) -> T:
        arrays, structure = jax.tree.flatten(arguments)
        shapes = tuple(getattr(leaf, "shape", ()) for leaf in arrays)
        types = tuple(getattr(leaf, "dtype", type(leaf)) for leaf in arrays)
        context = jax.dtypes.canonicalize_dtype(float), accelerator_path()
        key: tuple[object, ...] = function, tuple(statics.items()), structure, shapes, types, context

        def run(arrays: list[AnyArray]) -> T:
            with own_trace():
                return function(**statics, **jax.tree.unflatten(structure, arrays))

        def compile(run: Callable[[list[AnyArray]], T]) -> _Program:
            # A pass over blocks is named, in logs, after the function that it applies.
            name = getattr(statics.get("function", function), "__name__", function.__name__)
            return _Program(run, name, functools.partial(self._options, shapes))

        # A hit in the cache implies that the call holds no user code, so the search for any can be skipped.
        if key in _programs or not holds_user_code(statics, arguments):
            return _run(_cached(key, lambda: compile(run)), arrays)
        if (traces := _traces.get()) is None or under_transform(arrays):
            traces = {}
        if key not in traces:
            traces[key] = _trace(run, arrays, compile)
        program, constants, output = traces[key]
        return jax.tree.unflatten(output, _run(program, [*constants, *arrays]))

    def _options(self, shapes: tuple[tuple[int, ...], ...]) -> compiler.Options:
        small = all(max(shape, default=0) <= _LIGHT_SIDE and math.prod(shape) <= _LIGHT_SIZE for shape in shapes)
        return compiler.options(self.effort or ("light" if small else "normal"), self.any_order)


def jitted(function: Callable[P, T]) -> Callable[P, T]:
    """A pure function of arrays, compiled, with its signature kept for type checkers."""
    return compiled()(function)


def in_numpy(function: Callable[..., T], *positional: object, **keywords: object) -> T:
    """Run a function that is written against `namespace`. Floats keep the type that JAX would give them."""
    positional, keywords = to_host((positional, keywords))
    floats = [
        leaf.dtype for leaf in jax.tree.leaves((positional, keywords)) if np.ndim(leaf) and leaf.dtype.kind == "f"
    ]
    dtype = jax.dtypes.canonicalize_dtype(np.result_type(*floats) if floats else float)
    with np.errstate(all="ignore"):
        result = function(*positional, **keywords)
        return jax.tree.map(lambda x: np.asarray(x, dtype if np.result_type(x).kind == "f" else None), result)
