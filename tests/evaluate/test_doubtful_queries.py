"""Neighbours stay exact among ties, and in clusters so tight that a product's rounding misorders them."""

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from scipy.spatial.distance import cdist

from jaxml import evaluate
from jaxml._neighbors import search

KINDS = ["codes", "copies", "many copies", "mixed", 1e-2, 1e-3, 1e-4]
ROWS, QUERIES, K = 4200, 200, 10


def hard_rows(kind, columns):
    random = np.random.default_rng(0)
    rows = random.normal(size=(ROWS, columns))
    if kind == "codes":
        return np.float32(np.sign(rows))
    if kind == "mixed":  # The first queries are easy, so the first pass goes on for a while.
        rows[70:] = np.round(rows[np.arange(70, ROWS) % 300], 1)
        return np.float32(rows)
    noise = 0 if isinstance(kind, str) else kind * random.normal(size=rows.shape)
    return np.float32(rows[np.arange(ROWS) % {"copies": 210, "many copies": 12}.get(kind, 7)] + noise)


@pytest.fixture(params=["small", "large"])
def columns(request, monkeypatch):
    """Each side of the cap has its own number of columns, so that neither finds the other's programs."""
    monkeypatch.setattr("jaxml._runtime.blocks._CPU_BLOCK_ELEMENTS", 2**16)
    if request.param == "large":
        monkeypatch.setattr(search, "_LARGE", 0)
    return {"small": 23, "large": 25}[request.param]


def assert_exact(found, table, tied):
    squares, index = map(np.asarray, found)
    np.testing.assert_allclose(squares, np.sort(table, axis=1)[:, :K], rtol=2e-5)
    np.testing.assert_allclose(np.take_along_axis(table, index, axis=1), squares, rtol=2e-5)
    if tied:
        np.testing.assert_array_equal(index, np.argsort(table, axis=1, kind="stable")[:, :K])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("restricted", [False, True])
def test_doubtful_queries_get_their_exact_neighbours(kind, columns, restricted):
    z, own, options = hard_rows(kind, columns), np.arange(QUERIES), {}
    table = cdist(z[own], z, "sqeuclidean")
    if restricted:
        allowed, codes = np.arange(ROWS) % 11 > 0, np.arange(ROWS) % 5
        options = {"excluded": own, "allowed": allowed, "classes": (codes[own], codes, False)}
        table[~allowed | (codes[own, None] == codes)] = np.inf
    assert_exact(search.nearest(z[own], z, K, **options), table, kind in KINDS[:3])


@pytest.mark.parametrize("kind", ["codes", "copies", 1e-2, 1e-3, 1e-4])
def test_a_large_search_settles_most_queries_without_a_table_of_differences(kind, monkeypatch):
    monkeypatch.setattr(search, "_LARGE", 0)
    monkeypatch.setattr(search, "_by_differences", lambda *arguments: arguments[-1])
    z = hard_rows(kind, 27)
    wrong = ~np.isclose(
        search.nearest(z[:QUERIES], z, K)[0], np.sort(cdist(z[:QUERIES], z, "sqeuclidean"))[:, :K], 2e-5, 0
    )
    assert wrong.any(axis=1).mean() < 0.2


@pytest.mark.slow
def test_under_vmap_and_on_sharded_queries(columns):
    sets = np.stack([hard_rows(kind, columns) for kind in ("codes", "many copies", 1e-3)])
    lengths, index = jax.jit(jax.vmap(lambda z: evaluate.knn_search(z, z[:QUERIES], K)))(sets)
    rows = NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "rows"), PartitionSpec("rows"))
    for z, *mapped in zip(sets, lengths, index, strict=True):
        for found in (mapped, evaluate.knn_search(z, jax.device_put(z[:QUERIES], rows), K)):
            assert_exact((np.square(found[0]), found[1]), cdist(z[:QUERIES], z, "sqeuclidean"), tied=False)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.uint8])
@pytest.mark.slow
def test_long_rankings_by_a_dissimilarity_equal_the_euclidean_ones(dtype):
    """Between sign codes the Hamming distance orders rows as the Euclidean one does, ties included."""
    z, y = hard_rows("codes", 12)[:600], np.arange(600) % 3

    def hamming(a, b):
        return (a[:, None] != b).sum(axis=-1).astype(dtype)

    for score in (
        lambda **by: evaluate.ranking_scores(z[:100], z[100:], **by),
        lambda **by: evaluate.retrieval_scores(z, y, **by),
    ):
        np.testing.assert_allclose(*map(jax.tree.leaves, (score(dissimilarity=hamming), score())), rtol=1e-6)


def test_a_nan_in_a_long_ranking_is_refused():
    z = hard_rows("codes", 12)[:600]
    with pytest.raises(ValueError, match="dissimilarity returned NaN"):
        evaluate.retrieval_scores(z, np.arange(600) % 3, dissimilarity=lambda a, b: (a @ b.T) ** 0.5)
