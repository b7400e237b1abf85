"""Running each side of a comparison in a fresh process."""

import json
import os
import subprocess
import sys
from pathlib import Path

# A job whose first call takes under so many seconds is run in three processes, for the spread of that call.
_SHORT_SECONDS = 6
_SLOW_SECONDS = 15


def in_new_process(
    module, job, path, threads=0, python=sys.executable, timeout=None, release="", repeats=3, scored=True
):
    settings = map(str, (path, threads, repeats, int(scored), release))
    command = [python, "-m", "benchmarks.speed.worker", module, job, *settings]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, cwd=Path(__file__).parents[2])
    if done.returncode:
        raise RuntimeError(f"{module}.{job} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def in_turns(job, path, releases):
    """A record for each of `releases`, where "" is this jaxml. They take turns, so a slow spell falls on all."""
    sides = [in_new_process("ours", job, path, release=release, repeats=1) for release in releases]
    for side, release in [*zip(sides, releases, strict=True)] * 2:
        if side["firsts"][0] < _SHORT_SECONDS:
            again = in_new_process("ours", job, path, release=release, repeats=1, scored=False)
            side.update({name: side[name] + again[name] for name in ("firsts", "later")})
    return sides


def peer_at_its_best(job, path, python, repeats=3, timeout=None, serial=False, module="peers"):
    """With all cores and with one, the likelier first. A slow peer gets only that try."""
    first, second = (1, os.cpu_count()) if serial else (os.cpu_count(), 1)
    best = in_new_process(module, job, path, first, python, timeout, repeats=repeats)
    if best["firsts"][0] > _SLOW_SECONDS:
        return best
    try:
        limit = best["firsts"][0] + sum(best["later"]) * (best["later"] != best["firsts"]) + 8
        other = in_new_process(module, job, path, second, python, limit, repeats=repeats)
    except subprocess.TimeoutExpired:
        return best
    return min(best, other, key=lambda record: min(record["later"]))
