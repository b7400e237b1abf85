"""Time jaxml beside plain PyTorch on this machine's GPU. `--quick` takes a hundredth of the rows, and suits a CPU."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

# This process only gathers results, and must leave the card's memory to the workers.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

from benchmarks import harness
from benchmarks.device import jobs


def timed(side, name, scale):
    run, seconds = getattr(jobs, side)(name, float(scale)), []
    for _ in range(6):
        started = time.perf_counter()
        run()
        seconds.append(round(time.perf_counter() - started, 5))
    return {"first": seconds[0], "warm": seconds[1:]}


def in_new_process(*job):
    script = "import sys, json; from benchmarks.device.__main__ import timed; print(json.dumps(timed(*sys.argv[1:])))"
    done = subprocess.run(
        [sys.executable, "-c", script, *job], stdout=subprocess.PIPE, check=True, cwd=Path(__file__).parents[2]
    )
    return json.loads(done.stdout.splitlines()[-1])


def main():
    arguments = harness.parser(__doc__)
    arguments.add_argument("--rows", nargs="+", choices=jobs.TITLES, default=list(jobs.TITLES))
    options = arguments.parse_args()
    results, scale, rows = harness.Results("device", options), "0.01" if options.quick else "1", []
    for name in options.rows:
        ours = results.measure(f"{name}/ours", in_new_process, "ours", name, scale)
        rows.append([jobs.TITLES[name], f"{ours['first']:.3g}", harness.spread(ours["warm"]), "", ""])
        if name in jobs.WITH_PEER:
            theirs = results.measure(f"{name}/peer", in_new_process, "peer", name, scale)["warm"]
            rows[-1][3:] = harness.spread(theirs), f"{np.median(theirs) / np.median(ours['warm']):.2f}×"
    print(
        results.content["machine"],
        harness.table(["Job", "First call (s)", "Warm (s)", "PyTorch (s)", "Ratio"], rows),
        sep="\n\n",
    )


if __name__ == "__main__":
    main()
