"""Choosing kernel, width and λ from the training data."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxml import kernels as built_in
from jaxml._inputs import arrays, frames, labels, settings
from jaxml._model import kernel as _kernel
from jaxml._model import stored
from jaxml._model.features import chain
from jaxml._runtime.limits import require_memory
from jaxml._runtime.padding import trim
from jaxml._runtime.progress import bar
from jaxml._runtime.pytree import describe, pytree, static
from jaxml._runtime.tracing import to_device
from jaxml._selection.contest import best
from jaxml._space import anchors as _anchors
from jaxml._space import bases, samples, supervision
from jaxml._space import examples as _examples
from jaxml._space.examples import Examples, more_rows, scaled
from jaxml._space.samples import SAMPLE_ROWS
from jaxml.rvml import _closed_form, _lam_path, _targets
from jaxml.rvml._result import RVMLFit
from jaxml.rvml._solve import Form
from jaxml.rvml._targets import TargetRule
from jaxml.typing import Anchors, Features, Kernel, Label, Labels, Numbers, Rows


@stored.kind("rvml_trial", "kernel gamma lam accuracy error")
class Trial(NamedTuple):
    """One candidate of `search`."""

    kernel: str
    gamma: float | None
    lam: float
    accuracy: float
    """Leave-one-out 1-NN accuracy."""
    error: float
    """Leave-one-out squared distance from the virtual point."""

    def __repr__(self) -> str:
        return describe("Trial", **self._asdict())


@stored.kind("rvml_searched_fit", "kernel trials rows_searched")
@pytree
class SearchedFit(RVMLFit):
    """An `RVMLFit` that also records the candidates from which its kernel and λ were chosen."""

    kernel: _kernel.Kernel | None
    """The chosen kernel with its width, ready to pass as `kernel=`. It is None if the linear candidate won."""
    trials: tuple[Trial, ...] = static()
    """Every candidate that was scored, with the winner first."""
    rows_searched: int = static()

    _shown = ("kernel",)


def _trials(kernel: _kernel.Kernel | None, scores: _lam_path.Path) -> list[Trial]:
    rows = zip(*(np.asarray(each).tolist() for each in scores), strict=True)
    return [Trial(*_kernel.name_and_gamma(kernel), *row) for row in rows if row[1] >= 0]


def search(
    x: Rows,
    y: Labels,
    *,
    key: Array,
    kernels: Sequence[Kernel | None] | None = None,
    widths: Sequence[float] = (0.25, 1.0, 4.0, 16.0),
    targets: TargetRule = "classes",
    criterion: str | None = None,
    max_rows: int = SAMPLE_ROWS,
    groups: Labels | None = None,
    anchors: Anchors | None = None,
    solver: str = "cholesky",
    rank: int | None = None,
    standardize: bool | str = "auto",
    features: Features | None = None,
    sample_weight: Numbers | None = None,
    unlabeled: Label | None = None,
    num_classes: int | None = None,
    progress: bool | None = None,
) -> SearchedFit:
    """Choose the kernel, its width and λ by leave-one-out cross-validation, then refit on all the rows.

    The arguments not listed are those of `fit`. `learn.space` describes the ones that all learners share.

    Args:
        key: The sample of rows, and any anchors, are drawn with this random key.
        kernels: These are the candidates, with None for linear. The default is linear, RBF, Laplacian and, for
            data with no negative entry, `hellinger_rbf`.
        widths: A kernel that estimates its `gamma` from the data is tried with `gamma` times each of these factors.
        targets: This chooses the virtual points, as in `fit`.
        criterion: "error" ranks candidates by the squared distance from the virtual point, and "accuracy" by 1-NN
            accuracy. The error is the default for class points and arrays of targets, because it is less noisy and
            carries over from a sample to all rows. Otherwise the default is the accuracy, because the scale of
            transport points depends on the kernel's standardisation.
        max_rows: Candidates are scored on a random sample of at most this many rows.
        groups: Each row has a group label, and rows of one group are held out together. Without it, duplicates
            and near duplicates are left out together.
        anchors: Only the final fit uses anchors. Without them, it uses the exact kernel.
        solver: The final fit uses this solver, as in `fit`.
        rank: The final fit keeps this many dimensions.

    Returns:
        A `SearchedFit`, which adds `kernel`, `trials` and `rows_searched`.

    Examples:
        >>> import jax
        >>> x = np.linspace(-1, 1, 40).reshape(40, 1)
        >>> search(x, abs(x[:, 0]) < 0.5, key=jax.random.key(0)).trials[0].accuracy > 0.8
        True
    """
    y, sample_weight = labels.labelled_only(y, sample_weight, unlabeled)
    settings.require_eager("search", x, y, key, widths, targets, sample_weight, anchors, groups)
    key, y, max_rows = settings.random_key(key), labels.values(y), settings.count(max_rows, "max_rows", 2)
    criterion = criterion or ("error" if _targets.are_fixed(targets) else "accuracy")
    settings.choice(criterion, "criterion", ("error", "accuracy"))
    widths = [float(settings.number(width, "widths")[0]) for width in arrays.numbers(widths, "widths")]
    shared: dict[str, Any] = {
        "key": key,
        "standardize": standardize,
        "sample_weight": sample_weight,
        "unlabeled": unlabeled,
        "num_classes": num_classes,
        "progress": progress,
    }
    # Run the encoder once here, so that it does not run again for each kernel.
    outer = None if features is None else _examples.check(x, features=features, standardize=standardize)
    x, shared["names"] = (arrays.rows(x), frames.names_of(x)) if outer is None else (trim(outer.x, outer.rows), None)
    if outer is not None and arrays.shape(anchors):
        anchors = more_rows(outer, anchors, "anchors")
    if kernels is None:
        kernels = [None, built_in.rbf, built_in.laplacian, *([built_in.hellinger_rbf] if x.min() >= 0 else [])]
    if callable(kernels) or not len(kernels):
        raise ValueError("kernels must be a list of at least one kernel.")
    families = [
        _closed_form.check(
            x, y, targets, solver, rank=rank, kernel=kernel, anchors=None if kernel is None else anchors, **shared
        )
        for kernel in kernels
    ]

    settings.require_eager("search", [(examples.x, examples.kernel) for examples, *_ in families])
    first = families[0][0]
    sources = (
        None
        if groups is None
        else np.asarray(supervision.aligned(first, labels.group_codes(groups, first.raw), "groups"))
    )
    counted = samples.scattered(len(first.x), len(first.x), first.weights)
    index = np.sort(
        counted[settings.host_generator(key).choice(len(counted), min(len(counted), max_rows), replace=False)]
    )
    index = samples.with_pairs(index, np.asarray(first.codes), first.weights)
    size = 2 * _anchors.exact_bytes(len(index), first.x.dtype)
    require_memory(size, f"A search on {len(index)} rows", "Pass a smaller max_rows.")
    tried: list[tuple[Trial, _kernel.Kernel | None, tuple[Examples, TargetRule, Form]]] = []
    total = sum(len(widths) if _kernel.lacks_width(examples.kernel) else 1 for examples, *_ in families)
    with bar("search", progress, total=total, unit=" kernels") as shown:
        for examples, rule, form in families:
            examples, size = scaled(examples), min(len(examples.x), max_rows)
            sample = samples.of_rows(index, size, examples.weights, examples.dtype)
            points, apart = _targets.make(rule, examples, index, size)[0], None if sources is None else sources[index]
            for kernel in bases.at_widths(examples, widths, supervision.sample(examples)):
                at_width = dataclasses.replace(examples, kernel=kernel)
                scores = _lam_path.path(at_width, sample, points, form.intercept, 2, apart)
                tried += [(trial, kernel, (examples, rule, form)) for trial in _trials(kernel, scores)]
                shown.update()
        if not tried:
            raise ValueError("No candidate could be scored: the kernels give Gram matrices that are not finite.")
        merits = np.array([(trial.accuracy * (criterion == "accuracy"), trial.error) for trial, *_ in tried])
        winner, kernel, (examples, rule, form) = tried[best(*merits.T)]
        lam = np.asarray(winner.lam, examples.x.dtype)
        examples = dataclasses.replace(examples, kernel=kernel)
        points, made = _targets.make(rule, examples)
        result = _closed_form.closed_form(*_closed_form.feature_space(examples, lam), points, lam, form, made)
    if outer is not None:
        features, shape = to_device(chain(outer.front, result.metric.features)), outer.raw.shape[1:]
        metric = dataclasses.replace(result.metric, features=features, input_shape=shape, _columns=outer.names)
        result = dataclasses.replace(result, metric=metric)
    others = (tried[place][0] for place in np.lexsort((merits[:, 1], -merits[:, 0].round(6))))
    trials = winner, *(trial for trial in others if trial is not winner)
    return SearchedFit(**vars(result), kernel=to_device(kernel), trials=trials, rows_searched=len(index))
