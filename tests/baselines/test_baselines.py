"""The baselines' objectives against plain dense references."""

import functools

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.cluster.vq import kmeans2
from scipy.spatial.distance import cdist
from sklearn.datasets import make_circles
from sklearn.decomposition import KernelPCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.neighbors import NeighborhoodComponentsAnalysis
from sklearn.tree import DecisionTreeRegressor

from jaxml import evaluate, kernels
from jaxml._inputs import settings
from jaxml._neighbors.classmates import neighbors_by_class
from jaxml.baselines import gblmnn, kpca, lmnn, nca, scml
from jaxml.baselines._bases import _lloyd, local_discriminants
from jaxml.baselines._grower import Grower
from tests.helpers import KEY, assert_close, blobs, paper_gamma, standardized

X, Y = blobs(d=6)
SMALL_CLASSES = np.concatenate([Y[:-3], [3, 3, 4]])


def nearest_by_class(x, y, k, same=True):
    """-1 where there are too few."""
    table = np.where(((y[:, None] == y) == same) & ~np.eye(len(x), dtype=bool), cdist(x, x), np.inf)
    return np.where(np.isfinite(np.sort(table)[:, :k]), np.argsort(table)[:, :k], -1)


def dense_lmnn(z, y, neighbors, push=0.5):
    squares = jnp.sum((z[:, None] - z) ** 2, axis=-1)
    pulls = jnp.take_along_axis(squares, neighbors, axis=1)
    pushes = jnp.maximum(0, 1 + pulls[:, :, None] - squares[:, None]) * (y[:, None] != y)[:, None]
    return jnp.sum((neighbors >= 0) * ((1 - push) * pulls + push * pushes.sum(axis=2))) / len(z)


def dense_nca(z, y):
    chances = jax.nn.softmax(-jnp.sum((z[:, None] - z) ** 2, axis=-1) - 1e9 * jnp.eye(len(z)))
    return 1 - jnp.sum(chances * (y[:, None] == y)) / len(z)


def test_objectives_and_gradients_in_blocks_equal_dense_ones(x64, monkeypatch):
    monkeypatch.setattr("jaxml._runtime.blocks._MAX_BLOCK_ROWS", 16)
    z, y = X[:59].astype(float) / 5, SMALL_CLASSES[1:]
    for ours, dense, rest in [
        (lmnn.objective, dense_lmnn, (y, nearest_by_class(z, y, 3), 0.3)),
        (nca.objective, dense_nca, (y,)),
    ]:
        found, expected = (jax.jit(jax.value_and_grad(function))(z, *rest) for function in (ours, dense))
        assert_close(found[0], expected[0], 1e-10)
        assert_close(found[1], expected[1], 1e-10)


@pytest.mark.parametrize("same", [True, False])
def test_neighbors_by_class_equal_a_sorted_table(same):
    x = X.copy()
    x[3:24:3] = x[0]  # More copies than neighbours, so a row may not be among its own nearest.
    index, exist = map(np.asarray, neighbors_by_class(x, SMALL_CLASSES.astype(np.int32), 3, same))
    expected, table, rows = nearest_by_class(x, SMALL_CLASSES, 3, same), cdist(x, x), np.arange(len(x))[:, None]
    assert np.array_equal(exist, expected >= 0)
    assert_close(table[rows, index][exist], table[rows, expected][exist])
    assert np.all(((SMALL_CLASSES[index] == SMALL_CLASSES[rows]) == same) & (index != rows), where=exist)


@pytest.mark.parametrize("push", [0.5, 0.1])
def test_lmnn_reports_its_objective_and_ends_near_the_optimum(push):
    fit = lmnn.fit(X, SMALL_CLASSES, key=KEY, push=push)
    assert_close(
        fit.objective,
        jax.jit(dense_lmnn)(fit.metric(X), SMALL_CLASSES, nearest_by_class(standardized(X), SMALL_CLASSES, 3), push),
    )
    assert (
        fit.objective
        < 1.02 * lmnn.fit(X, SMALL_CLASSES, key=KEY, push=push, optimizer=optax.lbfgs(), tol=1e-5).objective
    )


@pytest.mark.slow
@pytest.mark.parametrize("module", [lmnn, nca])
def test_a_descent_in_blocks_and_its_derivatives_equal_those_in_one(module, x64, monkeypatch):
    def outcome(x, weights):
        return module.fit(x, Y, key=KEY, sample_weight=weights, max_steps=3, tol=0).objective

    arguments = X.astype(float), np.linspace(0.5, 2, len(X))
    whole = jax.value_and_grad(outcome, (0, 1))(*arguments)
    monkeypatch.setattr("jaxml._runtime.blocks._CPU_BLOCK_ELEMENTS", 1)
    monkeypatch.setattr("jaxml._runtime.blocks._ACCELERATOR_BLOCK_ELEMENTS", 1)
    monkeypatch.setattr("jaxml._pairs.row_losses._ROWS_PER_BLOCK", 25)
    in_blocks = jax.value_and_grad(outcome, (0, 1))(*arguments)
    for found, expected in zip(jax.tree.leaves(in_blocks), jax.tree.leaves(whole), strict=True):
        assert_close(found, expected, 1e-8)


def test_in_nca_a_weight_scales_a_rows_error_and_its_odds_of_being_drawn():
    weights = np.linspace(0.1, 3, len(X))
    fit = nca.fit(X, Y, key=KEY, sample_weight=weights, max_steps=1, tol=0)
    z = np.asarray(fit.metric(X), float)
    odds = weights * np.exp(-((z[:, None] - z) ** 2).sum(axis=2)) * (1 - np.eye(len(z)))
    errors = (odds * (Y[:, None] != Y)).sum(axis=1) / odds.sum(axis=1)
    assert_close(fit.objective, np.average(errors, weights=weights), 1e-4)


@pytest.mark.slow
def test_nca_ignores_noise_columns_as_well_as_scikit_learns():
    x = standardized(np.random.default_rng(0).standard_normal((1600, 40), np.float32))
    y = x[:, 0] + 3 * x[:, 1] * x[:, 2] > 0
    maps = nca.fit(x[:600], y[:600], key=KEY).metric, NeighborhoodComponentsAnalysis().fit(x[:600], y[:600]).transform
    ours, theirs = (evaluate.knn_accuracy(embed(x[:600]), y[:600], embed(x[600:]), y[600:]) for embed in maps)
    assert ours > theirs - 0.04


@pytest.mark.slow
@pytest.mark.parametrize("classes", [3, 1050])
def test_nca_among_a_sample_does_as_well_as_among_all_rows(classes):
    random, y = np.random.default_rng(0), np.arange(2100) % classes
    signal = random.normal(size=(classes, 6))[y] + random.normal(size=(len(y), 6)) * (0.8 if classes == 3 else 0.15)
    x = np.float32(np.hstack([signal, random.normal(size=(len(y), 10))]))
    weights = random.uniform(0.5, 2, len(y)).astype(np.float32)
    fit = functools.partial(nca.fit, x, y, key=KEY, sample_weight=weights)
    sampled, whole = jax.jit(fit)(), fit(lam=1e-12)
    assert not np.allclose(sampled.metric(x), whole.metric(x), atol=1e-2)
    ours, theirs, plain = (evaluate.knn_accuracy(z, y) for z in (sampled.metric(x), whole.metric(x), x))
    assert ours > max(theirs - 0.02, plain)


@pytest.mark.slow
def test_nonlinear_forms_separate_circles():
    x, y = make_circles(300, noise=0.08, factor=0.4, random_state=0)
    linear = lmnn.fit(x, y, key=KEY)
    boosted = gblmnn.fit(x, y, key=KEY, num_trees=20)
    assert np.all(np.diff(boosted.history) <= 0)
    assert boosted.objective < 0.7 * linear.objective
    assert_close(
        boosted.objective,
        lmnn.objective(jax.jit(lambda m: m(x))(boosted.metric), y, nearest_by_class(standardized(x), y, 3)),
        1e-3,
    )
    for module in (lmnn, nca):
        metric = module.fit(x, y, key=KEY, kernel=kernels.rbf, anchors=30).metric
        assert evaluate.pair_auc(metric(x), y) > evaluate.pair_auc(linear.metric(x), y) + 0.1


def test_stored_tree_equals_scikit_learns():
    random = np.random.default_rng(0)
    x, targets = (
        random.integers(10, size=(300, 4)).astype(np.float32),
        0.01 * random.standard_normal((300, 2), np.float32),
    )
    targets += np.column_stack([3 * (x[:, 1] > 4), x[:, 3] > 6])
    assert_close(Grower(x, 2, random).grow(targets)[1], DecisionTreeRegressor(max_depth=2).fit(x, targets).predict(x))


@pytest.mark.parametrize("anchored", [False, True])
def test_kernel_pca_equals_scikit_learn(x64, anchored):
    x, new = X.astype(float), blobs(d=6, seed=1, dtype=float)[0]
    reference = KernelPCA(18, kernel="rbf", gamma=paper_gamma(standardized(x))).fit(standardized(x))
    expected = reference.transform((new - x.mean(axis=0)) / (3 * x.std(axis=0)))
    metric = kpca.fit(x, anchors=x if anchored else None).metric
    z = np.asarray(metric(new))
    assert_close(z * np.sign(z[0] * expected[0]), expected, 1e-7)
    assert_close(kpca.fit(x, anchors=x if anchored else None, whiten=True).metric(x).std(axis=0), np.ones(18), 1e-6)
    assert_close(metric.spectrum().singular_values, np.ones(18), 1e-6)


@pytest.mark.filterwarnings("ignore:One of the clusters is empty")
def test_centres_equal_scipys_even_where_one_is_empty():
    x = X.astype(float)
    seeds = np.vstack([x[:6], x[0] + 1e3])
    assert_close(_lloyd(x, seeds), kmeans2(x, seeds, iter=10, minit="matrix")[0], 1e-10)


def test_bases_are_fisher_discriminants():
    random = np.random.default_rng(0)
    y = np.arange(20) % 2
    x = random.standard_normal((20, 3)) + np.outer(y, [4, 0, 1])
    expected = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=1 / 3).fit(x, y).coef_[0]
    assert_close(np.abs(expected @ local_discriminants(x, y, 6, random)) / np.linalg.norm(expected), np.ones(6), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("function", [scml.fit, scml.fit_local])
def test_scml_reports_the_triplet_hinge_plus_its_penalty(function):
    fit = function(X, Y, key=KEY, num_bases=12, lam=0.01)
    metric, squares = fit.metric, np.asarray(fit.metric.pairwise(X)) ** 2
    friends, impostors = (
        np.take_along_axis(squares, nearest_by_class(standardized(X), Y, *kind), 1) for kind in ((3, True), (10, False))
    )
    risk = np.maximum(0, 1 + friends[:, :, None] - impostors[:, None]).mean()
    if function is scml.fit:
        penalty = np.sum(metric.weights**2)
    else:
        assert_close(metric.distance(X[0], X), metric.pairwise(X)[0], 1e-2)
        assert np.abs(squares - squares.T).max() > 0.01
        assert evaluate.knn_accuracy(X, Y, dissimilarity=metric.pairwise) == np.mean(
            Y[np.argmin(squares + 1e9 * np.eye(60), 1)] == Y
        )
        penalty = np.linalg.norm(np.vstack([metric.slopes, metric.intercepts]), axis=0).sum()
    assert_close(fit.objective, risk + 0.01 * penalty, 1e-3)


@pytest.mark.parametrize("lam", [1e-2, 1e-4])
def test_scml_equals_the_linear_programme_and_is_as_sparse(lam):
    scaled = standardized(X.astype(float))
    fit = scml.fit(X, Y, key=KEY, num_bases=100, lam=lam)
    projections = scaled @ local_discriminants(scaled, Y, 100, settings.host_generator(KEY))
    near, far = (
        (projections[:, None] - projections[nearest_by_class(scaled, Y, *kind)]) ** 2
        for kind in ((3, True), (10, False))
    )
    weights, slopes = cp.Variable(100, nonneg=True), (near[:, :, None] - far[:, None]).reshape(-1, 100)
    best = cp.Problem(cp.Minimize(cp.mean(cp.pos(1 + slopes @ weights)) + lam * cp.sum(weights))).solve(cp.HIGHS)
    assert fit.converged and best * 0.999 <= fit.objective <= best * 1.01 + 1e-5
    assert fit.bases.shape[1] <= np.sum(weights.value > 1e-9) + 3
    assert fit.metric(X).shape[1] <= 6
    assert scml.fit_local(X, Y, key=KEY, num_bases=100, lam=lam).metric.slopes.shape[1] <= fit.bases.shape[1]


def test_scml_from_triplets_reports_their_hinge_and_satisfies_new_ones():
    def triplets(x):
        return x, np.roll(x, 3, axis=0), np.roll(x, 1, axis=0)

    fit, (a, b, c) = scml.fit_triplets(*triplets(X), key=KEY, lam=0.01), triplets(X)
    hinge = np.maximum(0, 1 + fit.metric.distance(a, b) ** 2 - fit.metric.distance(a, c) ** 2).mean()
    assert_close(fit.objective, hinge + 0.01 * fit.basis_weights.sum(), 1e-3)
    a, b, c = triplets(blobs(d=6, seed=1)[0])
    assert np.mean(fit.metric.distance(a, b) < fit.metric.distance(a, c)) > 0.9
