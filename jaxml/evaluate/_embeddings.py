"""What the scores share on their way in and out."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxml._inputs import arrays
from jaxml._runtime.functions import Function
from jaxml._runtime.placement import place, take_rows, whole
from jaxml._runtime.tracing import is_traced, to_host

Dissimilarity = Callable[[Array, Array], Array]

# Embeddings of a typical size beyond 2 to this power, either way, are rescaled so that their squares stay in range.
_SAFE_EXPONENT = 20


def _unit(z: Any) -> float:
    """1, or a power of two near the size of the differences between rows."""
    sample = np.asarray(take_rows(z, np.linspace(0, len(z) - 1, 17).astype(np.int32)), float)
    sizes = np.abs(np.diff(sample, axis=0)).max(axis=1)
    exponent = round(np.log2(np.sort(sizes[sizes > 0])[(np.count_nonzero(sizes) - 1) // 2])) if sizes.any() else 0
    return 2.0 ** min(max(exponent, -126), 126) if abs(exponent) > _SAFE_EXPONENT else 1.0


def embeddings(**named: Any) -> tuple[list[Any], float]:
    """Float matrices of one type and width, less any offset that the type would blur, and the unit that they are in."""
    checked = {name: whole(arrays.columns(z, name)) for name, z in named.items()}
    first_name, first = next(iter(checked.items()))
    for name, z in checked.items():
        if np.ndim(named[name]) == 1 and len(z) == first.shape[1]:
            checked[name] = z.T  # One embedding, not a column.
        arrays.same_width(checked[name], name, first, first_name)
    dtype = np.result_type(*map(arrays.float_type, checked.values()))
    offset = arrays.large_offset(first) if dtype == np.float32 and not is_traced(checked) else None
    if offset is None:
        found = [arrays.cast(z, dtype) for z in checked.values()]
    else:
        found = [arrays.subtract_on_host(np.asarray(z), offset, dtype) for z in checked.values()]
    unit = 1.0 if is_traced(found) or is_traced(take_rows(found[0], np.zeros(1, np.int32))) else _unit(found[0])
    return [place(z if unit == 1 else z * (1 / unit)) for z in found], unit


def raw_rows(dissimilarity: Any, **named: Any) -> tuple[list[Any], Function]:
    """For a search under the user's own `dissimilarity`."""
    owner = getattr(dissimilarity, "__self__", None)
    if dataclasses.is_dataclass(owner) and not jax.tree_util.all_leaves([owner]):
        # A metric's arrays should be inputs of the program, not constants in it.
        dissimilarity = jax.tree_util.Partial(dissimilarity.__func__, owner)
    rows = [arrays.floats(whole(arrays.rows(z, name))) for name, z in named.items()]
    return rows, Function.of(dissimilarity, "dissimilarity")


def mean(values: Any) -> Any:
    """A Python float, or a traced scalar under a transformation."""
    return values.mean() if is_traced(values) else float(np.mean(to_host(values), dtype=np.float64))
