"""The base class for what `minimize` descends."""

import abc
import dataclasses
from collections.abc import Callable
from typing import ClassVar, Literal

import numpy as np
from jax import Array

from jaxml._descent import loop, stopping
from jaxml._descent.preconditioner import Preconditioner
from jaxml._runtime.padding import trim
from jaxml._runtime.types import AnyArray, Scalar
from jaxml._space import starts
from jaxml._space.problem import SpaceProblem, StepLoss
from jaxml._space.space import Space

# At the start, the variance of the embeddings. Much more would saturate a softmax of distances.
_FIRST_VARIANCE = 2.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Defaults:
    """An objective's choices for the arguments that a caller of `minimize` leaves out."""

    name: str = "The descent"
    """What warnings and the progress bar call the method."""
    size: int | None = None
    """How many items a batch is drawn from, such as pairs. By default they are the space's rows."""
    batch_size: int = 256
    """The items in a step. If there are no more than this, every step sees them all."""
    smallest_batch: int = 1
    """The least `batch_size` that a caller may ask for."""
    rank: int = 128
    """The embedding's dimension, unless the space has fewer."""
    optimizer: Literal["adam", "nadam", "novograd"] = "adam"
    """The optimiser, whose rate is cut at each plateau."""
    rate: float = 0.1
    """Its first learning rate, relative to the size of the starting operator's entries."""
    threshold: float | None = None
    """The metric's threshold, if the method fixes one."""
    padded: bool = False
    """Whether the loss's arrays went through `space.pad`. `embed(None)` then gives as many rows as they have."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stopping:
    """When a descent ends. The caller's `max_steps` and `tol` replace the first two."""

    max_steps: int = 5000
    """The limit on steps."""
    tol: float = 0.02
    """The relative gain below which the objective has levelled off."""
    interval: int = stopping.CHUNK
    """The steps between two looks at the objective."""
    strict: bool = False
    """Whether even a tiny objective must come near its optimum. That suits a regularised problem."""
    stop_near_zero: bool = False
    """Whether to stop as soon as the objective is the share `tol` of its first value, level or not."""
    baseline: Scalar = loop.NEGLIGIBLE
    """A value that the objective may rise to without having diverged."""
    check: Literal["weights", "gradient", "descent"] = "weights"
    """How the end is verified: by weights that have not exploded, by a gradient that has nearly vanished, or by a
    further descent with the default optimiser that gains little."""


class Objective(abc.ABC):
    """A method for `minimize`: a loss, with the batches, start and stopping rule that suit it.

    Subclass it when a plain loss function is not enough. Only `loss` must be defined. Maurer's method, LMNN, NCA,
    MLKR and RVML's descent are subclasses.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxml import learn
        >>> class UnitVariance(Objective):
        ...     def loss(self, space, batch_size):
        ...         return lambda embed, batch, params: (jnp.var(embed(batch)) - 1) ** 2
        >>> fit = learn.minimize(UnitVariance(), learn.space([[0.0], [1.0], [3.0]]))
        >>> round(jnp.var(fit.metric([[0.0], [1.0], [3.0]])).item(), 1)
        1.0
    """

    # What `minimize` descends. Maurer's and RVML's own take their paper's step, and `loss` then only supplies its data.
    _problem: ClassVar[type[SpaceProblem]] = SpaceProblem

    @abc.abstractmethod
    def loss(self, space: Space, batch_size: int | None) -> StepLoss:
        """Make the function `loss(embed, batch, params)`, which returns one number.

        `embed(index)` gives the embeddings of the training rows with those numbers, and `embed(None)` of all.
        `batch` is one step's integers from `sampler`, or None for the loss on all the data. `params` are those
        passed to `minimize`. `batch_size` is None if every step sees all the data.
        """

    def smooth_loss(self, space: Space) -> StepLoss | None:
        """A stand-in for a loss with corners, such as a hinge, or None if the loss is smooth.

        The derivative of the optimum needs a Hessian, so it is taken on this loss, which gets no batch.
        """
        return None

    def defaults(self, space: Space) -> Defaults:
        """The batch size, rank and optimiser to use unless the caller chooses."""
        return Defaults()

    def stopping(self, batch_size: int | None, default_optimizer: bool) -> Stopping:
        """The stopping rule, for this batch size and for our optimiser or the caller's."""
        return Stopping(tol=1e-3) if batch_size is None else Stopping()

    def sampler(self, space: Space, batch_size: int) -> Callable[[Array, AnyArray, int], AnyArray]:
        """Make the function `sampler(key, first_step, steps)`, which returns a batch for each of so many steps.

        By default a batch is `batch_size` independent numbers below `defaults(space).size`.
        """
        return loop.Uniform(np.int32(self.defaults(space).size or len(space)), batch_size)

    def start(self, space: Space, rank: int, key: Array | None) -> AnyArray:
        """The first operator, of shape (dimension, rank). By default it projects on the principal axes."""
        first = starts.scaled_principal(starts.for_axes(space, rank), rank, rank == space.dimension, _FIRST_VARIANCE)
        return trim(first, space.dimension)

    def preconditioner(self, space: Space) -> Preconditioner | None:
        """A preconditioner for the default optimiser's steps. By default there is none."""
        return None
