"""Where a fit would put each of its training rows if it had never seen that row."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxml import kernels
from jaxml._inputs import settings
from jaxml._model import kernel as _kernel
from jaxml._model.features import Chain, Standardize
from jaxml._ridge import large_columns, systems
from jaxml._runtime.functions import Function
from jaxml._runtime.jit import jit
from jaxml._runtime.limits import require_memory
from jaxml._runtime.numerics import counted_rows, dot, hashed, nonzero, safe_sqrt, segment_sum, weighted_mean
from jaxml._runtime.padding import joined, pad_rows, padded_batch, padded_size, trim
from jaxml._runtime.placement import take_rows
from jaxml._runtime.tracing import as_jax, broadcasting, to_device, to_host
from jaxml._runtime.types import AnyArray, Flag
from jaxml._space.coordinates import Basis, whitened
from jaxml.rvml import _closed_form, _held_out, _solve, _statistics, _training_set
from jaxml.rvml._held_out import Together
from jaxml.rvml._result import RVMLFit
from jaxml.rvml._solve import Form
from jaxml.rvml._statistics import Statistics
from jaxml.rvml._targets import Targets
from jaxml.rvml._threshold import Probes
from jaxml.rvml._training_set import TrainingSet
from jaxml.typing import Features, Label, Labels, Numbers, Rows

# A fit may differ from the exact regression by these shares of its embeddings' spread and of the virtual points'.
_OFF_BY_FIT, _OFF_BY_POINTS = 0.1, 0.003
# A sample has room for so many groups of the largest size.
_ROOM = 8


class Asked(NamedTuple):
    """The rows that are to be left out in turn. They make up whole groups."""

    numbers: AnyArray
    weights: AnyArray
    groups: AnyArray
    """Numbers below the count of these rows, or -1 at a weight of 0."""


_Residuals = tuple[Array, Array]
"""Of the rows asked for: in the fit, and when they are left out."""


@jit("form", "large")
def _in_the_dual(
    kernel: _kernel.Kernel | None, features: Features, x: Array, targets: Targets, weights: Array, lam: Array,
    numbers: Array, together: Together, form: Form, large: int,
) -> _Residuals:  # fmt: skip
    """The fit's own solver, with a probe for each row. The probes' residuals are the columns of I - H."""
    x = counted_rows(x, weights)  # A row of weight 0 may hold anything.
    probes = Probes(numbers, jax.nn.one_hot(numbers, len(x), dtype=x.dtype).T, weights[numbers] / weights.sum())
    if kernel is None:
        centring = Standardize(weighted_mean(x, weights), jnp.ones((), x.dtype))
        solution = _closed_form.solve_wide(centring, x, targets, weights, lam, form, large, probes)
    else:
        solution = _closed_form.solve_exact(kernel, features, x, targets, weights, lam, form, probes)[2]
    fitted = jnp.asarray(solution.residuals)
    return fitted, _held_out.residuals(fitted, _held_out.of_matrix(jnp.asarray(solution.probed)), together)


@jit("intercept")
def _in_the_primal(
    basis: Basis, statistics: Statistics, x: Array, targets: Targets, shares: Array, lam: Array, together: Together,
    intercept: bool,
) -> _Residuals:  # fmt: skip
    """For the rows `x`, which have these `shares` of the weight in the `statistics`."""
    mean, root = statistics._origin.high + statistics._x, safe_sqrt(shares)[:, None]
    rows, points = basis(counted_rows(x, shares)), targets.dense(x.dtype)
    covariance, cross = statistics._xx, statistics._xv
    if intercept:
        rows, points = rows - mean, points - statistics._v
    else:
        covariance, cross = covariance + mean[:, None] * mean, cross + mean[:, None] * statistics._v
    solved = systems.solve_system(covariance, rows.T, lam, "cholesky")[0].T
    fitted = -dot(solved, cross) + points
    left, right = (jnp.hstack([root * each, root * intercept]) for each in (rows, solved))
    return fitted, _held_out.residuals(root * fitted, _held_out.of_factors(left, right, True), together) / nonzero(root)


@jit()
def _mean_point(targets: Targets, weights: Array) -> Array:
    return targets.sums(weights[:, None] / weights.sum())[0]


@jit()
def _moved(
    z: Array, residuals: _Residuals, targets: Targets, mean: Array | None, shares: Array, groups: Array
) -> tuple[Array, Array]:
    """The embeddings `z` of rows once they are left out, and whether they are those of this regression at all.

    With an intercept, the `mean` point is no part of the metric, and leaving rows out moves it too.
    """
    points, (fitted, held_out) = targets.dense(z.dtype), residuals
    change, missed = fitted - held_out, z + fitted - points
    if mean is not None:
        totals = segment_sum(shares[:, None] * jnp.column_stack([points - mean, 1 + 0 * shares]), groups, len(z))
        change += totals[groups, :-1] / nonzero(1 - totals[groups, -1:])

    def spread(values: AnyArray) -> Array:
        return weighted_mean(jnp.sum((values - weighted_mean(values, shares)) ** 2, axis=1), shares) ** 0.5

    matches = spread(missed) <= _OFF_BY_FIT * spread(z) + _OFF_BY_POINTS * spread(points)
    return z + jnp.where(shares[:, None] > 0, change, 0), matches


@jit()
def _turned(z: Array, targets: Targets, weights: Array) -> Array:
    """The targets along the directions D that reduced-rank regression kept.

    Those are eigenvectors of VᵀZ at full rank, so at the reduced rank VᵀZ is D times the eigenvalues. If that is
    symmetric, the fit has only an intercept, and turned nothing.
    """
    explained = targets.sums(weights[:, None] * (z - weighted_mean(z, weights))).T
    directions, lengths = jnp.linalg.qr(explained)
    directions *= jnp.where(jnp.diagonal(lengths) < 0, -1, 1)
    if z.shape[1] == targets.width:
        unturned = abs(explained - explained.T).max() <= 0.01 * abs(explained).max()
        directions = jnp.where(unturned, jnp.eye(len(directions), dtype=z.dtype), directions)
    return directions[targets.values] if targets.points is None else dot(targets.values, directions)


def _in_one_batch(groups: AnyArray) -> Together:
    """Rows that are alone in their group need no block. On the host they can be told, and are kept out of it."""
    if not isinstance(groups, np.ndarray):
        return Together(groups, np.arange(len(groups), dtype=np.int32)[None])
    rows = np.flatnonzero((groups >= 0) & (np.bincount(groups + 1)[groups + 1] > 1)).astype(np.int32)
    return Together(groups, np.pad(rows, (0, padded_size(max(len(rows), 1)) - len(rows)), constant_values=-1)[None])


def _residuals(training: TrainingSet, x: AnyArray, asked: Asked, together: Together) -> _Residuals:
    """By whichever system is smaller, as in the fit."""
    columns, lam, n, size = to_host(training.columns), training.lam, len(x), len(asked.numbers)
    weights, targets, exact = training.weights, training.targets, _training_set.is_exact(training, x)
    basis = Basis(Chain(())) if columns is None or exact else whitened(Basis(Chain(()), columns))
    width, job = x.shape[1] if columns is None else len(columns.anchors), f"Leaving out {size} of {n} rows"
    if 2 * (width + 1) <= n:
        require_memory(6 * (size + width) * (width + targets.width) * x.dtype.itemsize, job, "Use rvml.classifier.")
        padded = padded_batch(x, targets, weights)
        statistics = _statistics.accumulate(basis, padded.x, padded.codes, padded.weights, False)
        own, shares = take_rows((x, targets), asked.numbers), asked.weights / weights.sum()
        return _in_the_primal(basis, statistics, *own, shares, lam, together, training.has_intercept)
    require_memory(4 * n * (n + size + targets.width) * x.dtype.itemsize, job, "Fit with fewer anchors=.")
    kernel, large = None if columns is None else columns.kernel, 0
    if columns is None:
        large = _solve.count_large(large_columns.mean_squares(*padded_batch(x, None, weights)[::2]), n)
    elif not exact:
        kernel = _kernel.bind(kernels.linear, x.dtype)[0]
    form = _closed_form.for_kernel(Form(False, "auto", training.has_intercept), kernel, n)
    # A kernel of the user's might take its width from all the rows that it sees.
    padded = padded_batch(x, targets, weights, cubic=True, size=n if isinstance(kernel, Function) else None)
    return _in_the_dual(kernel, basis, *padded, lam, asked.numbers, together, form, large)


def embeddings(training: TrainingSet, x: AnyArray, z: AnyArray, asked: Asked) -> tuple[AnyArray, Flag]:
    """For the rows `asked` for, whose embeddings in the fit are `z`. `x` holds the `regressors` of all."""
    residuals = _residuals(training, x, asked, _in_one_batch(asked.groups))
    weights, targets = training.weights, training.targets
    mean = _mean_point(*padded_batch(weights, targets, weights)[1:]) if training.has_intercept else None
    own, shares = take_rows(targets, asked.numbers), asked.weights / weights.sum()
    moved, matches = to_host(_moved(z, residuals, own, mean, shares, asked.groups))
    return moved, settings.require(matches, _training_set.MISMATCH) & training.known.valid


def _all_rows(training: TrainingSet, sources: AnyArray) -> Asked:
    numbers, groups, weights = padded_batch(np.arange(len(sources), dtype=np.int32), sources, training.weights)
    return Asked(numbers, weights, (groups + 1) * (weights > 0) - 1)


@jit("size")
def _whole_groups(sources: Array, weights: Array, size: int) -> Asked:
    """A random sample of groups. The last one may not fit, and then gets no weight."""
    order = jnp.lexsort((hashed(sources.astype("uint32") + 1), weights == 0))[: size + 1]
    changes = sources[order[1:]] != sources[order[:-1]]
    counted = (weights[order[:-1]] > 0) & (sources[order[:-1]] != sources[order[-1]])
    return Asked(order[:-1], weights[order[:-1]] * counted, jnp.where(counted, changes.cumsum() - changes, -1))


def sample(training: TrainingSet, sources: AnyArray, size: int) -> Asked:
    """About `size` whole groups, or all the rows if there are no more."""
    if isinstance(sources, np.ndarray):
        sizes = np.bincount(sources + 1)[1:]
        size = max(size * sizes.sum() // np.count_nonzero(sizes), _ROOM * sizes.max())
    if (size := padded_size(int(size))) >= len(sources):
        return _all_rows(training, sources)
    return to_host(_whole_groups(*padded_batch(sources, None, training.weights)[::2], size))


@broadcasting()
def leave_one_out(
    fit: RVMLFit,
    x: Rows,
    y: Labels | None = None,
    *,
    groups: Labels | None = None,
    sample_weight: Numbers | None = None,
    unlabeled: Label | None = None,
    num_classes: int | None = None,
) -> Array:
    """Embed each training row by the fit to all the other rows, in closed form.

    A kernel fits its training rows almost exactly, so their own embeddings say nothing of new rows'. These do. They can
    be differentiated in whatever the fit can, so a loss on them can tune a kernel or train an encoder.

    The scaling, the kernel's width, any anchors, the ridge λn, the directions of `rank=` and the other rows' virtual
    points stay as they are. With a kernel's intercept, each refit is shifted so that its mean embedding is the fit's.

    Args:
        fit: Pass any of RVML's results, and not its `metric` alone.
        x: Pass the rows that it was given, and likewise `y`, `sample_weight`, `unlabeled` and `num_classes`.
            Other data is refused.
        y: It can be None if the virtual points are not class points.
        groups: Rows that share a label here are left out together. By default, copies and near copies of a row are.

    Returns:
        An array of the shape of `fit.metric(x)`. A row that the fit left out keeps its embedding.

    Examples:
        >>> from jaxml import rvml
        >>> x, y = [[0.0], [1.0], [3.0], [4.0]], [0, 0, 1, 1]
        >>> leave_one_out(rvml.fit(x, y, lam=0.01), x, y).argmax(axis=1).tolist()
        [0, 0, 1, 1]
    """
    training = _training_set.check(fit, x, y, sample_weight, unlabeled, num_classes)
    z, regressors, kept = to_host(fit.metric(training.raw)), _training_set.regressors(training), training.known.kept
    sources, several = _training_set.sources(training, regressors, groups)
    asked, fitted = _all_rows(training, sources), z if kept is None else z[kept]
    if not fit._plain:
        turned = to_host(_turned(*padded_batch(fitted, training.targets, training.weights)))
        training = training._replace(targets=Targets(trim(turned, len(fitted))))
    moved, valid = embeddings(training, regressors, pad_rows(fitted, len(asked.numbers)), asked)
    moved = trim(moved, len(sources))
    if kept is not None:
        places = np.arange(len(z))
        places[kept] = len(z) + np.arange(len(kept))
        moved = take_rows(joined([z, moved]), places)
    return as_jax(to_device(settings.nan_unless(valid & several, moved)))
