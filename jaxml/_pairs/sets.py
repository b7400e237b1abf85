"""Weighted sets of same and different pairs, listed or implied by labels, and their means."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from jaxml import distances
from jaxml._pairs.classes import ClassIndex
from jaxml._papers.maurer import Cost
from jaxml._runtime.blocks import sum_rows
from jaxml._runtime.numerics import nonzero, ones_where
from jaxml._runtime.padding import pad_zeros
from jaxml._runtime.placement import gather
from jaxml._runtime.pytree import pytree, static
from jaxml._runtime.tracing import namespace, to_host
from jaxml._runtime.types import AnyArray, Scalar


@pytree
class Differences:
    """Listed pairs, for embeddings of their differences."""

    same: AnyArray
    weights: Scalar

    def mean(self, cost: Cost, z: AnyArray) -> Array:
        return jnp.sum(self.weights * cost(jnp.sum(z**2, axis=1), jnp.asarray(self.same)))


@pytree
class ListedPairs:
    """Pairs of rows, by index. Their weights sum to 1."""

    left: AnyArray
    right: AnyArray
    same: AnyArray
    weights: AnyArray
    listed: np.integer | None = None
    """How many come before the padding, if there is any."""

    def __len__(self) -> int:
        return len(self.same)

    def padded(self, size: int) -> "ListedPairs":
        return dataclasses.replace(pad_zeros(self, size), listed=np.int32(len(self)))

    @property
    def has_different(self) -> bool:
        return not self.same.all()

    def mean(self, cost: Cost, z: AnyArray) -> Array:
        return Differences(self.same, self.weights).mean(cost, z[self.left] - z[self.right])

    def batch(self, embed: Callable[[Array], Array], chosen: Array) -> tuple[Array, Differences]:
        """The embedded differences of the `chosen` pairs, and those pairs at weights that keep their mean unbiased.

        The embeddings are split and not indexed, since the gradient of an index is a scatter, which is slow on a GPU.
        """
        count = jnp.asarray(len(self) if self.listed is None else self.listed)
        weights = self.weights[chosen] * count.astype(self.weights.dtype) / len(chosen)
        a, b = jnp.split(embed(jnp.concatenate([self.left[chosen], self.right[chosen]])), 2)
        return a - b, Differences(self.same[chosen], weights)


@pytree
class AllPairs:
    """Every ordered pair of distinct points. Pair (i, j) weighs `weights[j]` times i's factor for its kind."""

    labels: AnyArray
    identities: AnyArray
    weights: AnyArray
    same_factors: AnyArray
    different_factors: AnyArray
    sharding: NamedSharding | None = static(default=None)

    def __len__(self) -> int:
        return len(self.labels)

    def padded(self, size: int) -> "AllPairs":
        return pad_zeros(self, size)

    def against(self, other: "AllPairs") -> tuple[Array, Array]:
        """The same flags and weights of the pairs from these points to `other`'s."""
        same = self.labels[:, None] == other.labels
        factors = ones_where(same) * self.same_factors[:, None] + ones_where(~same) * self.different_factors[:, None]
        return same, ones_where(self.identities[:, None] != other.identities) * factors * other.weights

    def mean(self, cost: Cost, z: AnyArray) -> Array:
        shared = (cost, *gather((z, self), self.sharding))
        width = 4 * len(self)  # A row of each of the tables of distances, flags, weights and costs.
        return sum_rows(_block_cost, shared, z, self, width=width, least=64, sharding=self.sharding)


def _block_cost(shared: tuple[Cost, Array, AllPairs], counted: Array, z: Array, points: AllPairs) -> Array:
    cost, all_z, all_points = shared
    same, weights = points.against(all_points)
    return jnp.sum(counted[:, None] * weights * cost(distances.squared_euclidean(z, all_z), same))


def all_pairs(
    labels: AnyArray, weights: AnyArray | None, dtype: DTypeLike, classes: ClassIndex | None = None
) -> AllPairs:
    """Same and different pairs weigh half each, and each pair in proportion to its points' weights."""
    xp = namespace(*to_host((labels, weights)))
    labels, classes = xp.asarray(labels), classes or ClassIndex.of(labels)
    wide = dtype if xp is jnp else np.float64
    weights = xp.ones(len(labels), wide) if weights is None else xp.asarray(weights, wide)
    class_weights = classes.totals(weights)
    totals = xp.sum(weights * (class_weights - weights)), xp.sum(weights * (weights.sum() - class_weights))
    same, different = (weights / (2 * xp.where(total > 0, total, xp.inf)) for total in totals)
    factors = (array.astype(dtype) for array in (weights, same, different))
    return AllPairs(labels, xp.arange(len(labels), dtype="int32"), *factors)


@pytree
class LabelledPairs:
    """All the pairs of a labelled set."""

    points: AllPairs
    classes: ClassIndex
    masses: AnyArray
    """The weight of the pairs that each row's class is in, shared among its rows."""

    @staticmethod
    def of(labels: AnyArray, weights: AnyArray | None, dtype: DTypeLike) -> "LabelledPairs":
        classes = ClassIndex.of(labels)
        points = all_pairs(labels, weights, dtype, classes)
        own = classes.totals(points.weights)
        masses = points.same_factors * (own - points.weights) + points.different_factors * (points.weights.sum() - own)
        return LabelledPairs(points, classes, classes.totals(masses) / classes.size.astype(dtype))

    def __len__(self) -> int:
        return len(self.points)

    def row_weights(self) -> AnyArray:
        """Each class's mass, shared among its rows of positive weight."""
        counted = (self.points.weights > 0).astype(self.masses.dtype)
        return self.masses * counted * (self.classes.size.astype(counted.dtype) / nonzero(self.classes.totals(counted)))

    @property
    def has_different(self) -> bool:
        return bool(self.classes.size[0] < len(self))

    def mean(self, cost: Cost, z: AnyArray) -> Array:
        return self.points.mean(cost, z)


Pairs = ListedPairs | LabelledPairs
