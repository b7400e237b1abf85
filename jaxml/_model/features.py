"""Feature maps: callable pytrees from a batch of examples to a matrix."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from jaxml._inputs.arrays import flat
from jaxml._model import kernel as _kernel
from jaxml._runtime.functions import Function
from jaxml._runtime.numerics import unit_rows
from jaxml._runtime.pytree import pytree
from jaxml._runtime.tracing import namespace


class FeatureMap:
    """Marks the library's own maps, which are pytrees of arrays and need no wrapping."""

    def __call__(self, x: Any) -> Array:
        raise TypeError(f"{type(self).__name__} is not callable.")

    def _parts(self) -> tuple[Any, ...] | None:
        """The maps inside this one, or None if its own arithmetic needs JAX."""
        return ()


def runs_on_numpy(feature_map: Any) -> bool:
    parts = feature_map._parts() if isinstance(feature_map, FeatureMap) else None
    return parts is not None and all(map(runs_on_numpy, parts))


@pytree
class Shift(FeatureMap):
    """Subtracts an offset too large for float32, kept as the sum of two float32 parts."""

    high: Array
    low: Array

    @staticmethod
    def by(offset: np.ndarray) -> "Shift":
        high = offset.astype(np.float32)
        return Shift(high, (offset - high).astype(np.float32))  # type: ignore[arg-type]

    @property
    def offset(self) -> np.ndarray:
        return np.asarray(self.high, np.float64) + np.asarray(self.low, np.float64)

    def __call__(self, x: Array) -> Array:
        return flat(x) - self.high - self.low


@pytree
class Standardize(FeatureMap):
    mean: Array
    scale: Array

    def __call__(self, x: Array) -> Array:
        return (flat(x) - self.mean) * self.scale


@pytree
class KernelColumns(FeatureMap):
    """x ↦ scale · k(x, anchors)."""

    kernel: _kernel.Kernel
    anchors: Array
    scale: Array

    def __call__(self, x: Array) -> Array:
        return self.scale * _kernel.gram(self.kernel, flat(x), self.anchors)

    def _parts(self) -> None:
        return None


@pytree
class Normalize(FeatureMap):
    def __call__(self, x: Array) -> Array:
        return unit_rows(flat(x))


@pytree
class SideBySide(FeatureMap):
    maps: tuple[Any, ...]

    def __call__(self, x: Array) -> Array:
        outputs = [apply(each, x) for each in self.maps]
        return namespace(*outputs).concatenate(outputs, axis=1)

    def _parts(self) -> tuple[Any, ...]:
        return self.maps


@pytree
class Chain(FeatureMap):
    stages: tuple[Callable[[Array], Array], ...]

    def __call__(self, x: Array) -> Array:
        for stage in self.stages:
            x = getattr(stage, "_apply", stage)(x)
        return flat(x)

    def _parts(self) -> tuple[Any, ...]:
        return self.stages


def apply(feature_map: Any, x: Array) -> Array:
    """With none of the checks that a metric makes on a user's rows."""
    return Chain((feature_map,))(x)


def as_feature_map(function: Callable[..., Any]) -> Any:
    return function if isinstance(function, FeatureMap) else Function.of(function, "features")


def stages(feature_map: Any) -> tuple[Any, ...]:
    return feature_map.stages if isinstance(feature_map, Chain) else (feature_map,)


def chain(*maps: Any) -> Chain:
    return Chain(tuple(stage for each in maps if each is not None for stage in stages(each)))


def around_kernel(feature_map: Any) -> tuple[Chain, KernelColumns | None]:
    """The stages before the kernel that a map ends in, and that kernel. Kernel PCA centres its columns afterwards."""
    all_stages = stages(feature_map)
    kinds = [type(stage) for stage in all_stages]
    for ending in ([KernelColumns], [KernelColumns, Standardize]):
        if kinds[-len(ending) :] == ending:
            return Chain(all_stages[: -len(ending)]), all_stages[-len(ending)]
    return Chain(all_stages), None
