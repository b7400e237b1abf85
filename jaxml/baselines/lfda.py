"""Local Fisher discriminant analysis."""

import functools
from typing import Unpack

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxml import learn
from jaxml._inputs import settings
from jaxml._model.result import Fit
from jaxml._runtime.blocks import map_rows, with_settings
from jaxml._runtime.jit import jit
from jaxml._runtime.numerics import dot, eigh, nonzero, safe_sqrt
from jaxml._runtime.placement import gather_shards
from jaxml._runtime.tracing import broadcasting
from jaxml._space.space import is_linear, with_same_pairs
from jaxml.baselines import _scatter
from jaxml.baselines._options import LabelOptions, for_the_space
from jaxml.typing import Labels, Rows

__all__ = ["fit"]

_Rows = tuple[Array, Array, Array]
"""Rows that are centred on their classes and sorted by them, with their classes and weights."""


def _table(largest: int, data: _Rows, rows: Array) -> tuple[Array, Array, Array]:
    """A window of row numbers that holds all the classmates of `rows`, the squares to it, and which are classmates."""
    x, classes, weights = data
    size = min(len(rows) + 2 * largest, len(x))
    window = jnp.clip(rows[0] - largest, 0, len(x) - size) + jnp.arange(size)
    a, b = x[rows], x[window]
    squares = jnp.maximum((a**2).sum(axis=1)[:, None] + (b**2).sum(axis=1) - 2 * dot(a, b.T), 0)
    return window, squares, (classes[rows, None] == classes[window]) & (weights[window] > 0)


def _reach(largest: int, k: int, data: _Rows, rows: Array) -> Array:
    _, squares, mates = _table(largest, data, rows)
    # Copies of a row do not count, or k of them would cut it off from its class.
    rounding = max(16 * np.finfo(squares.dtype).eps, 1e-12) * (data[0][rows] ** 2).sum(axis=1, keepdims=True)
    farthest = (squares * mates).max(axis=1, keepdims=True)
    squares = jnp.where(mates & (squares > rounding), squares, farthest)
    order = lax.top_k((-squares / nonzero(farthest)).astype("float32"), min(k, squares.shape[1]))[1]
    return safe_sqrt(jnp.take_along_axis(squares, lax.optimization_barrier(order)[:, -1:], axis=1)[:, 0])


def _pulls(largest: int, shared: tuple[_Rows, Array], rows: Array) -> Array:
    """Σⱼ wᵢ wⱼ Aᵢⱼ (xᵢ - xⱼ) over the classmates j of each row i."""
    (x, _, weights), reach = shared
    window, squares, mates = _table(largest, shared[0], rows)
    links = (
        mates * weights[rows, None] * weights[window] * jnp.exp(-squares / nonzero(reach[rows, None] * reach[window]))
    )
    return links.sum(axis=1)[:, None] * x[rows] - dot(links, x[window])


@jit("k", "largest", "reduced")
def _discriminants(k: int, data: _scatter.Groups, largest: int, reduced: bool) -> tuple[Array, Array]:
    (u, classes, weights), n = data[:3], data.weights.sum()
    residuals, masses, counts = data.residuals()
    rows, numbers, width = (residuals, classes, weights), jnp.arange(len(u)), max(8 * largest, 2**13)
    reach = map_rows(with_settings(_reach, (largest, k)), rows, numbers, width=width)
    pulls = map_rows(with_settings(_pulls, (largest,)), (rows, reach), numbers, width=width)
    within = dot(residuals.T / nonzero(masses), pulls)
    # Pairs across classes weigh 1/n. They are all the pairs, less those within a class.
    across = dot(u.T * weights, u) - dot(residuals.T * (weights * masses * (counts > 1) / n), residuals)
    between, whitener = across + dot(residuals.T, pulls) / n - within, data.whitener(within / n)
    values, vectors = eigh(dot(whitener.T, dot(between, whitener)) / n)
    return dot(whitener, vectors) * safe_sqrt(values), -values


@broadcasting()
def fit(
    x: Rows, y: Labels, *, key: Array | None = None, rank: int | None = None, k: int = 7,
    lam: ArrayLike | None = None, **options: Unpack[LabelOptions],
) -> Fit:  # fmt: skip
    """Find Fisher's discriminant directions, with each same-class pair weighted by its affinity exp(-d² / σᵢσⱼ).

    Each direction has unit local scatter within classes, and is then weighted by the root of its eigenvalue.

    Args:
        rank: This many directions are kept. By default all are.
        k: The local scale σᵢ is the distance from row i to its k-th nearest classmate, not counting its duplicates.
        lam: This share of its mean eigenvalue is added to the diagonal of the within-class scatter. The default is
            0.001, or 0.1 with a kernel.
        **options: These are the keywords of `learn.space` except `targets`.

    Returns:
        A `Fit` whose `objective` is minus the sum of the eigenvalues kept.

    Examples:
        >>> import jax
        >>> x = [[0.0, 0.0], [0.1, 5.0], [0.0, 2.0], [1.0, 0.1], [1.1, 4.9], [1.1, 3.0]]
        >>> distances = fit(x, [0, 0, 0, 1, 1, 1], key=jax.random.key(0)).metric.distance(x[0], x)
        >>> bool(distances[2] < distances[3])
        True

    References:
        Sugiyama, Dimensionality Reduction of Multimodal Labeled Data by
        Local Fisher Discriminant Analysis, JMLR 8, 2007.
    """
    k = settings.count(k, "k")
    space = with_same_pairs(learn.space(x, y, key=key, **for_the_space(options, LabelOptions)))
    if lam is None:
        lam = 1e-3 if is_linear(space) else 0.1
    assert space.codes is not None
    return _scatter.fit(functools.partial(_discriminants, k), space, gather_shards(space.codes), rank, lam)
