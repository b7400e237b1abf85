"""The one model: a feature map, then a matrix."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxml import distances
from jaxml._inputs import arrays, settings
from jaxml._model import kernel as _kernel
from jaxml._model.features import Chain, FeatureMap, KernelColumns, Shift, Standardize, as_feature_map, chain, stages
from jaxml._runtime.blocks import map_rows, sum_rows
from jaxml._runtime.compilation import compiled, is_traced
from jaxml._runtime.limits import require_memory
from jaxml._runtime.numerics import dot, safe_sqrt
from jaxml._runtime.pytree import Function, describe, pytree, static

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


@pytree
class Metric(FeatureMap):
    """A learned distance: the Euclidean distance between embeddings `features(x) @ weights`.

    Every method takes raw inputs. `features` is any callable on a batch, another `Metric` included.

    >>> metric = Metric(lambda x: x, jnp.array([[3.0], [4.0]]))
    >>> metric.distance([0.0, 0.0], [1.0, 1.0]).item()
    7.0
    """

    features: Callable[[Array], Array]
    weights: Array
    threshold: ArrayLike = 1.0
    """The distance below which `same` says yes."""
    input_shape: tuple[int, ...] | None = static(default=None)
    """The shape of one example, if it is known."""

    def __post_init__(self) -> None:
        if callable(self.features):  # JAX also builds instances around placeholders.
            object.__setattr__(self, "features", as_feature_map(self.features))

    def __call__(self, x: Any) -> Array:
        """Embed a batch of examples, or a single one."""
        return self._embed(x, "x")

    def _embed(self, x: Any, name: str) -> Array:
        if np.ndim(self.weights) != 2:
            raise ValueError(
                f"weights must be a matrix, but its shape is {np.shape(self.weights)}. "
                "Call a batch of metrics from vmap under vmap too."
            )
        x, single = _as_batch(arrays.numbers(x, name), self.input_shape, name)
        z = embed(self, x)
        return z[0] if single else z

    def distance(self, a: Any, b: Any) -> Array:
        """The distance from each `a[i]` to `b[i]`. Either side may be a single example."""
        za, zb = self._embed(a, "a"), self._embed(b, "b")
        arrays.paired(za, zb)
        return _norm_of_difference(za, zb)

    def pairwise(self, a: Any, b: Any = None) -> Array:
        """The matrix of distances from every row of `a` to every row of `b`, or of `a`."""
        za, zb = self._both(a, b)
        return map_rows(_distances_to, zb, za, width=zb.size)

    def kernel(self, a: Any, b: Any = None) -> Array:
        """The induced kernel ⟨Ta, Tb⟩: the Gram matrix of the embeddings."""
        za, zb = self._both(a, b)
        return dot(za, zb.T)

    def _both(self, a: Any, b: Any) -> tuple[Array, Array]:
        za = jnp.atleast_2d(self._embed(a, "a"))
        zb = za if b is None else jnp.atleast_2d(self._embed(b, "b"))
        require_matrix_room(za, zb)
        return za, zb

    def same(self, a: Any, b: Any) -> Array:
        """Whether each pair is closer than `threshold`."""
        return self.distance(a, b) < self.threshold

    def with_threshold(self, threshold: ArrayLike) -> "Metric":
        """The same metric with another threshold, such as one from `evaluate.calibrate_threshold`."""
        threshold, _ = settings.number(threshold, "threshold", self.weights.dtype, zero_ok=True)
        return dataclasses.replace(self, threshold=threshold)

    def matrix(self) -> Array:
        """The Mahalanobis matrix M, so that the squared distance is (a - b)ᵀ M (a - b).

        For a linear metric, a and b are raw inputs. Otherwise they are the output of the last
        nonlinear map: an encoder's features, or a kernel's columns.
        """
        factor = linear_part(self)[1]
        size = len(factor) ** 2 * factor.dtype.itemsize
        require_memory(size, f"A {len(factor)} × {len(factor)} matrix", "Call the metric for embeddings instead.")
        return dot(factor, factor.T)

    def spectrum(self) -> Spectrum:
        """The spectrum of T in the space where it was learned: scaled inputs, or the kernel's space."""
        values = _singular_pairs(self)[0]
        essential = jnp.sum(values > ESSENTIAL_SHARE * values[0])
        return Spectrum(values, values.sum(), safe_sqrt(jnp.sum(values**2)), values[0], essential)

    def truncate(self, rank: int) -> "Metric":
        """The metric of the `rank` largest singular values."""
        if settings.count(rank, "rank") > self.weights.shape[1]:
            raise ValueError(f"rank is {rank}, but the metric has only {self.weights.shape[1]} dimensions.")
        return dataclasses.replace(self, weights=dot(self.weights, _singular_pairs(self)[1][:, :rank]))

    def __repr__(self) -> str:
        names = [_stage_name(stage) for stage in stages(self.features) if not isinstance(stage, Shift)]
        return describe("Metric", features=" → ".join(names), weights=self.weights, threshold=self.threshold)


def require_matrix_room(za: Array, zb: Array) -> None:
    size = 2 * len(za) * len(zb) * za.dtype.itemsize
    require_memory(size, f"A {len(za)} × {len(zb)} matrix", "The functions in jaxml.evaluate work in blocks.")


def _stage_name(stage: Any) -> str:
    if isinstance(stage, KernelColumns):
        return f"{stage.kernel.name} on {stage.anchors.shape[-2]} anchors"
    return stage.name if isinstance(stage, Function) else type(stage).__name__.lower()


def _as_batch(x: Any, shape: tuple[int, ...] | None, name: str) -> tuple[Any, bool]:
    """`x` with shape (n, *shape), and whether it was a single example."""
    if shape is None:
        return (x[None], True) if x.ndim == 1 else (x, False)
    width = math.prod(shape)
    single = x.shape in (shape, (width,))
    # Flattening is harmless, but images of another height and width would be scrambled.
    fits = x.shape[1:] == shape or (math.prod(x.shape[1:]) == width and x.ndim > 1 and 1 in (len(shape), x.ndim - 1))
    if not (single or fits):
        got = x.shape if x.ndim == 1 else x.shape[1:]
        raise ValueError(
            f"{name} has {math.prod(got)} features (shape {got}) but the metric takes {width} (shape {shape})."
        )
    return (x if x.shape[1:] == shape else x.reshape(-1, *shape)), single


def _without_shift(feature_map: Any) -> tuple[Shift | None, Any]:
    """The Shift that `feature_map` starts with, if any, and the rest of it."""
    if isinstance(feature_map, Shift):
        return feature_map, Chain(())
    if isinstance(feature_map, Metric):
        shift, rest = _without_shift(feature_map.features)
        return shift, dataclasses.replace(feature_map, features=rest)
    if isinstance(feature_map, Chain) and feature_map.stages:
        shift, rest = _without_shift(feature_map.stages[0])
        return shift, chain(rest, *feature_map.stages[1:])
    return None, feature_map


def _apply(feature_map: Any, x: Array) -> Array:
    if not isinstance(feature_map, Metric):
        return arrays.flat(jnp.asarray(feature_map(x)))
    features = _apply(feature_map.features, x)
    if features.shape[1] != len(feature_map.weights):
        raise ValueError(
            f"The features have {features.shape[1]} columns but weights has {len(feature_map.weights)} rows."
        )
    return dot(features, feature_map.weights)


def embed(feature_map: Any, x: Any, progress: bool | None = False) -> Array:
    """Apply any feature map to checked rows, in blocks."""
    dtype = arrays.float_type(x)
    if isinstance(feature_map, Metric) and x.dtype.kind in "biu":
        dtype = arrays.float_type(feature_map.weights)
    shift, rest = _without_shift(feature_map)
    if shift is not None and isinstance(x, np.ndarray) and not is_traced(shift):
        x, feature_map = arrays.subtract_on_host(x, shift.offset, dtype), rest
    widths = [len(leaf) for leaf in jax.tree.leaves(feature_map) if np.ndim(leaf)]
    width = max([math.prod(x.shape[1:]), *widths])
    return map_rows(_apply, feature_map, arrays.cast(x, dtype), width=width, least=128, progress=progress)


def linear_part(metric: Metric) -> tuple[bool, Array]:
    """Whether the metric is linear in its input, and the matrix that follows its last nonlinear map."""
    factor = jnp.asarray(metric.weights)
    for stage in reversed(stages(metric.features)):
        if isinstance(stage, Standardize):
            factor = stage.scale[:, None] * factor
        elif isinstance(stage, Metric):
            linear, inner = linear_part(stage)
            factor = dot(inner, factor)
            if not linear:
                return False, factor
        elif not isinstance(stage, Shift):
            return False, factor
    return True, factor


def _around_kernel(metric: Metric) -> tuple[Chain, KernelColumns | None]:
    """The stages before the operator's kernel, and that kernel. Kernel PCA centres its columns afterwards."""
    all_stages = stages(metric.features)
    kinds = [type(stage) for stage in all_stages]
    for ending in ([KernelColumns], [KernelColumns, Standardize]):
        if kinds[-len(ending) :] == ending:
            return Chain(all_stages[: -len(ending)]), all_stages[-len(ending)]
    return Chain(all_stages), None


def kernel_columns(metric: Metric) -> KernelColumns | None:
    """The kernel in whose space the metric's operator acts, if there is one."""
    return _around_kernel(metric)[1]


def _operator_gram_term(shared: tuple[KernelColumns, Array], counted: Array, anchors: Array, rows: Array) -> Array:
    columns, weights = shared
    return dot((rows * counted[:, None]).T, dot(columns(anchors), weights))


@compiled()
def _singular_pairs(metric: Metric) -> tuple[Array, Array]:
    """T's singular values and the matching directions among the embeddings."""
    columns, weights = kernel_columns(metric), metric.weights
    if columns is None:
        _, values, directions = jnp.linalg.svd(weights, full_matrices=len(weights) < weights.shape[1])
        return values, directions.T
    gram = sum_rows(_operator_gram_term, (columns, weights), columns.anchors, weights, width=len(weights))
    squares, directions = jnp.linalg.eigh(gram)
    return safe_sqrt(squares[::-1]), directions[:, ::-1]


def before_kernel(metric: Metric, x: Any) -> Array:
    """Checked rows as the metric's kernel sees them or, with no kernel, as its matrix does."""
    return embed(_around_kernel(metric)[0], _as_batch(x, metric.input_shape, "x")[0])


def squared_feature_norms(metric: Metric, x: Any) -> Array:
    """‖φ(x)‖² in the space where the metric's operator acts."""
    columns, inputs = kernel_columns(metric), before_kernel(metric, x)
    return jnp.sum(inputs**2, axis=1) if columns is None else columns.scale * _kernel.diagonal(columns.kernel, inputs)


@compiled()
def _norm_of_difference(za: Array, zb: Array) -> Array:
    return safe_sqrt(jnp.sum((za - zb) ** 2, axis=-1))


def _distances_to(gallery: Array, queries: Array) -> Array:
    return distances.euclidean(queries, gallery)
