"""Adapting gains where there is something to learn, and keeps the input where there is not."""

import pickle

import numpy as np
import pytest

import jaxml
from jaxml import adapt, evaluate
from jaxml._selection.contest import Scores, closeness
from jaxml._selection.folds import class_folds
from jaxml.adapt._choice import Choice
from jaxml.adapt._from_labels import _average_precisions
from tests.helpers import KEY, assert_close

NOISE = np.repeat([0.2, 1.5], 4)


def people(seed, classes=12, each=15):
    """Four columns tell any classes apart, and four are mostly noise."""
    random, y = np.random.default_rng(seed), np.arange(classes * each) % classes
    return np.float32(random.normal(size=(classes, 8))[y] + random.normal(size=(len(y), 8)) * NOISE), y


X, Y = people(0)
NEW, NEW_Y = people(1)


def gain_on_new_classes(metric):
    return evaluate.retrieval_scores(metric(NEW), NEW_Y).map_at_r - evaluate.retrieval_scores(NEW, NEW_Y).map_at_r


@pytest.mark.slow
@pytest.mark.parametrize("linear", [False, True])
def test_labels_carry_over_to_new_classes_and_the_result_saves(linear, tmp_path):
    fit = adapt.fit(X, Y, key=KEY, linear=linear, new_classes=0.5 + 0.5 * linear)
    assert gain_on_new_classes(fit.metric) > 0.15
    assert fit.after == fit.trials[0].score > fit.before and fit.choice == fit.trials[0].name
    assert fit.choice in repr(fit.trials[0])
    assert any("maurer" in trial.name for trial in fit.trials) != linear
    jaxml.save(tmp_path / "metric", fit.metric)
    assert_close(jaxml.load(tmp_path / "metric")(NEW), pickle.loads(pickle.dumps(fit)).metric(NEW), 1e-6)
    if linear:
        matrix, offset = fit.metric.affine()
        assert_close(NEW @ matrix + offset, fit.metric(NEW))


@pytest.mark.slow
def test_known_classes_that_no_matrix_parts_get_a_kernel():
    x = np.random.default_rng(0).standard_normal((180, 3), np.float32)
    y = x[:, 0] * x[:, 1] > 0
    fit = adapt.fit(x[:, None], y, key=KEY, new_classes=0)
    assert "rvml" in fit.choice or "maurer" in fit.choice
    assert evaluate.pair_auc(fit.metric(x[:, None]), y) > 0.85


@pytest.mark.parametrize(
    ("y", "why"),
    [(np.random.default_rng(0).permutation(Y), "nothing was clearly better"), (Y % 3, "3 classes are too few")],
)
def test_the_input_is_kept_and_that_is_said(y, why):
    with pytest.warns(RuntimeWarning, match=why):
        fit = adapt.fit(X, y, key=KEY, linear=True)
    assert (fit.choice, fit.after) == ("input", fit.before)
    assert_close(fit.metric(NEW), NEW, 1e-6)


@pytest.mark.slow
def test_pairs_and_triplets_carry_over_too():
    x, y = people(0, 150, 2)
    first, second = x[:150], x[150:]
    assert gain_on_new_classes(adapt.fit_pairs(first, second, key=KEY, groups=y[:150] // 3).metric) > 0.15
    assert gain_on_new_classes(adapt.fit_triplets(first, second, second[::-1], key=KEY, linear=True).metric) > 0.15
    with pytest.warns(RuntimeWarning, match="2 groups are too few"):
        assert adapt.fit_pairs(first, second, key=KEY, groups=y[:150] % 2).choice == "input"


def test_wide_rows_far_from_the_origin(monkeypatch):
    monkeypatch.setattr("jaxml.adapt._linear_maps._MOST_COLUMNS", 12)
    lift = np.linalg.qr(np.random.default_rng(0).standard_normal((40, 8)))[0].T
    metric = adapt.fit(X @ lift + 1e8, Y, key=KEY, new_classes=1, linear=True).metric
    assert gain_on_new_classes(lambda x: metric(x @ lift + 1e8)) > 0.15


def test_held_out_rows_are_never_trained_on_and_new_classes_never_seen():
    folds = list(class_folds(Y, {"known", "new"}, 4096, np.random.default_rng(0)))
    for trained, held in folds:
        assert not np.isin(held["known"], trained).any() and np.isin(Y[held["known"]], Y[trained]).all()
        assert not np.isin(Y[held["new"]], Y[trained]).any()
    assert sorted(np.concatenate([held["new"] for _, held in folds])) == list(range(180))


def test_the_held_out_score_is_map_at_r_and_its_limit_is_students():
    from scipy import stats

    assert _average_precisions(closeness(X, X), Y).mean() == pytest.approx(evaluate.retrieval_scores(X, Y).map_at_r)
    limit = stats.ttest_1samp([X[code == Y, 0].mean() for code in range(12)], 0).confidence_interval().low
    assert Scores(X[:, 0], Y).sure_gain(Scores(0 * Y, Y)) == pytest.approx(limit, rel=1e-4)


def test_a_loss_on_one_kind_of_query_counts_fourfold():
    contest = Choice({"known": 1.0, "new": 1.0})
    for name, means in {"input": (0.5, 0.5), "lopsided": (0.8, 0.4)}.items():
        scores = (Scores(np.full(8, mean), np.arange(8)) for mean in means)
        contest.enter(name, dict(zip(("known", "new"), scores, strict=True)), None)
    assert contest.gain("lopsided", "input") == pytest.approx((0.3 - 4 * 0.1) / 2)


def test_faults_are_named():
    for call, message in [
        (lambda: adapt.fit(X, Y, key=KEY, new_classes=2), "new_classes is a share"),
        (lambda: adapt.fit(X, np.arange(180), key=KEY), "no two rows"),
        (lambda: adapt.fit_pairs(X, X[1:], key=KEY), "queries has 180 rows but documents has 179"),
        (lambda: adapt.fit_triplets(X, X, X * np.nan, key=KEY), "negative has NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
