"""RVML's main entry point, `fit`."""

from collections.abc import Callable
from typing import Any

import optax
from jax import Array
from jax.typing import ArrayLike

from jaxml._inputs import settings
from jaxml._model.metric import Metric
from jaxml._runtime.progress import bar
from jaxml._space.examples import scaled
from jaxml.rvml import _closed_form, _descent, _lam_path, _sparse, _targets
from jaxml.rvml._result import RVMLFit
from jaxml.rvml._targets import TargetRule
from jaxml.typing import Anchors, Features, Kernel, Label, Labels, Numbers, Rows


def fit(
    x: Rows,
    y: Labels | None = None,
    *,
    kernel: Kernel | None = None,
    targets: TargetRule = "classes",
    lam: ArrayLike | None = None,
    anchors: Anchors | None = None,
    solver: str = "auto",
    intercept: bool | None = None,
    rank: int | None = None,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int | None = None,
    max_steps: int = 20_000,
    tol: float = 1e-6,
    key: Array | None = None,
    standardize: bool | str = "auto",
    features: Features | None = None,
    sample_weight: Numbers | None = None,
    unlabeled: Label | None = None,
    num_classes: int | None = None,
    init: Metric | None = None,
    callback: Callable[[RVMLFit], bool | None] | None = None,
    progress: bool | None = None,
) -> RVMLFit:
    """Learn a metric by ridge regression of each example onto its virtual point.

    It minimises ‖XL - V‖² / n + lam ‖L‖². `learn.space` and `learn.minimize` describe the arguments
    that all learners share.

    Args:
        y: Pass one label a row or, for multi-label data, a matrix of flags with a column for each label. It can be None
            if `targets` is an array.
        targets: This chooses the virtual points. Pass "classes" for one-hot points, "transport" for optimal transport
            to landmarks, an array with a row for each example, or a function of the scaled rows and integer labels,
            such as a partial of `virtual_points.transport`. With "propagate", or a partial of
            `virtual_points.propagate`, the rows marked `unlabeled` get points too, and are not dropped.
        lam: The ridge penalty has this weight. The default is the power of ten with the best leave-one-out 1-NN
            accuracy or, with no `y` or with propagated points, the least squared error. With a kernel, that
            error also decides among accuracies within a standard error. Copies of a row are left out together.
        solver: "lu" uses `jnp.linalg.solve`, "cholesky" uses a Cholesky factorisation, and "cg" uses conjugate
            gradients, which suit many anchors and keep sparse rows sparse. "auto" picks "cg" for large sparse rows,
            "lu" for other linear fits and small ones, and otherwise the cheapest.
        intercept: If true, an unpenalised constant is fitted too, so that shifting the targets changes no distance.
            By default there is one if `targets` is an array that comes with no `y`, or that lies far from 0.
        rank: Only the best `rank` dimensions are kept, instead of one for each class. This implies `intercept`.
        optimizer: An optax optimiser replaces the closed form with gradient descent. Each step uses all the rows, or
            `batch_size` of them. `max_steps` and `tol` apply only to this descent.
        key: A random key is needed only to draw anchors or batches.

    Returns:
        An `RVMLFit`.

    Examples:
        >>> x = [[0.0, 0.0], [0.1, 5.0], [1.0, 0.1], [1.1, 4.9]]
        >>> fit(x, ["a", "a", "b", "b"], lam=1e-3).metric.same(x[0], x).tolist()
        [True, True, False, False]

    References:
        Perrot and Habrard, Regressive Virtual Metric Learning, NIPS 2015.
    """
    descent = {"batch_size": batch_size, "init": init, "callback": callback}
    if optimizer is None and (given := [name for name, value in descent.items() if value is not None]):
        raise ValueError(f"{given[0]} needs optimizer=: the closed form takes no steps. For batches, see fit_stream.")
    if optimizer is not None and rank is not None:
        raise ValueError("rank needs the closed form: leave optimizer out, or use metric.truncate afterwards.")
    shared: dict[str, Any] = {"sample_weight": sample_weight, "unlabeled": unlabeled, "num_classes": num_classes}
    if all(each is None for each in (kernel, anchors, features, optimizer)) and _sparse.serves(x, targets, lam, solver):
        return _sparse.fit(x, y, targets, lam, intercept, rank, standardize, **shared)

    propagates = _targets.are_propagated(targets)
    examples, targets, form = _closed_form.check(
        x, y, targets, solver, intercept, rank, holds_rows_out=False, kernel=kernel, anchors=anchors, key=key,
        standardize=standardize, features=features, progress=progress, linear_in_weights=optimizer is None, **shared,
    )  # fmt: skip
    lam, valid = (None, True) if lam is None else settings.number(lam, "lam", examples.x.dtype, zero_ok=True)
    with bar("RVML", progress, total=3, unit=" stages") as stages:
        points, made = _targets.make(targets, examples)
        stages.update()
        if lam is None:
            # A linear fit gets its scaler from the pass that sums its products.
            examples = examples if examples.kernel is None else scaled(examples)
            lam = _lam_path.choose_lam(examples, points, form.intercept)
        if propagates:
            examples = _targets.with_likeliest_labels(examples, points.values)
        stages.update()
        if optimizer is None:
            return _closed_form.closed_form(*_closed_form.feature_space(examples, lam), points, lam, form, made, valid)
    return _descent.fit_by_descent(
        examples, points, form, made, lam=lam, optimizer=optimizer, batch_size=batch_size, max_steps=max_steps, tol=tol,
        key=key if batch_size else None, init=init, callback=callback, progress=progress,
    )  # fmt: skip
