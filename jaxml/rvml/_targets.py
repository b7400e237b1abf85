"""From the `targets` argument to virtual points."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxml import virtual_points
from jaxml._inputs import arrays, labels, settings
from jaxml._model.kernel import PRECOMPUTED, is_named
from jaxml._model.metric import embed
from jaxml._papers import rvml as paper
from jaxml._runtime.numerics import dot, segment_sum
from jaxml._runtime.padding import pad_rows, padded_size, trim
from jaxml._runtime.placement import gather_shards, take_rows
from jaxml._runtime.pytree import pytree, static
from jaxml._runtime.tracing import accelerator_path, as_jax, to_host
from jaxml._runtime.types import AnyArray, Flag
from jaxml._space import supervision
from jaxml._space.examples import Examples, scaler_of
from jaxml._space.supervision import Supervision
from jaxml.typing import Label, Labels, Rows
from jaxml.virtual_points import propagate

TargetRule = str | Rows | Callable[..., object]

# Beyond so many classes, summing by class is cheaper than a product with one-hot rows.
FEW_CLASSES = 64


@pytree
class Targets:
    """Virtual points. Class points stay as codes."""

    values: AnyArray
    num_classes: int | None = static(default=None)

    @property
    def width(self) -> int:
        return self.num_classes or self.values.shape[1]

    @property
    def are_many_classes(self) -> bool:
        return (self.num_classes or 0) > FEW_CLASSES

    def dense(self, dtype: DTypeLike) -> AnyArray:
        return self.values if self.num_classes is None else paper.class_points(self.values, self.num_classes, dtype)

    def as_rows(self) -> AnyArray:
        """The points transposed. Class points are booleans."""
        return (
            self.values.T
            if self.num_classes is None
            else np.arange(self.num_classes, dtype=np.int32)[:, None] == self.values
        )

    def sums(self, rows: Array) -> Array:
        """`rows.T` times the points."""
        # A GPU adds a deterministic scatter one index at a time, so there even a wide product is faster.
        if self.are_many_classes and not accelerator_path():
            return segment_sum(rows, self.values, self.width).T
        return dot(rows.T, self.dense(rows.dtype))

    def squared_norms(self, dtype: DTypeLike) -> AnyArray:
        return (self.values**2).sum(axis=1) if self.num_classes is None else np.ones(len(self.values), dtype)

    def compact(self) -> "Targets":
        """If there are many classes, drop those that these rows lack and renumber the rest."""
        if not self.are_many_classes or (present := labels.encode(self.values, self.values)).num_classes is None:
            return self
        return Targets(present.codes, min(padded_size(present.num_classes), self.width))

    @property
    def points(self) -> AnyArray | None:
        return self.values if self.num_classes is None else None


def are_given(targets: TargetRule) -> bool:
    """Whether `targets` are the points themselves, not a rule for making them from labels."""
    if isinstance(targets, str):
        settings.choice(targets, "targets", ("classes", "transport", "propagate"))
    return not (isinstance(targets, str) or callable(targets))


def are_propagated(targets: object) -> bool:
    return targets == "propagate" if isinstance(targets, str) else getattr(targets, "func", targets) is propagate


def propagated(
    targets: Any, examples: Examples, y: Labels | None, unlabeled: Label | None, num_classes: int | None
) -> AnyArray:
    """A point for each row of `examples`, which was checked without its labels so that it kept them all."""
    unlabeled = getattr(targets, "keywords", {}).get("unlabeled") if unlabeled is None else unlabeled
    if y is None or unlabeled is None:
        raise ValueError('targets="propagate" needs y, and unlabeled=, the value of y that marks a row with no label.')
    encoded = labels.encode_partly(y, examples.raw, unlabeled, num_classes)
    rule, count = propagate if isinstance(targets, str) else targets, labels.known_count(encoded.num_classes)
    codes, weights = gather_shards(supervision.aligned(examples, encoded.codes, "y")), supervision.unpadded(examples)[1]
    x = _scaled(examples, trim(gather_shards(examples.x), examples.rows))
    points = to_host(rule(x, codes, unlabeled=-1, sample_weight=weights, num_classes=count))
    return pad_rows(points, supervision.size(examples))


def with_likeliest_labels(examples: Examples, points: AnyArray) -> Examples:
    """The threshold needs same pairs, of which the few true labels may have none."""
    return dataclasses.replace(examples, codes=points.argmax(axis=1), num_classes=points.shape[1])


def _scaled(examples: Examples, x: AnyArray) -> Array:
    # With a precomputed kernel, the last column is only the row's number.
    return as_jax(embed(scaler_of(examples), x[:, :-1] if is_named(examples.kernel, PRECOMPUTED) else x).copy())


def read(x: Rows, y: Labels | None, rule: TargetRule) -> tuple[Labels | None, TargetRule]:
    """The labels that the examples are to have, and the rule. Several labels a row become points at unit length."""
    if isinstance(rule, str) and labels.are_flags(y, arrays.length(x)):
        if rule != "classes":
            raise ValueError(f'With several labels a row, targets must be "classes"; got {rule!r}.')
        arrays.same_length(range(arrays.length(x)), "x", flags := labels.flags(y), "y")
        return None, flags / np.sqrt(np.maximum(flags.sum(axis=1, keepdims=True), 1))
    if are_propagated(rule):  # All the rows take part.
        return None, rule
    if y is None and not are_given(rule):
        raise ValueError(labels.MISSING)
    return y, rule


def check_given(
    targets: TargetRule, known: Supervision, intercept: bool | None, labelled: bool
) -> tuple[TargetRule, bool]:
    """Points for the rows that were kept, or a rule as it is, and whether the fit has an intercept.

    By default a regression has one. Points that go with labels have none, as in the paper, unless they lie far from 0.
    """
    if not are_given(targets):
        return targets, bool(intercept)
    points = supervision.aligned(known, arrays.columns(targets, "targets"), "targets")
    if intercept is None:
        intercept = not labelled or arrays.are_far_from_0(points)
    if intercept:
        points = arrays.less_offset(points, arrays.target_offset(points), known.dtype)
    return pad_rows(arrays.cast_targets(points, known.dtype, "targets"), supervision.size(known)), intercept


def are_fixed(rule: TargetRule) -> bool:
    """Whether a row's point does not depend on the other rows."""
    return are_given(rule) or rule == "classes"


def fixed(rule: Any, known: Supervision) -> Targets:
    if are_given(rule):
        return Targets(rule)
    assert known.codes is not None
    return Targets(known.codes, labels.known_count(known.num_classes))


def make(rule: Any, examples: Examples, index: AnyArray | None = None, size: int = 0) -> tuple[Targets, Flag]:
    """The virtual points, and whether making them converged. A rule that is not fixed needs `scaled` examples.

    With `index`, they are made from those rows alone, and padded to `size`.
    """
    size = supervision.size(examples) if index is None else size
    if are_fixed(rule):
        return pad_rows(fixed(rule, examples) if index is None else take_rows(fixed(rule, examples), index), size), True
    x, (codes, weights) = trim(gather_shards(examples.x), examples.rows), supervision.unpadded(examples)
    if index is not None:
        x, codes, weights = take_rows((x, codes, weights), index)
    rule = virtual_points.transport if rule == "transport" else rule
    if getattr(rule, "func", rule) is virtual_points.transport:
        rule = functools.partial(rule, sample_weight=weights, num_classes=labels.known_count(examples.num_classes))
    made = rule(_scaled(examples, x), codes)
    points = arrays.columns(getattr(made, "points", made), "targets(x, y)")
    arrays.same_length(x, "x", points, "targets(x, y)")
    return Targets(pad_rows(arrays.cast(points, x.dtype), size)), to_host(getattr(made, "converged", True))
