"""Maurer's classifier by gradient descent on an operator of limited rank."""

from collections.abc import Callable

import optax
from jax import Array
from jax.typing import ArrayLike

from jaxml import learn, losses, regularizers
from jaxml._inputs import settings
from jaxml._model.metric import Metric
from jaxml._runtime.driver import wrap_callback
from jaxml._space.examples import Examples
from jaxml._space.space import at_unit_diameter, space_of
from jaxml.maurer import _problem
from jaxml.maurer._objective import Terms, check_terms
from jaxml.maurer._pair_objective import OnLabels, OnListedPairs
from jaxml.maurer._problem import MaurerFit
from jaxml.typing import Anchors, Features, Kernel, Label, Labels, Loss, Margin, Numbers, Regularizer, Rows


def space_for(examples: Examples, terms: Terms, rescale: bool, may_be_exact: bool = True) -> learn.Space:
    space = space_of(examples, None, terms.strength, may_be_exact)
    return at_unit_diameter(space) if rescale else space


def fit(
    x: Rows,
    y: Labels,
    *,
    key: Array,
    kernel: Kernel | None = None,
    rank: int | None = None,
    lam: ArrayLike = 0.005,
    margin: Margin = 1.0,
    loss: Loss = losses.hinge,
    regularizer: Regularizer = regularizers.gram_norm,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int | None = None,
    max_steps: int | None = None,
    tol: float | None = None,
    anchors: Anchors | None = None,
    standardize: bool | str = "auto",
    rescale: bool = True,
    features: Features | None = None,
    sample_weight: Numbers | None = None,
    unlabeled: Label | None = None,
    num_classes: int | None = None,
    init: Metric | None = None,
    callback: Callable[[MaurerFit], bool | None] | None = None,
    progress: bool | None = None,
) -> MaurerFit:
    """Learn a metric under which same-class pairs are closer than 1 and others are farther.

    With t = ±(1 - ‖Tx - Tx'‖²) for same and different pairs, each kind carrying half the weight, it minimises

        mean of loss(t / margin)  +  (lam / √n) regularizer(T)

    `learn.space` and `learn.minimize` describe the arguments that all learners share.

    Args:
        rank: The embedding has this many dimensions. The default is 64, or the feature space's dimension if that is
            less.
        lam: The regulariser is weighted by this number divided by √n.
        margin: Pass one margin for all pairs, or a tuple with one each for (same, different) pairs.
        loss: This function is applied elementwise to t / margin.
        regularizer: This function of the operator, such as `regularizers.trace`, is the penalty.
        batch_size: Each step draws this many rows and uses all the pairs among them, so 2 gives one pair a step. The
            default is 512, or all rows for L-BFGS.
        tol: Descent stops when the relative gain falls below this. The default is 0.02 with batches, else 1e-4.
        rescale: If true, the feature space is scaled to a diameter of at most 1, ignoring extreme outliers.

    Returns:
        A `MaurerFit`.

    Examples:
        >>> import jax
        >>> x = [[0.0, 0.0], [0.1, 5.0], [1.0, 0.1], [1.1, 4.9]]
        >>> fit(x, ["a", "a", "b", "b"], key=jax.random.key(0)).metric.same(x[0], x).tolist()
        [True, True, False, False]

    References:
        Maurer, Learning Similarity with Operator-valued Large-margin Classifiers, JMLR 9, 2008.
    """
    examples, pairs = _problem.from_labels(
        x, y, kernel=kernel, anchors=anchors, key=key, standardize=standardize, features=features, progress=progress,
        sample_weight=sample_weight, unlabeled=unlabeled, num_classes=num_classes,
    )  # fmt: skip
    terms, valid = check_terms(lam, _problem.count(pairs), margin, loss, regularizer, examples.x.dtype)
    objective = OnLabels(pairs, terms, space_for(examples, terms, rescale), valid)
    # The paper's objective adds the penalty. `minimize` is told of it only for its checks and its result.
    found = learn.minimize(
        objective, objective.space, lam=terms.strength, regularizer=terms.regularizer, key=settings.random_key(key),
        rank=rank, init=init, optimizer=optimizer, batch_size=batch_size, max_steps=max_steps, tol=tol,
        callback=wrap_callback(callback, objective.result), progress=progress,
    )  # fmt: skip
    return objective.result(found)


def fit_pairs(
    xa: Rows,
    xb: Rows,
    same: Labels,
    *,
    key: Array,
    kernel: Kernel | None = None,
    rank: int | None = None,
    lam: ArrayLike = 0.005,
    margin: Margin = 1.0,
    loss: Loss = losses.hinge,
    regularizer: Regularizer = regularizers.gram_norm,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int | None = None,
    max_steps: int | None = None,
    tol: float | None = None,
    anchors: Anchors | None = None,
    standardize: bool | str = "auto",
    rescale: bool = True,
    features: Features | None = None,
    sample_weight: Numbers | None = None,
    init: Metric | None = None,
    callback: Callable[[MaurerFit], bool | None] | None = None,
    progress: bool | None = None,
) -> MaurerFit:
    """Learn Maurer's metric from a list of same and different pairs.

    The objective and the other arguments are those of `fit`, with the number of pairs in place of n.

    Args:
        xa: Row i is the first member of pair i.
        xb: Row i is the second member of pair i.
        same: Entry i says whether pair i is a same pair, as a boolean, 1 / 0 or +1 / -1.
        sample_weight: Entry i is the weight of pair i. By default all pairs weigh the same.
        batch_size: Each step uses this many pairs, 1024 by default.

    Returns:
        A `MaurerFit`.

    Examples:
        >>> import jax
        >>> xa, xb = [[0.0, 0.0], [0.0, 0.0]], [[0.1, 5.0], [1.0, 0.1]]
        >>> fit_pairs(xa, xb, [1, -1], key=jax.random.key(0)).metric.same(xa, xb).tolist()
        [True, False]

    References:
        Maurer, Learning Similarity with Operator-valued Large-margin Classifiers, JMLR 9, 2008.
    """
    examples, pairs = _problem.from_pairs(
        xa, xb, same, sample_weight, kernel=kernel, anchors=anchors, key=key, standardize=standardize,
        features=features, progress=progress,
    )  # fmt: skip
    terms, valid = check_terms(lam, _problem.count(pairs), margin, loss, regularizer, examples.x.dtype)
    objective = OnListedPairs(pairs, terms, space_for(examples, terms, rescale), valid)
    found = learn.minimize(
        objective, objective.space, lam=terms.strength, regularizer=terms.regularizer, key=settings.random_key(key),
        rank=rank, init=init, optimizer=optimizer, batch_size=batch_size, max_steps=max_steps, tol=tol,
        callback=wrap_callback(callback, objective.result), progress=progress,
    )  # fmt: skip
    return objective.result(found)
