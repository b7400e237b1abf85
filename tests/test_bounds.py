"""The papers' bounds, against their formulas and against held-out risk."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from jaxml import evaluate, kernels, maurer, rvml
from tests.helpers import KEY, blobs

seeds = st.integers(0, 2**20)


def in_the_unit_ball(n, seed):
    x, y = blobs(n, seed=seed)
    return x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 8), y


def pair_risk(z, y, constants):
    squares = cdist(z, z, "sqeuclidean")
    excess = np.where(y[:, None] == y, squares - constants["same_margin"], constants["different_margin"] - squares)
    return np.maximum(excess, 0).mean()


def test_consistency_bound_equals_its_formula():
    x, y = in_the_unit_ball(60, 0)
    fit = rvml.fit(x, y, lam=0.5, kernel=kernels.rbf)
    bound, growth = rvml.consistency_bound(fit, x, y, delta=0.1), (1 + 0.5**-0.5) ** 2
    risk = np.sum((np.asarray(fit.metric(x)) - np.eye(3)[y]) ** 2) / 60
    assert bound.value == pytest.approx(risk + 8 * growth / 30 + 33 * growth * np.sqrt(np.log(10) / 120), rel=1e-5)
    assert bound.vacuous and not bound.violated
    assert "x_norm" in rvml.consistency_bound(fit, x, y, x_norm=0.5).violated[0]


def test_consistency_bound_follows_the_norms():
    x, y = in_the_unit_ball(60, 0)
    fit, growth = rvml.fit(x, y, lam=0.25), (1 + 3 / 0.5) ** 2
    terms = rvml.consistency_bound(fit, x, y, x_norm=3.0, v_norm=5.0).terms
    assert terms["stability"] == pytest.approx(8 * 25 * 9 * growth / 15)
    assert terms["confidence"] == pytest.approx((16 * 9 / 0.25 + 1) * 25 * growth * np.sqrt(np.log(20) / 120))


def test_a_fit_remembers_which_label_is_which():
    x, y = in_the_unit_ball(60, 0)
    names = np.array(["c", "a", "b"])[y]
    fits = (
        rvml.fit(x, names, lam=0.1),
        rvml.fit_stream(zip(x[:, None], names[:, None], strict=True), num_classes=3, lam=0.1),
    )
    for rows in (slice(None), y < 2):
        whole, streamed = (rvml.consistency_bound(fit, x[rows], names[rows]).terms["empirical_risk"] for fit in fits)
        assert streamed == pytest.approx(whole, rel=1e-4)
    with pytest.raises(ValueError, match="label 0, which the fit never saw"):
        rvml.consistency_bound(fits[1], x, y)


@given(seed=seeds, size=st.floats(0, 10), spread=st.floats(0, 1))
def test_pair_risk_is_at_most_8_r_for_any_map(seed, size, spread):
    random, (x, y) = np.random.default_rng(seed), blobs(seed=seed)
    v = np.eye(3)[y] + spread * random.standard_normal((60, 3))
    fit = rvml.fit(x, targets=v, lam=1e-3)
    weights = fit.metric.weights + np.float32(size) * random.standard_normal((5, 3), np.float32)
    fit = dataclasses.replace(fit, metric=dataclasses.replace(fit.metric, weights=weights))
    bound, squares, z = rvml.pair_bound(fit, x, y), cdist(v, v, "sqeuclidean"), np.asarray(fit.metric(x))
    assert bound.constants["same_margin"] == pytest.approx(2 * squares[y[:, None] == y].max(), rel=1e-4, abs=1e-6)
    assert bound.constants["different_margin"] == pytest.approx(squares[y[:, None] != y].min() / 2, rel=1e-3)
    assert bound.constants["pair_risk"] == pytest.approx(pair_risk(z, y, bound.constants), rel=1e-3)
    assert (
        bound.constants["pair_risk"]
        <= 8 * np.sum((z - v) ** 2) / 60
        == pytest.approx(bound.terms["empirical_risk"], rel=1e-4)
    )


def independent_pairs(m, seed):
    random = np.random.default_rng(seed)
    y = random.integers(2, size=(2, m))
    x = np.stack([0.9 * y, np.zeros((2, m))], axis=-1) + random.uniform(0, 0.05, (2, m, 2))
    return x[0], x[1], y[0] == y[1]


@pytest.mark.slow
@settings(max_examples=3)
@given(seed=seeds)
def test_maurer_bound_equals_its_formula_and_holds_where_it_is_not_vacuous(seed):
    (xa, xb, same), test = independent_pairs(4000, seed), independent_pairs(4000, seed + 1)
    fit = maurer.fit_pairs(xa, xb, same, key=KEY, lam=1.0, standardize=False, rescale=False)
    bound, norm = maurer.risk_bound(fit, xa, xb, same), np.linalg.norm(fit.metric.matrix())
    hinge = np.maximum(0, 1 - (2 * same - 1) * (1 - np.asarray(fit.metric.distance(xa, xb)) ** 2)).mean()
    assert bound.value == pytest.approx(hinge + (8 * norm + np.sqrt(np.log(2 * norm / 0.05))) / np.sqrt(4000), rel=1e-4)
    assert not bound.vacuous and not bound.violated
    assert evaluate.pair_risk(distances=fit.metric.distance(*test[:2]), same=test[2]) <= bound.value


@pytest.mark.parametrize(("form", "a", "b"), [("talk", 8, 1), ("paper", 4, 0.5)])
def test_each_form_of_maurers_bound_divides_by_the_smaller_margin(form, a, b):
    data = independent_pairs(4000, 0)
    fit = maurer.fit_pairs(*data, key=KEY, lam=1.0, margin=(0.5, 0.25), standardize=False, rescale=False)
    terms, norm = maurer.risk_bound(fit, *data, form=form).terms, np.linalg.norm(fit.metric.matrix())
    assert terms["complexity"] == pytest.approx(a * norm / 0.25 / np.sqrt(4000), rel=1e-4)
    assert terms["confidence"] == pytest.approx(np.sqrt(b * np.log(2 * norm / 0.05) / 4000), rel=1e-4)


def test_maurer_bound_names_each_broken_assumption():
    x, y = blobs()
    bound = maurer.risk_bound(maurer.fit(x, y, key=KEY, standardize=False, rescale=False), x, y)
    assert [any(word in text for text in bound.violated) for word in ("independent", "diameter", "below 1")] == [
        True
    ] * 3
