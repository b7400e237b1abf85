"""A whitening preconditioner. Without it, correlated columns and a kernel's leading directions slow the descent."""

import dataclasses

import numpy as np
from jax import Array

from jaxml._pairs.sets import LabelledPairs, Pairs
from jaxml._runtime.blocks import sample_index
from jaxml._runtime.compilation import compiled
from jaxml._runtime.numerics import dot, nonzero, principal_axes, safe_sqrt, weighted_mean
from jaxml._runtime.padding import pad_rows, pad_zeros, size_for
from jaxml._runtime.placement import take_rows
from jaxml._runtime.tracing import known_true
from jaxml._runtime.types import AnyArray
from jaxml.learn import Preconditioner, Space
from jaxml.maurer._objective import Terms

# Up to `_WHITENED` dimensions, all are whitened. Beyond that, only a sample's leading axes are scaled down to the rest.
_WHITENED, _LEADING_AXES, _SAMPLE_ROWS = 256, 64, 512
_WHITENING_NUMBERS = 2**22
_REACH = 10
# Leading axes that need shrinking by no more than this are not worth the time that it takes in each step.
_MILD = 0.25


@compiled(("axes",), portable=True)
def _whitening(rows: Array, others: Array | None, weights: Array, ridge: Array, axes: int) -> Preconditioner:
    """Whiten the pair differences. Without `others`, all pairs count: their covariance is twice that of the rows."""
    differences = 2**0.5 * (rows - weighted_mean(rows, weights)) if others is None else rows - others
    shares = weights / weights.sum()

    def whitening(shares: Array) -> Preconditioner:
        values, vectors = principal_axes(differences * safe_sqrt(shares)[:, None], axes)
        floor = ridge + 1e-7 * values[0] + values[-1] * (len(values) < rows.shape[1]) + 1e-30
        return Preconditioner(vectors, (values + floor) ** -0.5 - floor**-0.5, floor**-0.5)

    if axes < rows.shape[1]:
        return whitening(shares)
    # A rare row that is alone in its direction would move far at each step. Giving it more weight damps that.
    reach = (whitening(shares)(differences.T) ** 2).sum(axis=0)
    return whitening(shares * (reach / (_REACH * nonzero(dot(shares, reach)))).clip(min=1))


@compiled(portable=True)
def _unless_mild(whitening: Preconditioner) -> Preconditioner:
    return dataclasses.replace(
        whitening, extra=whitening.extra * (whitening.extra.min() < (_MILD - 1) * whitening.rest)
    )


@compiled(portable=True)
def times_inverse_covariance(whitening: Preconditioner, operator: Array) -> AnyArray:
    """Whiten twice, which multiplies by the inverse covariance as in LDA, up to a scale that is kept in range."""
    unit = Preconditioner(whitening.axes, whitening.extra / whitening.rest, whitening.rest**0)
    return unit(unit(operator))


def of(pairs: Pairs, terms: Terms, space: Space) -> Preconditioner:
    dimension = space.dimension
    small = space.dimension <= _WHITENED
    index = sample_index(len(pairs), _WHITENING_NUMBERS // dimension if small else _SAMPLE_ROWS)
    weights = take_rows(pairs.row_weights() if isinstance(pairs, LabelledPairs) else pairs.weights, index)
    index, weights = pad_rows(index, size := size_for(index, weights)), pad_zeros(weights, size)
    if isinstance(pairs, LabelledPairs):
        rows, others = space.coordinates_at(index), None
    else:
        rows, others = map(space.coordinates_at, take_rows((pairs.left, pairs.right), index))
    ridge = terms.strength * (terms.margin[0] * terms.margin[1]) ** 0.5
    axes = dimension if small else _LEADING_AXES
    return _whitening(rows, others, weights + np.float32(1e-30), ridge, axes)


def for_steps(whitening: Preconditioner, space: Space) -> Preconditioner | None:
    whitening = whitening if space.dimension <= _WHITENED else _unless_mild(whitening)
    return None if known_true(~whitening.extra.any()) else whitening
