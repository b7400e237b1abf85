"""Every job, with every choice of sides and rank, gains on fresh data, and its held-out score is the usual one."""

import pickle

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.stats import spearmanr
from sklearn.decomposition import PCA
from sklearn.metrics import average_precision_score, f1_score

import jaxml
from jaxml import Metric, adapt, evaluate
from jaxml._model.features import Hubs
from jaxml.adapt._jobs import Flags, Grades
from tests.adapt.test_adapt import NEW, NEW_Y, NOISE, X, Y
from tests.helpers import KEY, assert_close, assert_same_distances

N = 192
TURN = np.linalg.qr(np.random.default_rng(0).normal(size=(11, 8)))[0].T


def matches(seed, offset=0.0):
    topics, first, second = np.random.default_rng(seed).normal(size=(3, N, 8))
    return np.float32(topics + first * NOISE) + offset, np.float32(topics + second * NOISE) + offset


def evidence(job, queries, documents):
    """The arguments for one kind of job."""
    own = np.arange(N)
    if job == "judgements":
        return (queries[:150], documents), {"relevant": {row: {row: 2, (row + 1) % N: 0} for row in range(150)}}
    if job == "matches":
        return (queries, documents), {}
    shares = (own % 2 if job == "flags" else own % 5 / 4)[:, None]
    mixed = shares * documents + (1 - shares) * matches(7)[1]
    return (queries, mixed), {"scores": shares[:, 0] > 0 if job == "flags" else 5 * shares[:, 0]}


def mrr(first, second, queries, documents):
    return evaluate.ranking_scores(first(queries), second(documents)).mrr


# Each job and each form comes up. test_crossed.py crosses them.
COMBINATIONS = [
    ("flags", "both", None),
    ("matches", "shared", 4),
    *(
        pytest.param(*each, marks=pytest.mark.slow)
        for each in [("judgements", "queries", None), ("grades", "shared", None), ("judgements", "both", 4)]
    ),
]


@pytest.mark.parametrize(("job", "sides", "rank"), COMBINATIONS)
@pytest.mark.slow
def test_each_combination_gains_and_saves(job, sides, rank, tmp_path):
    # A map of the queries alone cannot remove the documents' noise, so it gets some reversed columns to mend.
    signs = np.float32([-1 if sides == "queries" else 1, 1] * 4)
    train, fresh = ((queries * signs, documents) for queries, documents in map(matches, (0, 1)))
    rows, options = evidence(job, *train)
    fit = adapt.fit_pairs(*rows, key=KEY, sides=sides, rank=rank, **options)
    gain = mrr(fit.metric, fit.document_metric, *fresh) - mrr(np.asarray, np.asarray, *fresh)
    assert gain > 0.05 and fit.after > fit.before
    assert fit.document_metric is fit.metric or sides != "shared"
    a, b = fit.metric(fresh[0]), fit.document_metric(fresh[1])
    assert a.shape == b.shape and (rank is None or a.shape[1] == rank)
    if sides == "queries":
        np.testing.assert_array_equal(b, fresh[1])
    jaxml.save(tmp_path / "file", fit.metric)
    for metric in (jaxml.load(tmp_path / "file"), pickle.loads(pickle.dumps(fit)).metric):
        assert_close(jax.jit(Metric.pairwise)(metric, *fresh), cdist(a, b))


@pytest.mark.parametrize("sides", ["both", pytest.param("queries", marks=pytest.mark.slow)])
def test_a_map_between_spaces_of_different_widths_far_from_the_origin(sides):
    def in_two_spaces(seed):
        queries, documents = matches(seed)
        return queries @ TURN + 1e7, 100 * documents - 5

    fit, fresh = adapt.fit_pairs(*in_two_spaces(0), key=KEY, sides=sides, linear=True), in_two_spaces(1)
    assert mrr(fit.metric, fit.document_metric, *fresh) > 0.9 * mrr(np.asarray, np.asarray, *matches(1))
    for metric, rows in zip((fit.metric, fit.document_metric), fresh, strict=True):
        matrix, offset = metric.affine()
        assert_close(rows @ matrix + offset, metric(rows))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"rank": 4}, {"sides": "queries"}, {"sides": "both"}])
def test_rows_too_wide_for_a_square_map(options, monkeypatch):
    monkeypatch.setattr("jaxml.adapt._linear_maps._MOST_COLUMNS", 9)
    train, fresh = ([rows @ TURN for rows in matches(seed)] for seed in (0, 1))
    fit = adapt.fit_pairs(*train, key=KEY, **options)
    assert mrr(fit.metric, fit.document_metric, *fresh) > mrr(np.asarray, np.asarray, *fresh)


@pytest.mark.slow
def test_the_threshold_suits_rare_matches():
    def pairs(seed):
        queries, documents = (np.concatenate(side) for side in zip(*map(matches, range(seed, seed + 5)), strict=True))
        same = np.arange(len(queries)) % 9 == 0
        return queries, np.where(same[:, None], documents, documents[::-1]), same

    *rows, same = pairs(0)
    metric, (*fresh, same) = adapt.fit_pairs(*rows, key=KEY, scores=same).metric, pairs(10)
    best = evaluate.calibrate_threshold(distances=metric.distance(*fresh), same=same, strategy="f_beta")
    assert f1_score(same, metric.same(*fresh)) > f1_score(same, metric.with_threshold(best).same(*fresh)) - 0.06


def test_hubs_give_csls_as_a_distance():
    a, b = (rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in matches(0))
    cosines = a @ b.T
    csls = 2 * cosines - np.sort(cosines)[:, -3:].mean(axis=1)[:, None] - np.sort(cosines.T)[:, -3:].mean(axis=1)
    first, second = (Metric(Hubs(others, side, 3), np.eye(10, dtype=np.float32)) for side, others in enumerate((b, a)))
    assert_close(4 - cdist(first(a), jax.jit(second)(b), "sqeuclidean"), csls)


def test_held_out_scores_are_average_precision_and_spearman():
    (a, b), own, grades = matches(0), np.arange(N), np.arange(N) % 5.0
    near = -np.linalg.norm(a - b, axis=1)
    for kind, values, expected in (
        (Flags, 1.0 * (grades > 2), average_precision_score(grades > 2, near)),
        (Grades, grades, spearmanr(near, grades)[0]),
    ):
        assert kind(a, b, own, own, values).scorer(own, own)[0](np.asarray, np.asarray).mean() == pytest.approx(
            expected
        )


def test_short_vectors_from_labels_beat_pca_which_stands_if_nothing_does():
    fit, pca = adapt.fit(X, Y, key=KEY, rank=4, linear=True), PCA(4).fit(X).transform
    ours, theirs = (evaluate.retrieval_scores(embed(NEW), NEW_Y).map_at_r for embed in (fit.metric, pca))
    assert fit.metric(NEW).shape[1] == 4 and ours > theirs + 0.15
    with pytest.warns(RuntimeWarning, match="principal axes"):
        kept = adapt.fit(X, np.random.default_rng(0).permutation(Y), key=KEY, rank=4, linear=True)
    assert kept.choice == "pca"
    assert_same_distances(kept.metric(NEW), pca(NEW))


def test_senseless_combinations_are_named():
    a, b = matches(0)
    for documents, options, message in [
        (b, {"scores": np.arange(N), "relevant": np.arange(N)}, "not both"),
        (b, {"sides": "queries", "rank": 4}, "cannot shorten"),
        (b, {"sides": "documents"}, "sides must be one of"),
        (b, {"rank": 9}, "only 8 columns"),
        (b[:, :5], {}, 'pass sides="both"'),
        (b, {"scores": np.ones(N)}, "the same for every pair"),
        (b, {"scores": np.eye(N)}, "use relevant="),
        (b, {"relevant": {"q1": {"d1": 1}}}, "by its row number"),
    ]:
        with pytest.raises(ValueError, match=message):
            adapt.fit_pairs(a, documents, key=KEY, **options)
