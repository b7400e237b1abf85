"""Saying "unknown"."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.neighbors import RadiusNeighborsClassifier

from jaxml import evaluate

GALLERY, PROBES = np.float32(np.random.default_rng(0).normal(size=(2, 30, 3)))
Y = np.arange(30) % 4


def nearest_settles_ties(distances):
    return np.fromiter((1 + 0.5 ** (2 + each.argsort().argsort()) for each in distances), object)


@pytest.mark.parametrize("k", [1, 30])
def test_equals_a_vote_within_the_radius_eagerly_and_traced(k):
    table = cdist(PROBES, GALLERY)
    expected = np.where(table.min(axis=1) < 0.9, Y[table.argmin(axis=1)], -1)
    if k == 30:
        with pytest.warns(UserWarning, match="Outlier label"):
            peer = RadiusNeighborsClassifier(0.9, weights=nearest_settles_ties, outlier_label=-1)
            expected = peer.fit(GALLERY, Y).predict(PROBES)
    assert 0 < np.mean(expected == -1) < 1

    def predict(y, probes, threshold):
        return evaluate.knn_predict(GALLERY, y, probes, k, threshold=threshold)

    unsigned = np.uint8(Y)
    for found in (
        predict(unsigned, PROBES, 0.9),
        jax.jit(predict)(unsigned, PROBES, 0.9),
        jax.jit(lambda threshold: predict(unsigned, PROBES, threshold))(0.9),
        jax.vmap(lambda probes: predict(Y, probes, 0.9))(PROBES[None])[0],
        evaluate.knn_predict(1e-20 * GALLERY, Y, 1e-20 * PROBES, k, threshold=0.9e-20),
    ):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("y", "unknown"),
    [
        (["a", "b"], "stranger"),
        (["a", "b"], -1),
        ([1, 2], "?"),
        ([1, 2], None),
        ([2**60 + 1, 2], 0.5),
        ([True, False], -1),
    ],
)
def test_labels_of_any_kind_come_back_unchanged(y, unknown):
    found = evaluate.knn_predict([[0.0], [5.0]], y, [[0.0], [5.5], [6.0]], threshold=1, unknown=unknown)
    assert found.tolist() == [*y, unknown]


def test_masks_dissimilarities_and_nan_as_the_mark():
    options = {
        "dissimilarity": lambda a, b: -a @ b.T,
        "threshold": -0.5,
        "train_mask": [True, False],
        "unknown": np.nan,
    }
    for compile in (lambda function: function, jax.jit):
        found = compile(lambda z: evaluate.knn_predict(jnp.eye(2), [7, 8], z, **options))(jnp.eye(2))
        np.testing.assert_array_equal(found, [7, np.nan])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"threshold": 1, "unknown": 0}, "also a label"),
        ({"threshold": -1}, "a distance"),
        ({"threshold": [1, 2]}, "one number"),
    ],
)
def test_refusals(options, cause):
    with pytest.raises(ValueError, match=cause):
        evaluate.knn_predict(GALLERY, Y, PROBES, **options)


def test_a_rate_needs_three_false_accepts(recwarn):
    pairs = {"distances": np.arange(301.0), "same": np.arange(301) == 0}
    evaluate.calibrate_threshold(**pairs, false_accept_rate=0.01)
    assert not recwarn
    with pytest.warns(RuntimeWarning, match="too few different pairs"):
        evaluate.calibrate_threshold(**pairs, false_accept_rate=0.009)
