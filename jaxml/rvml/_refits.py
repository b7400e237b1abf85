"""The two things that a classifier cannot get in closed form from a finished fit."""

import dataclasses

import numpy as np

from jaxml._inputs import settings
from jaxml._inputs.sparse import SparseRows
from jaxml._model.features import Chain, around_kernel, chain
from jaxml._model.metric import embed
from jaxml._runtime.padding import Batch, padded_batch
from jaxml._runtime.progress import silenced
from jaxml._runtime.tracing import to_device, to_host
from jaxml._runtime.types import AnyArray
from jaxml._space.coordinates import Basis, whitened
from jaxml.rvml import _fit, _sparse, _training_set
from jaxml.rvml._training_set import TrainingSet

# The refit leaves out at most this share of the rows.
_SHARE = 1 / 8
# It may move the others by this share of their length. Other data would move them by all of it.
_MOST_MOVE = 0.7


def _dense_weights(training: TrainingSet, x: AnyArray, anchors: AnyArray | None) -> AnyArray:
    columns, basis = to_host(training.columns), Basis(Chain(()))
    if training.is_precomputed:
        x, columns, anchors = to_host(embed(basis := whitened(Basis(Chain(()), columns)), x)), None, None
    with silenced():  # The fit itself has said all that there is to say of these rows.
        refit = _fit.fit(
            x, training.codes, kernel=None if columns is None else columns.kernel, anchors=anchors, intercept=True,
            lam=training.fit.lam, standardize=False, sample_weight=training.known.weights,
            num_classes=training.num_classes, progress=False,
        )  # fmt: skip
    return basis.weights(refit.metric.weights)


def at_full_rank(training: TrainingSet) -> TrainingSet:
    """With the fit that has a column for each class.

    A few directions cannot hold a linear score for each of many classes. They also depend on every row, so rows that
    are left out of them would look too easy.
    """
    metric, rows, shares = training.fit.metric, training.rows, training.weights / training.weights.sum()
    if training.stays_sparse:
        assert isinstance(rows, SparseRows)
        weights = _sparse.refitted(rows, training.scale, training.targets, np.asarray(shares), training.lam)[0]
    else:
        x, (front, columns) = _training_set.regressors(training), around_kernel(metric.features)
        exact = _training_set.is_exact(training, x)
        weights = _dense_weights(training, x, None if columns is None or exact else columns.anchors)
        if columns is not None and exact:
            # The rows may have come in another order.
            metric = dataclasses.replace(metric, features=chain(front, dataclasses.replace(columns, anchors=x)))
    metric = to_device(dataclasses.replace(metric, weights=weights))
    return training._replace(fit=dataclasses.replace(training.fit, metric=metric))


def sample_left_out(training: TrainingSet, rows: SparseRows, sources: np.ndarray, size: int) -> Batch:
    """The embeddings, numbers and weights of about `size` sparse rows, by one refit without them."""
    order = np.random.default_rng(0).permutation(np.flatnonzero((sizes := np.bincount(sources)) > 0))
    order = order[sizes[order] <= len(rows) / 2]
    out = np.isin(sources, order[sizes[order].cumsum() - sizes[order] < min(size, _SHARE * len(rows))])
    weights = np.asarray(training.weights)
    rest, numbers, others = weights * ~out, np.flatnonzero(out), np.flatnonzero(~out)[:size]
    lam = training.lam * (weights.sum() / rest.sum())
    z = np.asarray(_sparse.refitted(rows, training.scale, training.targets, rest / rest.sum(), lam)[1])
    own = np.asarray(training.fit.metric(rows[others]))
    settings.require(np.sum((z[others] - own) ** 2) <= _MOST_MOVE**2 * np.sum(own**2), _training_set.MISMATCH)
    return padded_batch(z[numbers], numbers, weights[numbers])
