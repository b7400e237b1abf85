"""Time jaxml beside its peers, at one float type and with each side's quality. Keep the machine idle."""

import functools
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from tqdm.auto import tqdm

# This process only prepares data, and must leave an accelerator's memory to the workers.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

from benchmarks import harness
from benchmarks.speed.processes import in_new_process, in_turns, peer_at_its_best
from benchmarks.speed.rows import ROWS, SPECIAL


def describe(row, ours, peer, rate):
    warm, share = np.median(ours["later"]), ""
    has_warm_time = ours["later"] != ours["firsts"]  # A long job is not repeated.
    if row.operations and has_warm_time:
        share = f"{row.operations / warm / rate:.0%}"
    own = [row.title, harness.spread(ours["firsts"]), harness.spread(ours["later"]) if has_warm_time else ""]
    if peer is None:
        return [*own, f"{row.quality} {ours['quality']:.4g}", f"{ours['peak_gb']:.2f}", share]
    theirs, digits = np.median(peer["later"]), 7 if row.quality == "area" else 4
    cold, ratio = f"{theirs / np.median(ours['firsts']):.3g}×", f"{theirs / warm:.3g}×" if has_warm_time else ""
    quality = f"{row.quality} {ours['quality']:.{digits}g} / {peer['quality']:.{digits}g}"
    named = f"{row.peer_title} ({peer['threads']}): {harness.spread(peer['later'])}"
    return [*own, named, cold, ratio, quality, f"{ours['peak_gb']:.2f} / {peer['peak_gb']:.2f}", share]


def beside_special(row, how, ours, peer):
    theirs, digits = np.median(peer["later"]), 7 if row.quality == "area" else 4
    cold, warm = (f"{theirs / np.median(ours[calls]):.2f}×" for calls in ("firsts", "later"))
    times = [harness.spread(peer["later"]), peer["threads"], cold, warm * (ours["later"] != ours["firsts"])]
    return [row.title, how, *times, f"{row.quality} {peer['quality']:.{digits}g}"]


def beside_release(row, now, then):
    firsts = " / ".join(f"{np.median(side['firsts']):.3g}" for side in (now, then))
    ratio = np.median(then["later"]) / np.median(now["later"])
    quality = f"{row.quality} {now['quality']:.4g} / {then['quality']:.4g}"
    return [row.title, firsts, harness.spread(now["later"]), harness.spread(then["later"]), f"{ratio:.2f}×", quality]


def main():
    arguments = harness.parser(__doc__)
    arguments.add_argument("--rows", nargs="+", choices=ROWS)
    arguments.add_argument("--metric-learn-python", help="a Python as in docs/speed.md")
    arguments.add_argument("--release", type=Path, help="a checkout of an earlier jaxml, to time as well")
    options = arguments.parse_args()
    results, compared, special, alone, released = harness.Results("speed", options), [], [], [], []
    releases = ["", *([options.release] if options.release else [])]
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder) / "data.npz")
        product = results.measure("matrix_product", in_new_process, "ours", "matrix_product", path)
        rate = product["quality"] / np.median(product["later"])
        for name in tqdm(options.rows or (["linear"] if options.quick else ROWS), leave=False, disable=None):
            row, peer = ROWS[name], None
            np.savez(path, **row.data())
            # Rows that differ only in one side share the run of the other.
            own = next(key for key, each in ROWS.items() if (each.ours, each.data) == (row.ours, row.data))
            sides = releases if ROWS[own].in_release else [""]
            ours, *earlier = results.measure(f"{own}/ours", in_turns, row.ours, path, sides)
            released += [beside_release(row, ours, then) for then in earlier if own == name]
            if name in SPECIAL:
                job, how = SPECIAL[name]
                at_its_best = functools.partial(peer_at_its_best, module="special")
                found = results.measure(f"{name}/special", at_its_best, job, path, sys.executable)
                special.append(beside_special(row, how, ours, found))
            python = options.metric_learn_python if row.peer_title == "metric-learn" else sys.executable
            if row.peer and python:
                twin = next(key for key, each in ROWS.items() if (each.peer, each.data) == (row.peer, row.data))
                peer = results.measure(
                    f"{twin}/peer", functools.partial(peer_at_its_best, serial=row.serial), row.peer, path, python
                )
            (compared if peer else alone).append(describe(row, ours, peer, rate))
    print(f"{results.content['machine']}, float32 matrix products at {rate / 1e9:.0f} GFLOP/s")
    times, use = ["Job", "First call (s)", "Warm (s)"], "Share of product rate"
    both = ["Peer (threads): s", "Ratio, first call", "Ratio, warm", "Quality, jaxml / peer", "Peak GB, jaxml / peer"]
    then = ["Job", "First call (s), now / then", "Warm (s)", "Warm then (s)", "Ratio, warm", "Quality, now / then"]
    for header, rows in (
        ([*times, *both, use], compared),
        (["Job", "The code", "Seconds", "Threads", "Ratio, first call", "Ratio, warm", "Its quality"], special),
        ([*times, "Quality", "Peak GB", use], alone),
        (then, released),
    ):
        if rows:
            print(f"\n{harness.table(header, rows)}")


if __name__ == "__main__":
    main()
