"""What is known of each training row besides its values: its class and its weight."""

import dataclasses

import numpy as np
from jax import Array

from jaxml._inputs import arrays, labels
from jaxml._inputs.sparse import SparseRows
from jaxml._runtime.padding import trim
from jaxml._runtime.placement import gather_shards, take_rows
from jaxml._runtime.types import AnyArray, Flag, Scalar
from jaxml._space import samples
from jaxml.typing import Label, Labels, Numbers


@dataclasses.dataclass(frozen=True, kw_only=True)
class Supervision:
    """Checked labels and weights. Rows of weight 0 are gone, unless the weights are traced or the rows sharded."""

    rows: int
    """How many rows remain. The arrays may go on with padding."""
    codes: AnyArray | None
    weights: AnyArray | None
    """They sum to the count of the positive ones. None means that all are 1."""
    dtype: np.dtype
    classes: np.ndarray | None
    """The user's label for each code, if the labels reached the host."""
    num_classes: int | None
    weighted: bool
    """Whether the user gave weights, or left rows out by their labels."""
    traced_weights: bool
    """Whether a derivative may be taken in the weights, and so at a weight of 0."""
    given_rows: int
    kept: np.ndarray | None
    """Which of the given rows remain, or None for all."""
    valid: Flag


def check(
    x: AnyArray | SparseRows,
    y: Labels | None,
    sample_weight: Numbers | None,
    unlabeled: Label | None,
    num_classes: int | None,
) -> Supervision:
    encoded, dtype = None, arrays.float_type(x)
    if y is not None:
        if unlabeled is not None:
            labels.require_one_each(y, x)
        y, sample_weight = labels.labelled_only(y, sample_weight, unlabeled)
        encoded = labels.encode(y, x, num_classes=num_classes)
    weights, valid = arrays.sample_weights(sample_weight, np.empty((len(x), 0), dtype))
    codes, classes, num_classes = (None, None, None) if encoded is None else encoded[:3]
    if encoded is not None and unlabeled is None:
        valid &= labels.require_no_mark_in(encoded, weights)
    if (kept := arrays.rows_to_keep(x, weights)) is not None:
        codes, weights = take_rows((codes, weights), kept)
    if encoded is not None and codes is not None:
        valid = valid & encoded.valid & labels.require_two_classes(codes, weights)
    return Supervision(
        rows=len(x) if kept is None else len(kept), codes=codes, weights=weights, dtype=dtype, classes=classes,
        num_classes=num_classes, weighted=weights is not None, traced_weights=isinstance(weights, Array),
        given_rows=len(x), kept=kept, valid=valid,
    )  # fmt: skip


def size(known: Supervision) -> int:
    """The number of rows with their padding."""
    return known.rows if known.weights is None else len(known.weights)


def count(known: Supervision) -> Scalar:
    """The number of rows of positive weight."""
    return known.rows if known.weights is None else (known.weights > 0).sum()


def most_rows(known: Supervision) -> int:
    """`count`, or a bound on it if the weights are traced."""
    return known.rows if known.traced_weights else int(count(known))


def unpadded(known: Supervision) -> tuple[AnyArray | None, AnyArray | None]:
    """The codes and the user's weights, in one place."""
    return trim(gather_shards((known.codes, known.weights if known.weighted else None)), known.rows)


def aligned(known: Supervision, values: AnyArray, name: str) -> AnyArray:
    """An array with an entry for each row that was given, less those that were dropped."""
    arrays.same_length(range(known.given_rows), "x", values, name)
    return values if known.kept is None else take_rows(values, known.kept)


def sample(known: Supervision, rows: int = samples.SAMPLE_ROWS, paired: bool = False) -> samples.Sample:
    """At most so many `rows`. If `paired`, they hold same and different pairs."""
    return samples.draw(size(known), rows, known.weights, known.dtype, known.codes if paired else None)
