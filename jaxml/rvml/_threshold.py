"""RVML's threshold, from where it would put rows that it was not trained on.

A kernel, or a linear map on wide rows, fits its training rows almost exactly, so their distances say nothing of new
rows'. Leaving a row out moves its embedding z by (z - v) h / (1 - h), where h is its leverage: the fitted value, at
that row, of a target that is 1 there and 0 elsewhere. Such a target is called a probe here, and is solved for along
with the virtual points. In a large set several rows share one probe, with random signs, which adds a little noise to
h. Exact copies of a row share its place in a probe, and so are left out with it.
"""

import functools
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxml._model.features import Chain, Standardize
from jaxml._ridge.systems import Probed, Solution
from jaxml._runtime.blocks import map_rows
from jaxml._runtime.compilation import compiled
from jaxml._runtime.numerics import constant, hashed, nonzero, safe_sqrt, searchsorted, segment_sum, weighted_mean
from jaxml._runtime.padding import pad_rows, pad_weights, pad_zeros, padded_size, trim
from jaxml._runtime.placement import gather_shards, take_rows
from jaxml._runtime.tracing import is_traced, namespace, to_host, upper_bound
from jaxml._runtime.types import AnyArray
from jaxml._space.examples import Examples
from jaxml._space.thresholds import midway
from jaxml.rvml._targets import Targets

# With this many rows for each anchor or column, a row hardly moves its own embedding.
_ROWS_PER_ANCHOR, _ROWS_PER_COLUMN = 32, 3
# A set of n rows gets about this number over n probes, since the noise in h falls as the rows grow.
_PROBED_NUMBERS, _LEAST_PROBES = 2**14, 16
# A row of extreme leverage must not set the threshold alone, so it moves at most so many times the points' diameter.
_FARTHEST = 3
_LEAST_ROWS = 24


def has_few_rows(rows: int, columns: int) -> bool:
    return rows < _ROWS_PER_COLUMN * columns


def needs_held_out_rows(examples: Examples) -> bool:
    if examples.labels is None:
        return False
    rows = upper_bound(examples.count, len(examples.x))
    if examples.given_kernel is None:
        return has_few_rows(rows, examples.x.shape[1])
    columns = None if examples.basis is None else examples.basis.columns
    return columns is None or rows < _ROWS_PER_ANCHOR * len(columns.anchors)


@functools.lru_cache(maxsize=4)
def multipliers(width: int, dtype: np.dtype) -> np.ndarray:
    """A row's product with these tells it from all but its copies."""
    return np.random.default_rng(0).uniform(-1, 1, width).astype(dtype)


def _signatures(_: None, x: Array) -> Array:
    return (constant(x) * multipliers(x.shape[1], x.dtype)).sum(axis=1)  # BLAS might round two copies differently.


def signs(signatures: Array) -> Array:
    """+1 or -1 at random, and the same for copies."""
    return 1 - 2 * (hashed(constant(signatures).astype("float32").view("uint32")) >> 31).astype(signatures.dtype)


@compiled(("count",), portable=True)
def _probes(signatures: Array, codes: Array, weights: Array, index: Array, count: int) -> tuple[AnyArray, AnyArray]:
    """The probes' targets at all the rows, and for each of the rows `index` its share of the weight, with its copies'.

    Where `index` holds several copies, the first has all of that share.
    """
    xp, size = namespace(signatures, codes, weights, index), len(index)
    marks = xp.asarray(signatures * (1 + codes / 7) + codes)  # A copy with another label is another row.
    order = xp.argsort(marks[index], stable=True)
    nearest = order[xp.minimum(searchsorted(marks[index][order], marks), size - 1)]
    place = xp.where(marks[index][nearest] == marks, nearest, size)
    own = (
        np.eye(count, dtype=weights.dtype)[np.arange(size) % count] * np.sign(multipliers(size, weights.dtype))[:, None]
    )
    return xp.asarray(pad_zeros(own, size + 1))[place], segment_sum(weights, place, size + 1)[:size] / weights.sum()


class Probes(NamedTuple):
    """Targets that reveal the leverages of the frame's rows."""

    numbers: AnyArray
    """Of those rows, padded."""
    targets: AnyArray
    shares: AnyArray

    @staticmethod
    def of(examples: Examples) -> "Probes | None":
        if not needs_held_out_rows(examples):
            return None
        (n, d), index = examples.x.shape, examples.frame.index
        index = index if is_traced(examples.x, index) else pad_rows(index, padded_size(len(index)))
        count = min(max(_PROBED_NUMBERS // padded_size(n), _LEAST_PROBES), len(index))
        rows = map_rows(_signatures, None, examples.x, width=d, portable=True), examples.codes
        weights = pad_weights(examples.weights, n, n, examples.x.dtype)
        return Probes(index, *_probes(*gather_shards((*rows, weights)), index, count))

    def in_the_dual(self, weights: AnyArray, centred: bool) -> AnyArray:
        """The targets, for rows that are padded as their `weights` are."""
        targets = pad_zeros(self.targets, len(weights))
        return _centred(targets, weights) if centred else targets

    def in_the_primal(self, examples: Examples, targets: Targets) -> Probed:
        """Its rows and points are still to be put in the system's coordinates."""
        x, points, probes = take_rows((examples.x, targets, self.targets), self.numbers)
        return Probed(x, points.dense(x.dtype), probes, self.shares)


@compiled(portable=True)
def _centred(values: Array, weights: Array) -> AnyArray:
    return values - weighted_mean(values, weights)


def at_the_frame(solution: Solution, probes: Probes | None, weights: AnyArray, centred: bool) -> Solution:
    """A dual system's solution, with the residuals of the frame's rows alone, as a primal one has them."""
    if probes is None:
        return solution
    residuals = _centred(solution.residuals, weights) if centred else solution.residuals
    residuals, probed = take_rows((residuals, solution.probed), probes.numbers)
    return solution._replace(residuals=residuals, probed=probed)


@compiled(portable=True)
def held_out(z: Array, residuals: Array, spare: Array) -> AnyArray:
    """The embeddings `z` if each row were left out, from their `residuals` v - z and from `spare`, which is 1 - h."""
    xp, points = namespace(z, residuals, spare), z + residuals
    farthest = _FARTHEST * safe_sqrt(((points - points[0]) ** 2).sum(axis=1).max())
    spare = xp.where(abs(1 - spare) > 64 * np.finfo(z.dtype).eps, spare, 1)  # A huge λ leaves h only its rounding.
    spare = xp.maximum(spare, safe_sqrt((residuals**2).sum(axis=1)) / nonzero(farthest))
    return z + residuals * (1 - 1 / nonzero(spare))[:, None]


@compiled(portable=True)
def _spare(probed: Array, targets: Array) -> Array:
    return (probed * targets).sum(axis=1)


@compiled(portable=True)
def _without_anchors(scaler: Standardize | Chain, anchors: Array, x: Array, weights: Array) -> Array:
    """Even if an anchor is left out, its own feature stays in the fit. So anchors count only if few other rows do."""
    xp = namespace(anchors, x, weights)
    marks = _signatures(None, xp.concatenate([scaler(x), anchors]))
    others = weights * ~(marks[: len(x), None] == marks[len(x) :]).any(axis=1)
    return xp.where((others > 0).sum() >= _LEAST_ROWS, others, weights)


def of(examples: Examples, z: AnyArray, solution: Solution, probes: Probes | None) -> AnyArray | None:
    """From the frame's embeddings `z`, and from what the solver found of the `probes`."""
    codes, weights = examples.frame.codes, examples.frame.weights
    if codes is None or probes is None:
        return None
    if examples.given_kernel is not None and (basis := examples.basis) is not None and basis.columns is not None:
        rows = take_rows(examples.x, examples.frame.index)
        weights = to_host(_without_anchors(basis.scaler, basis.columns.anchors, rows, weights))
    if solution.residuals is not None:  # Conjugate gradients have none. They serve far more rows than anchors.
        spare = _spare(solution.probed, take_rows(probes.targets, probes.numbers))
        z = held_out(z, *trim((solution.residuals, spare), len(z)))
    return midway(z, codes, weights)
