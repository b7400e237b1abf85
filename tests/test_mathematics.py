"""Distances, kernels, losses and regularisers."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.spatial.distance import cdist
from sklearn.metrics import pairwise
from sklearn.preprocessing import normalize

from jaxml import distances, kernels, losses, maurer, regularizers
from jaxml._runtime.host import principal_axes
from jaxml._runtime.numerics import lower_dot, outer_gram
from jaxml.baselines import lmnn, nca
from tests.helpers import assert_close, blobs, paper_gamma

A, B = np.abs(blobs(7)[0]), np.abs(blobs(9, seed=1)[0])
ROOTS = [np.sqrt(normalize(each, "l1")) for each in (A, B)]
matrices = arrays(np.float32, (7, 5), elements=st.integers(-800, 800).map(lambda value: value / 8))


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        (kernels.linear, pairwise.linear_kernel(A, B)),
        (
            functools.partial(kernels.polynomial, gamma=0.1, degree=2, coef0=3),
            pairwise.polynomial_kernel(A, B, 2, 0.1, 3),
        ),
        (functools.partial(kernels.rbf, gamma=0.03), pairwise.rbf_kernel(A, B, 0.03)),
        (kernels.rbf, pairwise.rbf_kernel(A, B, paper_gamma(B))),
        (kernels.laplacian, pairwise.laplacian_kernel(A, B, 1 / cdist(B, B, "cityblock").mean())),
        (kernels.normalized_rbf, pairwise.rbf_kernel(normalize(A), normalize(B), 4) / 2),
        (kernels.hellinger_rbf, pairwise.rbf_kernel(*ROOTS, paper_gamma(ROOTS[1]))),
    ],
)
def test_kernels_equal_scikit_learn(kernel, expected):
    assert_close(kernel(A, B), expected, 1e-5)


@pytest.mark.parametrize("name", kernels.__all__)
@given(x=matrices)
def test_gram_matrices_are_semidefinite_with_finite_gradients(name, x):
    gram, gradient = _gram_and_gradient(getattr(kernels, name), x)
    assert np.linalg.eigvalsh(np.asarray(gram, float)).min() >= -1e-5 * max(gram.max(), 1)
    assert np.isfinite(gradient).all()


@functools.partial(jax.jit, static_argnums=0)
def _gram_and_gradient(kernel, x):
    return kernel(x, x), jax.grad(lambda x: kernel(x, x).sum())(x)


class TestDistances(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_equal_scipy_far_from_the_origin(self):
        a, b = np.round(A) + 10_000, np.round(B) + 10_000
        for function, name in (
            (distances.squared_euclidean, "sqeuclidean"),
            (distances.euclidean, "euclidean"),
            (distances.manhattan, "cityblock"),
        ):
            assert_close(self.variant(function)(a, b), cdist(a, b, name), 1e-6)

    def test_integers_do_not_wrap_around(self):
        assert distances.squared_euclidean(np.uint8([[0]]), np.uint8([[200]])) == 40_000


@pytest.mark.parametrize("columns", [2, 5])
def test_the_hand_written_derivatives_of_distances_equal_those_of_differences(x64, columns):
    a, b = np.float64(A[:, :columns]), np.float64(B[:, :columns])

    def derivatives(squares):
        def value(rows):
            return jnp.sin(squares(rows[:7], rows[7:])).sum()

        return jax.jit(lambda rows: (jax.grad(value)(rows), jax.hessian(value)(rows)))(np.vstack([a, b]))

    plain = derivatives(lambda a, b: ((a[:, None] - b) ** 2).sum(axis=2))
    for found, expected in zip(derivatives(distances.squared_euclidean), plain, strict=True):
        assert_close(found, expected, 1e-10)


def test_panelled_products_equal_plain_ones():
    a = np.random.default_rng(0).standard_normal((777, 777), np.float32)
    assert_close(jax.jit(outer_gram)(a), a @ a.T, 1e-5)
    assert_close(jax.jit(lower_dot)(np.tril(a), a), np.tril(a) @ a, 1e-5)


@given(t=st.floats(-5, 5), margin=st.floats(0.1, 3), width=st.floats(0.01, 1))
def test_smooth_hinge_is_within_half_its_width_below_the_hinge(t, margin, width):
    hinge = max(0, 1 - t / margin)
    assert losses.hinge(t, margin) == pytest.approx(hinge, abs=1e-4)
    assert hinge - width / 2 - 1e-4 <= losses.smooth_hinge(t, margin, width) <= hinge + 1e-4


def test_all_pairs_loss_equals_a_loop():
    z, y = blobs(9)[0] / 8, np.array([0, 0, 0, 0, 1, 1, 1, 2, 3])
    same, different = [], []
    for i, j in zip(*np.triu_indices(9, 1), strict=True):
        square = np.sum((z[i] - z[j]) ** 2)
        (same if y[i] == y[j] else different).append(
            max(0, 1 - (1 - square) / 0.5) if y[i] == y[j] else max(0, 1 + (1 - square) / 2)
        )
    assert_close(losses.all_pairs_loss(z, y, margin=(0.5, 2.0)), (np.mean(same) + np.mean(different)) / 2)


@pytest.mark.parametrize("operator", [A, A.T])
def test_regularizers_and_gradients_equal_their_derivation(operator):
    gram = operator @ operator.T
    norm = np.linalg.norm(gram)
    for function, value, gradient in [
        (regularizers.gram_norm, norm, 2 * gram @ operator / norm),
        (regularizers.squared_gram_norm, norm**2, 4 * gram @ operator),
        (regularizers.trace, np.trace(gram), 2 * operator),
    ]:
        assert_close(function(operator), value)
        assert_close(jax.grad(function)(operator), gradient)
        assert not jax.grad(function)(jnp.zeros_like(operator)).any()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_is_summed_in_float32(dtype):
    z, y = jnp.asarray(40 * blobs(512)[0], dtype), np.arange(512) % 8
    for function in (
        lambda z: losses.all_pairs_loss(z, y),
        lambda z: nca.objective(z / 64, y),
        lambda z: losses.squared(z).sum(),
        regularizers.squared_gram_norm,
        regularizers.trace,
        lambda z: kernels.linear(z, z),
        lambda z: kernels.rbf(z, z),
        lambda z: distances.euclidean(z, z),
        lambda z: maurer.objective(jnp.eye(5, dtype=z.dtype), (z, y)),
    ):
        assert_close(function(z), function(z.astype(jnp.float32)), 1e-5)


def test_every_pure_function_takes_every_form_of_labels():
    z, y = blobs(9)
    neighbors = (np.arange(9)[:, None] + 3) % 9
    for function in (
        losses.all_pairs_loss,
        nca.objective,
        lambda z, y: lmnn.objective(z, y, neighbors),
        lambda z, y: maurer.objective(np.eye(5, dtype=np.float32), (z, y)),
    ):
        for form in (y[:, None], jnp.asarray(y)[:, None], y * 2**32 + 1, np.array(list("abc"))[y], y + 2.0**40):
            assert_close(function(z / 9, form), function(z / 9, y), 1e-6)


def test_one_column_of_huge_variance_leaves_the_gaussian_exact():
    x = blobs()[0]
    x[:, 0] = np.repeat(1e4 * x[:20, 0], 3)
    assert_close(kernels.rbf(x, x, 0.01), np.exp(-0.01 * cdist(x, x, "sqeuclidean")), 1e-5)


def test_a_vector_gamma_gives_each_column_its_width():
    gamma = np.float32([0.1, 0.02, 0, 0.003, 0.05])
    assert_close(kernels.rbf(A, B, gamma), np.exp(-cdist(A, B, "sqeuclidean", w=gamma)), 1e-5)
    assert_close(kernels.laplacian(A, B, gamma), np.exp(-cdist(A, B, "cityblock", w=gamma)), 1e-5)
    assert_close(kernels.polynomial(A, B, gamma), (A * gamma @ B.T + 1) ** 3, 1e-5)
    with pytest.raises(ValueError, match="gamma has 2 entries but the rows have 5"):
        kernels.rbf(A, B, gamma[:2])


@pytest.mark.parametrize("name", sorted(set(kernels.__all__) - {"linear"}))
def test_a_column_whose_gamma_is_zero_has_its_derivative(x64, name):
    gamma, a, b = np.array([0.1, 0.02, 0, 0.003, 0]), np.float64(A), np.float64(B)
    total = jax.jit(jax.value_and_grad(lambda gamma: getattr(kernels, name)(a, b, gamma).sum()))
    value, gradient = total(gamma)
    np.testing.assert_allclose(gradient, [(total(gamma + 1e-8 * e)[0] - value) / 1e-8 for e in np.eye(5)], rtol=1e-4)


def test_an_array_of_two_margins_means_same_and_different():
    (z, y), margins = blobs(9), jnp.array([0.5, 2.0])
    assert_close(losses.all_pairs_loss(z / 8, y, margins), losses.all_pairs_loss(z / 8, y, (0.5, 2.0)))
    assert_close(losses.pair_loss(np.full(3, 0.75), np.array([1, 0, 1]), margins), [0.5, 1.125, 0.5])
    with pytest.raises(ValueError, match="two for"):
        losses.all_pairs_loss(z, y, (1.0, 2.0, 3.0))


@pytest.mark.parametrize("count", [2, 3])
def test_an_array_as_long_as_the_pairs_gives_each_its_margin(count):
    margins = np.float32([0.5, 2.0, 1.0])[:count]
    assert_close(losses.pair_loss(np.full(count, 0.75), np.ones(count), margins), 1 - 0.25 / margins)


@pytest.mark.slow
def test_triplet_and_contrastive_losses_equal_loops():
    (z, y), others = blobs(9), blobs(12, seed=1)[0]
    hinges = [
        max(0, np.linalg.norm(a - p) - np.linalg.norm(a - n) + 2)
        for a, p, n in zip(z, others, others[3:], strict=False)
    ]
    assert_close(losses.triplet_loss(z, others[:9], others[3:], 2.0), np.mean(hinges))
    odds = np.exp((1 - cdist(z, others, "cosine")) / 0.2)
    for allowed in (None, np.tri(9, 12, -2, dtype=bool)):
        counted = odds if allowed is None else odds * (allowed | np.eye(9, 12, dtype=bool))
        assert_close(
            losses.in_batch_softmax_loss(z, others, 0.2, allowed), -np.log(odds.diagonal() / counted.sum(axis=1)).mean()
        )
    y[0], odds = 7, np.exp((1 - cdist(z, z, "cosine")) / 0.2) * (1 - np.eye(9))
    costs = [
        -np.mean([np.log(odds[i, j] / odds[i].sum()) for j in range(9) if j != i and y[j] == y[i]]) for i in range(1, 9)
    ]
    assert_close(losses.supervised_contrastive_loss(z, y, 0.2), np.mean(costs))
    assert np.isfinite(
        jax.grad(lambda z: losses.supervised_contrastive_loss(z, y) + losses.triplet_loss(z, z, z))(0 * z)
    ).all()


@pytest.mark.parametrize("shape", [(770, 800), (800, 770)])
def test_a_few_principal_axes_of_many_equal_the_svds(shape, monkeypatch):
    monkeypatch.delattr("numpy.linalg.eigh")  # Only the solver for a few eigenvectors may run.
    rows = np.random.default_rng(0).normal(size=shape)
    (values, axes), (_, singular, right) = principal_axes(rows, 5), np.linalg.svd(rows)
    np.testing.assert_allclose(values, singular[:5] ** 2)
    np.testing.assert_allclose(np.abs(right[:5] @ axes), np.eye(5), atol=1e-8)
