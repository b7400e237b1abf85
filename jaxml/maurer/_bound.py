"""Maurer's generalisation bound."""

import jax
import numpy as np
from jax import Array

from jaxml import distances, losses
from jaxml._inputs import arrays, settings
from jaxml._model import kernel as _kernel
from jaxml._model.bounds import Bound
from jaxml._model.features import KernelColumns
from jaxml._model.training_rows import before_kernel, kernel_columns
from jaxml._pairs.sets import ListedPairs, TrainingPairs
from jaxml._papers import maurer as paper
from jaxml._runtime.blocks import map_rows
from jaxml._runtime.functions import Function
from jaxml._runtime.jit import jit
from jaxml.maurer import _problem
from jaxml.maurer._problem import MaurerFit
from jaxml.typing import Label, Labels, Rows


def _farthest(shared: tuple[KernelColumns | None, Array], rows: Array) -> Array:
    columns, inputs = shared
    if columns is None:
        return distances.squared_euclidean(rows, inputs).max(axis=1)
    norms = _kernel.diagonal(columns.kernel, rows)[:, None] + _kernel.diagonal(columns.kernel, inputs)
    return (norms - 2 * _kernel.gram(columns.kernel, rows, inputs)).max(axis=1) * columns.scale


@jit()
def _mean(pairs: TrainingPairs, cost: paper.Cost, z: Array) -> Array:
    return pairs.mean(cost, z)


def risk_bound(
    fit: MaurerFit, *data: Rows | Labels, delta: float = 0.05, form: str = "talk", unlabeled: Label | None = None
) -> Bound:
    """Bound the share of new pairs that the metric misclassifies. The bound holds with probability 1 - `delta`.

    It is mean hinge + (a ‖T*T‖_F / γ + √(b ln(2 ‖T*T‖_F / δ))) / √m, where γ is the margin, or the smaller of two.

    Args:
        fit: The `MaurerFit` whose risk is bounded.
        *data: Pass the training data, as `x, y` or `xa, xb, same`. Every row or pair counts equally here, whatever its
            weight was in the fit.
        delta: The bound may fail with this probability.
        form: "talk" uses a = 8 and b = 1. "paper" uses the tighter constants of Theorem 1, a = 4 and b = ½.
        unlabeled: Rows with this value in `y` are left out. Pass the value that the fit was given.

    Returns:
        A `Bound`. At ordinary sizes it is `vacuous`: above 1.

    Examples:
        >>> import jax
        >>> from jaxml import maurer
        >>> data = [[0.0], [0.1], [1.0], [1.1]], [0, 0, 1, 1]
        >>> bound = risk_bound(maurer.fit(*data, key=jax.random.key(0)), *data)
        >>> bound.vacuous, bound.violated
        (True, ('the pairs share points, so they are not independent',))

    References:
        Maurer, Learning Similarity with Operator-valued Large-margin Classifiers, JMLR 9, 2008.
        Maurer, Learning to compare, a talk on the same work.
    """
    settings.choice(form, "form", ("talk", "paper"))
    x, pairs = _problem.revisit(fit, data, unlabeled=unlabeled)
    delta = float(settings.share(delta, "delta")[0])
    norm = float(np.linalg.norm(np.asarray(fit.metric.spectrum().singular_values) ** 2))
    inputs = before_kernel(fit.metric, x)
    diameter = (
        float(map_rows(_farthest, (kernel_columns(fit.metric), inputs), inputs, width=len(inputs), least=256).max())
        ** 0.5
    )
    violated = []
    if not isinstance(pairs, ListedPairs) or len(arrays.distinct_rows(np.asarray(x))[0]) < len(x):
        violated.append("the pairs share points, so they are not independent")
    if diameter > 1 + 1e-4:
        violated.append(f"the feature space has diameter {diameter:.4g}, above 1")
    if norm < 1:
        violated.append(f"‖T*T‖_F is {norm:.4g}, below 1, so 1 stands in for it")
    hinge = jax.tree_util.Partial(paper.pair_loss, margin=fit.margin, loss=Function.of(losses.hinge, "loss"))
    margin, size, mean_hinge = float(min(fit.margin)), len(pairs), float(_mean(pairs, hinge, fit.metric._embed(x, "x")))
    terms = paper.risk_bound(mean_hinge, max(norm, 1), margin, size, delta, form)
    constants = {"gram_norm": norm, "margin": margin, "diameter": diameter, "m": size, "delta": delta}
    return Bound(sum(terms.values()), terms, constants, sum(terms.values()) >= 1, tuple(violated))
