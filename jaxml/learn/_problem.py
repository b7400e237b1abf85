"""An objective bound to a space, as the training loop sees it."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxml._descent import loop
from jaxml._descent.preconditioner import Preconditioner
from jaxml._runtime.functions import Function, is_built_in
from jaxml._runtime.pytree import pytree, static
from jaxml._runtime.types import AnyArray, Scalar
from jaxml._space.coordinates import Coordinates
from jaxml.learn._objective import StepLoss

F = TypeVar("F", bound=Callable[..., object])


def as_pytree(function: F, role: str) -> F | Function:
    """The library's callables are pytrees already, and a user's are wrapped."""
    return function if is_built_in(type(function)) else Function.of(function, role)


@pytree
class SpaceProblem(loop.Problem[optax.Params]):
    """Its weights are the operator or, if the loss has parameters, the pair of both."""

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

    def split(self, weights: optax.Params) -> tuple[Array, optax.Params]:
        return weights if self.has_params else (weights, None)

    def _penalty(self, operator: Array) -> Scalar:
        return 0 if self.lam is None else self.lam * self.regularizer(operator[: self.dimension])

    def _value(self, weights: optax.Params, batch: Array | None, all_rows: Callable[[Array], AnyArray]) -> Array:
        operator, params = self.split(weights)

        def embed(index: Array | None) -> Array:
            z = all_rows(operator)[: self.rows] if index is None else self.coordinates.embed(operator, index)
            return jnp.asarray(z)

        if jnp.shape(value := self.step_loss(embed, batch, params)) != ():
            raise ValueError(f"loss must return one number for a batch, got shape {jnp.shape(value)}. Take the mean.")
        return value + self._penalty(operator)

    def loss(self, weights: optax.Params, batch: Array | None) -> Array:
        return self._value(weights, batch, self.coordinates.embed)

    def total(self, weights: optax.Params) -> Array:
        """The objective of the finished metric, which lacks the jitter that an exact kernel's coordinates have."""
        return self._value(weights, None, self.coordinates.as_served)

    def precondition(self, tree: optax.Params) -> optax.Params:
        if self.preconditioner is None:
            return tree
        operator, params = self.split(tree)
        return (self.preconditioner(operator), params) if self.has_params else self.preconditioner(operator)

    def move(self, weights: optax.Params, updates: optax.Params, rate: Array) -> optax.Params:
        scaled = updates if self.step_sizes is None else jax.tree.map(jnp.multiply, self.step_sizes, updates)
        return super().move(weights, scaled, rate)
