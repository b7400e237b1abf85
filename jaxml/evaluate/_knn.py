"""Nearest-neighbour search, prediction and accuracy, and the one-shot error."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxml._inputs import arrays, labels, settings
from jaxml._runtime.blocks import map_rows
from jaxml._runtime.compilation import compiled, is_traced
from jaxml._runtime.limits import require_memory
from jaxml._runtime.numerics import safe_sqrt
from jaxml._runtime.pytree import Function
from jaxml._solvers.neighbors import least_dissimilar, nearest
from jaxml._solvers.training import pick
from jaxml.evaluate._embeddings import embeddings, mean

_Dissimilarity = Callable[[Array, Array], Array]


def _search(z_train: Any, z_test: Any, k: int, dissimilarity: Any) -> tuple[Array, Array]:
    """Squared distances or dissimilarities, and indices."""
    named = {"z_train": z_train} | ({} if z_test is None else {"z_test": z_test})
    if dissimilarity is None:
        gallery, *rest = embeddings(**named)
    else:
        gallery, *rest = (arrays.cast(z, arrays.float_type(z)) for z in map(arrays.rows, named.values(), named))
    queries, excluded = (rest[0], None) if rest else (gallery, np.arange(len(gallery), dtype=np.int32))
    available = len(gallery) - (not rest)
    if settings.count(k, "k") > available:
        raise ValueError(f"k is {k}, but there are only {available} rows to choose from.")
    require_memory(24 * len(queries) * k, f"Listing {k} neighbours of {len(queries)} rows", "Pass a smaller k.")
    if dissimilarity is None:
        return nearest(queries, gallery, k, excluded)
    owner = getattr(dissimilarity, "__self__", None)
    if dataclasses.is_dataclass(owner) and not jax.tree_util.all_leaves(
        [owner]
    ):  # A metric's arrays should be inputs of the program, not constants in it.
        dissimilarity = jax.tree_util.Partial(dissimilarity.__func__, owner)
    return least_dissimilar(queries, gallery, k, excluded, Function.of(dissimilarity, "dissimilarity"))


def knn_search(
    z_train: Any, z_test: Any = None, k: int = 1, *, dissimilarity: _Dissimilarity | None = None
) -> tuple[Array, Array]:
    """The distances and indices of each test row's `k` nearest training rows, nearest first.

    The search is exact, and ties go to the earlier row. With no `z_test`, each training row is
    searched among the others. `dissimilarity(test_rows, train_rows)` replaces the Euclidean distance.

    >>> distances, indices = knn_search([[0.0], [3.0], [7.0]], [[4.0]], k=2)
    >>> distances.tolist(), indices.tolist()
    ([[1.0, 3.0]], [[1, 2]])
    """
    values, index = _search(z_train, z_test, k, dissimilarity)
    return (_root(values) if dissimilarity is None else values), index


_root = jax.jit(safe_sqrt)


def _vote_block(_: None, votes: Array) -> Array:
    support = (votes[:, :, None] == votes[:, None, :]).sum(axis=2)
    winners = support == support.max(axis=1, keepdims=True)
    return jnp.where(winners, votes, votes.max()).min(axis=1)


def _vote(codes: Any, index: Array) -> Any:
    votes = jnp.asarray(codes)[index] if is_traced(codes, index) else np.asarray(codes)[np.asarray(index)]
    k = votes.shape[1]
    return votes[:, 0] if k == 1 else map_rows(_vote_block, None, votes, width=k * k)


def knn_predict(
    z_train: Any, y_train: Any, z_test: Any, k: int = 1, *, dissimilarity: _Dissimilarity | None = None
) -> Any:
    """The commonest label among the `k` nearest training rows. A tied vote goes to the smallest label.

    >>> knn_predict([[0.0], [3.0]], ["near", "far"], [[1.0]]).tolist()
    ['near']
    """
    index = _search(z_train, z_test, k, dissimilarity)[1]
    encoded = labels.encode(y_train, np.empty((np.shape(z_train)[0], 0)), "y_train", "z_train")
    codes = _vote(encoded.codes, index)
    if encoded.classes is None:
        return codes
    return jnp.asarray(encoded.classes)[codes] if is_traced(codes) else encoded.classes[np.asarray(codes)]


def knn_accuracy(
    z_train: Any,
    y_train: Any,
    z_test: Any = None,
    y_test: Any = None,
    k: int = 1,
    *,
    dissimilarity: _Dissimilarity | None = None,
) -> float:
    """The share of test rows that `knn_predict` gets right. With no test set, the leave-one-out share.

    >>> knn_accuracy([[0.0], [3.0]], [0, 1], [[1.0], [1.2]], [0, 1])
    0.5
    """
    if (z_test is None) != (y_test is None):
        raise ValueError("Pass both z_test and y_test, or neither.")
    train, test = labels.encode_together(y_train, "y_train", y_train if y_test is None else y_test, "y_test")
    index = _search(z_train, z_test, k, dissimilarity)[1]
    arrays.same_length(np.empty((np.shape(z_train)[0], 0)), "z_train", train, "y_train")
    arrays.same_length(index, "z_test", test, "y_test")
    return mean(_vote(train, index) == test)


@compiled("trials")
def _one_shot_errors(z: Array, codes: Array, order: Array, sizes: Array, key: Array, trials: int) -> Array:
    def errors(bits: Array) -> Array:
        shots = order[jnp.cumsum(sizes) - sizes + pick(bits, sizes)]
        wrong = nearest(z, z[shots], 1)[1][:, 0] != codes
        return wrong.at[shots].set(False).sum()

    return lax.map(errors, jax.random.bits(key, (trials, len(sizes)), jnp.uint32))


def one_shot_error(z: Any, y: Any, *, key: Array, trials: int = 100) -> float:
    """The 1-NN error with one random example of each class, over the other rows, averaged over `trials`.

    >>> one_shot_error([[0.0], [0.1], [5.0], [5.1]], [0, 0, 1, 1], key=jax.random.key(0))
    0.0
    """
    (z,) = embeddings(z=z)
    if is_traced(y):
        raise ValueError("one_shot_error needs y to count the classes: close over it instead of tracing it.")
    codes = labels.encode(y, z, x_name="z").codes
    labels.require_two_classes(codes)
    labels.require_same_pairs(codes)
    sizes, order = np.bincount(codes), np.argsort(codes, kind="stable")
    errors = _one_shot_errors(z, codes, order, sizes, settings.random_key(key), settings.count(trials, "trials"))
    return mean(errors) / (len(z) - len(sizes))
