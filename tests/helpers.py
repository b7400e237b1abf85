"""Small data sets and plain references. Tests share shapes, because compiling is most of their time."""

import jax
import numpy as np
from scipy.spatial.distance import cdist

KEY = jax.random.key(0)


def blobs(n=60, d=5, classes=3, seed=0, dtype=np.float32):
    """Classes that differ in the first two columns. The other columns are louder noise."""
    random, y = np.random.default_rng(seed), np.arange(n) % classes
    x = random.standard_normal((n, d))
    x[:, 2:] *= 5
    x[:, :2] += 3 * np.column_stack([np.cos(2 * np.pi * y / classes), np.sin(2 * np.pi * y / classes)])
    return x.astype(dtype), y


def random_pairs(x, y, m=80, seed=0):
    random = np.random.default_rng(seed)
    left = random.integers(len(x), size=m)
    right = (left + random.integers(1, len(x), size=m)) % len(x)
    return x[left], x[right], y[left] == y[right]


def standardized(x):
    return (x - x.mean(axis=0)) / (3 * x.std(axis=0))


def paper_gamma(x):
    return 0.5 / cdist(x, x).mean() ** 2


def assert_close(actual, expected, tolerance=1e-4):
    """Relative to the largest expected entry."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    assert np.isfinite(actual).all()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def assert_same_distances(a, b, tolerance=1e-4):
    assert_close(cdist(a, a), cdist(b, b), tolerance)
