"""What is held out shares nothing with what is trained on, in `adapt` and in every search."""

import warnings

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.linear_model import Ridge

from benchmarks import adapt_sweep
from jaxml import adapt, evaluate, kernels, maurer, rvml
from jaxml._selection import copies
from jaxml._selection.folds import class_folds, pair_folds
from tests.helpers import KEY

RANDOM = np.random.default_rng(0)
# The labels have nothing to do with the rows, so any honest score is near chance.
X, Y = RANDOM.standard_normal((48, 8), np.float32), np.arange(48) % 2
SOURCES = RANDOM.permutation(np.repeat(np.arange(48), 4))
JITTERS = {"copies": 0.0, "near copies": 0.05}


def repeated(jitter):
    return X[SOURCES] + jitter * np.random.default_rng(1).standard_normal((len(SOURCES), 8), np.float32)


@pytest.mark.parametrize("jitter", JITTERS.values(), ids=JITTERS)
def test_copies_are_found_eagerly_and_under_jit(jitter):
    found = copies.originals(repeated(jitter), Y[SOURCES])
    assert len(set(zip(found, SOURCES, strict=True))) == 48 and len(set(found)) >= 45
    np.testing.assert_array_equal(jax.jit(copies.originals)(repeated(jitter), Y[SOURCES]), found)


@pytest.mark.parametrize("columns", [1, 2, 8, 200])
def test_independent_rows_and_tight_classes_are_not_copies(columns):
    random, y = np.random.default_rng(columns), np.arange(800) % 80
    x = random.normal(size=(800, columns))
    assert np.mean(copies.originals(x) != np.arange(800)) < 0.01
    assert np.mean(copies.originals(100 * random.normal(size=(80, columns))[y] + x, y) != np.arange(800)) < 0.01


@given(st.integers(0, 99), st.integers(5, 200), st.integers(5, 200))
def test_the_two_sides_of_a_split_of_pairs_share_no_row_and_no_group(seed, queries, documents):
    random = np.random.default_rng(seed)
    members = np.column_stack([random.integers(queries, size=150), random.integers(documents, size=150) + seed])
    groups = random.integers(100, size=150) if seed % 2 else None
    for trained, held in pair_folds(members, groups, random).folds:
        assert not np.isin(members[held], members[trained]).any()
        assert groups is None or not np.isin(groups[held], groups[trained]).any()


@pytest.mark.parametrize("groups", [np.arange(360) // 36, np.arange(360) % 120], ids=["across classes", "within"])
def test_groups_of_labelled_rows_are_held_out_together(groups):
    codes = np.arange(360) % 12
    for trained, held in class_folds(codes, {"known", "new"}, 4096, np.random.default_rng(0), groups=groups):
        assert len(trained) > 100 and not np.isin(codes[held["new"]], codes[trained]).any()
        assert not np.isin(groups[np.concatenate([held["known"], held["new"]])], groups[trained]).any()


def claimed(search, x, y, **options):
    if search == "cross_validate":
        return rvml.cross_validate(x, y, key=KEY, kernel=kernels.rbf, **options).scores.mean(axis=1).max()
    if search == "rvml":
        return rvml.search(x, y, key=KEY, kernels=[None, kernels.rbf], widths=[4.0], **options).trials[0].accuracy
    if search == "maurer":
        return maurer.search(x, y, key=KEY, kernels=[kernels.rbf], margins=[1.0], lams=[0.005], **options).trials[0].auc
    with warnings.catch_warnings(action="ignore"):  # It warns if it keeps the input.
        return adapt.fit(x, y, key=KEY, new_classes=0, **options).after


@pytest.mark.parametrize(
    "search", ["cross_validate", "rvml", *(pytest.param(each, marks=pytest.mark.slow) for each in ("maurer", "adapt"))]
)
def test_no_search_claims_to_have_learned_noise(search):
    for jitter in JITTERS.values():
        assert claimed(search, repeated(jitter), Y[SOURCES]) < 0.75
    assert claimed(search, repeated(0.6), Y[SOURCES], groups=SOURCES) < 0.75
    if search != "adapt":  # Groups replace the search for copies, so this is the leak itself.
        assert claimed(search, repeated(0.05), Y[SOURCES], groups=np.arange(len(SOURCES))) > 0.9


@pytest.mark.parametrize("jitter", JITTERS.values(), ids=JITTERS)
def test_the_default_lam_is_that_of_the_originals(jitter):
    expected = rvml.fit(X, Y, kernel=kernels.rbf).lam
    assert rvml.fit(repeated(jitter), Y[SOURCES], kernel=kernels.rbf).lam == pytest.approx(float(expected))


@pytest.mark.usefixtures("x64")
def test_leaving_groups_out_equals_refits():
    x, v, groups = np.float64(X) - X.mean(axis=0, dtype=float), np.eye(2)[Y], np.arange(48) // 7
    trial = rvml.search(x, Y, key=KEY, kernels=[None], groups=groups, standardize=False).trials[0]
    rows, v = np.column_stack([x, np.full(48, np.sqrt((x**2).sum() / 48))]), v - v.mean(axis=0)
    found, embedded = np.zeros_like(v), Ridge(48 * trial.lam, fit_intercept=False).fit(rows, v).predict(rows)
    for held in groups == np.unique(groups)[:, None]:
        found[held] = Ridge(48 * trial.lam, fit_intercept=False).fit(rows[~held], v[~held]).predict(rows[held])
    assert trial.error == pytest.approx(((found - v) ** 2).sum(axis=1).mean())
    nearest = np.where(groups[:, None] == groups, np.inf, cdist(found, embedded)).argmin(axis=1)
    assert trial.accuracy == pytest.approx(np.mean(Y[nearest] == Y))


@pytest.mark.slow
def test_a_search_on_pairs_that_share_rows_does_not_reward_memory():
    left, right = np.random.default_rng(0).integers(48, size=(2, 1000))
    found = maurer.search(
        X[left], X[right], Y[left] == Y[right], key=KEY, kernels=[kernels.rbf], margins=[1], lams=[0.005]
    )
    assert found.trials[0].auc < 0.8


def test_pairs_that_are_all_linked_keep_the_input_and_say_why():
    with pytest.warns(RuntimeWarning, match="link the pairs so closely"):
        assert adapt.fit_pairs(X, np.tile(X[0] + 1, (48, 1)), key=KEY).choice == "input"


def test_faults_in_groups_are_named():
    for call, message in [
        (lambda: adapt.fit(X, Y, key=KEY, groups=Y[1:]), "groups has 47"),
        (lambda: rvml.search(X, Y, key=KEY, groups=0 * Y), "1 group"),
        (lambda: rvml.cross_validate(X, Y, key=KEY, groups=Y), "only 2 groups"),
        (lambda: rvml.cross_validate(X, Y, key=KEY, groups=Y, folds=Y), "not both"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.slow
@pytest.mark.parametrize(("job", "fault"), adapt_sweep.PROBLEMS)
def test_a_choice_helps_or_does_no_harm_on_fresh_data(job, fault):
    assert adapt_sweep.gain(job, fault, "learnable", 1) > 0
    assert adapt_sweep.gain(job, fault, "nothing", 1) > -2


@pytest.mark.parametrize("each", [39, 41, 150])
def test_near_copies_are_found_on_each_side_of_the_cap_on_neighbours(each):
    sources = np.arange(48).repeat(np.where(np.arange(48) % 4, each, [1, 3] * 24))
    x = X[sources] + 0.02 * np.random.default_rng(0).standard_normal((len(sources), 8), np.float32)
    np.testing.assert_array_equal(copies.originals(x), np.searchsorted(sources, sources))


def test_no_copy_of_a_held_out_row_is_trained_on():
    codes, originals = np.tile(np.arange(120) % 6, 2), np.tile(np.arange(120), 2)
    for trained, held in class_folds(codes, {"known"}, 4096, np.random.default_rng(0), originals):
        assert len(held["known"]) and not np.isin(originals[trained], originals[held["known"]]).any()


@pytest.mark.parametrize("repeated_rows", [3, 30])
def test_a_few_copies_are_held_out_together_too(repeated_rows):
    random = np.random.default_rng(0)
    x, y, sources = random.normal(size=(300, 400)), random.integers(10, size=300), np.r_[:300, :repeated_rows]
    options = {"key": KEY, "lams": [1e-4], "folds": 3}
    found, named = (rvml.cross_validate(x[sources], y[sources], groups=each, **options) for each in (None, sources))
    np.testing.assert_array_equal(found.scores, named.scores)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The input is kept")
def test_the_score_before_is_that_on_the_whole_of_a_large_corpus(monkeypatch):
    monkeypatch.setattr("jaxml.adapt._jobs._CORPUS_PART", 700)
    random = np.random.default_rng(0)
    documents = random.standard_normal((6000, 8), "f4")
    queries, relevant = documents[:150] + 0.5 * random.standard_normal((150, 8), "f4"), np.arange(150)
    documents[-150:] = queries
    expected = evaluate.ranking_scores(queries, documents, relevant=relevant, exclude=5850 + relevant).ndcg_at_k
    assert adapt.fit_pairs(queries, documents, key=KEY, relevant=relevant).before == pytest.approx(expected, abs=1e-6)
