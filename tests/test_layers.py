"""Imports point only downwards, and the public names are the documented ones."""

import ast
import importlib
import inspect
import re
import typing
from pathlib import Path

import pytest

from jaxml.learn import Space
from tests.surface import public_names

ROOT = Path(__file__).parents[1]
# From the bottom up. Parts that share a level may import one another, except for the learners.
LEVELS = [
    {"_runtime", "typing"},
    {"_papers"},
    {"distances", "kernels", "losses", "regularizers", "_squares", "_widths", "_inputs"},
    {"_descent", "_neighbors", "_pairs", "_ridge", "_transport"},
    {"_model"},
    {"_space"},
    {"_selection"},
    {"_propagation"},
    {"learn", "evaluate", "landmarks", "sampling", "virtual_points"},
    LEARNERS := {"baselines", "maurer", "rvml"},
    {"adapt"},
    EDGES := {"__init__", "_old_pickles", "datasets", "demo", "plot", "sklearn"},
]
SOURCES = sorted((ROOT / "jaxml").rglob("*.py"))
# `learn.Space` is defined below `learn/`, where the learners can build one from checked examples.
OWNERS_OF_SPACE = [ROOT / "jaxml" / "_space" / name for name in ("space.py", "starts.py")]
PRIVATE_TO_SPACE = {name for name in [*vars(Space), *Space.__annotations__] if re.match("_[a-z]", name)}
QUESTIONS = {"is_traced", "under_transform", "is_readable", "known_true"}
ASKING = {
    "_runtime": "blocks jit padding placement tracing",
    "_inputs": "arrays labels settings sparse",
    "_descent": "loop",
    "_model": "metric",
    "_space": "examples samples",
    "learn": "_minimize",
    "evaluate": "_embeddings _ranking _retrieval _tally",
    "rvml": "_closed_form",
    "baselines": "_scatter",
}
DOOR_WORK = {
    *QUESTIONS,
    "stays_on_host",
    *("pad_rows", "pad_zeros", "pad_weights", "padded_batch", "padded_size", "size_for"),
    *("to_host", "to_device", "as_jax", "device_get", "device_put"),
}
WITHOUT_DOORS = {"_papers", "_ridge", "_squares", "distances", "kernels", "regularizers"}


def layer(part):
    (level,) = (index for index, parts in enumerate(LEVELS) if part in parts)
    return level


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: str(path.relative_to(ROOT)))
def test_imports_point_downwards(path):
    own = path.relative_to(ROOT / "jaxml").parts[0].removesuffix(".py")
    for package, *rest in imports(path):
        assert own in EDGES or package not in ("sklearn", "matplotlib", "PIL")
        if package == "jaxml":
            other = rest[0] if rest else "__init__"
            assert layer(other) <= layer(own)
            assert other == own or not {own, other} <= LEARNERS


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: str(path.relative_to(ROOT)))
def test_learners_use_only_the_public_side_of_learn(path):
    if path.parent.name == "learn" or path in OWNERS_OF_SPACE:
        return
    assert not [name for name in imports(path) if name[:2] == ["jaxml", "learn"] and name[2:] and name[2][0] == "_"]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        # Another object may have a private attribute of the same name, but only its own methods should use that.
        if isinstance(node, ast.Attribute) and node.attr in PRIVATE_TO_SPACE:
            assert ast.unparse(node.value) == "self", ast.unparse(node)


def called(node):
    calls = (each.func for each in ast.walk(node) if isinstance(each, ast.Call))
    return {getattr(call, "id", None) or getattr(call, "attr", None) for call in calls}


def door_work_in_cores(source):
    """What a file's jitted functions do of a door's work, themselves or through the file's other functions."""
    functions = {node.name: node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)}
    reached = {name for name, node in functions.items() if re.match(r"@jit", ast.unparse(node))}
    while more := set().union(*(called(functions[name]) for name in reached & functions.keys())) - reached:
        reached |= more
    return reached & DOOR_WORK


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: str(path.relative_to(ROOT)))
def test_tracer_checks_padding_and_host_conversions_stay_at_the_doors(path):
    source = path.read_text(encoding="utf-8")
    assert not door_work_in_cores(source)
    if path.relative_to(ROOT / "jaxml").parts[0].removesuffix(".py") in WITHOUT_DOORS:
        assert not called(ast.parse(source)) & DOOR_WORK


def test_only_the_listed_doors_ask_whether_they_are_traced():
    asking = {
        str(path.relative_to(ROOT / "jaxml").with_suffix("").as_posix())
        for path in SOURCES
        if called(ast.parse(path.read_text(encoding="utf-8"))) & QUESTIONS
    }
    assert asking == {f"{folder}/{name}" for folder, names in ASKING.items() for name in names.split()}


def test_that_check_sees_door_work_in_a_cores_helper():
    assert door_work_in_cores("def helper(x): return to_host(x)\n@jit()\ndef core(x): return helper(x)") == {"to_host"}


def test_the_source_has_real_types_and_starts_no_thread():
    source = "".join(path.read_text(encoding="utf-8") for path in SOURCES)
    assert len(re.findall(r"\bAny\b", source)) < 0.03 * source.count("\n")
    assert not re.search(r"(TypeAlias)? = Any$|typing import .*\bcast\b|\bPyTree\b", source, re.MULTILINE)
    assert not {name[0] for path in SOURCES for name in imports(path)} & {"threading", "_thread", "concurrent"}


def test_every_public_name_is_in_the_reference():
    reference = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    for path in SOURCES:
        parts = [part for part in path.relative_to(ROOT).with_suffix("").parts if part != "__init__"]
        if not any(part.startswith("_") for part in parts):
            for name in importlib.import_module(".".join(parts)).__all__:
                assert re.search(rf"[`.]{name}[`(.]", reference), (path, name)


def public_functions():
    for name, value in public_names():
        if inspect.isfunction(value):
            yield name, value
        elif inspect.isclass(value):
            own = {key: getattr(value, key) for key in dir(value) if key[0] != "_" or key in ("__call__", "__init__")}
            ours = {key: each for key, each in own.items() if str(getattr(each, "__module__", "")).startswith("jaxml")}
            yield from ((f"{name}.{key}", each) for key, each in ours.items() if inspect.isfunction(each))


def types_in(annotation):
    yield annotation
    for each in annotation if isinstance(annotation, list) else typing.get_args(annotation):
        yield from types_in(each)


def test_returned_types_are_public_and_few_parameters_are_untyped():
    public, untyped = [value for _, value in public_names()], set()
    for name, function in public_functions():
        for parameter, annotation in function.__annotations__.items():
            if parameter == "return":
                ours = [
                    kind
                    for kind in types_in(annotation)
                    if inspect.isclass(kind) and kind.__module__.startswith("jaxml")
                ]
                assert all(kind in public for kind in ours), name
            elif annotation is typing.Any and parameter[0] != "_":
                untyped.add((name, parameter))
    assert len(untyped) <= 20, untyped


def test_public_functions_have_arguments_and_an_example_in_their_docstrings():
    for name, value in public_names():
        if inspect.isfunction(value):
            assert "Args:" in value.__doc__, name
            assert "Returns:" in value.__doc__ or value.__annotations__["return"] is None, name
            assert "Examples:" in value.__doc__ or name.startswith("jaxml.plot"), name
