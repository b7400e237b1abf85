"""Scoring a whole path of λ by leave-one-out formulas, from one eigendecomposition."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxml._model import kernel as _kernel
from jaxml._runtime.blocks import sample_index
from jaxml._runtime.compilation import compiled
from jaxml._runtime.numerics import dot, nonzero, outer_gram
from jaxml._solvers.neighbors import nearest
from jaxml._space.examples import SAMPLE_ROWS, Examples
from jaxml.rvml._targets import Targets

_DECADES = 9
_LINEAR_SAMPLE_ROWS = 8192


class Path(NamedTuple):
    lams: Array
    """For the whole training set."""
    accuracy: Array
    """1-NN, or 0 without labels. It is -1 where λ is lost in rounding."""
    error: Array
    """The mean squared distance from the virtual point."""


@compiled("per_decade")
def path(
    kernel: Any, scaler: Any, x: Array, targets: Targets, codes: Any, weights: Any, total_rows: Any, per_decade: int = 1
) -> Path:
    """Leave each row out in turn, and look it up among the others' embeddings.

    `x` may be a sample of `total_rows`. The ridge λn, which acts as a noise variance, then carries over.
    """
    kernel, x, v, weights = lax.stop_gradient((kernel, scaler(x), targets.dense(x.dtype), weights))
    weights = jnp.ones(len(x), x.dtype) if weights is None else weights
    root = jnp.sqrt(weights)[:, None]
    if kernel is None or (isinstance(kernel, _kernel.BuiltInKernel) and kernel.name == "linear"):
        # Each centred row is minus the sum of the others, and would leak. An intercept undoes that.
        kernel, v = None, v - dot(weights, v) / len(x)
        x = jnp.column_stack([x, jnp.full(len(x), jnp.sqrt(nonzero(jnp.sum(x**2) / len(x))))])
    thin = kernel is None and 2 * x.shape[1] <= len(x)
    if thin:
        values, directions = jnp.linalg.eigh(outer_gram((root * x).T))
        vectors = dot(root * x, directions)
    else:
        gram = outer_gram(x) if kernel is None else _kernel.gram(kernel, x, x)
        values, vectors = jnp.linalg.eigh(root * gram * root.T)
    values, projected = jnp.maximum(values, 0), dot(vectors.T, root * v)
    top = nonzero(values[-1])

    def score(lam: Array) -> tuple[Array, Array]:
        inverse = 1 / (values + lam * total_rows)
        explained, leverage = (
            dot(vectors, inverse[:, None] * projected) / nonzero(root),
            dot(vectors**2, inverse)[:, None],
        )
        # The dual form gives 1 - leverage directly, which matters when the fit interpolates.
        residual = v - explained if thin else explained * lam * total_rows
        held_out = residual / (1 - leverage) if thin else explained / leverage
        error = dot(weights, jnp.sum(held_out**2, axis=1)) / len(x)
        if codes is None:
            return jnp.zeros_like(error), error
        neighbours = nearest(v - held_out, v - residual, 1, jnp.arange(len(x), dtype=jnp.int32), weights > 0)[1][:, 0]
        return dot(weights, (codes[neighbours] == codes).astype(x.dtype)) / len(x), error

    exponents = jnp.ceil(jnp.log10(top / total_rows)) + 1 - jnp.arange(_DECADES * per_decade + 1) / per_decade
    lams = (10**exponents).astype(x.dtype)
    accuracy, error = lax.map(score, lams)
    usable = (lams >= jnp.finfo(x.dtype).eps * top / len(x)) & jnp.isfinite(error)
    return Path(lams, jnp.where(usable, accuracy, -1), jnp.where(usable, error, jnp.inf))


def best(accuracy: Array, error: Array) -> Array:
    """The most accurate candidate and, among equals, the one of least error."""
    return jnp.argmin(jnp.where(accuracy >= accuracy.max() - 1e-6, error, jnp.inf))


@compiled()
def _best_lam(scores: Path) -> Array:
    return scores.lams[best(scores.accuracy, scores.error)]


def choose_lam(examples: Examples, targets: Targets) -> Array:
    n, d = examples.x.shape
    index = sample_index(n, _LINEAR_SAMPLE_ROWS if examples.kernel is None and d < SAMPLE_ROWS else SAMPLE_ROWS)
    sample = examples.take(index)
    codes = None if sample.labels is None else sample.codes
    return _best_lam(path(examples.kernel, examples.scaler, sample.x, targets.take(index), codes, sample.weights, n))
