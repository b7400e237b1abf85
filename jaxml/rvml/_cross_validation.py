"""The paper's protocol for choosing λ."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxml._inputs import arrays, labels, settings
from jaxml._model import kernel as _kernel
from jaxml._model.features import Chain
from jaxml._runtime.blocks import pad_rows, sum_rows
from jaxml._runtime.compilation import compiled
from jaxml._runtime.numerics import dot, outer_gram
from jaxml._runtime.progress import bar
from jaxml._runtime.pytree import pytree
from jaxml._solvers.neighbors import nearest
from jaxml._space import anchors as _anchors
from jaxml._space import coordinates as _coordinates
from jaxml._space.coordinates import Basis, Coordinates
from jaxml._space.examples import Examples
from jaxml.rvml import _fit, _solve, _targets
from jaxml.rvml._result import RVMLFit
from jaxml.rvml._targets import Targets

PAPER_LAMS = (1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0)


@pytree
class CrossValidatedFit(RVMLFit):
    lams: Array
    scores: Array
    """The 1-NN accuracy of each λ (rows) on each fold (columns). NaN where the system was singular."""


class _Rows(NamedTuple):
    """Some rows, padded at weight 0 so that all folds have one shape."""

    index: Any
    weights: Any


def _assign_folds(folds: Any, examples: Examples, key: Array) -> np.ndarray:
    n = len(examples.x)
    if np.ndim(folds):
        given = labels.encode(folds, range(examples.given_rows), "folds").codes
        given = np.unique(given if examples.kept is None else given[examples.kept], return_inverse=True)[1]
        if not given.any():
            raise ValueError("folds names 1 fold, and at least 2 are needed.")
        return given
    if settings.count(folds, "folds", 2) > n:
        raise ValueError(f"folds is {folds}, but x has only {n} rows.")
    # Dealing out the shuffled rows class by class stratifies them.
    order = np.lexsort((settings.host_generator(key).random(n), np.asarray(examples.codes)))
    return np.argsort(order) % folds


def _padded(masks: list[np.ndarray], weights: np.ndarray) -> list[_Rows]:
    size = max(mask.sum() for mask in masks)
    return [_Rows(pad_rows(np.flatnonzero(m), size), np.pad(weights[m], (0, size - m.sum()))) for m in masks]


def _accuracy(z: Array, regular: Array, codes: Array, train: _Rows, held: _Rows) -> Array:
    found = nearest(z[held.index], z[train.index], 1, allowed=train.weights > 0)[1][:, 0]
    right = jnp.sum(held.weights * (codes[train.index[found]] == codes[held.index]))
    return jnp.where(regular, right / held.weights.sum(), jnp.nan)


@compiled()
def _dual_scores(gram: Array, targets: Targets, lams: Array, codes: Array, train: _Rows, held: _Rows) -> Array:
    root, columns = jnp.sqrt(train.weights)[:, None], gram[:, train.index]
    block, v = root * columns[train.index] * root.T, root * targets.dense(gram.dtype)

    def score(lam: Array) -> Array:
        ridge = _solve.dual_ridge(block, lam * train.weights.sum())
        coefficients, regular = _solve.solve_system(block, v, ridge, "cholesky")
        return _accuracy(dot(columns, root * coefficients), regular, codes, train, held)

    return lax.map(score, lams)


@compiled()
def _primal_scores(
    space: tuple[Coordinates, Array], targets: Targets, lams: Array, codes: Array, train: _Rows, held: _Rows
) -> Array:
    coordinates, gram = space
    v = train.weights[:, None] * targets.dense(gram.dtype)
    _, transposed = jax.vjp(
        lambda operator: coordinates.embed(operator, train.index), jnp.zeros((len(gram), v.shape[1]), v.dtype)
    )
    (cross,) = transposed(v)

    def score(lam: Array) -> Array:
        operator, regular = _solve.solve_system(gram, cross, lam * train.weights.sum(), "cholesky")
        return _accuracy(coordinates.embed(operator), regular, codes, train, held)

    return lax.map(score, lams)


def _gram_of_rows(coordinates: Coordinates, counted: Array, index: Array, weights: Array) -> Array:
    return outer_gram(coordinates.at(index).T * jnp.sqrt(counted * weights))


@compiled()
def _whole_gram(kernel: Any, scaler: Any, x: Array) -> Array:
    return outer_gram(scaler(x)) if kernel is None else _kernel.gram(kernel, scaler(x), scaler(x))


def _smaller_form(examples: Examples, columns: Any) -> Coordinates | Array:
    """Coordinates if there are few enough of them, else the Gram matrix."""
    n, d = examples.x.shape
    if columns is not None or (examples.kernel is None and d <= n):
        return _coordinates.in_basis(examples, columns)
    gram = _whole_gram(examples.kernel, examples.scaler, examples.x)
    on_host = np.asarray(gram)
    order, factor = _anchors.pivoted_cholesky(on_host, _anchors.rounding_level(on_host))
    if not 0 < factor.shape[1] <= n // 2:
        return gram
    return Coordinates(Basis(Chain(())), jax.device_put(factor[np.argsort(order)]), factor.dtype.type(1))


def cross_validate(
    x: Any,
    y: Any,
    *,
    key: Array,
    kernel: Callable[..., Array] | None = None,
    targets: Any = "classes",
    lams: Any = PAPER_LAMS,
    folds: Any = 5,
    anchors: Any = None,
    solver: str = "cholesky",
    standardize: bool | str = "auto",
    features: Callable[..., Array] | None = None,
    sample_weight: Any = None,
    progress: bool | None = None,
) -> CrossValidatedFit:
    """Choose λ by stratified 1-NN accuracy, ties to the smallest, then fit all the rows.

    Virtual points are made afresh in each fold. Scaling, width and anchors use no labels and are
    shared. `folds` is a count, or each row's fold. The result adds `lams` and `scores`.

    >>> x = jnp.arange(20.0).reshape(20, 1)
    >>> cross_validate(x, x[:, 0] < 10, key=jax.random.key(0)).scores.shape
    (7, 5)
    """
    settings.not_traced("cross_validate", x, y, key, lams)
    key = settings.random_key(key)
    examples, targets = _fit.check(
        x,
        labels.values(y),
        targets,
        anchors,
        solver,
        kernel=kernel,
        standardize=standardize,
        features=features,
        sample_weight=sample_weight,
    )
    dtype = examples.x.dtype
    lams = np.sort([settings.number(lam, "lams", dtype, zero_ok=True)[0] for lam in arrays.numbers(lams, "lams")])
    fold_of = _assign_folds(folds, examples, key)
    weights = np.ones(len(fold_of), dtype) if examples.weights is None else np.asarray(examples.weights)
    masks = [fold_of == fold for fold in range(fold_of.max() + 1)]
    held, train = _padded(masks, weights), _padded([~mask for mask in masks], weights)

    examples = examples.with_width(sampled=anchors is not None)
    columns = _anchors.choose(examples, anchors, key, lams[0], progress)
    form = _smaller_form(examples, columns)
    if isinstance(form, Coordinates):
        grams = [sum_rows(_gram_of_rows, form, *rows, width=form.dimension, least=1024) for rows in held]
    scores, valid = [], True
    for fold in bar("folds", progress, range(len(masks))):
        points, made = _targets.make(targets, examples, np.flatnonzero(~masks[fold]))
        points = Targets(pad_rows(np.asarray(points.values), len(train[fold].index)), points.num_classes)
        arguments = (points, lams, examples.codes, train[fold], held[fold])
        if isinstance(form, Coordinates):
            scores.append(_primal_scores((form, sum(grams[:fold] + grams[fold + 1 :])), *arguments))
        else:
            scores.append(_dual_scores(form, *arguments))
        valid &= bool(made)
    del form
    table = np.column_stack(scores)
    means = np.nan_to_num(table.mean(axis=1, dtype=np.float64), nan=-1)
    lam = np.asarray(lams[np.argmax(means >= means.max() - 1e-7)])
    points, made = _targets.make(targets, examples)
    result = _fit.closed_form(examples, points, columns, lam, valid & made, solver, progress)
    return CrossValidatedFit(**vars(result), lams=jax.device_put(lams), scores=jax.device_put(table))
