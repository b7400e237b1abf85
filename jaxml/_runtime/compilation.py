"""How the library's functions become programs: few, keyed on what they compute, and bounded in number."""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar, cast

import jax
import numpy as np

from jaxml._runtime import compiler, functions
from jaxml._runtime.fingerprint import ByIdentity
from jaxml._runtime.functions import Function, Site, Trace, Watched
from jaxml._runtime.pytree import pytree, static
from jaxml._runtime.tracing import accelerator_path, in_own_trace, is_small, own_trace, to_host, under_transform

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

# Each program holds a few megabytes, and memory maps, of which Linux allows a process 65530.
_MOST_PROGRAMS = 160
# On arrays within both limits, optimising a program takes longer than running it.
_LIGHT_SIDE, _LIGHT_SIZE = 256, 2**15
_COPIED_BYTES = 2**18


class Recent:
    """A dictionary that forgets what has gone longest unused."""

    def __init__(self) -> None:
        self._entries: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Any:
        with self._lock:
            found = self._entries.pop(key, None)
            return None if found is None else self._entries.setdefault(key, found)

    def put(self, key: Hashable, value: T) -> T:
        with self._lock:
            self._entries[key] = value
            while len(self._entries) > _MOST_PROGRAMS:
                self._entries.popitem(last=False)
        return value


_programs, _sites = Recent(), Recent()
_mode = contextvars.ContextVar("mode", default="")


@contextlib.contextmanager
def _in_mode(mode: str) -> Iterator[None]:
    token = _mode.set(mode)
    try:
        yield
    finally:
        _mode.reset(token)


def without_waiting() -> contextlib.AbstractContextManager[None]:
    """For untraced calls on NumPy arrays, whose caller waits for the last. Each overlaps the one before."""
    return _in_mode("unwaited")


def compile_ahead(function: Callable[..., Any], *arguments: Any) -> None:
    """Have another core compile a `compiled` function for arguments like these, while the caller goes on."""
    if not under_transform(arguments):
        with _in_mode("ahead"):
            function(*arguments)


@pytree
class _Slot:
    """Stands for a user's function in a program's result."""

    index: int = static()


def _is_foreign(node: Any) -> bool:
    return isinstance(node, Function) and node.is_foreign


def _swap(tree: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    return jax.tree.map(lambda x: replace(x) if isinstance(x, kind) else x, tree, is_leaf=lambda x: isinstance(x, kind))


class _Call:
    """All of a call but its arrays. Calls compare equal, since the program was picked by their key already."""

    def __init__(self, function: Callable[..., Any], structure: Any, foreign: dict[int, Function]) -> None:
        self.function, self.structure, self.foreign = function, structure, foreign
        self.ledger: dict[Site, Trace | None] = {}

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Call)

    def run(self, leaves: list[Any], constants: list[list[Any]]) -> Any:
        leaves, shared = list(leaves), {"constants": constants, "ledger": ByIdentity(self.ledger)}
        for index, function in self.foreign.items():
            fields = function.others, function.structure, function.role
            leaves[index] = Watched(leaves[index], *fields, index=index, **shared)  # type: ignore[arg-type]
        with own_trace():
            return _swap(self.function(**self.structure.unflatten(leaves)), Watched, lambda each: _Slot(each.index))

    def retrace(self, sites: tuple[Site, ...]) -> Hashable:
        traces = {site: functions.trace(self.foreign[site.function], site) for site in sites}
        self.ledger = dict(traces)
        return tuple(each.key for each in traces.values())


class _Program:
    """One shape of one function. JAX takes compiler options only from the outermost call, so there are two forms."""

    def __init__(self, name: str, options: Callable[[], dict[str, Any]]) -> None:
        def run(call: _Call, leaves: list[Any], constants: list[list[Any]]) -> Any:
            return call.run(leaves, constants)

        run.__name__ = run.__qualname__ = name
        self._jit, self._options = functools.partial(jax.jit, run, static_argnums=0), options
        self.nested, self._asked = self._jit(), options()
        self._outermost = self._jit(compiler_options=self._asked)
        self._compiling: threading.Thread | None = None
        self._begun = False

    def begin(self, call: _Call, *arrays: Any) -> None:
        """Only XLA's part leaves this thread, since tracing depends on the thread's settings."""

        def compile_quietly(lowered: Any) -> None:
            with contextlib.suppress(Exception):  # The call will meet the fault again, and deal with it.
                lowered.compile()

        if not self._begun:
            compiling = threading.Thread(target=compile_quietly, args=(self._outermost.lower(call, *arrays),))
            compiling.start()
            self._begun, self._compiling = True, compiling

    def __call__(self, call: _Call, *arrays: Any) -> Any:
        if _mode.get() != "unwaited" and under_transform(arrays):
            return self.nested(call, *arrays)
        self._begun = True
        if self._compiling is not None:
            self._compiling.join()
        while True:
            try:
                return self._outermost(call, *arrays)
            except jax.errors.JaxRuntimeError as error:
                if compiler.learn_from(error) not in self._asked:
                    raise
                self._asked = self._options()
                self._outermost = self._jit(compiler_options=self._asked)


def _program_for(key: Hashable, call: _Call, leaves: list[Any], new: Callable[[], _Program]) -> _Program:
    """A user's function is traced again at each call, in the ways that the program was seen to call it."""
    if not call.foreign:
        return _programs.get(key) or _programs.put(key, new())
    if (sites := _sites.get(key)) is not None:
        try:
            if program := _programs.get((key, call.retrace(sites))):
                return program
        except Exception:  # These are another function's shapes. A fault of its own will show again below.
            pass
    program, call.ledger = new(), {}
    program.nested.trace(call, leaves, [])
    key = key, call.retrace(_sites.put(key, tuple(call.ledger)))
    closes_over = any(each and each.constants for each in call.ledger.values())
    return _programs.get(key) or _programs.put(key, new() if closes_over else program)


def _dispatch(function: Callable[..., Any], statics: dict[str, Any], arguments: Any, options: Any) -> Any:
    leaves, structure = jax.tree.flatten(arguments, is_leaf=_is_foreign)
    foreign = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, Function)}
    if (ahead := _mode.get() == "ahead") and foreign:
        return None  # A user's function would have to be traced again just to find its program.
    shapes = tuple((getattr(leaf, "shape", ()), getattr(leaf, "dtype", type(leaf))) for leaf in leaves)
    key: Any = (
        function,
        tuple(statics.items()),
        structure,
        shapes,
        jax.dtypes.canonicalize_dtype(float),
        accelerator_path(),
    )
    # JAX may read a NumPy array after returning. A small one is copied, and a large one waited for.
    must_wait = any(isinstance(leaf, np.ndarray) and leaf.nbytes > _COPIED_BYTES for leaf in leaves)
    leaves = [leaf.copy() if isinstance(leaf, np.ndarray) and not must_wait else leaf for leaf in leaves]
    leaves = [leaf.arrays if isinstance(leaf, Function) else leaf for leaf in leaves]
    call = _Call(functools.partial(function, **statics), structure, foreign)
    try:
        name = getattr(statics.get("function", function), "__name__", function.__name__)
        program = _program_for(key, call, leaves, lambda: _Program(name, functools.partial(options, shapes)))
        constants = [each.constants if each else [] for each in call.ledger.values()]
        result = (program.begin if ahead else program)(call, leaves, constants if any(constants) else [])
    finally:
        vars(call).clear()  # JAX keeps the first call of each program, which must not keep the user's objects.
    must_wait = must_wait or any(isinstance(each, np.ndarray) for each in jax.tree.leaves(constants))
    if must_wait and _mode.get() != "unwaited":
        jax.block_until_ready([leaf for leaf in jax.tree.leaves(result) if not isinstance(leaf, jax.core.Tracer)])
    return _swap(result, _Slot, lambda slot: foreign[slot.index]) if foreign else result


@dataclasses.dataclass(frozen=True)
class compiled:
    """`jax.jit` for the library. Any array may stand for an `Array`, so only the result keeps its type."""

    static_names: tuple[str, ...] = ()
    effort: compiler.Effort | None = None
    """By default it follows the size of the arrays. A loop of many steps deserves "normal" at any size."""
    any_order: bool = False
    """Whether its scatters add only integers."""
    portable: bool = False
    """Whether it is written against `namespace`, so that NumPy runs it on small arrays with no compilation."""

    def _options(self, shapes: tuple[tuple[Any, Any], ...]) -> dict[str, Any]:
        small = all(max(shape, default=0) <= _LIGHT_SIDE and np.prod(shape) <= _LIGHT_SIZE for shape, _ in shapes)
        return compiler.options(self.effort or ("light" if small else "normal"), self.any_order)

    def __call__(self, function: Callable[..., T]) -> Callable[..., T]:
        names = list(inspect.signature(function).parameters)

        @functools.wraps(function)
        def call(*positional: Any, **keywords: Any) -> T:
            if in_own_trace():
                return function(*positional, **keywords)
            arguments = dict(zip(names, positional, strict=False))
            if len(arguments) < len(positional) or not keywords.keys() <= set(names[len(positional) :]):
                inspect.signature(function).bind(*positional, **keywords)
            arguments |= keywords
            statics = {name: arguments.pop(name) for name in self.static_names if name in arguments}
            if self.portable and is_small(arguments):
                return in_numpy(functools.partial(function, **statics), **arguments)
            return _dispatch(function, statics, arguments, self._options)

        return call


def public(function: F) -> F:
    """A pure function of arrays, compiled, with its signature kept for type checkers."""
    return cast(F, compiled()(function))


def in_numpy(function: Callable[..., T], *positional: Any, **keywords: Any) -> T:
    """Run a function that is written against `namespace`. Floats keep the type that JAX would give them."""
    positional, keywords = to_host((positional, keywords))
    floats = [
        leaf.dtype for leaf in jax.tree.leaves((positional, keywords)) if np.ndim(leaf) and leaf.dtype.kind == "f"
    ]
    dtype = jax.dtypes.canonicalize_dtype(np.result_type(*floats) if floats else float)
    with np.errstate(all="ignore"):
        result = function(*positional, **keywords)
        return jax.tree.map(lambda x: np.asarray(x, dtype if np.result_type(x).kind == "f" else None), result)
