"""One step of an optax optimiser. Every descent in the library takes this one."""

from collections.abc import Callable
from typing import TypeVar

import jax
import optax
from jax import Array

T = TypeVar("T")


def contains_state(opt_state: object, kinds: type | tuple[type, ...]) -> bool:
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, kinds))
    return any(isinstance(node, kinds) for node in nodes)


def gradient_step(
    loss: Callable[[T], Array],
    weights: T,
    opt_state: optax.OptState,
    optimizer: optax.GradientTransformationExtraArgs,
    same_loss: bool = False,
) -> tuple[T, optax.OptState, Array]:
    """The next weights and state, and the loss before the step.

    If the last step had the `same_loss`, its line search has the value and the gradient already.
    """
    if same_loss and contains_state(opt_state, optax.ScaleByZoomLinesearchState):
        value, grad = optax.value_and_grad_from_state(loss)(weights, state=opt_state)
    else:
        value, grad = jax.value_and_grad(loss)(weights)
    updates, opt_state = optimizer.update(grad, opt_state, weights, value=value, grad=grad, value_fn=loss)
    return optax.apply_updates(weights, updates), opt_state, value
