"""From the user's labels or pairs to a problem in coordinates, and from an operator to a result."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxml._inputs import arrays, labels, settings
from jaxml._model.result import Fit
from jaxml._runtime.blocks import on_every_device
from jaxml._runtime.compilation import compiled, is_traced
from jaxml._runtime.pytree import pytree, static
from jaxml._solvers.pairs import LabelledPairs, ListedPairs, Pairs
from jaxml._space import coordinates as _coordinates
from jaxml._space import examples as _examples
from jaxml._space.coordinates import Coordinates
from jaxml._space.examples import Examples
from jaxml.maurer._objective import Terms

# Above this many labelled rows, the reported objective is a mean over random batches.
_ALL_PAIRS_ROWS = 20_000
_ESTIMATE_BATCHES = (16, 2048)


@pytree
class MaurerFit(Fit):
    """A `Fit` that also knows its objective's settings, for `certify` and `risk_bound`."""

    steps: Array
    _terms: Terms
    gap: Array | None = None
    """From `solve_convex` and `certify`: the objective is at most this far above the global optimum."""
    state: Any = None
    """From `fit_stream`: pass it back as `state=` to go on training."""

    _shown = ("gap", "steps")

    @property
    def margin(self) -> tuple[Array, Array]:
        """The margins of same and of different pairs."""
        return self._terms.margin


@pytree
class PairProblem:
    coordinates: Coordinates
    pairs: Pairs
    terms: Terms
    batch_size: int | None = static(default=None)

    @property
    def draws(self) -> int:
        return 0 if self.batch_size is None else self.pairs.draws(self.batch_size)

    def loss(self, operator: Array, bits: Any = ()) -> Array:
        rows, pairs = self.pairs.batch(bits) if len(bits) else (None, self.pairs)
        return pairs.mean(self.terms, self.coordinates.embed(operator, rows)) + self.terms.penalty(operator)


def from_labels(x: Any, y: Any, **shared: Any) -> tuple[Examples, LabelledPairs]:
    examples = _examples.check(x, y, **shared)
    codes, weights = on_every_device((examples.codes, examples.weights))
    labels.require_same_pairs(codes)
    return examples, LabelledPairs.of(codes, weights, examples.x.dtype)


def stack_pairs(xa: Any, xb: Any, same: Any, sample_weight: Any = None) -> tuple[Any, ListedPairs, Any]:
    """All the rows, the pairs among them, and whether the weights are valid."""
    xa, xb = arrays.rows(xa, "xa"), arrays.rows(xb, "xb")
    arrays.same_length(xa, "xa", xb, "xb")
    arrays.same_width(xa, "xa", xb, "xb")
    same = labels.same_flags(same, xa, "xa")
    x = (np if isinstance(xa, np.ndarray) and isinstance(xb, np.ndarray) else jnp).concatenate(
        [xa, xb.reshape(xa.shape)]
    )
    weights, valid = arrays.sample_weights(sample_weight, x[: len(xa)], "xa")
    weights = np.ones(len(xa), arrays.float_type(x)) if weights is None else weights
    place = np.arange(len(xa), dtype=np.int32)
    return x, ListedPairs(place, place + len(xa), same, weights / len(xa)), valid  # type: ignore[arg-type]


def from_pairs(xa: Any, xb: Any, same: Any, sample_weight: Any = None, **shared: Any) -> tuple[Examples, ListedPairs]:
    x, pairs, valid = stack_pairs(xa, xb, same, sample_weight)
    row_weights = None
    if sample_weight is not None and not is_traced(pairs):
        kept = np.flatnonzero(pairs.weights)
        x, place = x[np.concatenate([kept, kept + len(pairs)])], np.arange(len(kept), dtype=np.int32)
        pairs = ListedPairs(place, place + len(kept), pairs.same[kept], pairs.weights[kept])  # type: ignore[arg-type]
        row_weights = np.tile(pairs.weights, 2)
    elif sample_weight is not None:
        row_weights = jnp.tile(pairs.weights, 2)  # type: ignore[assignment]
    valid &= labels.require_both_kinds(pairs.same)
    if shared.get("kernel") is not None and not is_traced(x, pairs):
        # Pairs usually share their points, and a kernel's cost is cubic in the number of points.
        first, place = arrays.distinct_rows(np.asarray(x))
        x, row_weights = x[first], np.bincount(place, row_weights)
        pairs = dataclasses.replace(pairs, left=place[pairs.left], right=place[pairs.right])
    examples = _examples.check(x, labelled=False, sample_weight=row_weights, **shared)
    pairs = dataclasses.replace(pairs, weights=arrays.cast(pairs.weights, examples.x.dtype))
    return dataclasses.replace(examples, valid=examples.valid & valid), pairs


def check_batch(data: tuple[Any, ...], sample_weight: Any = None) -> tuple[Any, Pairs]:
    """The raw rows and the pairs of `(x, y)` or `(xa, xb, same)`."""
    if len(data) == 3:
        return stack_pairs(data[0], data[1], data[2], sample_weight)[:2]
    if len(data) != 2:
        raise ValueError(f"The data must be x, y or xa, xb, same; got {len(data)} arguments.")
    x = arrays.rows(data[0])
    codes, weights = labels.encode(data[1], x).codes, arrays.sample_weights(sample_weight, x)[0]
    return x, LabelledPairs.of(codes, weights, arrays.float_type(x))


def revisit(fit: MaurerFit, data: tuple[Any, ...], sample_weight: Any = None) -> tuple[Any, Pairs]:
    """A finished fit's training data."""
    if not isinstance(fit, MaurerFit):
        raise TypeError(f"fit must be a result of maurer, got {type(fit).__name__}.")
    settings.not_traced("A bound", fit, data)
    return check_batch(data, sample_weight)


def coordinates_for(
    examples: Examples, terms: Terms, anchors: Any, rescale: bool, key: Any, progress: bool | None
) -> Coordinates:
    coordinates = _coordinates.build(examples, anchors, key, terms.strength, progress)
    return _coordinates.to_unit_diameter(coordinates) if rescale else coordinates


@compiled()
def finish(problem: PairProblem, operator: Array) -> tuple[Any, Array, Array]:
    """The metric's feature map and matrix, and its objective."""
    features, weights = problem.coordinates.model(operator)
    if isinstance(problem.pairs, LabelledPairs) and len(problem.pairs) > _ALL_PAIRS_ROWS:
        count, size = _ESTIMATE_BATCHES
        bits = jax.random.bits(jax.random.key(0), (count, problem.pairs.draws(size)), jnp.uint32)
        return features, weights, jax.lax.map(lambda row: problem.loss(operator, row), bits).mean()
    risk = problem.pairs.mean(problem.terms, problem.coordinates.as_served(operator, weights))
    return features, weights, risk + problem.terms.penalty(operator)
