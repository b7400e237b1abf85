"""Ranking and retrieval scores are means over the tied orders, and rows reach a dissimilarity intact."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.spatial.distance import cdist, pdist
from sklearn.metrics import ndcg_score

from jaxml import distances, evaluate, rvml
from tests.helpers import assert_close, blobs

SIX = st.lists(st.integers(0, 2), min_size=6, max_size=6)


def hamming(a, b):
    return jnp.bitwise_count(a.astype(jnp.uint32)[:, None] ^ b.astype(jnp.uint32)).sum(axis=-1, dtype=jnp.uint32)


@given(SIX, SIX.filter(any))
def test_scores_are_means_over_every_tied_order(places, grades):
    places, grades, ranks = np.array(places), np.array(grades), np.arange(1, 7)
    orders = [list(order) for order in itertools.permutations(range(6)) if (np.diff(places[list(order)]) >= 0).all()]
    hits, r = grades[orders] > 0, np.count_nonzero(grades)
    precisions = hits * hits.cumsum(axis=1) / ranks
    ranking = evaluate.ranking_scores([[-1.0]], places[:, None], k=2, relevant=grades[None])
    expected = (
        np.mean(1 / (1 + hits.argmax(axis=1))),
        hits[:, :2].sum(axis=1).mean() / r,
        ndcg_score([grades], [-places], k=2),
    )
    assert ranking[:3] == pytest.approx(expected)
    found = evaluate.retrieval_scores(places[:, None], grades > 0, [[-1.0]], [True], k=2, full_map=True)
    assert (found.precision_at_k, found.hit_rate_at_k) == pytest.approx(
        (hits[:, :2].mean(), hits[:, :2].any(axis=1).mean())
    )
    assert (found.r_precision, found.map_at_r) == pytest.approx((hits[:, :r].mean(), precisions[:, :r].mean()))
    assert found.mean_average_precision == pytest.approx(precisions.sum(axis=1).mean() / r)


@pytest.mark.parametrize("dissimilarity", [None, distances.manhattan])
@pytest.mark.parametrize("compile", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_a_constant_model_scores_chance_however_long_the_tie(compile, dissimilarity):
    z, y = np.ones((200, 8), np.float32), np.arange(200) // 4
    found = compile(lambda z: evaluate.retrieval_scores(z, y, dissimilarity=dissimilarity))(z)
    assert (found.precision_at_k, found.r_precision) == pytest.approx((3 / 199, 3 / 199), rel=1e-4)
    ranking = compile(lambda z: evaluate.ranking_scores(z[:5], z, dissimilarity=dissimilarity))(z)
    expected = np.mean(1 / np.arange(1, 201)), 10 / 200, ndcg_score(np.eye(5, 200), np.zeros((5, 200)), k=10)
    assert ranking[:3] == pytest.approx(expected, rel=1e-4)


def test_hashes_keep_their_low_bits_and_an_unsigned_distance_its_order():
    hashes = np.array([[0xF000000F], [0xF0000001], [0xF0000000]], np.uint32)
    for search in (evaluate.knn_search, jax.jit(evaluate.knn_search, static_argnames=("k", "dissimilarity"))):
        assert search(hashes, hashes[2:], k=3, dissimilarity=hamming)[0].tolist() == [[0, 1, 4]]
    assert evaluate.knn_search(hashes, k=2, dissimilarity=hamming)[1].tolist() == [[1, 2], [2, 0], [1, 0]]
    with pytest.raises(ValueError, match="more than 32 bits"):
        evaluate.knn_search(hashes.astype(np.uint64) << np.uint64(20), dissimilarity=hamming)


def test_a_row_is_never_its_own_neighbour():
    def out_of_reach(a, b):
        return jnp.where(a == b.T, 0, jnp.inf)

    z = np.arange(4.0)[:, None]
    assert evaluate.knn_accuracy(z, [0, 1, 2, 3], dissimilarity=out_of_reach) == 0
    assert evaluate.retrieval_scores(z, [0, 0, 1, 1], dissimilarity=out_of_reach).precision_at_k == pytest.approx(1 / 3)


def test_an_offset_is_removed_by_a_metric_and_named_for_another_dissimilarity():
    x, y = blobs(dtype=np.float64)
    metric = rvml.fit(x + 1e8, y, lam=1e-3).metric
    z = np.asarray(metric(x + 1e8))
    assert_close(evaluate.knn_search(x + 1e8, dissimilarity=metric.pairwise)[0][:, 0], np.sort(cdist(z, z))[:, 1])
    with pytest.warns(RuntimeWarning, match="float32 blurs"):
        evaluate.knn_search(x + 1e8, dissimilarity=distances.manhattan)


@pytest.mark.parametrize("form", [sparse.lil_array, sparse.dok_array, sparse.coo_matrix, np.asarray])
def test_grades_in_any_format(form):
    z, grades = ([[0.0], [1.0]], [[0.0], [1.2], [1.9]]), np.eye(2, 3, 1)
    assert evaluate.ranking_scores(*z, relevant=form(grades)).mrr == 0.5
    with pytest.raises(ValueError, match="negative"):
        evaluate.ranking_scores(*z, relevant=form(-grades))


def test_small_distances_beside_a_wide_column():
    y = np.arange(2100) // 2
    z = np.random.default_rng(0).standard_normal((2100, 8), np.float32)
    z[:, 0] += 40 * y
    within = np.linalg.norm(z[::2].astype(float) - z[1::2], axis=1)
    curve = evaluate.roc_curve(z, y)
    threshold = curve.thresholds[np.searchsorted(curve.true_accept_rate, 0.9)]
    assert np.mean(within < threshold) == pytest.approx(0.9, abs=2e-3)
    assert np.sum(pdist(z) < 4) == np.sum(within < 4)
    assert evaluate.pair_risk(z, y, threshold=4.0) == pytest.approx(np.mean(within >= 4) / 2, abs=1e-4)
