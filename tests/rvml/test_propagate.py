"""Virtual points for unlabelled rows."""

import functools

import jax
import numpy as np
import optax
import ot
import pytest
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits, make_moons
from sklearn.decomposition import PCA

from jaxml import adapt, evaluate, kernels, rvml, virtual_points
from jaxml.adapt import _candidates
from jaxml.sklearn import RVML, Adapter
from tests.helpers import KEY, assert_close, blobs

X, TRUE = blobs(d=6)
Y = np.where(np.arange(60) < 6, TRUE, -1)
MOONS, SIDES = make_moons(300, noise=0.06, random_state=0)
FEW = np.where(np.arange(300) < 4, SIDES, -1)


def by_dense_algebra(x, y, neighbors, spread, shares):
    squares = cdist(x, x, "sqeuclidean") + np.diag(np.full(len(x), np.inf))
    last = np.sort(squares, axis=1)[:, neighbors - 1]
    links = np.exp(-4 * squares / np.sqrt(np.outer(last, last))) * (squares <= last[:, None])
    links, own = links + links.T, 1.0 * (y[:, None] == np.arange(3))
    links /= np.sqrt(np.outer(links.sum(axis=0), links.sum(axis=0)))
    found = np.linalg.solve(np.eye(len(x)) - spread * links, own / own.sum(axis=0))[y < 0]
    found /= found.sum(axis=1, keepdims=True)
    if shares is not None:
        lacking = np.multiply(shares, len(x)) - own.sum(axis=0)
        found = ot.sinkhorn(np.ones(len(found)), lacking, -np.log(found + 1e-6), 1.0, numItermax=10**5)
    own[y < 0] = found
    return own


@pytest.mark.parametrize(("shares", "wanted"), [(None, None), ([2, 1, 1], [0.5, 0.25, 0.25]), ("equal", [1 / 3] * 3)])
@pytest.mark.parametrize(("neighbors", "spread"), [(10, 0.9), (25, 0.5)])
def test_equals_a_dense_solve_and_pots_sinkhorn(neighbors, spread, shares, wanted):
    lopsided = np.where((np.arange(60) < 6) | (np.arange(60) % 6 == 0), TRUE, -1)
    found = virtual_points.propagate(X, lopsided, -1, neighbors, spread, shares)
    assert_close(found, by_dense_algebra(X, lopsided, neighbors, spread, wanted), 5e-3)


def test_rows_that_no_label_reaches_take_the_nearest_point():
    x, y = np.r_[X, 1e3 + X[:12]], np.r_[Y, np.full(12, -1)]
    found = np.asarray(virtual_points.propagate(x, y))
    assert_close(found[60:], found[cdist(x[60:], X).argmin(axis=1)], 1e-6)
    assert_close(found[:60], virtual_points.propagate(X, Y), 2e-3)


@pytest.mark.parametrize("compile", [lambda function: function, pytest.param(jax.jit, marks=pytest.mark.slow)])
@pytest.mark.parametrize("jitter", [0, 1e-3])
def test_copies_get_the_point_that_their_original_has_without_them(jitter, compile):
    x = X.repeat(15, axis=0) + jitter * np.random.default_rng(0).standard_normal((900, 6), np.float32)
    y = np.where(np.arange(900) % 15 == 7, Y.repeat(15), -1)
    found = compile(lambda x: virtual_points.propagate(x, y))(x)
    assert_close(found, virtual_points.propagate(X, Y).repeat(15, axis=0), 2e-2)


def test_blank_rows_count_as_one():
    x, y = np.r_[X, np.zeros((12, 6), np.float32)], np.r_[Y, np.full(12, -1)]
    assert_close(virtual_points.propagate(x, y)[:61], by_dense_algebra(x[:61], y[:61], 10, 0.9, None), 5e-3)


def test_a_class_gains_nothing_from_having_most_of_the_labels():
    x, true = load_digits(return_X_y=True)
    place = np.array([np.sum(true[:row] == true[row]) for row in range(900)])
    y = np.where(place < np.where(true[:900] == 3, 32, 2), true[:900], -1)
    found = np.asarray(virtual_points.propagate(x[:900], y)).argmax(axis=1)
    assert np.mean(found == 3) < 0.13 and np.mean(found == true[:900]) > 0.85


def test_other_forms_give_the_same_points():
    expected, names = virtual_points.propagate(X, Y), np.array(["a", "b", "c", "?"])[Y]
    for x, y, mark in (
        (X, names, "?"),
        (X, np.where(Y < 0, np.nan, Y), np.nan),
        (1e-25 * X, Y, -1),
        (X + np.float64(1e8), Y, -1),
    ):
        assert_close(virtual_points.propagate(x, y, mark), expected, 2e-3)
    padded = virtual_points.propagate(np.r_[X, X[:4]], np.r_[Y, 2, 2, -1, -1], sample_weight=np.arange(64) < 60)
    assert_close(padded[:60], expected, 2e-3)
    assert_close(virtual_points.propagate(X, TRUE), virtual_points.classes(TRUE), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kernel": kernels.rbf, "rank": 1},
        {"kernel": kernels.rbf, "anchors": 20, "key": KEY},
        {"sample_weight": np.arange(60) % 7 != 6},
        {"optimizer": optax.lbfgs(), "lam": 0.01},
    ],
    ids=["linear", "exact", "anchored", "weights", "descent"],
)
def test_a_fit_regresses_all_rows_on_the_points(options):
    points = virtual_points.propagate(X, Y, sample_weight=options.get("sample_weight"))
    expected = rvml.fit(X, targets=points, intercept=False, standardize=False, **options).metric
    found = rvml.fit(X, Y, targets="propagate", unlabeled=-1, standardize=False, **options).metric
    assert_close(found.pairwise(X), expected.pairwise(X), 5e-3)
    same = points.argmax(axis=1)[:, None] == points.argmax(axis=1)
    assert found.pairwise(X)[same].mean() < found.threshold < np.sqrt(np.mean(found.pairwise(X)[~same] ** 2))


@pytest.mark.slow
def test_four_labels_separate_the_moons_eagerly_traced_and_as_an_estimator():
    options = {"targets": functools.partial(virtual_points.propagate, spread=0.99), "unlabeled": -1, "lam": 1e-5}
    fit = functools.partial(rvml.fit, kernel=functools.partial(kernels.rbf, gamma=5.0), num_classes=2, **options)
    z, alone = fit(MOONS, FEW).metric(MOONS), fit(MOONS, FEW, targets="classes").metric(MOONS)
    assert evaluate.knn_accuracy(z[:4], FEW[:4], z, SIDES, k=1) > 0.95
    assert evaluate.knn_accuracy(alone[:4], FEW[:4], alone, SIDES, k=1) < 0.9
    assert_close(jax.jit(fit)(MOONS, FEW).metric(MOONS), z, 2e-2)
    assert_close(RVML(kernel="rbf", gamma=5.0, **options).fit(MOONS, FEW).transform(MOONS), z, 2e-2)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: rvml.fit(X, Y, targets="propagate"), "needs y, and unlabeled="),
        (lambda: rvml.cross_validate(X, Y, key=KEY, targets="propagate", unlabeled=-1), "leak"),
        (lambda: rvml.search(X, Y, key=KEY, targets="propagate", unlabeled=-1), "leak"),
        (lambda: virtual_points.propagate(X, Y, spread=1.0), "below 1"),
        (lambda: virtual_points.propagate(X, Y, shares=[1, 1]), "each of the 3 classes"),
        (lambda: virtual_points.propagate(X, Y, shares="even"), "one of 'equal'"),
        (lambda: virtual_points.propagate(X, np.minimum(Y, 0)), "at least 2 classes"),
        (lambda: adapt.fit(X, np.r_[0, 1, 2, [-1] * 57], key=KEY, unlabeled=-1), 'targets="propagate"'),
    ],
)
def test_refusals(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_adapt_with_too_few_labels_names_the_direct_call_and_takes_all_rows_for_its_pca():
    with pytest.warns(RuntimeWarning, match='too few rows.*targets="propagate"'):
        z = Adapter(unlabeled=-1, new_classes=0, rank=2).fit(X, Y).transform(X)
    assert_close(z.var(axis=0), np.linalg.eigvalsh(np.cov(X.T, bias=True))[:-3:-1], 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"linear": True}, {"rank": 2, "groups": np.arange(300) // 2}])
def test_adapt_keeps_the_judging_labels_out_of_the_graph(options, monkeypatch):
    x, true = blobs(n=300, d=6)
    y, seen, propagate = np.where(np.arange(300) < 36, true, -1), [], virtual_points.propagate
    monkeypatch.setattr(_candidates.virtual_points, "propagate", lambda x, y: seen.append(y) or propagate(x, y))
    fit = adapt.fit(x, y, key=KEY, unlabeled=-1, new_classes=0, **options)
    assert all(np.sum(codes >= 0) < 36 and np.sum(codes < 0) == 264 for codes in seen[:3])
    assert len(seen) >= 3
    assert "rank" in options or any("propagated" in trial.name for trial in fit.trials)
    assert evaluate.knn_accuracy((z := fit.metric(x))[:36], y[:36], z, true) >= evaluate.knn_accuracy(
        x[:36], y[:36], x, true
    )


@pytest.mark.slow
def test_adapt_can_ignore_unlabelled_rows_of_other_classes_when_it_shortens():
    random, true = np.random.default_rng(0), np.arange(64) % 8
    known = np.c_[2 * random.normal(size=(8, 3))[true], np.zeros((64, 9))] + 0.5 * random.normal(size=(64, 12))
    x, y = np.r_[known, random.normal(size=(400, 12)) * np.repeat([0.5, 8], [3, 9])], np.r_[true, np.full(400, -1)]
    fit = adapt.fit(x, y, key=KEY, unlabeled=-1, new_classes=0, linear=True, rank=3)
    assert fit.choice.endswith("on the labelled rows")
    of_all = PCA(3).fit(x).transform(known)
    assert evaluate.knn_accuracy(fit.metric(known), true) > evaluate.knn_accuracy(of_all, true) + 0.5
