"""What must not change a learned distance: units, offsets, the order of rows, names of classes, rows of weight 0."""

import functools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import blobs
from tests.learners import FROM_LABELS, LEARNERS, over, taking

X, Y = blobs(d=6)
seeds = st.integers(0, 2**20)
quick = settings(max_examples=3)
# These draw rows by position, so another order is another draw.
BY_POSITION = ("rvml_anchors", "maurer_stream", "scml", "scml_local", "itml", "mmc", "lsml", "sdml")
# Rounding moves most learners by 3e-5 at most. It can change a hinge's active set, or a tree's splits.
TOLERANCES = {"lmnn": 3e-3, "lsml": 3e-3, "scml_local": 2e-2, "gblmnn": 5e-2}


def distances(name, x, y, at=None, **options):
    return np.asarray(LEARNERS[name](x, y, **options).metric.pairwise(x if at is None else at))


@functools.cache
def expected(name):
    return distances(name, X, Y)


def change(name, found):
    return np.abs(found - expected(name)).mean() / expected(name).mean()


def assert_unchanged(name, found):
    assert change(name, found) < TOLERANCES.get(name, 1e-3)


@over(LEARNERS)
@quick
@given(seed=seeds)
def test_units_and_offsets_of_columns(name, seed):
    random = np.random.default_rng(seed)
    assert_unchanged(name, distances(name, (X + random.uniform(-1e3, 1e3, 6)) * 10 ** random.uniform(-9, 9, 6), Y))


@over([name for name in FROM_LABELS if name not in BY_POSITION])
@quick
@given(order=st.permutations(range(60)))
def test_order_of_rows(name, order):
    assert_unchanged(name, distances(name, X[list(order)], Y[list(order)], X))


@over(BY_POSITION)
def test_another_order_is_only_another_draw(name):
    """Averaged over orders, the draws cancel. Wrong labels must then be far worse than that."""
    orders = [np.random.default_rng(seed).permutation(60) for seed in range(8)]
    first, second = (
        np.mean([distances(name, X[order], Y[order], X) for order in half], axis=0) for half in (orders[:4], orders[4:])
    )
    mislabelled = np.mean([distances(name, X[order], Y, X) for order in orders[:4]], axis=0)
    assert np.abs(first - second).mean() < 0.6 * np.abs(first - mislabelled).mean()


@over([name for name in LEARNERS if name != "rvml_cross_validate"])  # Its folds are dealt class by class.
@quick
@given(names=st.lists(st.text("abc", min_size=1), min_size=3, max_size=3, unique=True))
def test_names_of_classes(name, names):
    assert_unchanged(name, distances(name, X, np.array(names)[Y]))


@over([name for name in taking("sample_weight") if name in FROM_LABELS])
@quick
@given(seed=seeds)
def test_rows_of_weight_0(name, seed):
    random = np.random.default_rng(seed)
    places = random.integers(60, size=4)
    x, y = np.insert(X, places, 1e6 * random.standard_normal((4, 6)), axis=0), np.insert(Y, places, [0, 1, 2, 2])
    assert_unchanged(name, distances(name, x, y, X, sample_weight=np.insert(np.full(60, 7.0), places, 0)))


@over(["rvml_kernel", "kpca", "nca", "lmnn", "scml", "gblmnn", "maurer"])
def test_weights_shift_the_fit_toward_their_rows(name):
    """Half the rows have their labels in another column. The heavier half decides which column counts."""
    x, first = np.c_[X[:, :2], X[:, :2], X[:, 4:]], np.arange(60) < 30
    x[first, 2:4], x[~first, :2] = X[first, 2:4] / 2, X[~first, 2:4] / 2
    heavy, light = (distances(name, x, Y, sample_weight=np.where(kind, 30, 1)) for kind in (first, ~first))
    alone = distances(name, x[first], Y[first], x)
    assert np.corrcoef(heavy.ravel(), alone.ravel())[0, 1] > np.corrcoef(light.ravel(), alone.ravel())[0, 1]


@over([name for name in taking("sample_weight") if name in FROM_LABELS])
def test_weights_reach_more_than_the_scaling(name):
    even, uneven = (
        distances(name, X, Y, X, sample_weight=1 + top * (X[:, 0] > 0), standardize=False) for top in (0.0, 9.0)
    )
    assert np.abs(even - uneven).max() > 1e-3 * even.max()
