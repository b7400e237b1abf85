"""The objective, its steps, batches and streams."""

import pickle

import jax
import numpy as np
import optax
import pytest
from sklearn.datasets import load_wine

from jaxml import Status, datasets, evaluate, kernels, losses, maurer, regularizers
from tests.helpers import KEY, assert_close, assert_same_distances, blobs, random_pairs

X, Y = blobs()
PAIRS = random_pairs(X, Y)


def test_gradient_equals_the_hand_derived_one(x64):
    xa, xb, same = (PAIRS[0] / 20.0).astype(float), (PAIRS[1] / 20.0).astype(float), PAIRS[2]
    weights, delta, sign = 2 * np.random.default_rng(0).standard_normal((5, 3)), xa - xb, 2.0 * same - 1
    margin, t = np.where(same, 0.5, 2.0), sign * (1 - np.sum((delta @ weights) ** 2, axis=1))
    gram, strength = weights @ weights.T, 0.1 / np.sqrt(80)
    assert 0 < np.mean(t < margin) < 1
    value, gradient = jax.value_and_grad(maurer.objective)(weights, (xa, xb, sign), lam=0.1, margin=(0.5, 2.0))
    assert_close(value, np.maximum(0, 1 - t / margin).mean() + strength * np.linalg.norm(gram), 1e-12)
    expected = 2 * (
        delta.T * (t < margin) * sign / margin
    ) @ delta @ weights / 80 + strength * 2 * gram @ weights / np.linalg.norm(gram)
    assert_close(gradient, expected, 1e-12)


def test_printed_algorithm_is_a_step_of_half_theta_at_twice_lam(x64):
    theta, lam, gamma, m = 0.2, 0.3, 0.7, 80
    optimizer = optax.sgd(theta / 2)
    state = maurer.init(KEY, 5, 3, optimizer)
    v, hinge_steps = np.array(state.weights).T, 0
    for xa, xb, same in zip(PAIRS[0].astype(float) / 8, PAIRS[1].astype(float) / 8, PAIRS[2], strict=True):
        r, a = 1 if same else -1, v @ (xa - xb)
        w = np.array([2 * sum(v_i @ v_j * v_j for v_j in v) for v_i in v]) / np.linalg.norm(v.T @ v)
        active = r * (1 - a @ a) < gamma
        v = v - theta * lam / np.sqrt(m) * w - active * theta * r / gamma * np.outer(a, xa - xb)
        hinge_steps += active
        state, _ = maurer.step(
            state, (xa[None], xb[None], np.array([same])), optimizer, lam=2 * lam, margin=gamma, num_examples=m
        )
    assert 0 < hinge_steps < m
    assert_close(state.weights, v.T, 1e-10)


@pytest.mark.parametrize("kernel", [None, kernels.rbf])
def test_reported_objective_is_that_of_the_returned_metric(kernel):
    fit = maurer.fit(X, Y, key=KEY, kernel=kernel, rank=4 if kernel else None)
    penalty = 0.005 / np.sqrt(60) * np.linalg.norm(fit.metric.spectrum().singular_values ** 2)
    assert_close(fit.objective, losses.all_pairs_loss(fit.metric(X), Y) + penalty, 1e-3)
    assert 0.5 < maurer.risk_bound(fit, X, Y).constants["diameter"] <= 1


def test_labelled_objective_is_all_pairs_loss():
    weights = np.eye(5, 2, dtype=np.float32) / 4
    expected = losses.all_pairs_loss(X @ weights, Y) + 0.1 / np.sqrt(60) * regularizers.trace(weights)
    assert_close(
        maurer.objective(weights, (X, np.array(list("abc"))[Y]), lam=0.1, regularizer=regularizers.trace), expected
    )


@pytest.mark.usefixtures("optimised")
@pytest.mark.slow
def test_one_pair_a_step_with_plain_sgd():
    options = {"key": KEY, "optimizer": optax.sgd(0.05), "max_steps": 40_000, "tol": 0}
    assert maurer.fit(X, Y, batch_size=2, **options).objective < 1.05 * maurer.fit(X, Y, key=KEY).objective
    fit = maurer.fit_pairs(*PAIRS, batch_size=1, **options)
    assert fit.steps == 40_000
    assert fit.objective < 1.05 * maurer.fit_pairs(*PAIRS, key=KEY).objective


def test_defaults_improve_on_plain_nearest_neighbours_on_wine():
    x, y = load_wine(return_X_y=True)
    metric = maurer.fit(x[::2], y[::2], key=KEY).metric
    assert evaluate.knn_accuracy(x[::2], y[::2], x[1::2], y[1::2]) < 0.8
    assert evaluate.knn_accuracy(metric(x[::2]), y[::2], metric(x[1::2]), y[1::2]) > 0.95


def test_running_out_of_steps_is_reported():
    with pytest.warns(RuntimeWarning, match="did not converge in 30 steps"):
        fit = maurer.fit(X, Y, key=KEY, max_steps=30)
    assert (fit.steps, fit.converged, len(fit.history)) == (30, False, 2)


def test_weights_of_zero_drop_rows_and_pair_weights_equal_repeats():
    noisy = np.vstack([X, 100 + X[:5]]), np.concatenate([Y, Y[1:6]])
    weighted = maurer.fit(*noisy, key=KEY, sample_weight=np.arange(65) < 60)
    assert_close(weighted.objective, maurer.fit(X, Y, key=KEY).objective, 1e-3)
    counts = np.arange(80) % 2 + 1
    # λ is divided by the root of the number of pairs, which repeating changes.
    repeated = maurer.solve_convex(
        *(each.repeat(counts, axis=0) for each in PAIRS), lam=0.01 * np.sqrt(120 / 80), rescale=False
    )
    assert_close(
        maurer.solve_convex(*PAIRS, lam=0.01, sample_weight=counts, rescale=False).objective, repeated.objective, 3e-4
    )


def test_own_loss_and_regularizer():
    def logistic(t):
        return jax.nn.softplus(-t)

    fit = maurer.fit(X, Y, key=KEY, loss=logistic, regularizer=lambda operator: abs(operator).sum(), lam=0.01)
    assert_close(
        fit.objective,
        losses.all_pairs_loss(fit.metric(X), Y, loss=logistic) + 0.01 / 60**0.5 * abs(fit.metric.weights).sum(),
    )


@pytest.mark.usefixtures("optimised")
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Maurer did not converge")
def test_under_the_trace_a_descent_on_batches_ends_near_lbfgs_on_all_pairs():
    x, y = datasets.glyphs("ABCDEFGHJKLM", 50, key=KEY, scale=False)
    options = {"key": KEY, "kernel": kernels.normalized_rbf, "regularizer": regularizers.trace, "lam": 1e-3, "rank": 32}
    fit, best = maurer.fit(x, y, **options), maurer.fit(x, y, optimizer=optax.lbfgs(), max_steps=400, **options)
    assert fit.converged
    assert fit.objective < 1.02 * best.objective


@pytest.mark.slow
def test_recomputed_anchor_coordinates_equal_cached_ones(monkeypatch):
    options = {"key": KEY, "kernel": kernels.rbf, "anchors": 20, "batch_size": 16, "max_steps": 5, "tol": 0}
    cached = maurer.fit(X, Y, **options)
    monkeypatch.setattr("jaxml._space.coordinates._CACHE_ELEMENTS", 0)
    assert_same_distances(maurer.fit(X, Y, **options).metric(X), cached.metric(X), 0.02)


@pytest.mark.parametrize("listed", [False, True])
def test_stream_learns_and_resumes_exactly(listed):
    batches = [blobs(61 + seed % 3, seed=seed) for seed in range(100)]
    batches = [random_pairs(*batch) for batch in batches] if listed else batches
    options = {"key": KEY, "lam": 0.01} | ({} if listed else {"kernel": kernels.rbf, "anchors": 20})
    whole, first = maurer.fit_stream(iter(batches), **options), maurer.fit_stream(batches[:40], **options)
    resumed = maurer.fit_stream(batches[40:], state=pickle.loads(pickle.dumps(first.state)))
    np.testing.assert_array_equal(resumed.metric(X), whole.metric(X))
    assert evaluate.pair_auc(whole.metric(X), Y) > 0.95


def test_a_long_stream_converges_and_a_short_one_does_not():
    assert [bool(maurer.fit_stream([(X, Y)] * count, key=KEY).converged) for count in (30, 150)] == [False, True]


@pytest.mark.parametrize("kernel", [None, kernels.rbf])
def test_a_stream_goes_on_from_a_finished_fit(kernel):
    fit = maurer.fit(X, Y, key=KEY, kernel=kernel, rank=4)
    resumed = maurer.fit_stream([(X, Y)], state=pickle.loads(pickle.dumps(fit.state)), num_examples=60, kernel=kernel)
    assert resumed.steps == fit.steps + 1
    assert_close(resumed.objective, fit.objective, 1e-2)
    for changed in (
        {"kernel": kernels.laplacian},
        {"rank": 2},
        {"anchors": 7},
        {"standardize": False},
        {"features": abs},
    ):
        with pytest.raises(ValueError, match=f"state already fixes {next(iter(changed))}="):
            maurer.fit_stream([(X, Y)], state=fit.state, **changed)


def test_weights_in_a_stream_are_not_taken_for_pairs():
    with pytest.raises(ValueError, match="read as xa, xb, same"):
        maurer.fit_stream([(X, Y, np.ones(60))], key=KEY)


@pytest.mark.slow
def test_the_objective_of_a_large_set_is_estimated_from_batches(monkeypatch):
    monkeypatch.setattr("jaxml.maurer._pair_objective._ALL_PAIRS_ROWS", 100)
    x, y = blobs(700)
    fit = maurer.fit(x, y, key=KEY, lam=0)
    assert_close(fit.objective, losses.all_pairs_loss(fit.metric(x), y), 0.03)


@pytest.mark.usefixtures("optimised")
@pytest.mark.slow
def test_three_positives_in_3000_rows_reach_the_optimum():
    y = np.arange(3000) < 3
    x = np.random.default_rng(0).standard_normal((3000, 5), np.float32) + np.float32(3 * y[:, None] * [1, 1, 0, 0, 0])
    fit, options = maurer.fit(x, y, key=KEY), {"optimizer": optax.lbfgs(), "max_steps": 20, "tol": 0}
    assert fit.converged
    assert fit.objective < 1.02 * maurer.fit(x, y, key=KEY, init=fit.metric, **options).objective


def test_a_lam_below_what_the_kernel_resolves_is_not_called_converged():
    x = X + 100 * np.random.default_rng(0).standard_normal((60, 1), np.float32)
    with pytest.warns(RuntimeWarning, match="raise lam, or use float64"):
        assert maurer.fit(x, Y, key=KEY, kernel=kernels.rbf, lam=1e-6).status == Status.SINGULAR


def test_bad_pairs_are_named():
    xa, xb, same = PAIRS
    for data, message in [
        ((xa, xb[:-1], same), "xa has 80 rows but xb has 79"),
        ((xa, xb[:, :4], same), "xa has 5 features but xb has 4"),
        ((xa, xb, 2 * same), r"booleans, or \+1 and -1, but has 2"),
        ((xa, xb, same | True), "1 kind of pair"),
    ]:
        with pytest.raises(ValueError, match=message):
            maurer.fit_pairs(*data, key=KEY)
    with pytest.raises(ValueError, match="needs key="):
        maurer.fit_pairs(*PAIRS, key=0)
