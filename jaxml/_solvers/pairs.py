"""Weighted sets of same and different pairs, listed or implied by labels, and batches drawn from them."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxml import distances
from jaxml._runtime.blocks import gather, sum_rows
from jaxml._runtime.compilation import is_traced
from jaxml._runtime.numerics import dot, nonzero
from jaxml._runtime.pytree import pytree, static
from jaxml._solvers.training import pick

Cost = Callable[[Array, Array], Array]
"""A callable pytree from squared distances and same flags to a cost for each pair."""


@pytree
class ListedPairs:
    """Pairs of rows, by index. Their weights sum to 1."""

    left: Array
    right: Array
    same: Array
    weights: Array

    def __len__(self) -> int:
        return len(self.same)

    @property
    def has_different(self) -> bool:
        return not self.same.all()

    def squared_distances(self, z: Array) -> Array:
        return jnp.sum((z[self.left] - z[self.right]) ** 2, axis=1)

    def mean(self, cost: Cost, z: Array) -> Array:
        return dot(self.weights, cost(self.squared_distances(z), self.same))

    def draws(self, size: int) -> int:
        return size

    def batch(self, bits: Array) -> tuple[Array, "ListedPairs"]:
        """The rows of a random batch, and its pairs among them, weighted to keep means unbiased."""
        chosen, place = pick(bits, len(self)), jnp.arange(len(bits))
        weights = self.weights[chosen] * (len(self) / len(bits))
        rows = jnp.concatenate([self.left[chosen], self.right[chosen]])
        return rows, ListedPairs(place, place + len(bits), self.same[chosen], weights)


@pytree
class AllPairs:
    """Every ordered pair of distinct points. Pair (i, j) weighs `weights[j]` times i's factor for its kind."""

    labels: Array
    identities: Array
    weights: Array
    same_factors: Array
    different_factors: Array
    sharding: Any = static(default=None)

    def __len__(self) -> int:
        return len(self.labels)

    def against(self, other: "AllPairs") -> tuple[Array, Array]:
        """The same flags and weights of the pairs from these points to `other`'s."""
        same = self.labels[:, None] == other.labels
        factors = jnp.where(same, self.same_factors[:, None], self.different_factors[:, None])
        return same, jnp.where(self.identities[:, None] == other.identities, 0, factors * other.weights)

    def mean(self, cost: Cost, z: Array) -> Array:
        shared = (cost, *gather((z, self), self.sharding))
        return sum_rows(_block_cost, shared, z, self, width=len(self), least=64, sharding=self.sharding)


def _block_cost(shared: tuple[Cost, Array, AllPairs], counted: Array, z: Array, points: AllPairs) -> Array:
    cost, all_z, all_points = shared
    same, weights = points.against(all_points)
    return jnp.sum(counted[:, None] * weights * cost(distances.squared_euclidean(z, all_z), same))


@pytree
class ClassIndex:
    """Where each row's classmates are."""

    order: Array
    """The rows, sorted by class."""
    first: Array
    """For each row, where its class starts in `order`."""
    size: Array

    @staticmethod
    def of(labels: Any) -> "ClassIndex":
        xp: Any = jnp if is_traced(labels) else np  # XLA sorts far more slowly on a CPU.
        labels = xp.asarray(labels)
        order = xp.argsort(labels, stable=True)
        first, end = (xp.searchsorted(labels[order], labels, side=side) for side in ("left", "right"))
        return ClassIndex(order.astype("int32"), first.astype("int32"), (end - first).astype("int32"))

    def classmates(self, rows: Array, bits: Array) -> Array:
        return self.order[self.first[rows] + pick(bits, self.size[rows])]


def all_pairs(labels: Any, weights: Any, dtype: Any, classes: ClassIndex | None = None) -> AllPairs:
    """Same and different pairs weigh half each, and each pair in proportion to its points' weights."""
    xp: Any = jnp if is_traced(labels, weights) else np
    labels, classes = xp.asarray(labels), classes or ClassIndex.of(labels)
    wide = dtype if xp is jnp else np.float64
    weights = xp.ones(len(labels), wide) if weights is None else xp.asarray(weights, wide)
    length = {"length": len(labels)} if xp is jnp else {}
    class_weights = xp.bincount(classes.first, weights, **length)[classes.first]
    totals = xp.sum(weights * (class_weights - weights)), xp.sum(weights * (weights.sum() - class_weights))
    same, different = (weights / (2 * xp.where(total > 0, total, xp.inf)) for total in totals)
    factors = (array.astype(dtype) for array in (weights, same, different))
    return AllPairs(labels, xp.arange(len(labels), dtype="int32"), *factors)


@pytree
class LabelledPairs:
    """All the pairs of a labelled set, with batches drawn in small groups of classmates.

    With many classes, a uniform batch would hold too few same pairs.
    """

    points: AllPairs
    classes: ClassIndex

    @staticmethod
    def of(labels: Any, weights: Any, dtype: Any) -> "LabelledPairs":
        classes = ClassIndex.of(labels)
        return LabelledPairs(all_pairs(labels, weights, dtype, classes), classes)

    def __len__(self) -> int:
        return len(self.points)

    @property
    def has_different(self) -> bool:
        return bool(self.classes.size[0] < len(self))

    def mean(self, cost: Cost, z: Array) -> Array:
        return self.points.mean(cost, z)

    def draws(self, size: int) -> int:
        return size + 1

    def batch(self, bits: Array) -> tuple[Array, AllPairs]:
        """The rows of a random batch, and its pairs, weighted to keep means unbiased."""
        n, size, points = float(len(self)), len(bits) - 1, self.points
        group = 4 if size % 4 == 0 and size > 4 else 2 - size % 2
        draws = bits[1:].reshape(-1, group)
        rows = pick(draws, len(self))
        grouped = jnp.hstack([rows[:, :1], self.classes.classmates(rows[:, :1], draws[:, 1:])])
        # A lone group would never give a different pair, so it is left ungrouped half the time.
        chance = 1.0 if size > group else 0.5
        rows = (grouped if size > group else jnp.where(bits[0] % 2 == 0, grouped, rows)).ravel()
        linked = chance * size * (group - 1)
        # How often a given ordered pair is expected in the batch.
        by_chance = (size * (size - 1) - linked) / n**2
        as_classmates = linked / n / nonzero(self.classes.size[rows]).astype(points.weights.dtype)
        same = points.same_factors[rows] / (by_chance + as_classmates)
        return rows, AllPairs(
            points.labels[rows], rows, points.weights[rows], same, points.different_factors[rows] / by_chance
        )


Pairs = ListedPairs | LabelledPairs
