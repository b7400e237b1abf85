"""Leave-one-out embeddings against real refits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from jaxml import evaluate, kernels, rvml
from tests.helpers import KEY, assert_close, blobs

pytestmark = pytest.mark.usefixtures("x64")
X, Y = blobs(30, 4, dtype=np.float64)
WIDE = np.hstack([X, np.random.default_rng(0).normal(size=(30, 40))])
RBF = functools.partial(kernels.rbf, gamma=0.2)
SPACES = {
    "linear": (X, {}),
    "wide": (WIDE, {}),
    "rbf": (X, {"kernel": RBF}),
    "polynomial": (X, {"kernel": functools.partial(kernels.polynomial, gamma=0.3)}),
    "intercept": (X, {"kernel": RBF, "intercept": True}),
    "few anchors": (X, {"kernel": RBF, "anchors": X[:8]}),
    "few anchors, intercept": (X, {"kernel": RBF, "anchors": X[:8], "intercept": True}),
    "as many anchors as rows": (X, {"kernel": RBF, "anchors": X + 0.5}),
}


def by_refits(x, y, lam, groups, weights, **options):
    """Each group's rows, by a fit to the others that has the same ridge."""
    fit = functools.partial(rvml.fit, standardize=False, num_classes=3, **options)
    whole, found = fit(x, y, lam=lam, sample_weight=weights).metric, np.zeros((len(x), 3))
    for group in np.unique(groups):
        out = groups == group
        metric = fit(
            x[~out], y[~out], lam=lam / (1 - weights[out].sum() / weights.sum()), sample_weight=weights[~out]
        ).metric
        found[out] = metric(x[out])
        if options.get("intercept"):
            found[out] += np.average(whole(x), 0, weights) - np.average(metric(x[~out]), 0, weights[~out])
    return found


def closed_form(x, y, lam, groups, weights, **options):
    fit = rvml.fit(x, y, lam=lam, standardize=False, sample_weight=weights, **options)
    return rvml.leave_one_out(fit, x, y, groups=groups, sample_weight=weights)


@pytest.mark.parametrize("name", ["linear", "rbf"])
def test_each_row_is_embedded_as_by_a_refit_without_it(name):
    x, options = SPACES[name]
    expected = by_refits(x, Y, 1e-3, np.arange(30), np.ones(30), **options)
    assert_close(closed_form(x, Y, 1e-3, None, None, **options), expected, 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("name", SPACES)
@settings(max_examples=2, deadline=None, derandomize=True)
@given(seed=st.integers(0, 99), count=st.sampled_from([4, 12]), exponent=st.integers(-4, 0))
def test_groups_of_weighted_rows_are_embedded_as_by_refits(name, seed, count, exponent):
    (x, options), random = SPACES[name], np.random.default_rng(seed)
    arguments = x, Y, 10.0**exponent, random.integers(count, size=30), random.uniform(0.2, 3, 30)
    assert_close(closed_form(*arguments, **options), by_refits(*arguments, **options), 1e-6)


@pytest.mark.slow
def test_groups_too_large_for_a_direct_solve_are_embedded_as_by_refits():
    (x, y), random = blobs(2400, 4, dtype=np.float64), np.random.default_rng(0)
    groups = random.integers(3, size=2400)
    arguments = x + groups[:, None], y, 1e-3, groups, random.uniform(0.2, 3, 2400)
    assert_close(closed_form(*arguments), by_refits(*arguments), 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("jitter", [0, 1e-3])
@pytest.mark.parametrize("name", ["linear", "wide", "rbf"])
def test_copies_are_left_out_together_also_under_jit(name, jitter):
    (x, options), sources = SPACES[name], np.r_[:30, :10, :5]
    x, y = x[sources] + jitter * np.random.default_rng(0).normal(size=(45, x.shape[1])), Y[sources]
    expected = by_refits(x, y, 1e-4, sources, np.ones(45), **options)
    found = functools.partial(closed_form, y=y, lam=1e-4, groups=None, weights=None, **options)
    assert_close(found(x), expected, 1e-6)
    assert_close(jax.jit(found)(x), expected, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"kernel": RBF}, {"kernel": RBF, "anchors": X[:8]}])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_rank_keeps_its_directions(options, rank):
    full, low = (rvml.fit(X, Y, lam=1e-2, intercept=True, rank=each, **options) for each in (None, rank))
    directions = np.linalg.lstsq(full.metric(X), low.metric(X), rcond=1e-8)[0]
    assert_close(rvml.leave_one_out(low, X, Y), rvml.leave_one_out(full, X, Y) @ directions, 1e-6)


@pytest.mark.slow
def test_other_forms_of_one_fit_give_the_same_embeddings():
    options = {"lam": 1e-2, "standardize": False}
    expected = rvml.leave_one_out(rvml.fit(X, Y, kernel=RBF, **options), X, Y)
    gram, names = np.exp(-0.2 * cdist(X, X) ** 2), np.array(list("abc"))[Y]
    frame, order = pd.DataFrame(X, columns=list("pqrs")), np.random.default_rng(0).permutation(30)
    for fit, x, y in [
        (rvml.fit(gram, Y, kernel="precomputed", **options), gram, Y),
        (rvml.fit(X, Y, kernel=lambda a, b: RBF(a, b), **options), X, Y),
        (rvml.fit(frame, names, kernel=RBF, **options), frame[list("srqp")], names),
        (rvml.fit(X + 1e9, Y, kernel=RBF, **options), X + 1e9, Y),
        (rvml.fit(X / 2, Y, kernel=RBF, features=lambda rows: 2 * rows, **options), X / 2, Y),
        (rvml.fit(X[order], Y[order], kernel=RBF, **options), X, Y),
        (rvml.fit(X, targets=np.eye(3)[Y], kernel=RBF, intercept=False, **options), X, None),
        (rvml.fit(X, Y, kernel=RBF, optimizer=optax.lbfgs(), tol=1e-12, **options), X, Y),
    ]:
        assert_close(rvml.leave_one_out(fit, x, y, groups=np.arange(30)), expected, 1e-4)


@pytest.mark.slow
def test_sparse_rows_beside_a_large_column_give_the_dense_embeddings():
    x = scipy.sparse.random_array((90, 50_000), density=2e-3, rng=0).tolil()
    x[:, 0], y = 1e5 * np.random.default_rng(0).uniform(size=(90, 1)), np.arange(90) % 3
    fit = functools.partial(rvml.fit, y=y, lam=0.1, standardize=False)
    used, narrow = x.toarray()[:, x.sum(axis=0) > 0], x.tocsr().astype(np.float32)
    expected = rvml.leave_one_out(fit(used), used, y)
    assert_close(rvml.leave_one_out(fit(narrow), narrow, y), expected, 5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["linear", "wide", "rbf"])
def test_rows_that_the_fit_left_out_keep_their_embeddings(name):
    (x, options), marked = SPACES[name], np.where(np.arange(30) % 7 == 0, -1, Y)
    kept = marked >= 0
    fit = rvml.fit(x[kept], Y[kept], lam=1e-2, **options)
    expected = np.array(fit.metric(x))
    expected[kept] = rvml.leave_one_out(fit, x[kept], Y[kept])

    def masked(weights):
        return rvml.leave_one_out(
            rvml.fit(x, Y, lam=1e-2, sample_weight=weights, **options), x, Y, sample_weight=weights
        )

    assert_close(rvml.leave_one_out(fit, x, marked, unlabeled=-1), expected, 1e-7)
    assert_close(jax.jit(masked)(1.0 * kept), expected, 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("anchors", [None, X[:8]])
def test_the_gradient_in_a_width_and_an_encoder_equals_finite_differences(anchors):
    @jax.jit
    def loss(at):
        kernel, encoder = functools.partial(kernels.rbf, gamma=at[0]), lambda rows: jnp.tanh(at[1] * rows)
        fit = rvml.fit(X, Y, kernel=kernel, features=encoder, anchors=anchors, lam=1e-3)
        return jnp.mean((rvml.leave_one_out(fit, X, Y, groups=np.arange(30) // 2) - np.eye(3)[Y]) ** 2)

    at = np.array([0.5, 0.3])
    assert_close(jax.grad(loss)(at), [(loss(at + h) - loss(at - h)) / 2e-5 for h in 1e-5 * np.eye(2)], 1e-5)


@pytest.mark.slow
def test_noise_labels_on_repeated_rows_are_not_recovered():
    random = np.random.default_rng(0)
    x, y = np.float32(random.normal(size=(150, 10))).repeat(2, axis=0), random.integers(3, size=150).repeat(2)
    fit = rvml.fit(x, y, kernel=kernels.rbf, lam=1e-6)
    assert np.mean(rvml.leave_one_out(fit, x, y).argmax(axis=1) == y) < 0.45
    assert evaluate.knn_accuracy(fit.metric(x), y, rvml.leave_one_out(fit, x, y, groups=np.arange(300)), y) > 0.95


def test_data_that_the_fit_was_not_given_is_refused():
    fit = rvml.fit(X, Y, lam=1e-3, standardize=False)
    for x, y, options in [(X[::-1] ** 2, Y, {}), (X, Y[::-1] // 2, {}), (X, Y, {"sample_weight": 9.0**Y})]:
        with pytest.raises(ValueError, match="does not match the fit"):
            rvml.leave_one_out(fit, x, y, **options)
    with pytest.raises(ValueError, match="never saw"):
        rvml.leave_one_out(fit, X, Y + 5)
    with pytest.raises(ValueError, match="1 group"):
        rvml.leave_one_out(fit, X, Y, groups=np.zeros(30))
    with pytest.raises(ValueError, match="features"):
        rvml.leave_one_out(fit, X[:, :2], Y)
    with pytest.raises(ValueError, match="groups cannot be traced"):
        jax.eval_shape(lambda groups: rvml.leave_one_out(fit, X, Y, groups=groups), Y)
    with pytest.raises(TypeError, match="whole result"):
        rvml.leave_one_out(fit.metric, X, Y)


@pytest.mark.slow
def test_under_jit_other_data_gives_nan():
    fit = rvml.fit(X, Y, lam=1e-3, kernel=RBF, anchors=8, key=KEY)
    assert np.isnan(jax.jit(lambda x: rvml.leave_one_out(fit, x, Y))(X[::-1] ** 2)).all()


@pytest.mark.slow
@pytest.mark.parametrize("anchors", [None, 8])
def test_a_gram_matrix_gives_what_its_kernel_does_when_rows_are_dropped(anchors):
    shared = {"sample_weight": np.arange(30) % 4}
    options = {"lam": 1e-2, "anchors": anchors, "key": KEY, "standardize": False} | shared
    found, expected = (
        rvml.leave_one_out(rvml.fit(x, Y, kernel=kernel, **options), x, Y, groups=np.arange(30), **shared)
        for x, kernel in ((np.exp(-0.2 * cdist(X, X) ** 2), "precomputed"), (X, RBF))
    )
    assert_close(found, expected, 1e-7)
