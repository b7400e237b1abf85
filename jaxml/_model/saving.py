"""Metrics on disk: one safetensors file, described in docs/file-format.md."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy

from jaxml._model.features import (
    Chain,
    Hubs,
    KernelColumns,
    Normalize,
    Shift,
    SideBySide,
    Standardize,
    around_kernel,
    as_feature_map,
    chain,
    stages,
)
from jaxml._model.forest import Forest
from jaxml._model.kernel import BuiltInKernel, gram
from jaxml._model.local_metric import LocalMetric
from jaxml._model.metric import Metric
from jaxml._runtime.files import replacing
from jaxml._runtime.functions import Function
from jaxml._runtime.tracing import is_traced

_FORMAT = "jaxml-metric"
_VERSIONS = ("1", "2", "3", "4")
# These names and fields are the file format. Renaming a class or a field must not change them.
_KINDS: dict[str, tuple[type, tuple[str, ...]]] = {
    "metric": (Metric, ("features", "weights", "threshold", "input_shape", "documents", "names")),
    "local_metric": (LocalMetric, ("projection", "location", "slopes", "intercepts")),
    "chain": (Chain, ("stages",)),
    "shift": (Shift, ("high", "low")),
    "standardize": (Standardize, ("mean", "scale")),
    "kernel_columns": (KernelColumns, ("kernel", "anchors", "scale")),
    "kernel": (BuiltInKernel, ("parameters", "name", "degree")),
    "forest": (Forest, ("linear", "columns", "thresholds", "leaves")),
    "normalize": (Normalize, ()),
    "hubs": (Hubs, ("others", "side", "neighbors")),
    "side_by_side": (SideBySide, ("maps",)),
}
# What a file of an older version means by leaving a field out.
_ADDED_FIELDS = {"mean_weight": 1.0, "documents": None, "names": None, "extremes": None, "v_origin": None}
_PROBE_ROWS = 4

_Supplied = Callable[..., Any] | Sequence[Callable[..., Any]] | None


class Saveable:
    """Marks what `save` takes besides metrics."""


def register(kind: str, cls: type, fields: tuple[str, ...]) -> None:
    """Let a class of a higher layer be saved. `fields` are the file's names for its own, in order."""
    _KINDS[kind] = cls, fields


class _ArgumentError(ValueError):
    """The file is fine, and the fault is in what was passed with it."""


def _probe(kernel: Any, anchors: Any) -> np.ndarray:
    rows = jax.numpy.asarray(np.asarray(anchors)[:_PROBE_ROWS])
    return np.asarray(gram(kernel, rows, rows))


def _without_unused_rows(metric: Metric) -> Metric:
    """The same metric, with a used anchor in the place of each one whose coefficients are all 0.

    A fit that was differentiated in its weights still holds the rows of weight 0, and a file must not.
    """
    before, columns = around_kernel(metric.features)
    if columns is None or (used := np.asarray(metric.weights).any(axis=1)).all():
        return metric
    index = np.where(used, np.arange(used.size), used.argmax())
    anchors, after = jax.tree.map(
        lambda each: np.asarray(each)[index], (columns.anchors, stages(metric.features)[len(before.stages) + 1 :])
    )
    return dataclasses.replace(metric, features=chain(before, dataclasses.replace(columns, anchors=anchors), *after))


def _encode(value: Any, name: str, tensors: dict[str, np.ndarray], owner: Any = None) -> Any:
    if isinstance(value, Function):
        if not isinstance(owner, KernelColumns):
            return {"type": "external", "role": "features", "name": value.name}
        probe = _encode(_probe(value, owner.anchors), f"{name}.probe", tensors)
        return {"type": "external", "role": "kernel", "name": value.name, "probe": probe}
    value = _without_unused_rows(value) if isinstance(value, Metric) else value
    for kind, (cls, fields) in _KINDS.items():
        if type(value) is cls:
            parts = zip(fields, (getattr(value, field.name) for field in dataclasses.fields(cls)), strict=True)
            return {"type": kind} | {field: _encode(part, f"{name}.{field}", tensors, value) for field, part in parts}
    if isinstance(value, dict):
        return {"type": "parameters"} | {key: _encode(each, f"{name}.{key}", tensors) for key, each in value.items()}
    if isinstance(value, tuple):
        return [_encode(each, f"{name}.{index}", tensors) for index, each in enumerate(value)]
    if value is None or type(value) in (str, int, float, bool):
        return value
    tensors[name] = np.array(value, order="C")
    if tensors[name].dtype.kind not in "if":
        raise ValueError(f"Cannot save {name}, of type {tensors[name].dtype}: convert it to float32.")
    return {"type": "tensor", "name": name}


def _checksum(structure: str, tensors: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(structure.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"\n{name} {tensor.dtype.name} {list(tensor.shape)}\n".encode())
        digest.update(tensor.astype(tensor.dtype.newbyteorder("<"), copy=False).tobytes())
    return digest.hexdigest()


def save(path: str | os.PathLike[str], metric: Metric | LocalMetric | Saveable) -> None:
    """Write `metric` to one file. If writing fails, any existing file at `path` is left intact.

    Args:
        path: The file is written here. By convention its name ends in `.safetensors`.
        metric: Pass a metric, such as `fit.metric`, or RVML's `Statistics`. A kernel or encoder of your own is not
            stored, so you must pass it again to `load`.

    Examples:
        >>> save("metric.safetensors", Metric.linear([[1.0]]))  # doctest: +SKIP
    """
    if not isinstance(metric, Metric | LocalMetric | Saveable):
        raise TypeError(f"save(path, metric) takes a metric, such as fit.metric; got {type(metric).__name__}.")
    matrix = next(getattr(metric, name) for name in ("slopes", "_xx", "weights") if hasattr(metric, name))
    if is_traced(metric) or np.ndim(matrix) != 2:
        raise ValueError("save takes one concrete metric: call it outside jit, and pick one from a vmap batch.")
    tensors: dict[str, np.ndarray] = {}
    structure = json.dumps(_encode(metric, "metric", tensors))
    header = {"format": _FORMAT, "version": _VERSIONS[-1], "structure": structure}
    header["sha256"] = _checksum(structure, tensors)
    with replacing(path) as file:
        file.write(safetensors.numpy.save(tensors, header))


def _supply(node: dict[str, Any], supplied: dict[str, list[Any]]) -> Any:
    role = node["role"]
    if not supplied[role]:
        raise _ArgumentError(
            f"This metric uses your own {role}, {node['name']}. Pass it again: jaxml.load(path, {role}=...)."
        )
    if not callable(function := supplied[role].pop(0)):
        raise _ArgumentError(f"{role} must be a function, got {function!r}.")
    return Function.of(function, role) if role == "kernel" else as_feature_map(function)


def _decode(node: Any, tensors: dict[str, np.ndarray], supplied: dict[str, list[Any]]) -> Any:
    if isinstance(node, list):
        return tuple(_decode(each, tensors, supplied) for each in node)
    if not isinstance(node, dict):
        return node
    if node["type"] == "tensor":
        tensor = tensors[node["name"]]
        # With x64 off, float64 stays on the host, where it keeps all its digits.
        return jax.device_put(tensor) if jax.dtypes.canonicalize_dtype(tensor.dtype) == tensor.dtype else tensor
    if node["type"] == "external":
        return _supply(node, supplied)
    if node["type"] == "parameters":
        return {key: _decode(each, tensors, supplied) for key, each in node.items() if key != "type"}
    cls, fields = _KINDS[node["type"]]
    parts = zip(dataclasses.fields(cls), fields, strict=True)
    built = cls(**{own.name: _decode((_ADDED_FIELDS | node)[field], tensors, supplied) for own, field in parts})
    if isinstance(built, KernelColumns) and isinstance(built.kernel, Function):
        expected = tensors[node["kernel"]["probe"]["name"]]
        if not np.allclose(_probe(built.kernel, built.anchors), expected, rtol=0, atol=1e-3 * np.abs(expected).max()):
            raise _ArgumentError(
                f"kernel= gives other values than {node['kernel']['name']} did at saving: check its parameters."
            )
    return built


def _read(path: Path) -> tuple[str, dict[str, np.ndarray]]:
    path.open("rb").close()  # Python's own errors say best that a file is missing or is a folder.
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = file.metadata() or {}
            ours = header.get("format") == _FORMAT
            tensors = {name: file.get_tensor(name) for name in (file.keys() if ours else [])}
    except (safetensors.SafetensorError, TypeError, AttributeError, ValueError, OSError) as error:
        raise ValueError(f"{path} is damaged, or is not a saved metric: {error}") from None
    if not ours:
        raise ValueError(f"{path} is a safetensors file, but not a saved metric.")
    if header.get("version") not in _VERSIONS:
        raise ValueError(
            f"{path} has format version {header.get('version')!r} and this jaxml reads up to version {_VERSIONS[-1]}. "
            "If the file is newer, upgrade jaxml-metric."
        )
    if header.get("sha256") != _checksum(header.get("structure", ""), tensors):
        raise ValueError(f"{path} is damaged: its checksum does not match.")
    return header.get("structure", ""), tensors


def load(path: str | os.PathLike[str], *, kernel: _Supplied = None, features: _Supplied = None) -> Any:
    """Read a metric that `save` wrote. No code in the file is run, and a damaged file raises `ValueError`.

    Args:
        path: The metric is read from this file.
        kernel: If the metric uses a kernel of your own, pass it again. Pass several as a list, in the order applied.
        features: If the metric uses an encoder of your own, pass it again. Pass several as a list, in the same way.

    Returns:
        The `Metric`, `LocalMetric` or `Statistics`, exactly as it was saved.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save(f"{folder}/metric.safetensors", Metric.linear([[2.0]]))
        ...     load(f"{folder}/metric.safetensors").distance([0], [1]).item()
        2.0
    """
    structure, tensors = _read(Path(path).expanduser())
    given = {"kernel": kernel, "features": features}
    supplied = {
        role: [] if each is None else list(each) if isinstance(each, list | tuple) else [each]
        for role, each in given.items()
    }
    try:
        metric = _decode(json.loads(structure), tensors, supplied)
    except _ArgumentError:
        raise
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{path} does not describe a valid metric: {error!r}") from error
    if not isinstance(metric, Metric | LocalMetric | Saveable):
        raise ValueError(f"{path} does not describe a metric.")
    for role, left in supplied.items():
        if left:
            raise _ArgumentError(f"{role}= was passed, but this metric has no further {role} of your own to replace.")
    return metric
