"""Sufficient statistics of the regression: one pass, bounded memory, and mergeable."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxml._inputs import arrays, frames, labels, settings
from jaxml._model import saving, stored
from jaxml._model.features import Chain, Shift, Standardize, chain
from jaxml._model.metric import Metric
from jaxml._ridge import systems
from jaxml._ridge.weighting import weighted_gram
from jaxml._runtime.blocks import Largest, counted_weights, sum_rows, with_settings
from jaxml._runtime.jit import jit
from jaxml._runtime.numerics import counted_rows, dot, nonzero, outer_gram, safe_sqrt, segment_sum
from jaxml._runtime.placement import gather_shards, take_rows
from jaxml._runtime.pytree import describe, pytree, static
from jaxml._runtime.status import Status, status_where
from jaxml._runtime.tracing import accelerator_path, as_jax, constant, to_device, to_host
from jaxml._runtime.types import AnyArray, Scalar
from jaxml._space import samples
from jaxml._space.coordinates import Basis
from jaxml._space.scaling import needs_spans, reaches, refine
from jaxml.rvml import _solve
from jaxml.rvml._result import RVMLFit
from jaxml.rvml._solve import Form
from jaxml.rvml._targets import Targets
from jaxml.typing import Features, Label, Labels, Numbers, Rows

_ORIGIN_ROWS = 128


@stored.kind("statistics", "count origin x v xx xv vv noise classes mean_weight extremes v_origin names")
@pytree
class Statistics(saving.Saveable):
    """Sufficient statistics for linear RVML on rows x and virtual points v, which can be built batch by batch.

    The moments are centred on the mean, and the mean is stored relative to an origin near the data, so float32
    stays accurate far from 0. The fields are internal.

    If you pass labels as `y=` instead of `v`, later batches may bring new classes. Statistics can be stored with
    `jaxml.save` and read with `jaxml.load`.

    Examples:
        >>> x, v = np.array([[0.0], [1.0], [2.0], [3.0]]), np.array([0.0, 2.0, 4.0, 6.0])
        >>> both = Statistics.of(x[:2], v[:2]).merge(Statistics.of(x[2:], v[2:]))
        >>> round(both.fit(lam=0.0).metric.distance([0.0], [1.0]).item(), 3)
        2.0
        >>> Statistics.of(x[:2], y=["a", "b"]).update(x[2:], y=["b", "c"]).classes
        ('a', 'b', 'c')
    """

    _count: Array
    _origin: Shift
    _x: Array
    _v: AnyArray
    _xx: Array
    _xv: AnyArray
    _vv: Array
    _noise: Scalar | None = None
    classes: tuple[Label, ...] | None = static(default=None)
    """The labels seen so far, sorted, if the points are class points from `y=`."""
    _mean_weight: Scalar = 1.0
    """The sum of squared weights over the sum of weights. Total weight divided by this is the effective row count."""
    _extremes: AnyArray | None = None
    """Each column's least and largest value about the origin, if `standardize="auto"` may need them."""
    _v_origin: Shift | None = None
    """What the mean point `_v` is relative to, if not to 0."""
    _names: frames.Names | None = static(default=None)
    """The names of the columns, if the rows came in a frame."""

    @staticmethod
    def of(
        x: Rows, v: Rows | None = None, sample_weight: Numbers | None = None, *, y: Labels | None = None
    ) -> "Statistics":
        """Compute the statistics of one batch, from either virtual points `v` or labels `y`."""
        return Statistics._of(x, v, sample_weight, y, minus_one_is_a_class=False)

    @staticmethod
    def _of(
        x: Rows, v: Rows | None, sample_weight: Numbers | None, y: Labels | None, minus_one_is_a_class: bool
    ) -> "Statistics":
        if (v is None) == (y is None):
            raise ValueError("Pass either v, the virtual points, or y=, the labels.")
        names, x = frames.names_of(x), arrays.flat(arrays.rows(x))
        dtype, shift, classes, weights = arrays.float_type(x), None, None, arrays.frequencies(sample_weight, x)
        if y is None:
            targets = Targets(arrays.columns(v, "v"))
            arrays.same_length(x, "x", targets.values, "v")
        else:
            if (encoded := labels.encode(y, x)).classes is None:
                raise ValueError("y is traced, so its classes cannot be listed. Pass one-hot rows as v instead.")
            if not minus_one_is_a_class:
                labels.require_no_mark_in(encoded, weights)
            targets, classes = Targets(encoded.codes, encoded.num_classes), tuple(encoded.classes.tolist())
        _solve.require_linear_room(x.shape[1], x.shape[1], dtype)
        if isinstance(x, np.ndarray) and isinstance(weights, np.ndarray) and weights.any() and not weights.all():
            x, targets, weights = take_rows((x, targets, weights), np.flatnonzero(weights))  # They may hold anything.
        v_origin = None
        if y is None:
            v_origin = Shift.by(centre := arrays.target_offset(targets.values))
            targets = Targets(arrays.less_offset(targets.values, centre, dtype))
        noise = arrays.rounding_noise(x, gather_shards(weights))
        if (offset := arrays.large_offset(x)) is not None:
            shift = Shift.by(offset)
            x = arrays.subtract_on_host(x, shift.offset, dtype)
        own = to_host(accumulate(Basis(Chain(())), arrays.cast(x, dtype), targets, weights, "auto"))
        if shift is not None:
            mean, extremes = jax.tree.map(lambda each: each + own._origin.high, (own._x, own._extremes))
            own = dataclasses.replace(own, _origin=shift, _x=mean, _extremes=extremes)
        return to_device(dataclasses.replace(own, _noise=noise, classes=classes, _v_origin=v_origin, _names=names))

    def update(
        self, x: Rows, v: Rows | None = None, sample_weight: Numbers | None = None, *, y: Labels | None = None
    ) -> "Statistics":
        """Return new statistics that include one more batch. The arguments are those of `of`."""
        x = frames.matched(x, self._names, "x")
        return self.merge(Statistics._of(x, v, sample_weight, y, -1 in (self.classes or ())))

    def merge(self, other: "Statistics") -> "Statistics":
        """Combine the statistics of two sets of rows. Labels are matched, and one-hot points are widened if needed."""
        a, b = self, other._in_order(self._names)
        if (a.classes is None) != (b.classes is None):
            raise ValueError("Cannot merge statistics of labels, y=, with statistics of virtual points, v.")
        if a.classes != b.classes:
            assert a.classes is not None and b.classes is not None
            if isinstance(a.classes[0], str) != isinstance(b.classes[0], str):
                raise ValueError("The labels must all be text or all be numbers.")
            found, places = labels.unique(np.fromiter((*a.classes, *b.classes), object))
            parts = zip((a, b), np.split(places, [len(a.classes)]), strict=True)
            a, b = (_spread(each, own, len(found), tuple(found)) for each, own in parts)
        elif a._v.shape != b._v.shape and a._about_0()._are_one_hot() and b._about_0()._are_one_hot():
            width = max(len(a._v), len(b._v))
            a, b = (_spread(each._about_0(), np.arange(len(each._v)), width, None) for each in (a, b))
        if a._xv.shape != b._xv.shape:
            raise ValueError(f"Cannot merge statistics of (features, targets) {a._xv.shape} and {b._xv.shape}.")
        return to_device(merged(a, b))

    def _in_order(self, names: frames.Names | None) -> "Statistics":
        if (places := frames.places(self._names, names, "other", "these statistics")) is None:
            return self
        own, order = to_host(self), np.array(places)
        by_column = {name: getattr(own, name) for name in ("_origin", "_x", "_noise", "_extremes")}
        moved = jax.tree.map(lambda each: each[..., order], by_column)
        return dataclasses.replace(own, **moved, _xx=own._xx[order][:, order], _xv=own._xv[order], _names=names)

    def _about_0(self) -> "Statistics":
        """With the mean point no longer relative to an origin."""
        if (origin := to_host(self._v_origin)) is None:
            return self
        return dataclasses.replace(self, _v=origin.high + (origin.low + to_host(self._v)), _v_origin=None)

    def _are_one_hot(self) -> bool:
        settings.require_eager("Merging statistics whose points differ in width", self)
        v, vv = to_host((self._v, self._vv))
        return bool(v.min() >= 0 and np.allclose([v.sum(), vv + v @ v], 1, rtol=1e-4))

    def fit(
        self,
        lam: ArrayLike,
        *,
        standardize: bool | str = "auto",
        solver: str = "lu",
        intercept: bool | None = None,
        rank: int | None = None,
    ) -> RVMLFit:
        """Solve for the metric that `rvml.fit` would give on all the rows seen, with the same arguments."""
        settings.choice(solver, "solver", _solve.SOLVERS)
        settings.choice(standardize, "standardize", ("auto", True, False))
        if self.classes is not None and len(self.classes) < 2:
            raise ValueError("The statistics hold 1 class so far, and at least 2 classes are needed.")
        lam, valid = settings.number(lam, "lam", self._x.dtype, zero_ok=True)
        zeros, ones = np.zeros(self._x.shape, self._x.dtype), np.ones(self._x.shape, self._x.dtype)
        about_origin = dataclasses.replace(self._about_0(), _origin=Shift(zeros, zeros), classes=None, _names=None)
        form = Form.of(standardize, solver, self.classes is None if intercept is None else intercept, rank)
        scaler, solution, operator = solve_in(Basis(Standardize(zeros, ones)), about_origin, lam, form)
        status = status_where(valid, _solve.status_of(solution), Status.BAD_INPUT)
        threshold = 1.0 if self.classes is None else class_threshold(about_origin, operator)
        metric = Metric(chain(self._origin, scaler), solution.weights, threshold, self._x.shape, _columns=self._names)
        details: dict[str, Any] = {"_status": status, "_labels": self.classes, "_plain": form.is_plain(True)}
        return to_device(
            RVMLFit(metric, to_device(solution.objective), as_jax(status == 0), to_device(lam), None, None, **details)
        )

    def _matrix(self) -> Array:
        return self._xx

    def __repr__(self) -> str:
        return describe("Statistics", rows=self._count, features=self._xv.shape[-2], targets=self._xv.shape[-1])


@jit("width")
def _widened(v: Array, xv: Array, places: Array, width: int) -> tuple[Array, Array]:
    return segment_sum(v, places, width), segment_sum(xv.T, places, width).T


def _spread(statistics: Statistics, places: np.ndarray, width: int, classes: tuple[Label, ...] | None) -> Statistics:
    """Widen the class points to `width` columns, with the existing columns moved to `places`. Their origin is 0."""
    v, xv = _widened(statistics._v, statistics._xv, places, width)
    return dataclasses.replace(statistics, _v=v, _xv=xv, classes=classes, _v_origin=None)


@jit()
def merged(a: Statistics, b: Statistics) -> Statistics:
    """Chan, Golub and LeVeque's update, on means of products."""
    count = a._count + b._count
    share = b._count / nonzero(count)
    # Statistics of no weight say nothing, not even where the origin is.
    a_origin, b_origin = (each._v_origin or Shift(0 * each._v, 0 * each._v) for each in (a, b))
    origin, x, v_origin, v = jax.tree.map(
        lambda own, other: jnp.where(a._count > 0, own, other),
        (a._origin, a._x, a_origin, a._v),
        (b._origin, b._x, b_origin, b._v),
    )

    def apart(own: Shift, other: Shift) -> AnyArray:
        return (other.high - own.high) + (other.low - own.low)

    dx = jnp.where(b._count > 0, apart(origin, b._origin) + (b._x - x), 0)
    dv = jnp.where(b._count > 0, apart(v_origin, b_origin) + (b._v - v), 0)
    extremes = None
    if a._extremes is not None and b._extremes is not None:
        theirs = jnp.where(b._count > 0, b._extremes + apart(origin, b._origin)[None], a._extremes)
        ours = jnp.where(a._count > 0, a._extremes, theirs)
        extremes = jnp.stack([jnp.minimum(ours[0], theirs[0]), jnp.maximum(ours[1], theirs[1])])

    def blend(first: AnyArray, second: AnyArray, between: AnyArray) -> Any:
        return first + share * (second - first) + share * (1 - share) * between

    second = (
        blend(a._xx, b._xx, dx[:, None] * dx),
        blend(a._xv, b._xv, dx[:, None] * dv),
        blend(a._vv, b._vv, dot(dv, dv)),
    )
    noise = (
        b._noise if a._noise is None else a._noise if b._noise is None else jnp.where(a._count > 0, a._noise, b._noise)
    )
    mean_weight = a._mean_weight + share * (b._mean_weight - a._mean_weight)
    means, names = (x + share * dx, v + share * dv), a._names or b._names
    return Statistics(count, origin, *means, *second, noise, a.classes, mean_weight, extremes, v_origin, names)


@jit()
def _origin(basis: Basis, sample: Array, weights: Array) -> Array:
    rows = constant(basis(counted_rows(sample, weights)))
    return rows[0] + (rows - rows[0]).mean(axis=0)


def _block_sums(
    with_spans: bool,
    shared: tuple[Basis, Array | None],
    counted: Array,
    x: Array,
    targets: Targets,
    weights: Array | None,
) -> tuple[tuple[Array, ...], Largest | None]:
    basis, origin = shared
    shares, rows = counted_weights(counted, weights, x.dtype), basis(x)
    rows = rows if origin is None else rows - origin
    # Transposing last lets XLA fold it into the products, instead of copying the block.
    u = (rows * shares[:, None] if weights is None else rows).T
    xx = outer_gram(u) if weights is None else weighted_gram(u, shares)
    if targets.are_many_classes:
        v, cross = targets.sums(shares[:, None])[0], jnp.vstack([targets.sums((u * shares).T).T, dot(u, shares)])
    else:
        points = jnp.vstack([targets.as_rows() * shares, shares])  # A CPU multiplies long rows faster.
        v, cross = dot(points, counted.astype(x.dtype))[:-1], dot(points, u.T)
    sums = shares.sum(), v, dot(shares, targets.squared_norms(x.dtype)), xx, cross, dot(shares, shares)
    return sums, reaches(rows, weights) if with_spans else None


@jit()
def _from_sums(origin: Array, sums: tuple[Array, ...], reach: Largest | None) -> Statistics:
    v, vv, xx, cross, mean_weight = (total / nonzero(sums[0]) for total in sums[1:])
    x, xv = cross[-1], cross[:-1].T
    second = xx - x[:, None] * x, xv - x[:, None] * v, vv - dot(v, v)
    extremes = None if reach is None else reach.values * np.array([[-1], [1]], x.dtype)
    return Statistics(sums[0], Shift(origin, 0 * origin), x, v, *second, _mean_weight=mean_weight, _extremes=extremes)


def accumulate(
    basis: Basis,
    x: AnyArray,
    targets: Targets,
    weights: AnyArray | None,
    standardize: bool | str,
    progress: bool | None = False,
    centred: bool = False,
) -> Statistics:
    """The statistics of the coordinates of `x`. Unless those are roughly `centred`, a sample gives their origin."""
    linear = basis.columns is None
    origin = None
    if not centred:
        # Rows of weight 0 may be anywhere, unless all are.
        counted = None if weights is None else (whole := gather_shards(weights)) + (whole.max() == 0)
        sample = samples.of_rows(samples.scattered(len(x), _ORIGIN_ROWS, counted), _ORIGIN_ROWS, counted, x.dtype)
        origin = _origin(basis, take_rows(x, sample.numbers), sample.weights)
    width = max(basis.width(x), 0 if targets.are_many_classes and not accelerator_path() else targets.width)
    least = 1024 if accelerator_path() else max(1024, targets.width // 4)
    term = with_settings(_block_sums, (linear and needs_spans(standardize, x.shape[1]),))
    sums, reach = sum_rows(term, (basis, origin), x, targets, weights, width=width, least=least, progress=progress)
    return _from_sums(np.zeros(len(sums[3]), x.dtype) if origin is None else origin, sums, reach)


@jit()
def deviations(basis: Basis, statistics: Statistics) -> Array:
    """The standard deviation of each column before scaling. The basis must be linear."""
    assert isinstance(basis.scaler, Standardize)
    return safe_sqrt(statistics._xx.diagonal()) / basis.scaler.scale


@jit("form")
def solve_in(
    basis: Basis, statistics: Statistics, lam: Array, form: Form, probed: systems.Probed | None = None
) -> tuple[Features, systems.Solution, AnyArray]:
    """The metric's feature map, the solution, and its operator on the accumulated coordinates."""
    mean, gram, cross = statistics._origin.high + statistics._x, statistics._xx, statistics._xv
    target_square = statistics._vv + (0 if form.intercept else dot(statistics._v, statistics._v))
    probed = probed and probed._replace(points=probed.points.dense(gram.dtype))
    if basis.columns is None:
        # The rows may be only roughly scaled, which spares a fit at a given λ a pass for their mean and deviation.
        assert isinstance(basis.scaler, Standardize)
        noise = 0 if statistics._noise is None else statistics._noise
        spans = None if statistics._extremes is None else statistics._extremes[1] - statistics._extremes[0]
        scaler, factor = refine(basis.scaler, mean, gram.diagonal(), spans, noise, form.standardize)
        gram, cross = factor[:, None] * gram * factor, factor[:, None] * cross
        if probed is not None:
            probed = probed._replace(rows=scaler(probed.rows), points=probed.points - statistics._v)
        solution = systems.solve_primal(gram, cross, target_square, lam, form.solver, form.rank, probed)
        return scaler, solution, factor[:, None] * solution.weights
    if not form.intercept:  # Kernel coordinates are not centred, so their mean goes back in.
        gram, cross = gram + mean[:, None] * mean, cross + mean[:, None] * statistics._v
    if probed is not None:
        rows, points = basis(probed.rows) - mean * form.intercept, probed.points - statistics._v * form.intercept
        probed = probed._replace(rows=rows, points=points)
    solution = systems.solve_primal(gram, cross, target_square, lam, form.solver, form.rank, probed)
    served = solution._replace(weights=basis.weights(solution.weights))
    return chain(basis.scaler, basis.columns), served, solution.weights


@jit()
def class_threshold(statistics: Statistics, operator: Array) -> Array:
    """The default threshold for class points, from moments alone. `operator` acts on the accumulated coordinates."""
    n = statistics._count / (statistics._mean_weight + (statistics._mean_weight == 0))
    shares, operator = statistics._v, systems.narrowed(operator)
    between = (dot(statistics._xv.T, operator) ** 2 / nonzero(shares)[:, None]).sum()
    scatter = jnp.maximum((operator * dot(statistics._xx, operator)).sum() - between, 0)
    # A row is not paired with itself, which matters in small classes.
    spare = 1 - (shares > 0).sum().astype(shares.dtype) / nonzero(n)
    within = 2 * scatter / jnp.where(spare > 0, spare, 1)
    return (safe_sqrt(within) + safe_sqrt(2 * scatter + 2 * between / nonzero(1 - dot(shares, shares)))) / 2


@jit()
def spread(statistics: Statistics, operator: Array) -> Array:
    """Two stand-in embeddings at ± the embedded rows' standard deviation, for when the rows are not available."""
    deviations = safe_sqrt((operator * dot(statistics._xx, operator)).sum(axis=0))
    return jnp.stack([deviations, -deviations])
