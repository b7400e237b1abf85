"""What the scores share on their way in and out."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxml._inputs import arrays, frames
from jaxml._inputs.settings import nan_unless
from jaxml._model.batch_check import warn_if_queries_matter
from jaxml._model.local_metric import LocalMetric
from jaxml._model.metric import Metric, column_names
from jaxml._runtime.functions import Function
from jaxml._runtime.placement import gather_shards, place
from jaxml._runtime.progress import warn
from jaxml._runtime.tracing import is_traced, to_host, under_transform
from jaxml._runtime.types import AnyArray, Flag, Scalar
from jaxml.typing import Rows

T = TypeVar("T")
Dissimilarity = Callable[[Array, Array], Array]

# Embeddings of a typical size beyond 2 to this power, either way, are rescaled so that their squares stay in range.
_SAFE_EXPONENT = 20


class Embeddings(NamedTuple):
    """Checked sets of rows, and how to measure between them."""

    sets: list[AnyArray]
    valid: Flag
    """Whether all are finite. Only traced rows can get this far if they are not."""
    unit: Scalar = 1.0
    """A distance between these rows, times this, is the distance between the user's."""
    dissimilarity: Function | None = None


def all_finite(*sets: AnyArray) -> Flag:
    """For checked arrays, of which only the traced ones are still in doubt."""
    flags = [jnp.isfinite(z).all() for z in sets if is_traced(z)]
    return jnp.stack(flags).all() if flags else True


def _without_offset(sets: list[AnyArray], dtype: np.dtype) -> list[AnyArray]:
    """The sets in `dtype`, less any common offset that would blur them there."""
    offset = arrays.large_offset(sets[0]) if dtype == np.float32 else None
    if offset is None:
        return [arrays.cast(z, dtype) for z in sets]
    if is_traced(sets):
        offset = offset.astype(dtype)  # Every set must lose the same offset, and a traced one loses it in `dtype`.
    return [z - offset if is_traced(z) else arrays.subtract_on_host(np.asarray(z), offset, dtype) for z in sets]


def _euclidean(named: dict[str, Rows], sharded_ok: bool = False) -> Embeddings:
    checked = {name: arrays.columns(z, name) for name, z in named.items()}
    checked = (
        checked
        if sharded_ok and not under_transform(checked)
        else {name: gather_shards(z) for name, z in checked.items()}
    )
    first_name, first = next(iter(checked.items()))
    for name, z in checked.items():
        if len(z) == first.shape[1] and z.shape[1] == 1 and len(arrays.shape(named[name])) == 1:
            checked[name] = z.T  # One embedding, not a column.
        arrays.same_width(checked[name], name, first, first_name)
    sets = _without_offset(list(checked.values()), np.result_type(*map(arrays.float_type, checked.values())))
    unit = arrays.unit_of(sets[0], _SAFE_EXPONENT)
    scaled = [z * (1 / unit) for z in sets] if is_traced(unit) or unit != 1 else sets
    return Embeddings([place(z) for z in scaled], all_finite(*sets), unit)


def _would_round(z: AnyArray) -> bool:
    """Whether integers are too large for their float type. Traced ones are taken to be hashes if they are unsigned."""
    if z.dtype.kind not in "iu" or z.dtype.itemsize < 4:
        return False
    exact = 2 / float(np.finfo(arrays.float_type(z)).eps)
    return z.dtype.kind == "u" if is_traced(z) else max(int(z.max()), -int(z.min())) > exact


def _intact(named: dict[str, AnyArray]) -> list[AnyArray]:
    """Rows for a user's function: as floats, in which differences cannot wrap around, unless that would round them."""
    if not any(map(_would_round, named.values())):
        for name, z in named.items():
            if arrays.is_blurred(z, arrays.float_type(z)) and z.dtype.kind == "f":
                warn(f"{name} lies so far from 0 that float32 blurs its rows: subtract their mean, or turn on x64.")
        return [arrays.floats(z) for z in named.values()]
    sets = [arrays.cast(z, jax.dtypes.canonicalize_dtype(z.dtype)) for z in named.values()]
    for (name, z), narrowed in zip(named.items(), sets, strict=True):
        if z.dtype.kind in "iu" and z.dtype != narrowed.dtype and (z != narrowed).any():
            raise ValueError(
                f"{name} holds integers of more than 32 bits, which JAX would cut short. "
                f"Turn on jax_enable_x64, or pass hashes as {name}.view(np.uint32)."
            )
    return sets


def _by_name(named: dict[str, Rows], metric: object) -> dict[str, Rows]:
    """A gallery and any queries, with the columns of frames in the order of the `metric`, or else of the gallery."""
    sides = (metric.documents, metric) if isinstance(metric, Metric) else ()
    if not any(map(column_names, sides)):
        return frames.together(named)[0]
    return {
        name: frames.matched(z, column_names(side), name) for (name, z), side in zip(named.items(), sides, strict=False)
    }


def embeddings(
    named: dict[str, Rows], dissimilarity: Dissimilarity | None = None, sharded_ok: bool = False
) -> Embeddings:
    """Float matrices of one type and width. For the user's own `dissimilarity`, the rows keep their shape and scale."""
    owner, method = getattr(dissimilarity, "__self__", None), getattr(dissimilarity, "__func__", None)
    named = _by_name(named, owner.projection if isinstance(owner, LocalMetric) else owner)
    if dissimilarity is None:
        return _euclidean(named, sharded_ok)
    if method is Metric.pairwise and isinstance(owner, Metric) and owner._documents is None:
        # The metric removes any offset before rounding.
        return _euclidean({name: owner._embed(arrays.rows(z, name), name) for name, z in named.items()})
    is_ours = isinstance(owner, Metric | LocalMetric)
    if method is not None and dataclasses.is_dataclass(owner) and not jax.tree_util.all_leaves([owner]):
        # A metric's arrays should be inputs of the program, not constants in it.
        dissimilarity = jax.tree_util.Partial(method, owner)
    sets = _intact({name: gather_shards(arrays.rows(z, name)) for name, z in named.items()})
    function = Function.of(dissimilarity, "dissimilarity")
    if not is_ours:
        warn_if_queries_matter(function, sets[-1], sets[0])
    return Embeddings(sets, all_finite(*sets), dissimilarity=function)


def as_array(number: object) -> AnyArray:
    """On the host, unless it is traced."""
    return jnp.asarray(number) if is_traced(number) else np.asarray(number)


def unsharded(labels: T) -> T:
    """Labels of any kind, gathered if they are split over devices."""
    return gather_shards(labels) if isinstance(labels, jax.Array) else labels


# The next two return `Any` because public signatures promise Python's numbers, for which a trace has stand-ins.
def mean(values: AnyArray, valid: Flag = True) -> Any:
    """A Python float, or a traced scalar under a transformation. It is NaN unless `valid`."""
    if is_traced(values, valid):
        return nan_unless(valid, jnp.mean(values))
    return float(np.mean(to_host(values), dtype=np.float64)) if valid else np.nan


def count_beside(score: Scalar, count: Scalar) -> Any:
    """A Python integer, or a JAX one if the score that it goes with is traced."""
    return jnp.asarray(count, jnp.int32) if is_traced(score, count) else int(count)
