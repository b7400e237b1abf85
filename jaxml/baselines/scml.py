"""Sparse compositional metric learning, global and local."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import optax
from jax import Array

from jaxml._inputs import settings
from jaxml._model.features import chain
from jaxml._model.local_metric import LocalMetric
from jaxml._model.metric import Metric
from jaxml._model.result import Fit
from jaxml._runtime.driver import wrap_callback
from jaxml._runtime.tracing import to_device
from jaxml._space import examples as _examples
from jaxml._space import supervision, tuples
from jaxml._space.examples import Examples, scaled
from jaxml._space.space import space_of, with_same_pairs
from jaxml._space.wild_values import already_warned
from jaxml.baselines import _bases, _composition, kpca
from jaxml.baselines._composition import Composition, SCMLFit
from jaxml.baselines._triplets import Triplets
from jaxml.typing import Anchors, Features, Kernel, Label, Labels, Numbers, Rows

__all__ = ["LocalMetric", "SCMLFit", "fit", "fit_local", "fit_triplets"]

_LOCATION_RANK = 40
_LOCATION_ANCHORS = 512
_SPACE = ("kernel", "anchors", "key", "standardize", "features", "sample_weight", "progress")
_SOLVER = ("optimizer", "batch_size", "max_steps", "tol", "progress")


def _compose(examples: Examples, given: dict[str, Any], listed: Triplets | None = None) -> Composition:
    """`given` is the arguments of the public function."""
    settings.require_eager("SCML", examples.x, examples.codes, examples.weights, given["key"], given["lam"])
    key, num_bases = settings.random_key(given["key"]), settings.count(given["num_bases"], "num_bases")
    lam, space = settings.number(given["lam"], "lam", examples.x.dtype, zero_ok=True)[0], space_of(examples)
    _composition.require_room(space, num_bases)
    x, random = np.asarray(space.coordinates()), settings.host_generator(key)
    if listed is None:
        counts = settings.count(given["k"], "k"), settings.count(given["impostors"], "impostors")
        codes, weights = np.asarray(with_same_pairs(space).codes), np.asarray(space.weights)
        listed = Triplets.of_classes(x, codes, weights, *counts)
        bases = _bases.local_discriminants(x[weights > 0], codes[weights > 0], num_bases, random)
    else:
        near, far = (x[listed.rows] - x[other] for other in listed.others.T)
        bases = _bases.from_triplets(near, far, num_bases, random)
    return Composition(space, x, bases.astype(x.dtype), listed, key, lam, *(given[name] for name in _SOLVER))


def _global(
    composition: Composition, init: Metric | None, callback: Callable[[SCMLFit], bool | None] | None
) -> SCMLFit:
    return composition.result(composition.global_weights(init, wrap_callback(callback, composition.result)))


def fit(
    x: Rows,
    y: Labels,
    *,
    key: Array,
    lam: float = 1e-4,
    num_bases: int = 400,
    k: int = 3,
    impostors: int = 10,
    kernel: Kernel | None = None,
    anchors: Anchors | None = None,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int | None = None,
    max_steps: int = 5000,
    tol: float = 0.01,
    standardize: bool | str = "auto",
    features: Features | None = None,
    sample_weight: Numbers | None = None,
    unlabeled: Label | None = None,
    num_classes: int | None = None,
    init: Metric | None = None,
    callback: Callable[[SCMLFit], bool | None] | None = None,
    progress: bool | None = None,
) -> SCMLFit:
    """Learn M = Σ wᵢ bᵢ bᵢᵀ with w ≥ 0, over local Fisher discriminants bᵢ.

    It minimises the mean of [1 + d²(row, classmate) - d²(row, impostor)]₊, plus `lam` ‖w‖₁.
    `learn.space` and `learn.minimize` describe the arguments that all learners share.

    Args:
        lam: The L1 penalty has this weight. A larger value keeps fewer bases.
        num_bases: Up to this many candidate bases are generated.
        k: Each row forms triplets with this many of its nearest classmates.
        impostors: Each row forms triplets with this many of its nearest rows from other classes.
        tol: By default, proximal Newton steps run until the objective is within this share of the optimum. With
            `optimizer`, `batch_size` or `tol=0`, minibatch descent is used instead, which keeps more bases.

    Returns:
        An `SCMLFit`, whose embedding is no wider than the input.

    Examples:
        >>> import jax
        >>> x = np.array([[0.0, 0.0], [0.1, 5.0], [1.0, 0.1], [1.1, 4.9]])
        >>> fit(x, [0, 0, 1, 1], key=jax.random.key(0)).metric.same(x[0], x).tolist()
        [True, True, False, False]

    References:
        Shi, Bellet and Sha, Sparse Compositional Metric Learning, AAAI 2014.
    """
    given = dict(locals())
    return _global(
        _compose(
            _examples.check(
                x, y, unlabeled=unlabeled, num_classes=num_classes, **{name: given[name] for name in _SPACE}
            ),
            given,
        ),
        init,
        callback,
    )


def fit_triplets(
    anchor: Rows,
    positive: Rows,
    negative: Rows,
    *,
    key: Array,
    lam: float = 1e-4,
    num_bases: int = 400,
    kernel: Kernel | None = None,
    anchors: Anchors | None = None,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int | None = None,
    max_steps: int = 5000,
    tol: float = 0.01,
    standardize: bool | str = "auto",
    features: Features | None = None,
    sample_weight: Numbers | None = None,
    init: Metric | None = None,
    callback: Callable[[SCMLFit], bool | None] | None = None,
    progress: bool | None = None,
) -> SCMLFit:
    """Learn an SCML metric from a list of triplets. The other arguments are those of `fit`.

    The candidate bases are directions that satisfy small random subsets of the triplets.

    Args:
        anchor: Row i is the reference row of triplet i.
        positive: Row i should end up nearer to `anchor[i]` than `negative[i]` does.
        negative: Row i should end up farther from `anchor[i]` than `positive[i]` does.
        sample_weight: Entry i is the weight of triplet i.

    Returns:
        An `SCMLFit`.

    Examples:
        >>> import jax
        >>> rows = [[0.0, 0.0]], [[0.1, 5.0]], [[1.0, 0.1]]
        >>> metric = fit_triplets(*rows, key=jax.random.key(0)).metric
        >>> (metric.distance(rows[0], rows[1]) < metric.distance(rows[0], rows[2])).tolist()
        [True]

    References:
        Shi, Bellet and Sha, Sparse Compositional Metric Learning, AAAI 2014.
    """
    given = dict(locals())
    named = {"anchor": anchor, "positive": positive, "negative": negative}
    found = tuples.check(named, **{name: given[name] for name in _SPACE})
    listed = Triplets(found.members[0], np.column_stack(found.members[1:]), found.weights[:, None, None])
    return _global(_compose(found.examples, given, listed), init, callback)


def fit_local(
    x: Rows,
    y: Labels,
    *,
    key: Array,
    lam: float = 1e-4,
    num_bases: int = 400,
    k: int = 3,
    impostors: int = 10,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int | None = None,
    max_steps: int = 5000,
    tol: float = 0.01,
    standardize: bool | str = "auto",
    features: Features | None = None,
    sample_weight: Numbers | None = None,
    unlabeled: Label | None = None,
    num_classes: int | None = None,
    callback: Callable[[Fit], bool | None] | None = None,
    progress: bool | None = None,
) -> Fit:
    """Learn a local SCML metric, whose weights wᵢ(x) = (⟨aᵢ, z(x)⟩ + cᵢ)² vary over a kernel PCA embedding z.

    It starts from the bases that the global solution keeps, and penalises each by the norm of (aᵢ, cᵢ).
    The other arguments are those of `fit`.

    Args:
        lam: The penalty has this weight in both the global and the local stage.

    Returns:
        A `Fit` whose `metric` is a `LocalMetric`: a dissimilarity with no embedding.

    Examples:
        >>> import jax
        >>> from jaxml import evaluate
        >>> x, y = np.array([[0.0, 0.0], [0.1, 5.0], [1.0, 0.1], [1.1, 4.9]]), [0, 0, 1, 1]
        >>> evaluate.knn_accuracy(x, y, dissimilarity=fit_local(x, y, key=jax.random.key(0)).metric.pairwise)
        1.0

    References:
        Shi, Bellet and Sha, Sparse Compositional Metric Learning, AAAI 2014.
    """
    given: dict[str, Any] = dict(locals(), kernel=None, anchors=None)
    examples = _examples.check(
        x, y, unlabeled=unlabeled, num_classes=num_classes, **{name: given[name] for name in _SPACE}
    )
    composition = _compose(examples := scaled(examples), given)
    # On the space's own coordinates, which are checked and scaled already.
    rank, weights = min(_LOCATION_RANK, len(composition.x)), supervision.unpadded(examples)[1]
    with already_warned():
        inner = kpca.fit(
            composition.x, key=key, rank=rank, anchors=_LOCATION_ANCHORS, standardize=False, sample_weight=weights
        )
    features = to_device(chain(examples.front, examples.scaler, inner.metric.features))
    location = dataclasses.replace(
        inner.metric, features=features, input_shape=examples.raw.shape[1:], _columns=examples.names
    )
    return composition.local(location, np.asarray(inner.metric(composition.x)), callback)
