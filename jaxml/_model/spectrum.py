"""The singular values of a metric's operator, in the space where it was learned."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxml._model.features import KernelColumns, around_kernel
from jaxml._runtime.blocks import sum_rows
from jaxml._runtime.compilation import compiled
from jaxml._runtime.numerics import dot, safe_sqrt
from jaxml._runtime.pytree import describe, pytree
from jaxml._runtime.tracing import to_device, to_host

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


@compiled()
def singular_pairs(features: Any, weights: Array) -> tuple[Array, Array]:
    """T's singular values and the matching directions among the embeddings."""
    columns = around_kernel(features)[1]
    if columns is None:
        _, values, directions = jnp.linalg.svd(weights, full_matrices=len(weights) < weights.shape[1])
        return values, directions.T
    gram = sum_rows(_operator_gram_term, (columns, weights), columns.anchors, weights, width=len(weights))
    squares, directions = jnp.linalg.eigh(gram)
    return safe_sqrt(squares[::-1]), directions[:, ::-1]


def spectrum_of(features: Any, weights: Array) -> Spectrum:
    values = to_host(singular_pairs(features, weights)[0])
    essential = (values > ESSENTIAL_SHARE * values[0]).sum()
    return to_device(Spectrum(values, values.sum(), safe_sqrt((values**2).sum()), values[0], essential))
