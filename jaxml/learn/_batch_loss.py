"""A loss on a batch's embeddings, and how its batches are drawn."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxml._descent import loop
from jaxml._descent.loop import Problem, random_bits
from jaxml._pairs import sweeps
from jaxml._pairs.classes import ClassIndex
from jaxml._runtime.derivatives import refusing_derivative
from jaxml._runtime.driver import Iterate
from jaxml._runtime.functions import Function
from jaxml._runtime.jit import jit
from jaxml._runtime.limits import memory_limit, require_memory
from jaxml._runtime.numerics import searchsorted
from jaxml._runtime.padding import trim
from jaxml._runtime.pytree import pytree, static
from jaxml._runtime.tracing import broadcasting, to_device
from jaxml._runtime.types import AnyArray
from jaxml._space.problem import Embed, StepLoss
from jaxml._space.space import Space
from jaxml.learn._objective import Defaults, Objective

_ESTIMATE_BATCHES = 16
_TABLES = 16


@pytree
class _ByWeight:
    """The sampler for weighted rows. It draws a row by its weight, and then a few of its classmates by theirs."""

    classes: ClassIndex
    weights: AnyArray
    batch_size: int = static()

    def __call__(self, key: Array, first_step: AnyArray, steps: int) -> Array:
        group = sweeps.group_size(self.batch_size)
        reached = jnp.cumsum(self.weights[self.classes.order] * (self.classes.size > 0))
        bits = random_bits(key, first_step, (steps * -(-self.batch_size // group), group))
        shares = ((bits >> 9).astype(reached.dtype) + 0.5) / 2**23
        leaders = searchsorted(reached, shares[:, :1] * reached[-1])
        first, size = (each[self.classes.order[leaders]] for each in (self.classes.first, self.classes.size))
        low, high = jnp.where(first > 0, reached[first - 1], 0), reached[first + size - 1]
        mates = searchsorted(reached, low + shares[:, 1:] * (high - low)).clip(first, first + size - 1)
        if self.batch_size == 2:  # A lone group would never give a different pair.
            mates = jnp.where(bits[:, 1:] & 1, mates, searchsorted(reached, shares[:, 1:] * reached[-1]))
        return jnp.asarray(self.classes.order)[jnp.hstack([leaders, mates])].reshape(steps, -1)[:, : self.batch_size]


@jit()
def _probes(sampler: loop.Sampler) -> AnyArray:
    return sampler(jax.random.key(0), jnp.int32(0), _ESTIMATE_BATCHES)


@pytree
class _OnBatch:
    function: Function
    labels: AnyArray | None
    probes: AnyArray | None
    """The batches whose mean stands for all the data. None if every step sees all the rows."""
    rows: int | None = static(default=None)
    """Set if every step sees all the rows, to keep their padding from the function."""

    def __call__(self, embed: Embed, batch: Array | None, params: optax.Params) -> Array:
        if batch is None and self.probes is not None:
            return jax.lax.map(lambda probe: self(embed, probe, params), self.probes).mean(axis=0)
        labels = self.labels if self.labels is None or batch is None else self.labels[batch]
        return self.function(embed(batch)[: self.rows], labels, *(() if params is None else (params,)))


def require_room(problem: Problem[optax.Params], weights: optax.Params, rows: int, sampled: bool) -> None:
    """Only XLA knows how much memory a user's loss takes, so it is asked if a few tables of pairs would not fit."""
    if _TABLES * 4 * rows**2 < memory_limit():
        return

    def gradient(problem: Problem[optax.Params], weights: optax.Params, batch: Array | None) -> optax.Params:
        with broadcasting():
            return jax.grad(problem.loss)(weights, batch)

    program = jax.jit(gradient).lower(problem, weights, np.zeros(rows, np.int32) if sampled else None).compile()
    way_out = "Pass a smaller batch_size with an optimiser that takes batches, or write the loss as a learn.RowLoss."
    require_memory(getattr(program.memory_analysis(), "temp_size_in_bytes", 0), f"The loss on {rows} rows", way_out)


def without_derivative_in(sample_weights: AnyArray, last: Iterate) -> Iterate:
    """The weights only steer which rows are drawn, so a derivative in them would silently be 0."""
    message = "A plain loss sees sample_weight only through its batches. For a derivative in it, use a learn.RowLoss."
    zero = 0 * refusing_derivative(sample_weights, message).sum()
    return last._replace(state=jax.tree.map(lambda each: each + zero, last.state), objective=last.objective + zero)


class BatchLoss(Objective):
    """What `minimize` makes of a plain function."""

    def __init__(self, function: Callable[..., Array]) -> None:
        self.function = Function.of(function, "loss")

    def defaults(self, space: Space) -> Defaults:
        # The loss takes no weights, so weighted rows are always drawn.
        return Defaults(size=np.iinfo(np.int32).max if space._weighted else None, padded=True)

    def sampler(self, space: Space, batch_size: int) -> sweeps.Sweep | _ByWeight:
        codes = np.zeros(len(space), np.int32) if space._codes is None else trim(space._codes, len(space))
        classes = space.pad(ClassIndex.of(codes))
        if space._weighted:
            return _ByWeight(*to_device((classes, space._weights)), batch_size)
        return sweeps.over_rows(classes, batch_size)

    def loss(self, space: Space, batch_size: int | None) -> StepLoss:
        labels = space._codes if space._targets is None else space._targets
        if batch_size is not None:
            probes = _probes(self.sampler(space, batch_size))
            return _OnBatch(self.function, labels, probes)
        if space._weighted:
            raise ValueError("A weighted space is descended in batches, so a line search needs a learn.RowLoss.")
        return _OnBatch(self.function, trim(labels, len(space)), None, len(space))
