"""Ordinary but awkward data, over every learner that each kind concerns."""

import warnings

import jax
import numpy as np
import pytest
from scipy.spatial.distance import pdist
from sklearn.metrics.pairwise import chi2_kernel

from jaxml import Status, TooLargeError, adapt, evaluate, kernels, maurer, rvml
from jaxml._runtime import limits
from jaxml._space import examples
from jaxml.baselines import kpca
from tests.helpers import KEY, assert_close, blobs, standardized
from tests.learners import FROM_LABELS, LEARNERS, over, taking

X, Y = blobs(d=6)
every_learner = over(LEARNERS)


def aligned(array):
    """A copy that JAX would alias rather than copy."""
    room = np.empty(array.nbytes + 64, np.uint8)
    start = -room.ctypes.data % 64
    view = room[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    view[...] = array
    return view


@pytest.mark.slow
@every_learner
def test_a_result_keeps_no_view_of_the_users_rows(name):
    rows = aligned(X)
    fit = LEARNERS[name](rows, Y)
    table, rows[:] = fit.metric.pairwise(rows), np.nan
    assert_close(table, LEARNERS[name](X, Y).metric.pairwise(X), 1e-6)
    assert not any(np.isnan(leaf).any() for leaf in jax.tree.leaves(fit.metric))


def test_nor_of_anchors_targets_or_rows_that_need_no_scaling():
    for anchors in (None, aligned(X)):
        rows, targets = aligned(X), aligned(X[:, :2])
        fit = rvml.fit(rows, targets=targets, kernel=kernels.normalized_rbf, anchors=anchors, lam=0.1)
        for array in (rows, targets, rows if anchors is None else anchors):
            array[:] = np.nan
        assert not any(np.isnan(leaf).any() for leaf in jax.tree.leaves(fit))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"kernel": kernels.rbf, "anchors": 64, "key": KEY}], ids=["linear", "anchors"])
def test_a_stream_may_refill_its_buffer(options):
    x = np.random.default_rng(0).standard_normal((12, 20_000, 32), np.float32)
    y, buffer = (x[..., 0] > 0).astype(int), aligned(x[0])

    def refilled():
        for rows, labels in zip(x, y, strict=True):
            buffer[:] = rows
            yield buffer, labels

    found, expected = (
        rvml.fit_stream(each, num_classes=2, lam=1e-4, **options) for each in (refilled(), zip(x, y, strict=True))
    )
    assert found.objective == expected.objective


@pytest.mark.slow
@every_learner
def test_a_wild_row_is_named(name):
    x = X.copy()
    x[7, 1] = 3000
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        LEARNERS[name](x, Y)
    (message,) = {str(each.message) for each in caught if "Wild" in str(each.message)}
    # In pairs, the same row stands at several places.
    assert "column 1" in message and ("row 7 hold" in message or name not in FROM_LABELS)


@pytest.mark.slow
def test_a_rare_column_does_not_set_maurers_scale_and_the_bound_still_sees_it():
    x, y = blobs(2000)
    rare = np.c_[x, np.arange(2000) == 9]
    plain, fit = (maurer.fit(rows, y, key=KEY) for rows in (x, rare))
    assert fit.converged and fit.objective < 1.02 * plain.objective
    assert maurer.risk_bound(fit, rare, y).constants["diameter"] > 2


@every_learner
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_column_that_varies_by_rounding_alone_is_constant(name, dtype):
    shares = np.random.default_rng(0).dirichlet(np.ones(7), 60).astype(dtype)
    x, later = X.astype(dtype), X.astype(dtype)
    x[:, 5], later[:, 5] = shares.sum(axis=1), shares.round(5).sum(axis=1)
    metric = LEARNERS[name](x, Y).metric
    assert np.ptp(x[:, 5]) > 0
    assert_close(metric.distance(later, later[::-1]), metric.distance(x, x[::-1]), 1e-3)


def test_statistics_know_rounding_too():
    x = np.c_[X, np.random.default_rng(0).dirichlet(np.ones(7), 60).sum(axis=1)]
    metric = rvml.Statistics.of(x[:30], y=Y[:30]).update(x[30:], y=Y[30:]).fit(0.01).metric
    assert_close(metric(x + np.eye(7)[6] * 1e-6), metric(x), 1e-3)


def test_scaling_takes_weights_constants_offsets_and_extreme_units():
    x, weights = X[:, :5] * np.float32([1, 1e25, 1e-25, 0, 1]) + np.float32([0, 0, 0, 0.1, 1e4]), 1.0 + Y
    scaler = examples.scaled(examples.check(x, Y, sample_weight=weights)).scaler
    repeated = np.repeat(x, 1 + Y, axis=0).astype(float)
    deviation = np.where(np.ptp(repeated, axis=0) > 0, repeated.std(axis=0), 1)
    assert_close(scaler(x), (x - repeated.mean(axis=0)) / (3 * deviation), 2e-4)


@over([name for name in taking("lam") if name.startswith(("maurer", "scml"))])
def test_a_metric_that_lam_has_crushed_says_so(name):
    with pytest.warns(RuntimeWarning, match="one point: lower lam"):
        fit = (
            LEARNERS[name](X, Y, lam=50.0)
            if name != "maurer_stream"
            else maurer.fit_stream([(X, Y)] * 200, key=KEY, lam=50.0)
        )
    assert fit.status == Status.COLLAPSED and not fit.converged


@over(["rvml", "rvml_kernel", "rvml_stream", "nca", "lmnn", "kpca", "lfda", "rca", "itml", "mmc", "lsml", "sdml"])
def test_so_does_one_of_identical_rows(name):
    with pytest.warns(RuntimeWarning, match="one point"):
        assert LEARNERS[name](0 * X + 1, Y).status == Status.COLLAPSED


@over(taking("rank"))
def test_a_rank_above_the_dimension_is_said_or_refused(name):
    with pytest.warns(RuntimeWarning, match="rank is 70, but"):
        assert np.isfinite(LEARNERS[name](X, Y, rank=70).metric(X)).all()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises((TooLargeError, RuntimeWarning), match="rank"):
            LEARNERS[name](X, Y, rank=10**9)


# `solve_convex` works in float64, where these squares are in range.
@over([*(name for name in LEARNERS if name != "maurer_convex"), "rvml.solve"])
def test_data_that_overflows_is_told_to_rescale(name):
    learner = LEARNERS.get(name, lambda x, y, standardize: rvml.solve(x, X, 1))
    with pytest.raises(ValueError, match=r"overflow.*escale") as caught:
        learner(X * np.float32(1e25), Y, standardize=False)
    assert "lam" not in str(caught.value)


@pytest.mark.parametrize("role", ["kernel", "features", "loss", "regularizer"])
def test_a_function_that_is_not_written_in_jax_is_named(role):
    with pytest.raises(TypeError, match=f"^{role} must be written in JAX"):
        maurer.fit(np.abs(X), Y, key=KEY, **{role: chi2_kernel if role == "kernel" else np.tanh})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rvml", "rvml_transport", "maurer_kernel", "maurer_convex", "lmnn", "scml_local"])
def test_runs_under_strict_promotion(name):
    expected = LEARNERS[name](X, Y).metric.distance(X[0], X)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert_close(LEARNERS[name](X, Y).metric.distance(X[0], X), expected)


@pytest.mark.slow
def test_runs_without_jit():
    def score():
        return evaluate.knn_accuracy(rvml.fit(X, Y, lam=0.1).metric(X), Y)

    with jax.disable_jit():
        found = score()
    assert found == score()


def many_small_classes():
    random, y = np.random.default_rng(0), np.repeat(np.arange(20_000), 2)
    return np.float32(random.normal(size=(20_000, 6))[y] + 0.3 * random.normal(size=(len(y), 6))), y


@pytest.mark.slow
def test_the_threshold_and_lam_hold_with_many_small_classes():
    x, y = many_small_classes()
    fit = rvml.fit(x, y, rank=6)
    z = np.asarray(fit.metric(x))
    expected = np.mean([np.sqrt(np.sum((z[2::2] - other) ** 2, axis=1).mean()) for other in (z[3::2], z[1:-1:2])])
    assert_close(fit.metric.threshold, expected, 0.05)
    assert evaluate.knn_accuracy(z[:2000], y[:2000]) > 0.97 * evaluate.knn_accuracy(x[:2000], y[:2000])
    streamed = rvml.fit_stream([(x, y)], num_classes=20_000, lam=fit.lam, rank=6)
    assert_close(streamed.metric.threshold, expected, 0.05)


def test_the_threshold_holds_with_a_rare_class():
    x, y = blobs(3000)[0], np.arange(3000) < 3
    metric = kpca.fit(x + 30 * y[:, None], y, kernel=None, standardize=False).metric
    assert 30 < metric.threshold < 50


@pytest.mark.slow
def test_traced_rows_of_weight_0_have_no_say_in_any_estimate():
    x, y = blobs(600)
    weights = np.float32(np.arange(600) % 10 == 0)
    spoiled = np.where(weights[:, None] > 0, x, 1000 * x[::-1])
    found = jax.jit(lambda weights: rvml.fit(spoiled, y, kernel=kernels.rbf, sample_weight=weights))(weights)
    expected = rvml.fit(x[::10], y[::10], kernel=kernels.rbf)
    assert_close(found.metric.threshold, expected.metric.threshold, 5e-3)  # Rounding moves leverages near 1.
    assert_close(found.metric(x[:60]), expected.metric(x[:60]), 1e-3)


def test_linear_kernel_pca_follows_the_smaller_side():
    x = blobs(200_000, 3)[0]
    assert_close(
        pdist(kpca.fit(x, kernel=None, rank=3).metric(x[:50])), pdist(standardized(x.astype(float))[:50]), 1e-3
    )


def test_the_memory_limit_is_the_machines(monkeypatch):
    monkeypatch.delattr("os.sysconf")
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"total": 10**9}))
    assert limits.memory_limit() == 0.8e9 or jax.default_backend() != "cpu"


@pytest.mark.parametrize("standardize", [True, False])
def test_a_wild_value_draws_a_warning_only_where_it_outweighs_the_other_columns(standardize):
    x, y = np.random.default_rng(0).normal(size=(100, 2000)), np.arange(100) % 2
    x[7, 0] = 35
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        rvml.fit(x, y, lam=1.0, standardize=standardize)
    with pytest.warns(RuntimeWarning, match="Wild values in row 7") as caught:
        rvml.fit(x[:, :5], y, lam=1.0, standardize=standardize, kernel=kernels.rbf)
    assert caught[0].filename == __file__


def test_images_of_another_height_and_width_are_refused_wherever_two_sets_meet():
    tall, y = np.random.default_rng(0).normal(size=(12, 5, 4)), np.arange(12) % 2
    wide = tall.reshape(12, 4, 5)
    for call in (
        lambda: maurer.fit_pairs(tall, wide, y, key=KEY),
        lambda: rvml.fit(tall, y, lam=1.0, kernel=kernels.rbf, anchors=wide),
        lambda: rvml.fit_stream([(tall, y), (wide, y)], num_classes=2, lam=1.0),
        lambda: adapt.fit_pairs(tall, wide, key=KEY),
    ):
        with pytest.raises(ValueError, match=r"shape \([45], [45]\) but"):
            call()


def test_a_numpy_count_of_anchors_must_fit_the_first_batch_too():
    with pytest.raises(ValueError, match="first batch"):
        rvml.fit_stream([(X, Y)], num_classes=3, lam=1.0, kernel=kernels.rbf, anchors=np.int64(1000), key=KEY)


@pytest.mark.slow
def test_bound_and_certificate_leave_unlabeled_rows_out():
    y = np.where(np.arange(len(Y)) < 9, -1, Y)
    fit = maurer.fit(X, y, key=KEY, unlabeled=-1)
    assert maurer.risk_bound(fit, X, y, unlabeled=-1).value == pytest.approx(maurer.risk_bound(fit, X[9:], y[9:]).value)
    assert_close(maurer.certify(fit, X, y, unlabeled=-1, tol=0.1).objective, fit.objective, 1e-4)
