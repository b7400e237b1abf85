"""RVML in one pass over batches."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxml._inputs import arrays, frames, labels, settings, streams
from jaxml._model.metric import column_names
from jaxml._model.result import shared_fields
from jaxml._runtime.padding import trim
from jaxml._runtime.placement import take_rows
from jaxml._runtime.tracing import to_host
from jaxml._runtime.types import AnyArray, Scalar
from jaxml._space import bases
from jaxml._space import examples as _examples
from jaxml._space.coordinates import Basis
from jaxml._space.examples import Examples, more_rows, review, rough_scaler
from jaxml._space.frame import frame_of
from jaxml.rvml import _closed_form, _solve, _statistics
from jaxml.rvml._result import RVMLFit
from jaxml.rvml._solve import Form
from jaxml.rvml._targets import Targets
from jaxml.typing import Anchors, Features, Kernel, Label, Labels, Numbers, Rows


class _Columns:
    """Map class labels to target columns as they appear in the stream.

    A numeric label k gets column k if that column exists and is free. Any other label gets the first free column.
    """

    def __init__(self, count: int) -> None:
        self.of_label: dict[Label, int] = {}
        self.labels: list[Label | None] = [None] * count
        self._first_free = 0

    def find(self, label: Label) -> int:
        if label not in self.of_label:
            count = len(self.labels)
            if len(self.of_label) == count:
                raise ValueError(f"y brings the classes to {count + 1}, but num_classes is {count}.")
            while self.labels[self._first_free] is not None:
                self._first_free += 1
            own = isinstance(label, int | float) and 0 <= label < count and self.labels[int(label)] is None
            self.of_label[label] = int(label) if own else self._first_free
            self.labels[self.of_label[label]] = label
        return self.of_label[label]


class _Points:
    """Reads a stream's own virtual points. With an intercept, they all lose the first batch's offset."""

    def __init__(self, intercept: bool) -> None:
        self._intercept = intercept
        self._offset: AnyArray | None = None

    def of(self, y: Rows, x: AnyArray) -> Targets:
        points = arrays.columns(y, "y")
        arrays.same_length(x, "x", points, "y")
        if self._offset is None:
            self._offset = arrays.target_offset(points)
        if points.shape[1] != len(self._offset):
            raise ValueError(f"y has {points.shape[1]} columns, but had {len(self._offset)} in the first batch.")
        if self._intercept:
            return Targets(arrays.less_offset(points, self._offset, x.dtype))
        return Targets(arrays.cast_targets(points, x.dtype, "y"))


def _class_points(y: Rows, x: AnyArray, columns: _Columns) -> Targets:
    encoded, count = labels.encode(y, x), len(columns.labels)
    if encoded.classes is None:
        return Targets(labels.encode(y, x, num_classes=count).codes, count)
    return Targets(np.array(list(map(columns.find, encoded.classes.tolist())), np.int32)[encoded.codes], count)


def _counted_rows(x: Rows, y: Rows, weights: list[Numbers], unlabeled: Label | None) -> np.ndarray | None:
    """Return the indices of the labelled rows with positive weight, or None if every row qualifies.

    The caller drops the other rows before validation, because they may hold invalid values.
    """
    counted = np.ones(arrays.length(x), bool)
    if unlabeled is not None:
        labels.require_one_each(y, counted)
        counted = ~labels.are_unlabeled(y, unlabeled)
    if weights and (kept := arrays.rows_to_keep(x, arrays.frequencies(weights[0], counted))) is not None:
        counted &= np.isin(np.arange(len(counted)), kept)
    return None if counted.all() else np.flatnonzero(counted)


def _select_rows(index: np.ndarray, x: Rows, y: Rows, weights: list[Numbers]) -> tuple[Rows, Labels, list[Numbers]]:
    """Select the rows `index` from a batch."""
    rows = arrays.rows(x)
    y = arrays.to_numpy(y, "y").T if labels.length(y, len(rows)) > arrays.length(y) else y
    given = (
        y if isinstance(y, list | tuple | Array) else y.tolist() if hasattr(y, "tolist") else arrays.to_numpy(y, "y")
    )
    arrays.same_length(rows, "x", given, "y")
    checked: list[Numbers] = [each for each in (arrays.frequencies(w, rows) for w in weights) if each is not None]
    chosen = take_rows(given, index) if isinstance(given, Array) else [given[row] for row in index]
    return take_rows(rows, index), chosen, take_rows(checked, index)


def _refuse_pairs(x: Rows, y: Rows, third: Numbers, labelled: bool) -> None:
    """Raise if a batch looks like Maurer's pairs (xa, xb, same), since RVML reads it as (x, y, weights)."""
    if arrays.shape(y) != arrays.shape(x) or (labelled and arrays.shape(y)[1:] == (1,)):
        return
    flags = to_host(arrays.numbers(third, "sample_weight"))
    message = "Three arrays are read as x, y, sample_weight, but these look like xa, xb, same. For pairs, use maurer."
    settings.require(not labelled and flags.min() != -1, message)
    are_weights = flags.dtype.kind not in "biu" or (flags.min() != 0) | (flags.max() != 1)
    settings.require(are_weights, f"{message} If they are weights, pass them as floats.")


def _basis_from(first: Examples, lam: Scalar) -> tuple[Examples, Basis]:
    if first.kernel is None:
        _solve.require_linear_room(first.x.shape[1], first.x.shape[1], first.x.dtype)
        return first, Basis(rough_scaler(first))
    streams.require_enough_rows(first.anchors, first.rows)
    basis = bases.basis_of(first := bases.with_width(first), lam, may_be_exact=False)
    assert basis is not None
    return first, basis


def fit_stream(
    batches: Iterable[tuple[Rows, Labels | Rows] | tuple[Rows, Labels | Rows, Numbers]],
    *,
    lam: ArrayLike,
    num_classes: int | None = None,
    kernel: Kernel | None = None,
    anchors: Anchors | None = None,
    key: Array | None = None,
    solver: str = "auto",
    intercept: bool | None = None,
    rank: int | None = None,
    standardize: bool | str = "auto",
    features: Features | None = None,
    unlabeled: Label | None = None,
    progress: bool | None = None,
) -> RVMLFit:
    """Like `fit`, but in one pass over batches, with only one batch in memory at a time.

    A linear fit equals `fit` on all the rows. A kernel needs `anchors`. Its scaling, its width and any anchors not
    given as an array come from the first batch, so that batch should be typical of the rest.

    `learn.space` describes the arguments that all learners share.

    Args:
        batches: Any iterable of tuples `(x, y)` or `(x, y, sample_weight)` will do.
        lam: This is the weight of the ridge penalty. It is required, because one pass cannot choose it.
        num_classes: If it is given, `y` holds labels of any type. Otherwise `y` is a matrix of virtual points.
        solver: This chooses the linear solver, as in `fit`.
        intercept: If True, an unpenalised intercept is fitted too, as in `fit`. That is the default without
            `num_classes`.
        rank: The metric keeps this many dimensions, as in `fit`.
        unlabeled: Rows with this label are left out. It needs `num_classes`.

    Returns:
        An `RVMLFit`.

    Examples:
        >>> batches = [([[0.0], [0.2]], ["a", "a"]), ([[1.0], [1.2]], ["b", "b"])]
        >>> fit_stream(batches, num_classes=2, lam=1e-3).metric.same([0.0], [[0.1], [1.1]]).tolist()
        [True, False]
    """
    settings.choice(solver, "solver", _solve.SOLVERS)
    strength = settings.number(lam, "lam", zero_ok=True)[0]
    streams.require_anchors(kernel, anchors)
    if unlabeled is not None and num_classes is None:
        raise ValueError("unlabeled= needs num_classes=: without it, y is virtual points and has no labels.")
    rank = None if rank is None else settings.count(rank, "rank")
    columns = None if num_classes is None else _Columns(settings.count(num_classes, "num_classes", 2))
    settings.choice(intercept, "intercept", (None, False, True))
    intercept = rank is not None or (columns is None if intercept is None else bool(intercept))
    own_points = _Points(intercept)
    shared: dict[str, Any] = {
        "kernel": kernel,
        "anchors": anchors,
        "key": key,
        "standardize": standardize,
        "features": features,
        "progress": progress,
    }
    total, names, seen_labels = None, None, labels.SeenLabels()
    forms = {2: "(x, y)", 3: "(x, y, sample_weight)"}
    for number, (x, y, *weights) in streams.batches_of(batches, forms, "RVML", progress):
        with streams.in_batch(number):
            if columns is None and len(arrays.shape(y)) < 2:
                raise ValueError("y is a vector: pass num_classes= if it holds labels, or make it a column of targets.")
            if (weights := [each for each in weights if each is not None]) and total is None:
                _refuse_pairs(x, y, weights[0], columns is not None)
            names = names if number else column_names(features) or frames.names_of(x)
            x = frames.matched(x, names, "x")
            if (index := _counted_rows(x, y, weights, unlabeled)) is not None:
                if not len(index):
                    continue
                x, y, weights = _select_rows(index, x, y, weights)
            if columns is not None and unlabeled is None:
                seen_labels.add(y)
            if total is None:
                # Rows of weight 0 that could not be dropped must not set the scaling, nor become anchors.
                mask = arrays.numbers(weights[0], "sample_weight") > 0 if weights else None
                first, basis = _basis_from(_examples.check(x, sample_weight=mask, names=names, **shared), strength)
            x = trim(first.x, first.rows) if total is None and not first.weighted else more_rows(first, x, "x")
            frequencies = arrays.frequencies(weights[0], x) if weights else None
            targets = own_points.of(y, x) if columns is None else _class_points(y, x, columns)
            own = _statistics.accumulate(basis, x, targets, frequencies, first.standardize)
            if total is None and kernel is None:
                review(first, _statistics.deviations(basis, own))
            total = own if total is None else _statistics.merged(total, own)
    if total is None:
        raise ValueError(
            "sample_weight is zero in every row."
            if unlabeled is None
            else f"Every row of y is unlabeled={unlabeled!r}, or has a sample_weight of 0."
        )
    if columns is not None and len(columns.of_label) == 1:
        raise ValueError("y has 1 class in the whole stream, and at least 2 classes are needed.")
    ridge, valid = settings.number(lam, "lam", first.x.dtype, zero_ok=True)
    form = Form.of(first.standardize, solver, intercept, rank)
    form = _closed_form.for_kernel(form, first.kernel, len(total._xx))
    total = dataclasses.replace(total, _noise=first.noise)
    feature_map, solution, operator = to_host(_statistics.solve_in(basis, total, ridge, form))
    threshold = 1.0 if columns is None else _statistics.class_threshold(total, operator)
    _closed_form.warn_of_rank(form, solution)
    status, spread = _solve.status_of(solution), _statistics.spread(total, operator)
    fit = frame_of(first).fit(
        feature_map,
        solution.weights,
        spread,
        solution.objective,
        status,
        lam=ridge,
        threshold=threshold,
        valid=valid,
        cure="lower lam",
    )
    known = tuple(columns.labels) if columns is not None and columns.of_label else None
    return RVMLFit(**shared_fields(fit), virtual_points=None, _labels=known, _plain=form.is_plain(kernel is None))
