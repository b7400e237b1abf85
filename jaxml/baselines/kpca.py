"""Kernel PCA (Schölkopf, Smola and Müller, Neural Computation 10, 1998), as a feature map."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxml import kernels
from jaxml._inputs import settings
from jaxml._model.features import Standardize, chain
from jaxml._model.result import Fit
from jaxml._runtime.blocks import on_every_device, sum_rows
from jaxml._runtime.compilation import compiled
from jaxml._runtime.numerics import dot, nonzero, outer_gram
from jaxml._space import anchors as _anchors
from jaxml._space import coordinates as _coordinates
from jaxml._space import examples as _examples
from jaxml._space.coordinates import Basis

__all__ = ["fit"]


_Components = tuple[Any, Array, Array, Array]
"""The feature map, the matrix, the components' variances and the variance left out."""


def _leading(matrix: Array, rank: int, size: Array) -> tuple[Array, Array, Array]:
    """The top eigenvalues and vectors, with those lost in rounding set to 0, and the sum of the rest."""
    values, vectors = jnp.linalg.eigh(matrix)
    values, vectors = values[::-1][:rank], vectors[:, ::-1][:, :rank]
    # An eigenvector's sign is arbitrary and differs between backends.
    signs = jnp.sign(jnp.take_along_axis(vectors, jnp.abs(vectors).argmax(axis=0)[None], axis=0))
    real = values > jnp.finfo(values.dtype).eps * size
    return values * real, vectors * signs * real, jnp.maximum(jnp.trace(matrix) - values.sum(), 0)


@compiled("rank")
def _exact(kernel: Any, scaler: Any, x: Array, rank: int) -> _Components:
    columns = _anchors.columns_at(kernel, scaler, x)
    gram = columns(columns.anchors)
    means = gram.mean(axis=0)
    values, vectors, rest = _leading(gram - means - means[:, None] + means.mean(), rank, jnp.trace(gram))
    weights = (vectors - vectors.mean(axis=0)) / jnp.sqrt(nonzero(values))
    return chain(scaler, columns, Standardize(means, jnp.ones_like(means))), weights, values / len(x), rest / len(x)


def _scatter(shared: tuple[Basis, Array], counted: Array, x: Array) -> Array:
    basis, origin = shared
    return outer_gram((basis.transposed(x) - origin[:, None]) * counted)


def _summed_columns(basis: Basis, counted: Array, x: Array) -> Array:
    return (basis.features(x) * counted[:, None]).sum(axis=0)


def _anchored(basis: Basis, x: Any, rank: int) -> _Components:
    assert basis.whitener is not None
    means = sum_rows(_summed_columns, basis, x, width=basis.width(x), least=1024) / len(x)
    origin = dot(basis.whitener, means)
    covariance = sum_rows(_scatter, (basis, origin), x, width=basis.width(x), least=1024) / len(x)
    variances, axes, rest = _leading(covariance, rank, jnp.trace(covariance))
    return (
        chain(basis.scaler, basis.columns, Standardize(means, jnp.ones_like(means))),
        basis.weights(axes),
        variances,
        rest,
    )


def fit(
    x: Any,
    y: Any = None,
    *,
    key: Array | None = None,
    kernel: Callable[..., Array] | None = kernels.rbf,
    rank: int | None = None,
    whiten: bool = False,
    anchors: Any = None,
    standardize: bool | str = "auto",
    features: Callable[..., Array] | None = None,
    num_classes: int | None = None,
    progress: bool | None = None,
) -> Fit:
    """Project on the `rank` directions of most variance in the kernel's space.

    The metric can be any learner's `features=`. `y` only sets its threshold, and `objective` is the
    variance left out. The default `rank` is Perrot and Habrard's: 4d for d < 5 columns, 3d up to 100,
    then d, and at most the number of rows or anchors. `whiten` gives each component variance 1.

    >>> fit(jnp.arange(20.0).reshape(10, 2), rank=3).metric(jnp.zeros((5, 2))).shape
    (5, 3)
    """
    examples = _examples.check(
        x,
        y,
        kernel=kernel or kernels.linear,
        standardize=standardize,
        features=features,
        num_classes=num_classes,
        labelled=y is not None,
    )
    d = examples.x.shape[1]
    rank = (4 * d if d < 5 else 3 * d if d <= 100 else d) if rank is None else settings.count(rank, "rank")
    _anchors.require_room(examples, anchors)
    examples = examples.with_width(sampled=anchors is not None)
    columns = _anchors.choose(examples, anchors, key, _anchors.NOMINAL_LAM, progress)
    if columns is None:
        feature_map, weights, variances, rest = _exact(
            examples.kernel, examples.scaler, on_every_device(examples.x), rank
        )
    else:
        feature_map, weights, variances, rest = _anchored(
            _coordinates.anchored_basis(examples.scaler, columns), examples.x, rank
        )
    weights = weights / jnp.sqrt(nonzero(variances)) if whiten else weights
    finite = settings.require(jnp.isfinite(rest), "kernel gives a Gram matrix that is not finite.")
    return Fit(examples.metric(feature_map, weights), rest, jnp.asarray(finite & examples.valid), None, None)
