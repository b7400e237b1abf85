"""Kernel PCA, as a feature map."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxml import kernels
from jaxml._inputs import arrays, settings
from jaxml._model import kernel as _kernel
from jaxml._model.features import KernelColumns, Standardize, chain
from jaxml._model.result import Fit
from jaxml._ridge.weighting import differentiated_as, weighted_gram
from jaxml._runtime.blocks import counted_weights, sum_rows
from jaxml._runtime.jit import jit
from jaxml._runtime.limits import require_memory
from jaxml._runtime.numerics import dot, eigh, jittered_cholesky, nonzero, safe_sqrt
from jaxml._runtime.padding import trim, widened
from jaxml._runtime.placement import take_rows
from jaxml._runtime.progress import warn
from jaxml._runtime.tracing import constant, is_finite, to_host
from jaxml._runtime.types import AnyArray
from jaxml._space import bases, supervision
from jaxml._space import examples as _examples
from jaxml._space.coordinates import Basis
from jaxml._space.examples import Examples, in_one_place, scaler_of
from jaxml._space.frame import embedded, frame_of
from jaxml.typing import Anchors, Features, Kernel, Labels, Numbers, Rows

__all__ = ["fit"]

_Components = tuple[Features, AnyArray, AnyArray, AnyArray]
"""The feature map, the matrix, the components' variances and the variance left out."""


def _leading(matrix: Array, rank: int, size: Array) -> tuple[Array, Array, Array]:
    """The top eigenvalues and vectors, with those lost in rounding set to 0, and the sum of the rest."""
    values, vectors = (each[..., :rank] for each in eigh(matrix))
    real = values > jnp.finfo(values.dtype).eps * size
    return values * real, vectors * real, jnp.maximum(jnp.trace(matrix) - values.sum(), 0)


def _linear_in_shares(gram: Array, shares: Array, like: Array) -> tuple[Array, Array, Array]:
    """The components in a form that is differentiable in the rows' weight `shares`, with the signs of `like`."""
    rows = jittered_cholesky(gram)[0]
    rows = rows - dot(shares, rows)
    variances, axes, rest = _leading(weighted_gram(rows.T, shares), like.shape[1], dot(shares, jnp.diagonal(gram)))
    vectors = shares[:, None] * dot(rows, axes) / nonzero(variances)
    return vectors * jnp.sign((vectors * like).sum(axis=0)), variances, rest


@jit("rank", "traced_weights")
def _of_gram(
    kernel: _kernel.Kernel, scaler: Features, x: Array, weights: Array, rank: int, traced_weights: bool
) -> tuple[tuple[AnyArray, ...], AnyArray, AnyArray]:
    rows, shares, root = scaler(x), weights / weights.sum(), safe_sqrt(weights / weights.sum())[:, None]
    gram = _kernel.gram(kernel, rows, rows)
    means = dot(shares, gram)
    centred = root * (gram - means - means[:, None] + dot(shares, means)) * root.T
    variances, vectors, rest = _leading(centred, rank, dot(shares, jnp.diagonal(gram)))
    vectors = root * vectors / jnp.sqrt(nonzero(variances))
    if traced_weights:
        found = vectors, variances, rest
        vectors, variances, rest = differentiated_as(_linear_in_shares, found, gram, shares, constant(vectors))
    return (rows, means, vectors - shares[:, None] * vectors.sum(axis=0)), variances, rest


def _exact(examples: Examples, rank: int) -> _Components:
    (x, _, weights), n = in_one_place(examples), examples.rows
    by_row, variances, rest = _of_gram(examples.kernel, examples.scaler, x, weights, rank, examples.traced_weights)
    rows, means, vectors = trim(by_row, n)
    ones = np.ones(n, x.dtype)
    assert examples.kernel is not None
    return (
        chain(scaler_of(examples), KernelColumns(examples.kernel, rows, ones[0]), Standardize(means, ones)),
        vectors,
        variances,
        rest,
    )


def _summed_columns(basis: Basis, counted: Array, x: Array, weights: Array | None) -> Array:
    return dot(counted_weights(counted, weights, x.dtype), basis.features(x))


def _scatter(shared: tuple[Basis, Array], counted: Array, x: Array, weights: Array | None) -> Array:
    basis, means = shared
    origin = means if basis.whitener is None else dot(basis.whitener, means)
    return weighted_gram(basis.transposed(x) - origin[:, None], counted_weights(counted, weights, x.dtype))


def _of_uneven_columns(covariance: Array, rank: int) -> tuple[Array, Array, Array]:
    """Like `_leading`. It goes through the correlations, so that a wide column does not drown the small components."""
    deviations = safe_sqrt(jnp.diagonal(constant(covariance)))
    values, vectors = jnp.linalg.eigh(constant(covariance) / nonzero(deviations[:, None] * deviations))
    real = values > len(values) * jnp.finfo(values.dtype).eps
    axes, roots, _ = jnp.linalg.svd(deviations[:, None] * vectors * safe_sqrt(values * real))
    kept = jnp.arange(min(rank, len(values))) < real.sum()
    signs = jnp.sign(jnp.take_along_axis(axes, abs(axes).argmax(axis=0)[None], axis=0))

    def from_eigenvectors(covariance: Array, kept: Array) -> tuple[Array, Array, Array]:
        variances, axes, rest = _leading(covariance, rank, jnp.zeros(()))
        return variances * kept, axes * kept, rest

    found = roots[:rank] ** 2 * kept, (axes * signs)[:, :rank] * kept, jnp.sum(roots[rank:] ** 2)
    return differentiated_as(from_eigenvectors, found, covariance, kept)


@jit("rank")
def _of_covariance(basis: Basis, covariance: Array, rank: int) -> tuple[AnyArray, Array, Array]:
    if basis.columns is None:
        variances, axes, rest = _of_uneven_columns(covariance, rank)
    else:
        variances, axes, rest = _leading(covariance, rank, jnp.trace(covariance))
    return basis.weights(axes), variances, rest


def _in_basis(examples: Examples, basis: Basis, rank: int) -> _Components:
    def mean(function: Callable[..., Array], shared: object) -> AnyArray:
        total = to_host(
            sum_rows(function, shared, examples.x, examples.weights, width=basis.width(examples.x), least=1024)
        )
        return (total / supervision.count(examples)).astype(total.dtype)

    means = mean(_summed_columns, basis)
    centring = Standardize(means, np.ones(means.shape, means.dtype))
    return chain(basis.scaler, basis.columns, centring), *_of_covariance(basis, mean(_scatter, (basis, means)), rank)


def fit(
    x: Rows,
    y: Labels | None = None,
    *,
    key: Array | None = None,
    kernel: Kernel | None = kernels.rbf,
    rank: int | None = None,
    whiten: bool = False,
    anchors: Anchors | None = None,
    standardize: bool | str = "auto",
    features: Features | None = None,
    sample_weight: Numbers | None = None,
    num_classes: int | None = None,
    progress: bool | None = None,
) -> Fit:
    """Project on the `rank` directions of most variance in the kernel's space.

    The metric can be any learner's `features=`. `learn.space` describes the arguments that all learners share.

    Args:
        y: Labels are optional, and are used only to set the metric's threshold.
        kernel: The default is the RBF kernel. None gives ordinary PCA.
        rank: This many components are kept, at most the number of rows or anchors. For d columns, the default follows
            Perrot and Habrard: 4d for d < 5, 3d up to d = 100, and d beyond.
        whiten: If true, each component is scaled to variance 1.

    Returns:
        A `Fit` whose `objective` is the variance left out.

    Examples:
        >>> fit(jnp.arange(20.0).reshape(10, 2), rank=3).metric(jnp.zeros((5, 2))).shape
        (5, 3)

    References:
        Schölkopf, Smola and Müller, Nonlinear Component Analysis as a Kernel Eigenvalue Problem, 1998.
    """
    linear = kernel in (None, kernels.linear) and anchors is None
    # A Gram matrix of many rows is larger, and cannot resolve columns that differ much in size.
    shape = arrays.shape(x)
    by_columns = linear and len(shape) > 1 and shape[0] > np.prod(shape[1:])
    examples = _examples.check(
        x, y, kernel=None if by_columns else kernel or kernels.linear, anchors=anchors, key=key,
        standardize=standardize, features=features, sample_weight=sample_weight, num_classes=num_classes,
        progress=progress, linear_in_weights=True,
    )  # fmt: skip
    n, d, basis = examples.rows, examples.x.shape[1], bases.basis_of(examples := bases.with_width(examples))
    wanted = (4 * d if d < 5 else 3 * d if d <= 100 else d) if rank is None else settings.count(rank, "rank")
    columns = min(wanted, n if basis is None or basis.whitener is None else len(basis.whitener))
    if rank is not None and rank > (most := min(columns, d if linear else n)):
        warn(f"rank is {rank}, but the space has only {most} dimensions.")
    if by_columns:
        require_memory(24 * d * d, f"PCA on {d} columns", "Pass kernel=kernels.linear with anchors=.")
    found = _exact(examples, columns) if basis is None else _in_basis(examples, basis, columns)
    feature_map, weights, variances, rest = to_host(found)
    weights = widened(weights / (variances + (variances == 0)) ** 0.5 if whiten else weights, columns)
    finite = settings.require(is_finite(rest), "kernel gives a Gram matrix that is not finite.")
    z = embedded(take_rows(examples.x, (frame := frame_of(examples)).index), feature_map, weights)
    return frame.fit(feature_map, weights, z, rest, valid=finite)
