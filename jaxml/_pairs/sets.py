"""Weighted sets of same and different pairs, listed or implied by labels, and their means."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from jaxml import distances
from jaxml._pairs.classes import ClassIndex
from jaxml._papers.maurer import Cost
from jaxml._runtime.blocks import sum_rows
from jaxml._runtime.jit import jit
from jaxml._runtime.numerics import nonzero, ones_where
from jaxml._runtime.padding import pad_rows, pad_zeros, size_for
from jaxml._runtime.placement import gather
from jaxml._runtime.pytree import pytree, static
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

    def padded(self) -> "ListedPairs":
        return dataclasses.replace(pad_zeros(self, size_for(self.left, self)), listed=np.int32(len(self)))

    @property
    def has_different(self) -> bool:
        return not self.same.all()

    def mean(self, cost: Cost, z: AnyArray) -> Array:
        return Differences(self.same, self.weights).mean(cost, z[self.left] - z[self.right])

    def batch(self, chosen: Array) -> Differences:
        """The `chosen` pairs, at weights that keep their mean unbiased."""
        count = jnp.asarray(len(self) if self.listed is None else self.listed)
        return Differences(self.same[chosen], self.weights[chosen] * count.astype(self.weights.dtype) / len(chosen))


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


@pytree
class LabelledPairs:
    """All the pairs of a labelled set. Same and different ones weigh half each, and each by its rows' weights."""

    labels: AnyArray
    weights: AnyArray
    classes: ClassIndex

    @staticmethod
    def of(labels: AnyArray, weights: AnyArray | None, dtype: DTypeLike) -> "LabelledPairs":
        weights = np.ones(len(labels), dtype) if weights is None else weights.astype(dtype)
        return LabelledPairs(labels, weights, ClassIndex.of(labels))

    def __len__(self) -> int:
        return len(self.labels)

    def padded(self) -> "LabelledPairs":
        return pad_zeros(self, size_for(self.labels, self))

    @property
    def has_different(self) -> bool:
        return bool(self.classes.size[0] < len(self))

    def mean(self, cost: Cost, z: AnyArray) -> Array:
        return all_pairs(self).mean(cost, z)

    def masses(self) -> Array:
        """The weight of the pairs that each row's class is in, shared among its rows."""
        points, own = all_pairs(self), self.classes.totals(self.weights)
        masses = points.same_factors * (own - self.weights) + points.different_factors * (self.weights.sum() - own)
        return self.classes.totals(masses) / nonzero(self.classes.size).astype(own.dtype)

    def row_weights(self) -> Array:
        """Each class's mass, shared among its rows of positive weight."""
        counted = (self.weights > 0).astype(self.weights.dtype)
        return (
            self.masses() * counted * (self.classes.size.astype(counted.dtype) / nonzero(self.classes.totals(counted)))
        )


@jit()
def all_pairs(pairs: LabelledPairs) -> AllPairs:
    weights, own = pairs.weights, pairs.classes.totals(pairs.weights)
    totals = jnp.sum(weights * (own - weights)), jnp.sum(weights * (weights.sum() - own))
    same, different = (weights / (2 * jnp.where(total > 0, total, jnp.inf)) for total in totals)
    return AllPairs(pairs.labels, jnp.arange(len(weights), dtype="int32"), weights, same, different)


TrainingPairs = ListedPairs | LabelledPairs


def with_padding(x: np.ndarray, pairs: TrainingPairs) -> tuple[np.ndarray, TrainingPairs]:
    """A stream's batch at one of a few sizes, with the padding at weight 0."""
    pairs = pairs.padded()
    return pad_rows(x, len(pairs) * (2 if isinstance(pairs, ListedPairs) else 1)), pairs
