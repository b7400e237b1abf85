"""RVML's threshold, from where it would put rows that it was not trained on.

A kernel, or a linear map on wide rows, fits its training rows almost exactly, so their distances say nothing of new
rows'. Leaving a row out moves its embedding z by (z - v) h / (1 - h), where h is its leverage: the fitted value, at
that row, of a target that is 1 there and 0 elsewhere. Such a target is called a probe here, and is solved for along
with the virtual points. In a large set several rows share one probe, with random signs, which adds a little noise to
h. Exact copies of a row share its place in a probe, and so are left out with it.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxml._model.features import Chain, Standardize
from jaxml._ridge.systems import Probed, Solution
from jaxml._runtime.blocks import map_rows
from jaxml._runtime.jit import jit
from jaxml._runtime.numerics import hashed, nonzero, safe_sqrt, segment_sum, weighted_mean
from jaxml._runtime.placement import gather_shards, take_rows
from jaxml._runtime.tracing import constant, to_host
from jaxml._runtime.types import AnyArray
from jaxml._space import supervision
from jaxml._space.coordinates import Basis
from jaxml._space.examples import Examples
from jaxml._space.frame import Frame
from jaxml._space.thresholds import midway
from jaxml.rvml import _held_out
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


def needs_probes(examples: Examples, basis: Basis | None) -> bool:
    if examples.codes is None:
        return False
    if examples.kernel is None:
        return has_few_rows(supervision.most_rows(examples), examples.x.shape[1])
    columns = None if basis is None else basis.columns
    return columns is None or supervision.most_rows(examples) < _ROWS_PER_ANCHOR * len(columns.anchors)


def marks(values: AnyArray, columns: AnyArray) -> Array:
    """An integer for each entry, and 0 for a 0. Their sum tells a row from all but its copies, whatever the units."""
    bits = constant(jnp.asarray(values)).astype("float32").view("uint32")
    return jnp.where(values == 0, 0, hashed(bits ^ hashed(columns.astype("uint32") + 1)))


def _signatures(_: None, x: Array) -> Array:
    return marks(x, jnp.arange(x.shape[1])).sum(axis=1, dtype="uint32")


def signs(signatures: AnyArray, dtype: DTypeLike) -> Array:
    """+1 or -1 at random, and the same for copies."""
    return 1 - 2 * (hashed(signatures.astype("uint32") + 1) >> 31).astype(dtype)


class Probes(NamedTuple):
    """Targets that reveal the leverages of the frame's rows."""

    numbers: Array
    """Of those rows."""
    targets: Array
    """At all the rows."""
    shares: Array
    """For each of the frame's rows, its share of the weight, with its copies'. The first of several has all of that."""


@jit()
def _probes(signatures: Array, codes: Array, weights: Array, index: Array) -> Probes:
    size, dtype = len(index), weights.dtype
    count = min(max(_PROBED_NUMBERS // len(codes), _LEAST_PROBES), size)
    # A copy with another label is another row.
    matches = (signatures[:, None] == signatures[index]) & (codes[:, None] == codes[index])
    place = jnp.where(matches.any(axis=1), matches.argmax(axis=1), size)
    own = np.eye(count, dtype=dtype)[np.arange(size) % count] * np.sign(
        np.random.default_rng(0).uniform(-1, 1, (size, 1))
    ).astype(dtype)
    targets = jnp.asarray(np.vstack([own, 0 * own[:1]]))[place]
    return Probes(index, targets, segment_sum(weights, place, size + 1)[:size] / weights.sum())


def probes_for(examples: Examples, basis: Basis | None, frame: Frame) -> Probes | None:
    if not needs_probes(examples, basis):
        return None
    signatures = map_rows(_signatures, None, examples.x, width=examples.x.shape[1])
    weights = np.ones(len(signatures), examples.dtype) if examples.weights is None else examples.weights
    return _probes(*gather_shards((signatures, examples.codes, weights)), frame.index)


def probed_rows(probes: Probes, examples: Examples, targets: Targets) -> Probed:
    """Its rows are still to be put in the system's coordinates, and its points made dense."""
    x, points, own = take_rows((examples.x, targets, to_host(probes.targets)), to_host(probes.numbers))
    return Probed(x, points, own, probes.shares)


def solve_with_probes(
    solve: Callable[[Array | None], Solution], probes: Probes | None, weights: Array, centred: bool
) -> Solution:
    """`solve(the probes' targets)`, with the residuals of the frame's rows alone, as a primal system has them."""
    if probes is None:
        return solve(None)
    solution = solve(probes.targets - centred * weighted_mean(probes.targets, weights))
    assert solution.residuals is not None and solution.probed is not None
    residuals = solution.residuals - centred * weighted_mean(solution.residuals, weights)
    return solution._replace(residuals=residuals[probes.numbers], probed=solution.probed[probes.numbers])


@jit()
def held_out(z: Array, residuals: Array, spare: Array) -> AnyArray:
    """The embeddings `z` if each row were left out, from their `residuals` v - z and from `spare`, which is 1 - h."""
    points = z + residuals
    farthest = _FARTHEST * safe_sqrt(((points - points[0]) ** 2).sum(axis=1).max())
    spare = jnp.where(abs(1 - spare) > 64 * np.finfo(z.dtype).eps, spare, 1)  # A huge λ leaves h only its rounding.
    spare = jnp.maximum(spare, safe_sqrt((residuals**2).sum(axis=1)) / nonzero(farthest))
    return points - _held_out.residuals(residuals, _held_out.Complement(spare))


@jit()
def _as_if_left_out(z: Array, residuals: Array, probed: Array, probes: Probes) -> AnyArray:
    return held_out(z, residuals, (probed * probes.targets[probes.numbers]).sum(axis=1))


@jit()
def _without_anchors(scaler: Standardize | Chain, anchors: Array, x: Array, weights: Array) -> Array:
    """Even if an anchor is left out, its own feature stays in the fit. So anchors count only if few other rows do."""
    signatures = _signatures(None, jnp.concatenate([scaler(x), anchors]))
    others = weights * ~(signatures[: len(x), None] == signatures[len(x) :]).any(axis=1)
    return jnp.where((others > 0).sum() >= _LEAST_ROWS, others, weights)


def of(
    frame: Frame, rows: AnyArray, z: AnyArray, basis: Basis | None, solution: Solution, probes: Probes | None
) -> AnyArray | None:
    """From the frame's `rows` and their embeddings `z`, and from what the solver found of the `probes`."""
    if probes is None:
        return None
    weights = frame.weights
    if basis is not None and basis.columns is not None:
        weights = _without_anchors(basis.scaler, basis.columns.anchors, rows, weights)
    if solution.residuals is not None:  # Conjugate gradients have none. They serve far more rows than anchors.
        z = _as_if_left_out(z, solution.residuals, solution.probed, probes)
    return midway(z, frame.codes, weights)
