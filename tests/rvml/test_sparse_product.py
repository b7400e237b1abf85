"""The sparse product equals SciPy's, and its programs hold no table of entries × classes."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.sparse import BCOO

from jaxml import Metric, rvml
from jaxml._inputs import sparse
from jaxml._model import sparse_map
from jaxml._runtime.sparse_product import chunked
from tests.helpers import assert_close

times = jax.jit(lambda matrix, dense: chunked(matrix) @ dense)
traced_times = jax.jit(lambda x, dense: chunked(sparse.rows(x).compressed(np.float32)) @ dense)


@settings(max_examples=10)
@given(lengths=st.lists(st.sampled_from([0, 1, 7, 8, 9, 16, 17, 40]), min_size=12, max_size=12), seed=st.integers(0, 9))
def test_it_equals_the_dense_product_with_empty_rows_and_repeated_entries(lengths, seed):
    random = np.random.default_rng(seed)
    values, columns = np.float32(random.normal(size=sum(lengths))), random.integers(30, size=sum(lengths))
    x = scipy.sparse.csr_array((values, columns, np.cumsum([0, *lengths])), (12, 30))
    right, left, dense = np.float32(random.normal(size=(30, 3))), np.float32(random.normal(size=(12, 3))), x.toarray()
    assert_close(times(sparse.rows(x).compressed(np.float32), right), dense @ right, 1e-5)
    assert_close(times(sparse.rows(x).compressed(np.float32, transposed=True), left), dense.T @ left, 1e-5)
    # BCOO's padding lies past the last row and column.
    entries, order = np.full((480, 2), (12, 30), np.int32), random.permutation(480)
    entries[: len(values)] = np.c_[np.repeat(np.arange(12), lengths), columns]
    padded = BCOO((np.pad(values, (0, 480 - len(values)), constant_values=5)[order], entries[order]), shape=(12, 30))
    assert_close(traced_times(padded, right), dense @ right, 1e-5)


def text(rows, columns, density, seed=0):
    return scipy.sparse.random(rows, columns, density, "csr", np.float32, seed)


@pytest.mark.parametrize("job", ["embedding", pytest.param("fit", marks=pytest.mark.slow)])
def test_no_program_holds_or_scatters_a_table_of_entries_by_classes(job):
    x, classes = BCOO.from_scipy_sparse(text(2100, 2200, 0.15)), 200
    y, metric = np.arange(2100) % classes, Metric.linear(np.ones((2200, classes), np.float32))

    def run(lam, x):
        if job == "embedding":
            return Metric(metric.features, lam * metric.weights)(x)
        return rvml.fit(x, y, lam=lam, standardize=False).metric(x)

    table = x.nse * classes
    for function, lam in ((run, 1.0), (jax.vmap(run, (0, None)), jnp.ones(2))):
        traced = jax.jit(function).trace(lam, x)
        assert traced.lower().compile().memory_analysis().temp_size_in_bytes < 4 * table / 4
        module = traced.lower(lowering_platforms=("cuda",)).as_text()
        scatters = re.findall(r'"stablehlo.scatter"(.*?)\}\) : \(.*?, .*?, tensor<([\dx]*)', module, re.DOTALL)
        assert scatters and all("indices_are_sorted = true" in options for options, _ in scatters)
        assert max(math.prod(map(int, re.findall(r"\d+", shape))) for _, shape in scatters) < table / 20


def test_a_few_entries_more_or_fewer_compile_nothing(compilations):
    y = np.arange(60) % 3
    for density in (0.05, 0.052, 0.048):
        compilations.clear()
        rvml.fit(x := text(60, 150, density), y, lam=0.01, solver="cg").metric(x[: int(200 * density)])
        assert density == 0.05 or not compilations


@pytest.mark.slow
@pytest.mark.parametrize("axis", [0, 1])
def test_a_row_or_column_of_stored_zeros_has_the_dense_derivative(axis):
    x, y = text(40, 8, 0.5).toarray(), np.arange(40) % 3
    rows, gates = BCOO.fromdense(x), jnp.ones(x.shape[axis]).at[0].set(0)

    def spread(rows, **options):
        return rvml.fit(rows, y, lam=0.1, standardize=False, **options).metric(x).var()

    def on_sparse(gates):
        return spread(BCOO((rows.data * gates[rows.indices[:, axis]], rows.indices), shape=x.shape), solver="cg")

    expected = jax.jit(jax.grad(lambda gates: spread(x * jnp.expand_dims(gates, 1 - axis))))(gates)
    assert_close(jax.jit(jax.grad(on_sparse))(gates)[0], expected[0], 5e-3)


@pytest.mark.parametrize("count", [1, 8])
def test_serving_a_few_wide_rows_reads_only_their_columns(count, monkeypatch):
    x, weights = text(count, 2**16, 2**-12), np.random.default_rng(0).normal(size=(2**16, 3))
    metric, sizes, embedded = Metric.linear(np.float32(weights)), [], sparse_map._embedded
    metric(x)
    monkeypatch.delattr(sparse_map, "_scale_and_blank")
    monkeypatch.setattr(sparse_map, "_embedded", lambda *parts: sizes.append(len(parts[2])) or embedded(*parts))
    assert_close(metric(x), x @ weights)
    assert sizes[0] <= len(weights) / 16


def test_an_offset_is_removed_from_rows_that_lack_its_column_too():
    x, y = np.c_[text(60, 12, 0.3).toarray(), 1e9 + np.arange(60) % 7], np.arange(60) % 3
    metric = rvml.fit(x, y, lam=0.01).metric
    assert_close(metric(scipy.sparse.csr_array(x)), metric(x))
    x[0, -1] = 0
    assert_close(metric(scipy.sparse.csr_array(x)), metric(x))
    assert_close(jax.jit(lambda s: s * metric(scipy.sparse.csr_array(x)))(1.0), metric(x))


def test_choosing_lam_is_refused_beyond_the_memory_limit(monkeypatch):
    monkeypatch.setenv("JAXML_MEMORY_GB", "0.0002")
    with pytest.raises(MemoryError, match="Pass lam="):
        rvml.fit(text(60, 150, 0.05), np.arange(60) % 3, solver="cg")
