"""Maurer's classifier from an iterable of batches, one step each."""

import collections
import dataclasses
from collections.abc import Callable, Iterable
from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxml import losses, regularizers
from jaxml._descent import optimizers, stopping
from jaxml._inputs import arrays, frames, labels, settings, streams
from jaxml._model.features import chain
from jaxml._model.metric import Metric, column_names
from jaxml._pairs.sets import TrainingPairs, with_padding
from jaxml._papers import maurer as paper
from jaxml._runtime.driver import Iterate, Solver, drive, wrap_callback
from jaxml._runtime.jit import jit
from jaxml._runtime.padding import widened
from jaxml._runtime.status import Status, status_where
from jaxml._runtime.tracing import to_device, warn_unless
from jaxml._runtime.types import AnyArray
from jaxml._space import coordinates as _coordinates
from jaxml._space import examples as _examples
from jaxml._space import starts
from jaxml._space.examples import SpaceOptions
from jaxml._space.space import LEAST_EXTENT, sampled
from jaxml.maurer import _descent, _problem, _state
from jaxml.maurer._objective import Batch, Terms, ceiling, check_terms
from jaxml.maurer._pair_objective import RANK, RATE, RESUMING_RATE, THRESHOLD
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
    key: Array | None,
    names: frames.Names | None,
    **shared: Unpack[SpaceOptions],
) -> StreamState:
    key = settings.random_key(key, "A new stream")
    streams.require_anchors(shared["kernel"], shared["anchors"])
    streams.require_enough_rows(shared["anchors"], len(x))
    examples = _examples.check(x, key=key, names=names, **shared)
    space = _descent.space_for(examples, terms, rescale, may_be_exact=False)
    if init is None:
        learned, columns = starts.check_rank(rank, RANK, space)
        operator: AnyArray
        operator, rate = widened(starts.mixtures(sampled(space, starts.SCALE_ROWS), key, learned), columns), RATE
    else:
        operator, rate = starts.warm_start(init, space, rank), RESUMING_RATE
    return _state.in_space(space, space.metric(operator), operator, np.zeros((), np.int32), terms, rate)


def _ready(
    state: StreamState, optimizer: optax.GradientTransformation | None, given: _Settings
) -> tuple[StreamState, optimizers.Optimizer]:
    """Apply this call's settings, and build the optimiser state and whitener if the earlier fit kept none."""
    training, coordinates = state.training, state.coordinates
    keyed = optimizers.UNIT_ADAM if optimizer is None else optimizers.keyed(optimizer)
    if training.opt_state is None:
        training = dataclasses.replace(optimizers.start(training.weights, keyed), steps=training.steps)
    elif state.default_optimizer == (optimizer is None) and (resumed := _state.resumed(training, keyed)):
        training = resumed
    else:
        raise ValueError("state needs the same optimizer= as the stream that it came from.")
    if coordinates.basis.columns is not None and coordinates.basis.whitener is None:
        streams.refuse_precomputed(getattr(coordinates.basis.columns.kernel, "name", None))
        coordinates = dataclasses.replace(coordinates, basis=_coordinates.whitened(coordinates.basis))
    terms = given.terms(state.terms, training.weights.dtype)
    counts_rows = state.counts_rows and given.num_examples is None
    state = dataclasses.replace(state, training=training, coordinates=coordinates, terms=terms)
    return dataclasses.replace(state, counts_rows=counts_rows, default_optimizer=optimizer is None), keyed


@jit()
def _extent(coordinates: _coordinates.Coordinates, x: Array, operator: Array) -> Array:
    return jnp.ptp(dataclasses.replace(coordinates, rows=x).embed(operator), axis=0).max()


@jit("optimizer")
def _step(
    state: StreamState, x: Array, pairs: TrainingPairs, optimizer: optimizers.Optimizer
) -> tuple[optimizers.State, Array]:
    training, embed = state.training, dataclasses.replace(state.coordinates, rows=x).embed
    # The stream's length is unknown, so the default rate decays without a horizon.
    rate = state.rate * (1 + training.steps.astype(x.dtype) / 50) ** -0.75 if state.default_optimizer else 1
    weights, opt_state, value = paper.step(
        training.weights, training.opt_state, optimizers.scaled(optimizer, rate), embed, pairs, state.terms
    )
    return optimizers.State(weights, opt_state, training.steps + 1), value


def _steps(
    batches: Iterable[Batch], unlabeled: Label | None, resumed: StreamState | None, names: frames.Names | None,
    ready: Callable[[AnyArray, int, frames.Names | None], tuple[StreamState, optimizers.Optimizer]],
) -> Solver[StreamState]:  # fmt: skip
    """One step a batch. From the first batch's rows, count and names, `ready` gives the state and the optimiser."""
    seen, contrasted = (0.0, False) if resumed is None else (float(resumed.terms.num_examples), True)
    recent: collections.deque[float] = collections.deque(maxlen=_CHUNK)
    step, seen_labels, earlier, latest = _step.for_a_loop(), labels.SeenLabels(), np.inf, np.inf
    for number, batch in streams.batches_of(batches, {2: "(x, y)", 3: "(xa, xb, same)"}, "Maurer", False):
        with streams.in_batch(number):
            settings.require_eager("A stream", batch)
            in_order, found = _problem.with_names(tuple(batch), names)
            x, pairs = _problem.check_batch(in_order, unlabeled=unlabeled)
            if len(batch) == 2 and unlabeled is None:
                seen_labels.add(batch[1])
            if number == 0:
                (state, optimizer), names = ready(x, len(pairs), found), found
            dtype = state.training.weights.dtype
            seen, contrasted = seen + len(pairs), contrasted or pairs.has_different
            if state.counts_rows:
                terms = dataclasses.replace(state.terms, num_examples=np.asarray(seen, dtype))
                state = dataclasses.replace(state, terms=terms)
            rows, padded = with_padding(
                np.asarray(_examples.admit(state.front, x, "x", state.input_shape, dtype)), pairs
            )
            training, value = step(state, rows, arrays.cast_floats(padded, dtype), optimizer)
            state = dataclasses.replace(state, training=training)
            recent.append(float(value))
            if number == 0:
                first, most = recent[0], float(ceiling(state.terms))
            stopping.require_stable(recent[-1], first, most, strict=False)
        if number % _CHUNK == _CHUNK - 1:
            earlier, latest = latest, float(np.mean(recent))
            yield Iterate(state, latest, number + 1)
    if not contrasted:
        raise ValueError("Each batch has 1 class or only same pairs, and at least 2 classes must meet.")
    stopping.require_stable(np.mean(recent), first, 10 * most)
    level = earlier - latest <= _LEVEL * min(latest, abs(first - latest))
    extent = float(_extent(state.coordinates, rows, state.training.weights))
    # A last batch with only one class may rightly map to one point, so that is not a collapse.
    spread = not pairs.has_different or extent > LEAST_EXTENT * THRESHOLD
    warn_unless(spread, "The metric maps every row to one point: lower lam.")
    return Iterate(
        state,
        np.mean(recent),
        number + 1,
        status_where(spread, status_where(level, Status.CONVERGED, Status.OUT_OF_STEPS), Status.COLLAPSED),
    )


def _result(last: Iterate[StreamState]) -> MaurerFit:
    state = last.state
    feature_map, weights = _coordinates.model_of(state.coordinates, state.training.weights)
    dtype, status = weights.dtype, np.asarray(last.status, np.int32)
    metric = Metric(
        chain(state.front, feature_map), weights, np.ones((), dtype), state.input_shape, _columns=state.names
    )
    values = (
        np.asarray(last.objective, dtype),
        status == Status.CONVERGED,
        state.terms.lam,
        np.array(last.history, dtype),
    )
    return to_device(MaurerFit(metric, *values, state.training.steps, state.terms, state=state, _status=status))  # type: ignore[arg-type]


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
    shared = SpaceOptions(kernel=kernel, anchors=anchors, standardize=standardize, features=features, progress=False)
    optimizers.wants_whole_batch(optimizer)  # This refuses a bad one before the stream loses a batch.
    if state is not None:
        if not isinstance(state, StreamState):
            raise ValueError(f"state must be the .state of an earlier result of maurer, got {type(state).__name__}.")
        _state.require_same_space(
            state, kernel, anchors, features, rank, standardize=standardize, rescale=rescale, init=init
        )
        resuming = _ready(state, optimizer, given)
        terms, weights = resuming[0].terms, state.training.weights
        # A loaded state refuses here to go on without the user's own loss, before the stream loses a batch.
        jax.eval_shape(lambda: (terms.loss(weights[0]), terms.regularizer(weights)))

    def ready(x: AnyArray, count: int, names: frames.Names | None) -> tuple[StreamState, optimizers.Optimizer]:
        if state is not None:
            return resuming
        terms = given._replace(num_examples=num_examples or count).terms(None, arrays.float_type(x))
        return _ready(_begin(x, terms, rank, rescale, init, key, names, **shared), optimizer, given)

    steps = _steps(batches, unlabeled, state, column_names(features) if state is None else state.names, ready)
    return _result(drive(steps, "Maurer", progress, wrap_callback(callback, _result)))
