"""Every program lowers for CUDA and TPU, with all its products at the highest precision.

The test catches each program as the public API runs it, so those behind host-driven loops are covered too.
"""

import re

import jax
import numpy as np
import optax
import pytest

from jaxml import evaluate, kernels, losses, maurer, rvml
from jaxml.baselines import lmnn, nca
from tests.helpers import KEY, blobs, random_pairs
from tests.learners import LEARNERS, over

X, Y = blobs(d=6)


def for_accelerators(traced):
    return traced.lower(lowering_platforms=("cuda", "tpu")).as_text()


def low_precision_products(traced):
    module = for_accelerators(traced)
    assert "callback" not in module
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", module)
    return [line for line in products if "HIGHEST, HIGHEST" not in line]


def assert_exact(programs, among):
    assert among <= {name for name, _, _ in programs}
    assert not [name for name, traced, _ in programs if low_precision_products(traced)]


@pytest.mark.slow
@over(LEARNERS)
def test_a_learner_on_the_accelerators_path_is_exact_and_agrees_with_the_cpus(name, request):
    expected = np.asarray(LEARNERS[name](X, Y).metric.pairwise(X))
    request.getfixturevalue("accelerator_path")
    programs = request.getfixturevalue("programs")
    found = np.asarray(LEARNERS[name](jax.device_put(X), jax.device_put(Y)).metric.pairwise(X))
    assert_exact(programs, {"all_finite", "_on_devices"})
    assert np.abs(found - expected).mean() < (1e-3 if name.startswith(("rvml", "kpca")) else 0.1) * expected.mean()


@pytest.mark.slow
def test_the_other_programs_are_exact(programs, accelerator_path):
    pairs, sgd = random_pairs(X, Y), optax.sgd(0.1)
    for name in kernels.__all__:
        fit = rvml.fit(X, Y, kernel=getattr(kernels, name), lam=0.1, solver="cholesky")
    fit.metric.spectrum(), fit.metric.kernel(X), rvml.pair_bound(fit, X, Y), rvml.solve(X, X, 1.0)
    rvml.fit(X, Y, kernel=kernels.rbf, lam=0.1, key=KEY, optimizer=optax.lbfgs())
    rvml.fit(*blobs(4200, 2), kernel=kernels.rbf, lam=0.1, anchors="auto", key=KEY)
    rvml.fit(X, Y, kernel=kernels.rbf, lam=0.1, anchors=20, key=KEY, solver="cg", rank=2)
    rvml.Statistics.of(X, X).update(X, X)
    rvml.step(rvml.init(6, 6, sgd), (X, X), sgd, lam=0.1)
    maurer.solve_convex(*pairs, method="projection")
    maurer.step(maurer.init(KEY, 6, 2, sgd), pairs, sgd)
    z, y = blobs(2100)
    evaluate.pair_auc(z, y), evaluate.pair_risk(X, Y), evaluate.retrieval_scores(z, y % 3 + np.arange(2100) // 30 * 3)
    assert_exact(programs, {"_nearest", "_count_strip"})


@pytest.mark.parametrize("name", ["maurer", "transport", "own kernel"])
def test_whole_fits_export(name):
    def fit(x, y, key):
        if name == "maurer":
            return maurer.fit(x, y, key=key, kernel=kernels.normalized_rbf, anchors=20, batch_size=16).metric(x)
        options = {"targets": "transport"} if name == "transport" else {"kernel": lambda a, b: a @ b.T}
        return rvml.fit(x, y, num_classes=3, **options).metric(x)

    assert not low_precision_products(jax.jit(fit).trace(X, Y, KEY))


def test_the_check_sees_a_default_product():
    assert low_precision_products(jax.jit(lambda x: x @ x.T).trace(X))


def test_the_gradient_of_a_reduced_rank_fit_is_exact():
    def objective(x):
        return rvml.fit(x, np.arange(60) % 12, lam=0.1, rank=2).metric(x).var()

    assert not low_precision_products(jax.jit(jax.grad(objective)).trace(X))


@pytest.mark.slow
def test_hot_programs_scatter_no_floats(accelerator_path, programs):
    """A GPU adds a deterministic scatter one index at a time."""
    rvml.fit(blobs(200)[0], np.arange(200) % 100, lam=0.1)
    maurer.fit_pairs(*random_pairs(X, Y), key=KEY, batch_size=16, max_steps=2, tol=0)
    for learner in (lmnn, nca):
        learner.fit(X, Y, key=KEY, batch_size=16, max_steps=2, tol=0)
    scattering = {name for name, traced, _ in programs if "scatter" in for_accelerators(traced)}
    assert {"_on_devices", "_take_chunk"} <= {name for name, _, _ in programs} - scattering
    assert "scatter" in for_accelerators(jax.jit(jax.grad(lambda x: x[Y].sum())).trace(X))  # So the check can fail.
    hardest = jax.jit(jax.grad(lambda z: losses.batch_triplet_loss(z, Y, mining="hard")))
    assert "scatter" not in hardest.lower(X).as_text()


@pytest.mark.parametrize("learner", [lmnn, nca])
def test_a_descent_without_scatters_takes_the_same_steps(learner, request):
    def operator():
        return learner.fit(X, Y, key=KEY, batch_size=16, max_steps=5, tol=0).operator

    expected = operator()
    request.getfixturevalue("accelerator_path")
    np.testing.assert_allclose(operator(), expected, atol=1e-4)


def test_the_search_uses_no_half_precision(accelerator_path):
    """Learned embeddings are clustered so tightly that it could not rank them, and tiny ones would underflow."""
    z = 1e-16 * blobs(2100, 8)[0]
    search = jax.jit(lambda z: evaluate.knn_search(z, k=3)[1])
    assert "f16" not in search.trace(z).lower(lowering_platforms=("cuda",)).as_text()
    np.testing.assert_array_equal(search(z), search(np.float32(z * 2.0**50)))
