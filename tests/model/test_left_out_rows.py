"""Nothing that a fit stores can give away a row that it left out."""

import jax
import numpy as np
import pytest
import scipy.sparse
from safetensors.numpy import load_file

import jaxml
from jaxml import kernels, maurer, rvml
from jaxml.baselines import kpca
from tests.helpers import KEY, assert_close, blobs

X, Y = blobs()
MASK = np.float32(np.arange(60) % 30 > 0)
RBF = {"kernel": kernels.rbf, "lam": 1e-3}
FITS = {
    "exact": lambda x, w: rvml.fit(x, Y, sample_weight=w, **RBF).metric,
    "unlabeled": lambda x, w: rvml.fit(x, jax.numpy.where(w > 0, Y, -1), unlabeled=-1, num_classes=3, **RBF).metric,
    "anchors": lambda x, w: rvml.fit(x, Y, sample_weight=w, anchors=60, key=KEY, **RBF).metric,
    "stream": lambda x, w: rvml.fit_stream([(x, Y, w)], num_classes=3, anchors=60, key=KEY, **RBF).metric,
    "sparse": lambda x, w: rvml.fit(scipy.sparse.csr_array(x), Y, sample_weight=w, lam=0.1, solver="cg").metric,
    "statistics": lambda x, w: rvml.Statistics.of(x, y=Y, sample_weight=w),
    "kpca": lambda x, w: kpca.fit(x, sample_weight=w, rank=3).metric,
    "maurer": lambda x, w: maurer.fit(x, Y, sample_weight=w, key=KEY, kernel=kernels.rbf, max_steps=2, tol=0).metric,
}


def assert_alike(first, second):
    for a, b in zip(first, second, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-3 * np.abs(a).max())


def moved(shift):
    return X + np.float32(shift * (1 - MASK))[:, None]


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "exact")) for name in FITS])
def test_the_result_of_a_traced_fit_does_not_depend_on_them(name):
    def fitted(x):
        found = jax.jit(lambda w: FITS[name](x, w))(MASK)
        # How a repeated anchor's weight is split is up to rounding, so weights are compared by what they do.
        return jax.tree.leaves(found if name == "statistics" else (found.features, found.threshold, found(X)))

    assert_alike(fitted(moved(0)), fitted(moved(0.05)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["exact", "kpca"])
def test_nor_does_the_file_of_a_fit_that_was_differentiated_in_its_weights(name, tmp_path):
    def saved(x):
        slope, metric = jax.grad(lambda w: ((metric := FITS[name](x, w))(X).var(), metric), has_aux=True)(MASK)
        assert slope[0] != 0
        jaxml.save(tmp_path / "metric", metric)
        assert_close(jaxml.load(tmp_path / "metric")(X), metric(X), 1e-5)
        return [each.copy() for _, each in sorted(load_file(tmp_path / "metric").items())]

    assert_alike(saved(moved(0)), saved(moved(3)))
