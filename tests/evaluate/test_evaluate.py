"""Scores against scikit-learn, SciPy and plain loops, ties included."""

import itertools

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist, pdist
from sklearn import metrics
from sklearn.neighbors import KNeighborsClassifier

from jaxml import distances, evaluate
from tests.helpers import KEY, assert_close, blobs

seeds = st.integers(0, 2**20)


def on_a_grid(n, d, seed, levels=3):
    random = np.random.default_rng(seed)
    y = random.integers(3, size=n)
    return (random.integers(levels, size=(n, d)) + y[:, None] * (np.arange(d) == 0)).astype(np.float32), y


def all_pairs(z, y):
    return pdist(z), pdist(y[:, None]) == 0


@pytest.mark.parametrize(("n", "d", "k"), [(50, 2, 1), (50, 6, 50), (1500, 6, 1), (1500, 6, 4)])
@given(seed=seeds)
def test_search_is_exact_and_ties_go_to_the_earlier_row(n, d, k, seed):
    gallery, queries = on_a_grid(n, d, seed)[0], on_a_grid(40, d, seed + 1)[0]
    found, index = evaluate.knn_search(gallery, queries, k)
    np.testing.assert_array_equal(index, np.argsort(cdist(queries, gallery), kind="stable")[:, :k])
    assert_close(found + 1, np.sort(cdist(queries, gallery))[:, :k] + 1, 1e-6)


@pytest.mark.parametrize("spoil", [None, "tight clusters", "wild row", "far queries"])
def test_a_shortlist_on_the_accelerators_path_is_exact(spoil, accelerator_path):
    random = np.random.default_rng(0)
    gallery, queries = (random.standard_normal((n, 24), np.float32) for n in (3000, 100))
    if spoil == "tight clusters":
        gallery[::2, 0] += 300
        queries[::2, 0] += 300
    gallery[5] *= 1e9 if spoil == "wild row" else 1
    queries *= 30 if spoil == "far queries" else 1
    np.testing.assert_array_equal(
        evaluate.knn_search(gallery, queries, 3)[1], np.argsort(cdist(queries, gallery))[:, :3]
    )


def retrieval_means(z, y):
    return evaluate.retrieval_scores(z, y)[:6]


SCORES = [evaluate.knn_accuracy, evaluate.pair_auc, evaluate.equal_error_rate, retrieval_means]


@pytest.mark.slow
@pytest.mark.parametrize("n", [60, 2100])
@pytest.mark.parametrize("scale", [1e25, 1e-25])
def test_a_common_scale_changes_no_score(n, scale):
    z, y = blobs(n)
    scaled = z * np.float32(scale)
    for score in [*SCORES, lambda z, y: evaluate.one_shot_error(z, y, key=KEY)]:
        assert_close(np.array(score(scaled, y)), np.array(score(z, y)), 1e-4)
    assert_close(evaluate.knn_search(scaled)[0] / scale, evaluate.knn_search(z)[0])
    assert_close(evaluate.calibrate_threshold(scaled, y) / scale, evaluate.calibrate_threshold(z, y), 0.1)
    assert_close(evaluate.pair_risk(scaled, y, threshold=9 * scale), evaluate.pair_risk(z, y, threshold=9))


@pytest.mark.slow
@pytest.mark.parametrize("wild", [1e7, 1e30])
def test_a_wild_value_changes_only_its_own_pairs(wild):
    z, y = blobs(2100)
    before, z[7, 0] = [np.array(score(z, y)) for score in SCORES], wild
    for score, expected in zip(SCORES, before, strict=True):
        assert_close(np.array(score(z, y)), expected, 3e-3)
    values, same = all_pairs(z, y)
    assert_close(evaluate.pair_risk(z, y, threshold=9), (np.mean(values[same] >= 9) + np.mean(values[~same] <= 9)) / 2)


def test_search_resolves_tight_clusters_far_apart_and_far_from_the_origin():
    random = np.random.default_rng(0)
    z = (1000 * np.eye(6)[np.arange(1500) % 6] + 0.01 * random.standard_normal((1500, 6))).astype(np.float32)
    expected = np.argmin(cdist(z, z) + 1e9 * np.eye(1500), axis=1)
    np.testing.assert_array_equal(evaluate.knn_search(z)[1][:, 0], expected)
    np.testing.assert_array_equal(evaluate.knn_search(z.astype(float) + 2**26)[1][:, 0], expected)


def nearest_settles_ties(distances):
    """Weights for scikit-learn. The nearest of some rows outweighs all the farther ones, but not one vote."""
    return 1 + 0.5 ** np.arange(2, distances.shape[1] + 2) + 0 * distances


def test_a_query_equal_to_a_row_gets_its_label_whatever_the_labels_are_called():
    for names in (["ann", "bob", "bob"], ["bob", "ann", "ann"]):
        for k, weights in ((2, "uniform"), (2, "distance"), (3, "distance")):
            assert evaluate.knn_predict([[0.0], [1.0], [1.1]], names, [[0.0]], k, weights=weights).tolist() == names[:1]
    with pytest.raises(ValueError, match="must not be negative"):
        evaluate.knn_accuracy(*blobs(), k=2, weights="distance", dissimilarity=lambda a, b: -a @ b.T)
    with pytest.raises(ValueError, match="weights"):
        evaluate.knn_accuracy(*blobs(), weights="inverse")


@pytest.mark.parametrize(("k", "weights"), [(1, "uniform"), (4, "uniform"), (4, "distance")])
def test_prediction_equals_scikit_learn_in_the_users_labels_with_tied_votes(k, weights):
    (x, y), (x_test, y_test) = blobs(), blobs(seed=1)
    theirs = nearest_settles_ties if weights == "uniform" else weights
    for classes in (np.array(["z", "a", "m"]), np.array([1, 2**32 + 1, -5])):
        reference = KNeighborsClassifier(k, weights=theirs).fit(x, classes[y])
        predicted = evaluate.knn_predict(x, classes[y], x_test, k, weights=weights)
        np.testing.assert_array_equal(predicted, reference.predict(x_test))
        accuracy = evaluate.knn_accuracy(x, classes[y], x_test, classes[y_test], k, weights=weights)
        assert accuracy == reference.score(x_test, classes[y_test])
    manhattan = KNeighborsClassifier(k, weights=theirs, metric="manhattan").fit(x, y)
    np.testing.assert_array_equal(
        evaluate.knn_predict(x, y, x_test, k, weights=weights, dissimilarity=distances.manhattan),
        manhattan.predict(x_test),
    )


@given(seed=seeds)
def test_roc_equals_scikit_learn_with_ties(seed):
    z, y = on_a_grid(300, 5, seed)
    values, same = all_pairs(z, y)
    expected = metrics.roc_curve(same, -values, drop_intermediate=False)
    for pairs in ({"z": z, "y": y}, {"distances": values, "same": 2 * same - 1}):
        curve = evaluate.roc_curve(**pairs)
        assert evaluate.pair_auc(**pairs) == pytest.approx(metrics.roc_auc_score(same, -values), abs=1e-12)
        assert_close(curve[:2], expected[:2], 1e-12)
        assert_close(curve.true_accept_rate, [np.mean(values[same] < level) for level in curve.thresholds], 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, False])
def test_binned_roc_area_is_within_1e_6(tied):
    z, y = on_a_grid(2100, 5, 0) if tied else blobs(2100)
    z[0, 0] += 1e7 * (not tied)  # One wild row must not flatten the bins of the rest.
    values, same = all_pairs(z, y)
    assert evaluate.pair_auc(z, y) == pytest.approx(metrics.roc_auc_score(same, -values), abs=1e-6)


@given(seed=seeds)
def test_calibration_equals_trying_every_threshold(seed):
    values, same = all_pairs(*on_a_grid(20, 3, seed))
    values = values - 5 * (seed % 2)  # Such as minus a similarity.
    candidates = np.append(np.unique(values), np.inf)
    for options, score in [
        ({}, lambda accepted: np.mean(accepted == same)),
        (
            {"strategy": "f_beta", "beta": 2.0},
            lambda accepted: 5 * np.sum(accepted & same) / (4 * same.sum() + accepted.sum()),
        ),
        (
            {"true_accept_rate": 0.9},
            lambda kept: kept[same].mean() / 2 - kept[~same].sum() if kept[same].mean() >= 0.9 else -999,
        ),
        (
            {"false_accept_rate": 0.2},
            lambda kept: kept[same].sum() - kept[~same].mean() / 2 if kept[~same].mean() <= 0.2 else -1,
        ),
    ]:
        threshold = evaluate.calibrate_threshold(distances=values, same=same, **options)
        assert score(values < threshold) == pytest.approx(max(score(values < each) for each in candidates))


def test_a_threshold_above_all_negative_scores_accepts_them_all():
    values, same = np.array([-0.9, -0.8, -0.5, -0.4]), np.array([False, True, True, True])
    threshold = evaluate.calibrate_threshold(distances=values, same=same)
    assert evaluate.pair_risk(distances=values, same=same, threshold=threshold) == 0.25


def test_equal_error_rate_and_pair_risk():
    z, y = blobs()
    values, same = all_pairs(z, y)
    rates = np.array([(np.mean(values[~same] < level), np.mean(values[same] >= level)) for level in values])
    assert evaluate.equal_error_rate(z, y) == pytest.approx(
        rates[np.argmin(abs(rates[:, 0] - rates[:, 1]))].mean(), abs=2e-3
    )
    z, y = on_a_grid(60, 2, 0)
    values, same = all_pairs(z, y)
    wrong = np.where(same, 1, -1) * (1 - values**2) <= 0
    assert evaluate.pair_risk(z, y) == pytest.approx((wrong[same].mean() + wrong[~same].mean()) / 2, rel=1e-5)
    assert evaluate.pair_risk(distances=values, same=same) == wrong.mean()


def test_one_shot_error_equals_the_mean_over_all_draws():
    z, y = blobs(10)[0], np.array([0, 0, 0, 0, 1, 1, 1, 2, 2, 3])
    errors = []
    for shots in itertools.product(*(np.flatnonzero(y == code) for code in range(4))):
        errors.append(np.delete(np.argmin(cdist(z, z[list(shots)]), axis=1) != y, shots).mean())
    assert evaluate.one_shot_error(z, y, key=KEY, trials=4000) == pytest.approx(np.mean(errors), abs=0.01)


@pytest.mark.parametrize("within", [True, False])
def test_retrieval_equals_a_loop_and_counts_missing_classes(within):
    (z, y), (queries, wanted) = blobs(), blobs(seed=1)
    y[0], wanted[:2] = 7, 9
    queries, wanted, rows = (z, y, []) if within else (queries, wanted, [])
    for index, (query, label) in enumerate(zip(queries, wanted, strict=True)):
        order = [row for row in np.argsort(cdist([query], z)[0]) if not (within and row == index)]
        matches = y[order] == label
        if r := matches.sum():
            precisions = [matches[: rank + 1].mean() for rank in range(r) if matches[rank]]
            rows.append(
                [matches[:5].mean(), matches[:5].sum() / r, matches[:5].any(), matches[:r].mean(), sum(precisions) / r]
            )
    scores = evaluate.retrieval_scores(z, y, *(() if within else (queries, wanted)), k=5)
    assert_close(scores[:5], np.mean(rows, axis=0), 1e-12)
    assert scores.skipped == (1 if within else 2)


@pytest.mark.parametrize("path", ["cpu", "accelerator", "dissimilarity"])
@pytest.mark.parametrize("several", [False, True])
def test_long_rankings_with_ties_own_rows_and_several_labels_equal_a_loop(path, several, request):
    if path == "accelerator":
        request.getfixturevalue("accelerator_path")
    z, y = on_a_grid(600, 6, 0)
    flags = (y[:, None] == np.arange(3)) | several * (z[:, 1:4] == 0) * (z[:, 4:5] == 0)
    own, rows = np.where(np.arange(40) % 2, np.arange(40), -1), []
    for query in range(40):
        others = np.arange(len(z)) != own[query]
        lengths, matches = cdist(z[[query]], z[others])[0], (flags[others] & flags[query]).any(axis=1)
        expected = []  # At each place: the chance of a match there, times the matches so far given that one.
        for length in np.unique(lengths):
            tied, before = matches[lengths == length], matches[lengths < length].sum()
            expected.extend(tied.mean() * np.linspace(before + 1, before + tied.sum(), len(tied)))
        precisions, r = expected / np.arange(1, len(matches) + 1), matches.sum()
        rows.append([precisions[:r].sum() / r, precisions.sum() / r])
    labels, options = flags if several else y, {"dissimilarity": distances.euclidean} if path == "dissimilarity" else {}
    scores = evaluate.retrieval_scores(
        z, labels, z[:40], labels[:40], in_gallery=own, full_map=True, by_class=True, **options
    )
    assert_close([scores.map_at_r, scores.mean_average_precision], np.mean(rows, axis=0), 1e-5)
    assert_close(scores.by_class[1].map_at_r, np.mean(np.array(rows)[flags[:40, 1], 0]), 1e-5)


def test_ranking_scores_equal_scikit_learns():
    queries, documents = blobs(40)[0], blobs(300, seed=1)[0]
    table = cdist(queries, documents)
    ranks = 1 + np.sum(table < table.diagonal()[:, None], axis=1)
    assert_close(evaluate.ranking_scores(queries, documents, 50)[:2], [np.mean(1 / ranks), np.mean(ranks <= 50)], 1e-9)
    grades = np.random.default_rng(0).choice(3, (40, 300), p=[0.9, 0.05, 0.05]) * (np.arange(40) > 0)[:, None]
    for relevant in (grades, scipy.sparse.csr_array(grades)):
        found = evaluate.ranking_scores(queries, documents, relevant=relevant)
        assert found.ndcg_at_k == pytest.approx(metrics.ndcg_score(grades[1:], -table[1:], k=10))
        assert found.skipped == 1


def test_few_shot_accuracy_covers_the_mean_over_all_episodes():
    z, y = blobs(13)[0], np.append(np.arange(12) % 3, 9)
    scores = []
    for classes in itertools.combinations(range(3), 2):
        for shots in itertools.product(*(itertools.combinations(np.flatnonzero(y == code), 2) for code in classes)):
            rest = np.setdiff1d(np.flatnonzero(np.isin(y, classes)), shots)
            scores.append(
                np.mean(np.take(classes, cdist(z[rest], z[np.array(shots)].mean(axis=1)).argmin(axis=1)) == y[rest])
            )
    found = evaluate.few_shot_accuracy(z, y, key=KEY, ways=2, shots=2)
    assert abs(found.accuracy - np.mean(scores)) < 1.5 * found.interval
    assert found.interval == pytest.approx(1.96 * np.std(scores) / 1000**0.5, rel=0.1)
    assert found.skipped == 1


def test_a_single_embedding_is_one_query():
    z, y = blobs()
    assert evaluate.knn_predict(z, y, z[4]).tolist() == [y[4]]


def test_bad_input_is_named():
    z, y = blobs()
    for call, message in [
        (lambda: evaluate.knn_accuracy(z, y, z[:, :4], y), "z_test has 4 features but z_train has 5"),
        (lambda: evaluate.knn_accuracy(z, y[1:], z, y), "z_train has 60 rows but y_train has 59"),
        (lambda: evaluate.knn_accuracy(z, y, z, y.astype(str)), "both be text"),
        (lambda: evaluate.knn_search(z, z, 61), "k is 61.*only 60"),
        (lambda: evaluate.pair_auc(z, 0 * y), "1 class"),
        (lambda: evaluate.pair_auc(z, np.arange(60)), "no two rows"),
        (lambda: evaluate.pair_auc(z * np.nan, y), "z has NaN at row 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
