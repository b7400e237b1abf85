"""A finished fit's training set, put back into the space in which it was regressed."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxml._inputs import labels, settings, sparse
from jaxml._inputs.sparse import SparseRows
from jaxml._model import kernel as _kernel
from jaxml._model.features import KernelColumns, Standardize, around_kernel, chain, stages
from jaxml._model.metric import Metric, as_rows, embed, rows_for
from jaxml._runtime.jit import jit
from jaxml._runtime.numerics import dot
from jaxml._runtime.padding import joined, padded_batch
from jaxml._runtime.placement import gather_shards, take_rows
from jaxml._runtime.tracing import to_host, upper_bound
from jaxml._runtime.types import AnyArray, Flag
from jaxml._selection import copies
from jaxml._space import supervision
from jaxml._space.supervision import Supervision
from jaxml.rvml import _sparse
from jaxml.rvml._result import RVMLFit, columns_of
from jaxml.rvml._targets import Targets
from jaxml.typing import Label, Labels, Numbers, Rows

MISMATCH = (
    "This data does not match the fit. Pass the x, y, sample_weight and unlabeled that it was given. "
    "A fit by descent must have converged."
)


class TrainingSet(NamedTuple):
    """Its arrays have an entry for each row that the fit kept."""

    fit: RVMLFit
    raw: AnyArray | SparseRows
    """All the rows, as they were given."""
    known: Supervision
    targets: Targets

    @property
    def codes(self) -> AnyArray:
        """Each row's column among the class points, for a fit that has those."""
        return self.targets.values

    @property
    def weights(self) -> AnyArray:
        known = self.known
        return np.ones(known.rows, known.dtype) if known.weights is None else to_host(gather_shards(known.weights))

    @property
    def lam(self) -> AnyArray:
        assert self.fit.lam is not None
        return to_host(self.fit.lam)

    @property
    def num_classes(self) -> int:
        return self.targets.width

    @property
    def rows(self) -> AnyArray | SparseRows:
        return self.raw if self.known.kept is None else rows_at(self.raw, self.known.kept)

    @property
    def columns(self) -> KernelColumns | None:
        return around_kernel(self.fit.metric.features)[1]

    @property
    def is_precomputed(self) -> bool:
        return self.columns is not None and _kernel.is_named(self.columns.kernel, _kernel.PRECOMPUTED)

    @property
    def stays_sparse(self) -> bool:
        """Whether the regression is on sparse rows themselves, and not on another metric's embeddings of them."""
        return isinstance(self.raw, SparseRows) and not isinstance(stages(self.fit.metric.features)[0], Metric)

    @property
    def scale(self) -> np.ndarray:
        """What a linear fit multiplies each column by."""
        scaler = stages(self.fit.metric.features)[-1]
        assert isinstance(scaler, Standardize)
        return np.asarray(scaler.scale)

    @property
    def has_intercept(self) -> bool:
        return self.columns is None or not self.fit._plain


def rows_at(x: AnyArray | SparseRows, index: AnyArray) -> AnyArray | SparseRows:
    return x[index] if isinstance(x, SparseRows) else take_rows(x, index)


def _class_codes(fit: RVMLFit, known: Supervision) -> Targets:
    """The fit's columns may be in another order than the labels sort in, or more in number."""
    if known.codes is None:
        raise ValueError(labels.MISSING)
    codes = to_host(gather_shards(known.codes))
    if fit._labels is not None and known.classes is not None:
        codes = take_rows(columns_of(fit._labels, known.classes), codes)
    if fit._plain:
        if (known.num_classes or 0) > fit.metric.weights.shape[1]:
            raise ValueError(f"y has {known.num_classes} classes, but the fit has {fit.metric.weights.shape[1]}.")
        return Targets(codes, fit.metric.weights.shape[1])
    counts = len(fit._labels or ()) or labels.known_count(known.num_classes), known.num_classes or 0
    return Targets(codes, max(*counts, fit.metric.weights.shape[1]))


def check(
    fit: RVMLFit,
    x: Rows,
    y: Labels | None,
    sample_weight: Numbers | None,
    unlabeled: Label | None,
    num_classes: int | None,
) -> TrainingSet:
    if not isinstance(fit, RVMLFit):
        raise TypeError(f"fit must be the whole result of rvml.fit, got {type(fit).__name__}.")
    if np.ndim(fit.metric.weights) != 2:
        raise ValueError("fit is a batch of fits from vmap. Call this function under vmap too.")
    raw, points = gather_shards((rows_for(fit.metric, x), to_host(fit.virtual_points)))
    if isinstance(raw, SparseRows):
        settings.require_eager("Leaving out large sparse rows", fit, raw, y, sample_weight)
    else:
        raw = as_rows(raw, fit.metric.input_shape, "x")[0]
    y = None if points is not None and labels.are_flags(y, len(raw)) else y
    known = supervision.check(raw, y, sample_weight, unlabeled, num_classes)
    if points is not None and len(points) != known.rows:
        raise ValueError(
            f"The fit has {len(points)} virtual points, but {known.rows} rows count. Pass the data that it was given. "
            'With targets="propagate", no label can be left out, since each has spread to other rows.'
        )
    targets = _class_codes(fit, known) if points is None else Targets(points)
    return TrainingSet(fit, raw, known, targets)


def regressors(training: TrainingSet) -> AnyArray:
    """The rows as the kernel or the weights take them. Sparse rows become dense ones with the same inner products."""
    front, rows = around_kernel(training.fit.metric.features)[0], training.rows
    if isinstance(rows, SparseRows):
        if training.stays_sparse:
            return _sparse.with_same_geometry(rows, training.scale, training.known.dtype)
        first, *rest = front.stages
        assert isinstance(first, Metric)
        return to_host(embed(chain(*rest), first._embed(rows, "x")))
    x, kept = to_host(embed(front, rows)), training.known.kept
    if not training.is_precomputed:
        return x
    numbers = np.arange(len(x)) if kept is None else kept  # Such a kernel finds a row by its number, in a last column.
    return joined([x.T, numbers[None].astype(x.dtype)]).T


@jit()
def _among_anchors(x: Array, anchors: Array, weights: Array) -> Array:
    """How many rows are anchors too, by their projections on one direction, in whatever order they come."""
    direction = np.random.default_rng(0).standard_normal(x.shape[1]).astype(x.dtype)
    ours, theirs = (jnp.sort(jnp.where(weights > 0, dot(each, direction), 0)) for each in (x, anchors))
    return (abs(ours - theirs) <= 1e-3 * abs(theirs).mean()).sum() - (weights == 0).sum()


def is_exact(training: TrainingSet, x: AnyArray) -> bool:
    """Whether the kernel's anchors are the training rows `x`, so that leaving a row out leaves its anchor out."""
    columns = training.columns
    if columns is None or len(columns.anchors) != len(x):
        return False
    return upper_bound(_among_anchors(*padded_batch(x, to_host(columns.anchors))), len(x)) == len(x)


def sources(training: TrainingSet, x: AnyArray | SparseRows, groups: Labels | None) -> tuple[AnyArray, Flag]:
    """A number for each row that is the same for those that are left out together, and whether there are several."""
    known, counted = training.known, training.weights > 0
    if groups is None:
        codes = to_host(gather_shards(known.codes))
        rows = sparse.signatures(x) if isinstance(x, SparseRows) else x[:, :-1] if training.is_precomputed else x
        found = to_host(copies.to_hold_out(rows, codes, counted))
    elif isinstance(to_host(groups), Array):
        raise ValueError("groups cannot be traced, since their sizes set a shape. Close over them instead.")
    else:
        given = supervision.aligned(known, labels.group_codes(groups, training.raw), "groups")
        found = labels.unique(np.asarray(given))[1]
    several = labels.require_two_classes(found, counted, "groups names 1 group, and at least 2 are needed.")
    return (found.astype(np.int32) + 1) * counted - 1, several
