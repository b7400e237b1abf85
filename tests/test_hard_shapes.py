"""Inputs whose shape or degeneracy has broken other libraries, over the learners that each concerns."""

import jax
import numpy as np
import pytest
import scipy.sparse

from jaxml import evaluate, kernels, rvml
from tests.helpers import assert_close, blobs
from tests.learners import LEARNERS

# A stream cannot know that rows will stay few, so it holds d × d statistics or refuses.
WIDE = [
    "rvml",
    "rvml_cross_validate",
    "rvml_kernel",
    "maurer",
    "maurer_pairs",
    "maurer_convex",
    "lmnn",
    "nca",
    "kpca",
    "scml",
]


@pytest.mark.parametrize("name", WIDE)
@pytest.mark.slow
def test_50_by_30000_of_rank_5_needs_no_square_array(name, monkeypatch):
    monkeypatch.setenv("JAXML_MEMORY_GB", "1")
    x, y = blobs(50)
    x = x @ np.random.default_rng(0).standard_normal((5, 30_000), np.float32)
    fit = LEARNERS[name](x, y, **({"rank": 3} if name in ("maurer", "maurer_pairs", "lmnn", "nca") else {}))
    assert max(leaf.size for leaf in jax.tree.leaves(fit)) <= x.size
    assert evaluate.pair_auc(fit.metric(x), y) > (0.5 if name == "kpca" else 0.7)


def test_wide_stream_is_refused(monkeypatch):
    monkeypatch.setenv("JAXML_MEMORY_GB", "1")
    with pytest.raises(MemoryError, match="anchors="):
        LEARNERS["rvml_stream"](np.eye(50, 30_000), np.arange(50) % 2)


def test_sparse_100_by_5000_equals_dense():
    x, y = scipy.sparse.random_array((100, 5000), density=0.01, format="csr", rng=0), np.arange(100) % 3
    assert_close(rvml.fit(x, y, lam=0.1).metric(x), rvml.fit(x.toarray(), y, lam=0.1).metric(x.toarray()), 1e-6)


@pytest.mark.parametrize("name", ["rvml_kernel", "maurer", "maurer_convex", "lmnn", "nca", "kpca"])
def test_blank_images_and_repeated_anchors(name):
    x, y = blobs()
    x[:2], x[:, 2:] = 0, 0
    metric = LEARNERS[name](x, y, kernel=kernels.normalized_rbf, anchors=np.vstack([x[:10], x[:10]])).metric
    assert evaluate.pair_auc(metric(x), y) > 0.7
    value, gradient = jax.jit(jax.value_and_grad(lambda a: metric.distance(a, x).sum()))(x)
    assert value < 1e-2
    assert np.isfinite(gradient).all()
