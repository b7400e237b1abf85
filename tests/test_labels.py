"""Marks for a missing label, and large ids, are read as they were meant or are refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars
import pyarrow
import pytest

from jaxml import Status, adapt, evaluate, learn, losses, maurer, rvml
from jaxml.baselines import rca
from jaxml.sklearn import RVML
from tests.helpers import KEY, assert_close, blobs
from tests.learners import FROM_LABELS, over

X, Y = blobs()
KNOWN = np.arange(60) < 24
FEW = np.where(KNOWN, Y, -1)
NULLS = pyarrow.Table.from_pandas(pd.DataFrame({"y": pd.Categorical.from_codes(FEW, ["ant", "bee", "cod"])}))


def marked(names, mark):
    labels = np.array(names)[Y]
    labels[~KNOWN] = mark
    return labels


def with_nulls(ids):
    return [int(label) if known else None for label, known in zip(ids, KNOWN, strict=True)]


MARKED = {
    "text": (marked(["ant", "bee", "cod"], -1), -1),
    "letters": (marked(["a", "b", "c"], -1), -1),
    "float mark": (marked(["ants", "bees", "cods"], -1.0), -1),
    "bytes": (marked([b"ant", b"bee", b"cod"], -1), -1),
    "objects": (pd.Series(marked(["ant", "bee", "cod"], -1)), -1),
    "list": (marked(["ant", "bee", "cod"], -1).tolist(), -1),
    "nan as text": (marked(["ant", "bee", "cod"], np.nan), np.nan),
    "arrow column": (NULLS["y"], np.nan),
    "arrow table": (NULLS, np.nan),
    "arrow ids": (pyarrow.array(with_nulls(2**60 + Y)), np.nan),
    "polars ids": (polars.Series(with_nulls(2**60 + Y)), np.nan),
}


@pytest.mark.parametrize("name", MARKED)
def test_a_mark_is_found_whatever_the_labels_type_made_of_it(name):
    y, mark = MARKED[name]
    space = learn.space(X, y, unlabeled=mark)
    np.testing.assert_array_equal(space.codes, Y[KNOWN])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: learn.space(X, NULLS["y"]), "missing label at row 24"),
        (lambda: RVML().fit(X, NULLS["y"]), "missing label at row 24"),
        (lambda: learn.space(X, FEW.astype(np.uint8), unlabeled=-1), "pass unlabeled=255"),
        (lambda: learn.space(X, np.float32(2**24 + Y)), "cannot tell one id"),
        (lambda: evaluate.knn_accuracy(X, np.float16(2048 + Y)), "cannot tell one id"),
        (lambda: rvml.cross_validate(X, Y, key=KEY, groups=np.float32(2**24 + np.arange(60))), "groups has"),
    ],
)
def test_labels_that_cannot_be_known_are_refused(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


@over([name for name in FROM_LABELS if name != "mlkr"], quick=FROM_LABELS)
def test_every_learner_refuses_a_lone_minus_one(name):
    with pytest.raises(ValueError, match="pass unlabeled=-1"):
        FROM_LABELS[name](X, FEW)


@pytest.mark.parametrize(
    "call",
    [
        lambda: adapt.fit(X, FEW, key=KEY),
        lambda: maurer.search(X, FEW, key=KEY),
        lambda: rvml.Statistics.of(X, y=FEW),
        lambda: RVML().fit(X, FEW),
        lambda: rvml.fit_stream([(X[:24], Y[:24]), (X[24:], FEW[24:])], num_classes=4, lam=0.1),
        lambda: learn.space(X, np.where(KNOWN, 1 + Y, -1.0)),
        lambda: learn.space(X, np.minimum(FEW, 1)),
        lambda: learn.space(X, MARKED["text"][0]),
    ],
)
def test_a_lone_minus_one_is_refused_in_other_calls_and_forms(call):
    with pytest.raises(ValueError, match="pass unlabeled=-1"):
        call()


def test_minus_one_is_a_class_where_it_cannot_be_a_mark():
    for y in (2 * (Y > 0) - 1, Y - 1, np.arange(60) % 5 - 2, (Y - 1).astype(str), np.minimum(FEW, 0)):
        assert learn.space(X, y).num_classes == len(set(y))
    assert learn.space(X, FEW, sample_weight=KNOWN).codes.max() == 3
    assert rvml.cross_validate(X, FEW, key=KEY, unlabeled=np.nan).metric.weights.shape[1] == 4
    assert RVML(lam=0.1, unlabeled=-2).fit(X, FEW).statistics_.classes == (-1, 0, 1, 2)


def test_a_traced_lone_minus_one_is_bad_input():
    status = jax.jit(lambda y: rca.fit(X, y).status)
    assert [status(y) for y in (FEW, Y - 1, Y)] == [Status.BAD_INPUT, Status.CONVERGED, Status.CONVERGED]


def predicted(ids, unknown):
    gallery, probes = np.float32([[0], [3]]), np.float32([[0.1], [2.9], [9]])
    return jax.jit(lambda ids: evaluate.knn_predict(gallery, ids, probes, threshold=1.0, unknown=unknown))(ids).tolist()


def test_traced_ids_come_back_unchanged_or_the_unknown_is_refused():
    ids = [20_000_001, 20_000_003]
    assert predicted(np.int32(ids), -1.0) == [*ids, -1]
    assert predicted(np.uint8([7, 255]), -1) == [7, 255, -1]
    np.testing.assert_array_equal(predicted(np.int16([7, 9]), np.nan), [7, 9, np.nan])
    for given, unknown in ((np.int32(ids), np.nan), (np.uint32([1, 2**31 + 1]), -1), (np.int32(ids), 2**40)):
        with pytest.raises(ValueError, match="unknown="):
            predicted(given, unknown)


def test_traced_ids_keep_their_64_bits(x64):
    ids = 1 + 2**32 * Y
    assert predicted(ids[:2], -1) == [1, 2**32 + 1, -1]
    assert predicted(np.int32([20_000_001, 20_000_003]), np.nan)[:2] == [20_000_001, 20_000_003]
    assert jax.jit(evaluate.pair_auc)(X, ids) == pytest.approx(evaluate.pair_auc(X, Y))
    assert_close(jax.jit(lambda y: rca.fit(X, y).metric(X))(ids), rca.fit(X, Y).metric(X), 1e-3)
    assert jax.jit(lambda y: rvml.fit(X, y, lam=0.1, num_classes=3).status)(Y + 2**32) == Status.BAD_INPUT


def test_ids_beside_traced_ones_are_not_rounded_or_cut():
    ids = 20_000_001 + Y
    expected = evaluate.knn_accuracy(X[:30], Y[:30], X[30:], Y[30:])
    score = jax.jit(lambda train: evaluate.knn_accuracy(X[:30], train, X[30:], np.float64(ids[30:])))
    assert score(ids[:30]) == pytest.approx(expected)
    with pytest.raises(ValueError, match="y_test has labels that int32"):
        jax.jit(lambda train: evaluate.knn_accuracy(X[:30], train, X[30:], 2**32 + Y[30:]))(Y[:30])
    for function in (evaluate.knn_accuracy, losses.all_pairs_loss):
        assert jnp.isnan(jax.jit(function)(X, np.float32(ids)))
