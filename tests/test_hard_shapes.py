"""Inputs whose shape or degeneracy has broken other libraries, over the learners that each concerns."""

import jax
import numpy as np
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist

from jaxml import TooLargeError, adapt, baselines, evaluate, kernels, rvml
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


KEY = jax.random.key(0)
COPY_WIDE_ROWS = {
    "A linear fit on": (0.01, rvml.fit),
    "A fit to 8000 classes or targets": (0.1, lambda x, y: rvml.fit(x, y, targets="transport")),
    "A kernel on 100 × 8000": (0.01, lambda x, y: rvml.fit(x, y, kernel=kernels.rbf)),
    "A kernel on 100 ×": (0.01, lambda x, y: rvml.fit(x, y, kernel=kernels.rbf, anchors=10, key=KEY)),
    "Growing trees": (0.1, lambda x, y: baselines.gblmnn.fit(x, y, key=KEY)),
    "Adapting 100": (0.1, lambda x, y: adapt.fit(x, y, key=KEY)),
    "Adapting 200": (0.1, lambda x, y: adapt.fit_pairs(x, x[::-1], key=KEY)),
    "A search among": (0.01, evaluate.knn_accuracy),
}


@pytest.mark.parametrize("message", COPY_WIDE_ROWS)
def test_copies_of_wide_rows_are_refused_before_any_work(message, monkeypatch, compilations):
    """The rows take 3 MB and their Gram matrix next to nothing. It is their copies that pass the limit."""
    limit, job = COPY_WIDE_ROWS[message]
    monkeypatch.setenv("JAXML_MEMORY_GB", str(limit))
    with pytest.raises(TooLargeError, match=message):
        job(np.random.default_rng(0).standard_normal((100, 8000), np.float32), np.arange(100) % 10)
    assert len(compilations) <= 3  # Those read a few rows, or sketch each in a few numbers.


def test_long_lists_of_wide_neighbours_are_searched_a_few_queries_at_a_time():
    x = np.random.default_rng(0).standard_normal((60, 20_000), np.float32)
    expected = np.sort(cdist(x, x), axis=1)[:, 1:41]
    assert_close(evaluate.knn_search(x, k=40)[0], expected, 1e-5)


def test_sparse_100_by_5000_equals_dense():
    x, y = scipy.sparse.random_array((100, 5000), density=0.01, format="csr", rng=0), np.arange(100) % 3
    assert_close(rvml.fit(x, y, lam=0.1).metric(x), rvml.fit(x.toarray(), y, lam=0.1).metric(x.toarray()), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rvml_kernel", "maurer", "maurer_convex", "lmnn", "nca", "kpca"])
def test_blank_images_and_repeated_anchors(name):
    x, y = blobs()
    x[:2], x[:, 2:] = 0, 0
    metric = LEARNERS[name](x, y, kernel=kernels.normalized_rbf, anchors=np.vstack([x[:10], x[:10]])).metric
    assert evaluate.pair_auc(metric(x), y) > 0.7
    value, gradient = jax.jit(jax.value_and_grad(lambda a: metric.distance(a, x).sum()))(x)
    assert value < 1e-2
    assert np.isfinite(gradient).all()
