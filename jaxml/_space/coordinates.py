"""Euclidean coordinates for a feature space, so that one learner serves linear and kernel fits."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.sharding import NamedSharding

from jaxml._inputs import settings
from jaxml._model import kernel as _kernel
from jaxml._model.features import Chain, KernelColumns, Standardize, chain
from jaxml._runtime.blocks import map_rows
from jaxml._runtime.jit import jit
from jaxml._runtime.numerics import dot, jittered_cholesky, lower_dot, nonzero, ones_where, solve_lower_transposed
from jaxml._runtime.placement import gather, row_sharding, take_rows
from jaxml._runtime.pytree import pytree, static
from jaxml._runtime.tracing import as_jax, constant, is_finite, to_device, to_host
from jaxml._runtime.types import AnyArray, Flag, Scalar
from jaxml._space import samples
from jaxml.typing import Features

# Anchored coordinates up to this size are kept, as one block. Larger ones are recomputed.
_CACHE_ELEMENTS = 2**24
# A row this many times farther out than the 90th percentile is an outlier, and does not affect the space's scale.
_FENCE = 3.0


@pytree
class Basis:
    """Maps rows to coordinates: scaled columns, or whitened kernel columns at the anchors."""

    scaler: Standardize | Chain
    columns: KernelColumns | None = None
    whitener: Array | None = None
    """The inverse Cholesky factor of the anchors' Gram matrix."""

    def features(self, x: Array) -> Array:
        return chain(self.scaler, self.columns)(x)

    def transposed(self, x: Array) -> Array:
        """Coordinates, one example a column."""
        if self.columns is None or self.whitener is None:
            return self.scaler(x).T
        return lower_dot(self.whitener, _kernel.gram(self.columns.kernel, self.columns.anchors, self.scaler(x)))

    def __call__(self, x: Array) -> Array:
        return self.transposed(x).T

    def weights(self, operator: AnyArray) -> AnyArray:
        """The matrix that does to `features` what `operator` does to coordinates."""
        return operator if self.whitener is None else dot(self.whitener.T, operator)

    def width(self, x: AnyArray) -> int:
        """The room that a row needs on its way to coordinates."""
        return max(x.shape[1], 0 if self.whitener is None else len(self.whitener))


def _columns_at(kernel: _kernel.Kernel, scaler: Standardize | Chain, rows: Array) -> KernelColumns:
    return KernelColumns(kernel, scaler(rows), jnp.ones((), rows.dtype))


@jit()
def whitened(basis: Basis) -> Basis:
    scaler, columns = basis.scaler, basis.columns
    assert columns is not None
    factor, _ = jittered_cholesky(columns(columns.anchors))
    return Basis(scaler, columns, solve_triangular(factor, jnp.eye(len(factor), dtype=factor.dtype), lower=True))


@jit()
def at_anchors(kernel: _kernel.Kernel, scaler: Standardize | Chain, rows: Array) -> Basis:
    return whitened(Basis(scaler, _columns_at(kernel, scaler, rows)))


@pytree
class Coordinates:
    """A training set in a basis. An operator of shape (dimension, rank) acts on it."""

    basis: Basis
    rows: AnyArray
    """The coordinates if `cached`, else the rows that `basis` takes."""
    scale: Scalar
    """A factor on the whole space."""
    jitter: Array | None = None
    """Set for an exact kernel, where `rows` is the Cholesky factor of the Gram matrix plus this."""
    cached: bool = static(default=True)
    sharding: NamedSharding | None = static(default=None)
    """How `rows` are split over devices. A step fetches only its batch of them."""

    @property
    def dimension(self) -> int:
        return self.rows.shape[1] if self.cached or self.basis.whitener is None else len(self.basis.whitener)

    def without_rows(self) -> "Coordinates":
        """For passing to a function that gets its rows in blocks."""
        return dataclasses.replace(self, rows=np.zeros((0, 0), self.rows.dtype), sharding=None)

    def at(self, index: AnyArray | None = None) -> AnyArray:
        """The coordinates themselves, of a few rows."""
        rows = self.rows if index is None else take_rows(self.rows, index, self.sharding)
        return self.scale * rows if self.cached else self.scale * self.basis(jnp.asarray(rows))

    def embed(self, operator: AnyArray, index: AnyArray | None = None) -> AnyArray:
        if index is None and self.sharding is not None:
            shared, width = (self.without_rows(), operator), self.basis.width(self.rows)
            return gather(
                map_rows(_embed_own, shared, self.rows, width=width, least=512, sharding=self.sharding), self.sharding
            )
        rows = self.rows if index is None else take_rows(self.rows, index, self.sharding)
        if self.cached:
            return self.scale * dot(rows, operator)
        weights = self.basis.weights(self.scale * operator)
        return map_rows(_embed_block, (self.basis, weights), jnp.asarray(rows), width=self.basis.width(rows), least=512)

    def model(self, operator: AnyArray) -> tuple[Features, AnyArray]:
        """The feature map and matrix of the metric that `operator` defines."""
        scaler, columns = self.basis.scaler, self.basis.columns
        if columns is None:
            assert isinstance(scaler, Standardize)
            return Standardize(scaler.mean, scaler.scale * self.scale), operator
        exact = self.jitter is not None
        weights = solve_lower_transposed(self.rows, operator) if exact else self.basis.weights(operator)
        scaled = dataclasses.replace(columns, scale=columns.scale * self.scale**2)
        return chain(scaler, scaled), weights / self.scale

    def as_served(self, operator: Array) -> AnyArray:
        """The rows as the finished metric embeds them, which is without the jitter."""
        z = self.embed(operator)
        return z if self.jitter is None else z - self.jitter * self.scale**2 * self.model(operator)[1]


def _embed_own(shared: tuple[Coordinates, Array], rows: Array) -> AnyArray:
    return dataclasses.replace(shared[0], rows=rows).embed(shared[1])


def _embed_block(shared: tuple[Basis, Array], rows: Array) -> Array:
    basis, weights = shared
    return dot(basis.features(rows), weights)


def _to_coordinates(basis: Basis, rows: Array) -> Array:
    return basis(rows)


@jit()
def exact(kernel: _kernel.Kernel, scaler: Standardize | Chain, x: Array, counted: Array) -> Coordinates:
    """Coordinates for an exact kernel. Rows that are not `counted` are made orthogonal to all the others."""
    columns = _columns_at(kernel, scaler, x)
    gram = _kernel.gram(kernel, columns.anchors, columns.anchors)
    factor, jitter = jittered_cholesky(gram * ones_where(counted)[:, None] * ones_where(counted))
    return Coordinates(Basis(scaler, columns), factor, columns.scale, jitter)


def in_basis(basis: Basis, x: AnyArray) -> Coordinates:
    one = x.dtype.type(1)
    if basis.whitener is not None and len(x) * len(basis.whitener) > _CACHE_ELEMENTS:
        return Coordinates(basis, to_device(x), one, cached=False, sharding=row_sharding(x))
    rows = map_rows(_to_coordinates, basis, x, width=basis.width(x), least=512)
    return Coordinates(basis, as_jax(rows), one, sharding=row_sharding(x))


def require_definite(kernel: _kernel.Kernel | None, factor: AnyArray) -> Flag:
    # The bounded built-ins cannot fail, and not waiting lets the factorisation overlap the next compilation.
    if _kernel.traits(kernel).squared_diameter is not None:
        return True
    last = take_rows(factor, np.array([len(factor) - 1]))
    return settings.require(is_finite(last), "kernel gives a Gram matrix that is not finite and semidefinite.")


def _centre_and_fence(sample: Array, weights: AnyArray) -> tuple[Array, Array]:
    """The mean of the rows that are not outliers, and the squared radius beyond which a row is an outlier."""
    counted = weights > 0
    count = counted.sum()

    def fenced(centre: Array) -> tuple[Array, Array]:
        radii = jnp.where(counted, ((sample - centre) ** 2).sum(axis=1), jnp.inf)
        usual = jnp.sort(radii)[9 * count // 10]
        return radii, jnp.where(usual > 0, _FENCE**2 * usual, jnp.inf)

    ordered = jnp.sort(jnp.where(counted[:, None], constant(sample), jnp.inf), axis=0)
    radii, fence = fenced((ordered[(count - 1) // 2] + ordered[count // 2]) / 2)
    centre = sample.mean(axis=0, where=(counted & (radii <= fence))[:, None])
    return centre, fenced(centre)[1]


def _squared_radius(shared: tuple[Coordinates, Array, Array], rows: Array, weights: Array) -> Array:
    coordinates, centre, fence = shared
    radii = ((dataclasses.replace(coordinates, rows=rows).at() - centre) ** 2).sum(axis=1)
    return jnp.where((radii <= fence) & (weights > 0), radii, 0)


@jit()
def _inverse_diameter(coordinates: Coordinates, weights: Array, sample: samples.Sample) -> Array:
    shared = coordinates.without_rows(), *_centre_and_fence(jnp.asarray(coordinates.at(sample.numbers)), sample.weights)
    rows, width, sharding = coordinates.rows, coordinates.dimension, coordinates.sharding
    radii = map_rows(_squared_radius, shared, rows, weights, width=width, least=512, sharding=sharding)
    return 0.5 / nonzero(radii.max()) ** 0.5


def to_unit_diameter(coordinates: Coordinates, weights: AnyArray, sample: samples.Sample) -> Coordinates:
    """Scale the space so that no two points, except outliers, are more than 1 apart.

    A ball around the points takes one pass, where the true diameter would take all pairs.
    """
    columns, rows = coordinates.basis.columns, coordinates.rows
    bound = _kernel.traits(None if columns is None else columns.kernel).squared_diameter
    if bound is not None:
        return dataclasses.replace(coordinates, scale=rows.dtype.type(bound**-0.5))
    return dataclasses.replace(coordinates, scale=to_host(_inverse_diameter(coordinates, weights, sample)))


@jit()
def model_of(coordinates: Coordinates, operator: Array) -> tuple[Features, AnyArray]:
    return coordinates.model(operator)
