"""Where the zero of targets or of transported rows lies does not matter, and far rows do not blur near ones."""

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

import jaxml
from jaxml import kernels, landmarks, losses, rvml, virtual_points
from tests.helpers import KEY, assert_close, assert_same_distances, blobs

X, Y = blobs()
T = np.float64(3 * X[:, :1] + np.sin(X[:, 2:4]))
ANCHORED = {"kernel": kernels.rbf, "anchors": X[:20], "lam": 0.01}


def merged(t, path):
    jaxml.save(path, rvml.Statistics.of(X[:1], t[:1]))
    return jaxml.load(path).update(X[1:30], t[1:30]).merge(rvml.Statistics.of(X[30:], t[30:])).fit(0.01)


REGRESSIONS = {
    "linear": lambda t, _: rvml.fit(X, targets=t),
    "kernel": lambda t, _: rvml.fit(X, targets=t, kernel=kernels.rbf),
    "anchored": lambda t, _: rvml.fit(X, targets=t, **ANCHORED),
    "stream": lambda t, _: rvml.fit_stream([(X[:30], t[:30]), (X[30:], t[30:])], **ANCHORED),
    "statistics": merged,
}


@pytest.mark.parametrize("offset", [7.0, 1.7e9])
@pytest.mark.parametrize("name", REGRESSIONS)
def test_a_regression_ignores_its_targets_offset(name, offset, tmp_path):
    found, expected = (REGRESSIONS[name](t, tmp_path / "saved") for t in (T + offset, T - T.mean(axis=0)))
    assert_same_distances(found.metric(X), expected.metric(X), 2e-3)
    assert_close(found.objective, expected.objective, 5e-3)


def test_float32_and_traced_targets_lose_their_offset_too():
    far, fit = np.float32(T + 1e4), lambda t: rvml.fit(X, targets=t, lam=0.01).objective
    assert_close([fit(far), jax.jit(fit)(far)], [fit(T)] * 2, 5e-3)


def test_folds_ignore_the_offset_of_far_points():
    first, second = (rvml.cross_validate(X, Y, key=KEY, targets=T + far, kernel=kernels.rbf) for far in (1e3, 1.7e9))
    assert_close(first.scores, second.scores, 1e-6)


def test_a_linear_regression_keeps_the_papers_bound():
    default, plain = (rvml.fit(X, targets=T, lam=0.1, intercept=each) for each in (None, False))
    assert rvml.consistency_bound(default, X).value == pytest.approx(rvml.consistency_bound(plain, X).value, rel=1e-4)


def test_rows_keep_their_digits_under_a_traced_mask():
    mask, far = np.float32(np.arange(60) % 5 > 0), X + np.float64(1.7e9)
    metric = jax.jit(lambda weights: rvml.fit(far, Y, lam=0.01, sample_weight=weights).metric)(mask)
    assert_close(metric(far), rvml.fit(X, Y, lam=0.01, sample_weight=mask).metric(X), 2e-3)


def test_a_transport_far_from_the_origin():
    x, offset = np.float64(X) / 15, 5e6
    found, expected = (virtual_points.transport(rows, Y, landmarks=rows[:12]) for rows in (x + offset, x))
    assert abs(found.plan - expected.plan).sum() < 1e-3
    np.testing.assert_allclose(found.points, expected.points + np.float64(offset), rtol=2e-7)
    chosen = landmarks.select(x + offset, count=3, method="farthest")
    assert chosen[0] == np.linalg.norm(x + offset, axis=1).argmax()
    assert chosen[1] == np.linalg.norm(x - x[chosen[0]], axis=1).argmax()
    own = virtual_points.transport(x + offset, Y, landmarks=12).plan
    index = np.asarray(landmarks.select(x + offset, count=12))
    assert abs(own - virtual_points.transport(x, Y, landmarks=x[index]).plan).sum() < 1e-3


@pytest.mark.parametrize("far_queries", [0, 40])
def test_far_prototypes_do_not_blur_the_near_ones(far_queries):
    support, y = np.r_[X[:6], X[6:30] + 1e4], np.r_[Y[:6], np.full(24, 3)]
    queries, wanted = np.r_[X[30:], X[:far_queries] + 1e4], np.r_[Y[30:], np.full(far_queries, 3)]
    means = np.stack([support[y == label].mean(axis=0, dtype=float) for label in range(4)])
    logs = log_softmax(-(((queries[:, None] - means) / 5) ** 2).sum(axis=2), axis=1)
    value, slope = jax.value_and_grad(lambda z: losses.prototype_loss(support, y, z, wanted, temperature=25.0))(queries)
    assert value == pytest.approx(-logs[np.arange(len(wanted)), wanted].mean(), rel=1e-4)
    assert_close(slope, 2 * (np.exp(logs) @ means - means[wanted]) / 25 / len(wanted), 5e-3)
