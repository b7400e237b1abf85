"""Maurer's classifier from an iterable of batches, one step each."""

import collections
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxml import losses, regularizers
from jaxml._inputs import arrays, settings
from jaxml._inputs import streams as _streams
from jaxml._model.features import Chain, chain
from jaxml._model.metric import Metric
from jaxml._runtime.blocks import on_every_device, pad_rows, round_up
from jaxml._runtime.compilation import compiled
from jaxml._runtime.pytree import describe, pytree, static
from jaxml._solvers import training as _training
from jaxml._solvers.pairs import ListedPairs, Pairs
from jaxml._space import anchors as _anchors
from jaxml._space import coordinates as _coordinates
from jaxml._space import examples as _examples
from jaxml._space.coordinates import Coordinates
from jaxml.maurer import _descent, _problem
from jaxml.maurer._objective import Margin, Terms, check_terms
from jaxml.maurer._problem import MaurerFit, PairProblem

_CHUNK = 25
_LEVEL = 0.02


@pytree
class StreamState:
    """Everything needed to go on. It pickles, if the kernel does."""

    training: _training.State
    front: Chain
    coordinates: Coordinates
    terms: Terms
    rate: Array
    input_shape: tuple[int, ...] = static()
    counts_rows: bool = static()
    """Whether `terms.num_examples` is the count of rows seen so far."""
    default_optimizer: bool = static()

    def __repr__(self) -> str:
        return describe("StreamState", weights=self.training.weights, steps=self.training.steps)


def _begin(
    x: Any, terms: Terms, key: Any, rank: int | None, anchors: Any, rescale: bool, optimizer: Any, **shared: Any
) -> StreamState:
    key, chosen_rank = settings.random_key(key, "A new stream"), _descent.check_rank(rank)
    _streams.require_anchors(shared["kernel"], anchors)
    _streams.require_enough_rows(anchors, len(x))
    first = _examples.check(x, labelled=False, **shared)
    _anchors.require_room(first, anchors)
    first = first.with_width(sampled=True)
    coordinates = _coordinates.in_basis(
        first, _anchors.choose(first, anchors, key, terms.strength, False, exact_ok=False)
    )
    coordinates = _coordinates.to_unit_diameter(coordinates) if rescale else coordinates
    operator, rate = _descent.first_operator(coordinates, key, rank or min(chosen_rank, coordinates.dimension))
    training = _training.start(operator, optimizer or _training.UNIT_ADAM)
    empty = dataclasses.replace(coordinates, rows=None, cached=False)  # type: ignore[arg-type]
    return StreamState(training, first.front, empty, terms, rate, first.input_shape, True, optimizer is None)


def _padded(x: np.ndarray, pairs: Pairs) -> tuple[np.ndarray, Any]:
    """The batch at one of a few sizes, with the padding at weight 0."""
    size = round_up(len(pairs))

    def pad(array: np.ndarray) -> np.ndarray:
        return np.pad(array, (0, size - len(array)))

    if isinstance(pairs, ListedPairs):
        return pad_rows(x, 2 * size), jax.tree.map(pad, pairs)
    return pad_rows(x, size), jax.tree.map(pad, pairs.points)


@compiled("optimizer")
def _step(state: StreamState, x: Array, pairs: Any, optimizer: Any) -> tuple[_training.State, Array]:
    problem = PairProblem(dataclasses.replace(state.coordinates, rows=x), pairs, state.terms)
    # The stream's length is unknown, so the default rate decays without a horizon.
    rate = state.rate * (1 + state.training.steps.astype(x.dtype) / 50) ** -0.75 if optimizer is None else None
    return _training.advance(problem.loss, state.training, optimizer or _training.UNIT_ADAM, rate)


def _with_settings(earlier: Terms | None, given: dict[str, Any], dtype: Any) -> Terms:
    defaults = {
        "lam": 0.005,
        "num_examples": 1,
        "margin": 1.0,
        "loss": losses.hinge,
        "regularizer": regularizers.gram_norm,
    }
    chosen = (defaults if earlier is None else vars(earlier)) | {
        name: value for name, value in given.items() if value is not None
    }
    return check_terms(**chosen, dtype=dtype)[0]


def fit_stream(
    batches: Iterable[tuple[Any, ...]],
    *,
    key: Array | None = None,
    state: StreamState | None = None,
    num_examples: int | None = None,
    kernel: Callable[..., Array] | None = None,
    anchors: Any = None,
    rank: int | None = None,
    lam: ArrayLike | None = None,
    margin: Margin | None = None,
    loss: Callable[[Array], Array] | None = None,
    regularizer: Callable[[Array], Array] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    standardize: bool | str = "auto",
    rescale: bool = True,
    features: Callable[..., Array] | None = None,
    progress: bool | None = None,
) -> MaurerFit:
    """Take one step on each batch `(x, y)` or `(xa, xb, same)`. Defaults are those of `fit`.

    The first batch fixes the scaling and a kernel's width and anchors, so it should be typical.
    `num_examples` is the m in λ/√m: by default, the rows seen so far. The result's `objective` is the
    mean over the last 25 batches, and `converged` says that it had stopped falling.

    To resume, pass `state=fit.state` and any `optimizer` again. The state keeps the feature space and
    the rank, and those of the objective's settings that you leave out.

    >>> batch = [[0.0], [0.1], [1.0], [1.1]], [0, 0, 1, 1]
    >>> first = fit_stream([batch] * 3, key=jax.random.key(0))
    >>> fit_stream([batch] * 2, state=first.state).steps.item()
    5
    """
    given = {"lam": lam, "num_examples": num_examples, "margin": margin, "loss": loss, "regularizer": regularizer}
    if optimizer is not None:
        _training.check_optimizer(optimizer)
    if state is not None and (not isinstance(state, StreamState) or state.default_optimizer != (optimizer is None)):
        raise ValueError("state must be the .state of an earlier fit_stream, with the same optimizer= as then.")
    seen = float(state.terms.num_examples) if state is not None else 0.0
    recent: collections.deque[float] = collections.deque(maxlen=_CHUNK)
    history, contrasted = [], state is not None
    for number, batch in _streams.batches_of(batches, {2: "(x, y)", 3: "(xa, xb, same)"}, "Maurer", progress):
        with _streams.in_batch(number):
            x, pairs = _problem.check_batch(
                tuple(on_every_device(each) if isinstance(each, jax.Array) else each for each in batch)
            )
            if state is None:
                terms = _with_settings(None, given | {"num_examples": num_examples or len(pairs)}, float)
                state = _begin(
                    x,
                    terms,
                    key,
                    rank,
                    anchors,
                    rescale,
                    optimizer,
                    kernel=kernel,
                    standardize=standardize,
                    features=features,
                )
            dtype = state.training.weights.dtype
            if number == 0:
                state = dataclasses.replace(
                    state,
                    terms=_with_settings(state.terms, given, dtype),
                    counts_rows=state.counts_rows and num_examples is None,
                )
            seen, contrasted = seen + len(pairs), contrasted or pairs.has_different
            if state.counts_rows:
                state = dataclasses.replace(
                    state, terms=dataclasses.replace(state.terms, num_examples=np.asarray(seen, dtype))
                )
            rows, padded = _padded(np.asarray(_examples.admit(state.front, x, "x", state.input_shape, dtype)), pairs)
            training, value = _step(state, rows, arrays.cast_floats(padded, dtype), optimizer)
            state = dataclasses.replace(state, training=training)
            recent.append(float(value))
            if number == 0:
                first = recent[0]
            _training.require_stable(recent[-1], first, state.terms.ceiling, strict=False)
            if number % _CHUNK == _CHUNK - 1:
                history.append(np.mean(recent))
    assert state is not None
    if not contrasted:
        raise ValueError("Each batch has 1 class or only same pairs, and at least 2 classes must meet.")
    _training.require_stable(np.mean(recent), first, 10 * state.terms.ceiling)
    converged = len(history) > 1 and history[-2] - history[-1] <= _LEVEL * history[-1]
    feature_map, weights = state.coordinates.model(state.training.weights)
    metric = Metric(chain(state.front, feature_map), weights, np.ones((), dtype), state.input_shape)
    objective, means = jnp.asarray(np.mean(recent), dtype), jnp.asarray(np.array(history), dtype)
    return MaurerFit(
        metric,
        objective,
        jnp.asarray(converged),
        state.terms.lam,
        means,
        state.training.steps,
        state.terms,
        state=state,
    )
