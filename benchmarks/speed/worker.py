"""Run one side of one row: `MODULE JOB DATA THREADS REPEATS SCORED [RELEASE]`.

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

# A peer compiles nothing, so after a first call this long it needs no other. Our first call can be so much longer.
LONG_SECONDS = {"peers": 8, "special": 8, "ours": 22}


def peak_gigabytes():
    status = Path("/proc/self/status")
    if status.exists():  # Linux's ru_maxrss would include the parent's peak.
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9
    # Windows keeps a peak too. Elsewhere this is only what the process holds after the job.
    memory = psutil.Process().memory_info()
    return getattr(memory, "peak_wset", memory.rss) / 1e9


def main(module, job, path, threads, repeats, scored, release=None):
    sys.path[:0] = [release] if release else []
    with np.load(path) as archive:
        run, quality = getattr(importlib.import_module(f"benchmarks.speed.{module}"), job)(**archive)
    if module != "ours":
        from threadpoolctl import threadpool_limits

        threadpool_limits(int(threads))

    def timed():
        started = time.perf_counter()
        result = run()
        return result, time.perf_counter() - started

    result, first = timed()
    peak = peak_gigabytes()
    repeats = int(repeats) * (first < LONG_SECONDS[module])
    later = [round(timed()[1], 4) for _ in range(repeats)] or [round(first, 4)]
    record = {"firsts": [round(first, 4)], "later": later, "peak_gb": round(peak, 3)}
    print(json.dumps(record | {"quality": float(quality(result)) if int(scored) else None, "threads": int(threads)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
