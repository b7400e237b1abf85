"""The paper's protocol for choosing λ."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxml._inputs import arrays, labels, settings
from jaxml._model import kernel as _kernel
from jaxml._model import stored
from jaxml._model.features import Chain
from jaxml._neighbors.search import nearest
from jaxml._ridge import systems
from jaxml._runtime.blocks import sum_rows
from jaxml._runtime.jit import jit
from jaxml._runtime.numerics import dot, outer_gram
from jaxml._runtime.padding import pad_rows, pad_zeros, padded_size, widened
from jaxml._runtime.placement import gather_shards
from jaxml._runtime.progress import bar
from jaxml._runtime.pytree import pytree
from jaxml._runtime.tracing import to_device, to_host
from jaxml._runtime.types import AnyArray, Scalar
from jaxml._selection.contest import best
from jaxml._selection.folds import assign_folds
from jaxml._space import anchors as _anchors
from jaxml._space import bases, samples, supervision
from jaxml._space.coordinates import Basis, Coordinates
from jaxml._space.examples import Examples, in_one_place, scaler_of
from jaxml.rvml import _closed_form, _lam_path, _targets
from jaxml.rvml._result import RVMLFit
from jaxml.rvml._solve import Form
from jaxml.rvml._targets import TargetRule, Targets
from jaxml.typing import Anchors, Features, Kernel, Label, Labels, Numbers, Rows

PAPER_LAMS = (1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0)


@stored.kind("rvml_cross_validated_fit", "lams scores")
@pytree
class CrossValidatedFit(RVMLFit):
    """The result of `cross_validate`: an `RVMLFit` that also holds the candidate `lams` and their `scores`."""

    lams: Array
    scores: Array
    """The 1-NN accuracy of each λ (rows) on each fold (columns). NaN where the system was singular."""


class _Rows(NamedTuple):
    """Some rows, padded at weight 0 so that all folds have one shape."""

    numbers: AnyArray
    weights: AnyArray


def _fold_of_each_row(folds: int | Labels, groups: Labels | None, examples: Examples, key: Array) -> np.ndarray:
    n = examples.rows
    if arrays.shape(folds):
        if groups is not None:
            raise ValueError("Pass groups= with a count of folds, or each row's fold as folds=, but not both.")
        given = labels.encode(folds, examples.raw, "folds").codes
        given = np.unique(supervision.aligned(examples, given, "folds"), return_inverse=True)[1]
        if not given.any():
            raise ValueError("folds names 1 fold, and at least 2 are needed.")
        return given
    if (count := settings.count(folds, "folds", 2)) > n:
        raise ValueError(f"folds is {folds}, but x has only {n} rows.")
    if groups is None:
        everything = samples.of_rows(np.arange(n), len(examples.x), examples.weights, examples.dtype)
        sources = _lam_path.originals(examples, everything)[:n]
    else:
        sources = supervision.aligned(examples, labels.group_codes(groups, examples.raw), "groups")
    if (found := len(np.unique(sources))) < count and groups is not None:
        raise ValueError(f"folds is {folds}, but groups names only {found} groups.")
    return assign_folds(
        np.asarray(sources), np.asarray(supervision.unpadded(examples)[0]), count, settings.host_generator(key)
    )


def _padded(masks: list[np.ndarray], weights: np.ndarray) -> list[_Rows]:
    size = padded_size(int(max(mask.sum() for mask in masks)), cubic=True)
    return [_Rows(pad_rows(np.flatnonzero(m), size), pad_zeros(weights[m], size)) for m in masks]


def _accuracy(z: AnyArray, regular: Array, codes: Array, train: _Rows, held: _Rows) -> Array:
    found = nearest(z[held.numbers], z[train.numbers], 1, allowed=train.weights > 0)[1][:, 0]
    right = jnp.sum(held.weights * (codes[train.numbers[found]] == codes[held.numbers]))
    return jnp.where(regular, right / held.weights.sum(), jnp.nan)


@jit("form")
def _dual_scores(
    gram: Array, targets: Targets, lams: Array, codes: Array, train: _Rows, held: _Rows, form: Form
) -> Array:
    columns, v = gram[:, train.numbers], targets.dense(gram.dtype)

    def score(lam: Array) -> Array:
        found = systems.solve_dual(columns[train.numbers], v, train.weights, lam, "cholesky", form.intercept, form.rank)
        return _accuracy(dot(columns, found.weights), found.regular, codes, train, held)

    return lax.map(score, lams)


def _sums(
    coordinates: Coordinates, counted: Array, index: Array, weights: Array, targets: Targets
) -> tuple[Array, Array]:
    rows = jnp.column_stack([coordinates.at(index), jnp.ones(len(index), weights.dtype)]) * (counted * weights)[:, None]
    return targets.sums(rows), rows.sum(axis=0)


@jit("form")
def _primal_scores(
    space: tuple[Coordinates, Array],
    targets: Targets,
    lams: Array,
    codes: Array,
    train: _Rows,
    held: _Rows,
    form: Form,
) -> Array:
    (coordinates, gram), n = space, train.weights.sum()
    sums, totals = sum_rows(_sums, coordinates, *train, targets, width=len(gram), least=max(1024, targets.width // 4))
    gram, cross = gram / n, sums[:-1] / n
    if form.intercept:
        mean = totals[:-1] / n
        gram, cross = gram - mean[:, None] * mean, cross - mean[:, None] * sums[-1] / n
    # Distances need no more dimensions than the features have, however many classes there are.
    cross = systems.narrowed(cross)

    def score(lam: Array) -> Array:
        found = systems.solve_primal(gram, cross, 0.0, lam, "cholesky", form.rank)
        return _accuracy(coordinates.embed(found.weights), found.regular, codes, train, held)

    return lax.map(score, lams)


def _gram_of_rows(coordinates: Coordinates, counted: Array, index: Array, weights: Array) -> AnyArray:
    return outer_gram(coordinates.at(index).T * jnp.sqrt(counted * weights))


@jit()
def _whole_gram(kernel: _kernel.Kernel | None, scaler: Features, x: Array) -> Array:
    return outer_gram(scaler(x)) if kernel is None else _kernel.gram(kernel, scaler(x), scaler(x))


def _low_rank_factor(gram: np.ndarray) -> np.ndarray:
    """Rows whose inner products are `gram` up to rounding, by pivoted Cholesky."""
    import scipy.linalg

    (factorize,) = scipy.linalg.get_lapack_funcs(("pstrf",), (gram,))
    factor, order, rank, _ = factorize(gram.T, tol=_anchors.rounding_level(gram), lower=True)
    return np.tril(factor[:, :rank])[np.argsort(order)]


def _smaller_form(examples: Examples, basis: Basis | None, lam: Scalar) -> Coordinates | Array:
    """The rows' coordinates if there are few enough of them, else their Gram matrix."""
    if basis is not None:
        return bases.coordinates_of(examples, Basis(scaler_of(examples)) if basis.columns is None else basis)
    gram, n = _whole_gram(examples.kernel, examples.scaler, in_one_place(examples).x), examples.rows
    factor = _low_rank_factor(np.asarray(gram)[:n, :n])
    if not 0 < factor.shape[1] <= n // 2:
        return gram
    rows = pad_rows(widened(factor, padded_size(factor.shape[1], cubic=True)) if lam else factor, len(gram))
    return Coordinates(Basis(Chain(())), to_device(rows), factor.dtype.type(1))


def cross_validate(
    x: Rows,
    y: Labels,
    *,
    key: Array,
    kernel: Kernel | None = None,
    targets: TargetRule = "classes",
    lams: Numbers = PAPER_LAMS,
    folds: int | Labels = 5,
    groups: Labels | None = None,
    anchors: Anchors | None = None,
    solver: str = "cholesky",
    rank: int | None = None,
    standardize: bool | str = "auto",
    features: Features | None = None,
    sample_weight: Numbers | None = None,
    unlabeled: Label | None = None,
    num_classes: int | None = None,
    progress: bool | None = None,
) -> CrossValidatedFit:
    """Choose λ by 1-NN accuracy in stratified cross-validation, then fit all the rows. Ties go to the smallest λ.

    Virtual points are recomputed in each fold. The scaling, kernel width and anchors use no labels, so all folds
    share them. The arguments not listed here are those of `fit`.

    Args:
        lams: These values of λ are tried.
        folds: Pass the number of folds, or an array that gives each row's fold.
        groups: This names each row's source, and rows from one source share a fold. Without it, duplicates and near
            duplicates share a fold.

    Returns:
        A `CrossValidatedFit`, which adds `lams` and `scores`.

    Examples:
        >>> import jax
        >>> x = np.arange(20.0).reshape(20, 1)
        >>> cross_validate(x, x[:, 0] < 10, key=jax.random.key(0)).scores.shape
        (7, 5)

    References:
        Perrot and Habrard, Regressive Virtual Metric Learning, NIPS 2015.
    """
    y, sample_weight = labels.labelled_only(y, sample_weight, unlabeled)
    settings.require_eager("cross_validate", x, y, key, lams, folds, targets, sample_weight, anchors, groups)
    key = settings.random_key(key)
    examples, targets, solve = _closed_form.check(
        x, labels.values(y), targets, solver, rank=rank, kernel=kernel, anchors=anchors, key=key,
        standardize=standardize, features=features, sample_weight=sample_weight, num_classes=num_classes,
        unlabeled=unlabeled, progress=progress,
    )  # fmt: skip
    settings.require_eager("cross_validate", examples.x, examples.kernel)
    dtype = examples.x.dtype
    lams = np.sort([settings.number(lam, "lams", dtype, zero_ok=True)[0] for lam in arrays.numbers(lams, "lams")])
    examples = bases.with_width(examples)
    fold_of = _fold_of_each_row(folds, groups, examples, key)
    weights = (
        np.ones(len(fold_of), dtype) if examples.weights is None else np.asarray(examples.weights)[: examples.rows]
    )
    masks = [fold_of == fold for fold in range(fold_of.max() + 1)]
    held, train = _padded(masks, weights), _padded([~mask for mask in masks], weights)

    examples, basis = _closed_form.feature_space(examples, lams[0])
    form, codes = _smaller_form(examples, basis, lams[0]), gather_shards(examples.codes)
    if isinstance(form, Coordinates):
        grams = to_host([sum_rows(_gram_of_rows, form, *rows, width=form.dimension, least=1024) for rows in held])
    scores, valid = [], True
    for fold in bar("folds", progress, range(len(masks))):
        points, made = _targets.make(targets, examples, np.flatnonzero(~masks[fold]), len(train[fold].numbers))
        arguments = (points, lams, codes, train[fold], held[fold], solve)
        if isinstance(form, Coordinates):
            scores.append(_primal_scores((form, sum(grams[:fold] + grams[fold + 1 :])), *arguments))
        else:
            scores.append(_dual_scores(form, *arguments))
        valid &= bool(made)
    del form
    table = np.column_stack(scores)
    means = np.nan_to_num(table.mean(axis=1, dtype=np.float64), nan=-1)
    lam = np.asarray(lams[best(means, lams)])
    points, made = _targets.make(targets, examples)
    result = _closed_form.closed_form(examples, basis, points, lam, solve, valid & made)
    return CrossValidatedFit(**vars(result), lams=to_device(lams), scores=to_device(table))
