"""SCML's dictionary: Fisher discriminant directions of local regions."""

import numpy as np

from jaxml._pairs.classes import ClassIndex

_SCALES = (10, 20, 50)
_SHRINKAGE = 0.5
_LLOYD_ROUNDS = 10
_BLOCK_ELEMENTS = 2**22
# A region takes its rows from at most so many classes, the nearest, so that its cost does not grow with them all.
_CLASSES_PER_REGION = 32


def _discriminants(regions: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Unit directions that separate the classes, best first, as the columns of one matrix a region.

    Each region has `sizes[0]` rows of the first class, then `sizes[1]` of the second, and so on.
    """
    x, span = regions - regions.mean(axis=1, keepdims=True), None
    if x.shape[2] > x.shape[1]:
        span, upper = np.linalg.qr(x.mT)
        x = upper.mT
    width = x.shape[2]
    means = np.add.reduceat(x, np.cumsum(sizes) - sizes, axis=1) / sizes[:, None]
    spread = x - np.repeat(means, sizes, axis=1)
    # A region has few rows for its dimension, so its scatter is shrunk toward a sphere.
    ridge = np.sum(_SHRINKAGE * spread**2 + 1e-6 * x**2, axis=(1, 2), keepdims=True) / width + 1e-30
    between = means.mT * np.sqrt(sizes)
    solved = np.linalg.solve(spread.mT @ spread + ridge * np.eye(width), between)
    directions = solved @ np.linalg.eigh(between.mT @ solved)[1][..., ::-1][..., : min(len(sizes) - 1, width)]
    directions = directions if span is None else span @ directions
    return directions / np.maximum(np.linalg.norm(directions, axis=1, keepdims=True), 1e-300)


def _lloyd(x: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """k-means, where an empty cluster keeps its place. SciPy's would start BLAS threads that compete with NumPy's."""
    for _ in range(_LLOYD_ROUNDS):
        members = np.arange(len(centres))[:, None] == np.argmin(
            np.sum(centres**2, axis=1) - x @ (2 * centres.T), axis=1
        )
        sizes = members.sum(axis=1, keepdims=True)
        centres = np.where(sizes > 0, members @ x / np.maximum(sizes, 1), centres)
    return centres


def local_discriminants(x: np.ndarray, codes: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Up to `count` unit vectors, as columns, from regions of a few sizes around k-means centres."""
    x, codes = x.astype(np.float64), np.unique(codes, return_inverse=True)[1]
    members = ClassIndex.of(codes).members()
    crowded = len(members) > _CLASSES_PER_REGION
    per_region = min(min(len(members), _CLASSES_PER_REGION) - 1, x.shape[1]) * len(_SCALES)
    seeds = x[random.choice(len(x), min(-(-count // per_region), len(x)), replace=False)]
    centres = _lloyd(x, seeds)
    norms = np.sum(x**2, axis=1)
    bases: list[np.ndarray] = []
    block = 1 if crowded else max(_BLOCK_ELEMENTS // max(len(x), max(_SCALES) * len(members) * x.shape[1]), 1)
    for start in range(0, len(centres), block):
        squares = norms - 2 * centres[start : start + block] @ x.T
        near = members
        if crowded:
            np.minimum.at(closest := np.full(len(members), np.inf), codes, squares[0])
            near = [members[code] for code in np.argsort(closest)[:_CLASSES_PER_REGION]]
        ranked = [rows[np.argsort(squares[:, rows])] for rows in near]
        for scale in _SCALES:
            nearest = [rows[:, :scale] for rows in ranked]
            bases.extend(_discriminants(x[np.hstack(nearest)], np.array([rows.shape[1] for rows in nearest])))
    found = np.hstack(bases)
    return found[:, np.sort(random.permutation(found.shape[1])[:count])]


def from_triplets(near: np.ndarray, far: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Unit vectors along which a few triplets' `far` differences most exceed their `near` ones."""
    bases: list[np.ndarray] = []
    for attempt in range(count):
        chosen = random.choice(len(near), min(_SCALES[attempt % len(_SCALES)], len(near)), replace=False)
        span, upper = np.linalg.qr(np.vstack([far[chosen], near[chosen]]).astype(float).T)
        values, vectors = np.linalg.eigh(upper * np.repeat([1, -1], len(chosen)) @ upper.T)
        bases.extend((span @ vectors[:, ::-1][:, : max(np.sum(values > 0.1 * values[-1]), 1)]).T)
        if len(bases) >= count:
            break
    return np.column_stack(bases[:count])
