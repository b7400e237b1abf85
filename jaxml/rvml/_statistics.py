"""Sufficient statistics of the regression: one pass, bounded memory, and mergeable."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxml._inputs import arrays, settings
from jaxml._model.features import Chain, Shift, Standardize, chain
from jaxml._model.metric import Metric
from jaxml._runtime.blocks import counted_weights, pad_rows, sample_index, sum_rows, take_rows
from jaxml._runtime.compilation import compiled
from jaxml._runtime.numerics import dot, nonzero, outer_gram
from jaxml._runtime.pytree import describe, pytree
from jaxml._space.coordinates import Basis
from jaxml._space.scaling import refine
from jaxml.rvml import _solve
from jaxml.rvml._result import RVMLFit
from jaxml.rvml._targets import Targets

_ORIGIN_ROWS = 128
# A linear block has little arithmetic for its size, so its scaled and transposed copies must fit the cache too.
_LINEAR_COPIES = 4


@pytree
class Statistics:
    """All that linear RVML needs to know of some rows x and their virtual points v.

    Moments are kept about the mean, and the mean relative to a row-like origin, so float32 stays
    accurate far from 0. The fields are internal.

    >>> x, v = jnp.array([[0.0], [1.0], [2.0], [3.0]]), jnp.array([0.0, 2.0, 4.0, 6.0])
    >>> both = Statistics.of(x[:2], v[:2]).merge(Statistics.of(x[2:], v[2:]))
    >>> round(both.fit(lam=0.0).metric.distance([0.0], [1.0]).item(), 3)
    2.0
    """

    _count: Array
    _origin: Shift
    _x: Array
    _v: Array
    _xx: Array
    _xv: Array
    _vv: Array

    @staticmethod
    def of(x: Any, v: Any, sample_weight: Any = None) -> "Statistics":
        """The statistics of one batch."""
        x, v = arrays.flat(arrays.rows(x)), arrays.columns(v, "v")
        arrays.same_length(x, "x", v, "v")
        dtype, shift = arrays.float_type(x), None
        _solve.require_linear_room(x.shape[1], x.shape[1], dtype)
        if (offset := arrays.large_offset(x)) is not None:
            shift = Shift.by(offset)
            x = arrays.subtract_on_host(x, shift.offset, dtype)
        weights = arrays.frequencies(sample_weight, x)
        own = accumulate(Basis(Chain(())), arrays.cast(x, dtype), Targets(arrays.cast(v, dtype)), weights)
        return own if shift is None else dataclasses.replace(own, _origin=shift, _x=own._x + own._origin.high)

    def update(self, x: Any, v: Any, sample_weight: Any = None) -> "Statistics":
        """These statistics with one more batch."""
        return self.merge(Statistics.of(x, v, sample_weight))

    def merge(self, other: "Statistics") -> "Statistics":
        """The statistics of both sets of rows together."""
        if self._xv.shape != other._xv.shape:
            raise ValueError(f"Cannot merge statistics of (features, targets) {self._xv.shape} and {other._xv.shape}.")
        return _merge(self, other)

    def fit(self, lam: ArrayLike, *, standardize: bool = True, solver: str = "lu") -> RVMLFit:
        """What `rvml.fit(x, targets=v, lam=lam)` would give on all the rows."""
        settings.choice(solver, "solver", _solve.SOLVERS)
        lam, valid = settings.number(lam, "lam", self._x.dtype, zero_ok=True)
        identity = Standardize(jnp.zeros_like(self._x), jnp.ones_like(self._x))
        about_origin = dataclasses.replace(self, _origin=Shift(identity.mean, identity.mean))
        scaler, solution, _ = solve_in(Basis(identity), about_origin, lam, standardize, solver)
        metric = Metric(chain(self._origin, scaler), solution.weights, 1.0, self._x.shape)
        return RVMLFit(
            metric, solution.objective, jnp.asarray(valid & _solve.require_regular(solution.regular)), lam, None, None
        )

    def __repr__(self) -> str:
        return describe("Statistics", rows=self._count, features=self._xv.shape[-2], targets=self._xv.shape[-1])


@compiled()
def _merge(a: Statistics, b: Statistics) -> Statistics:
    """Chan, Golub and LeVeque's update, on means of products."""
    count = a._count + b._count
    share = b._count / nonzero(count)
    dx = (b._origin.high - a._origin.high) + (b._origin.low - a._origin.low) + (b._x - a._x)
    dv = b._v - a._v

    def blend(first: Array, second: Array, between: Array) -> Array:
        return first + share * (second - first) + share * (1 - share) * between

    second = (
        blend(a._xx, b._xx, jnp.outer(dx, dx)),
        blend(a._xv, b._xv, jnp.outer(dx, dv)),
        blend(a._vv, b._vv, dot(dv, dv)),
    )
    return Statistics(count, a._origin, a._x + share * dx, a._v + share * dv, *second)


@compiled()
def _origin(basis: Basis, sample: Array) -> Array:
    rows = lax.stop_gradient(basis(sample))
    return rows[0] + (rows - rows[0]).mean(axis=0)


def _block_sums(shared: tuple[Basis, Array], counted: Array, x: Array, targets: Targets, weights: Any) -> Any:
    basis, origin = shared
    root = counted_weights(counted, None if weights is None else jnp.sqrt(weights), x.dtype)
    u, v = (basis.transposed(x) - origin[:, None]) * root, targets.dense(x.dtype) * root[:, None]
    return dot(root, root), dot(root, v), jnp.sum(v**2), outer_gram(u), dot(u, jnp.column_stack([v, root]))


@compiled()
def _from_sums(origin: Array, sums: tuple[Array, ...]) -> Statistics:
    v, vv, xx, cross = (total / nonzero(sums[0]) for total in sums[1:])
    x, xv = cross[:, -1], cross[:, :-1]
    second = xx - jnp.outer(x, x), xv - jnp.outer(x, v), vv - dot(v, v)
    return Statistics(sums[0], Shift(origin, jnp.zeros_like(origin)), x, v, *second)


def accumulate(basis: Basis, x: Any, targets: Targets, weights: Any, progress: bool | None = False) -> Statistics:
    """The statistics of the coordinates of `x`."""
    origin = _origin(basis, take_rows(x, pad_rows(sample_index(len(x), _ORIGIN_ROWS), _ORIGIN_ROWS)))
    width = max(basis.width(x) * (_LINEAR_COPIES if basis.columns is None else 1), targets.num_classes or 0)
    sums = sum_rows(_block_sums, (basis, origin), x, targets, weights, width=width, least=1024, progress=progress)
    return _from_sums(origin, sums)


@compiled("standardize", "solver")
def solve_in(
    basis: Basis, statistics: Statistics, lam: Array, standardize: bool, solver: str
) -> tuple[Any, _solve.Solution, Array]:
    """The metric's feature map, the solution, and its operator on the accumulated coordinates."""
    mean = statistics._origin.high + statistics._x
    target_square = statistics._vv + dot(statistics._v, statistics._v)
    if basis.columns is None:
        # The rows were only roughly scaled, which spared a pass for their mean and deviation.
        scaler, factor = refine(basis.scaler, mean, jnp.diagonal(statistics._xx), standardize)
        gram, cross = factor[:, None] * statistics._xx * factor, factor[:, None] * statistics._xv
        solution = _solve.solve_primal(gram, cross, target_square, lam, solver)
        return scaler, solution, factor[:, None] * solution.weights
    # Kernel coordinates are not centred, so their mean goes back in.
    gram, cross = statistics._xx + jnp.outer(mean, mean), statistics._xv + jnp.outer(mean, statistics._v)
    solution = _solve.solve_primal(gram, cross, target_square, lam, solver)
    served = solution._replace(weights=basis.weights(solution.weights))
    return chain(basis.scaler, basis.columns), served, solution.weights


@compiled()
def class_threshold(statistics: Statistics, operator: Array) -> Array:
    """The default threshold for class points, from moments alone. `operator` acts on the accumulated coordinates."""
    shares = statistics._v
    between = jnp.sum(dot(statistics._xv.T, operator) ** 2 / nonzero(shares)[:, None])
    within = 2 * jax.nn.relu(jnp.sum(operator * dot(statistics._xx, operator)) - between)
    return (jnp.sqrt(within) + jnp.sqrt(within + 2 * between / nonzero(1 - dot(shares, shares)))) / 2
