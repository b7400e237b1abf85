"""A whitening preconditioner. Without it, correlated columns and a kernel's leading directions slow the descent."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxml._pairs.sets import LabelledPairs, ListedPairs
from jaxml._runtime.numerics import dot, nonzero, principal_axes, safe_sqrt, weighted_mean
from jaxml._space.space import Sampled
from jaxml.learn import Preconditioner
from jaxml.maurer._objective import Terms

# Up to `_WHITENED` dimensions, all are whitened. Beyond that, only a sample's leading axes are scaled down to the rest.
_WHITENED, _LEADING_AXES, _SAMPLE_ROWS = 256, 64, 512
_WHITENING_NUMBERS = 2**22
_REACH = 10
# Leading axes that need shrinking by no more than this are not worth the time that it takes in each step.
_MILD = 0.25


def _whitening(differences: Array, weights: Array, terms: Terms) -> Preconditioner:
    """For these differences between the members of pairs."""
    dimension, shares = differences.shape[1], weights / weights.sum()
    axes = dimension if dimension <= _WHITENED else _LEADING_AXES
    ridge = terms.strength * (terms.margin[0] * terms.margin[1]) ** 0.5

    def whitening(shares: Array) -> Preconditioner:
        values, vectors = principal_axes(differences * safe_sqrt(shares)[:, None], axes)
        floor = ridge + 1e-7 * values[0] + values[-1] * (len(values) < dimension) + 1e-30
        return Preconditioner(vectors, (values + floor) ** -0.5 - floor**-0.5, floor**-0.5)

    if axes < dimension:
        return whitening(shares)
    # A rare row that is alone in its direction would move far at each step. Giving it more weight damps that.
    reach = (whitening(shares)(differences.T) ** 2).sum(axis=0)
    return whitening(shares * (reach / (_REACH * nonzero(dot(shares, reach)))).clip(min=1))


def for_steps(whitening: Preconditioner) -> Preconditioner:
    needed = len(whitening.axes) <= _WHITENED or whitening.extra.min() < (_MILD - 1) * whitening.rest
    return dataclasses.replace(whitening, extra=whitening.extra * needed)


def times_inverse_covariance(whitening: Preconditioner, operator: Array) -> Array:
    """Whiten twice, which multiplies by the inverse covariance as in LDA, up to a scale that is kept in range."""
    unit = Preconditioner(whitening.axes, whitening.extra / whitening.rest, whitening.rest**0)
    return unit(unit(operator))


def sample_size(dimension: int) -> int:
    return _WHITENING_NUMBERS // dimension if dimension <= _WHITENED else _SAMPLE_ROWS


def of_labels(sample: Sampled, pairs: LabelledPairs, terms: Terms) -> Preconditioner:
    """All pairs count, and their covariance is twice that of the rows."""
    rows, weights = sample.rows(), pairs.row_weights()[sample.numbers] * (sample.weights > 0) + 1e-30
    return _whitening(2**0.5 * (rows - weighted_mean(rows, weights)), weights, terms)


def of_listed(sample: Sampled, pairs: ListedPairs, chosen: Array, terms: Terms) -> Preconditioner:
    """From the pairs with the numbers `chosen`."""
    left, right = (jnp.asarray(sample.coordinates.at(side[chosen])) for side in (pairs.left, pairs.right))
    return _whitening(left - right, pairs.weights[chosen] + 1e-30, terms)
