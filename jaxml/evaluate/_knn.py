"""Nearest-neighbour search, prediction and accuracy, and the one-shot error."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxml._inputs import arrays, labels, settings
from jaxml._model.metric import released
from jaxml._runtime.blocks import map_rows
from jaxml._runtime.compilation import compiled
from jaxml._runtime.limits import require_memory
from jaxml._runtime.numerics import safe_sqrt
from jaxml._runtime.padding import pad_rows, pad_weights, size_for
from jaxml._runtime.placement import whole
from jaxml._runtime.tracing import is_traced, namespace, to_host
from jaxml._solvers.neighbors import least_dissimilar, nearest
from jaxml._solvers.training import pick
from jaxml.evaluate._embeddings import Dissimilarity, embeddings, mean, raw_rows
from jaxml.typing import Labels, Rows


@compiled(portable=True)
def _lengths(squares: Array, unit: Any) -> Array:
    return safe_sqrt(squares) * unit


def _search(z_train: Any, z_test: Any, k: int, dissimilarity: Any) -> tuple[Array, Array]:
    """Distances or dissimilarities, and indices."""
    named = {"z_train": z_train} | ({} if z_test is None else {"z_test": z_test})
    (gallery, *rest), measure = embeddings(**named) if dissimilarity is None else raw_rows(dissimilarity, **named)
    queries, excluded = (rest[0], None) if rest else (gallery, np.arange(len(gallery), dtype=np.int32))
    available = len(gallery) - (not rest)
    if settings.count(k, "k") > available:
        raise ValueError(f"k is {k}, but there are only {available} rows to choose from.")
    require_memory(24 * len(queries) * k, f"Listing {k} neighbours of {len(queries)} rows", "Pass a smaller k.")
    if dissimilarity is not None:
        return least_dissimilar(queries, gallery, k, excluded, measure)
    squares, index = nearest(queries, gallery, k, excluded)
    return _lengths(squares, measure), index


def knn_search(
    z_train: Rows, z_test: Rows | None = None, k: int = 1, *, dissimilarity: Dissimilarity | None = None
) -> tuple[Array, Array]:
    """Each test row's `k` nearest training rows, exactly. Ties go to the earlier row.

    Args:
        z_train: The embeddings to search.
        z_test: The queries. Without them, each training row is searched among the others.
        k: The neighbours of each query.
        dissimilarity: `dissimilarity(test_rows, train_rows)` replaces the Euclidean distance.

    Returns:
        Distances and row numbers, each of shape (queries, k), nearest first.

    Example:
        >>> distances, indices = knn_search([[0.0], [3.0], [7.0]], [[4.0]], k=2)
        >>> distances.tolist(), indices.tolist()
        ([[1.0, 3.0]], [[1, 2]])
    """
    values, index = _search(z_train, z_test, k, dissimilarity)
    return released(values), released(index)


def _vote_block(_: None, votes: Array) -> Array:
    support = (votes[:, :, None] == votes[:, None, :]).sum(axis=2)
    winners = support == support.max(axis=1, keepdims=True)
    return namespace(votes).where(winners, votes, votes.max()).min(axis=1)


def _vote(codes: Any, index: Array) -> Any:
    votes = jnp.asarray(codes)[index] if is_traced(codes, index) else np.asarray(whole(codes))[np.asarray(index)]
    k = votes.shape[1]
    return votes[:, 0] if k == 1 else map_rows(_vote_block, None, votes, width=k * k, portable=True)


def knn_predict(
    z_train: Rows, y_train: Labels, z_test: Rows, k: int = 1, *, dissimilarity: Dissimilarity | None = None
) -> np.ndarray | Array:
    """The commonest label among the `k` nearest training rows. A tied vote goes to the smallest label.

    Args:
        y_train: The training labels. The other arguments are those of `knn_search`.

    Returns:
        One of those labels for each test row.

    Example:
        >>> knn_predict([[0.0], [3.0]], ["near", "far"], [[1.0]]).tolist()
        ['near']
    """
    index = _search(z_train, z_test, k, dissimilarity)[1]
    encoded = labels.encode(y_train, np.empty((arrays.shape(z_train)[0], 0)), "y_train", "z_train")
    codes = _vote(encoded.codes, index)
    if encoded.classes is None:
        return codes
    return jnp.asarray(encoded.classes)[codes] if is_traced(codes) else encoded.classes[np.asarray(codes)]


def knn_accuracy(
    z_train: Rows,
    y_train: Labels,
    z_test: Rows | None = None,
    y_test: Labels | None = None,
    k: int = 1,
    *,
    dissimilarity: Dissimilarity | None = None,
) -> float:
    """The share of test rows that `knn_predict` gets right. With no test set, the leave-one-out share.

    Args:
        y_test: The test labels. The other arguments are those of `knn_predict`.

    Returns:
        A share from 0 to 1.

    Example:
        >>> knn_accuracy([[0.0], [3.0]], [0, 1], [[1.0], [1.2]], [0, 1])
        0.5
    """
    if (z_test is None) != (y_test is None):
        raise ValueError("Pass both z_test and y_test, or neither.")
    train, test = labels.encode_together(y_train, "y_train", y_train if y_test is None else y_test, "y_test")
    index = _search(z_train, z_test, k, dissimilarity)[1]
    arrays.same_length(np.empty((arrays.shape(z_train)[0], 0)), "z_train", train, "y_train")
    arrays.same_length(index, "z_test", test, "y_test")
    return mean(to_host(_vote(train, index)) == test)


@compiled(("trials",))
def _one_shot_errors(
    z: Array, codes: Array, counted: Array, order: Array, sizes: Array, key: Array, trials: int
) -> Array:
    def errors(bits: Array) -> Array:
        shots = order[jnp.cumsum(sizes) - sizes + pick(bits, sizes)]
        wrong = counted & (nearest(z, z[shots], 1)[1][:, 0] != codes)
        return wrong.at[shots].set(False).sum()

    return lax.map(errors, jax.random.bits(key, (trials, len(sizes)), jnp.uint32))


def one_shot_error(z: Rows, y: Labels, *, key: Array, trials: int = 100) -> float:
    """The 1-NN error with one random example of each class, over the other rows.

    Args:
        z: The embeddings.
        y: Their labels.
        key: Draws the examples.
        trials: The draws to average over.

    Returns:
        A share from 0 to 1.

    Example:
        >>> one_shot_error([[0.0], [0.1], [5.0], [5.1]], [0, 0, 1, 1], key=jax.random.key(0))
        0.0

    References:
        Maurer, Learning Similarity with Operator-valued Large-margin Classifiers, JMLR 9, 2008.
    """
    (z,), _ = embeddings(z=z)
    if is_traced(y):
        raise ValueError("one_shot_error needs y to count the classes: close over it instead of tracing it.")
    codes = np.asarray(labels.encode(y, z, x_name="z").codes)
    labels.require_two_classes(codes)
    labels.require_same_pairs(codes)
    sizes, size, trials = np.bincount(codes), size_for(z), settings.count(trials, "trials")
    require_memory(16 * trials * len(sizes), f"Drawing {trials} trials", "Pass fewer trials.")
    rows, codes, order = pad_rows((z, codes, np.argsort(codes, kind="stable")), size)
    counted = pad_weights(None, len(z), size, bool)
    errors = _one_shot_errors(rows, codes, counted, order, sizes, settings.random_key(key), trials)
    return mean(errors) / (len(z) - len(sizes))
