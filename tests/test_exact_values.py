"""Values that are exact stay so, and what rounding would spoil is named."""

import functools
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import optax
import pandas as pd
import pytest

import jaxml
from jaxml import Status, adapt, evaluate, kernels, learn, losses, rvml
from jaxml.baselines import itml, kpca, lfda, mlkr, rca
from jaxml.sklearn import RVML, ITMLPairs, RCAPairs
from tests.helpers import KEY, assert_close, assert_same_distances, blobs, random_pairs
from tests.learners import FROM_LABELS, over, taking

X, Y = blobs()
FEW = ["rvml", "maurer", "lfda"]


@over(FROM_LABELS, quick=FEW)
def test_years_in_half_precision_give_the_result_of_float32(name):
    x = np.column_stack([2015 + Y, X[:, 1:]]).astype(np.float16)
    found, expected = (FROM_LABELS[name](rows, Y).metric for rows in (x, np.float32(x)))
    assert_close(found.distance(x[0], x), expected.distance(x[0], x), 1e-3)


@over([name for name in taking("unlabeled") if name in FROM_LABELS], quick=FEW)
def test_64_bit_ids_with_gaps_stay_distinct(name):
    gaps = np.arange(len(Y)) % 10 == 0
    ids = pd.Series(
        [None if gap else 12 * 10**17 + int(code) for gap, code in zip(gaps, Y, strict=True)], dtype="Int64"
    )
    found = FROM_LABELS[name](X, ids, unlabeled=np.nan).metric
    expected = FROM_LABELS[name](X, np.where(gaps, -1, Y), unlabeled=-1).metric
    assert_close(found.distance(X[0], X), expected.distance(X[0], X), 1e-3)


def test_labels_that_are_missing_rounded_or_misspelt_are_named():
    days = np.datetime64("2020-01-01") + Y.astype("m8[D]")
    days[7] = np.datetime64("NaT", "D")
    with pytest.raises(ValueError, match="missing label at row 7"):
        learn.space(X, days)
    assert learn.space(X, days, unlabeled=np.nan).num_classes == 3
    with pytest.raises(ValueError, match="float64 cannot tell one id from the next"):
        learn.space(X, 1e18 + 1000.0 * Y)
    for names in (["cat", "Cat", "dog"], ["cat", "cat ", "dog"]):
        with pytest.warns(RuntimeWarning, match="Check their spelling"):
            learn.space(X, np.array(names)[Y])
    with pytest.warns(RuntimeWarning, match="Check their spelling"):
        evaluate.knn_accuracy(X, np.array(["ant", "bee", "cat"])[Y], X[:1], ["Ant"])
    assert evaluate.knn_accuracy(X[:2], np.uint64([2**62, 2**62 + 1]), X[:2], np.int64([2**62 + 1, 2**62])) == 0


@pytest.mark.parametrize(("scale", "offset"), [(8.0, 1.7e9), (2.0**-30, 0.0), (2.0**40, 0.0)])
def test_mlkr_ignores_the_unit_and_origin_of_its_targets(scale, offset):
    t = np.float64(X[:, 0])
    expected, found = (mlkr.fit(X, each, key=KEY, tol=0, max_steps=20) for each in (t, t * scale + offset))
    assert_same_distances(found.metric(X), expected.metric(X), 1e-2)
    assert found.objective == pytest.approx(float(expected.objective) * scale**2, rel=1e-2, abs=0)


def test_such_targets_draw_a_warning_where_their_offset_must_stay():
    times = 1.7e9 + 10 * np.float64(X[:, :1])
    for call in (
        lambda: rvml.fit(X, targets=times, lam=0.1, intercept=False),
        lambda: rvml.solve(X, times, 0.1),
        lambda: rvml.fit_stream([(X, times)], lam=0.1, intercept=False),
        lambda: learn.space(X, targets=times),
    ):
        with pytest.warns(RuntimeWarning, match="float32 blurs"):
            call()


@pytest.mark.parametrize("compile", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_pca_keeps_small_components_beside_a_wide_column(compile):
    x = np.float32(X[:, :3] * [30000, 8, 0.2])
    found = compile(lambda x: kpca.fit(x, kernel=None, rank=3, standardize=False).metric(x))(x)
    expected = np.linalg.svd(x - x.mean(axis=0, dtype=float), compute_uv=False) / len(x) ** 0.5
    np.testing.assert_allclose(np.std(found, axis=0), expected, rtol=0.02)


@pytest.mark.parametrize("fit", [rca.fit, lfda.fit, itml.fit])
def test_the_classics_name_a_column_that_they_drop(fit):
    with pytest.warns(RuntimeWarning, match="Column 0 is so small"):
        fit(X * np.float32([1e-4, 1e3, 1e3, 1e3, 1e3]), Y, key=KEY, standardize=False)


@pytest.mark.parametrize("intercept", [False, True])
def test_a_ridge_that_rounding_swallows_is_not_called_converged(intercept):
    kernel = functools.partial(kernels.polynomial, gamma=1.0, degree=2)
    fit = functools.partial(rvml.fit, targets=X[:, :1], kernel=kernel, lam=1e-3, standardize=False, intercept=intercept)
    with pytest.warns(RuntimeWarning, match="lam is lost"):
        assert fit(X + 1000).status == jax.jit(fit)(X + 1000).status == Status.SINGULAR
    assert fit(X).converged


@pytest.mark.filterwarnings("ignore:lam is lost")
@pytest.mark.parametrize("offset", [0, 3, 10, 20, 30, 50, 100])
def test_a_kernel_fit_that_is_called_converged_is_the_ridge_solution(offset):
    random = np.random.default_rng(0)
    x = random.normal(size=(200, 4)) + offset
    targets, gram = (x - offset) @ random.normal(size=(4, 1)), (x @ x.T + 1) ** 2
    expected = gram @ np.linalg.solve(gram + 0.2 * np.eye(200), targets)
    kernel = functools.partial(kernels.polynomial, gamma=1.0, degree=2)
    fit = rvml.fit(x, targets=targets, kernel=kernel, lam=1e-3, standardize=False, intercept=False)
    assert fit.converged == (np.linalg.norm(fit.metric(x) - expected) < 0.01 * np.linalg.norm(targets))


def test_a_raised_ridge_that_changes_nothing_is_no_failure():
    assert rvml.fit(X, Y, kernel=functools.partial(kernels.rbf, gamma=30.0), lam=1e-12).converged


def test_a_precomputed_kernel_holds_similarities_and_no_row_numbers():
    gram, order = np.asarray(kernels.rbf(X, X)), np.random.default_rng(0).permutation(len(X))
    fit = functools.partial(rvml.fit, kernel="precomputed", targets="transport", lam=1e-3)
    assert fit(gram[order][:, order], Y[order]).objective == pytest.approx(float(fit(gram, Y).objective), rel=1e-2)
    with pytest.raises(ValueError, match="like a matrix of distances"):
        fit(1 - gram, Y)


def test_statistics_ignore_the_scale_of_weights_and_what_has_none(tmp_path):
    expected = rvml.Statistics.of(X, y=Y).fit(1e-3).metric
    junk = {"x": np.full((7, 5), 1e30, np.float32), "y": Y[:7], "sample_weight": np.zeros(7)}
    light = {"x": X, "y": Y, "sample_weight": np.full(len(X), 0.04)}
    both = {name: np.concatenate([junk[name]] * 20 + [light[name]]) for name in light}
    for statistics in (
        rvml.Statistics.of(**junk).update(**light),
        rvml.Statistics.of(**light).update(**junk),
        rvml.Statistics.of(**both),
    ):
        jaxml.save(tmp_path / "file", statistics)
        found = jaxml.load(tmp_path / "file").fit(1e-3).metric
        assert_same_distances(found(X), expected(X))
        assert found.threshold == pytest.approx(float(expected.threshold), rel=1e-4)
    streamed = rvml.fit_stream([tuple(junk.values()), tuple(light.values())], lam=1e-3, num_classes=3).metric
    assert_same_distances(streamed(X), expected(X))
    assert streamed.threshold == pytest.approx(float(expected.threshold), rel=1e-4)


def test_partial_fit_skips_a_batch_with_no_label():
    blank = X[:5], np.full(5, -1)
    found = RVML(lam=1e-3, unlabeled=-1).partial_fit(*blank).partial_fit(X, Y).partial_fit(*blank)
    assert_same_distances(found.transform(X), RVML(lam=1e-3).fit(X, Y).transform(X))


def test_rca_needs_no_different_pairs():
    xa, xb, same = random_pairs(X, Y)
    assert rca.fit_pairs(xa[same], xb[same], same[same]).converged
    pairs = np.stack([xa[same], xb[same]], axis=1)
    assert RCAPairs().fit(pairs, same[same]).predict(pairs).all()
    with pytest.raises(ValueError, match="no same pair"):
        rca.fit_pairs(xa, xb, ~np.ones_like(same))


def test_tuple_estimators_check_names_and_return_frames():
    frame, pairs = pd.DataFrame(X, columns=list("abcde")), np.random.default_rng(0).integers(len(X), size=(80, 2))
    estimator = ITMLPairs(preprocessor=frame).fit(pairs, np.equal(*Y[pairs].T)).set_output(transform="pandas")
    assert list(estimator.transform(frame).columns) == [f"itmlpairs{column}" for column in range(5)]
    with pytest.raises(ValueError, match="feature names"):
        estimator.transform(frame[list("edcba")])


def test_losses_take_a_spare_axis_and_an_empty_batch():
    squares, same = np.array([0.2, 3.0, 0.1, 2.5]), np.array([1, 0, 1, 0])
    for loss in (losses.pair_loss, losses.squared):
        for a, b in ((squares[:, None], same), (squares, same[:, None])):
            assert_close(loss(a, b), loss(squares, same))
    none = np.zeros((0, 4), np.float32)
    assert losses.triplet_loss(none, none, none) == losses.in_batch_softmax_loss(none, none) == 0
    assert losses.all_pairs_loss(none, Y[:0]) == losses.supervised_contrastive_loss(none, Y[:0]) == 0


def test_jobs_past_the_memory_limit_are_refused(monkeypatch):
    x, y = blobs(4000)
    space = learn.space(x, y)
    monkeypatch.setenv("JAXML_MEMORY_GB", "0.02")
    for call, way_out in [
        (lambda: learn.minimize(losses.all_pairs_loss, space, optimizer=optax.lbfgs()), "RowLoss"),
        (lambda: learn.minimize(losses.all_pairs_loss, space, key=KEY, batch_size=3000), "smaller batch_size"),
        (lambda: evaluate.knn_predict(x, y, x[:2], k=3000), "smaller k"),
        (lambda: jaxml.Metric.linear(np.ones((5, 2000), np.float32))(x), "in batches"),
    ]:
        with pytest.raises(jaxml.TooLargeError, match=way_out):
            call()


@pytest.mark.slow
def test_fits_in_threads_leave_the_warning_filters_alone():
    x, y = blobs(120, classes=12)
    fit = functools.partial(adapt.fit, x, y, key=KEY, linear=True)
    fit()
    before = list(warnings.filters)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: fit(), range(6)))
    assert warnings.filters == before
