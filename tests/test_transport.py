import functools

import jax
import numpy as np
import ot
import pytest
from scipy.spatial.distance import cdist
from sklearn.datasets import load_wine

from jaxml import landmarks, rvml, virtual_points
from jaxml._transport import sinkhorn
from tests.helpers import assert_close, blobs, standardized

X, Y = blobs(dtype=np.float64)
S = standardized(X)


@pytest.mark.parametrize("method", ["sum", "farthest"])
def test_landmarks_equal_a_plain_loop(method):
    table, chosen = cdist(S, S), [np.argmax(np.linalg.norm(S, axis=1))]
    while len(chosen) < 3 or table[chosen].min(axis=0).max() > table.mean():
        scores = table[chosen].sum(axis=0) if method == "sum" else table[chosen].min(axis=0)
        scores[chosen] = -1
        chosen.append(np.argmax(scores))
    assert landmarks.select(S, 3, method=method).tolist() == chosen
    assert landmarks.select(S, count=2, method=method).tolist() == chosen[:2]


@pytest.mark.parametrize(("epsilon", "eta", "weighted"), [(2.0, 10.0, False), (0.3, 0.5, True), (1.0, 0.1, False)])
def test_plan_equals_pot(x64, epsilon, eta, weighted):
    weights = np.linspace(1, 3, 60) if weighted else np.ones(60)
    found = virtual_points.transport(S, Y, landmarks=8, epsilon=epsilon, eta=eta, tol=1e-10, sample_weight=weights)
    cost, uniform = cdist(S, found.landmarks), np.full(8, 1 / 8)
    plan = ot.da.sinkhorn_lpl1_mm(
        weights / weights.sum(), Y, uniform, cost, epsilon, eta, numInnerItermax=100_000, stopInnerThr=1e-12
    )
    assert found.converged
    assert_close(found.plan, plan, 1e-6)
    assert_close(found.points, plan @ found.landmarks / plan.sum(axis=1, keepdims=True), 1e-6)


@pytest.mark.slow
def test_unscaled_wine_at_small_epsilon_has_its_marginals_or_warns(recwarn):
    x, y = load_wine(return_X_y=True)
    found = virtual_points.transport(x, y, epsilon=0.1, max_iterations=300)
    assert_close(found.plan.sum(axis=1), np.full(178, 1 / 178), 1e-3)
    missed = np.abs(found.plan.sum(axis=0) - 1 / len(found.landmarks)).sum()
    assert missed <= found.marginal_error + 1e-5
    assert (
        any("did not converge" in str(each.message) for each in recwarn)
        == (found.marginal_error > 1e-4)
        != found.converged
    )


@pytest.mark.slow
def test_whole_fit_under_jit_and_its_gradient(x64):
    rule = functools.partial(virtual_points.transport, tol=1e-11, eta=1.0, rounds=3)

    def objective(x):
        return rvml.fit(x, Y, targets=rule, lam=0.01).objective

    value, gradient = jax.jit(jax.value_and_grad(objective))(X)
    assert_close(value, objective(X), 1e-8)
    nudge = 1e-5 * np.random.default_rng(0).standard_normal(X.shape)
    assert_close(np.sum(gradient * nudge), (objective(X + nudge) - objective(X - nudge)) / 2, 1e-3)


def test_the_solve_for_whole_classes_leaves_a_balanced_plan_as_it_is():
    """Nearly decoupled classes take too long to solve from any other start, and the rounds would stall."""
    plan = np.float32([[0.1, 0.1, 0.1, 1e-6], [1e-6, 1e-6, 1e-6, 0.7]])
    problem = sinkhorn._Problem(None, plan, None, np.eye(2, dtype=np.float32), plan.sum(axis=0), None, None)
    assert np.ptp(sinkhorn._class_scaling(problem, np.log(plan), 1e-5)) < 1e-4
