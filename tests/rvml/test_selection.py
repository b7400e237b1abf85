"""Choosing λ, kernels and widths, against loops over scikit-learn."""

import functools

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.datasets import make_circles
from sklearn.kernel_ridge import KernelRidge
from sklearn.neighbors import KNeighborsClassifier

from jaxml import evaluate, kernels, rvml, virtual_points
from tests.helpers import KEY, assert_close, blobs, paper_gamma, standardized

pytestmark = pytest.mark.usefixtures("x64")
LAMS = [1e-5, 1e-2, 10.0]


@pytest.mark.parametrize(
    ("n", "d", "kernel", "targets"),
    [(61, 5, None, "classes"), (61, 5, "rbf", "classes"), (400, 2, "rbf", "classes"), (61, 5, None, "transport")],
    ids=["primal", "dual", "cut at rounding level", "transport"],
)
def test_cross_validation_equals_a_loop(n, d, kernel, targets):
    x, y = blobs(n, d, dtype=np.float64)
    y[::7] = 0
    scaled, folds, expected = standardized(x), np.arange(n) % 4, np.zeros((3, 4))
    for fold in range(4):
        train = folds != fold
        v = np.eye(3)[y[train]] if targets == "classes" else virtual_points.transport(scaled[train], y[train]).points
        for row, lam in enumerate(LAMS):
            ridge = KernelRidge(alpha=lam * train.sum(), kernel=kernel or "linear", gamma=paper_gamma(scaled))
            z = ridge.fit(scaled[train], v).predict(scaled)
            expected[row, fold] = KNeighborsClassifier(1).fit(z[train], y[train]).score(z[~train], y[~train])
    options = {"kernel": kernel and kernels.rbf, "targets": targets}
    fit = rvml.cross_validate(x, y, key=KEY, lams=LAMS, folds=folds, **options)
    assert_close(fit.scores, expected, 1e-9)
    assert fit.lam == LAMS[np.argmax(expected.mean(axis=1).round(9))]
    assert_close(fit.metric(x), rvml.fit(x, y, lam=fit.lam, **options).metric(x), 1e-7)


def test_folds_are_stratified_and_ties_go_to_the_smallest_lam():
    # Two rows of a class in two folds: only a stratified split always has one to train on.
    y = np.repeat(np.arange(8), 2)
    fit = rvml.cross_validate(np.eye(8)[y], y, key=KEY, folds=2, lams=[1.0, 0.01, 0.1])
    assert fit.scores.min() == 1
    assert fit.lam == 0.01


def test_search_scores_equal_refitting_without_each_row():
    x, y = blobs(30, dtype=np.float64)
    fit = rvml.search(x, y, key=KEY, kernels=[kernels.rbf], widths=[1.0, 4.0])
    assert {round(trial.gamma / paper_gamma(standardized(x)), 6) for trial in fit.trials} == {1, 4}
    assert fit.trials[0].error == min(trial.error for trial in fit.trials)
    for trial in fit.trials[:3]:
        ridge, v, scaled = (
            KernelRidge(alpha=30 * trial.lam, kernel="rbf", gamma=trial.gamma),
            np.eye(3)[y],
            standardized(x),
        )
        held_out = np.vstack(
            [ridge.fit(np.delete(scaled, i, 0), np.delete(v, i, 0)).predict(scaled[[i]]) for i in range(30)]
        )
        nearest = np.argmin(cdist(held_out, ridge.fit(scaled, v).predict(scaled)) + 1e9 * np.eye(30), axis=1)
        assert trial.error == pytest.approx(np.sum((held_out - v) ** 2) / 30)
        assert trial.accuracy == pytest.approx(np.mean(y[nearest] == y))
    assert_close(fit.metric(x), rvml.fit(x, y, kernel=fit.kernel, lam=fit.lam).metric(x), 1e-7)


def test_search_on_a_sample_finds_that_circles_need_a_kernel():
    x, y = make_circles(400, noise=0.05, factor=0.5, random_state=0)
    fit = rvml.search(x, y, key=KEY, max_rows=100, anchors=50, kernels=[None, kernels.rbf], criterion="accuracy")
    assert (fit.trials[0].kernel, fit.rows_searched, len(fit.metric.weights)) == ("rbf", 100, 50)
    assert evaluate.knn_accuracy(fit.metric(x), y) > 0.99


@pytest.mark.parametrize("d", [5, 80])
def test_default_lam_follows_the_noise_in_regression_targets(d):
    random = np.random.default_rng(0)
    x = random.standard_normal((60, 5)) @ random.standard_normal((5, d))
    signal = x[:, :2] / x[:, :2].std()
    fit = functools.partial(rvml.fit, x)
    assert (
        fit(targets=signal + 0.01 * random.standard_normal((60, 2))).lam
        < 1e-2
        < fit(targets=random.standard_normal((60, 2))).lam
    )


def test_default_lam_is_the_most_accurate_one_even_where_another_has_less_error():
    x, y = blobs(60, 40, dtype=np.float64)
    trials = rvml.search(x, y, key=KEY, kernels=[None], criterion="accuracy").trials
    powers = [trial for trial in trials if np.isclose(np.log10(trial.lam), round(np.log10(trial.lam)))]
    assert powers[0] != min(powers, key=lambda trial: trial.error)
    assert rvml.fit(x, y).lam == pytest.approx(powers[0].lam)


@pytest.mark.slow
def test_search_tries_each_default_kernel():
    x, y = blobs(30, dtype=np.float64)
    for rows, extra in ((x, set()), (np.abs(x), {"hellinger_rbf"})):
        assert {trial.kernel for trial in rvml.search(rows, y, key=KEY).trials} == {
            "linear",
            "rbf",
            "laplacian",
        } | extra


@pytest.mark.slow
def test_scores_with_many_classes_equal_those_of_dense_points():
    x, y = blobs(200, 5, 100, dtype=np.float64)
    by_codes, dense = (
        (
            rvml.search(x, y, key=KEY, kernels=[None], targets=targets),
            rvml.cross_validate(x, y, key=KEY, folds=2, targets=targets),
        )
        for targets in ("classes", np.eye(100)[y])
    )
    assert_close(by_codes[1].scores, dense[1].scores, 1e-9)
    assert_close(*([trial[2:] for trial in fit.trials[:5]] for fit in (by_codes[0], dense[0])), 1e-9)
    best, scaled, v = by_codes[0].trials[0], standardized(x), np.eye(100)[y] - 0.01
    rows = np.column_stack([scaled, np.full(200, np.sqrt(np.sum(scaled**2) / 200))])
    hat = rows @ np.linalg.solve(rows.T @ rows + 200 * best.lam * np.eye(6), rows.T)
    held_out = v - (v - hat @ v) / (1 - hat.diagonal()[:, None])
    assert best.error == pytest.approx(np.sum((held_out - v) ** 2) / 200)
    assert best.accuracy == pytest.approx(
        np.mean(y[np.argmin(cdist(held_out, hat @ v) + 1e9 * np.eye(200), axis=1)] == y)
    )


def test_a_kernel_gets_a_default_lam_from_four_rows():
    x, y = np.array([[0.0], [0.1], [1.0], [1.1]]), np.array([0, 0, 1, 1])
    assert rvml.fit(x, y, kernel=kernels.rbf).metric(x).argmax(axis=1).tolist() == y.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_a_kernels_default_lam_does_not_blur_the_classes_where_accuracy_is_level(seed):
    random, y = np.random.default_rng(seed), np.arange(2400) % 20
    x = np.float32(random.normal(size=(20, 4))[y] + 0.3 * random.normal(size=(2400, 4)))
    z = rvml.fit(x[:400], y[:400], kernel=kernels.rbf).metric(x)
    nearest = KNeighborsClassifier(1).fit(z[:400], y[:400]).score(z[400:], y[400:])
    assert np.mean(z[400:].argmax(axis=1) == y[400:]) > nearest - 0.02
