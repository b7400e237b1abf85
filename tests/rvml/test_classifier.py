"""RVML's probabilities against SciPy's optimum, against the truth, and on untidy data."""

import enum
import pickle

import jax
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from scipy.special import log_softmax, softmax
from sklearn.metrics import log_loss

import jaxml
from jaxml import kernels, rvml
from jaxml.sklearn import RVMLClassifier
from tests.helpers import KEY, assert_close, blobs

pytestmark = pytest.mark.usefixtures("x64")
X, Y = blobs(30, 4, dtype=np.float64)


def gaussians(n, shares, columns=8, seed=0):
    """Rows, labels, and each row's true probabilities."""
    centres = 2.5 * np.random.default_rng(0).normal(size=(len(shares), columns)) / columns**0.5
    y = (random := np.random.default_rng(seed + 1)).choice(len(shares), n, p=shares)
    x = np.float32(centres[y] + random.normal(size=(n, columns)))
    return x, y, softmax(x @ centres.T - (centres**2).sum(axis=1) / 2 + np.log(shares), axis=1)


def overconfidence(classifier, x, y):
    return float(classifier.probabilities(x).max(axis=1).mean() - np.mean(classifier.predict(x) == y))


def test_the_readout_minimises_the_penalised_log_loss_of_the_rows_left_out():
    fit = rvml.fit(X, Y, lam=1e-3, standardize=False)
    z, truth = np.asarray(rvml.leave_one_out(fit, X, Y)), np.eye(3)[Y]

    def logits(at, rows):
        return (
            at[0]
            * ((rows - z.mean(axis=0)) * (truth.var(axis=0).sum() / z.var(axis=0).sum()) ** 0.5 + truth.mean(axis=0))
            + at[1:]
        )

    def loss(at):
        return -np.sum(truth * log_softmax(logits(at, z), axis=1)) + at[1:] @ at[1:] / 2 + 0.005 * at[0] ** 2

    best, classifier = scipy.optimize.minimize(loss, np.zeros(4), tol=1e-10).x, rvml.classifier(fit, X, Y)
    assert_close(classifier.probabilities(X), softmax(logits(best, np.asarray(fit.metric(X))), axis=1), 1e-5)
    assert classifier.predict(X).tolist() == classifier.probabilities(X).argmax(axis=1).tolist()
    assert classifier.probabilities(X[0]).shape == (3,)
    assert classifier.probabilities(X[:0]).shape == (0, 3)
    assert classifier.predict(X[:0]).shape == (0,)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n", "shares", "options"),
    [
        (900, [0.2] * 5, {"lam": 100.0}),
        (900, [0.2] * 5, {"kernel": kernels.rbf, "lam": 1e-3}),
        (900, [0.2] * 5, {"kernel": kernels.rbf, "lam": 1e-3, "rank": 3}),
        (3000, [0.9, 0.08, 0.02], {"kernel": kernels.rbf, "lam": 1e-3}),
        (3000, [0.9, 0.08, 0.02], {"kernel": kernels.rbf, "lam": 1e-3, "anchors": 60, "key": KEY}),
    ],
)
def test_probabilities_are_nearly_the_true_ones(n, shares, options):
    (x, y, _), (x_new, y_new, true) = gaussians(n, shares), gaussians(4000, shares, seed=1)
    classifier = rvml.classifier(rvml.fit(x, y, **options), x, y)
    assert abs(overconfidence(classifier, x_new, y_new)) < 0.04
    assert log_loss(y_new, classifier.probabilities(x_new)) < log_loss(y_new, true) + 0.15


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sources", "noise", "rank"), [(150, 0.0, None), (800, 1e-3, None), (150, 0.6, None), (150, 0.0, 3)]
)
def test_copies_and_groups_with_noise_labels_give_no_confidence(sources, noise, rank):
    random, groups = np.random.default_rng(0), np.arange(sources).repeat(3)
    x = np.float32(random.normal(size=(sources, 30))[groups] + noise * random.normal(size=(len(groups), 30)))
    y = random.integers(5, size=sources)[groups]
    fit = rvml.fit(x, y, kernel=kernels.rbf, lam=1e-5, rank=rank)
    classifier = rvml.classifier(fit, x, y, groups=groups if noise > 0.1 else None)
    assert classifier.probabilities(np.float32(random.normal(size=(500, 30)))).max(axis=1).mean() < 0.33


@pytest.mark.slow
@pytest.mark.parametrize(("n", "rank"), [(900, None), (4000, None), (4000, 3)])
def test_sparse_rows_are_calibrated_on_each_side_of_the_cap(n, rank):
    random, y = np.random.default_rng(0), np.arange(n + 3000) % 4
    words = np.where(
        random.random((len(y), 12)) < 0.2,
        4 * random.integers(100, size=(len(y), 12)) + y[:, None],
        random.integers(8000, size=(len(y), 12)),
    )
    x = scipy.sparse.csr_array((np.ones(words.size, np.float32), (np.arange(len(y)).repeat(12), words.ravel())))
    fit = rvml.fit(x[:n], y[:n], lam=1e-3, rank=rank)
    classifier = rvml.classifier(fit, x[:n], y[:n])
    assert np.mean(classifier.predict(x[n:]) == y[n:]) > 0.6
    assert abs(overconfidence(classifier, x[n:], y[n:])) < 0.06
    if rank is None:
        with pytest.raises(ValueError, match="does not match the fit"):
            rvml.classifier(fit, x[:n], random.permutation(y[:n]))


def test_it_answers_in_the_labels_given_and_saves_and_pickles(tmp_path):
    for names in (np.array(["m", "z", "a"]), np.array([2**40, -7, 3]), np.array(list(enum.Enum("Kind", "a b c")))):
        classifier = rvml.classifier(rvml.fit(X, names[Y], lam=1e-3, standardize=False), X, names[Y])
        assert np.mean(classifier.predict(X) == names[Y]) > 0.8
        assert classifier.predict(X).tolist() == classifier.classes[classifier.probabilities(X).argmax(axis=1)].tolist()
        if names.dtype != object:
            jaxml.save(tmp_path / "file", classifier)
            for again in (jaxml.load(tmp_path / "file"), pickle.loads(pickle.dumps(classifier))):
                np.testing.assert_array_equal(again.probabilities(X), classifier.probabilities(X))
                np.testing.assert_array_equal(again.classes, np.sort(names), strict=True)


@pytest.mark.slow
def test_it_crosses_jit_and_vmap():
    def make(lam):
        return rvml.classifier(rvml.fit(X, Y + 4, lam=lam, kernel=kernels.rbf), X, Y + 4)

    batch, alone = jax.jit(jax.vmap(make))(np.array([1e-3, 1e-1])), make(1e-1)
    assert_close(jax.vmap(lambda each: each.probabilities(X))(batch)[1], alone.probabilities(X), 1e-6)
    assert jax.jit(lambda each, x: each.predict(x))(alone, X).tolist() == alone.predict(X).tolist()


@pytest.mark.slow
def test_a_class_of_one_row_can_still_be_predicted():
    x, y = np.vstack([X, X[:1] + 30]), np.append(Y, 3)
    assert rvml.classifier(rvml.fit(x, y, kernel=kernels.rbf, lam=1e-4), x, y).predict(x[-1] + 0.1) == 3


def test_a_fit_that_cannot_be_calibrated_is_refused():
    with pytest.raises(ValueError, match="needs a fit to class points"):
        rvml.classifier(rvml.fit(X, Y, targets=X, lam=1e-3), X, Y)
    with pytest.raises(ValueError, match="a class with two distinct rows"):
        rvml.classifier(rvml.fit(X, Y, lam=1e-3, standardize=False), X, Y, groups=Y)


@pytest.mark.slow
def test_the_estimator_is_the_two_functions():
    y = np.where(np.arange(30) < 3, "none", np.array(["a", "b", "c"])[Y])
    estimator = pickle.loads(pickle.dumps(RVMLClassifier(lam=1e-3, unlabeled="none").fit(X, y)))
    fit = rvml.fit(X[3:], y[3:], kernel=kernels.rbf, lam=1e-3)
    expected = rvml.classifier(fit, X[3:], y[3:])
    assert estimator.classes_.tolist() == ["a", "b", "c"]
    assert_close(estimator.predict_proba(X), expected.probabilities(X), 1e-6)
    assert_close(softmax(estimator.decision_function(X), axis=1), expected.probabilities(X), 1e-6)
    assert_close(estimator.transform(X), fit.metric(X), 1e-6)
    groups = np.arange(30) // 4
    grouped = RVMLClassifier(lam=1e-3, unlabeled="none").fit(X, y, groups=groups)
    assert_close(grouped.predict_proba(X), rvml.classifier(fit, X[3:], y[3:], groups=groups[3:]).probabilities(X), 1e-6)


@pytest.mark.slow
def test_a_rank_learned_from_few_rows_a_class_gives_no_false_confidence():
    random, y = np.random.default_rng(0), np.arange(1200) % 200
    x = np.float32(random.normal(size=(200, 64))[y] + 1.3 * random.normal(size=(1200, 64)))
    classifier = rvml.classifier(rvml.fit(x[:600], y[:600], kernel=kernels.rbf, lam=1e-6, rank=16), x[:600], y[:600])
    assert overconfidence(classifier, x[600:], y[600:]) < 0.04
    assert np.mean(classifier.predict(x[600:]) == y[600:]) > 0.75


@pytest.mark.slow
def test_a_rank_gives_the_same_probabilities_under_jit_and_from_a_gram_matrix():
    options = {"lam": 1e-2, "rank": 1, "standardize": False}

    def chances(x, kernel):
        return rvml.classifier(rvml.fit(x, Y, kernel=kernel, **options), x, Y, groups=np.arange(30)).probabilities(x)

    def traced(x):
        return rvml.classifier(rvml.fit(x, Y, kernel=kernels.linear, **options), x, Y).probabilities(x)

    expected = chances(X, kernels.linear)
    assert_close(chances(X @ X.T, "precomputed"), expected, 1e-4)
    assert_close(jax.jit(traced)(X), expected, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("sources", [60, 9000])
def test_a_tall_set_is_calibrated_whether_or_not_it_is_mostly_copies(sources):
    (x, y, _), (x_new, y_new, _) = gaussians(sources, [0.5, 0.5], 24), gaussians(4000, [0.5, 0.5], 24, seed=1)
    x, y = x.repeat(9000 // sources, axis=0), y.repeat(9000 // sources)
    assert overconfidence(rvml.classifier(rvml.fit(x, y, lam=1e-4), x, y), x_new, y_new) < 0.1


@pytest.mark.slow
def test_traced_unlabelled_rows_are_left_out():
    def chances(x, y, **options):
        fit = rvml.fit(x, y, kernel=kernels.rbf, lam=1e-3, **options)
        return rvml.classifier(fit, x, y, **options).probabilities(X)

    kept = np.arange(30) % 7 > 0
    traced = jax.jit(lambda y: chances(X, y, unlabeled=-1, num_classes=3))(np.where(kept, Y, -1))
    assert_close(traced, chances(X[kept], Y[kept]), 1e-6)
