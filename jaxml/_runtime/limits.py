"""Refusing work that cannot fit in memory, before anything is allocated."""

import contextlib
import functools
import math
import os
from pathlib import Path

import psutil

from jaxml._runtime import devices

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class TooLargeError(MemoryError, ValueError):
    """The arguments need more memory than is available. The message says what to change."""


def _container_limits(own_groups: Path) -> list[Path]:
    """The memory limit files of this process's cgroups and their ancestors, for both cgroup v1 and v2."""
    lines = own_groups.read_text().splitlines() if own_groups.exists() else []
    own = [Path(line.split(":", 2)[-1].lstrip("/")) for line in lines if line.split(":")[1] in ("", "memory")]
    groups = {Path(), *own, *(parent for group in own for parent in group.parents)}
    return [
        path
        for group in groups
        for path in (_GROUPS / group / "memory.max", _GROUPS / "memory" / group / "memory.limit_in_bytes")
    ]


@functools.cache
def _container_memory(own_groups: Path) -> float:
    """Reading the files anew would take a sixth of a small fit's time."""
    sizes = [math.inf]
    for path in _container_limits(own_groups):
        with contextlib.suppress(OSError, ValueError):
            sizes.append(int(path.read_text()))
    return min(sizes)


def memory_limit(on_host: bool = False) -> float:
    """Return the number of bytes that one job may use.

    `JAXML_MEMORY_GB` takes precedence. Otherwise the limit is the accelerator's or, if there is none or `on_host` is
    True, 80% of the memory of the host or its container, whichever is smaller.
    """
    if setting := os.environ.get("JAXML_MEMORY_GB"):
        try:
            return float(setting) * 1e9
        except ValueError:
            raise ValueError(f"JAXML_MEMORY_GB must be a number, got {setting!r}.") from None
    if not on_host and (on_device := (devices.device().memory_stats() or {}).get("bytes_limit")):
        return on_device
    return 0.8 * min(psutil.virtual_memory().total, _container_memory(_OWN_GROUPS))


def require_memory(size: float, job: str, way_out: str, on_host: bool = False) -> None:
    limit = memory_limit(on_host)
    if size > limit:
        raise TooLargeError(
            f"{job} needs about {size / 1e9:.3g} GB of memory and the limit is {limit / 1e9:.3g} GB. {way_out}"
        )
