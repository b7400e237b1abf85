"""Maurer's classifier from an iterable of batches, one step each."""

import collections
import dataclasses
from collections.abc import Callable, Iterable
from typing import NamedTuple, Unpack

import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxml import losses, regularizers
from jaxml._descent import optimizers, stopping
from jaxml._inputs import arrays, settings, streams
from jaxml._model.features import chain
from jaxml._model.metric import Metric
from jaxml._pairs.sets import AllPairs, ListedPairs, Pairs
from jaxml._runtime.compilation import Traces, compiled, reusing_traces
from jaxml._runtime.padding import pad_rows, pad_zeros, padded_size
from jaxml._runtime.progress import warn
from jaxml._runtime.status import Status, unless
from jaxml._runtime.tracing import to_device, to_host
from jaxml._runtime.types import AnyArray
from jaxml._space import coordinates as _coordinates
from jaxml._space import examples as _examples
from jaxml._space import starts
from jaxml._space.space import LEAST_EXTENT
from jaxml.maurer import _descent, _problem, _state
from jaxml.maurer._objective import Batch, Terms, check_terms
from jaxml.maurer._pair_objective import RANK, RATE, THRESHOLD
from jaxml.maurer._problem import MaurerFit
from jaxml.maurer._state import StreamState
from jaxml.typing import Anchors, Features, Kernel, Label, Loss, Margin, Regularizer

_CHUNK = 25
_LEVEL = 0.02


class _Settings(NamedTuple):
    """The objective's settings as they were passed, where None keeps the earlier or default one."""

    lam: ArrayLike | None
    num_examples: int | None
    margin: Margin | None
    loss: Loss | None
    regularizer: Regularizer | None

    def terms(self, earlier: Terms | None, dtype: np.dtype) -> Terms:
        old = earlier or check_terms(0.005, 1, 1.0, losses.hinge, regularizers.gram_norm, dtype)[0]
        return check_terms(
            old.lam if self.lam is None else self.lam,
            old.num_examples if self.num_examples is None else self.num_examples,
            old.margin if self.margin is None else self.margin,
            old.loss if self.loss is None else self.loss,
            old.regularizer if self.regularizer is None else self.regularizer,
            dtype,
        )[0]


def _begin(
    x: AnyArray,
    terms: Terms,
    rank: int | None,
    rescale: bool,
    init: Metric | None,
    **shared: Unpack[_problem.SpaceOptions],
) -> StreamState:
    key = settings.random_key(shared["key"], "A new stream")
    streams.require_anchors(shared["kernel"], shared["anchors"])
    streams.require_enough_rows(shared["anchors"], len(x))
    space = _descent.space_for(_examples.check(x, labelled=False, exact_ok=False, **shared), terms, rescale)
    if init is None:
        learned, columns = starts.check_rank(rank, RANK, space)
        operator, rate = starts.widened(starts.mixtures(space, key, learned), columns), RATE
    else:
        operator, rate = starts.warm_start(init, space, rank), _descent.RESUMING_RATE
    return _state.in_space(space, space.metric(operator), operator, np.zeros((), np.int32), terms, rate)


def _ready(
    state: StreamState, optimizer: optax.GradientTransformation | None, given: _Settings
) -> tuple[StreamState, optimizers.Optimizer]:
    """Apply this call's settings, and build the optimiser state and whitener if the earlier fit kept none."""
    training, coordinates = state.training, state.coordinates
    keyed = optimizers.UNIT_ADAM if optimizer is None else optimizers.keyed(optimizer)
    if training.opt_state is None:
        training = dataclasses.replace(optimizers.start(training.weights, keyed), steps=training.steps)
    elif state.default_optimizer != (optimizer is None):
        raise ValueError("state needs the same optimizer= as the stream that it came from.")
    if coordinates.basis.columns is not None and coordinates.basis.whitener is None:
        streams.refuse_precomputed(getattr(coordinates.basis.columns.kernel, "name", None))
        coordinates = dataclasses.replace(coordinates, basis=_coordinates.whitened(coordinates.basis))
    terms = given.terms(state.terms, training.weights.dtype)
    counts_rows = state.counts_rows and given.num_examples is None
    state = dataclasses.replace(state, training=training, coordinates=coordinates, terms=terms)
    return dataclasses.replace(state, counts_rows=counts_rows, default_optimizer=optimizer is None), keyed


def _padded(x: np.ndarray, pairs: Pairs) -> tuple[np.ndarray, ListedPairs | AllPairs]:
    """The batch at one of a few sizes, with the padding at weight 0."""
    size = padded_size(len(pairs))
    if isinstance(pairs, ListedPairs):
        return pad_rows(x, 2 * size), pad_zeros(pairs, size)
    return pad_rows(x, size), pad_zeros(pairs.points, size)


@compiled(("optimizer",), effort="normal")
def _step(
    state: StreamState, x: Array, pairs: ListedPairs | AllPairs, optimizer: optimizers.Optimizer
) -> tuple[optimizers.State, Array]:
    def loss(operator: Array) -> Array:
        z = dataclasses.replace(state.coordinates, rows=x).embed(operator)
        return pairs.mean(state.terms, z) + state.terms.penalty(operator)

    # The stream's length is unknown, so the default rate decays without a horizon.
    rate = state.rate * (1 + state.training.steps.astype(x.dtype) / 50) ** -0.75 if state.default_optimizer else 1
    return optimizers.advance(loss, state.training, optimizer, rate)


def _result(state: StreamState, recent: collections.deque[float], history: list[float], status: AnyArray) -> MaurerFit:
    feature_map, weights = to_host(state.coordinates).model(to_host(state.training.weights))
    dtype, steps = weights.dtype, state.training.steps
    metric = Metric(chain(state.front, feature_map), weights, np.ones((), dtype), state.input_shape)
    values = np.mean(recent).astype(dtype), status == Status.CONVERGED, state.terms.lam, np.array(history, dtype)
    return to_device(MaurerFit(metric, *values, steps, state.terms, state=state, _status=status))  # type: ignore[arg-type]


def fit_stream(
    batches: Iterable[Batch],
    *,
    key: Array | None = None,
    state: StreamState | None = None,
    num_examples: int | None = None,
    kernel: Kernel | None = None,
    anchors: Anchors | None = None,
    rank: int | None = None,
    lam: ArrayLike | None = None,
    margin: Margin | None = None,
    loss: Loss | None = None,
    regularizer: Regularizer | None = None,
    optimizer: optax.GradientTransformation | None = None,
    standardize: bool | str = "auto",
    rescale: bool = True,
    features: Features | None = None,
    unlabeled: Label | None = None,
    init: Metric | None = None,
    callback: Callable[[MaurerFit], bool | None] | None = None,
    progress: bool | None = None,
) -> MaurerFit:
    """Learn Maurer's metric from a stream, with one step on each batch `(x, y)` or `(xa, xb, same)`.

    The first batch fixes the scaling and a kernel's width and anchors, so it should be typical of the data.
    The arguments not listed here, and their defaults, are those of `fit`.

    Args:
        batches: This can be any iterable. Only one batch is held in memory at a time.
        key: A random key is needed to start a new stream, but not to resume one.
        state: Pass an earlier result's `state` to resume from it. The feature space and the rank are kept, and so is
            any setting of the objective that you leave out. A stream's `optimizer` must be passed again.
        num_examples: This is the m in the regulariser's weight λ/√m. It defaults to the rows seen so far.
        unlabeled: Rows with this value in `y` have no label and are left out.
        callback: It is called with the fit so far after every 25 batches, and returns True to stop.

    Returns:
        A `MaurerFit` whose `objective` is the mean over the last 25 batches, and whose `converged` says
        whether that mean had stopped falling.

    Examples:
        >>> import jax
        >>> batch = [[0.0], [0.1], [1.0], [1.1]], [0, 0, 1, 1]
        >>> first = fit_stream([batch] * 3, key=jax.random.key(0))
        >>> fit_stream([batch] * 2, state=first.state).steps.item()
        5
    """
    given = _Settings(lam, num_examples, margin, loss, regularizer)
    settings.require_eager("A stream", key, state, given, anchors, init)
    shared: _problem.SpaceOptions = {
        "kernel": kernel,
        "anchors": anchors,
        "standardize": standardize,
        "features": features,
    }
    optimizers.wants_whole_batch(optimizer)  # This refuses a bad one before the stream loses a batch.
    if state is not None:
        if not isinstance(state, StreamState):
            raise ValueError(f"state must be the .state of an earlier result of maurer, got {type(state).__name__}.")
        _state.require_same_space(
            state, kernel, anchors, features, rank, standardize=standardize, rescale=rescale, init=init
        )
    seen = float(state.terms.num_examples) if state is not None else 0.0
    recent: collections.deque[float] = collections.deque(maxlen=_CHUNK)
    traces: Traces = {}
    history: list[float] = []
    contrasted = state is not None
    for number, batch in streams.batches_of(batches, {2: "(x, y)", 3: "(xa, xb, same)"}, "Maurer", progress):
        with streams.in_batch(number), reusing_traces(traces):
            settings.require_eager("A stream", batch)
            x, pairs = _problem.check_batch(tuple(batch), unlabeled=unlabeled)
            if state is None:
                terms = given._replace(num_examples=num_examples or len(pairs)).terms(None, arrays.float_type(x))
                state = _begin(x, terms, rank, rescale, init, **shared | {"key": key, "progress": False})
            if number == 0:
                state, keyed = _ready(state, optimizer, given)
            dtype = state.training.weights.dtype
            seen, contrasted = seen + len(pairs), contrasted or pairs.has_different
            if state.counts_rows:
                terms = dataclasses.replace(state.terms, num_examples=np.asarray(seen, dtype))
                state = dataclasses.replace(state, terms=terms)
            rows, padded = _padded(np.asarray(_examples.admit(state.front, x, "x", state.input_shape, dtype)), pairs)
            training, value = _step(state, rows, arrays.cast_floats(padded, dtype), keyed)
            state = dataclasses.replace(state, training=training)
            recent.append(float(value))
            if number == 0:
                first, ceiling = recent[0], float(state.terms.ceiling)
            stopping.require_stable(recent[-1], first, ceiling, strict=False)
        if number % _CHUNK == _CHUNK - 1:
            history.append(float(np.mean(recent)))
            if callback is not None and callback(
                so_far := _result(state, recent, history, unless(False, Status.STOPPED))
            ):
                return so_far
    assert state is not None
    if not contrasted:
        raise ValueError("Each batch has 1 class or only same pairs, and at least 2 classes must meet.")
    stopping.require_stable(np.mean(recent), first, 10 * ceiling)
    level = len(history) > 1 and history[-2] - history[-1] <= _LEVEL * min(history[-1], abs(first - history[-1]))
    z = to_host(dataclasses.replace(state.coordinates, rows=rows).embed(state.training.weights))
    # A last batch with only one class may rightly map to one point, so that is not a collapse.
    collapsed = pairs.has_different and np.ptp(z, axis=0).max() <= LEAST_EXTENT * THRESHOLD
    if collapsed:
        warn("The metric maps every row to one point: lower lam.")
    return _result(state, recent, history, unless(not collapsed, Status.COLLAPSED, unless(level, Status.OUT_OF_STEPS)))
