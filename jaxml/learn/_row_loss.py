"""Objectives that compare each row with all the others, using memory linear in the number of rows."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxml._pairs import row_losses
from jaxml._runtime.functions import Function
from jaxml._runtime.padding import trim
from jaxml._runtime.pytree import pytree, static
from jaxml._runtime.types import AnyArray
from jaxml._space.problem import Embed, StepLoss
from jaxml._space.space import Space
from jaxml.learn._objective import Defaults, Objective


@pytree
class _MeanOverRows:
    function: Function
    codes: AnyArray | None
    weights: AnyArray
    count: np.int32
    """The number of rows, not counting padding."""
    block: int = static()

    def __call__(self, embed: Embed, batch: Array | None, params: optax.Params) -> Array:
        arguments = row_losses.Arguments(self.function, embed(None), self.codes, self.weights, params)
        rows = jnp.arange(len(self.weights)) if batch is None else batch
        total = row_losses.weighted_sum(arguments, rows, self.block) / self.weights.sum()
        return total if batch is None else total * self.count.astype(total.dtype) / len(batch)


@dataclasses.dataclass(frozen=True)
class RowLoss(Objective):
    """An objective for `minimize` in which each row is compared with all the others, as in NCA and LMNN.

    The objective is the weighted mean of the rows' losses. A step compares `batch_size` rows with all n rows, so its
    gradient is unbiased and its memory linear in n. With no regulariser, the solution depends on the optimiser's path.
    The default is therefore NovoGrad: Adam would give noise columns as much weight as useful ones.

    Args:
        function: `function(z, codes, weights, rows)` gives one loss for each of the row numbers `rows`, from
            the embeddings, integer class codes and weights of all rows. If the space has `targets`, they replace
            the codes. Any `params` are passed as a fifth argument.

    Examples:
        >>> from jaxml import distances, learn
        >>> def crowding(z, codes, weights, rows):
        ...     near = jnp.exp(-distances.squared_euclidean(z[rows], z))
        ...     return (near * (codes[rows, None] != codes)).sum(axis=1) / near.sum(axis=1)
        >>> fit = learn.minimize(RowLoss(crowding), learn.space([[0.0], [0.1], [1.0], [1.1]], [0, 0, 1, 1]))
        >>> bool(fit.objective < 0.01)
        True
    """

    function: Callable[..., Array]

    def defaults(self, space: Space) -> Defaults:
        """Use NovoGrad, with 256 rows in each step."""
        # The library's own functions ignore rows of weight 0, so they can safely be given padded arrays.
        return Defaults(optimizer="novograd", padded=not Function.of(self.function, "loss").user_supplied)

    def loss(self, space: Space, batch_size: int | None) -> StepLoss:
        """The weighted mean of `function` over a batch's rows."""
        codes, weights = space._codes if space._targets is None else space._targets, space._weights
        if not self.defaults(space).padded:
            codes, weights = trim((codes, weights), len(space))
        function = Function.of(self.function, "loss")
        return _MeanOverRows(function, codes, weights, np.int32(len(space)), row_losses.block_size(weights))
