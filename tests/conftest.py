import os

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

os.environ["MPLBACKEND"] = "agg"
# Threaded BLAS crawls when the test workers already fill the cores.
os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"
jax.config.update("jax_num_cpu_devices", 4)
# The arrays are tiny, so optimising the machine code would cost far more than it saves.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_backend_optimization_level=0"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share an accelerator.

settings.register_profile(
    "quick", derandomize=True, max_examples=20, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def compilations():
    """The programs that XLA compiles during a test."""
    seen = []

    def listen(event, *_, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    jax.jit(lambda x: x + 1)(np.float32(0))
    assert seen, "the listener no longer sees compilations"
    seen.clear()
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
