"""The state that lets `fit_stream` resume training from an earlier fit."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxml._descent import optimizers
from jaxml._descent.optimizers import Optimizer, State
from jaxml._inputs import arrays, frames
from jaxml._model import kernel as _kernel
from jaxml._model import saving, stored
from jaxml._model.features import Chain, KernelColumns, Standardize, as_feature_map
from jaxml._model.metric import Metric, column_names, embed
from jaxml._runtime.functions import Function
from jaxml._runtime.pytree import describe, pytree, static
from jaxml._runtime.tracing import to_device, to_host
from jaxml._runtime.types import AnyArray, Scalar
from jaxml._space.coordinates import Basis, Coordinates
from jaxml._space.examples import admit
from jaxml._space.space import for_new_rows
from jaxml.learn import Space
from jaxml.maurer._objective import Terms
from jaxml.typing import Anchors, Features, Kernel


@pytree
class StreamState(saving.Saveable):
    """The state from which `fit_stream` resumes. `jaxml.save` stores it. Its fields are internal."""

    training: State
    front: Chain
    coordinates: Coordinates
    terms: Terms
    rate: Scalar
    input_shape: tuple[int, ...] = static()
    counts_rows: bool = static()
    """Whether `terms.num_examples` is the count of rows seen so far."""
    default_optimizer: bool = static()
    """Whether the stream uses the default optimiser. It is ignored until `training` has an optimiser state."""
    names: frames.Names | None = static(default=None)
    """The names of the raw columns."""

    def _matrix(self) -> AnyArray:
        return jax.tree.leaves(self.training.weights)[0]

    def __repr__(self) -> str:
        return describe("StreamState", weights=self.training.weights, steps=self.training.steps)


def _is_key(array: AnyArray | jax.ShapeDtypeStruct) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _numbers(opt_state: optax.OptState) -> tuple[AnyArray, ...]:
    """What is stored of an optimiser's state. Its classes are optax's, so `resumed` asks the optimiser for them."""
    return tuple(jax.random.key_data(leaf) if _is_key(leaf) else leaf for leaf in jax.tree.leaves(opt_state))


def resumed(training: State, optimizer: Optimizer) -> State | None:
    """`training` with the optimiser's own classes, or None if its numbers are another optimiser's."""
    found, fresh = _numbers(training.opt_state), optimizers.start(training.weights, optimizer).opt_state
    if [each.shape for each in found] != [each.shape for each in _numbers(fresh)]:
        return None
    likes, structure = jax.tree.flatten(fresh)
    leaves = [
        jax.random.wrap_key_data(jnp.asarray(each), impl=jax.random.key_impl(like)) if _is_key(like) else each
        for each, like in zip(found, likes, strict=True)
    ]
    return State(training.weights, jax.tree.unflatten(structure, leaves), training.steps)


def _stored_parts(state: StreamState) -> tuple[object, ...]:
    training, basis = state.training, state.coordinates.basis
    numbers = None if training.opt_state is None else _numbers(training.opt_state)
    space = state.front, basis.scaler, basis.columns, basis.whitener, state.coordinates.scale
    rest = state.terms, state.rate, state.input_shape, state.counts_rows, state.default_optimizer, state.names
    return training.weights, numbers, training.steps, *space, *rest


def _from_stored(*parts: Any) -> StreamState:
    training, (front, *basis, scale), rest = State(*parts[:3]), parts[3:8], parts[8:]
    no_rows = np.zeros((*parts[0].shape[:-2], 0, 0), parts[0].dtype)
    return StreamState(training, front, Coordinates(Basis(*basis), no_rows, scale, cached=False), *rest)


stored.register(
    StreamState,
    "stream_state",
    "weights optimizer steps front scaler columns whitener scale "
    "terms rate input_shape counts_rows default_optimizer names",
    _stored_parts,
    _from_stored,
)


def in_space(
    space: Space, metric: Metric, operator: AnyArray, steps: AnyArray, terms: Terms, rate: float
) -> StreamState:
    """A state with no optimiser yet. `rate` is relative to the operator's typical entry."""
    assert metric.input_shape is not None
    size, training = rate * (to_host(operator) ** 2).mean() ** 0.5, State(operator, None, steps)
    shape, names = metric.input_shape, column_names(metric)
    return to_device(StreamState(training, *for_new_rows(space, metric), terms, size, shape, True, True, names))


def _differ(a: AnyArray, b: AnyArray) -> bool:
    return a.shape != b.shape or not np.allclose(a, b, rtol=1e-3, atol=1e-5, equal_nan=True)


def _is_other_encoder(state: StreamState, features: Features) -> bool:
    """A function may have been written again or unpickled, so it is known by what it does to a few rows."""
    own = state.front.stages[:1]
    if not own or not isinstance(own[0], Function | Metric):
        return True
    probe = np.random.default_rng(0).random((4, *state.input_shape)).astype(state.training.weights.dtype)
    return _differ(embed(own[0], probe), embed(as_feature_map(features), probe))


def _is_other_kernel(columns: KernelColumns, kernel: _kernel.Kernel) -> bool:
    own, probe = columns.kernel, np.asarray(columns.anchors)[:4]
    if isinstance(own, Function) or isinstance(kernel, Function):
        return _differ(_kernel.gram(own, probe, probe), _kernel.gram(kernel, probe, probe))
    named = (own.name, own.degree) == (kernel.name, kernel.degree)
    return not named or any(_differ(own.parameters[name], value) for name, value in kernel.parameters.items())


def _are_other_anchors(state: StreamState, columns: KernelColumns, anchors: Anchors) -> bool:
    if not arrays.shape(anchors):
        return anchors not in ("auto", len(columns.anchors))
    given = arrays.rows(frames.matched(anchors, state.names, "anchors"), "anchors")
    rows = admit(state.front, given, "anchors", state.input_shape, columns.anchors.dtype)
    return _differ(embed(state.coordinates.basis.scaler, rows), columns.anchors)


def require_same_space(
    state: StreamState, kernel: Kernel | None, anchors: Anchors | None, features: Features | None, rank: int | None,
    **given: object,
) -> None:  # fmt: skip
    """On resuming, arguments that shape the space may be repeated, but not changed."""
    scaler, columns = state.coordinates.basis.scaler, state.coordinates.basis.columns
    bound = _kernel.bind(kernel, state.training.weights.dtype)[0]
    scaled = isinstance(scaler, Standardize) and bool(np.any(np.asarray(scaler.scale) != 1))
    conflicts = {
        "kernel": bound is not None and (columns is None or _is_other_kernel(columns, bound)),
        "anchors": anchors is not None and (columns is None or _are_other_anchors(state, columns, anchors)),
        "rank": rank not in (None, state.training.weights.shape[1]),
        "features": features is not None and _is_other_encoder(state, features),
        "standardize": given["standardize"] not in ("auto", scaled),
        "rescale": not given["rescale"] and float(state.coordinates.scale) != 1,
        "init": given["init"] is not None,
    }
    if names := [f"{name}=" for name, conflict in conflicts.items() if conflict]:
        raise ValueError(f"state already fixes {' and '.join(names)} otherwise. Leave that out, or start a new stream.")
