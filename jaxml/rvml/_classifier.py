"""From an RVML fit to decisions and probabilities, calibrated on rows that are left out in closed form."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxml._inputs import labels, settings
from jaxml._inputs.sparse import SparseRows
from jaxml._model import saving, stored
from jaxml._model.metric import Metric
from jaxml._runtime.blocks import map_rows, sample_index
from jaxml._runtime.jit import jit
from jaxml._runtime.limits import require_memory
from jaxml._runtime.padding import Batch, padded_batch
from jaxml._runtime.placement import take_rows
from jaxml._runtime.pytree import describe, pytree, static
from jaxml._runtime.tracing import as_jax, broadcasting, to_device, to_host, upper_bound
from jaxml._runtime.types import AnyArray, Flag
from jaxml._selection import copies
from jaxml.rvml import _leave_one_out, _refits, _training_set
from jaxml.rvml._calibration import calibrate
from jaxml.rvml._result import RVMLFit
from jaxml.rvml._training_set import TrainingSet
from jaxml.typing import Label, Labels, Numbers, Rows

# The sample that is left out has about so many groups, and at least so many for each class.
_LEAST_GROUPS, _GROUPS_PER_CLASS = 1024, 16
# Above so many sparse rows, their Gram matrix takes longer than a refit.
_SPARSE_ROWS = 2048
# With this many distinct rows for each column or anchor, a row's copies hardly move its embedding.
_ROWS_PER_COLUMN = 32


def logits(readout: tuple[Array, Array], z: Array) -> Array:
    return readout[0] * z + readout[1]


def probabilities(readout: tuple[Array, Array], z: Array) -> Array:
    return jax.nn.softmax(logits(readout, z))


def likeliest(readout: tuple[Array, Array], z: Array) -> Array:
    return logits(readout, z).argmax(axis=1)


@stored.kind("classifier", "metric scale bias labels label_type")
@pytree
class Classifier(saving.Saveable):
    """What `rvml.classifier` returns: a frozen pytree that takes raw rows, and that `jaxml.save` stores."""

    _metric: Metric
    """It has a column for each class."""
    _scale: AnyArray
    _bias: AnyArray
    _labels: tuple[Label, ...] = static()
    _label_type: str = static()

    @property
    def classes(self) -> np.ndarray:
        """The labels, in the order of the columns of `probabilities`."""
        return np.fromiter(self._labels, self._label_type)

    def probabilities(self, x: Rows) -> Array:
        """Each row's probability of being in each class. A row from a class that training never saw gets them too."""
        return as_jax(self._read(probabilities, x))

    def predict(self, x: Rows) -> np.ndarray | Array:
        """Each row's likeliest label.

        Under a trace the labels must be numbers. A label cannot be NaN, so there a row of NaN gets an arbitrary one.
        """
        return labels.decode(self.classes, self._read(likeliest, x))

    def _read(self, function: Callable[..., Array], x: Rows) -> AnyArray:
        z, readout = self._metric._embed(x, "x"), (self._scale, self._bias)
        rows = z.reshape(-1, z.shape[-1]) if len(z) else np.zeros((1, z.shape[1]), z.dtype)
        found = map_rows(function, readout, rows, width=len(self._bias))
        return found[0] if z.ndim == 1 else found[: len(z)]

    def _matrix(self) -> AnyArray:
        return self._metric.weights

    def __repr__(self) -> str:
        return describe("Classifier", classes=len(self._labels), metric=self._metric)


@jit("count")
def _has_several_sources(sources: Array, codes: Array, weights: Array, count: int) -> Array:
    """For each class. If not, leaving one of its rows out leaves the whole class out, which no new row will meet."""
    highest = jax.ops.segment_max(jnp.where(weights > 0, sources, -1), codes, count)
    return jax.ops.segment_min(jnp.where(weights > 0, sources, len(sources)), codes, count) < highest


def _sources(
    training: TrainingSet, x: AnyArray | SparseRows, groups: Labels | None, size: int
) -> tuple[AnyArray, Flag]:
    """Finding all copies among very many rows takes long. It is needless if a sample shows plenty of distinct ones."""
    n, columns = len(x), training.columns
    plenty = max(size, _ROWS_PER_COLUMN * (x.shape[1] if columns is None else len(columns.anchors)))
    if groups is None and n > 8 * plenty and not (isinstance(x, SparseRows) or training.is_precomputed):
        rows, codes, weights = take_rows((x, training.codes, training.weights), sample_index(n, 2 * plenty))
        spare = (to_host(copies.to_hold_out(rows, codes, weights > 0)) != np.arange(len(rows))) | (weights == 0)
        if upper_bound(spare.sum(), len(rows)) <= plenty:
            return np.arange(1, n + 1, dtype=np.int32) * (training.weights > 0) - 1, True
    return _training_set.sources(training, x, groups)


def _held_out(training: TrainingSet, groups: Labels | None, size: int) -> tuple[Batch, Flag]:
    """Some rows' embeddings when they are left out, with their codes and weights."""
    codes, is_large = training.codes, training.stays_sparse and training.known.rows > _SPARSE_ROWS
    x = training.rows if is_large else _training_set.regressors(training)
    sources, valid = _sources(training, x, groups, size)
    several = to_host(_has_several_sources(*padded_batch(sources, codes, training.weights), training.num_classes))
    valid &= settings.require(
        several.any(),
        "Calibration needs a class with two distinct rows, in different groups if there are any. "
        "With one example of each class, use evaluate.knn_predict.",
    )
    if isinstance(x, SparseRows):
        z, numbers, weights = _refits.sample_left_out(training, x, np.asarray(sources), size)
    else:
        numbers, weights, _ = asked = _leave_one_out.sample(training, sources, size)
        fitted = to_host(training.fit.metric(_training_set.rows_at(training.rows, numbers)))
        z, matches = _leave_one_out.embeddings(training, x, fitted, asked)
        valid &= matches
    codes = take_rows(codes, numbers)
    return Batch(z, codes, weights * take_rows(several, codes)), valid


@broadcasting()
def classifier(
    fit: RVMLFit,
    x: Rows,
    y: Labels,
    *,
    groups: Labels | None = None,
    sample_weight: Numbers | None = None,
    unlabeled: Label | None = None,
    num_classes: int | None = None,
) -> Classifier:
    """Turn a fit to class points into a classifier whose probabilities are calibrated, with no split of the data.

    An embedding z has a column for each class. The probabilities are softmax(t z + b), where the number t and the
    biases b minimise the log-loss of the `leave_one_out` embeddings. In a large set, a sample of the rows serves.
    A fit with `rank=` is solved again for all the classes, so the rank costs the classifier no accuracy.

    Args:
        fit: Pass any of RVML's results, with the default `targets`.
        x: Pass the rows that it was given. The other arguments are those of `leave_one_out`. The probabilities
            are for data in which each row is as frequent as its weight says.

    Returns:
        A `Classifier`.

    Examples:
        >>> from jaxml import rvml
        >>> x, y = [[0.0], [1.0], [3.0], [4.0]], ["low", "low", "high", "high"]
        >>> classifier(rvml.fit(x, y, lam=0.01), x, y).predict([[0.5], [5.0]]).tolist()
        ['low', 'high']
    """
    if getattr(fit, "virtual_points", None) is not None:
        raise ValueError(
            "A classifier reads a column of the embedding as a class's score, so it needs a fit to class points, with "
            'one label a row and targets="classes". This fit has other virtual points. Use evaluate.knn_predict.'
        )
    training = _training_set.check(fit, x, y, sample_weight, unlabeled, num_classes)
    count, n = training.num_classes, training.known.rows
    size = max(_LEAST_GROUPS, _GROUPS_PER_CLASS * count)
    require_memory(40 * min(size, n) * count, f"Calibrating {count} classes", "Use evaluate.knn_predict.")
    training = training if fit._plain else _refits.at_full_rank(training)
    (z, codes, weights), valid = _held_out(training, groups, size)
    classes, metric = _classes(training), training.fit.metric
    if len(classes) < count:  # `num_classes` gave the fit further columns, which no label names.
        z, metric = z[:, : len(classes)], dataclasses.replace(metric, weights=metric.weights[:, : len(classes)])
    scale, bias = to_host(calibrate(z, codes, weights))
    readout = to_device((settings.nan_unless(valid, scale), bias))
    return Classifier(metric, *readout, tuple(classes.tolist()), classes.dtype.str)


def _classes(training: TrainingSet) -> np.ndarray:
    """The label of each column of the class points."""
    named, given = training.fit._labels, training.known.classes
    if given is not None and (named is None or tuple(given.tolist()) == named):
        return given
    return np.arange(training.num_classes) if named is None else labels.values(np.fromiter(named, object))
