"""The closed forms, descent, anchors, weights and streams."""

import functools

import jax
import numpy as np
import optax
import pytest
from sklearn.datasets import load_digits
from sklearn.kernel_approximation import Nystroem
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge

import jaxml
from jaxml import kernels, rvml
from jaxml._space import anchors
from tests.helpers import KEY, assert_close, assert_same_distances, blobs, paper_gamma, standardized

X, Y = blobs(dtype=np.float64)
S, V = standardized(X), np.eye(3)[Y]
WEIGHTS = np.random.default_rng(0).integers(0, 4, 60)
pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.parametrize("solver", ["lu", "cholesky"])
@pytest.mark.parametrize("d", [5, 100])
def test_primal_and_dual_equal_ridge_and_each_other(solver, d):
    x = blobs(d=d, dtype=np.float64)[0]
    assert_close(rvml.solve(x, V, 0.01, solver=solver), Ridge(0.6, fit_intercept=False).fit(x, V).coef_.T, 1e-9)
    ridge = Ridge(0.6, fit_intercept=False).fit(standardized(x), V)
    z = ridge.predict(standardized(x))
    for kernel in (None, kernels.linear):
        fit = rvml.fit(x, Y, lam=0.01, solver=solver, kernel=kernel, standardize=True)
        assert_close(fit.metric(x), z, 1e-9)
        assert_close(fit.objective, np.sum((z - V) ** 2) / 60 + 0.01 * np.sum(ridge.coef_**2), 1e-9)


def test_kernel_form_equals_kernel_ridge_with_the_papers_width():
    expected = KernelRidge(alpha=0.06, kernel="rbf", gamma=paper_gamma(S)).fit(S, V).predict(S)
    assert_close(rvml.fit(X, Y, kernel=kernels.rbf, lam=1e-3).metric(X), expected, 1e-9)
    assert_close(
        rvml.fit(X, targets=V, kernel=kernels.rbf, lam=1e-3, anchors=X, intercept=False).metric(X), expected, 1e-7
    )


def test_own_kernel_and_standardize_false_leave_the_columns_alone():
    def own(a, b, power):
        return (1 + a @ b.T / 100) ** power

    expected = KernelRidge(alpha=0.06, kernel="poly", gamma=0.01, degree=2).fit(X, V).predict(X)
    assert_close(rvml.fit(X, Y, kernel=functools.partial(own, power=2), lam=1e-3).metric(X), expected, 1e-8)
    built_in = jax.tree_util.Partial(kernels.polynomial, gamma=0.01, degree=2)
    assert_close(rvml.fit(X, Y, kernel=built_in, lam=1e-3, standardize=False).metric(X), expected, 1e-8)
    assert_same_distances(rvml.fit(X, Y, lam=0.01, standardize=False).metric(X), Ridge(0.6).fit(X, V).predict(X), 1e-9)


def test_anchors_equal_nystroem_and_ridge():
    nystroem = Nystroem(gamma=0.5, n_components=20, random_state=0).fit(S)
    expected = Ridge(0.06, fit_intercept=False).fit(nystroem.transform(S), V).predict(nystroem.transform(S))
    fit = rvml.fit(
        X, Y, kernel=functools.partial(kernels.rbf, gamma=0.5), lam=1e-3, anchors=X[nystroem.component_indices_]
    )
    assert_close(fit.metric(X), expected, 1e-8)


@pytest.mark.slow
def test_auto_anchors_adapt_to_lam():
    x, y = blobs(4200, 6, dtype=np.float64)
    fit = functools.partial(rvml.fit, x, y, kernel=kernels.rbf, key=KEY)
    loose, tight = (fit(lam=lam, anchors="auto").metric for lam in (1e-3, 1e-6))
    assert len(loose.weights) < len(tight.weights) <= 1050
    assert np.abs(loose(x) - fit(lam=1e-3).metric(x)).mean() < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "columns", "most_blocks"), [(4000, 2, 0), (4200, 40, 4)])
def test_auto_anchors_give_way_early_to_an_exact_solve_that_is_cheaper(rows, columns, most_blocks, monkeypatch):
    blocks, on_course = [], anchors._is_on_course
    monkeypatch.setattr(anchors, "_is_on_course", lambda *seen: blocks.append(1) or on_course(*seen))
    x, y = blobs(rows, columns)
    auto, exact = (rvml.fit(x, y, kernel=kernels.rbf, lam=1e-6, anchors=each, key=KEY) for each in ("auto", None))
    assert len(auto.metric.weights) == rows
    assert_close(auto.metric(x), exact.metric(x), 5e-3)
    assert len(blocks) <= most_blocks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (optax.adam(1e-2), {}),
        (optax.lbfgs(), {"kernel": kernels.rbf}),
        (optax.sgd(0.3, 0.9), {"kernel": kernels.rbf, "anchors": X[:20]}),
        (optax.lbfgs(), {"sample_weight": WEIGHTS**2}),
        (optax.lbfgs(), {"kernel": kernels.rbf, "intercept": True}),
    ],
)
def test_descent_reaches_the_closed_form(optimizer, options):
    closed, descended = (rvml.fit(X, Y, lam=1e-2, optimizer=each, **options) for each in (None, optimizer))
    assert descended.converged
    assert_close(descended.objective, closed.objective, 1e-6)
    assert_close(descended.metric(X), closed.metric(X), 1e-3)


def test_descent_in_batches_gets_close_and_a_crawl_is_reported():
    optimizer = optax.adam(optax.cosine_decay_schedule(0.05, 1000))
    fit = rvml.fit(X, Y, lam=1e-2, optimizer=optimizer, batch_size=16, key=KEY, max_steps=1000, tol=0)
    assert_close(fit.objective, rvml.fit(X, Y, lam=1e-2).objective, 5e-3)
    with pytest.warns(RuntimeWarning, match="did not converge"):
        assert not rvml.fit(X, Y, lam=1e-2, optimizer=optax.sgd(1e-9), max_steps=1000).converged


def test_step_follows_the_hand_derived_gradient():
    optimizer, state = optax.sgd(0.1), rvml.init(5, 3, optax.sgd(0.1))
    for _ in range(2):
        before = np.asarray(state.weights)
        state, value = rvml.step(state, (S, V), optimizer, lam=0.3)
        assert_close(state.weights, before - 0.1 * (2 * S.T @ (S @ before - V) / 60 + 0.6 * before), 1e-12)
        assert value == pytest.approx(float(rvml.objective(before, (S, V), lam=0.3)))


@pytest.mark.parametrize("options", [{}, {"kernel": kernels.rbf}, {"kernel": kernels.laplacian, "anchors": X[:20]}])
def test_weights_equal_repeated_rows(options):
    weighted = rvml.fit(X, Y, lam=1e-3, sample_weight=WEIGHTS, **options)
    repeated = rvml.fit(X.repeat(WEIGHTS, axis=0), Y.repeat(WEIGHTS), lam=1e-3, **options)
    assert_close(weighted.metric(X), repeated.metric(X), 1e-7)
    assert_close(weighted.objective, repeated.objective, 1e-7)


@pytest.mark.parametrize("solver", ["lu", "cholesky"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_lam_0_works_on_regular_data_and_is_an_error_on_singular(solver, dtype):
    x = X.astype(dtype)
    assert_close(rvml.fit(x, Y, lam=0, solver=solver).metric(x), S @ np.linalg.lstsq(S, V)[0])
    x[:, 4] = x[:, 0] / 3 + x[:, 1]
    for rows, labels in ((x, Y), (load_digits().data[:200].astype(dtype), np.arange(200) % 3)):
        with pytest.raises(ValueError, match=r"singular.*raise lam"):
            rvml.fit(rows, labels, lam=0, solver=solver)


@pytest.mark.parametrize("d", [258, 30_000])
def test_a_lam_below_rounding_still_gives_the_least_squares_fit(d):
    x = (X @ np.random.default_rng(0).standard_normal((5, d))).astype(np.float32)
    assert_close(rvml.fit(x, Y, lam=1e-12, solver="cholesky").metric(x), S @ np.linalg.lstsq(S, V)[0], 0.02)


def test_stream_equals_fit_with_sorted_text_labels_and_weights():
    order = np.argsort(Y)
    batches = ((X[rows], np.array(["c", "b", "a"])[Y[rows]], WEIGHTS[rows]) for rows in np.array_split(order, 7))
    streamed, whole = (
        rvml.fit_stream(batches, num_classes=3, lam=1e-3),
        rvml.fit(X, Y, lam=1e-3, sample_weight=WEIGHTS),
    )
    assert_same_distances(streamed.metric(X), whole.metric(X), 1e-9)
    assert_close(streamed.objective, whole.objective, 1e-9)
    assert_close(streamed.metric.threshold, whole.metric.threshold, 0.05)


def test_anchored_stream_equals_fit():
    options = {
        "kernel": functools.partial(kernels.rbf, gamma=0.01),
        "anchors": X[:20],
        "lam": 1e-3,
        "standardize": False,
    }
    streamed = rvml.fit_stream(zip(np.split(X, 3), np.split(V, 3), strict=True), **options)
    assert_close(streamed.metric(X), rvml.fit(X, targets=V, **options).metric(X), 1e-8)


def test_statistics_merge_in_any_order_in_float32_far_from_the_origin():
    x, y = blobs(6400)
    x, v = np.round(8 * x) + np.float32(1e6), np.eye(3, dtype=np.float32)[y]
    expected = Ridge(6.4).fit(standardized(x.astype(float)), v).predict(standardized(x.astype(float)))[:60]
    parts = [rvml.Statistics.of(*batch) for batch in zip(np.split(x, 100), np.split(v, 100), strict=True)]
    updated = rvml.Statistics.of(x[:64], v[:64]).update(x[64:], v[64:])
    for total in (
        functools.reduce(rvml.Statistics.merge, parts),
        functools.reduce(rvml.Statistics.merge, parts[::-1]),
        updated,
    ):
        assert_same_distances(total.fit(1e-3).metric(x[:60]), expected, 1e-4)


@pytest.mark.parametrize("anchors", [None, X])
def test_an_intercept_equals_ridge_on_the_kernels_features_and_is_the_default_of_a_regression(anchors):
    targets, options = np.sin(X[:, :2]) + 300, {"kernel": kernels.rbf, "lam": 1e-3, "anchors": anchors}
    features = Nystroem(gamma=paper_gamma(S), n_components=60).fit_transform(S)
    ridge, fit = Ridge(0.06).fit(features, targets), rvml.fit(X, targets=targets, **options)
    assert_same_distances(fit.metric(X), z := ridge.predict(features), 1e-6)
    assert_close(fit.objective, np.sum((z - targets) ** 2) / 60 + 1e-3 * np.sum(ridge.coef_**2), 1e-6)
    assert_same_distances(rvml.fit(X, Y, targets=targets, **options).metric(X), z, 1e-6)
    plain = Ridge(0.06, fit_intercept=False).fit(features, targets).predict(features)
    assert_close(rvml.fit(X, targets=targets, intercept=False, **options).metric(X), plain, 1e-6)


@pytest.mark.parametrize(("d", "classes"), [(5, 10), (5, 100), (300, 10)])
@pytest.mark.parametrize("kernel", [None, kernels.linear])
def test_a_rank_gives_the_reduced_rank_regression(d, classes, kernel):
    x, y = blobs(200, d, classes, dtype=np.float64)
    scaled, v = standardized(x), np.eye(classes)[y] - 1 / classes
    stacked = np.vstack([scaled, np.sqrt(2) * np.eye(d)])
    full = Ridge(2.0).fit(scaled, v).coef_.T
    best = full @ np.linalg.svd(stacked @ full)[2][:2].T
    fit = rvml.fit(x, y, lam=0.01, rank=2, kernel=kernel, standardize=True)
    assert_same_distances(fit.metric(x), scaled @ best, 1e-7)
    assert_close(fit.objective, (np.sum(v**2) - np.sum((stacked @ best) ** 2)) / 200, 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"intercept": True, "sample_weight": 1 + np.arange(1500) % 3}])
def test_conjugate_gradients_reach_the_direct_solve_and_its_gradient(options):
    x, y = blobs(1500, 6, dtype=np.float64)

    def fit(solver, lam=1e-3):
        return rvml.fit(x, y, kernel=kernels.rbf, anchors=200, key=KEY, lam=lam, solver=solver, **options)

    assert fit("cg").converged
    assert_close(fit("cg").objective, fit("lu").objective, 1e-3)
    # The tolerance is on the objective, which bounds the mean squared error of the embeddings, up to a shift.
    error = np.var(fit("cg").metric(x) - fit("lu").metric(x), axis=0).sum()
    assert error < 1e-3 * fit("lu").objective
    if not options:
        slopes = [jax.grad(lambda lam, s=solver: fit(s, lam).metric(x[:9]).var())(1e-3) for solver in ("cg", "lu")]
        assert_close(*slopes, 0.02)


@pytest.mark.slow
def test_in_float32_conjugate_gradients_report_the_objective_that_they_reach():
    random, y = np.random.default_rng(0), np.arange(10_000) % 10
    x = np.float32(0.75 * random.normal(size=(10, 16))[y] + random.normal(size=(10_000, 16)))
    fit = rvml.fit(x, y, kernel=kernels.rbf, anchors=1000, key=KEY, lam=1e-6, solver="cg")
    risk = np.sum((np.asarray(fit.metric(x)) - np.eye(10)[y]) ** 2) / len(x)
    assert float(fit.objective) == pytest.approx(
        risk + 1e-6 * float(fit.metric.spectrum().frobenius_norm) ** 2, rel=1e-3
    )


def test_conjugate_gradients_that_run_out_say_so(monkeypatch):
    monkeypatch.setattr("jaxml.rvml._conjugate._MOST_PASSES", 2)
    with pytest.warns(RuntimeWarning, match="did not converge"):
        assert not rvml.fit(X, Y, kernel=kernels.rbf, anchors=21, key=KEY, lam=1e-6, solver="cg").converged


@pytest.mark.slow
def test_auto_anchors_on_an_accelerator_are_the_hosts(request):
    x, y = blobs(4200, 6, dtype=np.float64)
    fit = functools.partial(rvml.fit, x, y, kernel=kernels.rbf, key=KEY, lam=1e-6, anchors="auto")
    expected = fit().metric
    request.getfixturevalue("accelerator_path")
    found = fit().metric
    assert len(x) > len(found.weights) == len(expected.weights) > 128
    assert_close(found(x), expected(x), 1e-2)


def test_statistics_take_new_classes_and_save(tmp_path):
    names, early = np.array(["m", "z", "a"])[Y], Y < 2
    jaxml.save(tmp_path / "file", rvml.Statistics.of(X[early], y=names[early]))
    grown = jaxml.load(tmp_path / "file").update(X[~early], y=names[~early])
    assert grown.classes == ("a", "m", "z")
    assert_close(grown.fit(0.01).metric(X), rvml.fit(X, names, lam=0.01).metric(X), 1e-9)
    widened = rvml.Statistics.of(X[early], V[early, :2]).update(X[~early], V[~early])
    assert_close(widened.fit(0.01).metric(X), rvml.fit(X, Y, lam=0.01).metric(X), 1e-9)
    with pytest.raises(ValueError, match="Cannot merge"):
        rvml.Statistics.of(X, X[:, :2]).update(X, X[:, :3])


def test_several_labels_a_row_regress_on_their_normalised_sum():
    flags = (V > 0) | (X[:, :3] > 2)
    expected = Ridge(0.6, fit_intercept=False).fit(S, flags / np.linalg.norm(flags, axis=1, keepdims=True)).predict(S)
    assert_close(rvml.fit(X, flags, lam=0.01).metric(X), expected, 1e-9)


def test_pairs_in_a_stream_are_noticed():
    with pytest.raises(ValueError, match="look like xa, xb, same"):
        rvml.fit_stream([(X, X[::-1], 2 * (Y == 0) - 1)], lam=1)
    with pytest.raises(ValueError, match="look like xa, xb, same"):
        rvml.fit_stream([(X, X[::-1], Y == 0)], lam=1)


def test_stream_faults_name_the_batch():
    with pytest.raises(ValueError, match="batch 1: x has 4 features but the training data has 5"):
        rvml.fit_stream([(X, Y), (X[:, :4], Y)], num_classes=3, lam=1)
    with pytest.raises(ValueError, match=r"batch 1: .*num_classes is 3"):
        rvml.fit_stream([(X, Y), (X, Y + 1)], num_classes=3, lam=1)
    with pytest.raises(ValueError, match="0 batches"):
        rvml.fit_stream(iter([]), num_classes=3, lam=1)
    with pytest.raises(ValueError, match="anchors="):
        rvml.fit_stream([(X, Y)], num_classes=3, lam=1, kernel=kernels.rbf)
