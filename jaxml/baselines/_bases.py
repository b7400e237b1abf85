"""SCML's dictionary: Fisher discriminant directions of local regions."""

import warnings

import numpy as np
import scipy.linalg

_SCALES = (10, 20, 50)
_SHRINKAGE = 0.5
_LLOYD_ROUNDS = 10


def _discriminants(x: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Unit directions that separate the classes of `x`, best first, as columns."""
    x, span = x - x.mean(axis=0), None
    if x.shape[1] > len(x):
        span, upper = np.linalg.qr(x.T)
        x = upper.T
    _, place, sizes = np.unique(codes, return_inverse=True, return_counts=True)
    means = (np.eye(len(sizes))[place].T @ x) / sizes[:, None]
    within = (x - means[place]).T @ (x - means[place])
    # A region has few rows for its dimension, so its scatter is shrunk toward a sphere.
    ridge = _SHRINKAGE * np.trace(within) / len(within) + 1e-6 * np.sum(x**2) / len(within) + 1e-30
    between = means.T * np.sqrt(sizes)
    solved = scipy.linalg.solve(within + ridge * np.eye(len(within)), between, assume_a="pos")
    directions = solved @ np.linalg.eigh(between.T @ solved)[1][:, ::-1][:, : min(len(sizes) - 1, x.shape[1])]
    directions = directions if span is None else span @ directions
    return directions / np.maximum(np.linalg.norm(directions, axis=0), 1e-300)


def local_discriminants(x: np.ndarray, codes: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Up to `count` unit vectors, as columns, from regions of a few sizes around k-means centres."""
    from scipy.cluster.vq import kmeans2

    x, members = x.astype(np.float64), [np.flatnonzero(codes == code) for code in np.unique(codes)]
    per_region = min(len(members) - 1, x.shape[1]) * len(_SCALES)
    seeds = x[random.choice(len(x), min(-(-count // per_region), len(x)), replace=False)]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="One of the clusters is empty")  # It keeps its place, which is fine.
        centres = kmeans2(x, seeds, iter=_LLOYD_ROUNDS, minit="matrix")[0]
    norms, bases = np.sum(x**2, axis=1), []
    for centre in centres:
        squares = norms - 2 * x @ centre
        ranked = [rows[np.argsort(squares[rows], kind="stable")] for rows in members]
        for scale in _SCALES:
            region = np.concatenate([rows[:scale] for rows in ranked])
            bases.append(_discriminants(x[region], codes[region]))
    found = np.hstack(bases)
    return found[:, np.sort(random.permutation(found.shape[1])[:count])]
