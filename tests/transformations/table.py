"""Reads the manual's table of what each public function supports."""

import inspect
import re
from pathlib import Path

from tests.surface import public_names

LINES = (Path(__file__).parents[2] / "docs" / "transformations.md").read_text(encoding="utf-8").splitlines()


def _cells(line):
    return [cell.strip() for cell in line.strip("|").split("|")]


def _names(text):
    return re.findall(r"`([^`]+)`", text)


def _entries():
    start = next(number for number, line in enumerate(LINES) if line.startswith("| Function |"))
    for line in LINES[start + 2 : LINES.index("", start)]:
        names, *entries = _cells(line)
        for name in _names(names):
            yield name, dict(zip(_cells(LINES[start])[1:], entries, strict=True))


def _public_functions():
    for name, value in public_names():
        name = name.removeprefix("jaxml.")
        if not inspect.isclass(value):
            yield name, value
            continue
        for key, member in inspect.getmembers(value, inspect.isroutine):
            ours = str(getattr(member, "__module__", "")).startswith("jaxml")
            if ours and (key == "__call__" or not key.startswith("_")):
                yield f"{name}.{key}", member


ENTRIES = list(_entries())
TABLE = dict(ENTRIES)
HOST_ONLY = _names(next(line for line in LINES if line.startswith("These work on the host only")))
HOST_ONLY.remove("learn.minimize")  # The sentence names it only as the caller of an objective's methods.
PUBLIC = dict(_public_functions())


def function_of(call):
    """A call is named after its function, and a variant adds a word: "rvml.fit-kernel"."""
    return call.partition("-")[0]


def entry(call, column):
    return TABLE[function_of(call)][column]
