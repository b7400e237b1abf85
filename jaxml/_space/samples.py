"""Which rows stand for a training set when a width, a λ or a threshold is estimated."""

from typing import Any

import numpy as np

from jaxml._runtime.blocks import sample_index
from jaxml._runtime.tracing import is_traced, namespace

_GROUP = 4
_LEAST_OUTSIDERS = 8


def scattered(n: int, size: int, weights: Any) -> Any:
    """At most `size` rows, none of weight 0. Under a transformation, such rows only fill what is left."""
    if is_traced(weights) and n > size:
        shuffled = np.random.default_rng(0).permutation(n).astype(np.int32)
        xp = namespace(weights)
        return xp.asarray(shuffled)[xp.argsort(weights[shuffled] == 0, stable=True)[:size]]
    if weights is None or is_traced(weights):
        return sample_index(n, size)
    counted = np.flatnonzero(weights)
    return counted[sample_index(len(counted), size)]


def with_pairs(index: np.ndarray, codes: np.ndarray, weights: Any) -> np.ndarray:
    """`index`, or as many other rows if it has too few same or different pairs to speak for the set."""
    counted = np.arange(len(codes)) if weights is None else np.flatnonzero(weights)
    if len(index) == len(counted):
        return index
    sizes, sampled = np.bincount(codes if weights is None else codes[counted]), np.bincount(codes[index])
    if np.sum(sampled[codes[index]] > 1) < len(index) / 2 and sizes.max() > 1:
        index = _in_groups(counted, codes, sizes, len(index))
        sampled = np.bincount(codes[index])
    others = len(counted) - sizes[sampled.argmax()]
    if len(index) - sampled.max() < min(_LEAST_OUTSIDERS, others) < len(index) / 2:
        outsiders = counted[codes[counted] != sampled.argmax()]
        added = outsiders[sample_index(len(outsiders), _LEAST_OUTSIDERS)]
        index = np.concatenate([added, index[codes[index] == sampled.argmax()]])[: len(index)]
    return np.sort(index)


def _in_groups(counted: np.ndarray, codes: np.ndarray, sizes: np.ndarray, size: int) -> np.ndarray:
    """Small groups of classmates in random order, then the rows that have none."""
    random = np.random.default_rng(0)
    rows = random.permutation(counted)
    rows = rows[np.argsort(codes[rows], kind="stable")]
    starts = (np.cumsum(sizes) - sizes)[codes[rows]]
    groups = starts + (np.arange(len(rows)) - starts) // _GROUP * _GROUP
    return rows[np.argsort(random.random(len(rows))[groups] + (sizes[codes[rows]] < 2), kind="stable")[:size]]
