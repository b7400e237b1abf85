"""A frame's columns are found by their names."""

import pickle

import jax
import numpy as np
import pandas as pd
import polars
import pyarrow
import pytest

import jaxml
from jaxml import Metric, adapt, evaluate, kernels, learn, maurer, rvml, virtual_points
from jaxml.baselines import itml, nca, scml
from jaxml.sklearn import RVML
from tests.helpers import KEY, assert_close, blobs
from tests.learners import FROM_LABELS, over

X, Y = blobs()
FRAME = pd.DataFrame(X, columns=list("abcde"))
TURNED = FRAME[list("cdeab")]
MATES, SAME = np.r_[3:33, 31:60, 0], np.arange(60) < 30


def fitted(x=FRAME, **options):
    return rvml.fit(x, Y, lam=0.01, **options).metric


@pytest.mark.slow
@over(FROM_LABELS)
def test_every_learners_metric_finds_its_columns_also_when_stored(name, tmp_path):
    metric = FROM_LABELS[name](FRAME, Y).metric
    jaxml.save(tmp_path / "metric", metric)
    for each in (metric, jaxml.load(tmp_path / "metric"), pickle.loads(pickle.dumps(metric))):
        assert_close(each.pairwise(TURNED), metric.pairwise(X), 1e-6)


@pytest.mark.parametrize("convert", [lambda frame: frame, polars.from_pandas, pyarrow.Table.from_pandas])
def test_frames_of_any_library_may_hold_further_columns(convert):
    assert_close(fitted(convert(FRAME))(convert(TURNED.assign(name="text"))), fitted(X)(X), 1e-6)


def test_one_row_numbered_columns_and_unnamed_ones():
    assert_close(fitted()(TURNED.iloc[3]), fitted()(X[3]), 1e-6)
    numbered = pd.DataFrame(X)
    for metric, rows in (
        (fitted(numbered), numbered[[4, 0, 1, 2, 3]]),
        (fitted(numbered), numbered.set_axis(range(1, 6), axis=1)),
        (fitted(numbered), FRAME),
        (fitted(), numbered),
        (fitted(X), FRAME),
    ):
        assert_close(metric(rows), fitted(X)(X), 1e-6)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: fitted()(FRAME.rename(columns={"b": "B"})), "x lacks the column 'b'"),
        (lambda: fitted()(FRAME.add_prefix("new ")), "x lacks the column 'a'"),
        (lambda: fitted()(pd.concat([FRAME, FRAME["a"]], axis=1)), "repeated"),
        (lambda: fitted().blend(fitted(TURNED), 0.5), "different orders"),
        (lambda: evaluate.knn_search(FRAME, FRAME.rename(columns={"b": "B"})), "z_test lacks the column 'b'"),
        (lambda: RVML(features=fitted()).fit(TURNED, Y), "same order"),
    ],
)
def test_columns_that_cannot_be_matched_are_refused(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_metrics_made_from_a_metric_keep_its_names():
    metric = fitted()
    for made in (
        metric.normalized(),
        metric.normalized().truncate(2),
        metric.truncate(2),
        metric.with_threshold(2.0),
        fitted(X).blend(metric, 0.5),
        Metric(metric, np.eye(3, dtype="f4")),
        fitted(X, features=metric),
        fitted(TURNED, features=metric),
        jax.jit(lambda lam: rvml.fit(FRAME, Y, lam=lam).metric)(0.1),
        learn.space(FRAME).metric(np.eye(5)),
        RVML(lam=0.1).fit(FRAME, Y).metric_,
    ):
        assert_close(made(TURNED), made(X), 1e-6)


def batches(second):
    return [(FRAME[:30], Y[:30]), (second[30:], Y[30:])]


CALLS = {
    "anchors": lambda other: fitted(kernel=kernels.rbf, anchors=other[:9])(X),
    "estimator's anchors": lambda other: RVML(kernel="rbf", lam=0.1, anchors=other[:9]).fit(FRAME, Y).transform(FRAME),
    "features": lambda other: fitted(other, features=fitted())(FRAME),
    "init": lambda other: nca.fit(FRAME, Y, key=KEY, init=fitted(other), max_steps=1, tol=0).metric.pairwise(X),
    "pairs": lambda other: itml.fit_pairs(FRAME, other.iloc[MATES], SAME).metric(other),
    "stream": lambda other: rvml.fit_stream(batches(other), num_classes=3, lam=0.1).metric(other),
    "resumed": lambda other: maurer.fit_stream(
        batches(other)[1:], state=maurer.fit_stream(batches(other), key=KEY).state
    ).metric(other),
    "update": lambda other: rvml.Statistics.of(FRAME, y=Y).update(other, y=Y).fit(0.1).metric(other),
    "merge": lambda other: rvml.Statistics.of(FRAME, y=Y).merge(rvml.Statistics.of(other, y=Y)).fit(0.1).metric(other),
    "coordinates": lambda other: learn.space(FRAME).coordinates(other),
    "bound": lambda other: rvml.pair_bound(rvml.fit(FRAME, Y, lam=0.1), other, Y).value,
    "risk": lambda other: maurer.risk_bound(maurer.fit(FRAME, Y, key=KEY), other, Y).value,
    "landmarks": lambda other: virtual_points.transport(FRAME / 15, Y, landmarks=other[:9] / 15).plan,
    "search": lambda other: evaluate.knn_search(FRAME, other, k=2)[0],
    "retrieval": lambda other: evaluate.retrieval_scores(FRAME, Y, other, Y).map_at_r,
    "ranking": lambda other: evaluate.ranking_scores(other, FRAME).mrr,
    "dissimilarity": lambda other: evaluate.knn_search(other, other, k=2, dissimilarity=fitted().pairwise)[0],
}
SLOW_CALLS = {
    "local": lambda other: evaluate.knn_search(
        other, k=2, dissimilarity=scml.fit_local(FRAME, Y, key=KEY, num_bases=12).metric.pairwise
    )[0],
    "maurer.search": lambda other: maurer.search(
        FRAME, other.iloc[MATES], SAME, key=KEY, kernels=[None], margins=[1.0], lams=[0.01]
    ).metric(other),
    "adapt": lambda other: adapt.fit(FRAME, Y, key=KEY, new_classes=0, linear=True).metric(other),
} | {
    f"adapt {sides}": lambda other, sides=sides: adapt.fit_pairs(
        other, FRAME.iloc[np.r_[3:60, :3]], key=KEY, sides=sides, linear=True
    ).metric.pairwise(other, other)
    for sides in ("shared", "queries", "both")
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The input is kept", "ignore:The pairs share")
@pytest.mark.parametrize("name", [*CALLS, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_CALLS)])
def test_a_second_frame_is_matched_to_the_first(name):
    call = (CALLS | SLOW_CALLS)[name]
    assert_close(call(TURNED), call(FRAME), 2e-3)


def test_the_two_sides_of_a_join_go_by_position():
    left, right = FRAME.add_suffix("_x"), FRAME.iloc[MATES].add_suffix("_y")
    metric = itml.fit_pairs(left, right, SAME).metric
    assert_close(metric.distance(left, right), itml.fit_pairs(X, X[MATES], SAME).metric.distance(X, X[MATES]), 1e-6)
