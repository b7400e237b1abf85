"""`ranking_scores` with graded judgements, several cuts and exclusions, against trec_eval."""

import jax
import numpy as np
import pandas as pd
import pytest
import pytrec_eval
from scipy import sparse
from scipy.spatial.distance import cdist

from jaxml import TooLargeError, evaluate
from tests.helpers import assert_close

RANDOM = np.random.default_rng(0)
QUERIES, DOCUMENTS, CUTS = RANDOM.normal(size=(20, 6)), RANDOM.normal(size=(150, 6)), (1, 10, 100)
GRADES = RANDOM.integers(1, 4, (20, 150)) * (RANDOM.random((20, 150)) < 0.03) * (np.arange(20) > 0)[:, None]
EXCLUDED = RANDOM.random((20, 150)) < 0.1


def as_dictionary(table):
    return {q: {int(d): int(row[d]) for d in np.flatnonzero(row)} for q, row in enumerate(table) if row.any()}


def as_lists(table):
    return [np.flatnonzero(row).tolist() for row in table]


@pytest.mark.parametrize("compile", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_each_querys_scores_are_those_of_trec_eval(compile):
    options = {"relevant": as_dictionary(GRADES), "exclude": as_lists(EXCLUDED), "by_query": True}
    found = compile(lambda queries: evaluate.ranking_scores(queries, DOCUMENTS, CUTS, **options))(QUERIES)
    judged = {str(q): {str(d): g for d, g in row.items()} for q, row in as_dictionary(GRADES * ~EXCLUDED).items()}
    near = -cdist(QUERIES, DOCUMENTS)
    run = {q: {str(d): near[int(q), d] for d in np.flatnonzero(~EXCLUDED[int(q)])} for q in judged}
    names = {"recall": "recall_at_k", "ndcg_cut": "ndcg_at_k", "P": "precision_at_k", "map_cut": "map_at_k"}
    expected = pytrec_eval.RelevanceEvaluator(judged, {"recip_rank", *(f"{name}.1,10,100" for name in names)}).evaluate(
        run
    )
    for k in CUTS:
        top = {q: {d: row[d] for d in sorted(row, key=row.get)[-k:]} for q, row in run.items()}
        for q, cut in pytrec_eval.RelevanceEvaluator(judged, {"recip_rank"}).evaluate(top).items():
            expected[q][f"mrr_{k}"] = cut["recip_rank"]
    for scores, summary in ((found.by_query, lambda values: values), (found, np.nanmean)):
        ours = {
            f"{name}_{k}": getattr(scores, field)[k]
            for name, field in (names | {"mrr": "mrr_at_k"}).items()
            for k in CUTS
        }
        for name, values in (ours | {"recip_rank": scores.mrr}).items():
            theirs = [expected.get(str(q), {}).get(name, np.nan) for q in range(20)]
            np.testing.assert_allclose(values, summary(theirs), atol=1e-6)
    assert found.skipped == found.by_query.skipped.sum() == 20 - len(judged) > 0


@pytest.mark.parametrize(
    "form", [as_dictionary, as_lists, sparse.csr_array, np.ndarray.tolist, lambda t: list(map(set, as_lists(t)))]
)
def test_every_form_gives_the_same_scores(form):
    tables = {"relevant": GRADES > 0, "exclude": EXCLUDED}
    found = evaluate.ranking_scores(QUERIES, DOCUMENTS, **{name: form(table) for name, table in tables.items()})
    assert found == evaluate.ranking_scores(QUERIES, DOCUMENTS, **tables)


def test_a_query_can_be_excluded_from_its_own_ranking_even_among_ties():
    z = np.ones((40, 3))
    found = evaluate.ranking_scores(z, z, 1, relevant=np.roll(np.arange(40), 1), exclude=np.arange(40))
    assert found.recall_at_k == pytest.approx(1 / 39)
    with pytest.raises(ValueError, match="from 0 to 39; got 40"):
        evaluate.ranking_scores(z, z, exclude=[[40]] * 40)


def test_lists_of_one_length_may_be_an_array_even_a_traced_one():
    lists = np.argsort(-GRADES, axis=1)[:, :3]
    expected = evaluate.ranking_scores(QUERIES, DOCUMENTS, relevant=dict(enumerate(lists.tolist())))
    for score in (evaluate.ranking_scores, jax.jit(evaluate.ranking_scores)):
        assert_close(score(QUERIES, DOCUMENTS, relevant=lists)[:-1], expected[:-1])


def test_what_could_be_misread_is_refused():
    keyed = pd.Series(as_lists(GRADES), pd.RangeIndex(20, name="query"))
    for relevant, message in [
        ({0: [(5, 1), (4, 2)]}, "documents with their grades"),
        ([[(5, 1)]] * 20, "documents with their grades"),
        ({0: pd.Series([1, 2], pd.Index([5, 4], name="document"))}, "documents with their grades"),
        (GRADES[:, 1:], r"got shape \(20, 149\)"),
        (GRADES[:, 1:].tolist(), r"got shape \(20, 149\)"),
        (keyed[::-1], "pandas index"),
        (pd.DataFrame(GRADES).rename_axis(columns="document").iloc[:, ::-1], "pandas index"),
        (pd.DataFrame(GRADES).stack(), "MultiIndex"),
    ]:
        with pytest.raises(ValueError, match=message):
            evaluate.ranking_scores(QUERIES, DOCUMENTS, relevant=relevant)
    expected = evaluate.ranking_scores(QUERIES, DOCUMENTS, relevant=GRADES > 0)
    assert evaluate.ranking_scores(QUERIES, DOCUMENTS, relevant=keyed) == expected
    with pytest.raises(ValueError, match="goes by position"):  # As a column of a shuffled frame is.
        evaluate.ranking_scores(QUERIES, DOCUMENTS, relevant=keyed.set_axis(np.arange(20)[::-1]))
    assert evaluate.ranking_scores(QUERIES, DOCUMENTS, relevant=keyed.set_axis(np.arange(20)[::-1] + 50)) == expected


def test_more_exclusions_compile_nothing(compilations):
    evaluate.ranking_scores(DOCUMENTS[:1], DOCUMENTS, exclude=[list(range(1, 25))])
    compilations.clear()
    assert evaluate.ranking_scores(DOCUMENTS[:1], DOCUMENTS, exclude=[list(range(1, 29))]).mrr == 1
    assert not compilations


@pytest.mark.parametrize("k", [10, 140])
def test_short_and_long_rankings_keep_to_the_memory_limit(k, monkeypatch):
    monkeypatch.setenv("JAXML_MEMORY_GB", "1e-5")
    with pytest.raises(TooLargeError, match="A search among 150"):
        evaluate.ranking_scores(QUERIES, DOCUMENTS, k)


def test_a_dissimilarity_that_looks_at_the_other_queries_is_named():
    with pytest.warns(RuntimeWarning, match="depend on the other queries"):
        evaluate.ranking_scores(QUERIES, DOCUMENTS, dissimilarity=lambda a, b: -(a - a.mean(axis=0)) @ b.T)
