"""Nearest-neighbour search, prediction and accuracy, and the one-shot error."""

from collections.abc import Sized

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxml._descent.loop import pick
from jaxml._inputs import arrays, labels, settings
from jaxml._inputs.settings import nan_unless
from jaxml._neighbors.search import least_dissimilar, nearest
from jaxml._neighbors.sharded import nearest_on_devices
from jaxml._runtime.blocks import map_rows
from jaxml._runtime.derivatives import differentiated_as
from jaxml._runtime.jit import jit
from jaxml._runtime.limits import require_memory
from jaxml._runtime.numerics import nonzero, safe_sqrt
from jaxml._runtime.padding import padded_batch
from jaxml._runtime.placement import gather_shards, take_rows
from jaxml._runtime.tracing import as_jax, broadcasting, to_host
from jaxml._runtime.types import AnyArray, Flag, Scalar
from jaxml.evaluate._embeddings import Dissimilarity, Embeddings, as_array, embeddings, mean, unsharded
from jaxml.typing import Label, Labels, Rows


def _root(unit: Array, squares: Array) -> Array:
    return safe_sqrt(squares) * unit


def _lengths(squares: AnyArray, unit: Scalar) -> Array:
    return map_rows(_root, unit, squares, width=squares.shape[1])


def _squares_to(gallery: Array, queries: Array, index: Array) -> Array:
    return jnp.sum((queries[:, None] - gallery[index]) ** 2, axis=-1)


def _recomputed(index: Array, queries: Array, gallery: Array) -> Array:
    """The search cannot be differentiated, but the distances to the rows that it found can."""
    return map_rows(_squares_to, gallery, queries, index, width=index.shape[1] * gallery.shape[1], least=1)


def _mask(mask: Labels | None, name: str, rows: Sized, rows_name: str) -> tuple[AnyArray | None, Flag]:
    if mask is None:
        return None, True
    flags = to_host(gather_shards(arrays.numbers(mask, name)))
    valid = settings.require(
        flags.ndim == 1 and ((flags == 0) | (flags == 1)).all(),
        f"{name} must hold True or False for each row, and not row numbers or weights.",
    )
    arrays.same_length(rows, rows_name, flags, name)
    return flags > 0, valid


def _search(
    z_train: Rows, z_test: Rows | None, k: int, dissimilarity: Dissimilarity | None, train_mask: Labels | None
) -> tuple[Embeddings, Array, Array]:
    """The checked rows, the squared distances or dissimilarities of the neighbours, and their row numbers."""
    z = embeddings(
        {"z_train": z_train} | ({} if z_test is None else {"z_test": z_test}), dissimilarity, sharded_ok=True
    )
    gallery, queries = z.sets[0], z.sets[-1]
    excluded = np.arange(len(gallery), dtype=np.int32) if z_test is None else None
    (allowed, valid), k = _mask(train_mask, "train_mask", gallery, "z_train"), settings.count(k, "k")
    for available in (
        len(gallery) - (z_test is None),
        *(() if allowed is None else [allowed.sum() - (z_test is None)]),
    ):
        valid &= settings.require(k <= available, f"k is {k}, but there are only {available} rows to choose from.")
    require_memory(24 * len(queries) * k, f"Listing {k} neighbours of {len(queries)} rows", "Pass a smaller k.")
    if z.dissimilarity is None:
        return z._replace(valid=z.valid & valid), *nearest_on_devices(queries, gallery, k, excluded, allowed)
    values, index, defined = least_dissimilar(queries, gallery, k, excluded, z.dissimilarity, allowed)
    return z._replace(valid=z.valid & valid & defined), values, index


def _stand_in(z_train: Rows, z_test: Rows | None) -> Rows:
    """One query in the place of none, so that the other arguments are checked, and the result has its usual type."""
    return np.zeros((1, *(arrays.shape(z_test)[1:] or arrays.shape(z_train)[1:])), np.float32)


@broadcasting()
def knn_search(
    z_train: Rows,
    z_test: Rows | None = None,
    k: int = 1,
    *,
    dissimilarity: Dissimilarity | None = None,
    train_mask: Labels | None = None,
) -> tuple[Array, Array]:
    """Each test row's `k` nearest training rows, exactly. Ties go to the earlier row.

    The distances can be differentiated in both sets of embeddings.

    Args:
        z_train: The embeddings to search.
        z_test: The queries. Without them, each training row is searched among the others.
        k: The neighbours of each query.
        train_mask: Only training rows that are True here can be found. Under `vmap` it gives folds one shape.
        dissimilarity: `dissimilarity(test_rows, train_rows)` replaces the Euclidean distance.

    Returns:
        Distances and row numbers, each of shape (queries, k), nearest first.

    Examples:
        >>> distances, indices = knn_search([[0.0], [3.0], [7.0]], [[4.0]], k=2)
        >>> distances.tolist(), indices.tolist()
        ([[1.0, 3.0]], [[1, 2]])
    """
    if arrays.has_no_rows(z_test):
        one = knn_search(z_train, _stand_in(z_train, z_test), k, dissimilarity=dissimilarity, train_mask=train_mask)
        return one[0][:0], one[1][:0]
    z, found, index = _search(z_train, z_test, k, dissimilarity, train_mask)
    if z.dissimilarity is None:
        found = _lengths(differentiated_as(_recomputed, found, index, z.sets[-1], z.sets[0]), z.unit)
    return as_jax(nan_unless(z.valid, found)), as_jax(index)


def _vote_block(_: None, votes: Array, within: Array | None, distances: Array | None) -> Array:
    counts = jnp.ones(votes.shape, "int32") if distances is None else _closeness(distances)
    counts = counts if within is None else counts * within
    support = ((votes[:, :, None] == votes[:, None, :]) * counts[:, None]).sum(axis=2)
    return jnp.take_along_axis(votes, support.argmax(axis=1, keepdims=True), axis=1)[:, 0]  # The nearest is first.


def _closeness(distances: Array) -> Array:
    """In proportion to 1 / distance. If any rows are at distance 0, they alone count."""
    return jnp.where(distances == distances[:, :1], 1, distances[:, :1] / nonzero(distances))


def _distances_to_weigh(z: Embeddings, found: Array, weights: str) -> tuple[AnyArray | None, Flag]:
    settings.choice(weights, "weights", ("uniform", "distance"))
    if weights == "uniform":
        return None, True
    distances = to_host(found if z.dissimilarity else _lengths(found, z.unit))
    message = 'weights="distance" divides by the dissimilarity, so that must not be negative.'
    return distances, settings.require(~(distances < 0).any(), message)


def _vote(codes: AnyArray, index: Array, distances: AnyArray | None, within: AnyArray | None = None) -> AnyArray:
    """Only the neighbours `within` reach have a vote. With `distances`, the nearer ones have more."""
    votes = take_rows(to_host(codes), to_host(index))
    k = votes.shape[1]
    if k == 1:
        return votes[:, 0]
    require_memory(4 * k * k, f"A vote among {k} neighbours", "Pass a smaller k.")
    return map_rows(_vote_block, None, votes, within, distances, width=k * k, least=1)


def _within(z: Embeddings, found: Array, threshold: ArrayLike) -> AnyArray:
    if (limit := as_array(threshold)).shape or limit.dtype.kind not in "iuf":
        raise ValueError(f"threshold must be one number, got {threshold!r}.")
    usable = limit == limit if z.dissimilarity else limit >= 0
    settings.require(usable, f"threshold must be a distance, got {threshold!r}.")
    return to_host(found if z.dissimilarity else _lengths(found, z.unit)) < limit


def _with_unknown(classes: np.ndarray, unknown: Label | None) -> np.ndarray:
    """The labels and then `unknown`, as objects if no plain type holds them all unchanged."""
    if unknown in classes.tolist():
        raise ValueError(f"unknown={unknown!r} is also a label in y_train. Pass another value.")
    mixed = np.array([*classes.tolist(), unknown], object)
    if (classes.dtype.kind in "US") != isinstance(unknown, str | bytes):
        return mixed
    joined = np.append(classes, np.asarray(unknown))
    return joined if joined[:-1].tolist() == classes.tolist() else mixed


@broadcasting()
def knn_predict(
    z_train: Rows,
    y_train: Labels,
    z_test: Rows,
    k: int = 1,
    *,
    weights: str = "uniform",
    dissimilarity: Dissimilarity | None = None,
    train_mask: Labels | None = None,
    threshold: ArrayLike | None = None,
    unknown: Label | None = -1,
) -> np.ndarray | Array:
    """The commonest label among the `k` nearest training rows. Among tied labels, that of the nearest row wins.

    Under a trace the labels must be numbers. A label cannot be NaN, so there a NaN embedding gets an arbitrary one.

    Args:
        y_train: The training labels. The other arguments are those of `knn_search`.
        weights: With "uniform" each neighbour has one vote. With "distance" it has 1 / distance, and rows at distance 0
            outvote all others.
        threshold: Only neighbours that are closer than this have a vote. Find it with `calibrate_threshold`, on the
            distances from held-out strangers to their nearest training rows.
        unknown: A test row with no neighbour that close gets this value, which must not be a label.

    Returns:
        One of those labels, or `unknown`, for each test row.

    Examples:
        >>> knn_predict([[0.0], [3.0]], ["near", "far"], [[1.0]]).tolist()
        ['near']
        >>> knn_predict([[0.0], [3.0]], ["ann", "bob"], [[1.0], [9.0]], threshold=2.0, unknown="?").tolist()
        ['ann', '?']
    """
    if arrays.has_no_rows(z_test):
        return knn_predict(
            z_train, y_train, _stand_in(z_train, z_test), k, weights=weights, dissimilarity=dissimilarity,
            train_mask=train_mask, threshold=threshold, unknown=unknown,
        )[:0]  # fmt: skip
    z, found, index = _search(z_train, z_test, k, dissimilarity, train_mask)
    encoded = labels.encode(unsharded(y_train), np.empty((arrays.shape(z_train)[0], 0)), "y_train", "z_train")
    within = None if threshold is None else _within(z, found, threshold)
    codes, classes = _vote(encoded.codes, index, _distances_to_weigh(z, found, weights)[0], within), encoded.classes
    if classes is None:
        given = codes.astype(jnp.asarray(y_train).dtype)
        if within is None:
            return given
        dtype = labels.holding(given.dtype, unknown)
        return jnp.where(within[:, 0], given.astype(dtype), np.asarray(unknown).astype(dtype))
    if within is not None:
        codes, classes = (
            codes + ~within[:, 0] * (len(classes) - codes),
            _with_unknown(classes, unknown),
        )
    return labels.decode(classes, codes)


@broadcasting()
def knn_accuracy(
    z_train: Rows,
    y_train: Labels,
    z_test: Rows | None = None,
    y_test: Labels | None = None,
    k: int = 1,
    *,
    weights: str = "uniform",
    dissimilarity: Dissimilarity | None = None,
    train_mask: Labels | None = None,
    test_mask: Labels | None = None,
) -> float:
    """The share of test rows that `knn_predict` gets right. With no test set, the leave-one-out share.

    Args:
        y_test: The test labels.
        test_mask: Only test rows that are True here are scored. With no test set, it is `train_mask` by default.
            The other arguments are those of `knn_predict`.

    Returns:
        A share from 0 to 1.

    Examples:
        >>> knn_accuracy([[0.0], [3.0]], [0, 1], [[1.0], [1.2]], [0, 1])
        0.5
    """
    if (z_test is None) != (y_test is None):
        raise ValueError("Pass both z_test and y_test, or neither.")
    y_train = unsharded(y_train)
    train, test = labels.encode_together(y_train, "y_train", y_train if y_test is None else unsharded(y_test), "y_test")
    z, found, index = _search(z_train, z_test, k, dissimilarity, train_mask)
    distances, weighable = _distances_to_weigh(z, found, weights)
    arrays.same_length(np.empty((arrays.shape(z_train)[0], 0)), "z_train", train, "y_train")
    arrays.same_length(index, "z_test", test, "y_test")
    right = to_host(_vote(train, index, distances)) == test
    test_mask = train_mask if test_mask is None and z_test is None else test_mask
    scored, valid = _mask(test_mask, "test_mask", test, "y_test")
    valid &= z.valid & weighable & labels.are_classes(train, test)
    if scored is None:
        return mean(right, valid)
    any_scored = settings.require(scored.any(), "test_mask leaves no row to score.")
    return mean((right & scored).sum() / scored.sum(), valid & any_scored)


@jit("trials")
def _one_shot_errors(
    z: Array, codes: Array, counted: Array, order: Array, sizes: Array, key: Array, trials: int
) -> Array:
    def errors(bits: Array) -> Array:
        shots = order[jnp.cumsum(sizes) - sizes + pick(bits, sizes)]
        wrong = counted & (nearest(z, z[shots], 1)[1][:, 0] != codes)
        return wrong.at[shots].set(False).sum()

    return lax.map(errors, jax.random.bits(key, (trials, len(sizes)), jnp.uint32))


@broadcasting()
def one_shot_error(z: Rows, y: Labels, *, key: Array, trials: int = 100) -> float:
    """The 1-NN error with one random example of each class, over the other rows.

    Args:
        z: The embeddings.
        y: Their labels. They cannot be traced, since the number of classes sets a shape.
        key: Draws the examples.
        trials: The draws to average over.

    Returns:
        A share from 0 to 1.

    Examples:
        >>> one_shot_error([[0.0], [0.1], [5.0], [5.1]], [0, 0, 1, 1], key=jax.random.key(0))
        0.0

    References:
        Maurer, Learning Similarity with Operator-valued Large-margin Classifiers, JMLR 9, 2008.
    """
    (z,), valid, *_ = embeddings({"z": z})
    if (encoded := labels.encode(unsharded(y), z, x_name="z")).classes is None:
        raise ValueError("one_shot_error needs y to count the classes: close over it instead of tracing it.")
    codes = np.asarray(encoded.codes)
    labels.require_two_classes(codes)
    labels.require_same_pairs(codes)
    sizes, trials = np.bincount(codes), settings.count(trials, "trials")
    require_memory(16 * trials * len(sizes), f"Drawing {trials} trials", "Pass fewer trials.")
    rows, (codes, order), counted = padded_batch(z, (codes, np.argsort(codes, kind="stable")), np.ones(len(z), bool))
    errors = _one_shot_errors(rows, codes, counted, order, sizes, settings.random_key(key), trials)
    return mean(errors, valid) / (len(z) - len(sizes))
