"""The form in which objects are stored, in files and pickles alike: a tree of named kinds, and its tensors.

The names of kinds and fields are the format of docs/file-format.md, so classes are free to move and to change.
"""

import copyreg
import dataclasses
import functools
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from jaxml import losses, regularizers
from jaxml._model.features import Chain, Hubs, KernelColumns, Normalize, Shift, SideBySide, Standardize
from jaxml._model.forest import Forest
from jaxml._model.kernel import BuiltInKernel
from jaxml._model.local_metric import LocalMetric
from jaxml._model.metric import Metric
from jaxml._model.result import Fit
from jaxml._runtime.functions import Function

T = TypeVar("T")
Node = dict[str, Any]

VERSIONS = ("1", "2", "3", "4")
# What an older version means by leaving a field out.
_ADDED_FIELDS = {"mean_weight": 1.0, "documents": None, "names": None, "extremes": None, "v_origin": None}
_FUNCTIONS = {
    f"{prefix}.{name}": getattr(module, name)
    for prefix, module in (("losses", losses), ("regularizers", regularizers))
    for name in module.__all__
}


class _Kind(NamedTuple):
    name: str
    fields: tuple[str, ...]
    parts: Callable[[Any], tuple[object, ...]]
    build: Callable[..., object]


_KINDS: dict[type, _Kind] = {}


def register(
    cls: type[T], name: str, fields: str, parts: Callable[[T], tuple[object, ...]], build: Callable[..., T]
) -> None:
    """Store `cls` as the kind `name`. `parts` gives the values of `fields`, and `build` takes them."""
    _KINDS[cls] = _Kind(name, tuple(fields.split()), parts, build)
    copyreg.pickle(cls, _pickled)


def kind(name: str, fields: str = "") -> Callable[[type[T]], type[T]]:
    """For a dataclass or a named tuple. `fields` are the stored names of those that it adds to its base, in order."""

    def registered(cls: Any) -> Any:
        own = cls._fields if issubclass(cls, tuple) else [field.name for field in dataclasses.fields(cls)]
        inherited = _KINDS[cls.__base__].fields if cls.__base__ in _KINDS else ()
        register(
            cls,
            name,
            " ".join([*inherited, fields]),
            lambda value: tuple(getattr(value, field) for field in own),
            lambda *parts: cls(**dict(zip(own, parts, strict=True))),
        )
        return cls

    return registered


class Writer:
    """Takes an object apart. What is of no known kind goes into `tensors` as it is, for pickle to deal with."""

    def __init__(self) -> None:
        self.tensors: dict[str, Any] = {}

    def node(self, value: object, name: str, owner: object = None) -> object:
        if isinstance(value, Function):
            return self.function(value, name, owner)
        if found := _KINDS.get(type(value)):
            return {"type": found.name} | self._fields(
                dict(zip(found.fields, found.parts(value), strict=True)), name, value
            )
        if isinstance(value, dict) and isinstance(owner, BuiltInKernel | Function):
            return {"type": "parameters"} | self._fields(value, name, None)
        if type(value) is tuple:
            return [self.node(each, f"{name}.{index}") for index, each in enumerate(value)]
        if value is None or type(value) in (str, int, float, bool):
            return value
        self.tensors[name] = self.tensor(value, name)
        return {"type": "tensor", "name": name}

    def _fields(self, parts: dict[str, object], name: str, owner: object) -> Node:
        return {field: self.node(part, f"{name}.{field}", owner) for field, part in parts.items()}

    def tensor(self, value: object, name: str) -> object:
        return value

    def function(self, value: Function, name: str, owner: object) -> Node:
        function, arguments, keywords = value.parts()
        known = [public for public, each in _FUNCTIONS.items() if each is function]
        if value.user_supplied or not known or value.role not in ("loss", "regularizer"):
            return {"type": "external", "name": value.name} | self.external(value, name, owner)
        bound = self._fields({"arguments": arguments, "parameters": keywords}, name, value)
        return {"type": "function", "role": value.role, "name": known[0]} | bound

    def external(self, value: Function, name: str, owner: object) -> Node:
        function, arguments, keywords = value.parts()
        self.tensors[name] = functools.partial(function, *arguments, **keywords) if arguments or keywords else function
        return {"role": value.role, "held": name}


class Reader:
    """Puts together what a `Writer` took apart."""

    def __init__(self, tensors: dict[str, Any]) -> None:
        self.tensors = tensors

    def value(self, node: object) -> Any:
        if isinstance(node, list):
            return tuple(map(self.value, node))
        if not isinstance(node, dict):
            return node
        match node["type"]:
            case "tensor":
                return self.tensor(node["name"])
            case "external":
                return self.external(node)
            case "parameters":
                return {key: self.value(each) for key, each in node.items() if key != "type"}
            case "function":
                arguments, keywords = self.value([node["arguments"], node["parameters"]])
                return Function.of(functools.partial(_FUNCTIONS[node["name"]], *arguments, **keywords), node["role"])
        found = {each.name: each for each in _KINDS.values()}[node["type"]]
        return found.build(*(self.value((_ADDED_FIELDS | node)[field]) for field in found.fields))

    def tensor(self, name: str) -> object:
        return self.tensors[name]

    def external(self, node: Node) -> object:
        return Function.of(self.tensors[node["held"]], node["role"])


def _pickled(value: object) -> tuple[Callable[..., Any], tuple[object, ...]]:
    writer = Writer()
    return unpickle, (VERSIONS[-1], writer.node(value, "value"), writer.tensors)


# Pickles name this module and the next two functions, so they can never move.
def unpickle(version: str, structure: Node, tensors: dict[str, object]) -> object:
    if version not in VERSIONS:
        raise ValueError(
            f"This pickle has format version {version}, which is newer than this jaxml: upgrade jaxml-metric."
        )
    return Reader(tensors).value(structure)


def blank(public_name: str) -> object:
    """An object of the class with that name, for pickle to fill."""
    return object.__new__(pkgutil.resolve_name(public_name))


kind("metric", "features weights threshold input_shape documents names")(Metric)
kind("local_metric", "projection location slopes intercepts")(LocalMetric)
kind("chain", "stages")(Chain)
kind("shift", "high low")(Shift)
kind("standardize", "mean scale")(Standardize)
kind("kernel_columns", "kernel anchors scale")(KernelColumns)
kind("kernel", "parameters name degree")(BuiltInKernel)
kind("forest", "linear columns thresholds leaves")(Forest)
kind("normalize")(Normalize)
kind("hubs", "others side neighbors")(Hubs)
kind("side_by_side", "maps")(SideBySide)
kind("fit", "metric objective converged lam history steps status")(Fit)
