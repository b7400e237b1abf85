import gc
import os
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings

import jaxml
from jaxml._runtime import jit, tracing
from jaxml._runtime.functions import holds_user_code
from jaxml._runtime.versions import enable_x64

os.environ["MPLBACKEND"] = "agg"
# Threaded BLAS crawls when the test workers already fill the cores.
os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"
jax.config.update("jax_num_cpu_devices", 4)
# The arrays are tiny, so optimising the machine code would cost far more than it saves.
# XLA's older code generator compiles twice as fast, where it still exists. An unknown flag would end the process.
OLDER_GENERATOR = (
    "--xla_cpu_use_fusion_emitters=false"
    if jax.__version_info__ < (0, 11)
    else "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters"
)
UNOPTIMISED = "--xla_backend_optimization_level=0"
os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {UNOPTIMISED} {OLDER_GENERATOR}"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share an accelerator.
# Tracing makes many short-lived objects, and lowering records a deep Python stack for each operation.
gc.set_threshold(100_000)
jax.config.update("jax_traceback_in_locations_limit", 0)


def pytest_configure(config):
    """The workers need many of the same programs, so they share a cache, which lasts for one run."""
    if "JAXML_TEST_PROGRAMS" not in os.environ:
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ["JAXML_TEST_PROGRAMS"] = folder.name
    jaxml.cache_compilations(os.environ["JAXML_TEST_PROGRAMS"])


settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=20,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.explicit, Phase.generate],
)
settings.load_profile("quick")


@pytest.fixture
def x64():
    with enable_x64():
        yield


@pytest.fixture
def optimised(monkeypatch):
    """For a test that runs for longer than it compiles: the library's programs are optimised as they are for users."""
    jax.jit(lambda: 0)()  # XLA reads its flags once, and must do so before they change.
    monkeypatch.setenv("XLA_FLAGS", os.environ["XLA_FLAGS"].replace(UNOPTIMISED, ""))


_MAPS = Path("/proc/self/maps")
_compiled = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **details: (
        event.endswith("backend_compile_duration") and _compiled.append(details.get("fun_name"))
    )
)


@pytest.fixture
def compilations():
    """The programs that XLA compiles during a test."""
    _compiled.clear()
    jax.jit(lambda x: x + 1)(np.float32(0))
    assert _compiled, "the listener no longer sees compilations"
    _compiled.clear()
    return _compiled


@pytest.fixture(autouse=True, scope="module")
def _few_programs():
    """JAX keeps the programs of eager operations, and a Linux process dies at 65,530 memory maps."""
    if _MAPS.exists() and _MAPS.read_bytes().count(b"\n") > 50_000:
        jax.clear_caches()


@pytest.fixture
def programs(monkeypatch):
    """The name, the trace and the arrays of each float32 program that the library runs during a test."""
    found, call = {}, jit.Core._call

    def record(core, held, *positional, **keywords):
        if not (tracing.under_transform(positional, keywords) or holds_user_code(positional, keywords)):
            traced = jit._jitted(core, (), tracing.accelerator_path()).trace(*positional, **keywords)
            if not jax.config.jax_enable_x64:  # A trace can be lowered only under the setting that made it.
                found[core, *traced.jaxpr.in_avals] = core.__name__, traced, jax.tree.leaves((positional, keywords))
        return call(core, held, *positional, **keywords)

    monkeypatch.setattr(jit.Core, "_call", record)
    return found.values()


@pytest.fixture
def accelerator_path(monkeypatch):
    """What runs on a GPU, with every array large enough to stay on the device."""
    monkeypatch.setenv("JAXML_PATH", "accelerator")
    monkeypatch.setattr(tracing, "_SMALL_NUMBERS", 0)
