"""Unscaled columns of very different sizes get the ridge solution, and a λ that suits the small ones."""

import jax
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxml import Status, evaluate, rvml
from tests.helpers import KEY, assert_close, assert_same_distances

ROWS = 60
Y = np.arange(2 * ROWS) % 3
SPARSE, DENSE = {"solver": "cg", "standardize": False}, {"standardize": False}


def words(columns, seed=0):
    """Rows of about unit length, a third of whose words tell their class."""
    random = np.random.default_rng(seed)
    x = (random.random((len(Y), columns)) < 8 / columns) * 1.0
    x[:, :12] += (random.random((len(Y), 12)) < 0.7) * (np.arange(12) % 3 == Y[:, None])
    return x / 3


def beside(x, sizes, seed=0):
    x[:, -len(sizes) :] = np.random.default_rng(seed).random((len(x), len(sizes))) * sizes
    return np.float32(x)


def ridge(x, lam):
    """The embeddings of the later rows by a fit to the first, from a decomposition in float64."""
    x = x - x[:ROWS].mean(axis=0, dtype=float)
    left, values, right = np.linalg.svd(x[:ROWS], full_matrices=False)
    return x[ROWS:] @ (right.T * values / (values**2 + lam * ROWS)) @ left.T @ np.eye(3)[Y[:ROWS]]


@pytest.mark.parametrize("columns", [pytest.param(20, marks=pytest.mark.slow), 150])
def test_sparse_and_dense_rows_give_the_ridge_solution_at_scales_up_to_a_million_apart(columns):
    @settings(max_examples=10)
    @given(exponents=st.lists(st.integers(0, 6), min_size=1, max_size=4), seed=st.integers(0, 9))
    def check(exponents, seed):
        x = beside(words(columns, seed), 10.0 ** np.array(exponents), seed)
        rows = scipy.sparse.csr_array(x)
        found, dense = (rvml.fit(each[:ROWS], Y[:ROWS], lam=1e-3, **o) for each, o in ((rows, SPARSE), (x, DENSE)))
        assert found.converged and dense.converged
        assert_same_distances(found.metric(rows[ROWS:]), ridge(x, 1e-3), 5e-3)
        assert_same_distances(dense.metric(x[ROWS:]), ridge(x, 1e-3), 1e-3)
        assert_close(found.metric.threshold, dense.metric.threshold, 5e-3)

    check()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["copies", "nine", "every column"])
def test_so_do_more_awkward_sizes(kind):
    x = beside(words(150), np.full(9 if kind == "nine" else 2, 1e5))
    if kind == "copies":
        x[:, -1] = x[:, -2]
    if kind == "every column":
        x = np.float32((words(150) + 0.1 * np.random.default_rng(1).random((len(Y), 150))) * np.logspace(0, 6, 150))
    for rows, options in ((scipy.sparse.csr_array(x), SPARSE), (x, DENSE)):
        assert_same_distances(
            rvml.fit(rows[:ROWS], Y[:ROWS], lam=1e-3, **options).metric(x[ROWS:]), ridge(x, 1e-3), 1e-2
        )


def test_the_public_solve_does_too():
    x = beside(words(150), [1e6]).astype(float)
    x = np.float32(x - x[:ROWS].mean(axis=0))
    assert_same_distances(x[ROWS:] @ np.asarray(rvml.solve(x[:ROWS], np.eye(3)[Y[:ROWS]], 1e-3)), ridge(x, 1e-3), 1e-3)


@pytest.mark.slow
def test_a_trace_treats_four_columns_apart_and_reports_more():
    fit = jax.jit(lambda x, w, lam=1e-3: rvml.fit(x, Y[:ROWS], lam=lam, sample_weight=w, **DENSE))
    four, five = (beside(words(150), np.full(count, 1e6)) for count in (4, 5))
    ones = np.ones(ROWS, np.float32)
    assert_same_distances(fit(four[:ROWS], ones).metric(four[ROWS:]), ridge(four, 1e-3), 1e-3)
    assert fit(four[:ROWS], ones).status == Status.CONVERGED
    assert fit(five[:ROWS], ones).status == Status.SINGULAR

    def spread(weights):
        return fit(four[:ROWS], weights, 0.03).metric(four[ROWS:]).var()

    step = np.float32(Y[:ROWS] == 0) / 10
    assert_close(jax.grad(spread)(ones) @ step, (spread(ones + step) - spread(ones - step)) / 2, 0.02)


@pytest.mark.slow
def test_sizes_that_the_float_type_cannot_hold_are_refused_by_column():
    x = beside(words(100), np.r_[np.full(49, 1e6), 2e6])
    for rows, options in ((scipy.sparse.csr_array(x), SPARSE), (x, DENSE)):
        with pytest.raises(ValueError, match="column 99 of x"):
            rvml.fit(rows[:ROWS], Y[:ROWS], lam=1e-3, **options)


@pytest.mark.parametrize(
    ("columns", "form"),
    [(150, "dense"), *(pytest.param(*each, marks=pytest.mark.slow) for each in [(150, "sparse"), (20, "search")])],
)
def test_the_default_lam_reaches_the_small_columns(columns, form):
    x = beside(words(columns), [1e5])
    rows = scipy.sparse.csr_array(x) if form == "sparse" else x
    if form == "search":
        fit = rvml.search(rows[:ROWS], Y[:ROWS], key=KEY, kernels=[None], **DENSE)
    else:
        fit = rvml.fit(rows[:ROWS], Y[:ROWS], **(SPARSE if form == "sparse" else DENSE))
    assert evaluate.knn_accuracy(fit.metric(x[:ROWS]), Y[:ROWS], fit.metric(x[ROWS:]), Y[ROWS:]) > 0.85
