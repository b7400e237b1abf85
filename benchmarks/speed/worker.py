"""Run one side of one row: `MODULE JOB DATA THREADS [RELEASE]`.

It imports no JAX, so peers' environments can run it.

A job takes the data and returns `run`, which is timed, and `quality`, which scores its result.
"""

import importlib
import json
import sys
import time
from pathlib import Path

import numpy as np
import psutil

# After a first call longer than this, one more is enough. A peer needs none, nor does a far longer call.
LONG_SECONDS = 8


def peak_gigabytes():
    status = Path("/proc/self/status")
    if status.exists():  # Linux's ru_maxrss would include the parent's peak.
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9
    # Windows keeps a peak too. Elsewhere this is only what the process holds after the job.
    memory = psutil.Process().memory_info()
    return getattr(memory, "peak_wset", memory.rss) / 1e9


def main(module, job, path, threads, release=None):
    sys.path[:0] = [release] if release else []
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
    repeats = 3 if first < LONG_SECONDS else int(module != "peers" and first < 5 * LONG_SECONDS)
    later = [round(timed()[1], 4) for _ in range(repeats)] or [first]
    record = {"first": first, "warm": min([first, *later]), "later": later, "peak_gb": peak}
    print(json.dumps(record | {"quality": float(quality(result)), "threads": int(threads)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
