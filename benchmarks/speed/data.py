"""The arrays that the timed jobs take."""

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits

from benchmarks import harness, maurer_table
from jaxml import datasets, landmarks


def scaled(name):
    x, y, x_test, y_test = harness.split(datasets.load(name))
    x, x_test = harness.standardized(x, x_test)
    sample = x[np.random.default_rng(0).permutation(len(x))[:3000]]
    return {
        "x": x,
        "y": y,
        "x_test": x_test,
        "y_test": y_test,
        "gamma": np.float32(0.5 / cdist(sample, sample).mean() ** 2),
    }


def glyphs():
    """glyphs.npz from the data folder if it is there, else the same task rendered afresh."""
    try:
        x, y, *_ = harness.split(datasets.load("glyphs"))
    except ValueError:
        x, y, *_ = maurer_table.TASKS["rotation+scale"]()
    return {"x": x, "y": y, "steps": 10**6}


def letters():
    x, y, *_ = maurer_table.handwriting()
    return {"x": x, "y": y, "steps": 10**6}


def digit_pairs():
    """Half same and half different, scaled to diameter 1."""
    x, y = load_digits(return_X_y=True)
    x, random, same = x / cdist(x, x).max(), np.random.default_rng(0), np.arange(2000) < 1000
    left = random.integers(len(x), size=2000)
    right = [
        random.choice(np.flatnonzero(((y == y[i]) == kind) & (np.arange(len(x)) != i)))
        for i, kind in zip(left, same, strict=True)
    ]
    return {"xa": x[left], "xb": x[right], "same": same}


def with_landmarks():
    data = scaled("letter")
    return {"x": data["x"], "y": data["y"], "landmarks": data["x"][np.asarray(landmarks.select(data["x"], 26))]}


def clusters(n, d, **extra):
    random = np.random.default_rng(0)
    centres, y = 3 / d**0.5 * random.standard_normal((10, d), np.float32), random.integers(10, size=n)
    return {"x": centres[y] + random.standard_normal((n, d), np.float32), "y": y} | extra


def equal_classes(n, d, classes):
    random, y = np.random.default_rng(0), np.arange(n) % classes
    centres = 3 / d**0.5 * random.standard_normal((classes, d), np.float32)
    return {"x": centres[y] + random.standard_normal((n, d), np.float32), "y": y}
