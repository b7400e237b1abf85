"""Optax optimisers, keyed on what they compute, and one step of any of them."""

import dataclasses
import types
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxml._runtime import fingerprint
from jaxml._runtime.compilation import Recent, compiled
from jaxml._runtime.pytree import describe, pytree
from jaxml._runtime.tracing import is_traced, own_trace

_SEARCHES = (optax.ScaleByLBFGSState, optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState)


@pytree
class State:
    """What `init` returns and `step` advances."""

    weights: Any
    """The matrix being learned, of shape (features, rank): embeddings are `x @ weights`."""
    opt_state: Any
    steps: Array

    def __repr__(self) -> str:
        return describe("State", weights=self.weights, steps=self.steps)


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """A static argument that equals any other with the same arithmetic."""

    transformation: Any = dataclasses.field(compare=False)
    key: Hashable
    traced: bool = False
    """Whether it closes over a tracer."""
    built_in: bool = False
    """Whether it is one of ours, whose state starts at 0 and which updates at every step."""


# Their rate is applied afterwards, as a traced number, so one program serves every rate.
# The constant is under the root, which keeps derivatives through a descent finite.
UNIT_ADAM = Optimizer(optax.adam(1.0, b2=0.99, eps=0.0, eps_root=1e-24), "adam", built_in=True)
UNIT_NADAM = Optimizer(optax.nadam(1.0, b2=0.99, eps=0.0, eps_root=1e-24), "nadam", built_in=True)
# Like Adam, with one second moment for a whole matrix, so that steps keep the gradient's direction.
_NOVOGRAD = optax.chain(optax.scale_by_novograd(b1=0.9, b2=0.99, eps=0.0, eps_root=1e-24), optax.scale(-0.1))
UNIT_NOVOGRAD = Optimizer(_NOVOGRAD, "novograd", built_in=True)
_known = Recent()


def _holds(opt_state: Any, kinds: Any) -> bool:
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, kinds))
    return any(isinstance(node, kinds) for node in nodes)


def _trial_state(optimizer: Any) -> Any:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be an optax optimiser such as optax.adam(1e-2), got {optimizer!r}.")
    if "lookahead" in getattr(optimizer.init, "__qualname__", ""):
        return optax.LookaheadState(None, None)
    return jax.eval_shape(lambda weights: optimizer.init(weights), np.zeros((2, 2), np.float32))


def wants_whole_batch(optimizer: Any) -> bool:
    """Line searches and curvature estimates need the same loss at every step."""
    return optimizer is not None and _holds(_trial_state(optimizer), _SEARCHES)


def _with_slow_weights(lookahead: Any) -> optax.GradientTransformation:
    """Lookahead wants two sets of weights. The slow ones live in the state, and the fast ones are returned."""

    def update(grad: Any, state: Any, weights: Any) -> Any:
        updates, inner = lookahead.update(grad, state[0], optax.LookaheadParams(weights, state[1]))
        return updates.fast, (inner, optax.apply_updates(state[1], updates.slow))

    return optax.GradientTransformation(lambda w: (lookahead.init(optax.LookaheadParams(w, w)), w), update)


def _is_plain_optax(value: Any, depth: int = 0) -> bool:
    """Whether it holds only optax's own functions and numbers, and so cannot change."""
    if isinstance(value, tuple):
        return all(_is_plain_optax(each, depth) for each in value)
    if isinstance(value, types.FunctionType) and value.__module__.startswith("optax") and depth < 12:
        return _is_plain_optax(tuple(cell.cell_contents for cell in value.__closure__ or ()), depth + 1)
    if isinstance(value, list):  # A chain's own copy of its members.
        return all(callable(each) or isinstance(each, tuple) for each in value) and _is_plain_optax(tuple(value), depth)
    return isinstance(value, int | float | str | type | np.dtype | None)


def keyed(optimizer: Any, weights: Any) -> Optimizer:
    """The user's optimiser, for weights of this shape."""
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), weights)
    identity = fingerprint.ByIdentity(optimizer), jax.tree.structure(shapes), *jax.tree.leaves(shapes)
    if known := _known.get(identity):
        return known
    lookahead = isinstance(_trial_state(optimizer), optax.LookaheadState)
    found = Optimizer(_with_slow_weights(optimizer) if lookahead else optimizer, None)

    def rehearse(weights: Any) -> Any:
        with own_trace():
            return advance(lambda w: optax.tree.vdot(w, w), start(weights, found), found)

    try:
        closed = jax.make_jaxpr(rehearse)(shapes)
    except (TypeError, AttributeError) as error:
        raise TypeError(f"optimizer cannot step from the weights, the loss and its gradient alone: {error}") from error
    found = Optimizer(found.transformation, _Hashed(fingerprint.with_constants(closed)), is_traced(closed.consts))
    return _known.put(identity, found) if _is_plain_optax(optimizer) else found


class _Hashed:
    """A large key that is hashed once."""

    def __init__(self, value: Hashable) -> None:
        self.value, self._hash = value, hash(value)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, _Hashed) and self.value == other.value)


def _strong(leaf: Any, like: Any) -> Any:
    """Weak types would make the second step compile again."""
    dtype = jax.typeof(like).dtype
    return leaf if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) else jnp.asarray(leaf, dtype)


@compiled(("optimizer",), effort="light")
def _start(weights: Any, optimizer: Optimizer) -> Any:
    return jax.tree.map(lambda leaf: _strong(leaf, leaf), optimizer.transformation.init(weights))


def start(weights: Any, optimizer: Optimizer) -> State:
    if not optimizer.built_in:
        return State(weights, _start(weights, optimizer), np.zeros((), np.int32))  # type: ignore[arg-type]
    shapes = jax.eval_shape(optimizer.transformation.init, weights)
    return State(weights, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes), np.zeros((), np.int32))  # type: ignore[arg-type]


def propose(
    loss: Callable[[Any], Array],
    state: State,
    optimizer: Optimizer,
    same_loss: bool = False,
    stretch: Callable[[Any], Any] = lambda tree: tree,
) -> tuple[Array, Any, Any, Any]:
    """The loss, its gradient, the update and the optimiser's next state.

    With the `same_loss` as last time, it reuses a line search's values. The optimiser works in
    coordinates that the symmetric map `stretch` takes to the weights'.
    """
    if same_loss and _holds(state.opt_state, optax.ScaleByZoomLinesearchState):
        value, grad = optax.value_and_grad_from_state(loss)(state.weights, state=state.opt_state)
    else:
        value, grad = jax.value_and_grad(loss)(state.weights)
    extras = {"value": value, "grad": grad, "value_fn": loss}
    if _holds(state.opt_state, optax.contrib.HutchinsonState):
        extras["obj_fn"] = loss
    with jax.default_matmul_precision("highest"):
        updates, opt_state = optax.with_extra_args_support(optimizer.transformation).update(
            stretch(grad), state.opt_state, state.weights, **extras
        )
    return value, grad, stretch(updates), jax.tree.map(_strong, opt_state, state.opt_state)


def advance(
    loss: Callable[[Any], Array], state: State, optimizer: Optimizer, rate: Any = 1, same_loss: bool = False
) -> tuple[State, Array]:
    """One step, and the loss before it."""
    value, _, updates, opt_state = propose(loss, state, optimizer, same_loss)
    weights = optax.apply_updates(state.weights, jax.tree.map(lambda update: rate * update, updates))
    return State(weights, opt_state, state.steps + 1), value
