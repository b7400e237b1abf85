"""Feature maps: callable pytrees from a batch of examples to a matrix."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxml._inputs.arrays import flat
from jaxml._model import kernel as _kernel
from jaxml._runtime.functions import Function
from jaxml._runtime.numerics import dot, safe_sqrt, unit_rows
from jaxml._runtime.pytree import pytree, static
from jaxml._runtime.types import AnyArray
from jaxml.typing import Features


class FeatureMap:
    """Marks the library's own maps, which are pytrees of arrays and need no wrapping."""

    def __call__(self, x: Array) -> Array:
        raise TypeError(f"{type(self).__name__} is not callable.")


@pytree
class Shift(FeatureMap):
    """Subtracts an offset too large for float32, kept as the sum of two float32 parts."""

    high: AnyArray
    low: AnyArray

    @staticmethod
    def by(offset: AnyArray) -> "Shift":
        high = offset.astype(np.float32)
        return Shift(high, (offset - high).astype(np.float32))

    @property
    def offset(self) -> np.ndarray:
        return np.asarray(self.high, np.float64) + np.asarray(self.low, np.float64)

    def __call__(self, x: Array) -> Array:
        return flat(x) - self.high - self.low


@pytree
class Standardize(FeatureMap):
    mean: AnyArray
    scale: AnyArray

    def __call__(self, x: Array) -> Array:
        return (flat(x) - self.mean) * self.scale


@pytree
class KernelColumns(FeatureMap):
    """x ↦ scale · k(x, anchors)."""

    kernel: _kernel.Kernel
    anchors: AnyArray
    scale: AnyArray

    def __call__(self, x: AnyArray) -> Array:
        return _kernel.gram(self.kernel, flat(x), self.anchors) * self.scale


@pytree
class Normalize(FeatureMap):
    def __call__(self, x: Array) -> Array:
        return unit_rows(flat(x))


@pytree
class Hubs(FeatureMap):
    """Corrects for hubness by appending two columns to unit rows.

    The more crowded a row's neighbourhood on the other side, the farther they push it from that side.

    With r a row's mean cosine to its nearest `others`, one side gets (√(1 + r), 0) and the other (0, √(1 + r)).
    Across the sides, d² is then 4 - (2 cos - r - r'): the CSLS of Conneau and others (ICLR 2018), as a distance.
    """

    others: AnyArray
    """Training rows of the other side, at unit length."""
    side: int = static()
    neighbors: int = static()

    def __call__(self, x: Array) -> Array:
        nearest = lax.top_k(dot(x, self.others.T), self.neighbors)[0]
        return jnp.hstack([x, safe_sqrt(1 + nearest.mean(axis=1))[:, None] * np.eye(2, dtype=x.dtype)[self.side][None]])


@pytree
class SideBySide(FeatureMap):
    maps: tuple[Features, ...]

    def __call__(self, x: Array) -> Array:
        return jnp.hstack([apply(each, x) for each in self.maps])

    def _parts(self) -> tuple[Features, ...]:
        return self.maps


@pytree
class Chain(FeatureMap):
    stages: tuple[Features, ...]

    def __call__(self, x: Array) -> Array:
        for stage in self.stages:
            x = getattr(stage, "_apply", stage)(x)
        return flat(x)

    def _parts(self) -> tuple[Features, ...]:
        return self.stages


def apply(feature_map: Features, x: Array) -> Array:
    """With none of the checks that a metric makes on a user's rows."""
    return Chain((feature_map,))(x)


def as_feature_map(function: Features) -> Features:
    return function if isinstance(function, FeatureMap) else Function.of(function, "features")


def stages(feature_map: Features) -> tuple[Features, ...]:
    return feature_map.stages if isinstance(feature_map, Chain) else (feature_map,)


def chain(*maps: Features | None) -> Chain:
    return Chain(tuple(stage for each in maps if each is not None for stage in stages(each)))


def around_kernel(feature_map: Features) -> tuple[Chain, KernelColumns | None]:
    """The stages before the kernel that a map ends in, and that kernel. Kernel PCA centres its columns afterwards."""
    all_stages = stages(feature_map)
    match all_stages:
        case (*before, KernelColumns() as columns) | (*before, KernelColumns() as columns, Standardize()):
            return Chain(tuple(before)), columns
    return Chain(all_stages), None
