"""A loss on the embeddings of listed pairs, triplets or quadruplets."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxml._inputs import arrays, settings
from jaxml._runtime.blocks import sample_index
from jaxml._runtime.functions import Function
from jaxml._runtime.placement import gather_shards
from jaxml._runtime.pytree import pytree
from jaxml._runtime.tracing import to_host
from jaxml._runtime.types import AnyArray
from jaxml._space.problem import Embed, StepLoss
from jaxml._space.space import Space
from jaxml.learn._objective import Defaults, Objective
from jaxml.typing import Numbers, Rows

# Beyond so many tuples, a descent in batches reports its objective on a sample of this size.
_ESTIMATE_TUPLES = 2**16
_LARGEST_USUAL_TUPLE = 4


@pytree
class _OnTuples:
    """A batch holds the numbers of its tuples."""

    function: Function
    members: AnyArray
    labels: AnyArray | None
    sample: AnyArray | None

    def __call__(self, embed: Embed, batch: Array | None, params: optax.Params) -> Array:
        chosen = self.sample if batch is None else batch
        members, labels = jax.tree.map(
            lambda each: each if chosen is None else each[chosen], (self.members, self.labels)
        )
        z = embed(None)[members] if chosen is None else embed(jnp.ravel(members)).reshape(*members.shape, -1)
        return self.function(z, labels, *(() if params is None else (params,)))


class TupleLoss(Objective):
    """What `minimize` makes of a plain function with `tuples=`."""

    def __init__(
        self, function: Callable[..., Array], space: Space, tuples: Rows, labels: Numbers | Rows | None
    ) -> None:
        if space._weighted:
            raise ValueError(
                "tuples= needs a space without sample_weight or unlabeled rows, since those change the rows' numbers. "
                "To weigh tuples, pass their weights in tuple_labels and use them in the loss."
            )
        members = to_host(gather_shards(arrays.numbers(tuples, "tuples")))
        if members.ndim != 2 or members.dtype.kind not in "iu":
            raise ValueError(
                f"tuples must hold integer row numbers of shape (m, k), got {members.dtype} {members.shape}."
            )
        if len(members) <= _LARGEST_USUAL_TUPLE < members.shape[1]:
            raise ValueError(
                f"tuples must have a row for each tuple, but looks like {len(members)} vectors with one entry for each "
                f"of {members.shape[1]} tuples. Pass np.column_stack(tuples)."
            )
        in_range = (members.min() >= 0) & (members.max() < len(space))
        self.valid = settings.require(in_range, f"tuples must hold row numbers from 0 to {len(space) - 1}.")
        self._function, self._members = Function.of(function, "loss"), members.astype(np.int32)
        self._labels = None if labels is None else gather_shards(arrays.numbers(labels, "tuple_labels"))
        if self._labels is not None:
            arrays.same_length(members, "tuples", self._labels, "tuple_labels")

    def defaults(self, space: Space) -> Defaults:
        return Defaults(size=len(self._members), batch_size=1024, padded=True)

    def loss(self, space: Space, batch_size: int | None) -> StepLoss:
        sampled = batch_size is not None and len(self._members) > _ESTIMATE_TUPLES
        sample = sample_index(len(self._members), _ESTIMATE_TUPLES) if sampled else None
        return _OnTuples(self._function, self._members, self._labels, sample)
