"""Metric learning from relative comparisons, by least squares."""

from typing import Unpack

import numpy as np
from jax import Array

from jaxml._inputs import settings
from jaxml._model.result import Fit
from jaxml._space.space import is_linear
from jaxml.baselines._options import DescentOptions, TupleDescentOptions
from jaxml.baselines._spanned import Spanned, inverse_root, log_det_divergence
from jaxml.typing import Labels, Rows

__all__ = ["fit", "fit_quadruplets"]


def _solve(data: Spanned, members: tuple[np.ndarray, ...], weights: np.ndarray, lam: float | None) -> Fit:
    near, far = data.differences(*members[:2]), data.differences(*members[2:])
    if lam is None:
        lam = 0.01 if is_linear(data.space) else 1e-4
    lam = float(settings.number(lam, "lam")[0])

    def objective(operator: np.ndarray) -> tuple[float, np.ndarray]:
        (z_near, short), (z_far, long) = near.embedded(operator), far.embedded(operator)
        short, long = np.sqrt(short) + 1e-100, np.sqrt(long) + 1e-100
        excess, (value, gradient) = np.maximum(short - long, 0), log_det_divergence(operator)
        pulls = 2 * weights * excess
        slope = near.scatter(pulls / short, z_near) - far.scatter(pulls / long, z_far)
        return weights @ excess**2 + lam * value, slope + lam * gradient

    identity = np.eye(data.x.shape[1])
    return data.minimize("LSML", objective, inverse_root(lam * identity + near.scatter(weights), 0), identity, lam)


def fit(
    x: Rows, y: Labels, *, key: Array, num_constraints: int | None = None, lam: float | None = None,
    **options: Unpack[DescentOptions],
) -> Fit:  # fmt: skip
    """Minimise the mean of [d(a, b) - d(c, d)]₊² + lam D(M, I), so that similar pairs end up the closer ones.

    Rows a and b share a class, and rows c and d do not. D is the LogDet divergence. The prior I is the identity,
    which is the Euclidean metric on the scaled input.

    Args:
        x: The examples lie along the first axis.
        y: Each row has one label.
        key: The pairs, and any anchors, are drawn with this random key.
        num_constraints: This many similar pairs are drawn, and as many dissimilar ones. The default is 20 times the
            square of the number of classes, kept between 200 and 20000.
        lam: This is the weight of the prior. The default is 0.01, or 0.0001 with a kernel.
        **options: `learn.space` describes the options that all learners share. `init`, `callback`, `max_steps`
            (2000 by default) and `tol` (1e-5) are as in `learn.minimize`, but the callback runs at every step.

    Returns:
        A `Fit`.

    Examples:
        >>> import jax
        >>> x = [[0.0, 0.0], [0.1, 5.0], [0.0, 2.0], [1.0, 0.1], [1.1, 4.9], [1.1, 3.0]]
        >>> distances = fit(x, [0, 0, 0, 1, 1, 1], key=jax.random.key(0)).metric.distance(x[0], x)
        >>> bool(distances[2] < distances[3])
        True

    References:
        Liu, Guo, Zhang, Jojic and Wang, Metric Learning from Relative Comparisons by Minimizing Squared Residual,
        ICDM 2012.
    """
    data = Spanned.from_labels(x, y, key, options)
    pairs = data.draw_pairs(num_constraints, key)
    weights = pairs.weights[pairs.same] * pairs.weights[~pairs.same]
    members = tuple(side[kind] for kind in (pairs.same, ~pairs.same) for side in pairs.members)
    return _solve(data, members, weights / weights.sum(), lam)


def fit_quadruplets(
    a: Rows, b: Rows, c: Rows, d: Rows, *, key: Array | None = None, lam: float | None = None,
    **options: Unpack[TupleDescentOptions],
) -> Fit:  # fmt: skip
    """Fit LSML to given quadruplets instead of class labels. For triplets, pass the anchor as both `a` and `c`.

    Args:
        a: Row i is the first member of the pair that should be closer: the aim is d(a[i], b[i]) < d(c[i], d[i]).
        b: Row i is the second member of that pair.
        c: Row i is the first member of the pair that should be farther apart.
        d: Row i is the second member of that pair.
        key: A random key is needed only to draw a kernel's anchors.
        lam: This is the weight of the prior, as in `fit`.
        **options: These are the options of `fit`, except for `unlabeled` and `num_classes`.

    Returns:
        A `Fit`.

    Examples:
        >>> a, b, d = [[0.0, 0.0]], [[0.1, 5.0]], [[1.0, 0.1]]
        >>> metric = fit_quadruplets(a, b, a, d, standardize=False).metric
        >>> bool(metric.distance(a, b)[0] < 1.1 * metric.distance(a, d)[0])
        True
    """
    data, found = Spanned.from_tuples({"a": a, "b": b, "c": c, "d": d}, None, key, options)
    return _solve(data, found.members, found.weights, lam)
