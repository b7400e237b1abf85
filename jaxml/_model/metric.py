"""The one model: a feature map, then a matrix."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxml import distances
from jaxml._inputs import arrays, frames, settings, sparse
from jaxml._inputs.sparse import SparseRows
from jaxml._model import features as maps
from jaxml._model.batch_check import warn_if_batch_matters
from jaxml._model.features import Chain, FeatureMap, KernelColumns, Normalize, Shift, SideBySide, Standardize, chain
from jaxml._model.kernel import BuiltInKernel
from jaxml._model.sparse_map import SparseMap
from jaxml._model.spectrum import Spectrum, leading_directions, spectrum_of
from jaxml._runtime.blocks import block_rows, map_rows
from jaxml._runtime.functions import Function
from jaxml._runtime.jit import jit
from jaxml._runtime.limits import require_memory
from jaxml._runtime.numerics import dot, nonzero, safe_sqrt
from jaxml._runtime.padding import joined, pad_rows, pad_zeros, padded_batch, padded_size, trim
from jaxml._runtime.placement import gather_shards, row_sharding
from jaxml._runtime.progress import warn
from jaxml._runtime.pytree import describe, pytree, static
from jaxml._runtime.tracing import as_jax, in_float64, is_readable, is_traced, to_device, to_host, under_transform
from jaxml._runtime.types import AnyArray
from jaxml.typing import Features, Rows

# Copying more anchors than this at each call would cost more than sharing a program saves.
_PADDED_NUMBERS = 2**17
_LEAST_BLOCK = 128
_UNCHECKED_BYTES = 2**24
_BY_PCA = (
    "Take the principal axes of its embeddings instead: "
    "baselines.kpca.fit(x, kernel=None, features=metric, standardize=False, rank=...).metric."
)


@pytree
class Metric(FeatureMap):
    """A learned distance: the Euclidean distance between embeddings `features(x) @ weights`.

    Every method takes raw inputs. A metric that was fitted on a frame finds another frame's columns by their names.
    If `adapt` made one map for queries and another for documents, then calling the metric embeds queries,
    `documents` embeds documents, and its methods take queries as `a` and documents as `b`.

    Attributes:
        features: This can be any callable on a batch, including another `Metric`.
        weights: This matrix multiplies the features, and has shape (features, rank).

    Examples:
        >>> metric = Metric(lambda x: x, np.array([[3.0], [4.0]]))
        >>> metric.distance([0.0, 0.0], [1.0, 1.0]).item()
        7.0
    """

    features: Callable[[Array], Array]
    weights: AnyArray
    threshold: ArrayLike = 1.0
    """`same` is true for pairs that are closer than this."""
    input_shape: tuple[int, ...] | None = static(default=None)
    """The shape of one example, if it is known."""
    _documents: "Metric | None" = dataclasses.field(default=None, kw_only=True)
    """If queries and documents have a map each, this one embeds documents: the second of any two arguments."""
    _columns: frames.Names | None = dataclasses.field(default=None, kw_only=True, metadata={"static": True})
    """The names of the columns, if it was fitted on a frame."""

    def __post_init__(self) -> None:
        if isinstance(self.features, Metric) and self.features._documents is not None:  # Both sides go on.
            documents = Metric(self.features._documents, self.weights, self.threshold)
            object.__setattr__(self, "_documents", self._documents or documents)
            object.__setattr__(self, "features", self.features._queries)
        if callable(self.features):  # JAX also builds instances around placeholders.
            object.__setattr__(self, "features", maps.as_feature_map(self.features))

    @staticmethod
    def linear(matrix: Rows) -> "Metric":
        """The metric that embeds x as `x @ matrix`.

        Args:
            matrix: It has shape (features, rank). For metric-learn's `components_`, pass the transpose.

        Returns:
            A metric that holds only arrays, so `load` needs no extra arguments for it.

        Examples:
            >>> Metric.linear([[3.0], [4.0]]).distance([0.0, 0.0], [1.0, 1.0]).item()
            7.0
        """
        weights = arrays.numbers(matrix, "matrix")
        if weights.ndim != 2:
            raise ValueError(f"matrix must have shape (features, rank), got {weights.shape}.")
        return Metric(Chain(()), to_device(arrays.floats(weights)), 1.0, weights.shape[:1])

    @property
    def documents(self) -> "Metric":
        """The metric that embeds documents. It is this one, unless `adapt` made a map for each side."""
        return self._documents or self

    @property
    def _queries(self) -> "Metric":
        return self if self._documents is None else dataclasses.replace(self, _documents=None)

    def __call__(self, x: Rows) -> Array:
        """Embed a batch of examples, or a single one."""
        return as_jax(self._embed(x, "x"))

    def _embed(self, x: object, name: str) -> AnyArray:
        if np.ndim(self.weights) != 2:
            raise ValueError(
                f"weights must be a matrix, but its shape is {np.shape(self.weights)}. "
                "Call a batch of metrics from vmap under vmap too."
            )
        x = frames.matched(x, column_names(self), name)
        if arrays.has_no_rows(x):
            return np.zeros((0, self.weights.shape[1]), self.weights.dtype)
        if sparse.is_sparse(x) and takes_sparse(self):
            return _embed_sparse(self, sparse.rows(x, name), name)
        rows, single = as_rows(arrays.numbers(x, name), self.input_shape, name)
        if (size := len(rows) * self.weights.shape[1] * self.weights.dtype.itemsize) > _UNCHECKED_BYTES:
            job = f"Embedding {len(rows)} rows in {self.weights.shape[1]} columns"
            require_memory(
                size / (1 if (on := row_sharding(rows)) is None else on.num_devices), job, "Embed them in batches."
            )
        z = embed(self._queries, rows)
        return z[0] if single else z

    @functools.cached_property
    def _sparse_map(self) -> SparseMap:
        """Making it reads all the weights, which a few rows need not."""
        with jax.ensure_compile_time_eval():
            return SparseMap.of(*_without_shift(self.features), self.weights)

    def _apply(self, x: Array) -> Array:
        x = x if self.input_shape is None or x.shape[1:] == self.input_shape else x.reshape(-1, *self.input_shape)
        features = maps.apply(self.features, x)
        if features.shape[1] != len(self.weights):
            raise ValueError(f"The features have {features.shape[1]} columns but weights has {len(self.weights)} rows.")
        return dot(features, self.weights)

    def _parts(self) -> tuple[Features, ...]:
        return (self.features,)

    def distance(self, a: Rows, b: Rows) -> Array:
        """The distance from each `a[i]` to `b[i]`. Either side may be a single example."""
        za, zb = self._embed(a, "a"), self.documents._embed(b, "b")
        return row_by_row(_distances, za, zb)

    def pairwise(self, a: Rows, b: Rows | None = None) -> Array:
        """The matrix of distances from every row of `a` to every row of `b`, or of `a`."""
        return table_of(_distances_to, *self._both(a, b))

    def kernel(self, a: Rows, b: Rows | None = None) -> Array:
        """The induced kernel ⟨Ta, Tb⟩: the Gram matrix of the embeddings."""
        return table_of(_products_with, *self._both(a, b), least=256)

    def _both(self, a: Rows, b: Rows | None) -> tuple[AnyArray, AnyArray]:
        za = gather_shards(self._embed(a, "a"))
        zb = (
            za
            if b is None and self._documents is None
            else gather_shards(self.documents._embed(a if b is None else b, "b"))
        )
        za, zb = (z.reshape(-1, z.shape[-1]) for z in (za, zb))
        require_matrix_room(za, zb)
        return za, zb

    def same(self, a: Rows, b: Rows) -> Array:
        """Whether each pair is closer than `threshold`."""
        return as_jax(to_host(self.distance(a, b)) < to_host(self.threshold))

    def with_threshold(self, threshold: ArrayLike) -> "Metric":
        """The same metric with another threshold, such as one from `evaluate.calibrate_threshold`."""
        threshold = settings.number_or_nan(threshold, "threshold", self.weights.dtype, zero_ok=True)
        documents = self._documents and self._documents.with_threshold(threshold)
        return dataclasses.replace(self, threshold=threshold, _documents=documents)

    def normalized(self) -> "Metric":
        """The metric whose embeddings are this one's at unit length, so that d² = 2 - 2 cosine.

        Returns:
            A metric with threshold 1, which is an angle of 60°.

        Examples:
            >>> Metric.linear(np.eye(2)).normalized()([0.0, 7.0]).tolist()
            [0.0, 1.0]
        """
        identity = np.eye(self.weights.shape[1], dtype=self.weights.dtype)
        documents = self._documents and self._documents.normalized()
        features = chain(self._queries, Normalize())
        return Metric(
            features, to_device(identity), 1.0, self.input_shape, _documents=documents, _columns=column_names(self)
        )

    def blend(self, other: "Metric", share: ArrayLike) -> "Metric":
        """The metric with d² = (1 - share) d₁² + share d₂²: the two embeddings side by side.

        Args:
            other: The second metric must take the same inputs. Normalise both first unless their scales are alike.
            share: This is the weight of `other`, from 0 to 1.

        Returns:
            A metric whose threshold is blended in the same way.

        Examples:
            >>> Metric.linear([[1.0]]).blend(Metric.linear([[7.0]]), 0.5).distance([0.0], [1.0]).round(3).item()
            5.0
        """
        if not isinstance(other, Metric):
            raise TypeError(f"other must be a metric, such as fit.metric; got {type(other).__name__}.")
        shapes = [shape for shape in (self.input_shape, other.input_shape) if shape is not None]
        if len({math.prod(shape) for shape in shapes}) > 1:
            raise ValueError(f"The metrics take different inputs, of shapes {shapes[0]} and {shapes[1]}.")
        names = column_names(self) or column_names(other)
        if frames.places(column_names(other), names, "other", "this metric") is not None:
            raise ValueError("The metrics were fitted on frames whose columns are in different orders. Use one order.")
        share = settings.number_or_nan(share, "share", self.weights.dtype, zero_ok=True)
        share = settings.nan_unless(
            settings.require(share <= 1, f"share must lie between 0 and 1, got {share}."), share
        )
        widths = self.weights.shape[1], other.weights.shape[1]
        weights, threshold = _blended(share, self.threshold, other.threshold, widths)
        shape = max(shapes, key=len, default=None)
        documents = (self._documents or other._documents) and self.documents.blend(other.documents, share)
        features = SideBySide((self._queries, other._queries))
        return Metric(features, weights, threshold, shape, _documents=documents, _columns=names)

    def affine(self) -> tuple[np.ndarray, np.ndarray]:
        """A linear metric as plain arrays, for serving without JAX.

        Like a call of the metric, it embeds queries. For the other side, use `documents.affine()`.

        Returns:
            `matrix` and `offset`, such that the embedding of flat rows is `x @ matrix + offset`. They are
            float64, so that a large offset in the inputs keeps its digits.

        Examples:
            >>> matrix, offset = Metric.linear(2 * np.eye(1)).affine()
            >>> matrix.item(), offset.item()
            (2.0, 0.0)
        """
        if under_transform(self):
            raise ValueError(
                "affine returns NumPy arrays, so it cannot run under jit, vmap or grad. "
                "Return the metric, and call affine outside."
            )
        if not is_linear_map(self):
            raise ValueError(
                f"affine needs a linear metric, and this one's features are {_path(self)}. "
                "Fit without a kernel or an encoder or, with adapt, pass linear=True."
            )
        matrix, offset = in_float64(_linear_part, arrays.cast_floats(self, np.float64))
        return np.array(matrix, np.float64), np.array(offset, np.float64)

    def matrix(self) -> Array:
        """The Mahalanobis matrix M, so that the squared distance is (a - b)ᵀ M (a - b).

        For a linear metric, a and b are raw inputs. Otherwise they are the output of the last
        nonlinear map: an encoder's features, or a kernel's columns.
        """
        require_one_side(self, "matrix")
        factor = _linear_part(self)[0]
        size = len(factor) ** 2 * factor.dtype.itemsize
        require_memory(size, f"A {len(factor)} × {len(factor)} matrix", "Call the metric for embeddings instead.")
        return as_jax(_products(factor, factor))

    def spectrum(self) -> Spectrum:
        """The spectrum of T in the space where it was learned: scaled inputs, or the kernel's space.

        After `normalized`, T is the map before the scaling to unit length. A `blend` has one only if both parts are
        linear. It is then on the scaled inputs if they share their scaling, and otherwise on the raw ones.
        """
        require_one_side(self, "spectrum")
        if (inner := _before_normalizing(self)) is not None:
            return inner.spectrum()
        return spectrum_of(*_operator(self, "spectrum"))

    def truncate(self, rank: int) -> "Metric":
        """Keep only the `rank` largest singular values of `spectrum`. A normalised metric stays normalised."""
        if settings.count(rank, "rank") > self.weights.shape[1]:
            raise ValueError(f"rank is {rank}, but the metric has only {self.weights.shape[1]} dimensions.")
        if self._documents is not None:
            raise ValueError("Queries and documents must be shortened together: pass rank= to adapt instead.")
        if (inner := _before_normalizing(self)) is not None:
            cut = inner.truncate(rank).normalized()
            return dataclasses.replace(
                cut, threshold=self.threshold, input_shape=self.input_shape, _columns=column_names(self)
            )
        features, operator = _operator(self, "truncate")
        if not under_transform(self) and rank < min(operator.shape):
            values = np.asarray(spectrum_of(features, operator).singular_values)
            if values[rank] > (1 - 1e-5) * values[0]:
                warn(f"The metric weighs over {rank} directions alike, so which to keep is arbitrary. {_BY_PCA}")
        directions = leading_directions(features, operator, rank)
        return dataclasses.replace(self, weights=as_jax(_products(self.weights, directions.T)))

    def __repr__(self) -> str:
        return describe("Metric", features=_path(self), weights=self.weights, threshold=self.threshold)


def column_names(metric: object) -> frames.Names | None:
    """The names by which a metric, or the one that it is built on, finds a frame's columns."""
    return metric._columns or column_names(metric.features) if isinstance(metric, Metric) else None


def require_one_side(metric: object, name: str) -> None:
    if isinstance(metric, Metric) and metric._documents is not None:
        raise ValueError(
            f"{name} needs one map, and this metric has one for queries and another for documents. "
            "Pick one: Metric(metric.features, metric.weights) embeds queries, and metric.documents embeds documents."
        )


def _before_normalizing(metric: Metric) -> Metric | None:
    """The metric that `normalized` was called on, if it made this one."""
    match maps.stages(metric.features):
        case (*front, Metric() as inner, Normalize()) if len(metric.weights) == metric.weights.shape[1]:
            return dataclasses.replace(inner, features=chain(*front, inner.features)) if front else inner
    return None


def _operator(metric: Metric, caller: str) -> tuple[Features, AnyArray]:
    """The feature map, and the matrix that acts on it. A blend's own matrix only weighs its parts."""
    last = maps.stages(metric.features)[-1:]
    if not last or not isinstance(last[0], SideBySide):
        return metric.features, metric.weights
    if not is_linear_map(metric):
        raise ValueError(f"{caller} needs one operator, and a blend has one only if both parts are linear. {_BY_PCA}")
    factor = _linear_part(metric)[0]
    ends = [maps.stages(getattr(part, "features", part))[-1:] for part in last[0].maps]
    scales = [end[0].scale for end in ends if end and isinstance(end[0], Standardize)]
    if len(scales) == len(ends) and all(scale.shape == factor.shape[:1] for scale in scales):
        factor = _on_shared_scale(factor, scales)
    return Chain(()), factor


@jit()
def _on_shared_scale(factor: Array, scales: list[Array]) -> Array:
    return factor / jnp.where((jnp.stack(scales) == scales[0]).all(), nonzero(scales[0]), 1)[:, None]


def require_matrix_room(za: AnyArray, zb: AnyArray) -> None:
    size = 2 * len(za) * len(zb) * za.dtype.itemsize
    require_memory(size, f"A {len(za)} × {len(zb)} matrix", "The functions in jaxml.evaluate work in blocks.")


def _path(feature_map: Features) -> str:
    if isinstance(feature_map, Metric | Chain):
        names = [_path(stage) for stage in feature_map._parts() if not isinstance(stage, Shift)]
        return " → ".join(names) or "identity"
    if isinstance(feature_map, SideBySide):
        return f"({' | '.join(map(_path, feature_map.maps))})"
    if isinstance(feature_map, KernelColumns):
        return f"{feature_map.kernel.name} on {feature_map.anchors.shape[-2]} anchors"
    return feature_map.name if isinstance(feature_map, Function) else type(feature_map).__name__.lower()


def as_rows(x: AnyArray, shape: tuple[int, ...] | None, name: str) -> tuple[AnyArray, bool]:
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


def _without_shift(feature_map: Features) -> tuple[Shift | None, Features]:
    """The Shift that `feature_map` starts with, if any, and the rest of it."""
    if isinstance(feature_map, Shift):
        return feature_map, Chain(())
    if isinstance(feature_map, Metric):
        shift, rest = _without_shift(feature_map.features)
        return shift, dataclasses.replace(feature_map, features=rest)
    if isinstance(feature_map, Chain) and feature_map.stages:
        shift, rest = _without_shift(feature_map.stages[0])
        return shift, chain(rest, *feature_map.stages[1:])
    if isinstance(feature_map, SideBySide):
        shifts, rests = zip(*map(_without_shift, feature_map.maps), strict=True)
        if common := next(filter(None, shifts), None):
            gaps = (Shift.by((0 if own is None else own.offset) - common.offset) for own in shifts)
            return common, SideBySide(tuple(map(chain, gaps, rests)))
    return None, feature_map


def _with_padded_anchors(metric: Features) -> Features:
    """Pad the anchors at weight 0, so that exact kernel metrics of similar size share one compilation."""
    before, columns = maps.around_kernel(getattr(metric, "features", Chain(())))
    if not isinstance(metric, Metric) or columns is None:
        return metric
    if not isinstance(columns.kernel, BuiltInKernel) or not is_readable(metric):
        return metric
    size = padded_size(len(anchors := columns.anchors))
    if size * (anchors.shape[1] + metric.weights.shape[1]) > _PADDED_NUMBERS:
        return metric
    after = pad_zeros(maps.stages(metric.features)[len(before.stages) + 1 :], size)
    padded = chain(before, dataclasses.replace(columns, anchors=pad_rows(anchors, size)), *after)
    return Metric(padded, pad_zeros(metric.weights, size))


def embed(feature_map: Features, x: AnyArray, progress: bool | None = False) -> AnyArray:
    """Apply any feature map to checked rows, in blocks. Rows on the host give a result there."""
    dtype = arrays.float_type(x)
    if isinstance(feature_map, Metric) and x.dtype.kind in "biu":
        dtype = arrays.float_type(feature_map.weights)
    if isinstance(x, np.ndarray) and not is_traced(feature_map):
        shift, rest = _without_shift(feature_map)
        if shift is not None:
            x, feature_map = arrays.subtract_on_host(x, shift.offset, dtype), rest
    feature_map = _with_padded_anchors(feature_map)
    width = max([math.prod(x.shape[1:]), *(len(leaf) for leaf in jax.tree.leaves(feature_map) if np.ndim(leaf))])
    x = arrays.cast(x, dtype)

    def in_blocks(rows: AnyArray, progress: bool | None = False) -> Array:
        return map_rows(maps.apply, feature_map, rows, width=width, least=_LEAST_BLOCK, progress=progress)

    z = in_blocks(x, progress)
    if is_readable(x, z):
        warn_if_batch_matters(feature_map, in_blocks, x, z, block_rows(len(x), width, _LEAST_BLOCK))
    return z


def is_linear_map(feature_map: Features) -> bool:
    if isinstance(feature_map, Metric | Chain | SideBySide):
        return all(map(is_linear_map, feature_map._parts()))
    return isinstance(feature_map, Standardize | Shift)


def takes_sparse(feature_map: Features | None) -> bool:
    """Whether it is a metric that is linear, or that starts with such metrics."""
    if not isinstance(feature_map, Metric):
        return False
    return is_linear_map(feature_map) or all(map(takes_sparse, _first_maps(feature_map)))


def _first_maps(metric: Metric) -> tuple[Features, ...]:
    first = maps.stages(metric.features)[0]
    return first.maps if isinstance(first, SideBySide) else (first,)


def rows_for(features: Features | None, x: object, name: str = "x") -> Any:
    """Checked rows, which stay sparse if they are large and `features` can take them so."""
    x = frames.matched(x, column_names(features), name)
    return sparse.rows(x, name) if sparse.is_large(x) and takes_sparse(features) else arrays.rows(x, name)


def _embed_sparse(metric: Any, x: SparseRows, name: str) -> AnyArray:
    if isinstance(next(iter(maps.stages(metric.features)), None), Metric | SideBySide):
        parts = [_embed_sparse(first, x, name) for first in _first_maps(metric)]
        rest = Metric(chain(*maps.stages(metric.features)[1:]), metric.weights)
        return embed(rest, joined([part.T for part in parts]).T)
    if x.shape[1] != len(metric.weights):
        raise ValueError(f"{name} has {x.shape[1]} features but the metric takes {len(metric.weights)}.")
    dtype, rank = arrays.float_type(metric.weights if x.dtype.kind in "biu" else x), metric.weights.shape[1]
    require_memory(2 * len(x) * rank * dtype.itemsize, f"Embedding {len(x)} rows in {rank} columns", "Use batches.")
    if is_traced(metric, x):
        return SparseMap.of(None, metric.features, metric.weights)(x, dtype)
    return metric._sparse_map(x, dtype)


@jit()
def _linear_part(metric: Metric) -> tuple[Array, Array]:
    """The matrix and the offset that follow the metric's last nonlinear map."""
    factor, offset = jnp.asarray(metric.weights), jnp.zeros(metric.weights.shape[1], metric.weights.dtype)
    for stage in reversed(maps.stages(metric.features)):
        if isinstance(stage, Standardize):
            factor = factor * stage.scale[:, None]
            offset = offset - dot(stage.mean, factor)
        elif isinstance(stage, Shift):
            offset = offset - dot(stage.high + stage.low, factor)
        elif isinstance(stage, Metric) or (isinstance(stage, SideBySide) and is_linear_map(stage)):
            inner, shifts = zip(*map(_linear_part, getattr(stage, "maps", [stage])), strict=True)
            factor, offset = dot(jnp.hstack(inner), factor), offset + dot(jnp.hstack(shifts), factor)
        if not is_linear_map(stage):
            break
    return factor, offset


@jit("widths")
def _blended(share: Array, first: Array, second: Array, widths: tuple[int, int]) -> tuple[Array, Array]:
    """A blend's matrix and its threshold, from the thresholds and widths of its parts."""
    shares = jnp.concatenate([jnp.full(widths[0], 1 - share), jnp.full(widths[1], share)])
    return jnp.diag(safe_sqrt(shares)), safe_sqrt((1 - share) * first**2 + share * second**2)


def row_by_row(function: Callable[..., Array], *sides: AnyArray) -> Array:
    """`function(None, *sides)` on embeddings that go together row by row. A side may be a single one."""
    arrays.paired(sides[0], sides[1])
    if not all(side.size for side in sides):
        return jnp.zeros(0, sides[0].dtype)
    if len({side.shape for side in sides}) > 1 or sides[0].ndim == 1:
        count = max(len(side) if side.ndim == 2 else 1 for side in sides)
        rows = [side.reshape(-1, side.shape[-1]) for side in sides]
        found = row_by_row(function, *(each.repeat(count, axis=0) if len(each) < count else each for each in rows))
        return found if any(side.ndim == 2 for side in sides) else as_jax(to_host(found)[0])
    return as_jax(map_rows(function, None, *sides, width=sides[0].shape[1]))


def table_of(function: Callable[..., Array], za: AnyArray, zb: AnyArray, *by_row: AnyArray, least: int = 16) -> Array:
    """`function(zb, za, *by_row)`, with a row for each of `za` and a column for each of `zb`."""
    if not (len(za) and len(zb)):
        return jnp.zeros((len(za), len(zb)), za.dtype)
    table = map_rows(function, padded_batch(zb).x, za, *by_row, width=zb.size, least=least)
    return as_jax(trim(table, len(za), len(zb)))


def _distances(_: None, za: Array, zb: Array) -> Array:
    return safe_sqrt(((za - zb) ** 2).sum(axis=-1))


def _distances_to(gallery: Array, queries: Array) -> Array:
    return distances.euclidean(queries, gallery)


def _products_with(gallery: Array, queries: Array) -> Array:
    return dot(queries, gallery.T)


@jit()
def _products(a: Array, b: Array) -> Array:
    return dot(a, b.T)
