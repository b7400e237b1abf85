"""Metric learning for clustering with side information."""

from typing import Unpack

import numpy as np
from jax import Array

from jaxml._inputs import settings
from jaxml._model.result import Fit
from jaxml._runtime.driver import Iterate
from jaxml._runtime.status import Status
from jaxml._space.space import is_linear
from jaxml.baselines._options import DescentOptions, TupleDescentOptions
from jaxml.baselines._spanned import Constraints, Spanned, inverse_root
from jaxml.typing import Labels, Rows

__all__ = ["fit", "fit_pairs"]


def _solve(data: Spanned, pairs: Constraints, lam: float | None) -> Fit:
    if lam is None:
        lam = 10.0 if is_linear(data.space) else 0.1
    lam, width = float(settings.number(lam, "lam", zero_ok=True)[0]), data.x.shape[1]
    kinds = pairs.same, ~pairs.same
    near, far = (data.differences(*(side[kind] for side in pairs.members)) for kind in kinds)
    pulls, pushes = (pairs.weights[kind] / pairs.weights[kind].sum() for kind in kinds)
    if not far.scatter(pushes).any():  # No metric parts them.
        return data.fit(np.zeros((width, width)), Iterate(None, 0.0, 0, Status.CONVERGED), lam)
    scatter = near.scatter(pulls)
    scatter += 1e-9 * (scatter.trace() or 1) / width * np.eye(width)
    whitener = inverse_root(scatter, lam)

    def spread(operator: np.ndarray) -> tuple[float, np.ndarray]:
        z, squares = far.embedded(operator)
        lengths = np.sqrt(squares) + 1e-100
        return pushes @ lengths, far.scatter(pushes / lengths, z)

    def objective(operator: np.ndarray) -> tuple[float, np.ndarray]:
        # Both terms grow as M does, so the constraint can be divided out.
        (mean, outward), inward, matrix = spread(operator), scatter @ operator, operator.T @ operator
        weight = lam * np.linalg.norm(scatter) / np.linalg.norm(matrix)
        value = (np.sum(operator * inward) + weight * np.sum(matrix**2)) / mean**2
        return value, 2 * (inward + weight * operator @ matrix) / mean**2 - 2 * value * outward / mean

    first = whitener / spread(whitener)[0]
    return data.minimize("MMC", objective, whitener, first, lam, lambda operator: operator / spread(operator)[0])


def fit(
    x: Rows, y: Labels, *, key: Array, num_constraints: int | None = None, lam: float | None = None,
    **options: Unpack[DescentOptions],
) -> Fit:  # fmt: skip
    """Minimise the mean d² of same pairs, subject to the mean d of different pairs being at least 1.

    Args:
        num_constraints: This many same pairs are drawn, and as many different ones. The default is 20 times the squared
            number of classes, kept between 200 and 20000.
        lam: The penalty lam ‖S‖ ‖M‖ is added, in Frobenius norms, where S is the scatter of the same pairs. The paper
            has no penalty, but its optimum keeps too few directions for k-NN. The default is 10, or 0.1 with a kernel.
        **options: These are the keywords of `learn.space` except `targets`, and `init`, `callback`, `max_steps`
            (default 2000) and `tol` (default 1e-5) as in `learn.minimize`.

    Returns:
        A `Fit`.

    Examples:
        >>> import jax
        >>> x = [[0.0, 0.0], [0.1, 5.0], [0.0, 2.0], [1.0, 0.1], [1.1, 4.9], [1.1, 3.0]]
        >>> distances = fit(x, [0, 0, 0, 1, 1, 1], key=jax.random.key(0)).metric.distance(x[0], x)
        >>> bool(distances[2] < distances[3])
        True

    References:
        Xing, Ng, Jordan and Russell, Distance Metric Learning, with Application to Clustering with
        Side-Information, NIPS 2002.
    """
    data = Spanned.from_labels(x, y, key, options)
    return _solve(data, data.draw_pairs(num_constraints, key), lam)


def fit_pairs(
    xa: Rows, xb: Rows, same: Labels, *, key: Array | None = None, lam: float | None = None,
    **options: Unpack[TupleDescentOptions],
) -> Fit:  # fmt: skip
    """Learn an MMC metric from a list of same and different pairs. The other arguments are those of `fit`.

    Args:
        xa: Row i is the first member of pair i.
        xb: Row i is the second member of pair i.
        same: Entry i says whether pair i is a same pair, as a boolean, 1 / 0 or +1 / -1.

    Returns:
        A `Fit`.

    Examples:
        >>> xa, xb = [[0.0, 0.0], [0.0, 0.0]], [[0.1, 5.0], [1.0, 0.1]]
        >>> fit_pairs(xa, xb, [1, -1]).metric.distance(xa, xb).argmin().item()
        0
    """
    return _solve(*Spanned.from_tuples({"xa": xa, "xb": xb}, same, key, options), lam)
