"""The singular values of a metric's operator, in the space where it was learned."""

import jax.numpy as jnp
from jax import Array

from jaxml._model.features import KernelColumns, around_kernel
from jaxml._ridge.weighting import differentiated_as
from jaxml._runtime.blocks import sum_rows
from jaxml._runtime.jit import jit
from jaxml._runtime.numerics import dot, eigh, safe_sqrt
from jaxml._runtime.pytree import describe, pytree
from jaxml._runtime.tracing import constant, to_host
from jaxml._runtime.types import AnyArray
from jaxml.typing import Features

ESSENTIAL_SHARE = 0.02


@pytree
class Spectrum:
    """The singular values of an operator T, largest first, and what follows from them."""

    singular_values: Array
    trace_norm: Array
    frobenius_norm: Array
    spectral_norm: Array
    essential_rank: Array
    """The count of singular values above 2% of the largest."""

    def __repr__(self) -> str:
        return describe("Spectrum", **vars(self))


def _operator_gram_term(shared: tuple[KernelColumns, Array], counted: Array, anchors: Array, rows: Array) -> Array:
    columns, weights = shared
    return dot((rows * counted[:, None]).T, dot(columns(anchors), weights))


def _operator_gram(columns: KernelColumns, weights: Array) -> Array:
    return sum_rows(_operator_gram_term, (columns, weights), columns.anchors, weights, width=len(weights))


def _singular_values(features: Features, weights: Array) -> AnyArray:
    columns = around_kernel(features)[1]
    if columns is None:
        return jnp.linalg.svd(weights, compute_uv=False)
    return safe_sqrt(jnp.linalg.eigvalsh(_operator_gram(columns, weights))[::-1])


def _directions_from_gram(weights: Array, like: Array) -> AnyArray:
    """The derivative of `eigh` stays finite at equal values, such as the zeros of a wide or low-rank matrix."""
    return _signed_like(eigh(dot(weights.T, weights))[1], like)


def _signed_like(directions: AnyArray, like: Array) -> AnyArray:
    return directions * jnp.where((directions * like).sum(axis=0) < 0, -1, 1)


@jit()
def _directions(features: Features, weights: Array) -> AnyArray:
    columns = around_kernel(features)[1]
    if columns is not None:
        gram = _operator_gram(columns, weights)
        return _signed_like(eigh((gram + gram.T) / 2)[1], jnp.linalg.eigh(constant(gram))[1][:, ::-1])
    # Squaring would lose the small singular values, so the directions themselves come from the SVD.
    directions: AnyArray = jnp.linalg.svd(constant(weights), full_matrices=len(weights) < weights.shape[1])[2].T
    return differentiated_as(_directions_from_gram, directions, weights, directions)


def leading_directions(features: Features, weights: AnyArray, rank: int) -> AnyArray:
    """The directions among the embeddings that go with T's `rank` largest singular values."""
    return to_host(_directions(features, weights))[:, :rank]


@jit()
def spectrum_of(features: Features, weights: Array) -> Spectrum:
    values = jnp.asarray(_singular_values(features, weights))
    essential = (values > ESSENTIAL_SHARE * values[0]).sum()
    return Spectrum(values, values.sum(), safe_sqrt((values**2).sum()), values[0], essential)
