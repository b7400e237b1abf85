"""From the user's labels or pairs to checked examples and the pairs among them."""

import dataclasses
from typing import Unpack

import numpy as np
from jax import Array

from jaxml._inputs import arrays, frames, labels, settings
from jaxml._model import stored
from jaxml._model.metric import column_names, rows_for
from jaxml._model.result import Fit
from jaxml._pairs.sets import LabelledPairs, ListedPairs, TrainingPairs
from jaxml._runtime.placement import gather_shards, take_rows
from jaxml._runtime.pytree import pytree
from jaxml._runtime.tracing import to_host
from jaxml._runtime.types import AnyArray, Scalar
from jaxml._space import examples as _examples
from jaxml._space import supervision, tuples
from jaxml._space.examples import Examples, SpaceOptions
from jaxml.maurer._objective import Terms
from jaxml.maurer._state import StreamState
from jaxml.typing import Features, Label, Labels, Numbers, Rows


@stored.kind("maurer_fit", "terms gap state")
@pytree
class MaurerFit(Fit):
    """A `Fit` that also knows its objective's settings, for `certify` and `risk_bound`."""

    steps: Array = dataclasses.field()
    _terms: Terms
    gap: Array | None = None
    """From `solve_convex` and `certify`: the objective is at most this far above the global optimum."""
    state: StreamState | None = None
    """A `StreamState`: pass it to `fit_stream` as `state=` to go on training."""

    _shown = ("gap",)

    @property
    def margin(self) -> tuple[AnyArray, AnyArray]:
        """The margins of same and of different pairs."""
        return self._terms.margin


def from_labels(
    x: Rows, y: Labels, sample_weight: Numbers | None = None, unlabeled: Label | None = None,
    num_classes: int | None = None, key: Array | None = None, names: frames.Names | None = None,
    **options: Unpack[SpaceOptions],
) -> tuple[Examples, LabelledPairs]:  # fmt: skip
    examples = _examples.check(
        x, y, sample_weight=sample_weight, unlabeled=unlabeled, num_classes=num_classes, key=key, names=names, **options
    )
    codes, weights = to_host(supervision.unpadded(examples))
    if codes is None:
        raise ValueError(labels.MISSING)
    labels.require_same_pairs(codes)
    return examples, LabelledPairs.of(codes, weights, examples.x.dtype)


def from_pairs(
    xa: Rows,
    xb: Rows,
    same: Labels,
    sample_weight: Numbers | None = None,
    key: Array | None = None,
    names: frames.Names | None = None,
    **options: Unpack[SpaceOptions],
) -> tuple[Examples, ListedPairs]:
    found = tuples.check({"xa": xa, "xb": xb}, same, sample_weight, key=key, names=names, **options)
    assert found.same is not None
    return found.examples, ListedPairs(found.members[0], found.members[1], found.same, found.weights)


def labelled_rows(
    x: Rows, y: Rows | Labels, sample_weight: Numbers | None, unlabeled: Label | None, features: Features | None = None
) -> tuple[AnyArray, np.ndarray, np.ndarray | None]:
    """The rows that have a label and a positive weight, with those labels and weights."""
    rows = gather_shards(rows_for(features, x))
    labels.require_one_each(y, rows)
    y, sample_weight = labels.labelled_only(y, sample_weight, unlabeled)
    weights = arrays.sample_weights(sample_weight, rows)[0]
    if weights is None:
        return rows, labels.values(y), None
    kept = np.flatnonzero(weights)
    return take_rows(rows, kept), labels.values(y)[kept], np.asarray(weights)[kept]


def with_names(
    data: tuple[Rows | Labels, ...], names: frames.Names | None
) -> tuple[tuple[Rows | Labels, ...], frames.Names | None]:
    """`(x, y)` or `(xa, xb, same)`, with its frames' columns in the order of `names`, which by default are its own."""
    sides = dict(zip(("x",) if len(data) == 2 else ("xa", "xb"), data[:-1], strict=False))
    if names is None:
        sides, names = frames.together(sides)
    return (*(frames.matched(x, names, name) for name, x in sides.items()), *data[len(sides) :]), names


def check_batch(
    data: tuple[Rows | Labels, ...], sample_weight: Numbers | None = None, unlabeled: Label | None = None
) -> tuple[AnyArray, TrainingPairs]:
    """The raw rows and the pairs of `(x, y)` or `(xa, xb, same)`."""
    if len(data) not in (2, 3):
        raise ValueError(f"The data must be x, y or xa, xb, same; got {len(data)} arguments.")
    if unlabeled is not None:
        if len(data) != 2:
            raise ValueError("unlabeled= goes with x, y.")
        *kept, sample_weight = labelled_rows(data[0], data[1], sample_weight, unlabeled)
        data = tuple(kept)
    x = gather_shards(arrays.rows(data[0], "x" if len(data) == 2 else "xa"))
    weights, dtype = arrays.sample_weights(sample_weight, x)[0], arrays.float_type(x)
    if len(data) == 2:
        return x, LabelledPairs.of(to_host(gather_shards(labels.encode(data[1], x).codes)), weights, dtype)
    if len(arrays.shape(data[1])) == 1 and np.ndim(np.asarray(data[1])[0]) == 0:
        raise ValueError(
            "Three arrays are read as xa, xb, same, but the second is a vector. If they are x, y, sample_weight: "
            "Maurer's streams take no weights, though maurer.fit and rvml.fit_stream do."
        )
    weights = np.ones(len(x), dtype) if weights is None else weights
    place, same = np.arange(len(x), dtype=np.int32), labels.same_flags(data[2], x, "xa")
    stacked = tuples.stack({"xa": x, "xb": data[1]})
    return stacked, ListedPairs(place, place + len(x), same, weights / weights.sum())


def revisit(
    fit: MaurerFit, data: tuple[Rows | Labels, ...], sample_weight: Numbers | None = None,
    unlabeled: Label | None = None,
) -> tuple[AnyArray, TrainingPairs]:  # fmt: skip
    """Check a finished fit and its training data for a bound or certificate, and return the rows and pairs."""
    if not isinstance(fit, MaurerFit):
        raise TypeError(f"fit must be a result of maurer, got {type(fit).__name__}.")
    settings.require_eager("A bound or certificate", fit, data, sample_weight)
    return check_batch(with_names(data, column_names(fit.metric))[0], sample_weight, unlabeled)


def count(pairs: TrainingPairs) -> Scalar:
    """The m in λ/√m: the rows or pairs of positive weight."""
    return (pairs.weights > 0).sum()
