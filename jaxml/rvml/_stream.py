"""RVML in one pass over batches."""

from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxml._inputs import arrays, labels, settings
from jaxml._inputs import streams as _streams
from jaxml._space import anchors as _anchors
from jaxml._space import coordinates as _coordinates
from jaxml._space import examples as _examples
from jaxml._space.coordinates import Basis
from jaxml._space.examples import Examples
from jaxml.rvml import _solve, _statistics
from jaxml.rvml._result import RVMLFit
from jaxml.rvml._targets import Targets


def _targets_of(y: Any, x: Any, num_classes: int | None, seen: dict[Any, int]) -> Targets:
    """Class points, with labels numbered as `seen` has them and new ones added, or else `y` itself."""
    if num_classes is None:
        points = arrays.columns(y, "y")
        arrays.same_length(x, "x", points, "y")
        return Targets(arrays.cast(points, x.dtype))
    encoded = labels.encode(y, x)
    if encoded.classes is None:
        return Targets(labels.encode(y, x, num_classes=num_classes).codes, num_classes)
    for label in encoded.classes.tolist():
        if label not in seen:
            free = sorted(set(range(num_classes)) - set(seen.values()))
            if not free:
                raise ValueError(f"y brings the classes to {num_classes + 1}, but num_classes is {num_classes}.")
            seen[label] = int(label) if label in free else free[0]
    return Targets(np.array([seen[label] for label in encoded.classes.tolist()], np.int32)[encoded.codes], num_classes)


def _basis_from(first: Examples, anchors: Any, key: Any, lam: Any, progress: bool | None) -> Basis:
    _anchors.require_room(first, anchors)
    if first.kernel is None:
        _solve.require_linear_room(first.x.shape[1], first.x.shape[1], first.x.dtype)
        return Basis(first.rough_scaler)
    _streams.require_enough_rows(anchors, len(first.x))
    first = first.with_width(sampled=True)
    columns = _anchors.choose(first, anchors, key, lam, progress, exact_ok=False)
    assert columns is not None
    return _coordinates.anchored_basis(first.scaler, columns)


def fit_stream(
    batches: Iterable[tuple[Any, ...]],
    *,
    lam: ArrayLike,
    num_classes: int | None = None,
    kernel: Callable[..., Array] | None = None,
    anchors: Any = None,
    key: Array | None = None,
    solver: str = "lu",
    standardize: bool | str = "auto",
    features: Callable[..., Array] | None = None,
    progress: bool | None = None,
) -> RVMLFit:
    """`fit` in one pass over batches `(x, y)` or `(x, y, sample_weight)`, holding one at a time.

    With `num_classes`, y is labels of any kind. Without, it is a matrix of virtual points. A linear
    fit equals `fit` on all the rows. A kernel needs `anchors`, and takes its scaling, its width and any
    anchors not given as an array from the first batch, which should then be typical of the rest.

    >>> batches = [([[0.0], [0.2]], ["a", "a"]), ([[1.0], [1.2]], ["b", "b"])]
    >>> fit_stream(batches, num_classes=2, lam=1e-3).metric.same([0.0], [[0.1], [1.1]]).tolist()
    [True, False]
    """
    settings.choice(solver, "solver", _solve.SOLVERS)
    settings.number(lam, "lam", zero_ok=True)
    _streams.require_anchors(kernel, anchors)
    num_classes = None if num_classes is None else settings.count(num_classes, "num_classes", 2)
    seen: dict[Any, int] = {}
    total = None
    for number, (x, y, *weights) in _streams.batches_of(
        batches, {2: "(x, y)", 3: "(x, y, sample_weight)"}, "RVML", progress
    ):
        with _streams.in_batch(number):
            if num_classes is None and np.ndim(y) < 2:
                raise ValueError("y is a vector: pass num_classes= if it holds labels, or make it a column of targets.")
            if total is None:
                first = _examples.check(x, kernel=kernel, standardize=standardize, features=features, labelled=False)
                basis = _basis_from(first, anchors, key, lam, progress)
            x = first.x if total is None else first.admit(x, "x")
            frequencies = arrays.frequencies(weights[0], x) if weights else None
            own = _statistics.accumulate(basis, x, _targets_of(y, x, num_classes, seen), frequencies)
            total = own if total is None else total.merge(own)
    assert total is not None
    if len(seen) == 1:
        raise ValueError("y has 1 class in the whole stream, and at least 2 classes are needed.")
    ridge, valid = settings.number(lam, "lam", first.x.dtype, zero_ok=True)
    feature_map, solution, operator = _statistics.solve_in(basis, total, ridge, first.standardize, solver)
    threshold = 1.0 if num_classes is None else _statistics.class_threshold(total, operator)
    converged = jnp.asarray(valid & _solve.require_regular(solution.regular))
    return RVMLFit(
        first.metric(feature_map, solution.weights, threshold), solution.objective, converged, ridge, None, None
    )
