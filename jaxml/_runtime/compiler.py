"""What is asked of XLA for each program, and its cache on disk."""

import functools
import os
from pathlib import Path

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

from jaxml._runtime import devices

Options = tuple[tuple[str, bool | int], ...]

_OPTIONS: dict[str, dict[str, bool | int]] = {
    # The matrix products that fill a run on a CPU are not XLA's code, so more effort buys little.
    "cpu": {
        "xla_cpu_use_fusion_emitters": False,
        "xla_cpu_parallel_codegen_split_count": 1,
        "xla_backend_optimization_level": 1,
    },
    # Tuning Triton's products is nearly all of a first call. Scatters must add in a fixed order, so that fits repeat.
    "gpu": {"xla_gpu_enable_triton_gemm": False, "xla_gpu_exclude_nondeterministic_ops": True},
}


@functools.cache
def _xla_knows(name: str, value: bool | int) -> bool:
    """XLA's options come and go between versions, so each is first tried on an empty program."""
    try:
        jax.jit(lambda: None, compiler_options={name: value}).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def options(small: bool = False, any_order: bool = False) -> Options:
    """The options for one program. One that the user has set in XLA_FLAGS stands."""
    wanted, flags = dict(_OPTIONS.get(platform := devices.platform(), {})), os.environ.get("XLA_FLAGS", "")
    if small and platform == "gpu":  # Tuning would take longer than all its runs.
        wanted["xla_gpu_autotune_level"] = 0
    if any_order:
        wanted.pop("xla_gpu_exclude_nondeterministic_ops", None)
    return tuple((name, value) for name, value in wanted.items() if name not in flags and _xla_knows(name, value))


def cache_compilations(folder: str | os.PathLike[str] | None = None) -> Path:
    """Keep compiled code on disk, so that later processes start sooner.

    This turns on JAX's persistent cache for the whole process, for programs of any size. JAX runs
    what it finds there, so choose a folder that only you can write to. Delete it to reclaim the space.

    Args:
        folder: By default the one that JAX is already set to use, or else jaxml's in your cache folder.

    Returns:
        The folder.

    Examples:
        >>> cache_compilations("compiled")  # doctest: +SKIP
    """
    folder = folder or jax.config.values["jax_compilation_cache_dir"]
    path = Path(folder or platformdirs.user_cache_path("jaxml") / "compiled")
    if "://" not in str(folder):
        folder = path = path.expanduser().resolve()
        path.mkdir(parents=True, exist_ok=True)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
    compilation_cache.reset_cache()  # JAX decides on a cache at its first compilation.
    return path
