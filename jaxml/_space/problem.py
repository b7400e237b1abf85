"""An objective bound to a space, as the training loop sees it."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
import optax
from jax import Array

from jaxml._descent import loop, optimizers
from jaxml._descent.preconditioner import Preconditioner
from jaxml._runtime.functions import Function, is_built_in
from jaxml._runtime.pytree import pytree, static
from jaxml._runtime.types import AnyArray
from jaxml._space.coordinates import Coordinates

Embed = Callable[[Array | None], Array]
StepLoss = Callable[[Embed, Array | None, optax.Params], Array]
F = TypeVar("F", bound=Callable[..., object])


def as_pytree(function: F, role: str) -> F | Function:
    """The library's callables are pytrees already, and a user's are wrapped."""
    return function if is_built_in(type(function)) else Function.of(function, role)


@pytree
class SpaceProblem(loop.Problem[optax.Params]):
    """Its weights are the operator or, if the loss has parameters, the pair of both.

    Its loss is an `Objective`'s plus the penalty. The two papers replace that sum, and the step, by their own.
    """

    coordinates: Coordinates
    step_loss: StepLoss
    lam: AnyArray | None
    regularizer: Function
    rows: int | None = static()
    """Set where the loss must not see the padding among the rows."""
    dimension: int | None = static()
    """Set where the regulariser must not see the padding in the operator."""
    has_params: bool = static()
    preconditioner: Preconditioner | None = None
    step_sizes: optax.Params = None
    """The length of a step at rate 1, for each of the weights' arrays. None for the user's optimiser."""
    as_served: bool = static(default=False)
    """Whether to embed as the finished metric does, which lacks the jitter of an exact kernel's coordinates."""

    def split(self, weights: optax.Params) -> tuple[Array, optax.Params]:
        return weights if self.has_params else (weights, None)

    def embed(self, operator: Array, index: Array | None) -> Array:
        """The embeddings of the rows with these numbers, or of all."""
        if index is not None:
            return jnp.asarray(self.coordinates.embed(operator, index))
        return jnp.asarray(
            (self.coordinates.as_served if self.as_served else self.coordinates.embed)(operator)[: self.rows]
        )

    def loss(self, weights: optax.Params, batch: Array | None) -> Array:
        operator, params = self.split(weights)
        if jnp.shape(value := self.step_loss(functools.partial(self.embed, operator), batch, params)) != ():
            raise ValueError(f"loss must return one number for a batch, got shape {jnp.shape(value)}. Take the mean.")
        return value + (0 if self.lam is None else self.lam * self.regularizer(operator[: self.dimension]))

    def _whiten(self, tree: optax.Params) -> optax.Params:
        assert self.preconditioner is not None
        operator, params = self.split(tree)
        return (self.preconditioner(operator), params) if self.has_params else self.preconditioner(operator)

    def steered(self, optimizer: optimizers.Transformation) -> optimizers.Transformation:
        optimizer = optimizer if self.preconditioner is None else optimizers.whitened(optimizer, self._whiten)
        return optimizer if self.step_sizes is None else optimizers.scaled(optimizer, self.step_sizes)
