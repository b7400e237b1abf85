"""What the scores share on their way in and out."""

from typing import Any

import numpy as np

from jaxml._inputs import arrays
from jaxml._runtime.compilation import is_traced


def embeddings(**named: Any) -> list[Any]:
    """Float matrices of one type and width, less any offset that the type would blur."""
    checked = {name: arrays.columns(z, name) for name, z in named.items()}
    first_name, first = next(iter(checked.items()))
    for name, z in checked.items():
        if np.ndim(named[name]) == 1 and len(z) == first.shape[1]:
            checked[name] = z.T  # One embedding, not a column.
        arrays.same_width(checked[name], name, first, first_name)
    dtype = np.result_type(*map(arrays.float_type, checked.values()))
    offset = arrays.large_offset(first) if dtype == np.float32 and not is_traced(checked) else None
    if offset is None:
        return [arrays.cast(z, dtype) for z in checked.values()]
    return [arrays.subtract_on_host(np.asarray(z), offset, dtype) for z in checked.values()]


def mean(values: Any) -> Any:
    """A Python float, or a traced scalar under a transformation."""
    return values.mean() if is_traced(values) else float(np.mean(np.asarray(values), dtype=np.float64))
