"""Every program lowers for CUDA and TPU, with all its products at the highest precision.

The test catches each program as the public API runs it, so those behind host-driven loops are covered too.
"""

import re

import jax
import numpy as np
import optax
import pytest

from jaxml import evaluate, kernels, losses, maurer, rvml
from jaxml._runtime.compilation import _Program
from jaxml.baselines import lmnn, nca
from tests.helpers import KEY, blobs, random_pairs
from tests.learners import LEARNERS, over

X, Y = blobs(d=6)


def low_precision_products(function, *arguments):
    module = function.trace(*arguments).lower(lowering_platforms=("cuda", "tpu")).as_text()
    assert "callback" not in module
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", module)
    return [line for line in products if "HIGHEST, HIGHEST" not in line]


@pytest.fixture
def checked_programs(monkeypatch):
    names, seen, run = set(), set(), _Program.__call__

    def check_then_run(program, arrays):
        if program not in seen and not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arrays)):
            seen.add(program)
            names.add(program.nested.__name__)
            assert not low_precision_products(program.nested, arrays), program.nested.__name__
        return run(program, arrays)

    monkeypatch.setattr(_Program, "__call__", check_then_run)
    return names


@over(LEARNERS)
def test_a_learner_on_the_accelerators_path_is_exact_and_agrees_with_the_cpus(name, request):
    expected = np.asarray(LEARNERS[name](X, Y).metric.pairwise(X))
    request.getfixturevalue("accelerator_path")
    names = request.getfixturevalue("checked_programs")
    found = np.asarray(LEARNERS[name](jax.device_put(X), jax.device_put(Y)).metric.pairwise(X))
    assert {"all_finite", "apply"} <= names
    assert np.abs(found - expected).mean() < (1e-3 if name.startswith(("rvml", "kpca")) else 0.1) * expected.mean()


@pytest.mark.slow
def test_the_other_programs_are_exact(checked_programs, accelerator_path):
    pairs, sgd = random_pairs(X, Y), optax.sgd(0.1)
    for name in kernels.__all__:
        fit = rvml.fit(X, Y, kernel=getattr(kernels, name), lam=0.1, solver="cholesky")
    fit.metric.spectrum(), fit.metric.kernel(X), rvml.pair_bound(fit, X, Y), rvml.solve(X, X, 1.0)
    rvml.fit(X, Y, kernel=kernels.rbf, lam=0.1, anchors="auto", key=KEY, optimizer=optax.lbfgs())
    rvml.fit(X, Y, kernel=kernels.rbf, lam=0.1, anchors=20, key=KEY, solver="cg", rank=2)
    rvml.Statistics.of(X, X).update(X, X)
    rvml.step(rvml.init(6, 6, sgd), (X, X), sgd, lam=0.1)
    maurer.solve_convex(*pairs, method="projection")
    maurer.step(maurer.init(KEY, 6, 2, sgd), pairs, sgd)
    z, y = blobs(2100)
    evaluate.pair_auc(z, y), evaluate.pair_risk(X, Y), evaluate.retrieval_scores(z, y % 3 + np.arange(2100) // 30 * 3)
    assert {"_grow_on_device", "_nearest", "_on_device", "_count_strip", "_projection_round"} <= checked_programs


@pytest.mark.parametrize("name", ["maurer", "transport", "own kernel"])
def test_whole_fits_export(name):
    def fit(x, y, key):
        if name == "maurer":
            return maurer.fit(x, y, key=key, kernel=kernels.normalized_rbf, anchors=20, batch_size=16).metric(x)
        options = {"targets": "transport"} if name == "transport" else {"kernel": lambda a, b: a @ b.T}
        return rvml.fit(x, y, num_classes=3, **options).metric(x)

    assert not low_precision_products(jax.jit(fit), X, Y, KEY)


def test_the_check_sees_a_default_product():
    assert low_precision_products(jax.jit(lambda x: x @ x.T), X)


def test_the_gradient_of_a_reduced_rank_fit_is_exact():
    def objective(x):
        return rvml.fit(x, np.arange(60) % 12, lam=0.1, rank=2).metric(x).var()

    assert not low_precision_products(jax.jit(jax.grad(objective)), X)


@pytest.mark.slow
def test_hot_programs_scatter_no_floats(accelerator_path, monkeypatch):
    """A GPU adds a deterministic scatter one index at a time."""
    texts, run = {}, _Program.__call__

    def record(program, arrays):
        texts[program.nested.__name__] = program.nested.trace(arrays).lower(lowering_platforms=("cuda",)).as_text()
        return run(program, arrays)

    monkeypatch.setattr(_Program, "__call__", record)
    rvml.fit(blobs(200)[0], np.arange(200) % 100, lam=0.1)
    maurer.fit_pairs(*random_pairs(X, Y), key=KEY, batch_size=16, max_steps=2, tol=0)
    assert "scatter" not in texts["_on_devices"] + texts["_take_steps"]
    assert "scatter" in texts["_midway"]  # It adds only 256 rows, and shows that this check can fail.
    for learner in (lmnn, nca):
        learner.fit(X, Y, key=KEY, batch_size=16, max_steps=2, tol=0)
        assert "scatter" not in texts["_take_steps"]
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
