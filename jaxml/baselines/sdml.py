"""Sparse-determinant metric learning."""

from typing import Unpack

import numpy as np
from jax import Array

from jaxml._inputs import settings
from jaxml._model.result import Fit
from jaxml._runtime.driver import Iterate, Solver
from jaxml._runtime.limits import require_memory
from jaxml._runtime.status import Status
from jaxml.baselines._options import DescentOptions, TupleDescentOptions
from jaxml.baselines._spanned import Constraints, Spanned
from jaxml.typing import Labels, Rows

__all__ = ["fit", "fit_pairs"]

# By default `balance` is this share of the value at which the objective would become unbounded.
_SHARE = 0.5


def _solve(data: Spanned, pairs: Constraints, balance: float | None, lam: float) -> Fit:
    # The penalty is on the entries of M, so this works on the space's own axes.
    lam, width = float(settings.number(lam, "lam", zero_ok=True)[0]), len(data.axes)
    require_memory(96 * width**2, f"SDML in {width} dimensions", "Reduce the columns with features=.", on_host=True)
    signed = data.differences(*pairs.members).scatter(np.where(pairs.same, 1, -1) * pairs.weights)
    signed = data.axes @ signed @ data.axes.T
    least, most = np.linalg.eigvalsh(signed)[[0, -1]]
    if balance is None:
        balance = _SHARE / (-least if least < 0 else most or 1)
    elif float(settings.number(balance, "balance")[0]) * least <= -1:
        raise ValueError(
            f"balance is {balance}, which leaves the objective unbounded. It must be below {-1 / least:.4g}."
        )
    identity = np.eye(len(signed))
    linear, penalties, first = identity + balance * signed, lam * (1 - identity), data.first()

    def steps() -> Solver[np.ndarray]:
        """The alternating direction method: one copy of M stays definite, and the other sparse."""
        sparse, dual = identity if first is None else data.axes @ first @ first.T @ data.axes.T, 0 * identity
        for count in range(1, data.max_steps + 1):
            values, vectors = np.linalg.eigh(sparse - dual - linear)
            definite = vectors * (values + np.sqrt(values**2 + 4)) / 2 @ vectors.T
            before, sparse = sparse, np.sign(definite + dual) * np.maximum(np.abs(definite + dual) - penalties, 0)
            dual += definite - sparse
            residual = np.sum((definite - sparse) ** 2 + (sparse - before) ** 2)
            yield (last := Iterate(definite, value(definite), count))
            if residual <= 1e-3 * data.tol * np.sum(sparse**2):
                return Iterate(sparse, value(sparse), count, Status.CONVERGED)
        return last._replace(status=Status.OUT_OF_STEPS)

    def value(matrix: np.ndarray) -> float:
        return np.sum(linear * matrix + penalties * np.abs(matrix)) - np.linalg.slogdet(matrix)[1]

    return data.solved("SDML", steps(), lambda matrix: data.axes.T @ np.linalg.cholesky(matrix), lam)


def fit(
    x: Rows, y: Labels, *, key: Array, num_constraints: int | None = None, balance: float | None = None,
    lam: float = 0.01,
    **options: Unpack[DescentOptions],
) -> Fit:  # fmt: skip
    """Minimise trace((I + balance · L) M) - log det M + lam Σ |Mᵢⱼ| off the diagonal: a graphical lasso.

    L is the mean of ±δδᵀ over the differences δ of same and different pairs.

    Args:
        num_constraints: This many same pairs are drawn, and as many different ones. The default is 20 times the squared
            number of classes, kept between 200 and 20000.
        balance: The pairs' term has this weight. The default is half the value that makes the objective unbounded.
        lam: The L1 penalty has this weight. A larger value leaves more zeros in M.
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
        Qi, Tang, Zha, Chua and Zhang, An Efficient Sparse Metric Learning in High-dimensional Space, ICML 2009.
    """
    data = Spanned.from_labels(x, y, key, options)
    return _solve(data, data.draw_pairs(num_constraints, key), balance, lam)


def fit_pairs(
    xa: Rows, xb: Rows, same: Labels, *, key: Array | None = None, balance: float | None = None,
    lam: float = 0.01,
    **options: Unpack[TupleDescentOptions],
) -> Fit:  # fmt: skip
    """Learn an SDML metric from a list of same and different pairs. The other arguments are those of `fit`.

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
    return _solve(*Spanned.from_tuples({"xa": xa, "xb": xb}, same, key, options), balance, lam)
