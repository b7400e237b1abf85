"""Time jaxml beside its peers, at one float type and with each side's quality. Keep the machine idle."""

import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from tqdm.auto import tqdm

# This process only prepares data, and must leave an accelerator's memory to the workers.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

from benchmarks import harness
from benchmarks.speed.rows import ROWS


def in_new_process(module, job, path, threads=0, python=sys.executable, timeout=None, release=""):
    command = [python, "-m", "benchmarks.speed.worker", module, job, str(path), str(threads), str(release)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, cwd=Path(__file__).parents[2])
    if done.returncode:
        raise SystemExit(f"{module}.{job} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def peer_at_its_best(job, path, python):
    """With all cores and with one. The second try is cut off once it can no longer win."""
    first, second = (1, os.cpu_count()) if job == "printed_loop" else (os.cpu_count(), 1)
    best = in_new_process("peers", job, path, first, python)
    try:
        other = in_new_process(
            "peers", job, path, second, python, timeout=best["warm"] + 50 if best["warm"] < 8 else best["warm"] + 15
        )
    except subprocess.TimeoutExpired:
        return best
    return min(best, other, key=lambda record: record["warm"])


def describe(row, ours, peer, rate):
    share = f"{row.operations / ours['warm'] / rate:.0%}" if row.operations else ""
    own = [row.title, f"{ours['first']:.3g}", f"{ours['warm']:.3g}"]
    if peer is None:
        return [*own, f"{row.quality} {ours['quality']:.4g}", f"{ours['peak_gb']:.2f}", share]
    ratio, digits = peer["warm"] / ours[row.clock], 7 if row.quality == "area" else 4
    verdict = f"**{ratio:.3g}×**" + " cold" * (row.clock == "first")
    goal = "" if row.goal is None else f"{row.goal}×" + " missed" * (ratio < row.goal)
    quality = f"{row.quality} {ours['quality']:.{digits}g} / {peer['quality']:.{digits}g}"
    theirs = f"{row.peer_title} ({peer['threads']}): {peer['warm']:.3g}"
    return [*own, theirs, verdict, goal, quality, f"{ours['peak_gb']:.2f} / {peer['peak_gb']:.2f}", share]


def beside_release(options):
    results, rows = harness.Results("speed_beside_release", options), []
    with tempfile.TemporaryDirectory() as folder:
        for name in options.rows or [name for name in ROWS if name != "faiss"]:
            row, path = ROWS[name], Path(folder) / "data.npz"
            np.savez(path, **row.data())
            now, then = (
                results.measure(
                    f"{name}/{side}", functools.partial(in_new_process, release=release), "ours", row.ours, path
                )
                for side, release in (("now", ""), ("release", options.release))
            )
            ratio, quality = (
                np.median(then["later"]) / np.median(now["later"]),
                f"{now['quality']:.4g} / {then['quality']:.4g}",
            )
            times = [
                f"{now['first']:.3g} / {then['first']:.3g}",
                *(harness.spread(side["later"]) for side in (now, then)),
            ]
            rows.append([row.title, *times, f"{ratio:.2f}×", f"{row.quality} {quality}"])
    print(harness.table(["Job", "First call (s)", "Warm (s)", "The release, warm (s)", "Ratio", "Quality"], rows))


def main():
    arguments = harness.parser(__doc__)
    arguments.add_argument("--rows", nargs="+", choices=ROWS)
    arguments.add_argument("--metric-learn-python", help="a Python with metric-learn 0.7.0 and scikit-learn 1.7.2")
    arguments.add_argument("--release", type=Path, help="a checkout of an earlier jaxml, to time in place of the peers")
    options = arguments.parse_args()
    if options.release:
        return beside_release(options)
    results, compared, alone = harness.Results("speed", options), [], []
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder) / "data.npz")
        product = results.measure("matrix_product", in_new_process, "ours", "matrix_product", path)
        rate = product["quality"] / product["warm"]
        for name in tqdm(options.rows or (["linear"] if options.quick else ROWS), leave=False, disable=None):
            row = ROWS[name]
            python = options.metric_learn_python if row.peer_title == "metric-learn" else sys.executable
            if python is None:
                print(f"Skipping {name}: it needs --metric-learn-python.")
                continue
            np.savez(path, **row.data())
            ours = results.measure(f"{name}/ours", in_new_process, "ours", row.ours, path)
            # The Maurer rows face the same run of the loop.
            peer = row.peer and results.measure(
                f"{'maurer' if row.peer == 'printed_loop' else name}/peer", peer_at_its_best, row.peer, path, python
            )
            (compared if peer else alone).append(describe(row, ours, peer, rate))
    print(f"{results.content['machine']}, float32 matrix products at {rate / 1e9:.0f} GFLOP/s\n")
    times, use = ["Job", "First call (s)", "Warm (s)"], "Share of product rate"
    header = [*times, "Peer (threads): s", "Ratio", "Goal", "Quality, jaxml / peer", "Peak GB, jaxml / peer", use]
    print(harness.table(header, compared), harness.table([*times, "Quality", "Peak GB", use], alone), sep="\n\n")
    return None


if __name__ == "__main__":
    main()
