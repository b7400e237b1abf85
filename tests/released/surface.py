"""Lists the public surface. As a program it prints the JSON that a release records in this folder."""

import enum
import importlib
import inspect
import json
import pkgutil

import jaxml

# Fields and methods of what the functions return are public too, wherever the class lives.
RETURNED = [
    "Bound",
    "CrossValidatedFit",
    "LocalMetric",
    "MaurerFit",
    "RVMLFit",
    "Retrieval",
    "RocCurve",
    "SearchedFit",
    "Spectrum",
    "State",
    "Transport",
    "Trial",
]


def modules():
    found = [info.name for info in pkgutil.walk_packages(jaxml.__path__, "jaxml.")]
    return [importlib.import_module(name) for name in ["jaxml", *found]]


def public_names():
    for module in modules():
        if "._" not in module.__name__:
            for name in module.__all__:
                if not inspect.ismodule(value := getattr(module, name)) and module.__name__ != "jaxml.typing":
                    yield f"{module.__name__}.{name}", value


def parameters(function):
    def default(value):
        return "REQUIRED" if value is inspect.Parameter.empty else getattr(value, "__name__", None) or repr(value)

    return [f"{p.name} {p.kind.name} {default(p.default)}" for p in inspect.signature(function).parameters.values()]


def members(name, cls):
    own = {key for base in cls.__mro__ if base.__module__.startswith("jaxml") for key in vars(base)}
    fields = set(getattr(cls, "__dataclass_fields__", ()))
    for key in sorted(own | fields):
        if not key.startswith(("_", "set_fit_", "set_score_", "set_partial_fit_")) or key == "__call__":
            member = getattr(cls, key, None)
            yield f"{name}.{key}", parameters(member) if inspect.isfunction(member) else []


def surface():
    found = {}
    for name, value in public_names():
        # Python makes the signatures of these, and each version makes another. An enum's members are listed below.
        made_by_python = inspect.isclass(value) and issubclass(value, Exception | enum.Enum)
        found[name] = [] if made_by_python else parameters(value)
        if inspect.isclass(value):
            found.update(members(name, value))
    for module in modules():
        for name in RETURNED:
            if inspect.isclass(cls := vars(module).get(name)):
                found.update(members(name, cls))
    return found


if __name__ == "__main__":
    print("{\n" + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(surface().items())) + "\n}")
