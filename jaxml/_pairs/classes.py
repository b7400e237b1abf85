"""The one index of rows by class."""

import numpy as np
from jax import Array

from jaxml._runtime.numerics import segment_sum
from jaxml._runtime.pytree import pytree
from jaxml._runtime.tracing import to_host
from jaxml._runtime.types import AnyArray


@pytree
class ClassIndex:
    """Where each row's classmates are. Every array has one entry a row, so that the labels may be traced.

    It may be padded with zeros. A row of padding then has a `size` of 0.
    """

    order: AnyArray
    """The rows, sorted by class."""
    first: AnyArray
    """For each row, where its class starts in `order`."""
    size: AnyArray

    @staticmethod
    def of(labels: AnyArray) -> "ClassIndex":
        labels = to_host(labels)  # XLA sorts far more slowly on a CPU.
        order = labels.argsort(stable=True)
        first, end = (labels[order].searchsorted(labels, side=side) for side in ("left", "right"))
        return ClassIndex(order.astype("int32"), first.astype("int32"), (end - first).astype("int32"))

    def totals(self, values: AnyArray) -> Array:
        """For each row, the sum of `values` over its class."""
        return segment_sum(values, self.first, len(self.first))[self.first]

    def members(self) -> list[np.ndarray]:
        """The rows of each class, for labels on the host."""
        return np.split(np.asarray(self.order), np.unique(self.first)[1:])

    def leaders(self, least_rows: int) -> tuple[AnyArray, AnyArray, AnyArray]:
        """All the rows, led by one from each class of `least_rows` or more. Then the counts of those and the rest."""
        sizes = self.size[self.order] * (self.order[self.first[self.order]] == self.order)
        usable = (sizes >= least_rows).sum()
        return self.order[(sizes < least_rows).argsort(stable=True)], usable, (sizes > 0).sum() - usable
