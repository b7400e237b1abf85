"""The shortcuts that spare compilation change no result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxml import rvml
from jaxml._runtime import compilation as _compilation
from jaxml._space import examples as _examples
from tests.helpers import assert_close, blobs

X, Y = blobs()


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the options are the CPU compiler's")
@pytest.mark.parametrize("light", [False, True])
def test_compiler_options_leave_a_function_free_to_nest(monkeypatch, light):
    monkeypatch.delenv("XLA_FLAGS")
    monkeypatch.setattr(_compilation, "_cpu_options", _compilation._cpu_options.__wrapped__)
    assert _compilation._cpu_options()
    square, three = _compilation.compiled(light=light)(lambda x: x * x), np.float32(3)
    assert square(three) == jax.jit(square)(three) == jax.jit(lambda: square(three))() == 9
    assert jax.grad(square)(three) == 6
    assert jax.vmap(square)(jnp.arange(3.0)).tolist() == [0, 1, 4]


def test_options_that_xla_lacks_or_the_user_set_are_left_alone(monkeypatch):
    assert not _compilation._is_open("xla_no_such_option", 1)
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=3")
    assert "xla_backend_optimization_level" not in _compilation._cpu_options.__wrapped__()


@pytest.mark.parametrize("host_elements", [0, 2**20])
def test_scaling_is_the_same_on_host_and_device(monkeypatch, host_elements):
    monkeypatch.setattr("jaxml._space.scaling._HOST_ELEMENTS", host_elements)
    x, weights = X * np.float32([1, 1e25, 1e-25, 0, 1]) + np.float32([0, 0, 0, 0.1, 1e4]), 1.0 + Y
    scaler = _examples.check(x, Y, sample_weight=weights).scaler
    repeated = np.repeat(x, 1 + Y, axis=0).astype(float)
    deviation = np.where(np.ptp(repeated, axis=0) > 0, repeated.std(axis=0), 1)
    assert_close(scaler(x), (x - repeated.mean(axis=0)) / (3 * deviation), 2e-4)
    assert not np.any(scaler(x)[:, 3])


def test_the_threshold_is_the_same_under_jit():
    assert_close(
        jax.jit(lambda x: rvml.fit(x, Y, lam=0.1))(X).metric.threshold, rvml.fit(X, Y, lam=0.1).metric.threshold
    )
