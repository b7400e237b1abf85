"""Every compiled path lowers for CUDA and TPU, with all its products at the highest precision.

The fixture catches each compiled function of the library as the public API calls it, so the ones
behind host-driven loops are covered too.
"""

import functools
import importlib
import pkgutil
import re

import jax
import numpy as np
import optax
import pytest

import jaxml
from jaxml import evaluate, kernels, maurer, rvml
from jaxml._runtime.compilation import Compiled
from tests.helpers import KEY, blobs, random_pairs
from tests.learners import LEARNERS

X, Y = blobs(d=6)
JITTED = type(jax.jit(abs)), Compiled


def low_precision_products(function, *arguments, **keywords):
    module = jax.export.export(function, platforms=("cuda", "tpu"))(*arguments, **keywords).mlir_module()
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", module)
    return [line for line in products if "HIGHEST, HIGHEST" not in line]


def use_everything(monkeypatch):
    for learner in LEARNERS.values():
        metric = learner(X, Y).metric
        metric.pairwise(X), metric.distance(X, X)
    pairs, sgd = random_pairs(X, Y), optax.sgd(0.1)
    for name in kernels.__all__:
        fit = rvml.fit(X, Y, kernel=getattr(kernels, name), lam=0.1, solver="cholesky")
    fit.metric.spectrum(), rvml.pair_bound(fit, X, Y), rvml.solve(X, X, 1.0)
    rvml.fit(X, Y, kernel=kernels.rbf, lam=0.1, anchors="auto", key=KEY, optimizer=optax.lbfgs())
    maurer.fit(X, Y, key=KEY, kernel=kernels.polynomial, rank=4)
    rvml.cross_validate(X, Y, kernel=kernels.rbf, key=KEY)
    rvml.Statistics.of(X, X).update(X, X)
    rvml.Statistics.of(*blobs(70_000))  # Several blocks.
    rvml.step(rvml.init(6, 6, sgd), (X, X), sgd, lam=0.1)
    maurer.solve_convex(*pairs, method="projection")
    for batch in ((X, Y), pairs):
        maurer.step(maurer.init(KEY, 6, 2, sgd), batch, sgd)
    jaxml.baselines.lmnn.fit(np.tile(X, 2), Y, key=KEY, max_steps=1, tol=0)  # Too wide for k-d trees.
    jaxml.distances.euclidean(X, X)
    z, y = blobs(2100)
    evaluate.pair_auc(z, y), evaluate.pair_auc(X, Y), evaluate.pair_risk(X, Y), evaluate.knn_search(z, k=3)
    evaluate.one_shot_error(X, Y, key=KEY)
    monkeypatch.setattr("jaxml._space.scaling._HOST_ELEMENTS", 0)
    rvml.fit(X, Y, lam=0.1, kernel=kernels.rbf)
    jax.make_jaxpr(lambda key: maurer.fit(X, Y, key=key, batch_size=16))(KEY)


def test_every_compiled_function_exports_at_full_precision(monkeypatch):
    modules = [importlib.import_module(found.name) for found in pkgutil.walk_packages(jaxml.__path__, "jaxml.")]
    places = [
        (module, name, value) for module in modules for name, value in vars(module).items() if isinstance(value, JITTED)
    ]
    reached, exported, faults = set(), set(), []

    def export_then_call(function, *arguments, **keywords):
        reached.add(function)
        leaves, structure = jax.tree.flatten((arguments, keywords))
        dynamic = [isinstance(leaf, jax.Array | np.ndarray | np.generic) for leaf in leaves]
        signature = (function, str(structure), *(leaf for leaf in leaves if callable(leaf) or isinstance(leaf, str)))
        if signature not in exported and not any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            exported.add(signature)

            def flat(*values):
                values = iter(values)
                inner, named = jax.tree.unflatten(
                    structure, [next(values) if d else leaf for leaf, d in zip(leaves, dynamic, strict=True)]
                )
                return jax.tree.leaves(function(*inner, **named))

            if lines := low_precision_products(
                jax.jit(flat), *(leaf for leaf, d in zip(leaves, dynamic, strict=True) if d)
            ):
                faults.append((function.__name__, lines[0]))
        return function(*arguments, **keywords)

    for module, name, function in places:
        monkeypatch.setattr(module, name, functools.partial(export_then_call, function))
    use_everything(monkeypatch)
    assert not faults
    assert not {name for _, name, function in places if function not in reached} - {"_all_finite"}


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
