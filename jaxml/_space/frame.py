"""From a map on checked rows to a metric on raw ones, and to a result that says how the fit ended."""

import dataclasses

import jax
import numpy as np
from jax import Array

from jaxml._inputs.frames import Names
from jaxml._model.features import Chain, KernelColumns, chain
from jaxml._model.metric import Metric
from jaxml._model.result import Fit
from jaxml._runtime.compilation import compiled
from jaxml._runtime.functions import Function
from jaxml._runtime.progress import warn_unless
from jaxml._runtime.pytree import pytree, static
from jaxml._runtime.status import Status, unless
from jaxml._runtime.tracing import as_jax, is_traced, known_true, to_device, to_host
from jaxml._runtime.types import AnyArray, Flag, Scalar
from jaxml._space.thresholds import midway, midway_of_pairs
from jaxml.typing import Features


@compiled(portable=True)
def _is_spread(z: Array, floor: Array) -> Array:
    extent = abs(z - z[0]).max()
    return ~((extent <= floor) | (extent <= 8 * np.finfo(z.dtype).eps * abs(z).max()))


def _without_closures(feature_map: Chain, example: jax.ShapeDtypeStruct) -> Chain:
    """A user's encoder or kernel may close over tracers, which must be leaves if the metric is to leave its trace."""
    found: list[Features] = []
    for stage in feature_map.stages:
        if isinstance(stage, Function) and not found:
            stage = stage.without_closure(example)
        elif isinstance(stage, KernelColumns) and isinstance(stage.kernel, Function):
            shapes = (1, stage.anchors.shape[1]), stage.anchors.shape
            kernel = stage.kernel.without_closure(*(jax.ShapeDtypeStruct(each, stage.anchors.dtype) for each in shapes))
            stage = dataclasses.replace(stage, kernel=kernel)
        found.append(stage)
    return Chain(tuple(found))


@pytree
class Frame:
    """What a metric needs of its training set. Its methods take `z`, the embeddings of the rows `index`."""

    front: Chain
    """What is applied to raw rows first: the user's feature map, or the removal of a large offset."""
    input_shape: tuple[int, ...] = static()
    valid: Flag
    index: AnyArray
    codes: AnyArray | None
    weights: AnyArray
    names: Names | None = static(default=None)
    """The names of the raw columns."""
    same: AnyArray | None = None
    """Set for listed pairs, which `index` and `weights` then describe as in `Compared`."""

    def metric(self, features: Features, weights: AnyArray, z: AnyArray, threshold: Scalar | None = None) -> Metric:
        if threshold is None and self.codes is not None:
            threshold = midway(z, self.codes, self.weights)
        elif threshold is None and self.same is not None:
            threshold = midway_of_pairs(z, self.same, self.weights)
        threshold = 1.0 if threshold is None else threshold
        threshold = threshold if isinstance(threshold, jax.Array) else np.asarray(threshold, weights.dtype)
        whole = chain(self.front, features)
        if is_traced(weights):
            whole = _without_closures(whole, jax.ShapeDtypeStruct((1, *self.input_shape), weights.dtype))
        return to_device(Metric(whole, as_jax(to_device(weights)), threshold, self.input_shape, _columns=self.names))

    def fit(
        self,
        features: Features,
        weights: AnyArray,
        z: AnyArray,
        objective: Scalar,
        status: Status | AnyArray = Status.CONVERGED,
        *,
        lam: Scalar | None = None,
        history: AnyArray | None = None,
        steps: Scalar | None = None,
        threshold: Scalar | None = None,
        valid: Flag = True,
        least_extent: Scalar = 0.0,
        cure: str = "",
    ) -> Fit:
        """The result, whose status also reports bad input, and a metric that keeps all rows within `least_extent`.

        `cure` names the setting that can collapse this learner's metric.
        """
        if not known_true(status == int(Status.STOPPED)):
            causes = f"{cure}{', or ' * bool(cure)}check that the rows, and the kernel's values, differ."
            spread = warn_unless(_is_spread(z, least_extent), f"The metric maps every row to one point: {causes}")
            status = unless(spread, Status.COLLAPSED, status)
        status = unless(to_host(self.valid) & to_host(valid), Status.BAD_INPUT, status)
        numbers = {"objective": objective, "converged": status == int(Status.CONVERGED), "lam": lam, "history": history}
        numbers |= {"steps": steps, "_status": status}
        return Fit(self.metric(features, weights, z, threshold), **jax.tree.map(as_jax, to_device(numbers)))
