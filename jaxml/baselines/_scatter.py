"""What LFDA and RCA share: rows in groups, and whitening by a scatter matrix.

It is written against `namespace`, so the one body runs on NumPy in float64, and on JAX under a trace.
"""

from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

from jaxml import learn
from jaxml._inputs import settings
from jaxml._model.result import Fit, failed_unless
from jaxml._pairs.classes import ClassIndex
from jaxml._runtime.numerics import constant, dot, nonzero
from jaxml._runtime.status import Status
from jaxml._runtime.tracing import namespace, to_host
from jaxml._runtime.types import AnyArray, Flag, Scalar
from jaxml._space.starts import widened
from jaxml.baselines._spanned import centred, inverse_root, span


class Scatter(NamedTuple):
    """A space's centred rows, on the axes along which they differ."""

    space: learn.Space
    axes: AnyArray
    x: AnyArray
    weights: AnyArray
    lam: Scalar
    valid: Flag

    @staticmethod
    def of(space: learn.Space, lam: ArrayLike) -> "Scatter":
        x, weights = centred(space)
        dtype = float if namespace(x, to_host(lam)) is np else space.dtype
        shrinkage, valid = settings.number(lam, "lam", dtype, zero_ok=True)
        axes = span(x * (weights > 0)[:, None], space)
        return Scatter(space, axes, dot(x, axes), weights, shrinkage, valid)

    def about_groups(self, groups: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
        """Each row less the mean of its group, that group's weight, and its count of rows that have weight."""
        totals = ClassIndex.of(groups).totals
        masses, counts = totals(self.weights), totals((self.weights > 0).astype("int32"))
        return self.x - totals(self.weights[:, None] * self.x) / nonzero(masses)[:, None], masses, counts

    def whitener(self, scatter: AnyArray) -> AnyArray:
        """The inverse square root of `scatter`, once the share `lam` of its mean eigenvalue is added."""
        xp, inside = namespace(scatter, self.lam), dot(self.axes.T, self.axes)
        # The floor is there because a scatter of copies is only rounding noise.
        floored = scatter + 1e-14 * constant(xp.mean(self.x**2)) * inside
        # Under a trace, the unused directions are still there. At the mean eigenvalue, they change nothing.
        outside = (xp.eye(len(inside), dtype=inside.dtype) - inside) * floored.trace() / nonzero(inside.trace())
        return dot(inside, inverse_root(floored + outside, self.lam))

    def fit(self, operator: AnyArray, columns: int, objective: Scalar) -> Fit:
        """The result whose embedding is `self.x @ operator`, filled with zeros to so many `columns`."""
        whole = widened(dot(self.axes, operator), columns).astype(self.space.dtype)
        return failed_unless(self.valid, Status.BAD_INPUT, self.space.fit(whole, objective, lam=self.lam))
