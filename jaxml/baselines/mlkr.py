"""Metric learning for kernel regression."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxml import learn
from jaxml._inputs import arrays, settings
from jaxml._model.metric import Metric
from jaxml._runtime.driver import wrap_callback
from jaxml._runtime.numerics import dot
from jaxml._runtime.tracing import as_jax, to_host
from jaxml.baselines.nca import _neighbour_weights
from jaxml.typing import Anchors, Features, Kernel, Numbers, Rows

__all__ = ["fit"]

# Targets are rescaled if their spread is above 2**_SAFE_EXPONENT or below its inverse. The optimiser squares the
# gradient of a squared error, which could overflow or underflow.
_SAFE_EXPONENT = 10


def _squared_error(z: Array, targets: Array, weights: Array, rows: Array) -> Array:
    table = _neighbour_weights(z, weights, rows)
    targets = targets - targets[0]  # A large common offset would cost precision in the residuals.
    return jnp.sum((dot(table, targets) / table.sum(axis=1, keepdims=True) - targets[rows]) ** 2, axis=1)


@dataclasses.dataclass(frozen=True)
class _Regression(learn.RowLoss):
    regularized: bool

    def defaults(self, space: learn.Space) -> learn.Defaults:
        return dataclasses.replace(super().defaults(space), name="MLKR", rate=0.4, batch_size=128)

    def stopping(self, batch_size: int | None, default_optimizer: bool) -> learn.Stopping:
        # Stop early: with no regulariser, further steps mostly reduce a small error by overfitting.
        return dataclasses.replace(super().stopping(batch_size, default_optimizer), stop_near_zero=not self.regularized)


def fit(
    x: Rows,
    y: Numbers | Rows,
    *,
    key: Array,
    kernel: Kernel | None = None,
    anchors: Anchors | None = None,
    rank: int | None = None,
    lam: ArrayLike = 0.0,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int | None = None,
    max_steps: int = 5000,
    tol: float = 0.02,
    standardize: bool | str = "auto",
    features: Features | None = None,
    sample_weight: Numbers | None = None,
    init: Metric | None = None,
    callback: Callable[[learn.DescentFit], bool | None] | None = None,
    progress: bool | None = None,
) -> learn.DescentFit:
    """Minimise the leave-one-out mean squared error of kernel regression.

    Each row's target is predicted by the mean of the other rows' targets, weighted by exp(-d²). The arguments not
    listed are as in `nca.fit`; `learn.space` and `learn.minimize` describe those that all learners share.

    Args:
        y: Each row has one real target, or several. For classes, pass `virtual_points.classes(y)`.
        lam: The penalty lam ‖T‖² is added to the error, as in `nca.fit`.
        batch_size: A step predicts this many rows, 128 by default.
        tol: The descent stops when it levels off, or, with no `lam`, once the error falls to this share of its
            first value. Lower it for nearly noiseless targets.

    Returns:
        A `DescentFit`.

    Examples:
        >>> import jax
        >>> x = jnp.array([[0.0, 0.0], [0.1, 5.0], [1.0, 0.1], [1.1, 4.9]])
        >>> bool(fit(x, [0.3, 0.3, 2.7, 2.7], key=jax.random.key(0)).objective < 0.01)
        True

    References:
        Weinberger and Tesauro, Metric Learning for Kernel Regression, AISTATS 2007.
    """
    targets = arrays.columns(y, "y")
    arrays.same_length(range(arrays.length(x)), "x", targets, "y")
    if (offset := arrays.large_offset(targets)) is not None:  # Shifting the targets only reduces rounding error.
        targets = np.asarray(targets) - offset
    unit, weight = arrays.unit_of(targets, _SAFE_EXPONENT), settings.optional_weight(lam, "lam")
    space = learn.space(
        x, targets=targets / unit, kernel=kernel, anchors=anchors, key=key, standardize=standardize,
        features=features, sample_weight=sample_weight, progress=progress,
    )  # fmt: skip
    if len(space) < 2:
        raise ValueError("MLKR predicts each row from the others, so one sample is not enough.")

    def in_own_units(fit: learn.DescentFit) -> learn.DescentFit:
        scaled = {"objective": fit.objective, "history": fit.history, "lam": fit.lam}
        return dataclasses.replace(fit, **jax.tree.map(lambda each: as_jax(to_host(each) * unit**2), scaled))

    found = learn.minimize(
        _Regression(_squared_error, weight is not None), space, lam=None if weight is None else weight / unit**2,
        key=key, rank=rank, init=init, optimizer=optimizer, batch_size=batch_size, max_steps=max_steps, tol=tol,
        callback=wrap_callback(callback, in_own_units), progress=progress,
    )  # fmt: skip
    return in_own_units(found)
