"""The door of every `fit`: a training set, checked and padded once."""

import dataclasses
from collections.abc import Callable
from typing import TypedDict

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxml._inputs import arrays, frames, settings
from jaxml._inputs.sparse import SparseRows
from jaxml._model import kernel as _kernel
from jaxml._model.features import Chain, Shift, Standardize, as_feature_map, chain
from jaxml._model.metric import Metric, column_names, embed, require_one_side, rows_for
from jaxml._ridge import large_columns
from jaxml._runtime.functions import Function
from jaxml._runtime.limits import require_memory
from jaxml._runtime.padding import Batch, pad_rows, pad_weights, size_for
from jaxml._runtime.placement import gather_shards, place, take_rows
from jaxml._runtime.tracing import is_readable, is_traced, to_host
from jaxml._runtime.types import AnyArray, Scalar
from jaxml._space import anchors as _anchors
from jaxml._space import samples, scaling, supervision, weightless
from jaxml._space.supervision import Supervision
from jaxml._space.thresholds import Compared
from jaxml._space.wild_values import warn_of_wild_rows
from jaxml.typing import Anchors, Features, Kernel, Label, Labels, Numbers, Rows

_CORNER_ROWS, _INSPECTED_ROWS = 256, 256


class SpaceOptions(TypedDict, total=False):
    """The arguments of `learn.space` that say nothing of single rows, and so serve labels and tuples alike."""

    kernel: Kernel | None
    anchors: Anchors | None
    standardize: bool | str
    features: Features | None
    progress: bool | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Examples(Supervision):
    """A checked training set, with the settings of its feature space."""

    x: AnyArray
    """A float matrix, after `front`, and padded as the codes and weights are."""
    front: Chain
    """The user's feature map, or the removal of a large offset."""
    raw: AnyArray | SparseRows
    """The rows as they were given."""
    names: frames.Names | None
    """The names of the raw columns."""
    name_row: Callable[[int], str]
    """What a message calls one of the given rows."""
    standardize: bool | str
    """True divides each column by its own 3σ, and "auto" lets columns that share a unit share their σ."""
    noise: Scalar
    """For each column, the deviation that rounding alone could give it."""
    scaler: Standardize | Chain | None
    """None until `scaled` has made its pass over the rows."""
    kernel: _kernel.Kernel | None
    """It may still lack its width."""
    anchors: Anchors | None
    key: Array | None
    progress: bool | None
    compared: Compared | None = None
    """For rows that come from tuples, the pairs that set a threshold."""


def in_one_place(examples: Examples) -> Batch:
    """The rows, codes and weights, for work that needs all of them at once."""
    x, codes, weights = gather_shards((examples.x, examples.codes, examples.weights))
    return Batch(x, codes, np.ones(len(x), x.dtype) if weights is None else weights)


def rough_scaler(examples: Examples) -> Standardize:
    """From a sample alone, for a pass over the rows that can refine it."""
    index, weights = supervision.sample(examples)
    return scaling.rough(take_rows(examples.x, index), weights, bool(examples.standardize))


def scaled(examples: Examples) -> Examples:
    """With the map that centres and scales the columns."""
    if examples.scaler is not None:
        return examples
    x, weights, noise = examples.x, examples.weights, examples.noise
    scaler, deviations = scaling.fitted(rough_scaler(examples), x, weights, noise, examples.standardize)
    review(examples, deviations)
    return dataclasses.replace(examples, scaler=to_host(scaler))  # It must not tie later work to the rows' devices.


def scaled_by(examples: Examples, sample: samples.Sample) -> Examples:
    """Like `scaled`, for work on that sample alone. It makes no pass over the other rows."""
    if examples.scaler is not None:
        return examples
    x = take_rows(examples.x, sample.numbers)
    first = scaling.rough(x, sample.weights, bool(examples.standardize))
    scaler = scaling.fitted(first, x, sample.weights, examples.noise, examples.standardize)[0]
    return dataclasses.replace(examples, scaler=to_host(scaler))


def scaler_of(examples: Examples) -> Standardize | Chain:
    assert examples.scaler is not None
    return examples.scaler


def mean_squares(examples: Examples, x: AnyArray, weights: AnyArray) -> AnyArray:
    """Of each column of some of the rows, about the mean that unscaled examples lose."""
    return large_columns.mean_squares(x, weights, getattr(examples.scaler, "mean", 0))


def review(examples: Examples, deviations: AnyArray) -> None:
    """Refuse columns that overflow, and warn of rows that the scaling cannot be trusted with."""
    if not is_readable(x := examples.x, examples.weights, deviations):
        return
    if not np.isfinite(deviations := np.asarray(deviations)).all():
        raise ValueError(
            f"Column {np.argmin(np.isfinite(deviations))} of x is so large that squares overflow {x.dtype}. "
            f"Rescale it{'' if examples.standardize else ', or pass standardize=True'}."
        )
    sample = np.asarray(take_rows(x, samples.scattered(len(x), _INSPECTED_ROWS, examples.weights)))
    warn_of_wild_rows(
        sample,
        deviations,
        bool(examples.standardize),
        lambda column: np.asarray(x)[: examples.rows, column],
        lambda row: examples.name_row(row if examples.kept is None else examples.kept[row]),
    )


def more_rows(examples: Examples, x: object, name: str) -> AnyArray:
    """More raw rows, such as anchors or a later batch, checked and passed through `front`."""
    x, (first, *rest) = frames.matched(x, examples.names, name), examples.front.stages or (None,)
    if isinstance(rows := rows_for(first, x, name), SparseRows):
        assert isinstance(first, Metric)
        return admit(chain(*rest), z := first._embed(rows, name), name, z.shape[1:], examples.dtype)
    return admit(examples.front, rows, name, examples.raw.shape[1:], examples.dtype)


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
    corner = take_rows(x, index := samples.scattered(len(x), _CORNER_ROWS, None))[:, index]
    corner = arrays.floats(corner)
    skew, diagonal, largest = (each.__abs__().max() for each in (corner - corner.T, corner.diagonal(), corner))
    settings.require(skew <= 1e-3 * largest, "The precomputed kernel x is not symmetric.")
    settings.require(
        diagonal >= 1e-2 * largest,
        "x has a diagonal of 0, like a matrix of distances. A precomputed kernel holds similarities, "
        "such as exp(-gamma * distances**2).",
    )


def _require_room(n: int, x: AnyArray, kernel: _kernel.Kernel | None, anchors: Anchors | None) -> None:
    """Check `anchors`, and refuse a kernel fit that is too large before any work is done."""
    if kernel is None and anchors is not None:
        raise ValueError("anchors= needs kernel=: a linear fit has no Gram matrix to approximate.")
    if isinstance(anchors, str):
        settings.choice(anchors, "anchors", ("auto",))
    if kernel is not None and anchors is None:
        way_out = 'Pass anchors=1000, or anchors="auto", for a low-rank kernel.'
        require_memory(_anchors.exact_bytes(n, x.dtype), f"An exact kernel fit on {n} rows", way_out)
    if kernel is not None and not _kernel.is_named(kernel, _kernel.PRECOMPUTED):
        held, d = 5 * n if anchors is None else 7 * min(n, samples.SAMPLE_ROWS), x.shape[1]
        require_memory(held * d * x.dtype.itemsize, f"A kernel on {n} × {d}", "Reduce the columns first.")


def _padded(
    x: AnyArray, known: Supervision, kernel: _kernel.Kernel | None, exact: bool
) -> tuple[AnyArray, Supervision]:
    # A kernel of the user's might take its width from all the rows that it sees.
    if isinstance(kernel, Function) and exact:
        return x, known
    cubic = exact if kernel is not None else 2 * (x.shape[1] + 1) > len(x)
    if (size := size_for(x, known.codes, known.weights, cubic=cubic)) == len(x) and len(x) > samples.SAMPLE_ROWS:
        return x, known
    weights = pad_weights(known.weights, len(x), size, x.dtype) if is_readable(x) else known.weights
    return pad_rows(x, size), dataclasses.replace(known, codes=pad_rows(known.codes, size), weights=weights)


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
    linear_in_weights: bool = False,
    names: frames.Names | None = None,
) -> Examples:
    """Check the arguments that all learners share. With no `y`, the examples have no classes.

    A learner that is `linear_in_weights` sees the rows of weight 0 while a derivative is taken in the weights.
    A caller that has turned a frame into an array passes the `names` of its columns.
    """
    settings.choice(standardize, "standardize", ("auto", True, False))
    raw = x = rows_for(features, given)
    known, front = supervision.check(raw, y, sample_weight, unlabeled, num_classes), Chain(())
    if features is not None:
        require_one_side(features, "features=")
        front = chain(as_feature_map(features))
        x = arrays.rows(features(x) if isinstance(features, Metric) else embed(front, x), "features(x)")
    bound, valid = _kernel.bind(kernel, dtype := arrays.float_type(x))
    if _kernel.is_named(bound, _kernel.PRECOMPUTED):
        _check_gram(x, standardize, features)
        x = place(_kernel.numbered(arrays.cast(gather_shards(x), dtype)))
    if is_traced(x):
        valid &= jnp.isfinite(x).all()
    x, traits = x if known.kept is None else take_rows(x, known.kept), _kernel.traits(bound)
    standardize = (traits.standardized and "auto") if standardize == "auto" else bool(standardize)
    noise = arrays.rounding_noise(x) if standardize else dtype.type(0)
    if (standardize or traits.centred) and (offset := arrays.large_offset(x)) is not None:
        front = chain(front, shift := Shift.by(offset))
        x = arrays.subtract_on_host(x, shift.offset, dtype)
    x, weights = arrays.cast(arrays.flat(x), dtype), known.weights
    if weights is not None:
        weights = arrays.cast(weights, dtype)
        if known.traced_weights or not weights.all():
            exact = bound is not None and anchors is None
            spared = linear_in_weights and known.traced_weights
            x, weights = weightless.replace(x, weights, spared, bool(standardize), exact)
    _require_room(len(x), x := place(x), bound, anchors)
    known = dataclasses.replace(known, weights=weights, dtype=dtype, valid=known.valid & valid)
    x, known = _padded(x, known, bound, anchors is None)
    return Examples(
        **vars(known), x=x, front=front, raw=raw, names=column_names(features) or names or frames.names_of(given),
        name_row=arrays.row_names(), standardize=standardize, noise=noise,
        scaler=None if standardize or traits.centred else Chain(()), kernel=bound, anchors=anchors, key=key,
        progress=progress,
    )  # fmt: skip
