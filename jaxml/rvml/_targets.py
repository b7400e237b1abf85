"""From the `targets` argument to virtual points."""

import functools
from typing import Any

import jax
from jax import Array

from jaxml import virtual_points
from jaxml._inputs import arrays, settings
from jaxml._model.metric import embed
from jaxml._runtime.blocks import take_rows
from jaxml._runtime.pytree import pytree, static
from jaxml._space.examples import Examples


@pytree
class Targets:
    """Virtual points. Class points stay as codes until a block needs them."""

    values: Any
    num_classes: int | None = static(default=None)

    def dense(self, dtype: Any) -> Array:
        return self.values if self.num_classes is None else jax.nn.one_hot(self.values, self.num_classes, dtype=dtype)

    def take(self, index: Any) -> "Targets":
        return Targets(take_rows(self.values, index), self.num_classes)

    @property
    def points(self) -> Array | None:
        return self.values if self.num_classes is None else None


def are_given(targets: Any) -> bool:
    """Whether `targets` are the points themselves, not a rule for making them from labels."""
    if isinstance(targets, str):
        settings.choice(targets, "targets", ("classes", "transport"))
    return not (isinstance(targets, str) or callable(targets))


def check_given(targets: Any, examples: Examples) -> Any:
    """Points for the rows that `examples` kept. A rule is returned as it is."""
    if not are_given(targets):
        return targets
    points = arrays.columns(targets, "targets")
    arrays.same_length(range(examples.given_rows), "x", points, "targets")
    points = arrays.cast(points, examples.x.dtype)
    return points if examples.kept is None else take_rows(points, examples.kept)


def make(targets: Any, examples: Examples, index: Any = None) -> tuple[Targets, Any]:
    """The virtual points of `examples`, or of its rows `index` alone, and whether making them converged."""
    if are_given(targets):
        return Targets(targets if index is None else take_rows(targets, index)), True
    rows = examples if index is None else examples.take(index)
    if targets == "classes":
        return Targets(rows.codes, rows.num_classes), True
    rule = virtual_points.transport if targets == "transport" else targets
    if getattr(rule, "func", rule) is virtual_points.transport:
        rule = functools.partial(rule, sample_weight=rows.weights, num_classes=rows.num_classes)
    made = rule(embed(examples.scaler, rows.x), rows.codes)
    points = arrays.columns(getattr(made, "points", made), "targets(x, y)")
    arrays.same_length(rows.x, "x", points, "targets(x, y)")
    return Targets(arrays.cast(points, rows.x.dtype)), getattr(made, "converged", True)
