"""The certified optimum, against CVXPY."""

import functools

import cvxpy as cp
import numpy as np
import optax
import pytest
from sklearn.metrics.pairwise import rbf_kernel

from benchmarks import convergence
from jaxml import kernels, losses, maurer, regularizers
from tests.helpers import KEY, blobs, random_pairs

AS_GIVEN = {"standardize": False, "rescale": False}
PENALTIES = {"gram_norm": lambda m: cp.norm(m, "fro"), "squared_gram_norm": cp.sum_squares, "trace": cp.trace}


def optimum(delta, same, strength, name="gram_norm", margin=(1.0, 1.0), weights=None):
    matrix = cp.Variable((delta.shape[1],) * 2, PSD=True)
    t = cp.multiply(
        np.where(same, 1 / margin[0], -1 / margin[1]), 1 - cp.sum(cp.multiply(delta @ matrix, delta), axis=1)
    )
    weights = np.full(len(same), 1 / len(same)) if weights is None else weights
    return cp.Problem(cp.Minimize(weights @ cp.pos(1 - t) + strength * PENALTIES[name](matrix))).solve(cp.CLARABEL)


def problem(seed, n=60):
    x, y = blobs(n, seed=seed, dtype=np.float64)
    return random_pairs(x / 20, y, seed=seed)


def assert_certified(fit, best, rel=1e-3):
    assert fit.objective == pytest.approx(best, rel=rel)
    assert fit.objective - fit.gap <= best * (1 + 1e-6) <= fit.objective * (1 + 1e-5)


@pytest.mark.parametrize("method", ["lbfgs", "projection"])
@pytest.mark.parametrize("name", PENALTIES)
def test_equals_cvxpy(name, method):
    """With `squared_gram_norm` this is the problem of Jin, Wang and Zhou."""
    for seed, lam, margin in [(0, 0.005, (1.0, 1.0)), (1, 0.1, (0.5, 0.2)), (2, 0.001, (2.0, 1.0))]:
        xa, xb, same = problem(seed)
        fit = maurer.solve_convex(
            xa, xb, same, lam=lam, margin=margin, regularizer=getattr(regularizers, name), method=method, **AS_GIVEN
        )
        assert fit.converged
        assert_certified(fit, optimum(xa - xb, same, lam / np.sqrt(80), name, margin))


def test_kernel_form_equals_cvxpy():
    xa, xb, same = problem(0, n=12)
    points, place = np.unique(np.vstack([xa, xb]), axis=0, return_inverse=True)
    features = np.linalg.cholesky(rbf_kernel(points, gamma=2.0))[place]
    fit = maurer.solve_convex(xa, xb, same, kernel=functools.partial(kernels.rbf, gamma=2.0), lam=0.1, **AS_GIVEN)
    best = optimum(features[:80] - features[80:], same, 0.1 / np.sqrt(80))
    assert_certified(fit, best)
    assert_certified(maurer.certify(fit, xa, xb, same), best)


def test_an_early_stop_warns_and_its_bound_still_holds():
    xa, xb, same = problem(0)
    with pytest.warns(RuntimeWarning, match="relative gap"):
        fit = maurer.solve_convex(xa, xb, same, tol=1e-9, max_steps=1, **AS_GIVEN)
    assert not fit.converged
    assert fit.objective - fit.gap <= optimum(xa - xb, same, 0.005 / np.sqrt(80)) <= fit.objective


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "name"), [(None, "gram_norm"), (optax.lbfgs(), "gram_norm"), (None, "squared_gram_norm")]
)
def test_descent_at_full_rank_reaches_the_optimum(optimizer, name):
    xa, xb, same = problem(0)
    fit = maurer.fit_pairs(
        xa, xb, same, key=KEY, optimizer=optimizer, regularizer=getattr(regularizers, name), **AS_GIVEN
    )
    # A line search stalls at a kink of the hinge, up to about 0.1% from the optimum. Rounding decides which kink.
    rel = 1e-3 if optimizer is None else 3e-3
    assert_certified(maurer.certify(fit, xa, xb, same), optimum(xa - xb, same, 0.005 / np.sqrt(80), name), rel)


@pytest.mark.slow
def test_certificate_measures_what_a_low_rank_fit_from_labels_loses():
    x, y = blobs(15, dtype=np.float64)
    left, right = np.triu_indices(15, 1)
    same = y[left] == y[right]
    weights = 0.5 / np.where(same, same.sum(), (~same).sum())
    best = optimum((x[left] - x[right]) / 20, same, 0.005 / np.sqrt(15), weights=weights)
    fit = maurer.certify(maurer.fit(x / 20, y, key=KEY, rank=1, **AS_GIVEN), x / 20, y)
    assert fit.gap > 0.05
    assert best * 0.999 <= fit.objective - fit.gap <= best * (1 + 1e-6)


def test_no_certificate_for_another_loss():
    fit = maurer.fit_pairs(*problem(0), key=KEY, loss=losses.smooth_hinge)
    with pytest.raises(ValueError, match=r"needs losses\.hinge"):
        maurer.certify(fit, *problem(0))


@pytest.mark.slow
@pytest.mark.parametrize("seed", [4, 5, 7, 9, 25, 29])
def test_converged_means_near_the_optimum_on_untidy_problems(seed):
    record = convergence.measure(seed)
    assert record["status"] == "converged"
    assert record["excess"] <= convergence.ALLOWED
