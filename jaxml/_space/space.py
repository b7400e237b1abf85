"""A training set in Euclidean coordinates."""

import dataclasses
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpy.typing import DTypeLike

from jaxml._inputs import arrays, frames, labels, settings
from jaxml._inputs.sparse import SparseRows
from jaxml._model.features import Chain, KernelColumns, chain, stages
from jaxml._model.metric import Metric, as_rows, embed
from jaxml._model.result import Fit
from jaxml._runtime.blocks import map_rows
from jaxml._runtime.jit import jit
from jaxml._runtime.limits import require_memory
from jaxml._runtime.numerics import dot
from jaxml._runtime.padding import pad_rows, pad_zeros, trim
from jaxml._runtime.placement import gather_shards, row_sharding, take_rows
from jaxml._runtime.pytree import describe, pytree, static
from jaxml._runtime.status import Status, status_where
from jaxml._runtime.tracing import as_jax, is_finite, to_device, to_host
from jaxml._runtime.types import AnyArray, Scalar
from jaxml._space import bases, samples
from jaxml._space import coordinates as _coordinates
from jaxml._space.anchors import NOMINAL_LAM
from jaxml._space.coordinates import Coordinates
from jaxml._space.examples import Examples
from jaxml._space.frame import Frame, frame_of
from jaxml.typing import Features, Rows

T = TypeVar("T")

# A metric counts as collapsed if all its embeddings lie within this share of a given threshold.
LEAST_EXTENT = 0.03


def _coordinates_at(coordinates: Coordinates, index: Array) -> AnyArray:
    return coordinates.at(index)


def _embeddings_at(shared: tuple[Coordinates, Array], index: Array) -> AnyArray:
    return shared[0].embed(shared[1], index)


@jit()
def _model(coordinates: Coordinates, operator: Array, index: Array) -> tuple[Features, AnyArray, AnyArray]:
    return *coordinates.model(operator), coordinates.embed(operator, index)


@pytree
class Space:
    """A checked training set in Euclidean coordinates, as `learn.space` makes it. It is a pytree.

    Linear, exact kernel and anchored spaces look alike: an operator of shape (dimension, rank) acts on
    `coordinates()`. Rows of weight 0 are left out, unless the weights are traced or the rows sharded.
    """

    _rows: int = static()
    _coordinates: Coordinates
    """These and the next three are padded to a size that other sets share."""
    _codes: AnyArray | None
    _weights: AnyArray
    _targets: AnyArray | None
    _num_classes: int | None = static()
    _weighted: bool = static()
    _frame: Frame
    _raw: tuple[AnyArray, AnyArray]
    """Some row numbers, and those rows as they were given, for a warm start from another metric."""

    def __len__(self) -> int:
        return self._rows

    @property
    def dimension(self) -> int:
        """The columns of a linear space, the anchors of an anchored one, or the rows of an exact one."""
        return self._coordinates.dimension if self._coordinates.jitter is None else self._rows

    @property
    def dtype(self) -> np.dtype:
        """The float type of the coordinates."""
        return self._weights.dtype

    @property
    def codes(self) -> Array | None:
        """Each row's class as an integer from 0, in the sorted order of the labels. None without labels."""
        return None if self._codes is None else self._unpadded(self._codes)

    @property
    def num_classes(self) -> int:
        """How many classes the codes run over."""
        if self._codes is None:
            raise ValueError("This space has no classes: pass y to learn.space.")
        return labels.known_count(self._num_classes)

    @property
    def targets(self) -> Array | None:
        """The matrix of real targets, if there is one."""
        return None if self._targets is None else self._unpadded(self._targets)

    @property
    def weights(self) -> Array:
        """Each row's weight. The positive ones have mean 1."""
        return self._unpadded(self._weights)

    def coordinates(self, rows: Rows | None = None) -> Array:
        """The training rows, or any other raw `rows`, as an array with `dimension` columns.

        Only a linear space is centred. In a kernel's space, other rows are projected on the span of the training rows
        or anchors, so that `coordinates(rows) @ operator` is `metric(operator)(rows)`.
        """
        if rows is not None:
            return self._coordinates_of(rows)
        size = 2 * self._rows * self.dimension * self.dtype.itemsize
        require_memory(size, f"Holding {self._rows} × {self.dimension} coordinates", "Pass fewer anchors=.")
        return as_jax(self.coordinates_at(np.arange(self._rows)))

    def sample(self, size: int) -> AnyArray:
        """The numbers of at most `size` scattered training rows of positive weight, the same at every call."""
        return samples.scattered(self._rows, size, trim(self._weights, self._rows) if self._weighted else None)

    def coordinates_at(self, index: AnyArray) -> AnyArray:
        """The coordinates of the training rows with these numbers. They are a NumPy array where that is cheaper."""
        found = map_rows(_coordinates_at, self._coordinates, index, width=self._coordinates.dimension, least=512)
        return trim(found, len(index), self.dimension)

    def embed(self, operator: AnyArray, index: AnyArray) -> AnyArray:
        """`coordinates_at(index) @ operator`, without holding those coordinates."""
        shared = self._coordinates, self._padded(operator)
        return map_rows(_embeddings_at, shared, index, width=self._coordinates.dimension, least=512)

    def pad(self, tree: T) -> T:
        """Arrays with an entry for each training row, filled with zeros to a length that other spaces share.

        An `Objective` that holds such arrays then compiles once for data sets of about one size.
        """
        return pad_zeros(tree, len(self._weights))

    def metric(self, operator: ArrayLike, threshold: ArrayLike | None = None) -> Metric:
        """Build the saveable metric that embeds raw rows as their coordinates times `operator`.

        Args:
            operator: The learned matrix has shape (dimension, rank).
            threshold: Pairs closer than this count as the same. The default is halfway between the RMS distances within
                and across classes, or 1 without labels.

        Returns:
            A `Metric`, with the scaling, kernel and anchors inside it.
        """
        return self._frame.metric(*self._model(self._admit(operator, "operator")), self._threshold(threshold))

    def fit(
        self,
        operator: ArrayLike,
        objective: ArrayLike,
        converged: ArrayLike = True,
        *,
        status: Status | AnyArray = Status.CONVERGED,
        lam: ArrayLike | None = None,
        history: ArrayLike | None = None,
        steps: ArrayLike | None = None,
        threshold: ArrayLike | None = None,
    ) -> Fit:
        """Wrap `metric(operator)` in a `Fit`, the result that every learner returns.

        Args:
            operator: The learned matrix has shape (dimension, rank).
            objective: Pass the value of your method's objective at `operator`.
            converged: Pass False if your solver ran out of steps.
            status: Pass a member of `jaxml.Status` if your solver ended for any other reason.
            lam: The result reports this as its regularisation strength.
            history: Pass the objective's values during training.
            steps: Pass the number of steps that your solver took.
            threshold: This sets the metric's threshold, with the same default as in `metric`.

        Returns:
            A `Fit`, whose status also reports a collapsed metric and, under `jit`, bad input.
        """
        operator = self._admit(operator, "operator")
        status = status_where(_array(converged, bool), status, Status.OUT_OF_STEPS)
        status = status_where(is_finite(operator), status, Status.SINGULAR)
        return self._result(operator, objective, status, lam, history, steps, threshold)

    def __repr__(self) -> str:
        return describe("Space", rows=self._rows, dimension=self.dimension)

    def _coordinates_of(self, rows: Rows) -> Array:
        if not is_linear(self):
            return self.metric(np.eye(self.dimension, dtype=self.dtype), 1.0)(rows)
        batch, single = as_rows(
            arrays.numbers(frames.matched(rows, self._frame.names, "rows"), "rows"), self._frame.input_shape, "rows"
        )
        scaler = _coordinates.model_of(self._coordinates.without_rows(), np.zeros((self.dimension, 0), self.dtype))[0]
        found = embed(chain(self._frame.front, scaler), batch)
        return as_jax(found[0] if single else found)

    def _unpadded(self, rows: AnyArray) -> Array:
        return as_jax(to_device(trim(rows, self._rows)))

    def _threshold(self, given: ArrayLike | None) -> AnyArray | None:
        return None if given is None else settings.number_or_nan(given, "threshold", self.dtype, zero_ok=True)

    def _admit(self, given: object, name: str) -> AnyArray:
        operator = arrays.cast(arrays.numbers(given, name), self.dtype)
        if operator.ndim != 2 or len(operator) != self.dimension:
            raise ValueError(f"{name} must have shape ({self.dimension}, rank), got {operator.shape}.")
        return operator

    def _padded(self, operator: AnyArray) -> AnyArray:
        return pad_zeros(operator, self._coordinates.dimension)

    def _model(self, operator: AnyArray) -> tuple[Features, AnyArray, AnyArray]:
        """The feature map, the matrix, and the embeddings that the frame asks for."""
        features, weights, z = _model(self._coordinates, self._padded(operator), self._frame.index)
        if is_linear(self):
            return features, weights, z
        *before, columns = stages(features)
        assert isinstance(columns, KernelColumns)
        columns = dataclasses.replace(columns, anchors=trim(columns.anchors, self.dimension))
        return Chain((*before, columns)), trim(weights, self.dimension), z

    def _result(
        self, operator: AnyArray, objective: ArrayLike, status: Status | AnyArray, lam: ArrayLike | None,
        history: ArrayLike | None, steps: ArrayLike | None, threshold: ArrayLike | None,
    ) -> Fit:  # fmt: skip
        threshold = self._threshold(threshold)
        return self._frame.fit(
            *self._model(operator),
            _array(objective, self.dtype),
            status,
            lam=None if lam is None else _array(lam, self.dtype),
            history=None if history is None else _array(history, self.dtype),
            steps=None if steps is None else _array(steps, np.int32),
            threshold=threshold,
            least_extent=0.0 if threshold is None else LEAST_EXTENT * threshold,
            cure="" if lam is None else "lower lam",
        )


def _array(value: ArrayLike, dtype: DTypeLike) -> AnyArray:
    value = to_host(value)
    on_host = not any(isinstance(leaf, Array) for leaf in jax.tree.leaves(value))
    return np.asarray(value, dtype) if on_host else jnp.asarray(value, np.dtype(dtype))


def space_of(
    examples: Examples, targets: AnyArray | None = None, lam: Scalar = NOMINAL_LAM, may_be_exact: bool = True
) -> Space:
    """The space of checked examples, with the arguments of `basis_of`. It holds no view of the user's arrays."""
    if examples.kernel is None:  # Two copies of the rows, and several of the samples that find a start.
        d, way_out = examples.x.shape[1], "Reduce the columns, or use rvml.fit or a stream."
        n = examples.rows // (1 if (sharding := row_sharding(examples.x)) is None else sharding.num_devices)
        require_memory((2 * n + 7 * min(n, 512)) * d * examples.dtype.itemsize, f"A space of {n} × {d}", way_out)
    examples = bases.with_width(examples)
    coordinates = bases.coordinates_of(examples, bases.basis_of(examples, lam, may_be_exact))
    weights = np.ones(examples.rows, examples.dtype) if examples.weights is None else examples.weights
    targets = None if targets is None else to_device(pad_rows(gather_shards(targets), len(weights)))
    index = samples.scattered(len(weights), max(samples.SAMPLE_ROWS, 2 * coordinates.dimension), examples.weights)
    given = index if examples.kept is None else take_rows(examples.kept, index)
    raw = examples.raw[given].in_jax() if isinstance(examples.raw, SparseRows) else take_rows(examples.raw, given)
    return Space(
        examples.rows, coordinates, gather_shards(examples.codes), weights, targets, examples.num_classes,
        examples.weighted, frame_of(examples), (index, raw),
    )  # fmt: skip


class Sampled(NamedTuple):
    """A sample of a space's rows, as a core takes it. Spaces of about one size give it one shape."""

    coordinates: Coordinates
    numbers: AnyArray
    weights: AnyArray

    def rows(self) -> Array:
        return jnp.asarray(self.coordinates.at(self.numbers))

    def centred(self) -> Array:
        """Rows such that `rows.T @ rows` is the sample's weighted covariance."""
        rows, shares = self.rows(), self.weights / self.weights.sum()
        return (rows - dot(shares, rows)) * jnp.sqrt(shares + 1e-30)[:, None]


def sampled(space: Space, size: int) -> Sampled:
    return Sampled(space._coordinates, *samples.draw(len(space._weights), size, space._weights, space.dtype))


def with_same_pairs(space: Space) -> Space:
    """For a method that needs labels, and two rows that share one."""
    if space._codes is None:
        raise ValueError(labels.MISSING)
    labels.require_same_pairs(trim(space._codes, len(space)))
    return space


def at_unit_diameter(space: Space) -> Space:
    """The space scaled so that no two points, except outliers, are more than 1 apart."""
    sample = samples.Sample(*sampled(space, 512)[1:])
    return dataclasses.replace(
        space, _coordinates=_coordinates.to_unit_diameter(space._coordinates, space._weights, sample)
    )


def for_new_rows(space: Space, metric: Metric) -> tuple[Chain, Coordinates]:
    """What takes a later batch to coordinates: the map on raw rows, and coordinates that hold no rows yet.

    `metric` is one of this space. Its anchors have no padding, and sharing them takes no room.
    """
    basis, last = space._coordinates.basis, stages(metric.features)[-1]
    if basis.columns is not None and isinstance(last, KernelColumns):
        columns = dataclasses.replace(basis.columns, kernel=last.kernel, anchors=last.anchors)
        basis = dataclasses.replace(basis, columns=columns)
    front = Chain(stages(metric.features)[: len(space._frame.front.stages)])
    return front, dataclasses.replace(space._coordinates.without_rows(), basis=basis, jitter=None, cached=False)


def is_linear(space: Space) -> bool:
    """Whether the coordinates are the user's columns, and not a kernel's."""
    return space._coordinates.basis.columns is None
