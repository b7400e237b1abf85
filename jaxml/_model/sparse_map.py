"""A linear metric on sparse rows. Centring would fill them, so the embedding of a blank row is added instead."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxml._inputs import sparse
from jaxml._inputs.sparse import SparseRows
from jaxml._model import features as maps
from jaxml._model.features import Shift, Standardize
from jaxml._runtime.jit import jit
from jaxml._runtime.numerics import dot
from jaxml._runtime.padding import trim
from jaxml._runtime.placement import take_rows
from jaxml._runtime.sparse_product import Compressed, chunked
from jaxml._runtime.types import AnyArray
from jaxml.typing import Features


@jit()
def _scale_and_blank(scalers: Features, weights: Array) -> tuple[Array, Array]:
    scale = jnp.ones(len(weights), weights.dtype)
    for stage in maps.stages(scalers):
        scale = scale * stage.scale if isinstance(stage, Standardize) else scale
    return scale, dot(maps.apply(scalers, jnp.zeros_like(scale)[None]), weights)


@jit()
def _embedded(x: Compressed, scale: Array, weights: Array, blank: Array) -> Array:
    return (chunked(x) @ (scale[:, None] * weights) + blank).astype(x.values.dtype)


class SparseMap(NamedTuple):
    """x ↦ ((x - offset) * scale) @ weights + blank."""

    offset: Any
    """None, or a sparse row in float64. It is subtracted before the rows are rounded."""
    scale: AnyArray
    weights: AnyArray
    blank: AnyArray

    @staticmethod
    def of(shift: Shift | None, scalers: Features, weights: AnyArray) -> "SparseMap":
        from scipy.sparse import csr_array

        scale, blank = _scale_and_blank(scalers, weights)
        return SparseMap(shift and csr_array(shift.offset[None]), scale, weights, blank)

    def __call__(self, x: SparseRows, dtype: DTypeLike) -> AnyArray:
        if self.offset is not None:
            x = SparseRows(x.matrix - self.offset[np.zeros(len(x), int)])
        rows, used = sparse.in_used_columns(x.compressed(dtype, pads_rows=True))
        parts = (self.scale, self.weights) if used is None else take_rows((self.scale, self.weights), used)
        return trim(_embedded(rows, *parts, self.blank), len(x))
