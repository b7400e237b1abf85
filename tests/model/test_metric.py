import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist

from jaxml import Metric, evaluate, kernels, rvml
from tests.helpers import assert_close, assert_same_distances, blobs, paper_gamma, standardized

X, Y = blobs()
LINEAR = functools.cache(lambda: rvml.fit(X, Y, lam=0.01).metric)
KERNEL = functools.cache(lambda: rvml.fit(X, Y, lam=0.01, kernel=kernels.rbf).metric)


def test_every_view_of_a_linear_metric_agrees():
    metric = LINEAR()
    z = np.asarray(metric(X))
    assert_close(metric.pairwise(X), cdist(z, z))
    assert_close(metric.pairwise(X), cdist(X, X, "mahalanobis", VI=np.asarray(metric.matrix())), 1e-3)
    assert_close(metric.distance(X[0], X), cdist(z[:1], z)[0])
    assert_close(metric.kernel(X), z @ z.T)
    assert_close(jax.vmap(metric)(X), z)
    np.testing.assert_array_equal(metric.with_threshold(0.3).same(X[0], X), cdist(z[:1], z)[0] < 0.3)
    assert evaluate.pair_risk(z, Y, threshold=metric.threshold) < 0.1


def test_gradient_of_the_squared_distance_is_2_m_delta():
    gradient = jax.grad(lambda a: LINEAR().distance(a, X[1]) ** 2)(X[0])
    assert_close(gradient, 2 * np.asarray(LINEAR().matrix()) @ (X[0] - X[1]))


def test_a_metric_is_a_feature_map():
    outer = np.float32([[1, 2], [0, 1], [3, 0]])
    composed = Metric(LINEAR(), outer)
    assert_close(composed(X), np.asarray(LINEAR()(X)) @ outer)
    assert_close(composed.pairwise(X), cdist(X, X, "mahalanobis", VI=np.asarray(composed.matrix())), 1e-3)
    stacked = rvml.fit(X, Y, lam=0.01, features=KERNEL()).metric
    assert_close(stacked(X), rvml.fit(KERNEL()(X), Y, lam=0.01).metric(KERNEL()(X)), 1e-3)


def test_an_encoder_sees_images_in_their_shape():
    images = np.random.default_rng(0).random((60, 4, 5), np.float32)
    metric = rvml.fit(images, Y, lam=0.01, features=lambda batch: jnp.max(batch, axis=1)).metric
    assert_close(metric(images), rvml.fit(images.max(axis=1), Y, lam=0.01).metric(images.max(axis=1)))
    assert_close(metric(images[0]), metric(images.reshape(60, 20))[0])
    with pytest.raises(ValueError, match=r"\(5, 4\).*\(4, 5\)"):
        metric(images.transpose(0, 2, 1))


def test_spectrum_of_a_linear_metric_is_its_svd():
    values, spectrum = np.linalg.svd(LINEAR().weights, compute_uv=False), LINEAR().spectrum()
    assert_close(spectrum.singular_values, values)
    norms = [spectrum.trace_norm, spectrum.frobenius_norm, spectrum.spectral_norm]
    assert_close(norms, [values.sum(), np.linalg.norm(values), values[0]])
    assert spectrum.essential_rank == 2  # Three centred class points span a plane.
    assert_same_distances(LINEAR().truncate(2)(X), LINEAR()(X))


def test_spectrum_and_truncation_of_a_kernel_metric_are_in_the_kernels_space():
    scaled = standardized(X.astype(float))
    values, vectors = np.linalg.eigh(np.exp(-paper_gamma(scaled) * cdist(scaled, scaled, "sqeuclidean")))
    features = vectors * np.sqrt(values)
    left, singular, _ = np.linalg.svd(features.T @ np.asarray(KERNEL().weights), full_matrices=False)
    assert_close(KERNEL().spectrum().singular_values, singular, 1e-3)
    assert_same_distances(KERNEL().truncate(1)(X), features @ left[:, :1] * singular[0], 1e-3)
    with pytest.raises(ValueError, match="only 3 dimensions"):
        KERNEL().truncate(4)


def test_blocks_on_the_host_and_on_the_device_agree(monkeypatch):
    monkeypatch.setattr("jaxml._runtime.blocks._MAX_BLOCK_ROWS", 16)
    x, y = blobs(53)
    expected = standardized(x) @ np.linalg.solve(
        standardized(x).T @ standardized(x) + 53 * np.eye(5), standardized(x).T @ np.eye(3)[y]
    )
    for rows in (x, jnp.asarray(x)):
        assert_close(rvml.fit(rows, y, lam=1.0).metric(rows), expected)


def test_normalized_and_blended_metrics_equal_their_formulas():
    cosines = cdist(KERNEL()(X), KERNEL()(X), "cosine")
    assert_close(KERNEL().normalized().pairwise(X) ** 2, 2 * cosines)
    blend = LINEAR().blend(KERNEL().normalized(), 0.25)
    assert_close(blend.pairwise(X) ** 2, 0.75 * LINEAR().pairwise(X) ** 2 + 0.5 * cosines)
    assert_close(jax.jit(lambda metric: metric(X))(blend), blend(X))
    assert_close(blend.threshold**2, 0.75 * LINEAR().threshold ** 2 + 0.25)
    with pytest.raises(ValueError, match="different inputs"):
        LINEAR().blend(Metric.linear(np.eye(2)), 0.5)
    with pytest.raises(ValueError, match="between 0 and 1"):
        LINEAR().blend(LINEAR(), 2)


def test_affine_gives_the_embedding_of_any_linear_metric_even_far_from_the_origin():
    x = X.astype(float) + 1e7
    first, second = rvml.fit(x, Y, lam=0.01).metric, rvml.fit(x[:30], Y[:30], lam=1.0).metric
    for metric in (first, first.blend(second, 0.3), Metric(first, np.array([[1.0], [-2.0], [0.5]]))):
        matrix, offset = metric.affine()
        assert_close(x @ matrix + offset, metric(x))
    for metric in (KERNEL(), first.normalized(), LINEAR().blend(KERNEL(), 0.5)):
        with pytest.raises(ValueError, match="needs a linear metric"):
            metric.affine()
