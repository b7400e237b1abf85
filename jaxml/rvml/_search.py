"""Choosing kernel, width and λ from the training data."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxml import kernels as built_in
from jaxml._inputs import arrays, labels, settings
from jaxml._model import kernel as _kernel
from jaxml._runtime.limits import require_memory
from jaxml._runtime.progress import bar
from jaxml._runtime.pytree import describe, pytree, static
from jaxml._space import anchors as _anchors
from jaxml._space.examples import SAMPLE_ROWS, Examples
from jaxml.rvml import _fit, _leave_one_out, _targets
from jaxml.rvml._result import RVMLFit

_Kernel = Callable[..., Array] | None


class Trial(NamedTuple):
    kernel: str
    gamma: float | None
    lam: float
    accuracy: float
    """Leave-one-out 1-NN accuracy."""
    error: float
    """Leave-one-out squared distance from the virtual point."""

    def __repr__(self) -> str:
        return describe("Trial", **self._asdict())


@pytree
class SearchedFit(RVMLFit):
    kernel: Any
    """The chosen kernel with its width, for `kernel=`. None if linear won."""
    trials: tuple[Trial, ...] = static()
    """All that was tried, the winner first."""
    rows_searched: int = static()

    _shown = ("kernel",)


def _at_widths(examples: Examples, widths: Any) -> Iterator[Any]:
    if not _kernel.lacks_width(examples.kernel):
        yield examples.kernel
        return
    kernel = examples.with_width(sampled=True).kernel
    assert isinstance(kernel, _kernel.BuiltInKernel)
    for width in widths:
        yield dataclasses.replace(kernel, parameters=kernel.parameters | {"gamma": kernel.parameters["gamma"] * width})


def _trials(kernel: Any, scores: _leave_one_out.Path) -> list[Trial]:
    gamma = getattr(kernel, "parameters", {}).get("gamma")
    name = "linear" if kernel is None else kernel.name
    rows = zip(*(np.asarray(each).tolist() for each in scores), strict=True)
    return [Trial(name, None if gamma is None else float(gamma), *row) for row in rows if row[1] >= 0]


def search(
    x: Any,
    y: Any,
    *,
    key: Array,
    kernels: Sequence[_Kernel] | None = None,
    widths: Sequence[float] = (0.25, 1.0, 4.0, 16.0),
    targets: Any = "classes",
    criterion: str | None = None,
    max_rows: int = SAMPLE_ROWS,
    anchors: Any = None,
    solver: str = "cholesky",
    standardize: bool | str = "auto",
    features: Callable[..., Array] | None = None,
    sample_weight: Any = None,
    progress: bool | None = None,
) -> SearchedFit:
    """Choose kernel, width and λ by their leave-one-out scores, then fit all the rows.

    The result adds `kernel`, `trials` and `rows_searched`.

    Args:
        kernels: The candidates, with None for linear. By default linear, RBF, Laplacian and, for
            data with no negative entry, `hellinger_rbf`.
        widths: Factors on the `gamma` that a kernel takes from the data.
        criterion: "error", the squared distance from the virtual point, or 1-NN "accuracy". The error
            is less noisy and carries over from a sample, so it is the default. With transport points,
            whose scale depends on the kernel's standardisation, the default is the accuracy.
        max_rows: Candidates are scored on a random sample of at most this many rows.
        anchors: For the final fit, which is exact without them.

    >>> import jax
    >>> x = np.linspace(-1, 1, 40).reshape(40, 1)
    >>> search(x, abs(x[:, 0]) < 0.5, key=jax.random.key(0)).trials[0].accuracy > 0.9
    True
    """
    settings.not_traced("search", x, y, key)
    key, y, max_rows = settings.random_key(key), labels.values(y), settings.count(max_rows, "max_rows", 2)
    fixed_points = _targets.are_given(targets) or targets == "classes"
    criterion = criterion or ("error" if fixed_points else "accuracy")
    settings.choice(criterion, "criterion", ("error", "accuracy"))
    widths = [float(settings.number(width, "widths")[0]) for width in arrays.numbers(widths, "widths")]
    check = functools.partial(_fit.check, solver=solver, standardize=standardize, sample_weight=sample_weight)
    # An encoder runs once, not once a kernel.
    outer = None if features is None else check(x, y, "classes", None, features=features, sample_weight=None)[0]
    x = arrays.rows(x) if outer is None else outer.x
    if outer is not None and np.ndim(anchors):
        anchors = outer.admit(anchors, "anchors")
    if kernels is None:
        kernels = [None, built_in.rbf, built_in.laplacian, *([built_in.hellinger_rbf] if x.min() >= 0 else [])]
    if callable(kernels) or not len(kernels):
        raise ValueError("kernels must be a list of at least one kernel.")
    families = [check(x, y, targets, None if kernel is None else anchors, kernel=kernel) for kernel in kernels]

    n = len(families[0][0].x)
    index = np.sort(settings.host_generator(key).choice(n, min(n, max_rows), replace=False))
    size = 2 * _anchors.exact_bytes(len(index), families[0][0].x.dtype)
    require_memory(size, f"A search on {len(index)} rows", "Pass a smaller max_rows.")
    tried: list[tuple[Trial, Examples, Any, Any]] = []
    total = sum(len(widths) if _kernel.lacks_width(examples.kernel) else 1 for examples, _ in families)
    with bar("search", progress, total=total, unit=" kernels") as shown:
        for examples, rule in families:
            sample, points = examples.take(index), _targets.make(rule, examples, index)[0]
            for kernel in _at_widths(examples, widths):
                scores = _leave_one_out.path(
                    kernel, examples.scaler, sample.x, points, sample.codes, sample.weights, n, 2
                )
                tried += [(trial, examples, rule, kernel) for trial in _trials(kernel, scores)]
                shown.update()
        if not tried:
            raise ValueError("No candidate could be scored: the kernels give Gram matrices that are not finite.")
        tried.sort(key=lambda entry: (-round(entry[0].accuracy, 6) * (criterion == "accuracy"), entry[0].error))
        winner, examples, rule, kernel = tried[0]
        examples, lam = dataclasses.replace(examples, kernel=kernel), np.asarray(winner.lam, examples.x.dtype)
        points, made = _targets.make(rule, examples)
        columns = _anchors.choose(examples, anchors, key, lam, progress)
        result = _fit.closed_form(examples, points, columns, lam, made, solver, progress)
    if outer is not None:
        metric = outer.metric(result.metric.features, result.metric.weights, result.metric.threshold)
        result = dataclasses.replace(result, metric=metric)
    return SearchedFit(
        **vars(result), kernel=kernel, trials=tuple(entry[0] for entry in tried), rows_searched=len(index)
    )
