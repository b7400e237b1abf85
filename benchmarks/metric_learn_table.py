"""The classic learners beside metric-learn's, at default settings, each in a fresh process. Keep the machine idle."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import load_wine

from benchmarks import harness
from benchmarks.speed.processes import in_new_process, peer_at_its_best
from jaxml import datasets

LEARNERS = ("lfda", "rca", "itml", "mmc", "lsml", "sdml", "mlkr")
SETS = ("wine", "splice", "svmguide1")
PATIENCE_SECONDS = 45


def standardized(x, y, x_test, y_test):
    """In float64, which metric-learn converts to."""
    mean, deviation = x.mean(axis=0, dtype=float), x.std(axis=0, dtype=float)
    return (x - mean) / deviation, y, (x_test - mean) / deviation, y_test


def splits(name):
    """The official one or, for wine, where one test row is worth 2 points, ten random ones."""
    data = dict(zip("xy", load_wine(return_X_y=True), strict=True)) if name == "wine" else datasets.load(name)
    parts = [standardized(*harness.split(data, seed)) for seed in range(10 if "x" in data else 1)]
    return dict(zip(("x", "y", "x_test", "y_test"), map(np.stack, zip(*parts, strict=True)), strict=True))


def peer(job, path, python):
    try:
        return peer_at_its_best(job, path, python, repeats=1, timeout=PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        return {"failure": f"over {PATIENCE_SECONDS} s"}
    except RuntimeError as error:
        return {"failure": "fails", "error": str(error).splitlines()[-1][:200]}


def cell(record, clock):
    return record.get("failure") or f"{record['quality']:.1f}, {record[clock][0]:.2g} s"


def main():
    arguments = harness.parser(__doc__)
    arguments.add_argument("--metric-learn-python", required=True, help="a Python as in docs/speed.md")
    options = arguments.parse_args()
    results, python = harness.Results("metric_learn", options), options.metric_learn_python
    sets, rows = SETS[: 1 if options.quick else None], []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "data.npz"
        for learner in LEARNERS:
            rows.append([learner.upper()])
            for name in sets:
                np.savez(path, name=learner, **splits(name))
                ours = results.measure(f"{learner}/{name}/ours", in_new_process, "ours", "classic", path)
                theirs = results.measure(f"{learner}/{name}/peer", peer, "classic", path, python)
                rows[-1] += [cell(ours, "firsts"), cell(theirs, "later")]
        np.savez(path, **splits(sets[0]))
        calls = (
            results.measure("get_metric/ours", in_new_process, "ours", "get_metric", path),
            results.measure("get_metric/peer", in_new_process, "peers", "get_metric", path, 1, python),
        )
    print("1-NN accuracy in percent, and seconds. jaxml's are those of its first call.\n")
    print(harness.table(["Learner", *(side for name in sets for side in (f"{name}: jaxml", "metric-learn"))], rows))
    micros = (1e6 * np.median(record["later"]) / record["quality"] for record in calls)
    print("\nA call of get_metric() takes {:.1f} µs, and metric-learn's {:.1f} µs.".format(*micros))


if __name__ == "__main__":
    main()
