"""Sample weights that are traced: a 0 leaves its row out of the value, and still has a derivative."""

import functools

import jax
import numpy as np
import pytest

from jaxml import kernels, rvml, virtual_points
from jaxml._space import bases, samples, tuples
from jaxml.baselines import kpca
from tests.helpers import KEY, assert_close, blobs, random_pairs

X, Y = blobs()
MASK = np.float32(np.arange(60) % 4 != 0)
WIDE = np.random.default_rng(1).standard_normal((60, 70))
slow = pytest.mark.slow


def fit(**options):
    return lambda x, weights: rvml.fit(x, Y, lam=0.01, key=KEY, sample_weight=weights, **options)


FITS = {
    "linear": fit(),
    "wide": fit(rank=2),
    "exact": fit(kernel=kernels.rbf),
    "exact_rank": fit(kernel=kernels.rbf, rank=1),
    "anchors": fit(kernel=kernels.rbf, anchors=20),
    "given_anchors": fit(kernel=kernels.rbf, anchors=X[:20]),
    "transport": fit(targets="transport"),
    "statistics": lambda x, weights: rvml.Statistics.of(x, y=Y, sample_weight=weights).fit(0.01),
    "kpca": lambda x, weights: kpca.fit(x, Y, rank=3, sample_weight=weights),
    "kpca_anchors": lambda x, weights: kpca.fit(x, Y, rank=3, anchors=X[:20], sample_weight=weights),
}


@pytest.mark.parametrize("name", [name if name == "linear" else pytest.param(name, marks=slow) for name in FITS])
def test_a_traced_mask_gives_the_eager_fit_however_wild_the_masked_rows(name):
    x = np.float32(WIDE) if name == "wide" else X
    expected, traced = FITS[name](x, MASK), jax.jit(FITS[name])
    for far in (0, 3, 100, 1e6, 1e30):
        found = traced(np.where(MASK[:, None] > 0, x, x + np.float32(far)), MASK)
        assert found.converged
        assert_close(found.metric.pairwise(x), expected.metric.pairwise(x), 2e-3)
        assert_close(found.metric.threshold, expected.metric.threshold, 2e-3)


@pytest.mark.parametrize(
    "name", [name if name == "linear" else pytest.param(name, marks=slow) for name in FITS if name != "anchors"]
)
def test_a_weight_of_zero_has_its_one_sided_derivative(x64, name):
    x, weights = WIDE if name == "wide" else X.astype(float), MASK * np.linspace(1, 2, 60)
    if name == "transport":  # Chosen landmarks would jump when a row joins.
        rule = functools.partial(virtual_points.transport, landmarks=np.eye(3, 5), tol=1e-12)
    learner = fit(targets=rule) if name == "transport" else FITS[name]

    def score(weights):
        found = learner(x, weights)
        return found.objective + (found.metric.distance(x[:8], x[8:16]) ** 2).sum()

    both = jax.jit(jax.value_and_grad(score))
    value, gradient = both(weights)
    for row in (0, 1):
        slope = (both(weights + 1e-5 * np.eye(60)[row])[0] - value) / 1e-5
        assert gradient[row] == pytest.approx(float(slope), rel=2e-3)


@pytest.mark.parametrize("counted", [10, 60])
def test_traced_weights_pick_the_same_sample(counted):
    weights = np.float32(np.arange(60)[::-1] < counted)
    index = np.asarray(jax.jit(lambda weights: samples.scattered(60, 16, weights))(weights))
    assert index[weights[index] > 0].tolist() == samples.scattered(60, 16, weights).tolist()


@slow
def test_traced_weights_of_pairs_draw_the_same_anchors():
    xa, xb, same = random_pairs(X, Y, 60)

    def anchors(weights):
        found = tuples.check({"xa": xa, "xb": xb}, same, weights, kernel=kernels.rbf, anchors=20, key=KEY)
        return bases.basis_of(bases.with_width(found.examples), 0.1).columns.anchors

    assert_close(jax.jit(anchors)(MASK), anchors(MASK))


@slow
def test_traced_labels_give_the_threshold_of_the_same_sample():
    x, y = blobs(400)

    def threshold(y):
        return rvml.fit(x, y, lam=0.01, num_classes=3).metric.threshold

    assert_close(jax.jit(threshold)(y), threshold(y))


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (300, {"lam": 0.01}),
        pytest.param(2100, {"kernel": kernels.rbf, "anchors": 20, "key": KEY}, marks=pytest.mark.slow),
    ],
)
def test_an_eager_gradient_works_past_the_sizes_of_the_samples(rows, options, x64):
    x, y = blobs(rows, dtype=np.float64)

    def objective(weights):
        return rvml.fit(x, y, sample_weight=weights, **options).objective

    ones, step = np.ones(rows), (y == 0) / 1000
    assert_close(jax.grad(objective)(ones) @ step, (objective(ones + step) - objective(ones - step)) / 2, 1e-3)
