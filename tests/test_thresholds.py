"""Default thresholds, beside their definition on pairs and on real refits."""

import functools

import jax
import numpy as np
import optax
import pytest
from scipy.spatial.distance import pdist

from jaxml import adapt, evaluate, kernels, rvml
from jaxml.baselines import itml, lsml, mmc, rca, scml, sdml
from tests.helpers import KEY, blobs, random_pairs

X, Y = blobs(dtype=np.float64)
RBF = {"kernel": functools.partial(kernels.rbf, gamma=0.02), "standardize": False}


def rms(values, weights=None):
    return np.average(np.square(values), weights=weights) ** 0.5


def midway(z, y, weights):
    far, same, both = pdist(z), pdist(y[:, None]) == 0, np.outer(weights, weights)[np.triu_indices(len(y), 1)]
    return (rms(far[same], both[same]) + rms(far[~same], both[~same])) / 2


@pytest.mark.parametrize("module", [itml, mmc, rca, sdml])
def test_a_classic_takes_its_threshold_from_its_pairs(module):
    (a, b, same), weights = random_pairs(X, Y), 1.0 + np.arange(80) % 3
    metric = module.fit_pairs(a, b, same, sample_weight=weights).metric
    far = np.asarray(metric.distance(a, b))
    assert metric.threshold == pytest.approx(
        (rms(far[same], weights[same]) + rms(far[~same], weights[~same])) / 2, 1e-4
    )


def test_triplets_quadruplets_and_same_pairs_alone_give_thresholds():
    mates, strangers = np.roll(X, 3, axis=0), np.roll(X, 1, axis=0)
    for fit in (
        scml.fit_triplets(X, mates, strangers, key=KEY, num_bases=12),
        lsml.fit_quadruplets(X, mates, X, strangers),
    ):
        expected = (rms(fit.metric.distance(X, mates)) + rms(fit.metric.distance(X, strangers))) / 2
        assert fit.metric.threshold == pytest.approx(expected, rel=1e-4)
    metric = rca.fit_pairs(X, mates, np.ones(60, bool)).metric
    assert metric.threshold == pytest.approx((rms(metric.distance(X, mates)) + rms(pdist(metric(X)))) / 2, rel=0.01)


def test_rare_matches_among_many_pairs_are_not_missed():
    rows = np.arange(6000) % 60
    same = np.arange(6000) >= 5980
    a, b = X[rows], X[(rows + np.where(same, 3, 1)) % 60]
    far = np.asarray((metric := sdml.fit_pairs(a, b, same).metric).distance(a, b))
    assert metric.threshold == pytest.approx((rms(far[same]) + rms(far[~same])) / 2, rel=0.03)


def by_refits(gram, y, weights, ridge, sources, intercept):
    """Each row's embedding by the kernel ridge fit to the rows of other sources."""
    v, z = np.eye(3)[y], []
    for row, source in enumerate(sources):
        rest = sources != source
        system = gram[rest][:, rest] + np.diag(ridge / weights[rest])
        if intercept:
            system = np.block([[system, np.ones((rest.sum(), 1))], [np.ones((1, rest.sum())), 0]])
        solved = np.linalg.solve(system, np.pad(v[rest], ((0, int(intercept)), (0, 0))))
        z.append(np.pad(gram[row, rest], (0, int(intercept)), constant_values=1) @ solved)
    return np.array(z)


@pytest.mark.parametrize("copies", [0, 20])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("form", ["exact", "intercept", "anchors", "descent", "wide"])
def test_rvml_takes_its_threshold_from_rows_left_out(form, weighted, copies, x64):
    sources = np.r_[: 60 - copies, :copies]
    x, y = (blobs(d=100, dtype=np.float64)[0] if form == "wide" else X)[sources], Y[sources]
    weights = (1.0 + weighted * (np.arange(60) % 3)) / (1 + weighted)
    options = {"intercept": {"intercept": True}, "anchors": {"anchors": X}, "descent": {"optimizer": optax.lbfgs()}}
    options = options.get(form, {}) | RBF | ({"kernel": None} if form == "wide" else {})
    gram = x @ x.T if form == "wide" else np.asarray(RBF["kernel"](x, x))
    z = by_refits(gram, y, weights, 0.06, sources, form in ("intercept", "wide"))
    metric = rvml.fit(x, y, lam=1e-3, sample_weight=weights if weighted else None, **options).metric
    assert metric.threshold == pytest.approx(midway(z, y, weights), rel=0.02 if form == "anchors" else 1e-5)
    assert copies or abs(midway(metric(x), y, weights) / metric.threshold - 1) > 0.03


def classes_in_noise(n, classes=20):
    random, y = np.random.default_rng(0), np.arange(n) % classes
    return np.float32(0.55 * random.normal(size=(classes, 64))[y] + random.normal(size=(n, 64))), y


def shortfall(metric, x, y):
    """The balanced accuracy that the best threshold gains on these rows."""
    curve = evaluate.roc_curve(z := metric(x), y)
    return (
        (curve.true_accept_rate - curve.false_accept_rate).max() / 2
        - 0.5
        + evaluate.pair_risk(z, y, threshold=metric.threshold)
    )


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"rank": 8}, {"anchors": 60}, {"anchors": 300}, {"anchors": 1000}], ids=str)
def test_same_holds_on_new_rows(options):
    x, y = classes_in_noise(1000)
    fit = functools.partial(rvml.fit, kernel=kernels.rbf, lam=1e-5, key=KEY, num_classes=20, **options)
    metric = fit(x[:400], y[:400]).metric
    assert shortfall(metric, x[400:], y[400:]) < 0.03
    assert jax.jit(fit)(x[:400], y[:400]).metric.threshold == pytest.approx(float(metric.threshold), rel=0.01)


def test_a_huge_lam_or_a_wild_row_does_not_spoil_the_threshold():
    x = np.float32(X)
    metric = rvml.fit(x, Y, lam=1e5, **RBF).metric
    assert metric.threshold == pytest.approx(midway(metric(x), Y, np.ones(60)), rel=0.1)
    x = blobs(d=100)[0]
    tame = rvml.fit(x, Y, lam=1e-3, standardize=False).metric
    x[0] *= 1e3
    with pytest.warns(RuntimeWarning, match="Wild"):
        assert rvml.fit(x, Y, lam=1e-3, standardize=False).metric.threshold < 1.5 * tame.threshold


@pytest.mark.slow
def test_adapt_takes_its_threshold_from_held_out_rows():
    x, y = classes_in_noise(1000)
    fit = adapt.fit(x[:400], y[:400], key=KEY, new_classes=0)
    assert "rvml" in fit.choice or "maurer" in fit.choice
    assert shortfall(fit.metric, x[400:], y[400:]) < 0.03
