"""The candidates that are a matrix: whitening, and a contrastive map shrunk toward the identity."""

import functools
from collections.abc import Callable

import numpy as np
from jax import Array

from jaxml._descent import optimizers
from jaxml._inputs import arrays
from jaxml._model.features import Shift, chain
from jaxml._model.metric import Metric
from jaxml._runtime import host
from jaxml._runtime.blocks import sample_index
from jaxml._runtime.jit import jit
from jaxml._runtime.limits import require_memory
from jaxml._runtime.padding import widened
from jaxml._runtime.tracing import to_device

# The weight of the covariance within classes or pairs, beside a sphere. At 0 it is the cosine of centred rows.
WHITENINGS = (0.0, 0.2, 0.5)
# The weight of ‖D‖² in the contrastive map I + D, from the identity outward.
DECAYS = (0.08, 0.02, 0.005, 0.00125)
STEPS = 50
_RATE = 0.12
# Wider inputs are first projected on so many principal axes, since the maps are square.
_MOST_COLUMNS = 1024
_AXES_ROWS = 2048


def require_room(n: int, d: int, dtype: np.dtype, maps: int) -> None:
    """For the principal axes, and for the `maps` that a search holds at once."""
    size = (10 * min(n, _AXES_ROWS) + maps * min(n, d, _MOST_COLUMNS)) * d * dtype.itemsize
    require_memory(size, f"Adapting {n} × {d}", "Reduce the columns first.", on_host=True)


def whitening_name(weight: float) -> str:
    return f"whitening({weight:g})"


def contrastive_name(decay: float) -> str:
    return f"contrastive({decay:g})"


@jit("loss")
def _step(
    loss: Callable[..., Array], state: optimizers.State, batch: object, decay: Array, rate: Array
) -> optimizers.State:
    def objective(changes: list[Array]) -> Array:
        return loss(changes, batch) + decay * sum((change**2).sum() for change in changes)

    return optimizers.advance(objective, state, optimizers.scaled(optimizers.UNIT_ADAM, rate))[0]


def contrastive_changes(
    loss: Callable[..., Array], draw: Callable[[], object], starts: list[np.ndarray], decay: float, steps: int
) -> list[np.ndarray]:
    """The changes D that lower `loss(changes, batch) + decay ‖D‖²`, on batches from `draw`."""
    state, number = optimizers.start(starts, optimizers.UNIT_ADAM), starts[0].dtype.type
    for rate in _RATE / len(starts[0]) ** 0.5 * (1 + np.cos(np.pi * np.arange(steps) / steps)) / 2:
        state = _step(loss, state, draw(), number(decay), number(rate))
    return [np.asarray(change) for change in state.weights]


def whitener(residuals: np.ndarray) -> Callable[[float], np.ndarray]:
    """(w C + (1 - w) I)^-½ as a function of w, where C is their second moment at mean eigenvalue 1."""
    residuals = residuals / host.nonzero(np.abs(residuals).max())
    values, vectors = np.linalg.eigh((residuals.T @ residuals).astype(float))
    values = np.maximum(values, 0) / (values.mean() or 1)
    return functools.cache(lambda weight: vectors / np.sqrt(weight * values + 1 - weight) @ vectors.T)


def principal(rows: np.ndarray, rank: int, front: Metric | None = None) -> Metric:
    """The projection of `rows`, or of their embeddings by `front`, on their leading principal axes."""
    z = rows if front is None else np.asarray(front(rows))
    shift, dtype = Shift.by(z.mean(axis=0, dtype=float)), arrays.float_type(z)
    centred = arrays.subtract_on_host(z, shift.offset, dtype)
    axes = widened(host.principal_axes(centred / host.nonzero(np.abs(centred).max()), rank)[1], rank)
    return to_device(Metric(chain(front, shift), axes, 1.0, rows.shape[1:]))


class LinearMaps:
    """Centres rows like `sample`, applies a matrix, and scales to unit length unless the metric is to be `linear`."""

    def __init__(self, sample: np.ndarray, linear: bool) -> None:
        self.dtype, self._linear = arrays.float_type(sample), linear
        self.axes: np.ndarray | None = None
        self.shift = Shift.by(sample.mean(axis=0, dtype=float))
        if sample.shape[1] > _MOST_COLUMNS:
            rows = self.centred(sample[sample_index(len(sample), _AXES_ROWS)])
            values, axes = host.principal_axes(rows / host.nonzero(np.abs(rows).max()), _MOST_COLUMNS)
            self.axes = np.asarray(axes[:, : max(np.sum(values > 1e-5 * values[0]), 1)])
        self.radius = float(np.linalg.norm(self.centred(sample).astype(float))) / len(sample) ** 0.5 or 1.0
        self.width = sample.shape[1] if self.axes is None else self.axes.shape[1]

    def centred(self, rows: np.ndarray) -> np.ndarray:
        centred = arrays.subtract_on_host(rows, self.shift.offset, self.dtype)
        return centred if self.axes is None else centred @ self.axes

    def directions(self, rows: np.ndarray) -> np.ndarray:
        return host.unit_rows(self.centred(rows))

    def metric(self, matrix: np.ndarray) -> Metric:
        matrix = (matrix if self.axes is None else self.axes @ matrix).astype(self.dtype)
        found = to_device(Metric(self.shift, matrix, 1.0, matrix.shape[:1]))
        return found if self._linear else found.normalized()
