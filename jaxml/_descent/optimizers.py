"""Wrap optax optimisers so that they can be static arguments of compiled functions, and take steps with them."""

import dataclasses
import inspect
import types
from collections.abc import Callable, Hashable
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxml._runtime.gradient_step import contains_state, gradient_step
from jaxml._runtime.jit import jit
from jaxml._runtime.pytree import describe, pytree
from jaxml._runtime.types import AnyArray

T = TypeVar("T")

_DEEPEST_CLOSURE = 12
_LINE_SEARCH_STATES = (
    optax.ScaleByLBFGSState,
    optax.ScaleByZoomLinesearchState,
    optax.ScaleByBacktrackingLinesearchState,
)


@pytree
class State:
    """The state of training, which `init` returns and `step` advances."""

    weights: optax.Params
    """The matrix being learned, of shape (features, rank): embeddings are `x @ weights`."""
    opt_state: optax.OptState
    steps: AnyArray

    def __repr__(self) -> str:
        return describe("State", weights=self.weights, steps=self.steps)


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """An optax optimiser as a static argument. Optimisers with equal keys share compiled programs."""

    transformation: optax.GradientTransformation = dataclasses.field(compare=False)
    key: Hashable
    user_supplied: bool = False
    """Whether it holds the user's code, such as a schedule, whose behaviour may change between calls."""
    built_in: bool = False
    """Whether it is a built-in optimiser. Those update the weights at every step."""

    def init(self, weights: optax.Params) -> optax.OptState:
        return jax.tree.map(lambda leaf: _without_weak_type(leaf, leaf), self.transformation.init(weights))

    def update(
        self, updates: T, state: optax.OptState, weights: T, *, value: Array, grad: T, value_fn: Callable[[T], Array]
    ) -> tuple[T, optax.OptState]:
        """optax's `update`, with the extra arguments in whichever form this optimiser takes them."""
        extras = {"value": value, "grad": grad, "value_fn": value_fn}
        if contains_state(state, optax.contrib.HutchinsonState):
            extras["obj_fn"] = value_fn
        update = optax.with_extra_args_support(self.transformation).update
        # Sharpness-aware minimisation (SAM) rejects the arguments that it does not name.
        accepted = inspect.signature(update).parameters
        if all(each.kind is not each.VAR_KEYWORD for each in accepted.values()):
            extras["grad_fn"] = lambda weights, _: jax.grad(value_fn)(weights)
            extras = {name: extra for name, extra in extras.items() if name in accepted}
        try:
            with jax.default_matmul_precision("highest"):
                updates, following = update(updates, state, weights, **extras)
        except (TypeError, AttributeError) as error:
            message = f"optimizer cannot step from the weights, the loss and its gradient alone: {error}"
            raise TypeError(message) from error
        return updates, jax.tree.map(_without_weak_type, following, state)


Transformation: TypeAlias = optax.GradientTransformationExtraArgs

# The learning rate of these optimisers is applied afterwards, as a traced number, so one program serves every rate.
# Epsilon goes under the square root, so that differentiating through a descent gives finite derivatives.
UNIT_ADAM = Optimizer(optax.adam(1.0, b2=0.99, eps=0.0, eps_root=1e-24), "adam", built_in=True)
UNIT_NADAM = Optimizer(optax.nadam(1.0, b2=0.99, eps=0.0, eps_root=1e-24), "nadam", built_in=True)
# NovoGrad is like Adam, but has one second-moment estimate per matrix, so scaling keeps the gradient's direction.
_NOVOGRAD = optax.chain(optax.scale_by_novograd(b1=0.9, b2=0.99, eps=0.0, eps_root=1e-24), optax.scale(-0.1))
UNIT_NOVOGRAD = Optimizer(_NOVOGRAD, "novograd", built_in=True)
BUILT_IN = {each.key: each for each in (UNIT_ADAM, UNIT_NADAM, UNIT_NOVOGRAD)}


def wants_whole_batch(optimizer: optax.GradientTransformation | None) -> bool:
    """Whether the optimiser uses a line search or L-BFGS, which need the same loss at every step."""
    if optimizer is None:
        return False
    init = keyed(optimizer).transformation.init
    return contains_state(
        jax.eval_shape(lambda weights: init(weights), np.zeros((2, 2), np.float32)), _LINE_SEARCH_STATES
    )


def _with_slow_weights(lookahead: optax.GradientTransformation) -> optax.GradientTransformation:
    """Adapt Lookahead to one set of weights: the caller holds the fast ones, and the state holds the slow ones."""

    def update(
        grad: optax.Updates, state: optax.OptState, weights: optax.Params
    ) -> tuple[optax.Updates, optax.OptState]:
        updates, inner = lookahead.update(grad, state[0], optax.LookaheadParams(weights, state[1]))
        return updates.fast, (inner, optax.apply_updates(state[1], updates.slow))

    return optax.GradientTransformation(lambda w: (lookahead.init(optax.LookaheadParams(w, w)), w), update)


def _description(value: object, depth: int = 0) -> Hashable | None:
    """A cache key made of an optimiser's code and constants, or None if it holds any code that is not optax's."""
    if isinstance(value, tuple | list):
        parts = tuple(_description(each, depth) for each in value)
        return None if None in parts else (type(value), parts)
    if isinstance(value, types.FunctionType):
        if not value.__globals__.get("__name__", "").startswith("optax.") or depth > _DEEPEST_CLOSURE:
            return None
        held = [cell.cell_contents for cell in value.__closure__ or ()], value.__defaults__
        inner = _description((*held, tuple((value.__kwdefaults__ or {}).values())), depth + 1)
        return inner and (value.__code__, inner)
    return (type(value), value) if isinstance(value, int | float | str | type | np.dtype | None) else None


def keyed(optimizer: optax.GradientTransformation) -> Optimizer:
    """Check the user's optimiser, and wrap it with a key for the compilation cache."""
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be an optax optimiser such as optax.adam(1e-2), got {optimizer!r}.")
    is_lookahead = "lookahead" in getattr(optimizer.init, "__qualname__", "")
    transformation = _with_slow_weights(optimizer) if is_lookahead else optimizer
    description = _description(optimizer)
    return Optimizer(transformation, description or object(), user_supplied=description is None)


def _without_weak_type(leaf: Array, like: Array) -> Array:
    """Cast `leaf` to the dtype of `like`. A weakly typed leaf would make the second step compile again."""
    dtype = jax.typeof(like).dtype
    return leaf if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) else jnp.asarray(leaf, dtype)


def scaled(optimizer: Transformation, factor: optax.Params) -> Transformation:
    """`optimizer` with its updates multiplied by a number, or by one for each array. Its state is unchanged."""

    def update(gradient: T, state: optax.OptState, weights: T, **extras: object) -> tuple[T, optax.OptState]:
        updates, state = optimizer.update(gradient, state, weights, **extras)
        return jax.tree.map(optax.tree.scale, factor, updates), state

    return optax.GradientTransformationExtraArgs(optimizer.init, update)


def whitened(optimizer: Transformation, whiten: Callable[[T], T]) -> Transformation:
    """`optimizer` at work on P⁻¹ times the weights, where `whiten` multiplies by the symmetric P."""

    def update(gradient: T, state: optax.OptState, weights: T, **extras: object) -> tuple[T, optax.OptState]:
        updates, state = optimizer.update(whiten(gradient), state, weights, **extras)
        return whiten(updates), state

    return optax.GradientTransformationExtraArgs(optimizer.init, update)


def noting_updates(optimizer: Transformation) -> Transformation:
    """`optimizer`, with a flag beside its state. It is false after a step that only accumulated the gradient."""

    def update(gradient: T, state: optax.OptState, weights: T, **extras: object) -> tuple[T, optax.OptState]:
        updates, inner = optimizer.update(gradient, state[0], weights, **extras)
        moving, sloped = (jnp.stack([x.any() for x in jax.tree.leaves(each)]).any() for each in (updates, gradient))
        return updates, (inner, moving | ~sloped)

    return optax.GradientTransformationExtraArgs(lambda weights: (optimizer.init(weights), jnp.array(True)), update)


@jit("optimizer")
def start(weights: optax.Params, optimizer: Optimizer) -> State:
    return State(weights, optimizer.init(weights), jnp.zeros((), jnp.int32))


def advance(
    loss: Callable[[T], Array], state: State, optimizer: Transformation, same_loss: bool = False
) -> tuple[State, Array]:
    """`gradient_step`, on a `State`."""
    weights, opt_state, value = gradient_step(loss, state.weights, state.opt_state, optimizer, same_loss)
    return State(weights, opt_state, state.steps + 1), value
