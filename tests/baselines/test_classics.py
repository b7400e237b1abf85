"""The classic learners against CVXPY, and against dense derivations."""

import cvxpy as cp
import numpy as np
import pytest
import scipy.linalg
from scipy.spatial.distance import cdist
from sklearn.covariance import graphical_lasso
from sklearn.datasets import load_wine

from jaxml import Status, evaluate, kernels
from jaxml.baselines import itml, lfda, lsml, mlkr, mmc, rca, sdml
from jaxml.baselines._spanned import Spanned
from tests.helpers import KEY, assert_close, assert_same_distances, blobs, random_pairs

pytestmark = pytest.mark.usefixtures("x64")
X, Y = blobs(dtype=np.float64)
X /= 5
XA, XB, SAME = PAIRS = random_pairs(X, Y)
RAW = {"standardize": False}


def squares(matrix, deltas):
    return cp.sum(cp.multiply(deltas @ matrix, deltas), axis=1)


def assert_optimal(fit, matrix, cost, constraints=(), tolerance=2e-3):
    best = cp.Problem(cp.Minimize(cost), list(constraints)).solve(cp.CLARABEL)
    assert fit.converged
    assert fit.objective == pytest.approx(best, rel=1e-4)
    assert_close(fit.metric.matrix(), matrix.value, tolerance)


def test_lfda_equals_the_papers_sums_over_pairs():
    same, sizes = Y[:, None] == Y, np.bincount(Y)[Y]
    reach = np.sort(np.where(same, cdist(X, X), np.inf))[:, 7]
    affinity = np.exp(-cdist(X, X, "sqeuclidean") / np.outer(reach, reach))
    within, between = (
        np.einsum("ij,ijk,ijl->kl", weights, X[:, None] - X, X[:, None] - X) / 120
        for weights in (same * affinity / sizes, np.where(same, affinity * (1 / 60 - 1 / sizes), 1 / 60))
    )
    values, vectors = scipy.linalg.eigh(between, within)
    assert_same_distances(lfda.fit(X, Y, lam=0, rank=3, **RAW).metric(X), X @ (vectors * np.sqrt(values))[:, 2:], 1e-8)


def test_rca_inverts_the_covariance_within_groups_from_labels_or_chains_of_pairs():
    expected = np.linalg.inv(np.mean([np.cov(X[code == Y].T, bias=True) for code in range(3)], axis=0))
    assert_close(rca.fit(X, Y, lam=0).metric.matrix(), expected, 1e-8)
    chained = rca.fit_pairs(X[:58], X[np.r_[3:60, 1]], np.arange(58) < 57, lam=0)
    assert_close(chained.metric.matrix(), expected, 1e-8)


def test_itml_equals_the_problem_with_slack_variables():
    matrix, slacks, bounds = cp.Variable((5, 5), PSD=True), cp.Variable(80), np.where(SAME, 1.0, 9.0)
    cost = cp.trace(matrix) - cp.log_det(matrix) - 5 + 0.5 * cp.sum(slacks / bounds - cp.log(slacks / bounds) - 1)
    sided = cp.multiply(np.where(SAME, 1, -1), squares(matrix, XA - XB) - slacks) <= 0
    assert_optimal(itml.fit_pairs(*PAIRS, slack=0.5, bounds=(1.0, 9.0), **RAW), matrix, cost, [sided])


@pytest.mark.parametrize("lam", [0.0, 0.3])
def test_mmc_equals_cvxpy(lam):
    matrix, near = cp.Variable((5, 5), PSD=True), (XA - XB)[SAME]
    cost = cp.mean(squares(matrix, near)) + lam * np.linalg.norm(near.T @ near / len(near)) * cp.norm(matrix, "fro")
    apart = cp.mean(cp.sqrt(squares(matrix, (XA - XB)[~SAME]))) >= 1
    assert_optimal(mmc.fit_pairs(*PAIRS, lam=lam, **RAW), matrix, cost, [apart], 2e-2)


def test_lsml_equals_cvxpy():
    a, b, c, d = X, np.roll(X, 3, axis=0), np.roll(X, 5, axis=0), np.roll(X, 6, axis=0)
    # [√p - √q]₊² is the least of (√p - √s)² over s ≤ q, and that is p + s - 2√(ps).
    matrix, below = cp.Variable((5, 5), PSD=True), cp.Variable(60)
    near = squares(matrix, a - b)
    means = cp.hstack([cp.geo_mean(cp.hstack([near[i], below[i]])) for i in range(60)])
    cost = cp.mean(near + below - 2 * means) + 0.01 * (cp.trace(matrix) - cp.log_det(matrix) - 5)
    assert_optimal(lsml.fit_quadruplets(a, b, c, d, **RAW), matrix, cost, [below <= squares(matrix, c - d)], 1e-2)


def test_sdml_equals_cvxpy_and_the_graphical_lasso():
    linear = np.eye(5) + 0.3 * ((XA - XB).T * np.where(SAME, 1, -1)) @ (XA - XB) / 80
    fit, matrix = sdml.fit_pairs(*PAIRS, balance=0.3, lam=0.03, **RAW), cp.Variable((5, 5), PSD=True)
    assert_optimal(
        fit,
        matrix,
        cp.trace(linear @ matrix) - cp.log_det(matrix) + 0.03 * cp.sum(cp.abs(matrix - cp.diag(cp.diag(matrix)))),
    )
    zeros = graphical_lasso(linear, 0.03)[1] == 0
    assert zeros.any() and np.array_equal(np.abs(fit.metric.matrix()) < 1e-12, zeros)
    with pytest.raises(ValueError, match="unbounded"):
        sdml.fit_pairs(*PAIRS, balance=100.0, **RAW)


def test_mlkr_reports_the_leave_one_out_error_and_finds_the_column_that_matters():
    targets = np.sin(2 * X[:, 0]) + 100
    fit = mlkr.fit(X, targets, key=KEY)
    odds = np.exp(-(np.asarray(fit.metric.pairwise(X)) ** 2)) * (1 - np.eye(60))
    assert_close(fit.objective, np.mean((odds @ targets / odds.sum(axis=1) - targets) ** 2), 1e-6)
    assert fit.objective < 0.02 * targets.var()


def test_mlkr_stops_once_its_error_is_a_share_tol_of_the_first():
    targets = np.sin(2 * X[:, 0])
    first = mlkr.fit(X, targets, key=KEY, max_steps=1, tol=0).history[0]
    for tol in (0.1, 0.05):
        fit = mlkr.fit(X, targets, key=KEY, tol=tol)
        assert fit.converged and fit.history[-1] <= tol * first < min(fit.history[:-1])


def test_drawn_pairs_are_of_their_kind_and_cover_all():
    data = Spanned.from_labels(X[:8], [0, 1, 2, 0, 1, 0, 3, 1], KEY, {})
    pairs = data.draw_pairs(2000, KEY)
    left, right = pairs.members
    assert np.array_equal(data.codes[left] == data.codes[right], pairs.same)
    assert len(set(zip(left, right, strict=True))) == 8 * 7 and np.all(left != right)


@pytest.mark.parametrize("module", [itml, mmc, lsml, sdml])
def test_the_iterative_ones_take_a_callback_a_warm_start_and_a_limit(module):
    done = module.fit(X, Y, key=KEY)
    assert module.fit(X, Y, key=KEY, callback=lambda fit: len(fit.history) == 2).status == Status.STOPPED
    with pytest.warns(RuntimeWarning, match="did not converge in 1 steps"):
        cold = module.fit(X, Y, key=KEY, max_steps=1)
    warm = module.fit(X, Y, key=KEY, max_steps=1, tol=0, init=done.metric)
    assert not cold.converged and abs(warm.objective - done.objective) < 0.5 * abs(cold.objective - done.objective)
    with pytest.raises(TypeError, match="unexpected keyword argument 'rank'"):
        module.fit(X, Y, key=KEY, rank=2)


@pytest.mark.parametrize("module", [lfda, itml, mmc, lsml])
def test_with_a_kernel_they_part_rings(module):
    radii = np.where(Y == 0, 1, 3)[:, None]
    x = radii * X[:, 2:4] / np.linalg.norm(X[:, 2:4], axis=1, keepdims=True)
    metric = module.fit(
        x, Y == 0, key=KEY, kernel=kernels.rbf, anchors=20, **({"lam": 1e-4} if module in (lsml, mmc) else {})
    ).metric
    assert evaluate.pair_auc(metric(x), Y == 0) > evaluate.pair_auc(x, Y == 0) + 0.2


@pytest.mark.parametrize("module", [lfda, rca])
def test_many_copies_of_each_row_leave_a_useful_metric(module):
    x_test, y_test = blobs(seed=1, dtype=np.float64)
    once, often = (module.fit(np.repeat(X, copies, axis=0), np.repeat(Y, copies)).metric for copies in (1, 10))
    scores = [evaluate.knn_accuracy(metric(X), Y, metric(x_test / 5), y_test) for metric in (once, often)]
    assert scores[1] > scores[0] - 0.1
    # With nothing but copies, there is no scatter within classes to favour a direction.
    distances = module.fit(np.tile(np.eye(3), (10, 1)), np.tile(np.arange(3), 10)).metric.pairwise(np.eye(3))
    assert_close(distances / distances.max(), 1 - np.eye(3), 0.1)


def test_lfda_finds_the_one_binary_column_that_matters():
    random = np.random.default_rng(2)
    x = random.integers(0, 2, (400, 3))
    lengths = lfda.fit(x, (x[:, 0] + (random.random(400) < 0.2)) % 2).metric.distance(np.zeros(3), np.eye(3))
    assert lengths[0] > 2 * lengths[1:].max()


@pytest.mark.parametrize(("learner", "linear_lam"), [(lfda, 1e-3), (mmc, 10.0), (lsml, 0.01)])
def test_a_kernel_has_a_default_lam_that_suits_it(learner, linear_lam):
    x, y = (each[np.random.default_rng(0).permutation(178)] for each in load_wine(return_X_y=True))

    def accuracy(**options):
        metric = learner.fit(x[:89], y[:89], key=KEY, kernel=kernels.rbf, **options).metric
        return evaluate.knn_accuracy(metric(x[:89]), y[:89], metric(x[89:]), y[89:])

    assert accuracy() > accuracy(lam=linear_lam)
    assert learner.fit(X, Y, key=KEY).lam == pytest.approx(linear_lam)
