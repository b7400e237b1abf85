"""`adapt` over combinations of its options, below and above its internal caps.

Its reported score must be the public one, and its choice must do no harm on fresh data.
"""

import itertools
import warnings

import numpy as np
import pytest
from scipy.stats import spearmanr
from sklearn.decomposition import PCA
from sklearn.metrics import average_precision_score

from jaxml import adapt, evaluate
from tests.helpers import KEY

N, NOISE = 360, np.repeat([0.3, 1.3], 4)
# Each is far below what the problems here need.
LOWERED = {
    "adapt._jobs._DOCUMENTS_PER_BATCH": 64,
    "adapt._jobs._PAIRS_PER_BATCH": 64,
    "adapt._jobs._QUERIES_PER_BATCH": 32,
    "adapt._pair_search._HELD": 100,
    "adapt._pair_search._CALIBRATION_PAIRS": 100,
    "adapt._pair_search._THRESHOLD_PAIRS": 64,
    "adapt._pair_maps.MOMENT_ROWS": 256,
    "adapt._pair_maps._HUB_ROWS": 64,
    "adapt._linear_maps._MOST_COLUMNS": 8,
    "adapt._linear_maps._AXES_ROWS": 128,
    "adapt._candidates.MOMENT_ROWS": 128,
    "adapt._candidates.KERNEL_ROWS": 128,
    "adapt._candidates._BATCH": 64,
    "adapt._from_labels.KERNEL_ROWS": 128,
    "adapt._from_labels._THRESHOLD_ROWS": 64,
    "_selection.folds._HELD_ROWS": 100,
}
LIFT = np.linalg.qr(np.random.default_rng(0).normal(size=(9, 8)))[0].T


def problem(job, seed, n=N):
    """Queries, documents, and what is known of them. The rows have one column more than the lowered cap."""
    random = np.random.default_rng(seed)
    topics, others = random.normal(size=(2, n, 8))
    known = {"flags": np.arange(n) % 2 * 1.0, "grades": np.arange(n) % 5 / 4}.get(job, np.ones(n))
    if job in ("judgements", "labels"):  # A query has 12 relevant documents.
        topics, known = topics[np.arange(n) % (n // 12)], np.arange(n) % (n // 12)
    share = known[:, None] if job in ("flags", "grades") else 1
    sides = topics, share**0.5 * topics + (1 - share) ** 0.5 * others
    return *(np.float32((side + random.normal(size=(n, 8)) * NOISE) @ LIFT) for side in sides), known


def public_score(job, first, second, queries, documents, known):
    a, b = np.asarray(first(queries)), np.asarray(second(documents))
    if job in ("flags", "grades"):
        near = -np.linalg.norm(a - b, axis=1)
        return average_precision_score(known, near) if job == "flags" else spearmanr(near, known)[0]
    if job == "judgements":
        return evaluate.ranking_scores(a, b, relevant=known[:, None] == known).ndcg_at_k
    if job == "labels":
        return evaluate.retrieval_scores(a, known).map_at_r
    return evaluate.ranking_scores(a, b).mrr


def fitted(job, queries, documents, known, grouped, **options):
    """The fit, and the text of its warnings."""
    groups = np.arange(len(known)) % 90 if grouped else None
    evidence = {"matches": {}, "judgements": {"relevant": known[:, None] == known}}.get(job, {"scores": known})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if job == "labels":
            fit = adapt.fit(queries, known, key=KEY, groups=groups, new_classes=1, **options)
        else:
            fit = adapt.fit_pairs(queries, documents, key=KEY, groups=groups, **evidence, **options)
    return fit, " ".join(str(each.message) for each in caught)


def combinations():
    """Half of all jobs and forms, as on a chessboard. The three switches take turns."""
    forms = [("shared", None), ("both", None), ("queries", None), ("shared", 4), ("both", 4)]
    switches = [(False, False, False), (True, False, True), (False, True, True), (True, True, False)]
    for (row, job), (column, form) in itertools.product(
        enumerate(["matches", "judgements", "flags", "grades"]), enumerate(forms)
    ):
        if (row + column) % 2:
            slow = [pytest.mark.slow] * (row != 1 or column > 0)
            yield pytest.param(job, *form, *switches[(row + (row + column) // 2) % 4], marks=slow)
    for rank, each in zip([None, 4, None, 4], switches, strict=True):
        yield pytest.param("labels", None, rank, *each, marks=pytest.mark.slow)


@pytest.mark.parametrize(("job", "sides", "rank", "grouped", "linear", "capped"), list(combinations()))
@pytest.mark.slow
def test_before_is_the_public_score_and_the_choice_does_no_harm(job, sides, rank, grouped, linear, capped, monkeypatch):
    for name, value in LOWERED.items() if capped else ():
        monkeypatch.setattr(f"jaxml.{name}", value)
    given, options = problem(job, 0), {"rank": rank, "linear": linear} | ({"sides": sides} if sides else {})
    fit = fitted(job, *given, grouped, **options)[0]
    plain = (
        np.asarray if rank is None else PCA(rank).fit(given[0] if job == "labels" else np.vstack(given[:2])).transform
    )
    # Labelled rows and matches search what is held out with them: a third of the data, or as much as the cap allows.
    searched = N if job not in ("labels", "matches") else 100 if capped else N // 3
    parts = np.argsort(given[2], kind="stable")[: N // searched * searched].reshape(-1, searched)
    expected = np.mean([public_score(job, plain, plain, *(each[rows] for each in given)) for rows in parts])
    # The score of 10 classes depends much on which ones meet.
    assert fit.before == pytest.approx(expected, abs=0.08 if job == "labels" else 0.06)
    fresh = problem(job, 1, 3 * N)
    assert public_score(job, fit.metric, fit.metric.documents, *fresh) > public_score(job, plain, plain, *fresh) - 0.02


@pytest.mark.slow
@pytest.mark.parametrize(("rank", "grouped", "linear", "capped"), [(4, True, True, False), (None, False, False, True)])
def test_unlabelled_rows_do_no_harm(rank, grouped, linear, capped, monkeypatch):
    for name, value in (LOWERED | {"adapt._from_labels.MOMENT_ROWS": 100}).items() if capped else ():
        monkeypatch.setattr(f"jaxml.{name}", value)
    x, _, y = problem("labels", 0)
    fit = fitted(
        "labels", x, x, np.where(np.arange(N) < N // 2, y, -1), grouped, rank=rank, linear=linear, unlabeled=-1
    )[0]
    plain, fresh = np.asarray if rank is None else PCA(rank).fit(x).transform, problem("labels", 1, 3 * N)
    assert public_score("labels", fit.metric, fit.metric, *fresh) > public_score("labels", plain, plain, *fresh) - 0.02


@pytest.mark.slow
def test_a_querys_own_copy_is_no_wrong_answer():
    queries, documents, _ = problem("matches", 0)
    corpus, own = np.vstack([documents, queries]), np.arange(N)
    fit = adapt.fit_pairs(queries, corpus, key=KEY, relevant=own, linear=True)
    expected = evaluate.ranking_scores(queries, corpus, exclude=own + N).ndcg_at_k
    assert fit.before == pytest.approx(expected, abs=1e-5) and fit.after > fit.before + 0.05


def test_the_principal_axes_are_those_of_the_whole_corpus():
    queries, documents, _ = problem("matches", 0)
    documents *= np.arange(1, 10)
    with pytest.warns(RuntimeWarning, match="principal axes"):
        fit = adapt.fit_pairs(queries[:2], documents, key=KEY, relevant=[0, 1], rank=6)
    kept = PCA(6).fit(documents).explained_variance_.sum()
    assert np.var(np.asarray(fit.metric(documents)), axis=0, ddof=1).sum() == pytest.approx(kept, rel=1e-3)


@pytest.mark.slow
def test_hubs_are_tried_only_where_a_held_out_score_can_judge_them():
    queries, documents, _ = problem("matches", 0)
    again = np.arange(N) % 120
    asked_again = documents[again] + queries - documents
    for tried, rows, options in [
        (True, (queries, documents), {}),
        (False, (asked_again, documents[again]), {}),
        (False, (asked_again, documents), {"relevant": again}),
    ]:
        with warnings.catch_warnings(action="ignore"):
            fit = adapt.fit_pairs(*rows, key=KEY, sides="both", **options)
        assert any("hubs" in trial.name for trial in fit.trials) == tried


@pytest.mark.slow
def test_a_gain_that_needs_records_to_recur_is_named():
    random = np.random.default_rng(0)
    topics = random.normal(size=(400, 32))
    a, b = (z / np.linalg.norm(z, axis=1)[:, None] for z in topics + random.normal(size=(2, 400, 32)) * 0.6)
    wrong = np.argsort(9 * np.eye(400) - a @ b.T, axis=1)[:, :3].T
    with pytest.warns(RuntimeWarning, match="records recur"):
        adapt.fit_pairs(
            np.tile(a, (4, 1)), np.vstack([b, *b[wrong]]), key=KEY, scores=np.arange(1600) < 400, sides="both"
        )


@pytest.mark.slow
@pytest.mark.parametrize("hubs", [False, True])
def test_the_threshold_of_two_sides_lies_midway_on_fresh_pairs(hubs, monkeypatch):
    if hubs:
        monkeypatch.setattr("jaxml.adapt._choice.Choice.chosen", lambda self, _: list(self.recipes)[-1])
    fit = adapt.fit_pairs(*problem("matches", 0)[:2], key=KEY, sides="both")
    squares = np.asarray(fit.metric.pairwise(*problem("matches", 1)[:2])) ** 2
    within, across = squares.diagonal().mean() ** 0.5, squares.mean() ** 0.5
    assert ("hubs" in fit.choice) == hubs
    assert (fit.metric.threshold - within) / (across - within) == pytest.approx(0.5, abs=0.08)


def test_a_kept_input_far_from_the_origin_keeps_its_distances():
    x = problem("matches", 0)[0][:30].astype(float) + 1e9
    for fit in (lambda: adapt.fit(x, np.arange(30) % 3, key=KEY), lambda: adapt.fit_pairs(x[:4], x[4:8], key=KEY)):
        with pytest.warns(RuntimeWarning, match="input is kept"):
            np.testing.assert_allclose(fit().metric.distance(x[0], x), np.linalg.norm(x - x[0], axis=1), atol=1e-5)
    with pytest.raises(ValueError, match="Subtract their mean"):
        adapt.fit_pairs(x, x, key=KEY, sides="queries")
