"""The Cholesky factor of an exact kernel, beside the kernel itself."""

import functools

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist

from jaxml import kernels, learn
from jaxml._runtime.numerics import cholesky
from tests.helpers import assert_close, blobs

X = np.abs(blobs(150)[0])


@pytest.mark.parametrize("apart", [25, 1000])
def test_far_clusters_under_a_narrow_kernel_keep_their_accuracy(apart):
    x = np.float32(np.repeat(apart * np.eye(5), 30, axis=0) + 0.1 * X)
    u = np.asarray(learn.space(x, kernel=functools.partial(kernels.rbf, gamma=1.0), standardize=False).coordinates())
    assert_close(u @ u.T, np.exp(-cdist(x, x, "sqeuclidean")), 1e-3)


def test_large_matrices_are_factorised_in_panels(monkeypatch):
    monkeypatch.setattr("jaxml._runtime.numerics._LARGEST_FACTOR", 16)
    gram = np.exp(-0.1 * cdist(X, X, "sqeuclidean")) + 0.01 * np.eye(len(X))
    assert_close(jax.jit(lambda gram: cholesky(gram))(gram), np.linalg.cholesky(gram), 1e-3)
