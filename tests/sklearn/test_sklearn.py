import inspect
import pickle

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

import jaxml.sklearn
from jaxml import rvml
from jaxml.sklearn import NCA, RVML, KernelPCA, LocalSCML, PairClassifier
from tests.helpers import assert_close, blobs, random_pairs
from tests.learners import arguments

X, Y = blobs(d=6)
SMALL = {
    "SCML": {"num_bases": 12},
    "LocalSCML": {"num_bases": 12},
    "GBLMNN": {"num_trees": 3},
    "Adapter": {"new_classes": 0, "linear": True},
}
TUPLES = [name for name in jaxml.sklearn.__all__ if "preprocessor" in getattr(jaxml.sklearn, name)().get_params()]
TRANSFORMERS = [name for name in jaxml.sklearn.__all__ if name not in TUPLES]


@pytest.mark.parametrize("name", jaxml.sklearn.__all__)
def test_arguments_and_defaults_are_the_functions(name):
    estimator = getattr(jaxml.sklearn, name)()
    theirs, ours = inspect.signature(estimator._function).parameters, estimator.get_params()
    data = {"x", "y", "xa", "xb", "same", "anchor", "positive", "negative", *"abcd"}
    per_call = {"key", "sample_weight", "num_classes", "init", "callback", "groups"}
    if name == "RVMLClassifier":  # It takes only the closed form, to class points.
        per_call |= {"targets", "optimizer", "batch_size", "max_steps", "tol"}
    assert ours.keys() - {"random_state", "gamma", "preprocessor"} == arguments(estimator._function) - data - per_call
    assert all(ours[key] in (None, theirs[key].default) for key in theirs.keys() & ours.keys() - {"kernel"})


@pytest.mark.parametrize("name", TRANSFORMERS)
@pytest.mark.slow
def test_pipelines_clone_pickle_and_pandas(name):
    transformer = getattr(jaxml.sklearn, name)(random_state=0, **SMALL.get(name, {}))
    neighbours = KNeighborsClassifier(1, metric="precomputed" if isinstance(transformer, LocalSCML) else "euclidean")
    frame, (x_test, y_test) = pd.DataFrame(X, columns=list("abcdef")), blobs(d=6, seed=1)
    pipeline = pickle.loads(pickle.dumps(clone(make_pipeline(transformer, neighbours)).fit(frame, Y)))
    assert pipeline.score(pd.DataFrame(x_test, columns=frame.columns), y_test) > (
        0.6 if name in ("KernelPCA", "RCA", "LSML", "SDML", "ITML") else 0.8
    )
    output = pipeline[0].set_output(transform="pandas").transform(frame)
    assert output.columns[0] == f"{name.lower()}0"
    assert list(pipeline[0].feature_names_in_) == list("abcdef")


def test_grid_search_over_kernels_by_name():
    grid = {"rvml__kernel": [None, "rbf"], "rvml__gamma": [1e4]}
    search = GridSearchCV(make_pipeline(RVML(lam=0.01), KNeighborsClassifier(1)), grid, cv=2, error_score="raise").fit(
        X, Y
    )
    assert search.best_params_["rvml__kernel"] is None
    assert np.ptp(search.cv_results_["mean_test_score"]) > 0.3


def test_metric_learns_methods_agree_with_the_function():
    x = X.astype(float)
    estimator, z = RVML(lam=0.01).fit(x, Y), np.asarray(rvml.fit(X, Y, lam=0.01).metric(X))
    pairs, expected = np.stack([x[:-1], x[1:]], axis=1), np.diagonal(cdist(z, z), 1)
    assert not jax.config.jax_enable_x64
    assert estimator.transform(x).dtype == np.float64
    assert_close(estimator.transform(x), z)
    assert_close(estimator.metric_(x), z)
    assert_close(-estimator.pair_score(pairs), expected)
    assert_close(estimator.get_metric()(x[0], x[1]), expected[0])
    assert_close(estimator.get_metric()(x[:1], x[1:2], squared=True), expected[0] ** 2)
    assert_close((x - x.mean(axis=0)) @ estimator.components_.T, z)
    assert_close(estimator.get_mahalanobis_matrix(), estimator.components_.T @ estimator.components_)
    assert not hasattr(RVML(lam=0.01, kernel="rbf").fit(X, Y), "components_")


def test_pair_classifier():
    xa, xb, same = random_pairs(X, Y, 160)
    pairs, y = np.stack([xa, xb], axis=1), 2 * same - 1
    assert cross_val_score(PairClassifier(random_state=0), pairs, y, cv=2, scoring="roc_auc").min() > 0.9
    classifier = PairClassifier(random_state=0).fit(pairs[:80], y[:80])
    before = classifier.score(pairs[80:], y[80:])
    assert classifier.calibrate_threshold(pairs[80:], y[80:]).score(pairs[80:], y[80:]) >= before > 0.8
    assert np.all(classifier.calibrate_threshold(pairs, y, false_accept_rate=0).predict(pairs)[~same] == -1)
    strict = classifier.calibrate_threshold(pairs, y, "max_tnr", min_rate=0.9).predict(pairs)
    assert 0.9 <= np.mean(strict[same] == 1) < 0.9 + 1 / same.sum()
    assert np.mean(classifier.calibrate_threshold(pairs, y, "max_tpr", min_rate=0.9).predict(pairs)[~same] == -1) >= 0.9


@pytest.mark.parametrize("name", TUPLES)
def test_tuples_may_be_row_numbers(name):
    rows, kind = np.arange(60), getattr(jaxml.sklearn, name)
    mate, stranger = np.roll(rows, 3), np.roll(rows, 1)
    numbers = np.column_stack(
        {"SCMLTriplets": [rows, mate, stranger], "LSMLQuadruplets": [rows, mate, mate, stranger]}.get(
            name, [np.r_[rows, rows], np.r_[mate, stranger]]
        )
    )
    y = np.repeat([1, -1], 60) if numbers.shape[1] == 2 else None
    direct = kind(random_state=0).fit(X[numbers], y)
    assert direct.score(X[numbers], y) > {"SDMLPairs": 0.55, "RCAPairs": 0.55, "MMCPairs": 0.7}.get(name, 0.75)
    for preprocessor in (X, X.__getitem__):
        indexed = clone(kind(random_state=0, preprocessor=preprocessor)).fit(numbers, y)
        assert_close(indexed.decision_function(numbers), direct.decision_function(X[numbers]), 1e-6)
        assert_close(
            np.diagonal(cdist(indexed.transform(rows), direct.transform(X[mate]))),
            direct.pair_distance(X[numbers[:60, :2]]),
        )
    with pytest.raises(ValueError, match="from 0 to 59"):
        kind(preprocessor=X).fit(numbers + 1, y)


def test_an_estimator_with_an_optimizer_pickles():
    copy = pickle.loads(pickle.dumps(original := NCA(optimizer=optax.adam(0.05), random_state=0).fit(X, Y)))
    assert_close(copy.fit(X, Y).transform(X), original.transform(X), 1e-6)


def test_kernel_pca_with_no_kernel_is_pca():
    z = KernelPCA(kernel=None, standardize=False).fit_transform(X)
    assert_close(cdist(z, z), cdist(X, X), 1e-3)


def test_cross_validation_cuts_a_precomputed_kernel():
    def scores(estimator, rows):
        return cross_val_score(make_pipeline(estimator, KNeighborsClassifier(1)), rows, Y, cv=2, error_score="raise")

    expected = scores(RVML(kernel="rbf", gamma=0.01, standardize=False, lam=0.01), X)
    assert_close(scores(RVML(kernel="precomputed", lam=0.01), rbf_kernel(X, gamma=0.01)), expected)


def test_partial_fit_takes_new_classes_and_equals_one_fit():
    expected = RVML(lam=0.01).fit(X, Y).transform(X)
    grown = RVML(lam=0.01)
    for label in (2, 0, 1):
        grown = pickle.loads(pickle.dumps(grown.partial_fit(X[label == Y], Y[label == Y])))
    assert_close(grown.transform(X), expected)
    assert_close(RVML(lam=0.01).fit(X[Y < 2], Y[Y < 2]).partial_fit(X[Y == 2], Y[Y == 2]).transform(X), expected)
    assert not hasattr(RVML(lam=0.01, kernel="rbf"), "partial_fit")


@pytest.mark.parametrize("estimator", [RVML(lam=0.1, unlabeled=np.nan), jaxml.sklearn.LFDA(unlabeled=np.nan)])
def test_a_missing_label_may_mark_unlabeled_rows(estimator):
    found = clone(estimator).fit(X, np.where(np.arange(len(Y)) < 9, np.nan, Y)).get_mahalanobis_matrix()
    assert_close(found, clone(estimator).fit(X[9:], Y[9:]).get_mahalanobis_matrix(), 1e-4)


@pytest.mark.parametrize("options", [{"rank": 1}, {"intercept": True}])
def test_partial_fit_has_the_objective_of_fit(options):
    estimator = RVML(lam=0.1, **options)
    assert_close(clone(estimator).partial_fit(X, Y).result_.objective, estimator.fit(X, Y).result_.objective, 1e-4)
