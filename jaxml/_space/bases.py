"""From checked examples to a feature space: the kernel's width, its anchors, and the rows' coordinates."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence

import jax.numpy as jnp
import numpy as np

from jaxml._inputs import settings
from jaxml._model import kernel as _kernel
from jaxml._runtime.limits import memory_limit
from jaxml._runtime.placement import differentiable_on_mesh, row_sharding, take_rows
from jaxml._runtime.tracing import to_device, to_host
from jaxml._runtime.types import AnyArray, Scalar
from jaxml._space import anchors as _anchors
from jaxml._space import coordinates as _coordinates
from jaxml._space import samples, supervision
from jaxml._space.coordinates import Basis, Coordinates
from jaxml._space.examples import Examples, in_one_place, more_rows, scaled, scaler_of


def with_width(examples: Examples, sample: samples.Sample | None = None) -> Examples:
    """With a scaler, and a width if the kernel lacks one. All pairs take quadratic time, so a `sample` may serve."""
    examples = scaled(examples)
    if not _kernel.lacks_width(examples.kernel):
        return examples
    if sample is None and examples.anchors is None:
        x, _, weights = in_one_place(examples)
    else:
        index, weights = sample or supervision.sample(examples)
        x = take_rows(examples.x, index)
    return dataclasses.replace(
        examples, kernel=to_host(_kernel.with_width(examples.kernel, examples.scaler, x, weights))
    )


def at_widths(
    examples: Examples, factors: Iterable[float], sample: samples.Sample | None = None
) -> Sequence[_kernel.Kernel | None]:
    """A search's candidates. A kernel with no `gamma` gets the usual one, times each factor."""
    if not _kernel.lacks_width(examples.kernel):
        return [examples.kernel]
    kernel = with_width(examples, sample).kernel
    assert isinstance(kernel, _kernel.BuiltInKernel)
    return [_kernel.at_width(kernel, kernel.parameters["gamma"] * factor) for factor in factors]


def _counted_rows(examples: Examples, places: AnyArray) -> AnyArray:
    """The rows at these places among those of positive weight."""
    if examples.weights is not None:
        order = jnp.argsort(examples.weights == 0) if examples.traced_weights else np.flatnonzero(examples.weights)
        places = take_rows(order, places)
    return take_rows(examples.x, places)


def _anchor_rows(examples: Examples, lam: Scalar, may_be_exact: bool) -> AnyArray | None:
    anchors, kernel, n = examples.anchors, examples.kernel, supervision.most_rows(examples)
    if isinstance(anchors, str):
        key = settings.random_key(examples.key, 'anchors="auto"')
        settings.require_eager('anchors="auto"', examples.x, examples.weights, kernel, examples.scaler, key, lam)
        may_be_exact = may_be_exact and _anchors.exact_bytes(n, examples.dtype) < memory_limit()
        most, random = int(_anchors.EXACT_SHARE * n) if may_be_exact else None, settings.host_generator(key)
        assert kernel is not None
        rows_at = functools.partial(_counted_rows, examples)
        index = _anchors.pivots(kernel, scaler_of(examples), rows_at, n, random, float(lam), most, examples.progress)
        return None if index is None else rows_at(index)
    if not hasattr(anchors, "__len__") or getattr(anchors, "ndim", 1) == 0:
        count, key = min(settings.count(anchors, "anchors"), n), settings.random_key(examples.key, "A count of anchors")
        _anchors.require_room_for(count, examples.dtype)
        among = supervision.count(examples) if examples.traced_weights else np.int32(n)
        return _counted_rows(examples, _anchors.one_from_each(key, among, count))
    if _kernel.is_named(kernel, _kernel.PRECOMPUTED):
        raise ValueError('With a precomputed kernel, anchors must be a count or "auto".')
    return more_rows(examples, anchors, "anchors")


def basis_of(examples: Examples, lam: Scalar = _anchors.NOMINAL_LAM, may_be_exact: bool = True) -> Basis | None:
    """What takes a row to its coordinates, or None where the exact kernel is to be used.

    The examples come from `with_width`. For `anchors="auto"`, `lam` is the strength of regularisation.
    """
    if examples.kernel is None:
        return Basis(scaler_of(examples))
    if examples.anchors is None or (rows := _anchor_rows(examples, lam, may_be_exact)) is None:
        return None
    _anchors.require_room_for(len(rows), rows.dtype)
    basis = _coordinates.at_anchors(examples.kernel, examples.scaler, rows)
    assert basis.whitener is not None
    _coordinates.require_definite(examples.kernel, basis.whitener)
    return basis


def coordinates_of(examples: Examples, basis: Basis | None) -> Coordinates:
    """Sharded rows stay on their devices, unless the kernel is exact or they are traced."""
    if basis is not None and row_sharding(examples.x) is not None:
        return _coordinates.in_basis(to_device(to_host(basis)), differentiable_on_mesh(examples.x))
    x, _, weights = in_one_place(examples)
    if basis is not None:
        return _coordinates.in_basis(basis, x)
    found = _coordinates.exact(examples.kernel, examples.scaler, x, weights > 0)
    _coordinates.require_definite(examples.kernel, found.rows)
    return found
