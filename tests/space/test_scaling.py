"""What `standardize="auto"` divides each column by."""

import jax
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits

import jaxml
from jaxml import evaluate, kernels, learn, rvml
from jaxml.sklearn import RVML
from tests.helpers import assert_close, assert_same_distances

Y = np.arange(200) % 4


def by_the_rule(x):
    """The divisors, as docs/inputs.md states them."""
    deviations, spans = x.std(axis=0), np.ptp(x, axis=0)
    varies, rare = deviations > 0, deviations < spans / 8
    own, ordered = 3 * np.where(varies, deviations, 1), np.sort(spans[varies])
    low, high = ordered[len(ordered) // 4], ordered[9 * len(ordered) // 10]
    if varies.sum() < 32 or (high > 4 * low and rare[varies].mean() < 0.5):
        return own
    odd = (spans > 30 * high) | (varies & ~rare & ((spans > 4 * high) | (spans < low / 10)))
    return np.where(odd, own, 3 * np.sqrt(np.mean(deviations[varies & ~odd] ** 2)))


def words(columns=48, seed=0):
    """Counts, from common words to rare ones."""
    random = np.random.default_rng(seed)
    return np.float64(random.poisson(np.geomspace(0.6, 0.03, columns) * (1 + (np.arange(columns) % 4 == Y[:, None]))))


def with_others(x):
    """Beside a length, a small share, and a word that never occurs."""
    random = np.random.default_rng(1)
    return np.c_[x, random.lognormal(6, 1, 200), 1e-3 * random.random(200), np.zeros(200)]


SETS = {
    "words": words(),
    "words beside other columns": with_others(words()),
    "31 words": words(31),
    "32 words": words(32),
    "31 words and constants": np.c_[words(31), np.ones((200, 4))],
    "mixed units": np.random.default_rng(0).normal(size=(200, 40)) * np.geomspace(1e-3, 1e3, 40),
}


def divisors(metric):
    return 1 / np.asarray(metric.features.stages[-1].scale)


@pytest.mark.slow
@pytest.mark.parametrize("name", SETS)
def test_the_divisors_follow_the_rule(name):
    x = SETS[name]
    np.testing.assert_allclose(divisors(rvml.fit(x, Y, lam=0.1).metric), by_the_rule(x), rtol=1e-4)
    assert_close(learn.space(x).coordinates(), (x - x.mean(axis=0)) / by_the_rule(x))
    papers = divisors(rvml.fit(x, Y, lam=0.1, standardize=True).metric)
    np.testing.assert_allclose(papers, 3 * np.where(x.std(axis=0) > 0, x.std(axis=0), 1), rtol=1e-4)


def test_the_sets_lie_on_both_sides_of_the_rule():
    shared = [name for name, x in SETS.items() if by_the_rule(x)[0] == by_the_rule(x)[1]]
    assert shared == ["words", "words beside other columns", "32 words"]
    assert len(set(by_the_rule(SETS["words beside other columns"]))) == 3


@given(cuts=st.sets(st.integers(1, 199), max_size=3), offset=st.sampled_from([0, 1e9]))
def test_streams_and_merged_statistics_scale_as_one_fit_does(cuts, offset, tmp_path_factory):
    x = with_others(words())
    batches = list(zip(np.split(x + offset, sorted(cuts)), np.split(Y, sorted(cuts)), strict=True))
    jaxml.save(
        path := tmp_path_factory.mktemp("statistics") / "first", rvml.Statistics.of(batches[0][0], y=batches[0][1])
    )
    total = jaxml.load(path)
    for rows, labels in batches[1:]:
        total = total.update(rows, y=labels)
    for fit in (total.fit(0.1), rvml.fit_stream(batches, num_classes=4, lam=0.1)):
        np.testing.assert_allclose(divisors(fit.metric), by_the_rule(x), rtol=1e-3)


@pytest.mark.slow
def test_sparse_traced_and_partial_fits_scale_alike():
    x = np.float32(with_others(words()))
    expected, wild, counted = rvml.fit(x, Y, lam=0.1).metric(x), np.r_[x, 1e3 * x[:8]], np.arange(208) < 200

    def masked(rows, weights):
        return rvml.fit(rows, np.r_[Y, Y[:8]], lam=0.1, sample_weight=weights, solver=solver).metric(x)

    for rows, solver in ((wild, "auto"), (scipy.sparse.csr_array(wild), "cg")):  # noqa: B007
        assert_same_distances(masked(rows, counted), expected, 2e-3)
        assert_same_distances(jax.jit(lambda weights, rows=rows: masked(rows, weights))(1.0 * counted), expected, 2e-3)
    estimator = RVML(lam=0.1).partial_fit(x[:90], Y[:90]).partial_fit(x[90:], Y[90:])
    assert_same_distances(estimator.transform(x), expected, 2e-3)


def test_blocks_and_shards_find_the_same_spans(monkeypatch):
    monkeypatch.setattr("jaxml._runtime.blocks._MAX_BLOCK_ROWS", 24)
    x = np.float32(with_others(words()))
    sharding = jax.NamedSharding(jax.make_mesh((4,), ("rows",)), jax.P("rows"))
    for rows in (x, jax.device_put(x, sharding)):
        np.testing.assert_allclose(divisors(rvml.fit(rows, Y, lam=0.1).metric), by_the_rule(x), rtol=1e-3)


def test_rarely_inked_pixels_are_not_magnified():
    x, y = load_digits(return_X_y=True)
    x = np.c_[x, 16 * (np.random.default_rng(0).random((len(x), 64)) < 0.02)]

    def accuracy(**options):
        metric = rvml.fit(x[:200], y[:200], kernel=kernels.rbf, lam=1e-3, **options).metric
        return evaluate.knn_accuracy(metric(x[:200]), y[:200], metric(x[200:]), y[200:])

    assert accuracy() > max(accuracy(standardize=False) - 0.01, accuracy(standardize=True) + 0.03)
