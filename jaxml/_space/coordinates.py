"""Euclidean coordinates for a feature space, so that one learner serves linear and kernel fits."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from jaxml._inputs import settings
from jaxml._model import kernel as _kernel
from jaxml._model.features import KernelColumns, Standardize, chain
from jaxml._runtime.blocks import map_rows, on_every_device, sample_index, take_rows
from jaxml._runtime.compilation import compiled
from jaxml._runtime.numerics import dot, jittered_cholesky, lower_dot, nonzero
from jaxml._runtime.pytree import pytree, static
from jaxml._space import anchors as _anchors
from jaxml._space.examples import Examples

# Anchored coordinates up to this size are kept, as one block. Larger ones are recomputed.
_CACHE_ELEMENTS = 2**24


@pytree
class Basis:
    """Maps rows to coordinates: scaled columns, or whitened kernel columns at the anchors."""

    scaler: Any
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

    def weights(self, operator: Array) -> Array:
        """The matrix that does to `features` what `operator` does to coordinates."""
        return operator if self.whitener is None else dot(self.whitener.T, operator)

    def width(self, x: Any) -> int:
        """The room that a row needs on its way to coordinates."""
        return max(x.shape[1], 0 if self.whitener is None else len(self.whitener))


@compiled()
def anchored_basis(scaler: Any, columns: KernelColumns) -> Basis:
    factor, _ = jittered_cholesky(columns(columns.anchors))
    return Basis(scaler, columns, solve_triangular(factor, jnp.eye(len(factor), dtype=factor.dtype), lower=True))


@pytree
class Coordinates:
    """A training set in a basis. An operator of shape (dimension, rank) acts on it."""

    basis: Basis
    rows: Array
    """The coordinates if `cached`, else the rows that `basis` takes."""
    scale: Any
    """A factor on the whole space."""
    jitter: Array | None = None
    """Set for an exact kernel, where `rows` is the Cholesky factor of the Gram matrix plus this."""
    cached: bool = static(default=True)

    @property
    def dimension(self) -> int:
        return self.rows.shape[1] if self.cached or self.basis.whitener is None else len(self.basis.whitener)

    def at(self, index: Any = None) -> Array:
        """The coordinates themselves, of a few rows."""
        rows = self.rows if index is None else take_rows(self.rows, index)
        return self.scale * (rows if self.cached else self.basis(rows))

    def embed(self, operator: Array, index: Any = None) -> Array:
        rows = self.rows if index is None else take_rows(self.rows, index)
        if self.cached:
            return dot(rows, self.scale * operator)
        shared = (self.basis, self.basis.weights(self.scale * operator))
        return map_rows(_embed_block, shared, rows, width=self.basis.width(rows), least=512)

    def model(self, operator: Array) -> tuple[Any, Array]:
        """The feature map and matrix of the metric that `operator` defines."""
        scaler, columns = self.basis.scaler, self.basis.columns
        if columns is None:
            return Standardize(scaler.mean, scaler.scale * self.scale), operator
        if self.jitter is None:
            weights = self.basis.weights(operator)
        else:
            weights = solve_triangular(self.rows, operator, lower=True, trans="T")
        scaled = dataclasses.replace(columns, scale=columns.scale * self.scale**2)
        return chain(scaler, scaled), weights / self.scale

    def as_served(self, operator: Array, weights: Array) -> Array:
        """The rows as the finished metric embeds them, which is without the jitter."""
        z = self.embed(operator)
        return z if self.jitter is None else z - self.jitter * self.scale**2 * weights


def _embed_block(shared: tuple[Basis, Array], rows: Array) -> Array:
    basis, weights = shared
    return dot(basis.features(rows), weights)


def _to_coordinates(basis: Basis, rows: Array) -> Array:
    return basis(rows)


@compiled()
def _exact(kernel: _kernel.Kernel, scaler: Any, x: Array) -> Coordinates:
    columns = _anchors.columns_at(kernel, scaler, x)
    factor, jitter = jittered_cholesky(_kernel.gram(kernel, columns.anchors, columns.anchors))
    return Coordinates(Basis(scaler, columns), factor, columns.scale, jitter)


def build(examples: Examples, anchors: Any, key: Any, lam: Any, progress: bool | None) -> Coordinates:
    """Coordinates for `examples`. `lam` is the strength of regularisation, for `anchors="auto"`."""
    _anchors.require_room(examples, anchors)
    examples = examples.with_width(sampled=anchors is not None)
    return in_basis(examples, _anchors.choose(examples, anchors, key, lam, progress))


def in_basis(examples: Examples, columns: KernelColumns | None) -> Coordinates:
    x, one = on_every_device(examples.x), examples.x.dtype.type(1)
    if examples.kernel is not None and columns is None:
        coordinates = _exact(examples.kernel, examples.scaler, x)
        _require_definite(examples.kernel, coordinates.rows)
        return coordinates
    basis = Basis(examples.scaler) if columns is None else anchored_basis(examples.scaler, columns)
    if basis.whitener is not None:
        _require_definite(examples.kernel, basis.whitener)
        if len(x) * len(basis.whitener) > _CACHE_ELEMENTS:
            return Coordinates(basis, x if isinstance(x, jax.Array) else jax.device_put(x), one, cached=False)
    return Coordinates(basis, map_rows(_to_coordinates, basis, x, width=basis.width(x), least=512), one)


_ends_finite = jax.jit(lambda factor: jnp.isfinite(factor[-1, -1]))


def _require_definite(kernel: _kernel.Kernel | None, factor: Array) -> None:
    # The bounded built-ins cannot fail, and not waiting lets the factorisation overlap the next compilation.
    if _kernel.traits(kernel).squared_diameter is None:
        settings.require(_ends_finite(factor), "kernel gives a Gram matrix that is not finite and semidefinite.")


def _squared_radius(shared: tuple[Coordinates, Array], rows: Array) -> Array:
    coordinates, centre = shared
    return jnp.sum((dataclasses.replace(coordinates, rows=rows).at() - centre) ** 2, axis=1)


def to_unit_diameter(coordinates: Coordinates) -> Coordinates:
    """Scale the space so that no two points are more than 1 apart."""
    columns = coordinates.basis.columns
    bound = _kernel.traits(None if columns is None else columns.kernel).squared_diameter
    if bound is not None:
        return dataclasses.replace(coordinates, scale=coordinates.rows.dtype.type(bound**-0.5))
    return dataclasses.replace(coordinates, scale=_inverse_diameter(coordinates))


@compiled()
def _inverse_diameter(coordinates: Coordinates) -> Array:
    """From a ball around the points, which takes one pass where the true diameter takes all pairs."""
    rows = coordinates.rows
    centre = coordinates.at(sample_index(len(rows), 512)).mean(axis=0)
    shared = (dataclasses.replace(coordinates, rows=None), centre)  # type: ignore[arg-type]
    radii = map_rows(_squared_radius, shared, rows, width=len(centre), least=512)
    return 0.5 / jnp.sqrt(nonzero(radii.max()))
