"""Maurer's objective as `learn.minimize` descends it."""

import dataclasses
from typing import Any, ClassVar

import numpy as np
from jax import Array

from jaxml._runtime.blocks import sample_index
from jaxml._runtime.compilation import compiled
from jaxml._runtime.numerics import dot, nonzero, principal_axes, safe_sqrt, weighted_mean
from jaxml._runtime.padding import pad_rows, pad_zeros, padded_size, size_for
from jaxml._runtime.placement import take_rows
from jaxml._runtime.pytree import pytree, static
from jaxml._runtime.tracing import is_traced
from jaxml._solvers import stopping
from jaxml._solvers.pairs import LabelledPairs, Pairs
from jaxml.learn import Space, _starts
from jaxml.learn._objective import Cost, Embed, Objective, Stretch
from jaxml.maurer._objective import Terms

_POINTS_A_BATCH = 512
_PAIRS_A_BATCH = 1024
_PAIRS_A_CHUNK = 20_000
# Above this many labelled rows, the reported objective is a mean over so many random batches.
_ALL_PAIRS_ROWS, _ESTIMATE_BATCHES = 20_000, 64
# Up to so many dimensions all are whitened. Beyond, the leading axes of a sample are brought down to the rest.
_WHITENED, _LEADING_AXES, _SAMPLE_ROWS = 256, 64, 512
_WHITENING_NUMBERS = 2**22
_REACH = 10
# Leading axes that need shrinking by no more than this are not worth the time that it takes.
_MILD = 0.25
# Beside a threshold of 1, embeddings within this extent are one point.
COLLAPSE: dict[str, Any] = {"threshold": 1.0, "least_extent": 0.03, "cure": "lower lam"}


@pytree
class PairCost(Cost):
    pairs: Any
    terms: Terms
    draws: int = static(default=0)

    def __call__(self, embed: Embed, params: Any, bits: Any) -> Array:
        rows, pairs = self.pairs.batch(bits) if len(bits) else (None, self.pairs)
        return pairs.mean(self.terms, embed(rows))

    def total(self, embed: Embed, params: Any) -> Array:
        if isinstance(self.pairs, LabelledPairs) and len(self.pairs) > padded_size(_ALL_PAIRS_ROWS):
            return self.estimate(embed, params, self.pairs.draws(_POINTS_A_BATCH), _ESTIMATE_BATCHES)
        return self(embed, params, ())


@compiled(("axes",), portable=True)
def _whitening(rows: Array, others: Array | None, weights: Array, ridge: Array, axes: int) -> Stretch:
    """From the differences of listed pairs, or else from points, two of which differ by twice their variance."""
    differences = 2**0.5 * (rows - weighted_mean(rows, weights)) if others is None else rows - others
    shares = weights / weights.sum()

    def whitening(shares: Array) -> Stretch:
        values, vectors = principal_axes(differences * safe_sqrt(shares)[:, None], axes)
        floor = ridge + 1e-7 * values[0] + values[-1] * (len(values) < rows.shape[1]) + 1e-30
        return Stretch(vectors, (values + floor) ** -0.5 - floor**-0.5, floor**-0.5)

    if axes < rows.shape[1]:
        stretch = whitening(shares)
        return dataclasses.replace(stretch, extra=stretch.extra * (stretch.extra.min() < (_MILD - 1) * stretch.rest))
    # A rare row, alone in its direction, would be thrown far by each step. It counts for more, to damp that.
    reach = (whitening(shares)(differences.T) ** 2).sum(axis=0)
    return whitening(shares * (reach / (_REACH * nonzero(dot(shares, reach)))).clip(min=1))


class PairObjective(Objective):
    name, rank, rate, bounded, verified = "Maurer", 64, 0.5, False, True
    outcome: ClassVar[dict[str, Any]] = COLLAPSE

    def __init__(self, pairs: Pairs, terms: Terms, valid: Any) -> None:
        self.pairs, self.terms, self.valid, self.baseline = pairs, terms, valid, terms.ceiling
        self.labelled = isinstance(pairs, LabelledPairs)
        self.least_batch = 2 if self.labelled else 1

    def size(self, space: Space) -> int:
        return len(self.pairs)

    def batch_size(self, space: Space) -> int:
        return _POINTS_A_BATCH if self.labelled else _PAIRS_A_BATCH

    def cost(self, space: Space, batch_size: int | None) -> Cost:
        size = len(space._weights) if self.labelled else padded_size(len(self.pairs))
        pairs = self.pairs if is_traced(self.pairs) else self.pairs.padded(size)
        return PairCost(pairs, self.terms, 0 if batch_size is None else pairs.draws(batch_size))

    def rule(self, annealed: bool, batch_size: int | None, max_steps: int | None, tol: float | None) -> stopping.Rule:
        chunk = 25
        if batch_size is not None:  # The rule compares means over chunks, which need enough pairs to be steady.
            chunk = max(25, _PAIRS_A_CHUNK // (batch_size * (batch_size - 1) // 2 if self.labelled else batch_size))
        tol = (1e-4 if batch_size is None else 2e-2) if tol is None else tol
        return stopping.rule(annealed, 800 * chunk if max_steps is None else max_steps, tol, chunk, exacting=True)

    def start(self, space: Space, rank: int, key: Array | None) -> Any:
        assert key is not None
        return _starts.mixtures(space, key, rank)

    def preconditioner(self, space: Space) -> Stretch | None:
        """Whitened, correlated columns and a kernel's leading directions no longer set the pace for all others."""
        pairs, dimension = self.pairs, space._coordinates.dimension
        small = space.dimension <= _WHITENED
        index = sample_index(len(pairs), _WHITENING_NUMBERS // dimension if small else _SAMPLE_ROWS)
        weights = take_rows(pairs.row_weights() if isinstance(pairs, LabelledPairs) else pairs.weights, index)
        index, weights = pad_rows(index, size := size_for(index, weights)), pad_zeros(weights, size)
        if isinstance(pairs, LabelledPairs):
            rows, others = space._at(index), None
        else:
            rows, others = map(space._at, take_rows((pairs.left, pairs.right), index))
        ridge = self.terms.strength * (self.terms.margin[0] * self.terms.margin[1]) ** 0.5
        stretch = _whitening(rows, others, weights + np.float32(1e-30), ridge, dimension if small else _LEADING_AXES)
        return stretch if is_traced(stretch) or stretch.extra.any() else None
