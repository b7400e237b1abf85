"""A checked training set, and the one owner of its feature space: where every `fit` starts."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import TypedDict

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxml._inputs import arrays, frames, labels, settings
from jaxml._inputs.sparse import SparseRows
from jaxml._model import kernel as _kernel
from jaxml._model.features import Chain, Shift, Standardize, as_feature_map, chain
from jaxml._model.metric import Metric, column_names, embed, require_one_side, rows_for
from jaxml._pairs.classes import ClassIndex
from jaxml._ridge.systems import narrowed
from jaxml._runtime.limits import memory_limit, require_memory
from jaxml._runtime.padding import pad_rows, pad_weights, size_for
from jaxml._runtime.placement import differentiable_on_mesh, gather_shards, place, row_sharding, take_rows
from jaxml._runtime.tracing import is_traced, namespace, to_device, to_host, upper_bound
from jaxml._runtime.types import AnyArray, Flag, Scalar
from jaxml._space import anchors as _anchors
from jaxml._space import coordinates as _coordinates
from jaxml._space import samples, weightless
from jaxml._space.coordinates import Basis, Coordinates
from jaxml._space.frame import Frame
from jaxml._space.scaling import Scaling
from jaxml._space.thresholds import Compared
from jaxml.typing import Anchors, Features, Kernel, Label, Labels, Numbers, Rows

SAMPLE_ROWS = samples.SAMPLE_ROWS
_FRAME_ROWS = 256


class SpaceOptions(TypedDict, total=False):
    """The arguments of `learn.space` that say nothing of single rows, and so serve labels and tuples alike."""

    kernel: Kernel | None
    anchors: Anchors | None
    standardize: bool | str
    features: Features | None
    progress: bool | None


@dataclasses.dataclass(frozen=True)
class Examples:
    """Each step toward coordinates is taken once, when it is first needed: scaler, kernel, basis, coordinates."""

    x: AnyArray
    """A float matrix, after `front`."""
    labels: labels.Encoded | None
    weights: AnyArray | None
    """None, or weights that sum to `count`. Only traced or sharded rows of weight 0 remain: see `weightless`."""
    given_kernel: _kernel.Kernel | None
    anchors: Anchors | None
    key: Array | None
    progress: bool | None
    front: Chain
    """The user's feature map, or the removal of a large offset."""
    scaling: Scaling
    raw: AnyArray | SparseRows
    """The rows as they were given."""
    kept: np.ndarray | None
    """The rows left after dropping those of weight 0, or None for all."""
    valid: Flag
    lam: Scalar = _anchors.NOMINAL_LAM
    """The strength of regularisation, for `anchors="auto"`."""
    exact_ok: bool = True
    names: frames.Names | None = None
    """The names of the raw columns."""
    compared: Compared | None = None
    """For rows that come from tuples, the pairs that set a threshold."""

    @property
    def codes(self) -> AnyArray | None:
        return None if self.labels is None else self.labels.codes

    @property
    def num_classes(self) -> int:
        assert self.labels is not None
        return labels.known_count(self.labels)

    @property
    def count(self) -> Scalar:
        return len(self.x) if self.weights is None else (self.weights > 0).sum()

    @property
    def traced_weights(self) -> bool:
        """Whether a derivative may be taken in the weights, and so at a weight of 0."""
        return is_traced(self.weights)

    @property
    def standardize(self) -> bool | str:
        return self.scaling.standardize

    @property
    def scaler(self) -> Standardize | Chain:
        return self.scaling.scaler

    def regularized(self, lam: Scalar) -> "Examples":
        return dataclasses.replace(self, lam=lam)

    def with_kernel(self, kernel: _kernel.Kernel | None) -> "Examples":
        """The same kind of kernel at a given width."""
        return dataclasses.replace(self, given_kernel=kernel)

    def aligned(self, rows: AnyArray, name: str) -> AnyArray:
        """An array with an entry for each row that was given, less those that were dropped."""
        arrays.same_length(self.raw, "x", rows, name)
        return rows if self.kept is None else take_rows(rows, self.kept)

    def admit(self, x: object, name: str) -> AnyArray:
        """More raw rows, such as anchors or a later batch, checked and passed through `front`."""
        x = frames.matched(x, self.names, name)
        if isinstance(rows := rows_for(first := next(iter(self.front.stages), None), x, name), SparseRows):
            assert isinstance(first, Metric)
            return admit(chain(*self.front.stages[1:]), z := first._embed(rows, name), name, z.shape[1:], self.x.dtype)
        return admit(self.front, rows, name, self.raw.shape[1:], self.x.dtype)

    def sample(self, size: int = SAMPLE_ROWS, paired: bool = False) -> AnyArray:
        """The numbers of at most `size` rows. If `paired`, they hold same and different pairs."""
        index = samples.scattered(len(self.x), size, self.weights)
        if not paired or self.labels is None or len(self.x) <= size:
            return index
        if is_traced(self.weights, self.codes):
            weights = pad_weights(self.weights, len(self.x), len(self.x), self.x.dtype)
            return samples.with_traced_pairs(index, ClassIndex.of(gather_shards(self.labels.codes)), weights > 0)
        return samples.with_pairs(np.asarray(index), np.asarray(gather_shards(self.codes)), self.weights)

    def take(self, index: AnyArray) -> tuple[AnyArray, AnyArray | None, AnyArray]:
        """Those rows, their codes, and weights that sum to their count."""
        x, codes, weights = take_rows((self.x, self.codes, self.weights), index)
        return x, codes, np.ones(len(x), x.dtype) if weights is None else arrays.normalized(weights)

    def padded(self, index: AnyArray | None = None, cubic: bool = False) -> tuple[AnyArray, AnyArray | None, AnyArray]:
        """All rows or some, in one place, with their codes and weights, at a size that other sets share."""
        x, codes, weights = gather_shards((self.x, self.codes, self.weights)) if index is None else self.take(index)
        # A kernel of the user's might take its width from all the rows it sees.
        own_kernel = self.given_kernel is not None and not isinstance(self.given_kernel, _kernel.BuiltInKernel)
        size = len(x) if cubic and own_kernel else size_for(x, codes, weights, cubic=cubic)
        return *pad_rows((x, codes), size), pad_weights(weights, len(x), size, x.dtype)

    @functools.cached_property
    def kernel(self) -> _kernel.Kernel | None:
        """With a width from the data if it had none. All pairs take quadratic time, so with anchors a sample serves."""
        return self.kernel_from(None if self.anchors is None else self.sample())

    def kernel_from(self, index: AnyArray | None) -> _kernel.Kernel | None:
        if not _kernel.lacks_width(self.given_kernel):
            return self.given_kernel
        x, _, weights = self.padded(index)
        return to_host(_kernel.with_width(self.given_kernel, self.scaler, x, weights))

    def at_widths(self, factors: Iterable[float], index: AnyArray | None = None) -> Sequence[_kernel.Kernel | None]:
        """A search's candidates. A kernel with no `gamma` gets that of the rows `index`, times each factor."""
        kernel = self.kernel_from(index)
        if isinstance(kernel, _kernel.BuiltInKernel) and _kernel.lacks_width(self.given_kernel):
            return [_kernel.at_width(kernel, kernel.parameters["gamma"] * factor) for factor in factors]
        return [kernel]

    def _require_room(self) -> None:
        """Check `anchors`, and refuse a kernel fit that is too large before any work is done."""
        if self.given_kernel is None and self.anchors is not None:
            raise ValueError("anchors= needs kernel=: a linear fit has no Gram matrix to approximate.")
        if isinstance(self.anchors, str):
            settings.choice(self.anchors, "anchors", ("auto",))
        if self.given_kernel is None:
            return
        n, d = self.x.shape
        if self.anchors is None:
            way_out = 'Pass anchors=1000, or anchors="auto", for a low-rank kernel.'
            require_memory(_anchors.exact_bytes(n, self.x.dtype), f"An exact kernel fit on {n} rows", way_out)
        if not _kernel.is_named(self.given_kernel, _kernel.PRECOMPUTED):
            held = 5 * n if self.anchors is None else 7 * min(n, SAMPLE_ROWS)
            require_memory(held * d * self.x.dtype.itemsize, f"A kernel on {n} × {d}", "Reduce the columns first.")

    def _counted(self, positions: AnyArray) -> AnyArray:
        """The rows at these places among those of positive weight."""
        if is_traced(self.weights):
            return jnp.argsort(self.weights == 0, stable=True)[positions]
        return positions if self.weights is None else take_rows(np.flatnonzero(self.weights), positions)

    def _anchor_rows(self) -> AnyArray | None:
        n = upper_bound(self.count, len(self.x))
        if isinstance(self.anchors, str):
            key = settings.random_key(self.key, 'anchors="auto"')
            settings.require_eager('anchors="auto"', self.x, self.weights, self.kernel, self.scaler, key, self.lam)
            exact_ok = self.exact_ok and _anchors.exact_bytes(n, self.x.dtype) < memory_limit()
            most, random = int(_anchors.EXACT_SHARE * n) if exact_ok else n, settings.host_generator(key)

            def rows_at(positions: np.ndarray) -> AnyArray:
                return take_rows(self.x, self._counted(positions))

            assert self.kernel is not None
            index = _anchors.pivots(self.kernel, self.scaler, rows_at, n, random, float(self.lam), most, self.progress)
            return None if exact_ok and len(index) >= most else rows_at(index)
        if not hasattr(self.anchors, "__len__") or getattr(self.anchors, "ndim", 1) == 0:
            count, key = (
                min(settings.count(self.anchors, "anchors"), n),
                settings.random_key(self.key, "A count of anchors"),
            )
            _anchors.require_room_for(count, self.x.dtype)
            among = self.count if is_traced(self.weights) else np.int32(n)
            return take_rows(self.x, self._counted(_anchors.one_from_each(key, among, count)))
        if _kernel.is_named(self.kernel, _kernel.PRECOMPUTED):
            raise ValueError('With a precomputed kernel, anchors must be a count or "auto".')
        return self.admit(self.anchors, "anchors")

    @functools.cached_property
    def basis(self) -> Basis | None:
        """What takes a row to its coordinates, or None where the exact kernel is to be used."""
        if self.given_kernel is None:
            return Basis(self.scaler)
        if self.anchors is None or (rows := self._anchor_rows()) is None:
            return None
        _anchors.require_room_for(len(rows), rows.dtype)
        basis = _coordinates.whitened(
            Basis(self.scaler, _coordinates.columns_at(self.kernel, self.scaler, to_device(rows)))
        )
        assert basis.whitener is not None
        _coordinates.require_definite(self.kernel, basis.whitener)
        return basis

    def coordinates(self) -> tuple[Coordinates, AnyArray | None, AnyArray]:
        """The coordinates of the padded rows, with their codes and weights."""
        if self.basis is not None and row_sharding(self.x) is not None and not is_traced(self.x):
            codes, weights = gather_shards((self.codes, self.weights))
            return (
                _coordinates.in_basis(to_device(to_host(self.basis)), differentiable_on_mesh(self.x)),
                codes,
                pad_weights(weights, len(self.x), len(self.x), self.x.dtype),
            )
        x, codes, weights = self.padded(cubic=self.basis is None)
        if self.basis is not None:
            return _coordinates.in_basis(self.basis, x), codes, weights
        assert self.kernel is not None
        found = _coordinates.exact(self.kernel, self.scaler, x, weights > 0)
        _coordinates.require_definite(self.kernel, found.rows)
        return found, codes, weights

    @functools.cached_property
    def frame(self) -> Frame:
        if self.compared is not None:
            rows, same, weights = self.compared
            return Frame(self.front, self.raw.shape[1:], self.valid, rows, None, weights, self.names, same)
        index = self.sample(_FRAME_ROWS, paired=True)
        return Frame(self.front, self.raw.shape[1:], self.valid, index, *self.take(index)[1:], self.names)

    def embedded(self, features: Features, weights: AnyArray, narrow: bool = True) -> AnyArray:
        """The frame's rows, by the metric that is `features` on these checked rows, then `weights`."""
        # Distances need no more columns than there are features, however many classes there are.
        weights = narrowed(weights) if narrow and weights.shape[1] > _FRAME_ROWS else weights
        return embed(Metric(features, weights), take_rows(self.x, self.frame.index))


def admit(front: Chain, x: AnyArray, name: str, input_shape: tuple[int, ...], dtype: DTypeLike) -> AnyArray:
    arrays.same_layout(x, name, np.empty((0, *input_shape)), "the training data")
    if front.stages:
        x = embed(front, x if x.shape[1:] == input_shape else x.reshape(-1, *input_shape))
    return arrays.cast(arrays.flat(x), dtype)


def _check_gram(x: AnyArray, standardize: bool | str, features: Features | None) -> None:
    if standardize not in ("auto", False) or features is not None:
        raise ValueError("A precomputed kernel takes neither standardize=True nor features=: x is its Gram matrix.")
    if x.shape != (len(x), len(x)):
        raise ValueError(
            f"With a precomputed kernel, x must be the square Gram matrix of the rows, but it is {x.shape}."
        )
    corner = take_rows(x, index := samples.scattered(len(x), _FRAME_ROWS, None))[:, index]
    corner, xp = arrays.floats(corner), namespace(corner)
    settings.require(
        xp.abs(corner - corner.T).max() <= 1e-3 * xp.abs(corner).max(), "The precomputed kernel x is not symmetric."
    )
    settings.require(
        xp.abs(corner.diagonal()).max() >= 1e-2 * xp.abs(corner).max(),
        "x has a diagonal of 0, like a matrix of distances. A precomputed kernel holds similarities, "
        "such as exp(-gamma * distances**2).",
    )


def check(
    given: Rows,
    y: Labels | None = None,
    *,
    kernel: Kernel | None = None,
    anchors: Anchors | None = None,
    key: Array | None = None,
    standardize: bool | str = "auto",
    features: Features | None = None,
    sample_weight: Numbers | None = None,
    unlabeled: Label | None = None,
    num_classes: int | None = None,
    progress: bool | None = None,
    labelled: bool = True,
    exact_ok: bool = True,
    linear_in_weights: bool = False,
    names: frames.Names | None = None,
) -> Examples:
    """Check the arguments that all learners share.

    A learner that is `linear_in_weights` sees the rows of weight 0 while a derivative is taken in the weights.
    A caller that has turned a frame into an array passes the `names` of its columns.
    """
    settings.choice(standardize, "standardize", ("auto", True, False))
    raw = x = rows_for(features, given)
    if unlabeled is not None and labelled:
        arrays.same_length(x, "x", range(arrays.length(y)), "y")
    y, sample_weight = labels.labelled_only(y, sample_weight, unlabeled if labelled else None)
    encoded = labels.encode(y, x, num_classes=num_classes) if labelled else None
    front = Chain(())
    if features is not None:
        require_one_side(features, "features=")
        front = chain(as_feature_map(features))
        x = arrays.rows(features(x) if isinstance(features, Metric) else embed(front, x), "features(x)")
    dtype, kept = arrays.float_type(x), None
    weights, valid = arrays.sample_weights(sample_weight, x)
    if encoded is not None and unlabeled is None:
        valid &= labels.require_no_mark_in(encoded, weights)
    bound, valid_kernel = _kernel.bind(kernel, dtype)
    if _kernel.is_named(bound, _kernel.PRECOMPUTED):
        _check_gram(x, standardize, features)
        x = _kernel.numbered(arrays.cast(gather_shards(x), dtype))
    if is_traced(x):
        valid &= jnp.isfinite(x).all()
    traits, varied = _kernel.traits(bound), None if encoded is None else encoded.codes
    scaled = traits.standardized if standardize == "auto" else bool(standardize)
    if isinstance(weights, np.ndarray) and not weights.all() and row_sharding(x) is None:
        kept = np.flatnonzero(weights)
        x, weights = take_rows((x, weights), kept)
        encoded = encoded and encoded._replace(codes=take_rows(encoded.codes, kept))
        varied = None if encoded is None else encoded.codes
    noise = arrays.rounding_noise(x) if scaled else dtype.type(0)
    if (scaled or traits.centred) and (offset := arrays.large_offset(x)) is not None:
        front = chain(front, shift := Shift.by(offset))
        x = arrays.subtract_on_host(x, shift.offset, dtype)
    if weights is not None and (is_traced(weights) or not weights.all()):
        x, replaced = arrays.flat(arrays.cast(x, dtype)), weights == 0
        if linear_in_weights and is_traced(weights):
            wild = gather_shards(weightless.wild(x, weights, scaled, bound is not None and anchors is None))
            replaced = jnp.where(weightless.is_differentiated(weights) > 0, wild, replaced)
        x, weights = weightless.replace(x, weights, replaced)
        varied = None if varied is None else weightless.masked(varied, weights)
    if encoded is not None and varied is not None:
        valid = valid & encoded.valid & labels.require_two_classes(varied)
    x = place(arrays.in_row_order(arrays.cast(arrays.flat(x), dtype)))
    name = arrays.row_names()
    scaling = Scaling(
        x, weights, "auto" if scaled and standardize == "auto" else scaled, traits.centred, noise,
        lambda row: name(row if kept is None else kept[row]),
    )  # fmt: skip
    examples = Examples(
        x, encoded, weights, bound, anchors, key, progress, front, scaling, raw, kept, valid & valid_kernel,
        exact_ok=exact_ok, names=column_names(features) or names or frames.names_of(given),
    )  # fmt: skip
    examples._require_room()
    return examples
