"""Scoring a whole path of λ by leave-one-out formulas, from one eigendecomposition."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxml._model import kernel as _kernel
from jaxml._model.features import Chain, Standardize, chain
from jaxml._model.metric import embed
from jaxml._neighbors.search import nearest
from jaxml._papers import rvml as paper
from jaxml._ridge import large_columns
from jaxml._runtime.blocks import sample_index
from jaxml._runtime.jit import jit
from jaxml._runtime.limits import require_memory
from jaxml._runtime.numerics import dot, nonzero, outer_gram, segment_sum, weighted_mean
from jaxml._runtime.padding import padded_size
from jaxml._runtime.placement import take_rows
from jaxml._runtime.tracing import to_host, upper_bound
from jaxml._runtime.types import AnyArray, Scalar
from jaxml._selection import copies
from jaxml._selection.contest import TIE
from jaxml._space import bases, samples, supervision
from jaxml._space.examples import Examples, mean_squares, scaled_by, scaler_of
from jaxml._space.samples import SAMPLE_ROWS
from jaxml._space.supervision import Supervision
from jaxml.rvml import _held_out
from jaxml.rvml._held_out import Together
from jaxml.rvml._solve import Form
from jaxml.rvml._targets import FEW_CLASSES, Targets
from jaxml.typing import Features

_DECADES = 9
_LINEAR_SAMPLE_ROWS = 8192
# A kernel's sample is this share of the rows, since eigenvectors take some 30 times as long as the fit's factorisation.
_KERNEL_SHARE, _LEAST_KERNEL_ROWS = 1 / 5, 1024
_MOST_FOLDS = 16
# A column of this many times the usual total leaves the others too few of a path's decades.
_LARGE = 100


class Path(NamedTuple):
    lams: Array
    """For the whole training set."""
    accuracy: Array
    """1-NN, or 0 without labels. It is -1 where λ is lost in rounding."""
    error: Array
    """The mean squared distance from the virtual point."""


def _folds(groups: np.ndarray, size: int) -> Together:
    """Whole groups of rows, dealt into a few folds that are each left out together."""
    _, place, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        raise ValueError("groups names 1 group among the rows searched, and at least 2 are needed.")
    count = min(len(sizes), _MOST_FOLDS)
    of_row = (np.argsort(np.argsort(sizes, kind="stable")) % count)[place].astype(np.int32)
    members = np.full((count, np.bincount(of_row).max()), -1, np.int32)
    members[np.arange(members.shape[1]) < np.bincount(of_row)[:, None]] = np.argsort(of_row, kind="stable")
    return Together(np.resize(of_row, size), members)


def _by_division(diagonal_system: Callable[[Array], Array], right: Array) -> Array:
    return right / diagonal_system(jnp.ones_like(right))


def _within_reach(targets: Targets, x: Array, weights: Array) -> tuple[Array, Array]:
    """The centred points' part in the span of any linear fit, and the squared length of the rest.

    Neighbours can then be searched in as many dimensions as x has, however many the points have.
    """
    shares = targets.sums(weights[:, None] / weights.sum())[0]
    weighted = weights[:, None] * x
    span = jnp.linalg.qr((targets.sums(weighted) - weighted.sum(axis=0)[:, None] * shares).T)[0]
    inside, along = (
        dot(targets.values, each) if targets.points is not None else each[targets.values] for each in (span, shares)
    )
    inside = inside - dot(shares, span)
    squares = targets.squared_norms(x.dtype) - 2 * along + dot(shares, shares)
    return inside, jnp.maximum(squares - jnp.sum(inside**2, axis=1), 0)


@jit("thin", "intercept", "per_decade")
def _path(
    kernel: _kernel.Kernel | None, scaler: Features, x: Array, targets: Targets, codes: Array | None, weights: Array,
    total_rows: Array, together: Together | Array, *, thin: bool, intercept: bool, per_decade: int,
) -> Path:  # fmt: skip
    kernel, x, targets, weights = lax.stop_gradient((kernel, scaler(x), targets, weights))
    total_rows = jnp.asarray(total_rows, x.dtype)
    folds = together if isinstance(together, Together) else None
    if not isinstance(together, Together):  # Copies of a row become one row with all their weight.
        weights = segment_sum(weights, together, len(x))
    root, n, outside = jnp.sqrt(weights)[:, None], weights.sum(), 0 * weights
    if kernel is None:
        # A centred row is minus the sum of the others, which leaks it when it is left out. An intercept fixes that.
        x = jnp.column_stack([x, jnp.full(len(x), jnp.sqrt(nonzero(jnp.sum((root * x) ** 2) / n)))])
    v: AnyArray
    if thin and folds is None and targets.width > max(x.shape[1], FEW_CLASSES):
        v, outside = _within_reach(targets, x, weights)
    else:
        v = targets.dense(x.dtype)
        v = v - weighted_mean(v, weights) if kernel is None or intercept else v
    if thin:
        values, directions = jnp.linalg.eigh(outer_gram((root * x).T))
        vectors = dot(root * x, directions)
    else:
        gram = outer_gram(x) if kernel is None else _kernel.gram(kernel, x, x)
        gram = gram + dot(weights, jnp.diagonal(gram)) / n if intercept and kernel is not None else gram
        values, vectors = jnp.linalg.eigh(root * gram * root.T)
    values, projected = jnp.maximum(values, 0), dot(vectors.T, root * v)
    top, asked = nonzero(values[-1]), sample_index(len(x), SAMPLE_ROWS)

    def score(lam: Array) -> tuple[Array, Array]:
        # In the eigenvectors' basis the Gram matrix is diagonal, so to solve is to divide.
        inverse = paper.kernel_solution(lambda u: values * u, jnp.ones_like(values), lam, total_rows, _by_division)
        explained = dot(vectors, inverse[:, None] * projected) / nonzero(root)
        residual = v - explained if thin else explained * lam * total_rows
        complement = _held_out.of_factors(vectors * (inverse if thin else inverse * lam * total_rows), vectors, thin)
        held_out = _held_out.residuals(root * residual, complement, folds) / nonzero(root)
        errors = jnp.sum(held_out**2, axis=1) + (outside / complement.diagonal**2 if thin and folds is None else 0)
        error = dot(weights, errors) / n
        if codes is None:
            return jnp.zeros_like(error), error
        own, apart = np.arange(len(x), dtype=np.int32), folds and (folds.of_row[asked], folds.of_row, False)
        neighbours = nearest((v - held_out)[asked], v - residual, 1, own[asked], weights > 0, apart)[1][:, 0]
        return weighted_mean((codes[neighbours] == codes[asked]).astype(x.dtype), weights[asked]), error

    exponents = jnp.ceil(jnp.log10(top / total_rows)) + 1 - np.arange(_DECADES * per_decade + 1) / per_decade
    lams = (10**exponents).astype(x.dtype)
    least, lost = jnp.finfo(x.dtype).eps * top / n, lambda lam: (lam, lam + jnp.inf)
    accuracy, error = lax.map(lambda lam: lax.cond(lam >= least, score, lost, lam), lams)
    usable = jnp.isfinite(error)
    return Path(lams, jnp.where(usable, accuracy, -1), jnp.where(usable, error, jnp.inf))


class _Shrinking(NamedTuple):
    """Cuts large columns down, so that a path can resolve the others."""

    scaler: Standardize
    limit: Array
    """Up to this λ, they are still so large that the penalty ignores them, as it would at their own size."""


@jit()
def _to_usual_size(squares: Array, share: Array) -> tuple[_Shrinking, Array]:
    """For a sample that holds this `share` of the rows. The flag says whether any column needs it."""
    most = _LARGE * large_columns.usual_total(squares)
    scaler, needed = Standardize(0 * squares, jnp.sqrt(most / jnp.maximum(squares, most))), (squares > most).any()
    return _Shrinking(scaler, needed * most * share / 10), needed


def _shrinking(squares: AnyArray, sample: samples.Sample, known: Supervision) -> _Shrinking | None:
    shrinking, needed = _to_usual_size(squares, sample.weights.sum() / supervision.count(known))
    return to_host(shrinking) if upper_bound(needed, 1) else None


@jit()
def _joined(whole: Path, shrunk: Path, limit: Array) -> Path:
    """One path of falling λ, from that of the columns as they are and, below `limit`, that of the shrunk ones."""
    lams, accuracy, error = map(jnp.append, whole, shrunk)
    usable = jnp.append(whole.lams > limit, shrunk.lams <= limit)
    return Path(lams, jnp.where(usable, accuracy, -1), jnp.where(usable, error, jnp.inf))


def originals(examples: Examples, sample: samples.Sample) -> AnyArray:
    """For each row of the sample, the place in it of its first copy."""
    x, codes = take_rows((examples.x, examples.codes), sample.numbers)
    rows = x[:, :-1] if _kernel.is_named(examples.kernel, _kernel.PRECOMPUTED) else embed(scaler_of(examples), x)
    return copies.to_hold_out(*to_host((rows, codes, sample.weights > 0)))


def _is_thin(kernel: _kernel.Kernel | None, columns: int, rows: int) -> bool:
    return kernel is None and 2 * (columns + 1) <= rows


def path(
    examples: Examples,
    sample: samples.Sample,
    targets: Targets,
    intercept: bool = False,
    per_decade: int = 1,
    groups: np.ndarray | None = None,
) -> Path:
    """Leave each row of the `sample` out in turn, and look it up among the others' embeddings.

    The ridge λn, which acts as a noise variance, carries over to the whole set. Rows of the sample that share one of
    the `groups` are left out together. Without groups, copies are.
    """
    kernel = None if _kernel.is_named(examples.kernel, "linear") else examples.kernel
    x, codes = take_rows((examples.x, examples.codes), sample.numbers)
    thin = _is_thin(kernel, x.shape[1], min(examples.rows, len(x)))
    scales = kernel is not None or examples.standardize
    shrinking = None if scales else _shrinking(mean_squares(examples, x, sample.weights), sample, examples)
    shrunk = (
        examples
        if shrinking is None
        else dataclasses.replace(examples, scaler=chain(examples.scaler, shrinking.scaler))
    )
    together = originals(shrunk, sample) if groups is None else _folds(groups, len(x))
    rows = x, targets.compact(), codes, sample.weights, supervision.count(examples), together
    along = functools.partial(_path, kernel, thin=thin, intercept=intercept, per_decade=per_decade)
    whole = along(examples.scaler, *rows)
    return whole if shrinking is None else _joined(whole, along(shrunk.scaler, *rows), shrinking.limit)


@jit("interpolates")
def _best(path: Path, interpolates: bool, noisy_rows: Scalar = np.inf) -> Array:
    """The most accurate λ and, among equals, that of the least error. On `noisy_rows`, a standard error is equal."""
    top = path.accuracy.max()
    variance = jnp.maximum(top * (1 - top), 0)
    if interpolates:  # Small λ then tie within a standard error. Take the largest.
        return path.lams[(path.accuracy >= top - (variance / SAMPLE_ROWS) ** 0.5).argmax()]
    return path.lams[
        jnp.where(path.accuracy >= top - TIE - (variance / noisy_rows) ** 0.5, path.error, jnp.inf).argmin()
    ]


def _sample(known: Supervision, linear: bool, columns: int) -> samples.Sample:
    if linear:
        return supervision.sample(known, _LINEAR_SAMPLE_ROWS if columns < SAMPLE_ROWS else SAMPLE_ROWS, True)
    size = padded_size(max(int(_KERNEL_SHARE * supervision.most_rows(known)), _LEAST_KERNEL_ROWS))
    return supervision.sample(known, min(size, SAMPLE_ROWS), True)


def _interpolates(known: Supervision, columns: int) -> bool:
    """Whether a linear fit to labels is so wide that it can fit its sample exactly, though not the whole set."""
    return known.codes is not None and min(known.rows, columns) > SAMPLE_ROWS


def choose_lam(examples: Examples, targets: Targets, intercept: bool) -> AnyArray:
    """The examples may still lack their scaler and width. The sample then gives those too."""
    linear, columns = examples.kernel is None, examples.x.shape[1]
    sample = _sample(examples, linear, columns)
    measured = bases.with_width(scaled_by(examples, sample), sample)
    scores = path(measured, sample, take_rows(targets, sample.numbers), intercept)
    # A kernel's 1-NN accuracy is often level over many decades, of which the largest leave the classes' scores blurred.
    noisy_rows = np.inf if linear else sample.weights.sum()
    return to_host(_best(scores, linear and _interpolates(examples, columns), noisy_rows))


def choose_sparse_lam(
    known: Supervision,
    squares: AnyArray,
    as_dense: Callable[[AnyArray, Scalar], np.ndarray],
    targets: Targets,
    form: Form,
) -> AnyArray:
    """The dense fit's choice, for columns of these mean `squares`.

    `as_dense` gives some rows, with each column times a factor, in any coordinates that keep their inner products.
    """
    index, weights = sample = _sample(known, True, columns := len(squares))
    size = 8 * 8 * len(index) * min(len(index), columns)
    require_memory(size, f"Choosing lam on {len(index)} × {columns} rows", "Pass lam=.", on_host=True)
    shrinking = None if form.standardize else _shrinking(squares, sample, known)
    x, (codes, targets) = (
        as_dense(index, 1.0 if shrinking is None else shrinking.scaler.scale),
        take_rows((known.codes, targets), index),
    )
    rows = targets.compact(), codes, weights, known.dtype.type(known.rows), copies.to_hold_out(x, codes)

    def along(x: np.ndarray) -> Path:
        return _path(
            None, Chain(()), x, *rows, thin=_is_thin(None, *x.shape[::-1]), intercept=form.intercept, per_decade=1
        )

    scores = along(x) if shrinking is None else _joined(along(as_dense(index, 1.0)), along(x), shrinking.limit)
    return to_host(_best(scores, _interpolates(known, columns)))
