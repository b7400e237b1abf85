"""Refusing work that cannot fit in memory, before anything is allocated."""

import contextlib
import os
from pathlib import Path

import jax
import psutil

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class TooLargeError(MemoryError, ValueError):
    """The arguments ask for more memory than there is. The message names the way out."""


def memory_limit() -> float:
    """Bytes that one job may use."""
    if setting := os.environ.get("JAXML_MEMORY_GB"):
        try:
            return float(setting) * 1e9
        except ValueError:
            raise ValueError(f"JAXML_MEMORY_GB must be a number, got {setting!r}.") from None
    if on_device := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return on_device
    sizes = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            sizes.append(int(Path(path).read_text()))
    return 0.8 * min(sizes)


def require_memory(size: float, job: str, way_out: str) -> None:
    limit = memory_limit()
    if size > limit:
        raise TooLargeError(
            f"{job} needs about {size / 1e9:.3g} GB of memory and the limit is {limit / 1e9:.3g} GB. {way_out}"
        )
