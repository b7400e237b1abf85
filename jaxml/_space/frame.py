"""From a map on checked rows to a metric on raw ones, and to a result that says how the fit ended."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxml._model.features import Chain, chain
from jaxml._model.metric import Metric
from jaxml._model.result import Fit
from jaxml._runtime.compilation import compiled
from jaxml._runtime.numerics import constant, dot, nonzero, safe_sqrt, segment_sum, typical_row
from jaxml._runtime.progress import warn
from jaxml._runtime.tracing import is_traced, to_device, to_host
from jaxml._solvers.pairs import ClassIndex
from jaxml._solvers.status import Status, unless


@compiled(portable=True)
def _midway(z: Array, classes: Array, weights: Array) -> Array:
    """Halfway between the RMS distances within and across classes, from the classes' moments."""
    unit = nonzero(constant(abs(z - typical_row(z)).max()))
    z, masses = (z - typical_row(z)) / unit, segment_sum(weights, classes, len(z))
    means = segment_sum(weights[:, None] * z, classes, len(z)) / nonzero(masses)[:, None]
    scatters = segment_sum(weights * ((z - means[classes]) ** 2).sum(axis=1), classes, len(z))
    total, centre = masses.sum(), dot(masses, means) / masses.sum()
    between = dot(masses, ((means - centre) ** 2).sum(axis=1))
    within = 2 * dot(masses, scatters) / nonzero(dot(weights, masses[classes] - weights))
    across = 2 * (dot(total - masses, scatters) + total * between) / nonzero(dot(masses, total - masses))
    return unit * (safe_sqrt(within) + safe_sqrt(across)) / 2


@compiled(portable=True)
def _is_spread(z: Array, floor: Array) -> Array:
    extent = abs(z - z[0]).max()
    return ~((extent <= floor) | (extent <= 8 * np.finfo(z.dtype).eps * abs(z).max()))


@dataclasses.dataclass(frozen=True)
class Frame:
    """What a metric needs of its training set. Its methods take `z`, the embeddings of the rows `index`."""

    front: Chain
    input_shape: tuple[int, ...]
    valid: Any
    index: Any
    codes: Any
    weights: Any

    def metric(self, features: Any, weights: Array, z: Any, threshold: Any = None) -> Metric:
        if threshold is None and self.codes is not None:
            threshold = _midway(z, ClassIndex.of(self.codes).first, self.weights)
        threshold = 1.0 if threshold is None else threshold
        threshold = threshold if isinstance(threshold, jax.Array) else np.asarray(threshold, weights.dtype)
        return to_device(Metric(chain(self.front, features), weights, threshold, self.input_shape))

    def fit(
        self,
        features: Any,
        weights: Any,
        z: Any,
        objective: Any,
        status: Any = Status.CONVERGED,
        *,
        lam: Any = None,
        history: Any = None,
        threshold: Any = None,
        valid: Any = True,
        least_extent: Any = 0.0,
        cure: str = "",
    ) -> Fit:
        """`cure` names the setting that can collapse this learner's metric."""
        if is_traced(status) or status != Status.STOPPED:
            spread = _is_spread(z, least_extent)
            if not is_traced(spread) and not spread:
                causes = "check that the rows, and the kernel's values, differ."
                warn(f"The metric maps every row to one point: {cure}{', or ' * bool(cure)}{causes}")
            status = unless(spread, Status.COLLAPSED, status)
        status = unless(to_host(self.valid) & to_host(valid), Status.BAD_INPUT, status)
        converged = status == int(Status.CONVERGED)
        metric = self.metric(features, weights, z, threshold)
        return to_device(Fit(metric, objective, converged, lam, history, _status=status))
