"""What LFDA and RCA share: rows in groups, and whitening by a scatter matrix. An eager fit runs in float64."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxml import learn
from jaxml._inputs import settings
from jaxml._model.result import Fit, failed_unless
from jaxml._pairs.classes import ClassIndex
from jaxml._runtime.numerics import dot, eigh, nonzero, segment_sum, weighted_mean
from jaxml._runtime.padding import padded_batch, padded_size, widened
from jaxml._runtime.placement import gather_shards, take_rows
from jaxml._runtime.status import Status
from jaxml._runtime.tracing import in_float64, under_transform, upper_bound
from jaxml._runtime.types import AnyArray, Scalar
from jaxml._space.starts import check_rank
from jaxml.baselines._spanned import Spanned, least_variance, require_room


class Groups(NamedTuple):
    """Centred rows, sorted by group."""

    x: AnyArray
    first: AnyArray
    """For each row, the number of the first one in its group."""
    weights: AnyArray
    inside: AnyArray
    """The projection on the directions in which the rows differ."""
    lam: Scalar

    def residuals(self) -> tuple[Array, Array, Array]:
        """Each row less the mean of its group, that group's weight, and its count of rows that have weight."""

        def totals(values: AnyArray) -> Array:
            return segment_sum(values, self.first, len(self.first))[self.first]

        masses, counts = totals(self.weights), totals((self.weights > 0).astype("int32"))
        return jnp.subtract(self.x, totals(self.weights[:, None] * self.x) / nonzero(masses)[:, None]), masses, counts

    def whitener(self, scatter: Array) -> Array:
        """The inverse square root of `scatter`, once the share `lam` of its mean eigenvalue is added."""
        # The floor is there because a scatter of copies is only rounding noise.
        floored = scatter + 1e-14 * lax.stop_gradient(jnp.mean(self.x**2)) * self.inside
        # At the mean eigenvalue, the unused directions change nothing.
        outside = jnp.eye(len(scatter), dtype=scatter.dtype) - self.inside
        values, vectors = eigh(floored + outside * floored.trace() / nonzero(self.inside.trace()))
        values = jnp.maximum(values, 0)
        roots = jnp.sqrt(values + jnp.maximum(self.lam, 1e-12) * nonzero(values.mean()))
        return dot(self.inside, dot(vectors / roots, vectors.T))


Method = Callable[[Groups, int, bool], tuple[Array, Array]]
"""From the rows, a bound on a group's size, and whether only the leading columns will be kept: an operator, and each
column's part in the objective."""


def _spanned(space: learn.Space, lam: ArrayLike) -> tuple[AnyArray, AnyArray, AnyArray, AnyArray]:
    """The centred rows on the axes along which they differ, their weights, those axes, and `Groups.inside`.

    Under a trace the number of axes cannot set a shape, so there they are the square matrix that projects on them.
    """
    if not under_transform(space, lam):
        data = Spanned.of(space, {})
        size = padded_size(data.x.shape[1], cubic=True, least=1)
        return widened(data.x, size), data.weights, data.axes, np.diag(np.arange(size) < data.x.shape[1]) * 1.0
    require_room(space)
    x, weights = gather_shards((space.coordinates(), space.weights))
    x = x - weighted_mean(x, weights)
    with jax.default_matmul_precision("highest"):
        counted = x * (weights > 0)[:, None]
        axes = dot(jnp.linalg.pinv(counted, rtol=least_variance(space) ** 0.5), counted)
    return dot(x, axes), weights, axes, axes


def fit(
    method: Method, space: learn.Space, groups: AnyArray, rank: int | None, lam: ArrayLike, shares: Scalar = 1
) -> Fit:
    """`shares` multiply the rows' weights."""
    x, weights, axes, inside = _spanned(space, lam)
    shrinkage, valid = settings.number(lam, "lam", x.dtype, zero_ok=True)
    (rank, columns), classes = check_rank(rank, axes.shape[1], space), ClassIndex.of(groups)
    rank, largest = min(rank, axes.shape[1]), padded_size(upper_bound(classes.size.max(), len(x)))
    batch = padded_batch(*take_rows((x, classes.first, weights * shares), classes.order))
    operator, parts = in_float64(method, Groups(*batch, inside, shrinkage), largest, rank < axes.shape[1])
    with jax.default_matmul_precision("highest"):
        in_space = widened(axes @ operator[: axes.shape[1], :rank], columns).astype(space.dtype)
    return failed_unless(valid, Status.BAD_INPUT, space.fit(in_space, parts[:rank].sum(), lam=shrinkage))
