"""Metrics on disk: one safetensors file, described in docs/file-format.md."""

import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jax
import numpy as np
import safetensors
import safetensors.numpy

from jaxml._inputs import settings
from jaxml._model import stored
from jaxml._model.features import (
    KernelColumns,
    around_kernel,
    as_feature_map,
    chain,
    stages,
)
from jaxml._model.kernel import gram
from jaxml._model.local_metric import LocalMetric
from jaxml._model.metric import Metric
from jaxml._runtime.files import replacing
from jaxml._runtime.functions import Function
from jaxml._runtime.types import AnyArray

_FORMAT = "jaxml-metric"
_PROBE_ROWS = 4
_PASSED_ON_RESUMING = ("loss", "regularizer")

_Supplied = Callable[..., Any] | Sequence[Callable[..., Any]] | None


class Saveable:
    """Marks what `save` takes besides metrics."""

    def _matrix(self) -> AnyArray:
        """An array that has two axes, unless this is a `vmap` batch."""
        raise NotImplementedError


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


class _FileWriter(stored.Writer):
    """A file holds only numbers, so of a user's function it keeps only the name."""

    def node(self, value: object, name: str, owner: object = None) -> object:
        return super().node(_without_unused_rows(value) if isinstance(value, Metric) else value, name, owner)

    def tensor(self, value: object, name: str) -> np.ndarray:
        array = np.array(value, order="C")
        if array.dtype.kind not in "biuf":
            raise ValueError(f"Cannot save {name}, of type {array.dtype}: convert it to float32.")
        return array

    def external(self, value: Function, name: str, owner: object) -> stored.Node:
        if isinstance(owner, KernelColumns):
            return {"role": "kernel", "probe": self.node(_probe(value, owner.anchors), f"{name}.probe")}
        return {"role": value.role if value.role in _PASSED_ON_RESUMING else "features"}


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
        metric: Pass a metric, such as `fit.metric`, RVML's `Classifier` or `Statistics`, or Maurer's `StreamState`.
            A kernel or encoder of your own is not stored, so you must pass it again to `load`.

    Examples:
        >>> save("metric.safetensors", Metric.linear([[1.0]]))  # doctest: +SKIP
    """
    if not isinstance(metric, Metric | LocalMetric | Saveable):
        raise TypeError(f"save(path, metric) takes a metric, such as fit.metric; got {type(metric).__name__}.")
    matrix = (
        metric._matrix()
        if isinstance(metric, Saveable)
        else metric.weights
        if isinstance(metric, Metric)
        else metric.slopes
    )
    settings.require_eager("save", metric)
    if np.ndim(matrix) != 2:
        raise ValueError("save takes one concrete metric: pick one from a vmap batch.")
    writer = _FileWriter()
    structure, tensors = json.dumps(writer.node(metric, "metric")), writer.tensors
    header = {"format": _FORMAT, "version": stored.VERSIONS[-1], "structure": structure}
    header["sha256"] = _checksum(structure, tensors)
    with replacing(path) as file:
        file.write(safetensors.numpy.save(tensors, header))


def _not_passed_again(_: object, role: str, name: str) -> NoReturn:
    raise ValueError(f"The saved state uses your own {role}, {name}. Pass it again: fit_stream(..., {role}=...).")


class _FileReader(stored.Reader):
    def __init__(self, tensors: dict[str, np.ndarray], supplied: dict[str, list[Any]]) -> None:
        super().__init__(tensors)
        self._supplied = supplied

    def value(self, node: Any) -> Any:
        built = super().value(node)
        if isinstance(built, KernelColumns) and isinstance(built.kernel, Function):
            expected = self.tensors[node["kernel"]["probe"]["name"]]
            if not np.allclose(
                _probe(built.kernel, built.anchors), expected, rtol=0, atol=1e-3 * np.abs(expected).max()
            ):
                raise _ArgumentError(
                    f"kernel= gives other values than {node['kernel']['name']} did at saving: check its parameters."
                )
        return built

    def tensor(self, name: str) -> AnyArray:
        tensor = self.tensors[name]
        # With x64 off, float64 stays on the host, where it keeps all its digits.
        return jax.device_put(tensor) if jax.dtypes.canonicalize_dtype(tensor.dtype) == tensor.dtype else tensor

    def external(self, node: stored.Node) -> object:
        role, name = node["role"], node["name"]
        if role in _PASSED_ON_RESUMING:
            return Function.of(functools.partial(_not_passed_again, role=role, name=name), role)
        if not self._supplied[role]:
            raise _ArgumentError(
                f"This metric uses your own {role}, {name}. Pass it again: jaxml.load(path, {role}=...)."
            )
        if not callable(function := self._supplied[role].pop(0)):
            raise _ArgumentError(f"{role} must be a function, got {function!r}.")
        return Function.of(function, role) if role == "kernel" else as_feature_map(function)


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
    if header.get("version") not in stored.VERSIONS:
        raise ValueError(
            f"{path} has format version {header.get('version')!r} and this jaxml reads up to version "
            f"{stored.VERSIONS[-1]}. If the file is newer, upgrade jaxml-metric."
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
        The `Metric`, `LocalMetric`, `Classifier`, `Statistics` or `StreamState`, exactly as it was saved.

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
        metric = _FileReader(tensors, supplied).value(json.loads(structure))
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
