import inspect
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

import jaxml.sklearn
from jaxml import rvml
from jaxml.sklearn import RVML, LocalSCML, PairClassifier
from tests.helpers import assert_close, blobs, random_pairs

X, Y = blobs(d=6)
SMALL = {"SCML": {"num_bases": 12}, "LocalSCML": {"num_bases": 12}, "GBLMNN": {"num_trees": 3}}


@pytest.mark.parametrize("name", jaxml.sklearn.__all__)
def test_arguments_and_defaults_are_the_functions(name):
    estimator = getattr(jaxml.sklearn, name)()
    theirs, ours = inspect.signature(estimator._function).parameters, estimator.get_params()
    data = {"x", "y", "xa", "xb", "same", "key", "sample_weight", "num_classes", "init", "callback"}
    assert ours.keys() - {"random_state", "gamma"} == theirs.keys() - data
    assert all(ours[key] in (None, theirs[key].default) for key in theirs.keys() - data - {"kernel"})


@pytest.mark.parametrize("name", [name for name in jaxml.sklearn.__all__ if name != "PairClassifier"])
def test_pipelines_clone_pickle_and_pandas(name):
    transformer = getattr(jaxml.sklearn, name)(random_state=0, **SMALL.get(name, {}))
    neighbours = KNeighborsClassifier(1, metric="precomputed" if isinstance(transformer, LocalSCML) else "euclidean")
    frame, (x_test, y_test) = pd.DataFrame(X, columns=list("abcdef")), blobs(d=6, seed=1)
    pipeline = pickle.loads(pickle.dumps(clone(make_pipeline(transformer, neighbours)).fit(frame, Y)))
    assert pipeline.score(pd.DataFrame(x_test, columns=frame.columns), y_test) > (0.6 if name == "KernelPCA" else 0.85)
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
