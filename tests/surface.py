"""Lists the public names."""

import importlib
import inspect
import pkgutil

import jaxml


def public_names():
    for path in ["jaxml", *(info.name for info in pkgutil.walk_packages(jaxml.__path__, "jaxml."))]:
        if "._" not in path and path != "jaxml.typing":
            module = importlib.import_module(path)
            for name in module.__all__:
                if not inspect.ismodule(value := getattr(module, name)):
                    yield f"{path}.{name}", value
