"""Run one side of one row: `MODULE JOB DATA THREADS`. It imports no JAX, so peers' environments can run it.

A job takes the data and returns `run`, which is timed, and `quality`, which scores its result.
"""

import importlib
import json
import sys
import time
from pathlib import Path

import numpy as np
import psutil

# After a first call longer than this, one more is enough, and for a peer none is needed.
LONG_SECONDS = 8


def peak_gigabytes():
    status = Path("/proc/self/status")
    if status.exists():  # Linux's ru_maxrss would include the parent's peak.
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9
    # Windows keeps a peak too. Elsewhere this is only what the process holds after the job.
    memory = psutil.Process().memory_info()
    return getattr(memory, "peak_wset", memory.rss) / 1e9


def main(module, job, path, threads):
    with np.load(path) as archive:
        run, quality = getattr(importlib.import_module(f"benchmarks.speed.{module}"), job)(**archive)
    if module == "peers":
        from threadpoolctl import threadpool_limits

        threadpool_limits(int(threads))

    def timed():
        started = time.perf_counter()
        result = run()
        return result, time.perf_counter() - started

    result, first = timed()
    peak = peak_gigabytes()
    repeats = 5 if first < 3 else 3 if first < LONG_SECONDS else int(module != "peers")
    warm = min([first, *(timed()[1] for _ in range(repeats))])
    print(
        json.dumps(
            {"first": first, "warm": warm, "peak_gb": peak, "quality": float(quality(result)), "threads": int(threads)}
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
