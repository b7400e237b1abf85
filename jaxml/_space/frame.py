"""From a map on checked rows to a metric on raw ones, and to a result that says how the fit ended."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxml._inputs.frames import Names
from jaxml._model.features import Chain, KernelColumns, chain
from jaxml._model.metric import Metric, embed
from jaxml._model.result import Fit
from jaxml._ridge.systems import narrowed
from jaxml._runtime.functions import Function
from jaxml._runtime.jit import jit, without_closure
from jaxml._runtime.placement import take_rows
from jaxml._runtime.pytree import pytree, static
from jaxml._runtime.status import Status, status_where
from jaxml._runtime.tracing import as_jax, to_device, to_host, warn_unless
from jaxml._runtime.types import AnyArray, Flag, Scalar
from jaxml._space import supervision
from jaxml._space.examples import Examples
from jaxml._space.supervision import Supervision
from jaxml._space.thresholds import midway, midway_of_pairs
from jaxml.typing import Features

ROWS = 256


@jit()
def _judged(z: Array, codes: Array | None, same: Array | None, weights: Array, floor: Array) -> tuple[Array, Array]:
    """The default threshold, and whether the embeddings spread beyond `floor`."""
    extent = abs(z - z[0]).max()
    spread = ~((extent <= floor) | (extent <= 8 * jnp.finfo(z.dtype).eps * abs(z).max()))
    if codes is not None:
        return midway(z, codes, weights), spread
    return jnp.ones((), z.dtype) if same is None else midway_of_pairs(z, same, weights), spread


def _without_closures(feature_map: Chain, weights: AnyArray, example: jax.ShapeDtypeStruct) -> Chain:
    """A user's encoder or kernel may close over tracers, which must be leaves if the metric is to leave its trace."""
    found: list[Features] = []
    for stage in feature_map.stages:
        if isinstance(stage, Function) and not found:
            stage = without_closure(stage, weights, example)
        elif isinstance(stage, KernelColumns) and isinstance(stage.kernel, Function):
            shapes = (1, stage.anchors.shape[1]), stage.anchors.shape
            examples = [jax.ShapeDtypeStruct(each, stage.anchors.dtype) for each in shapes]
            stage = dataclasses.replace(stage, kernel=without_closure(stage.kernel, weights, *examples))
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

    def _judge(self, z: AnyArray, threshold: Scalar | None, floor: Scalar = 0.0) -> tuple[Scalar, Flag]:
        codes, same = (self.codes, self.same) if threshold is None else (None, None)
        found, spread = to_host(_judged(z, codes, same, self.weights, floor))
        return found if threshold is None else threshold, spread

    def metric(self, features: Features, weights: AnyArray, z: AnyArray, threshold: Scalar | None = None) -> Metric:
        threshold = self._judge(z, None)[0] if threshold is None else threshold
        threshold = threshold if isinstance(threshold, jax.Array) else np.asarray(threshold, weights.dtype)
        example = jax.ShapeDtypeStruct((1, *self.input_shape), weights.dtype)
        whole = _without_closures(chain(self.front, features), weights, example)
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
        threshold, spread = self._judge(z, threshold, least_extent)
        causes = f"{cure}{', or ' * bool(cure)}check that the rows, and the kernel's values, differ."
        spread = warn_unless(
            spread | (status == int(Status.STOPPED)), f"The metric maps every row to one point: {causes}"
        )
        status = status_where(spread, status, Status.COLLAPSED)
        status = status_where(to_host(self.valid) & to_host(valid), status, Status.BAD_INPUT)
        numbers = {"objective": objective, "converged": status == int(Status.CONVERGED), "lam": lam, "history": history}
        numbers |= {"steps": steps, "_status": status}
        return Fit(self.metric(features, weights, z, threshold), **jax.tree.map(as_jax, to_device(numbers)))


def of_rows(known: Supervision, front: Chain, input_shape: tuple[int, ...], names: Names | None) -> Frame:
    index, weights = supervision.sample(known, ROWS, paired=True)
    return Frame(front, input_shape, known.valid, index, take_rows(known.codes, index), weights, names)


def frame_of(examples: Examples) -> Frame:
    if examples.compared is None:
        return of_rows(examples, examples.front, examples.raw.shape[1:], examples.names)
    rows, same, weights = examples.compared
    return Frame(examples.front, examples.raw.shape[1:], examples.valid, rows, None, weights, examples.names, same)


def embedded(rows: AnyArray, features: Features, weights: AnyArray, narrow: bool = True) -> AnyArray:
    """The frame's checked `rows`, by the metric that is `features` and then `weights`."""
    # Distances need no more columns than there are features, however many classes there are.
    return embed(Metric(features, narrowed(weights) if narrow and weights.shape[1] > ROWS else weights), rows)
