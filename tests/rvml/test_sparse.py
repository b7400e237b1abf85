"""Sparse rows give the dense result, and are never made dense on the way."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.sparse import BCOO, BCSR
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

import jaxml
from jaxml import kernels, maurer, rvml
from jaxml._inputs import arrays, sparse
from jaxml.baselines import lfda, mlkr, nca
from jaxml.rvml import _lam_path
from jaxml.sklearn import LFDA, RVML
from tests.helpers import KEY, assert_close

Y = np.arange(60) % 3
FORMS = {
    "coo": lambda x: x,
    "csr": scipy.sparse.csr_matrix,
    "csc": scipy.sparse.csc_array,
    "lil": scipy.sparse.lil_array,
    "dok": scipy.sparse.dok_array,
    "bcoo": BCOO.from_scipy_sparse,
    "bcsr": lambda x: BCSR.from_scipy_sparse(x.tocsr()),
}
OPTIONS = {
    "plain": {},
    "weights": {"sample_weight": np.arange(60) % 4},
    "unlabeled": {"y": np.where(np.arange(60) < 10, -1, Y), "unlabeled": -1},
    "real": {"y": None, "targets": 5 + np.random.default_rng(0).normal(size=(60, 2)), "intercept": True},
    "flags": {"y": np.random.default_rng(0).random((60, 4)) < 0.4},
    "rank": {"rank": 1},
    "default lam": {"lam": None},
}


def counts(columns, seed=0):
    """Integer counts with duplicate entries. The last row and the last column are empty."""
    random = np.random.default_rng(seed)
    rows = random.integers(59, size=500)
    places = np.where(random.random(500) < 0.3, Y[rows], random.integers(columns - 1, size=500))
    return scipy.sparse.coo_array((random.integers(1, 4, size=500, dtype=np.int32), (rows, places)), (60, columns))


@pytest.fixture
def never_dense(monkeypatch):
    def refuse(x, name):
        raise AssertionError(f"{name} was made dense.")

    monkeypatch.setattr(sparse, "_SMALL", 0)
    monkeypatch.setattr(arrays, "_dense", refuse)


def assert_same_fit(found, expected, x, dense):
    assert found.converged
    assert_close(found.metric.pairwise(x), expected.metric.pairwise(dense), 5e-3)
    for part in (lambda fit: fit.objective, lambda fit: fit.lam, lambda fit: fit.metric.threshold):
        assert_close(part(found), part(expected), 5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("columns", [pytest.param(12, marks=pytest.mark.slow), 150])
@pytest.mark.parametrize("option", OPTIONS)
def test_sparse_equals_dense(option, columns, never_dense):
    @settings(max_examples=2)
    @given(
        form=st.sampled_from(sorted(FORMS)), standardize=st.sampled_from(["auto", True, False]), seed=st.integers(0, 1)
    )
    def check(form, standardize, seed):
        x, options = counts(columns, seed), {"y": Y, "lam": 0.01, "standardize": standardize} | OPTIONS[option]
        assert_same_fit(
            rvml.fit(FORMS[form](x), **options), rvml.fit(x.toarray(), **options), FORMS[form](x), x.toarray()
        )

    check()


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_scikit_learns_ridge(form, never_dense):
    x = counts(150)
    ridge = Ridge(alpha=0.01 * 60).fit(x.toarray(), np.eye(3)[Y])
    assert_close(rvml.fit(FORMS[form](x), Y, lam=0.01, standardize=False).metric.affine()[0], ridge.coef_.T, 2e-3)


@pytest.mark.parametrize("cells", [60 * 12 - 1, 60 * 12])
def test_each_side_of_the_size_that_stays_sparse(cells, monkeypatch):
    monkeypatch.setattr(sparse, "_SMALL", cells)
    x = counts(12)
    assert_same_fit(rvml.fit(x, Y, lam=0.01), rvml.fit(x.toarray(), Y, lam=0.01), x, x.toarray())


def test_the_default_lam_from_a_wide_sample_is_the_dense_one(never_dense, monkeypatch):
    monkeypatch.setattr(_lam_path, "SAMPLE_ROWS", 40)
    x = counts(150)
    assert rvml.fit(x, Y, standardize=False).lam == rvml.fit(x.toarray(), Y, standardize=False).lam


def test_full_columns_may_be_constant_or_far_from_0(never_dense):
    dense = np.c_[counts(12).toarray(), 1e9 + Y + np.arange(60) % 2, np.full(60, 0.1)]
    x = scipy.sparse.csr_array(dense)
    assert_same_fit(rvml.fit(x, Y, lam=0.01), rvml.fit(dense, Y, lam=0.01), x, dense)


@pytest.mark.slow
@pytest.mark.parametrize("columns", [12, 150])
@pytest.mark.parametrize("form", ["bcoo", "bcsr"])
def test_jit_and_grad_with_traced_rows(form, columns, never_dense):
    x, weights = counts(columns).astype(np.float32), np.arange(60) % 4

    def spread(lam, x):
        return jnp.var(rvml.fit(x, Y, lam=lam, sample_weight=weights).metric(x), axis=0).sum()

    run = jax.jit(jax.value_and_grad(spread))
    for found, expected in zip(run(0.1, FORMS[form](x)), run(0.1, x.toarray()), strict=True):
        assert_close(found, expected, 5e-3)
    with pytest.raises(ValueError, match="default lam on sparse rows"):
        jax.jit(lambda x: rvml.fit(x, Y))(FORMS[form](x))


LEARNERS = {
    "rvml": lambda x, **o: rvml.fit(x, Y, kernel=kernels.rbf, lam=0.01, anchors=x[:10], **o),
    "lfda": lambda x, **o: lfda.fit(x, Y, **o),
    "nca": lambda x, **o: nca.fit(x, Y, key=KEY, max_steps=3, tol=0, init=o["features"], **o),
    "mlkr": lambda x, **o: mlkr.fit(x, Y, key=KEY, max_steps=3, tol=0, **o),
    "pairs": lambda x, **o: maurer.fit_pairs(x[:50], x[np.r_[3:28, 26:51]], np.arange(50) < 25, key=KEY, **o),
    "rvml_search": lambda x, **o: rvml.search(x, Y, key=KEY, kernels=[None], **o),
    "maurer_search": lambda x, **o: maurer.search(x, Y, key=KEY, kernels=[None], margins=[1], lams=[0.1], **o),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "lfda")) for name in LEARNERS])
def test_a_linear_metric_brings_sparse_rows_to_other_learners(name, never_dense, tmp_path):
    x = counts(150).tocsr()
    front = rvml.fit(x, Y, lam=1.0, rank=2).metric
    found, expected = (LEARNERS[name](rows, features=front).metric for rows in (x, x.toarray()))
    jaxml.save(tmp_path / "metric.safetensors", found)
    assert_close(jaxml.load(tmp_path / "metric.safetensors").pairwise(x), expected.pairwise(x.toarray()), 2e-2)


def test_blends_and_unit_length_keep_rows_sparse(never_dense):
    x = counts(150)
    metric = rvml.fit(x, Y, lam=0.01).metric
    for made in (metric.normalized(), metric.blend(metric.normalized(), 0.3), metric.truncate(1)):
        assert_close(made(x), made(x.toarray()), 1e-4)
    with pytest.raises(ValueError, match="12 features but the metric takes 150"):
        metric(counts(12))


def test_estimators_in_a_pipeline(never_dense):
    x, y = counts(150).tocsr()[np.r_[:60, :9]], Y[np.r_[:60, :9]]
    pipeline = make_pipeline(TfidfTransformer(), RVML(lam=1e-3, standardize=False), KNeighborsClassifier()).fit(x, y)
    rows = pipeline[0].transform(x)
    dense = RVML(lam=1e-3, standardize=False).fit(rows.toarray(), y)
    assert_close(pipeline[:2].transform(x), dense.transform(rows.toarray()), 1e-4)
    assert LFDA(features=dense.metric_).fit(rows, y).transform(rows).shape[0] == 69


def test_partial_fit_goes_on_from_a_sparse_fit(monkeypatch):
    monkeypatch.setattr(sparse, "_SMALL", 0)
    x = counts(12).tocsr()
    first = pickle.loads(pickle.dumps(RVML(lam=0.01).fit(x[:30], Y[:30])))
    assert_close(first.partial_fit(x[30:], Y[30:]).transform(x), RVML(lam=0.01).fit(x, Y).transform(x), 1e-4)


def test_bad_input(monkeypatch):
    x = counts(2000).astype(float).tocsr()
    monkeypatch.setattr(sparse, "_SMALL", 0)
    x.data[0] = np.nan
    with pytest.raises(ValueError, match="nan at row 0, column"):
        rvml.fit(x, Y, lam=0.1)
    monkeypatch.setenv("JAXML_MEMORY_GB", "0.001")
    with pytest.raises(MemoryError, match="its metric as features="):
        lfda.fit(x, Y)
