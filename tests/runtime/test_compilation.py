"""Programs are few, shared among sizes, keyed on what they compute, and bounded in number."""

import functools
import gc
import subprocess
import sys
import weakref
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxml import Metric, evaluate, kernels, maurer, rvml
from jaxml._runtime import compiler, jit, padding
from jaxml._runtime.tracing import accelerator_path
from tests.helpers import KEY, assert_close, blobs
from tests.learners import LEARNERS, over

X, Y = blobs(d=6)


def test_an_option_that_xla_lacks_is_dropped_and_functions_stay_free_to_nest(monkeypatch):
    backend = jax.default_backend()
    monkeypatch.setitem(compiler._OPTIONS, backend, {"xla_no_such_option": 1, "xla_dump_max_hlo_modules": 1})
    square, three = jit.jit()(lambda x: x * x), np.float32(3)
    assert square(three) == jax.jit(square)(three) == jax.jit(lambda: square(three))() == 9
    assert compiler.options() == (("xla_dump_max_hlo_modules", 1),)
    assert jax.grad(square)(three) == 6
    assert jax.vmap(square)(jnp.arange(3.0)).tolist() == [0, 1, 4]


def test_xla_knows_the_gpu_options_and_the_users_own_stand(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert jax.jit(lambda x: x, compiler_options=dict(compiler.options(small=True)))(1) == 1
    assert dict(compiler.options())["xla_gpu_enable_triton_gemm"] is False
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=true")
    assert "xla_gpu_enable_triton_gemm" not in dict(compiler.options())


@over(LEARNERS)
def test_a_few_rows_less_compile_next_to_nothing(name, compilations):
    LEARNERS[name](X, Y).metric.pairwise(X)
    compilations.clear()
    LEARNERS[name](X[:57], Y[:57]).metric.pairwise(X[:57])
    # The anchors or the chosen bases are a shape of the model itself.
    assert len(compilations) <= (10 if name in ("scml_local", "maurer_stream") else 0), compilations


def test_scores_share_programs_among_sizes(compilations):
    for n in (60, 57):
        compilations.clear()
        z, y = X[:n], Y[:n]
        evaluate.knn_accuracy(z, y, k=3), evaluate.pair_auc(z, y), evaluate.pair_risk(z, y)
        evaluate.one_shot_error(z, y, key=KEY), evaluate.retrieval_scores(z, y)
    assert not compilations


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rvml", "rvml_kernel", "rvml_transport", "maurer_kernel", "lmnn", "nca", "kpca"])
def test_padded_results_equal_unpadded_ones(name, monkeypatch, x64):
    steps = {} if name.startswith(("rvml", "kpca")) else {"max_steps": 10, "tol": 0}
    x = X.astype(float)
    padded = LEARNERS[name](x, Y, **steps)
    monkeypatch.setattr(padding, "_MOST_NUMBERS", 0)
    plain = LEARNERS[name](x, Y, **steps)
    assert_close(padded.objective, plain.objective, 1e-7)
    assert_close(padded.metric.pairwise(x), plain.metric.pairwise(x), 1e-6)


def test_padded_sizes_are_few_and_tight():
    assert len({padding.padded_size(n) for n in range(150, 201)}) <= 3
    for n in range(600, 9000, 7):
        assert n <= padding.padded_size(n) <= 1.125 * n
        assert n <= padding.padded_size(n, cubic=True) <= (1.125 if n <= 1024 else 1.032) * n


USES = {
    "kernel": lambda c: rvml.fit(
        X, Y, lam=0.1, kernel=lambda a, b: jnp.exp(-c() * ((a[:, None] - b) ** 2).mean(-1) / 9)
    ),
    "features": lambda c: rvml.fit(X, Y, lam=0.1, features=lambda x: jnp.tanh(c() * x / 4)),
    "loss": lambda c: maurer.fit(X, Y, key=KEY, loss=lambda t: jax.nn.relu(c() - t), max_steps=5, tol=0),
    "regularizer": lambda c: maurer.fit(
        X, Y, key=KEY, regularizer=lambda t: 99 * c() * (t**2).sum(), max_steps=5, tol=0
    ),
    "optimizer": lambda c: maurer.fit(X, Y, key=KEY, optimizer=optax.adam(lambda _: 0.1 * c()), max_steps=5, tol=0),
}


@pytest.mark.parametrize("name", USES)
def test_an_equal_new_function_compiles_nothing_and_a_changed_one_is_obeyed(name, compilations):
    first = float(USES[name](lambda: 1.0).objective)
    compilations.clear()
    assert float(USES[name](lambda: 1.0).objective) == first
    assert not compilations
    assert float(USES[name](lambda: 2.0).objective) != pytest.approx(first, rel=1e-3)


@pytest.mark.parametrize("container", [np.float32, jnp.array])
def test_one_function_means_what_its_closure_holds_now_and_new_arrays_compile_nothing(container, compilations):
    held = {}

    def encoder(x):
        return jax.nn.relu(x @ held["matrix"])

    metric = Metric(encoder, np.eye(6, dtype=np.float32))
    for seed in range(3):
        held["matrix"] = container(matrix := np.random.default_rng(seed).standard_normal((6, 6), np.float32))
        compilations.clear()
        assert_close(metric(X), np.maximum(X @ matrix, 0))
    assert not compilations
    held["matrix"] = container(np.ones((6, 3), np.float32))
    with pytest.raises(ValueError, match="3 columns but weights has 6"):
        metric(X)


def test_programs_that_differ_only_in_which_input_they_read_are_not_shared():
    first, second = np.ones(6, np.float32), np.full(6, 2, np.float32)
    for chosen in (0, 1):
        encoder = functools.partial(lambda x, both, chosen=chosen: x * both[chosen], both=(first, second))
        assert_close(Metric(encoder, np.eye(6, dtype=np.float32))(X), X * (1 + chosen))


@pytest.mark.parametrize("container", [np.float32, jnp.array])
@pytest.mark.parametrize("inside", [jax.jit, jax.checkpoint, lambda f: functools.partial(jax.lax.map, f)])
def test_new_arrays_are_obeyed_however_deep_a_closure_holds_them(inside, container):
    for seed in range(2):
        matrix = np.random.default_rng(seed).standard_normal((6, 600), np.float32)
        held = container(matrix)
        encoder = inside(lambda x: x @ held)  # noqa: B023
        assert_close(Metric(encoder, np.eye(600, dtype=np.float32))(X), X @ matrix)


def test_a_closure_may_hold_what_is_being_differentiated():
    def objective(width):
        return rvml.fit(X, Y, lam=0.1, kernel=lambda a, b: kernels.rbf(a, b, width)).objective

    def built_in(width):
        return rvml.fit(X, Y, lam=0.1, kernel=functools.partial(kernels.rbf, gamma=width), standardize=False).objective

    for width in (0.01, 0.03):
        assert_close(jax.grad(objective)(width), jax.grad(built_in)(width), 1e-3)


def test_the_users_objects_are_let_go(monkeypatch):
    monkeypatch.setattr(jit, "_jitted", functools.lru_cache(maxsize=3)(jit._jitted.__wrapped__))
    functions = []
    for power in range(6):
        encoder = functools.partial(lambda x, power: x**power, power=power)
        Metric(encoder, np.eye(6, dtype=np.float32))(X)
        functions.append(weakref.ref(encoder.func))
    gc.collect()
    assert not any(function() for function in functions[:3])


@pytest.mark.skipif(sys.platform != "linux", reason="it counts Linux's memory maps")
@pytest.mark.slow
def test_ever_new_shapes_do_not_use_up_the_memory_maps(monkeypatch):
    def added_maps(sizes):
        gc.collect()
        before = Path("/proc/self/maps").read_text().count("\n")
        for size in sizes:
            core(np.ones(size, np.float32))
        gc.collect()
        return Path("/proc/self/maps").read_text().count("\n") - before

    core = jit.jit()(lambda x: jnp.tanh(x) * 2)
    monkeypatch.setattr(jit, "_jitted", functools.cache(build := jit._jitted.__wrapped__))
    unbounded = added_maps(range(2, 32))
    monkeypatch.setattr(jit, "_jitted", functools.lru_cache(maxsize=3)(build))
    assert unbounded >= 30 and added_maps(range(32, 62)) < unbounded / 3


@pytest.mark.slow
def test_a_second_process_finds_its_programs_on_disk(tmp_path):
    script = f"""
import jax, jaxml
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
jaxml.cache_compilations({str(tmp_path / "new" / "folder")!r})
jaxml.rvml.solve([[1.0], [2.0]], [[1.0], [0.0]], 0.1)
print(sum(hits))
"""
    runs = [subprocess.run([sys.executable, "-c", script], capture_output=True, text=True) for _ in range(2)]
    assert [int(run.stdout) > 0 for run in runs] == [False, True], runs[1].stderr


def test_the_route_follows_the_default_device_and_not_the_backend(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.delenv("JAXML_PATH", raising=False)
    assert accelerator_path()
    for cpu in ("cpu", jax.devices("cpu")[0]):
        with jax.default_device(cpu):
            assert not accelerator_path()
