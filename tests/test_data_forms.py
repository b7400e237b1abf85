"""Rows and labels in another ordinary form give the plain array's result."""

import enum
import io
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars
import pyarrow
import pytest
import scipy.io
import scipy.sparse
from jax.experimental import sparse as jax_sparse

from jaxml import evaluate, kernels, losses, rvml, virtual_points
from jaxml._inputs import arrays, sparse
from jaxml.sklearn import RVML
from tests.helpers import assert_close, assert_same_distances, blobs

X, Y = blobs()
FLAGS = np.float32(np.random.default_rng(0).random((60, 150)) < 0.05)
Kind = enum.Enum("Kind", "ant bee cod")


def tensor(layout):
    return lambda x: getattr(pytest.importorskip("torch").tensor(x), layout)()


SPARSE = {
    "JAX's CSR": jax_sparse.CSR.fromdense,
    "JAX's CSC": jax_sparse.CSC.fromdense,
    "JAX's COO": jax_sparse.COO.fromdense,
    "booleans": lambda x: jax_sparse.BCOO.from_scipy_sparse(scipy.sparse.coo_array(x > 0)),
    "bfloat16": lambda x: jax_sparse.BCOO.fromdense(jnp.asarray(x, jnp.bfloat16)),
    "torch's COO": tensor("to_sparse"),
    "torch's CSR": tensor("to_sparse_csr"),
    "frame": lambda x: pd.DataFrame(x).astype(pd.SparseDtype(np.float32, 0)),
    "mixed frame": lambda x: pd.DataFrame(x).astype(pd.SparseDtype(int, 0)).astype({0: pd.SparseDtype(bool, False)}),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", SPARSE)
def test_sparse_forms_are_read_as_dense_rows_or_stay_sparse(form, monkeypatch):
    x, expected = SPARSE[form](FLAGS), rvml.fit(FLAGS, Y, lam=0.01).metric(FLAGS)
    np.testing.assert_array_equal(arrays.rows(x), FLAGS)
    monkeypatch.setattr(sparse, "_SMALL", 0)
    monkeypatch.delattr(arrays, "_dense")
    assert_close(rvml.fit(x, Y, lam=0.01).metric(x), expected, 2e-3)


def test_jaxs_other_formats_may_be_traced():
    metric = rvml.fit(FLAGS, Y, lam=0.01).metric
    assert_close(jax.jit(lambda x: metric(x))(jax_sparse.CSC.fromdense(FLAGS)), metric(FLAGS))


def test_a_sparse_frame_is_matched_by_name_and_one_that_leaves_out_another_value_is_dense():
    frame = SPARSE["frame"](FLAGS).add_prefix("word ")
    metric = rvml.fit(frame, Y, lam=0.01, solver="cg").metric
    assert_close(metric(frame.iloc[:, ::-1]), metric(FLAGS))
    assert_close(metric(frame.sparse.to_dense().astype(pd.SparseDtype(np.float32, 1))), metric(FLAGS))


@pytest.mark.slow
def test_the_estimator_keeps_sparse_rows_apart_that_differ_only_in_their_small_columns():
    x = scipy.sparse.csr_array(np.c_[FLAGS, np.float32(1.7e9 + 86400 * (np.arange(60) % 2))])[np.r_[:60, :5]]
    y, options = Y[np.r_[:60, :5]], {"lam": 1.0, "standardize": True, "solver": "cg"}
    assert len(sparse.distinct_rows(sparse.rows(x))[0]) == 60
    assert_close(RVML(**options).fit(x, y).transform(x), rvml.fit(x, y, **options).metric(x), 2e-3)


VECTORS = {
    "pandas": lambda: pd.DataFrame({"vector": list(X)}),
    "beside numbers": lambda: pd.DataFrame({"first": X[:, 0], "rest": list(X[:, 1:])}),
    "polars": lambda: polars.DataFrame({"vector": X.tolist()}),
    "arrow": lambda: pyarrow.table({"vector": X.tolist()}),
}


@pytest.mark.parametrize("form", VECTORS)
def test_a_frames_column_of_vectors_is_stacked(form):
    x, expected = VECTORS[form](), rvml.fit(X, Y, lam=0.1).metric(X)
    assert_close(rvml.fit(x, Y, lam=0.1).metric(x), expected)
    assert_close(RVML(lam=0.1).fit(x, Y).transform(x), expected)


def from_matlab(y):
    scipy.io.savemat(file := io.BytesIO(), {"y": y})
    return scipy.io.loadmat(file)["y"]


NAMES = np.array(["ant", "bee", "cod"], object)
LABELS = {
    "a column of cells": lambda: from_matlab(NAMES[Y, None]),
    "a row of cells": lambda: from_matlab(NAMES[Y]),
    "a row of numbers": lambda: from_matlab(Y),
    "no order": lambda: [list(Kind)[label] for label in Y],
    "a partial order": lambda: np.array([frozenset([label]) for label in Y]),
    "big-endian": lambda: Y.astype(">i4"),
}


@pytest.mark.parametrize("form", LABELS)
def test_labels_in_other_forms(form):
    y, expected = LABELS[form](), rvml.fit(X, Y, lam=0.1).metric(X)
    statistics = rvml.Statistics.of(X, y=y).update(X, y=y)
    assert_same_distances(pickle.loads(pickle.dumps(rvml.fit(X, y, lam=0.1, unlabeled=-1))).metric(X), expected)
    assert_same_distances(rvml.fit_stream([(X, y)], lam=0.1, num_classes=3).metric(X), expected)
    assert_same_distances(statistics.fit(0.1).metric(X), expected)
    assert_same_distances(RVML(lam=0.1).fit(X, y).transform(X), expected)
    assert evaluate.knn_accuracy(X, y) == evaluate.knn_accuracy(X, Y)
    assert evaluate.retrieval_scores(X, y, by_class=True).map_at_r == evaluate.retrieval_scores(X, Y).map_at_r
    assert losses.all_pairs_loss(X, y) == losses.all_pairs_loss(X, Y)
    np.testing.assert_array_equal(virtual_points.classes(y), np.eye(3)[Y])


def test_labels_with_no_order_come_back_and_are_matched_between_batches():
    y = np.array(LABELS["no order"]())
    assert evaluate.knn_predict(X, y, X[:3], threshold=1e-3).tolist() == list(Kind)
    merged = rvml.Statistics.of(X[:2], y=y[:2]).update(X[2:], y=y[2:])
    assert_same_distances(merged.fit(0.1).metric(X), rvml.fit(X, Y, lam=0.1).metric(X))


def test_one_row_of_flags_stays_flags():
    flags = np.eye(3, dtype=int)[Y]
    found = evaluate.retrieval_scores(X, flags, X[:1], flags[:1], by_class=True)
    assert found.by_class[0].map_at_r == evaluate.retrieval_scores(X, Y, X[:1], Y[:1]).map_at_r


def test_big_endian_rows():
    swapped = X.astype(">f4")
    assert_close(kernels.rbf(swapped, swapped), kernels.rbf(X, X))
    assert_close(losses.all_pairs_loss(swapped, Y), losses.all_pairs_loss(X, Y))
    assert_close(losses.triplet_loss(swapped, swapped[::-1], swapped), losses.triplet_loss(X, X[::-1], X))
    assert_close(losses.in_batch_softmax_loss(swapped, swapped), losses.in_batch_softmax_loss(X, X))
    assert_close(losses.prototype_loss(swapped, Y, swapped, Y), losses.prototype_loss(X, Y, X, Y))
    assert_close(rvml.fit(swapped, Y, lam=0.1).metric(swapped), rvml.fit(X, Y, lam=0.1).metric(X))


@pytest.mark.parametrize("none", [X[:0], []], ids=["array", "list"])
def test_no_queries_give_no_answers(none):
    metric = rvml.fit(X, Y, lam=0.1).metric
    assert metric(none).shape == (0, 3) and metric.pairwise(none, X).shape == (0, 60)
    assert metric.same(none, X[0]).shape == metric.distance(none, none).shape == (0,)
    assert [each.shape for each in evaluate.knn_search(X, none, k=2)] == [(0, 2)] * 2
    found = evaluate.knn_predict(X, NAMES[Y].astype(str), none, threshold=1.0, unknown="?")
    assert found.shape == (0,) and found.dtype.kind == "U"
    with pytest.raises(ValueError, match="k is 99"):
        evaluate.knn_search(X, none, k=99)
    with pytest.raises(ValueError, match="z_test is empty"):
        evaluate.knn_accuracy(X, Y, X[:0], Y[:0])
