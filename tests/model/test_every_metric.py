"""Every method of `Metric`, on every kind of metric that a learner returns, against its own embeddings."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist

import jaxml
from jaxml import Metric, adapt, kernels, maurer, rvml
from jaxml.baselines import gblmnn, kpca
from tests.helpers import KEY, assert_close, blobs
from tests.released.samples import MATCHES
from tests.released.test_released import HERE

X, Y = blobs()
ONE_SIDED = {
    "linear": lambda: rvml.fit(X, Y, lam=0.1),
    "shifted": lambda: rvml.fit(X.astype(float) + 100, Y, lam=0.1),
    "kernel": lambda: rvml.fit(X, Y, lam=0.1, kernel=kernels.rbf),
    "anchored": lambda: rvml.fit(X, Y, lam=0.1, kernel=kernels.rbf, anchors=30, key=KEY),
    "encoder": lambda: rvml.fit(X, Y, lam=0.1, features=jnp.tanh),
    "stacked": lambda: rvml.fit(X, Y, lam=0.1, features=kpca.fit(X, rank=5).metric),
    "sparse": lambda: rvml.fit(csr_array(X), Y, lam=0.1, solver="cg"),
    "propagated": lambda: rvml.fit(X, np.where(np.arange(60) < 9, Y, -1), lam=0.1, targets="propagate", unlabeled=-1),
    "descent": lambda: maurer.fit(X, Y, key=KEY),
    "centred kernel": lambda: kpca.fit(X, rank=5),
    "forest": lambda: gblmnn.fit(X, Y, key=KEY, num_trees=3),
    "unit length": lambda: adapt.fit_pairs(X, X * np.float32([1, 1, -1, -1, 1]), key=KEY),
}
TWO_SIDED = {
    "two maps": lambda: adapt.fit_pairs(*MATCHES, key=KEY, sides="both", linear=True),
    "two widths": lambda: adapt.fit_pairs(MATCHES[0], np.tile(MATCHES[1], 2), key=KEY, sides="both"),
    "query map": lambda: adapt.fit_pairs(*MATCHES, key=KEY, sides="queries"),
    "hubs": lambda: pickle.loads((HERE / "953e0a7" / "adapt_hubs.pickle").read_bytes()),
}
LINEAR = {"linear", "sparse", "propagated", "shifted", "descent", "two maps", "query map"}
SLOW = {"anchored", "sparse", "propagated", "stacked", "forest", "two widths"}
over_kinds = pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.slow] * (kind in SLOW)) for kind in ONE_SIDED | TWO_SIDED]
)


@functools.cache
def made(kind):
    """The metric, some queries and documents, and their embeddings."""
    metric, random = (ONE_SIDED | TWO_SIDED)[kind]().metric, np.random.default_rng(1)
    a, b = (
        random.normal(size=(6, *side.input_shape)) + 100 * (kind == "shifted") for side in (metric, metric.documents)
    )
    return metric, a, b, np.float64(metric(a)), np.float64(metric.documents(b))


def unit(z):
    return z / np.linalg.norm(z, axis=1, keepdims=True)


def test_no_method_is_left_out():
    tested = {
        "affine",
        "blend",
        "distance",
        "documents",
        "kernel",
        "linear",
        "matrix",
        "normalized",
        "pairwise",
        "same",
    }
    tested |= {"spectrum", "truncate", "with_threshold", "threshold", "input_shape"}
    assert {name for name in dir(Metric) if not name.startswith("_")} == tested


@pytest.mark.slow
@over_kinds
def test_methods_of_two_arguments(kind):
    metric, a, b, za, zb = made(kind)
    table = cdist(za, zb)
    assert (metric.documents is metric) == (kind in ONE_SIDED)
    assert_close(metric.pairwise(a, b), table)
    assert_close(metric.distance(a, b), table.diagonal())
    assert_close(metric.kernel(a, b), za @ zb.T)
    strict = metric.with_threshold(np.median(table.diagonal()))
    np.testing.assert_array_equal(strict.same(a, b), table.diagonal() < np.median(table.diagonal()))
    assert strict.documents.threshold == strict.threshold
    if a.shape == b.shape:
        assert_close(metric.pairwise(a), cdist(za, metric.documents(a)))


@pytest.mark.slow
@over_kinds
def test_metrics_made_from_a_metric(kind, tmp_path):
    metric, a, b, za, zb = made(kind)
    on_sphere, mixing = cdist(unit(za), unit(zb)), np.float32(np.cos(np.arange(2 * za.shape[1])).reshape(-1, 2))
    blend = metric.blend(metric.normalized(), 0.25)
    assert_close(metric.normalized().pairwise(a, b), on_sphere)
    assert_close(blend.pairwise(a, b), np.sqrt(0.75 * cdist(za, zb) ** 2 + 0.25 * on_sphere**2))
    assert_close(Metric(metric, mixing).pairwise(a, b), cdist(za @ mixing, zb @ mixing))
    if a.shape == b.shape:
        plain = Metric.linear(np.eye(a.shape[1], dtype=np.float32))
        assert_close(plain.blend(metric, 0.5).pairwise(a, b), np.hypot(cdist(a, b), cdist(za, zb)) / 2**0.5)
    jaxml.save(tmp_path / "file", blend)
    loaded = jaxml.load(tmp_path / "file", features=[jnp.tanh] * 2 * (kind == "encoder"))
    assert_close(jax.jit(Metric.pairwise)(loaded, a, b), blend.pairwise(a, b), 1e-3)


@over_kinds
def test_the_operator_is_given_or_refused(kind):
    metric, a, b, za, zb = made(kind)
    if kind in LINEAR:
        for side, rows, z in ((metric, a, za), (metric.documents, b, zb)):
            assert_close(rows @ side.affine()[0] + side.affine()[1], z)
    else:
        with pytest.raises(ValueError, match="needs a linear metric"):
            metric.affine()
    if kind in TWO_SIDED:
        uses = metric.matrix, metric.spectrum, lambda: metric.truncate(1), lambda: rvml.fit(a, Y[:6], features=metric)
        for use in (*uses, lambda: maurer.fit(a, Y[:6], key=KEY, init=metric)):
            with pytest.raises(ValueError, match="documents"):
                use()
        return
    assert_close(metric.truncate(za.shape[1]).pairwise(a, b), cdist(za, zb), 1e-3)
    assert (np.diff(metric.spectrum().singular_values) <= 0).all()
    if kind in LINEAR:
        assert_close(np.einsum("ij,jk,ik->i", a - b, metric.matrix(), a - b), cdist(za, zb).diagonal() ** 2)
