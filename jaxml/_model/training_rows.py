"""A finished metric's training rows in the space where its operator acts, for bounds and certificates."""

from jaxml._model.features import KernelColumns, around_kernel
from jaxml._model.kernel import PRECOMPUTED, diagonal, is_named, numbered
from jaxml._model.metric import Metric, as_rows, embed
from jaxml._runtime.types import AnyArray


def kernel_columns(metric: Metric) -> KernelColumns | None:
    """The kernel in whose space the metric's operator acts, if there is one."""
    return around_kernel(metric.features)[1]


def before_kernel(metric: Metric, x: AnyArray) -> AnyArray:
    """The checked training rows as the metric's kernel sees them or, with no kernel, as its matrix does."""
    before, columns = around_kernel(metric.features)
    rows = embed(before, as_rows(x, metric.input_shape, "x")[0])
    if columns is None or not is_named(columns.kernel, PRECOMPUTED):
        return rows
    if rows.shape[0] != rows.shape[1]:
        raise ValueError(f"With a precomputed kernel, x must be the training Gram matrix, but it is {rows.shape}.")
    return numbered(rows)


def squared_feature_norms(metric: Metric, x: AnyArray) -> AnyArray:
    """‖φ(x)‖² in the space where the metric's operator acts."""
    columns, inputs = kernel_columns(metric), before_kernel(metric, x)
    return (inputs**2).sum(axis=1) if columns is None else columns.scale * diagonal(columns.kernel, inputs)
