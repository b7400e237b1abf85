"""The paper's two generalisation bounds."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxml import distances, virtual_points
from jaxml._inputs import arrays, frames, labels, settings
from jaxml._model.bounds import Bound
from jaxml._model.metric import column_names
from jaxml._model.training_rows import squared_feature_norms
from jaxml._papers import rvml as paper
from jaxml._runtime.blocks import map_rows, sum_rows
from jaxml._runtime.limits import require_memory
from jaxml._runtime.types import AnyArray
from jaxml.rvml._result import RVMLFit, columns_of
from jaxml.typing import Labels, Rows


def _class_points(fit: RVMLFit, y: np.ndarray) -> AnyArray:
    width = fit.metric.weights.shape[1]
    require_memory(24 * len(y) * width, f"A bound on {len(y)} rows in {width} classes", "Pass a sample of the rows.")
    if fit._labels is None:
        return virtual_points.classes(y, width)
    classes, codes = labels.unique(y)
    return columns_of(fit._labels, classes)[codes, None] == np.arange(width)


def _training_rows(fit: RVMLFit, x: Rows) -> AnyArray:
    if not isinstance(fit, RVMLFit):
        raise TypeError(f"fit must be a result of rvml, got {type(fit).__name__}.")
    return arrays.rows(frames.matched(x, column_names(fit.metric), "x"))


def _points(fit: RVMLFit, x: AnyArray, y: Labels | None, targets: Rows | None) -> np.ndarray:
    if not fit._plain:
        raise ValueError("The paper's bounds do not cover a fit with rank=, or a kernel's without intercept=False.")
    if targets is None:
        targets = fit.virtual_points
    if targets is None:
        targets = _class_points(fit, labels.values(y))
    points = arrays.columns(targets, "targets")
    arrays.same_length(x, "x", points, "the virtual points")
    arrays.same_width(points, "targets", fit.metric.weights, "the embedding")
    return np.asarray(arrays.floats(points))


def _consistency(
    fit: RVMLFit, x: AnyArray, v: np.ndarray, delta: float, x_norm: float | None, v_norm: float | None
) -> Bound:
    delta, n, lam = float(settings.share(delta, "delta")[0]), len(v), float(fit.lam)  # type: ignore[arg-type]
    seen = {
        "x_norm": float(squared_feature_norms(fit.metric, x).max()) ** 0.5,
        "v_norm": float(np.linalg.norm(v, axis=1).max()),
    }
    given = {"x_norm": x_norm, "v_norm": v_norm}
    used = {
        name: seen[name] if value is None else float(settings.number(value, name)[0]) for name, value in given.items()
    }
    violated = [
        f"a row has norm {seen[name]:.4g}, above {name}" for name in used if seen[name] > used[name] * (1 + 1e-5)
    ]
    if not fit.converged:
        violated.append("the fit did not reach the optimum")
    risk = float(np.sum((np.asarray(fit.metric(x), np.float64) - v) ** 2) / n)
    terms = paper.consistency_bound(risk, used["x_norm"], used["v_norm"], lam, n, delta)
    value = sum(terms.values())
    # The zero map has risk at most Cᵥ².
    return Bound(
        value, terms, used | {"n": n, "lam": lam, "delta": delta}, value >= used["v_norm"] ** 2, tuple(violated)
    )


def consistency_bound(
    fit: RVMLFit,
    x: Rows,
    y: Labels | None = None,
    *,
    targets: Rows | None = None,
    delta: float = 0.05,
    x_norm: float | None = None,
    v_norm: float | None = None,
) -> Bound:
    """Bound the expected squared error ‖metric(x) - v‖² on new rows, from the training data of an unweighted fit.

    With R the training error and B = (1 + Cₓ/√λ)², it is R + 8 Cᵥ² Cₓ² B / (λn) + (16 Cₓ²/λ + 1) Cᵥ² B √(ln(1/δ) / 2n).

    Args:
        fit: The `RVMLFit` to bound must have no `rank` and, if it has a kernel, no intercept.
        x: Pass the rows that it was trained on.
        y: Pass their labels if the fit used class points.
        targets: Pass their virtual points if the fit did not keep them.
        delta: The bound may fail with this probability.
        x_norm: This is Cₓ, which must bound the norm of every feature vector, including unseen ones. It defaults to the
            largest in the sample.
        v_norm: This is Cᵥ, which must bound the norm of every virtual point. It defaults to the largest in the sample.

    Returns:
        A `Bound`, which is `vacuous` if the zero map does as well.

    Examples:
        >>> from jaxml import rvml
        >>> x, y = [[0.0], [1.0]], [0, 1]
        >>> consistency_bound(rvml.fit(x, y, lam=0.1), x, y).vacuous
        True

    References:
        Perrot and Habrard, Regressive Virtual Metric Learning, NIPS 2015.
    """
    settings.require_eager("consistency_bound", fit, x, y, targets, delta, x_norm, v_norm)
    x = _training_rows(fit, x)
    return _consistency(fit, x, _points(fit, x, y, targets), delta, x_norm, v_norm)


def _extremes(shared: tuple[Array, Array], v: Array, codes: Array) -> tuple[Array, Array]:
    squares, same = distances.euclidean(v, shared[0]) ** 2, codes[:, None] == shared[1]
    return jnp.where(same, squares, 0).max(axis=1), jnp.where(same, jnp.inf, squares).min(axis=1)


def _pair_costs(shared: tuple[Array, ...], counted: Array, z: Array, codes: Array) -> Array:
    all_z, all_codes, same_margin, different_margin = shared
    squares = distances.squared_euclidean(z, all_z)
    excess = jnp.where(codes[:, None] == all_codes, squares - same_margin, different_margin - squares)
    return jnp.sum(counted * jnp.maximum(excess, 0).mean(axis=1))


def pair_bound(
    fit: RVMLFit,
    x: Rows,
    y: Labels,
    *,
    targets: Rows | None = None,
    delta: float = 0.05,
    x_norm: float | None = None,
    v_norm: float | None = None,
) -> Bound:
    """Bound the pair risk E[r (d² - margin_r)]₊ of Jin, Wang and Zhou by 8 times `consistency_bound`.

    The arguments not listed here are those of `consistency_bound`.

    Args:
        fit: The `RVMLFit` to bound must have no `rank` and, if it has a kernel, no intercept.
        y: The labels of the training rows say which pairs are same (r = +1) and which are different (r = -1).

    Returns:
        A `Bound` whose `constants` add `same_margin` and `different_margin`, which come from the virtual points,
        and `pair_risk`, the mean over all ordered pairs of `x`. That is at most `terms["empirical_risk"]`.

    Examples:
        >>> from jaxml import rvml
        >>> x, y = [[0.0], [1.0]], [0, 1]
        >>> round(pair_bound(rvml.fit(x, y, lam=0.1), x, y).constants["different_margin"], 3)
        1.0

    References:
        Perrot and Habrard, Regressive Virtual Metric Learning, NIPS 2015.
    """
    settings.require_eager("pair_bound", fit, x, y, targets, delta, x_norm, v_norm)
    x = _training_rows(fit, x)
    v, codes = _points(fit, x, y, targets), labels.encode(y, x).codes
    labels.require_two_classes(codes)
    base, z = _consistency(fit, x, v, delta, x_norm, v_norm), np.asarray(fit.metric(x))
    v = v.astype(z.dtype)
    within, across = map_rows(_extremes, (v, codes), v, codes, width=v.size)
    margins = paper.pair_margins(within, across)
    risk = float(sum_rows(_pair_costs, (z, codes, *margins), z, codes, width=len(z))) / len(z)
    constants = {"same_margin": float(margins[0]), "different_margin": float(margins[1]), "pair_risk": risk}
    value = sum((terms := paper.pair_bound(base.terms)).values())
    # The zero map pays the margin on different pairs, and nothing on the others.
    return Bound(value, terms, base.constants | constants, value >= float(margins[1]), base.violated)
