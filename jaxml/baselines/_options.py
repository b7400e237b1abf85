"""The keyword arguments that the classic learners share, as types for `**options`."""

from collections.abc import Callable, Mapping
from typing import TypedDict

from jaxml._model.metric import Metric
from jaxml._model.result import Fit
from jaxml._space.examples import SpaceOptions
from jaxml.typing import Label, Numbers


class TupleOptions(SpaceOptions, total=False):
    """As in `learn.space`."""

    sample_weight: Numbers | None


class LabelOptions(TupleOptions, total=False):
    """For a closed form from labels. The `Tuple` types are for pairs, and the `Descent` types for iterations."""

    unlabeled: Label | None
    num_classes: int | None


class _Descent(TypedDict, total=False):
    """As in `learn.minimize`, but with a callback at each step. By default `max_steps` is 2000 and `tol` 1e-5."""

    init: Metric | None
    max_steps: int
    tol: float
    callback: Callable[[Fit], bool | None] | None


class DescentOptions(LabelOptions, _Descent, total=False):
    pass


class TupleDescentOptions(TupleOptions, _Descent, total=False):
    pass


def for_the_space(options: Mapping[str, object], known: type) -> dict:
    """Select the options that `learn.space` takes, and refuse any that the TypedDict `known` does not list."""
    if unknown := options.keys() - known.__annotations__.keys():
        shared = ", ".join(sorted(known.__annotations__))
        raise TypeError(f"This learner got an unexpected keyword argument {min(unknown)!r}. Its options are {shared}.")
    return {name: value for name, value in options.items() if name not in _Descent.__optional_keys__}
