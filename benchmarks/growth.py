"""How each learner and score grows with its input, and whether it keeps to a memory limit. Keep the machine idle."""

import functools
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import psutil

import jaxml
from benchmarks import harness
from benchmarks.speed.data import equal_classes
from jaxml import adapt, baselines, evaluate, kernels, maurer, rvml

KEY = jax.random.key(0)
COLUMNS, CLASSES = 16, 10
# Other data take other numbers of steps, and larger arrays leave the cache.
SLACK = 2
LIMIT_GB, WATCHED_SECONDS = 0.5, 6
LARGE_SHAPES = {"rows": (300_000, 16, 10), "columns": (500, 30_000, 10), "classes": (60_000, 16, 20_000)}


class Job(NamedTuple):
    run: Callable
    powers: tuple[int, int, int]
    """The powers of the rows, the columns and the classes that its arithmetic needs."""
    rows: int = 1000
    arguments: Callable = lambda x, y: (x, y)


def keyed(function, **options):
    return functools.partial(function, key=KEY, **options)


def _pairs(x, y):
    """Each row with a classmate, and with the next row."""
    mates = np.roll(np.arange(len(x)), y.max() + 1)
    return np.vstack([x, x]), np.vstack([x[mates], np.roll(x, 1, axis=0)]), np.arange(2 * len(x)) < len(x)


def _in_batches(x, y):
    return zip(np.array_split(x, -(-len(x) // 1000)), np.array_split(y, -(-len(x) // 1000)), strict=True)


JOBS = {
    "rvml.fit": Job(rvml.fit, (1, 2, 1), 20_000),
    "rvml.fit, exact kernel": Job(keyed(rvml.fit, kernel=kernels.rbf, lam=1e-4), (3, 1, 1), 500),
    "rvml.fit, 200 anchors": Job(keyed(rvml.fit, kernel=kernels.rbf, lam=1e-4, anchors=200), (1, 1, 1), 20_000),
    "rvml.fit, transport": Job(keyed(rvml.fit, targets="transport", lam=1e-4), (2, 1, 1), 500),
    "rvml.fit_stream": Job(
        lambda x, y: rvml.fit_stream(_in_batches(x, y), num_classes=int(y.max()) + 1, lam=1e-4), (1, 2, 1), 20_000
    ),
    "rvml.cross_validate": Job(keyed(rvml.cross_validate), (2, 2, 1)),
    "rvml.search": Job(keyed(rvml.search), (3, 1, 1), 300),
    "maurer.fit": Job(keyed(maurer.fit), (2, 2, 1)),
    "maurer.fit, exact kernel": Job(keyed(maurer.fit, kernel=kernels.rbf), (3, 1, 1), 300),
    "maurer.fit_pairs": Job(keyed(maurer.fit_pairs), (1, 2, 1), arguments=_pairs),
    "maurer.solve_convex": Job(functools.partial(maurer.solve_convex, tol=1e-2), (1, 3, 1), 300, _pairs),
    "maurer.search, linear": Job(keyed(maurer.search, kernels=[None]), (2, 2, 1), 300),
    "adapt.fit": Job(keyed(adapt.fit), (3, 2, 1), 300),
    "adapt.fit_pairs": Job(lambda x, y: adapt.fit_pairs(x, np.roll(x, y.max() + 1, axis=0), key=KEY), (2, 2, 0), 500),
    "lmnn": Job(keyed(baselines.lmnn.fit), (2, 2, 1), 500),
    "gblmnn": Job(keyed(baselines.gblmnn.fit), (2, 2, 1), 300),
    "nca": Job(keyed(baselines.nca.fit), (2, 2, 1), 500),
    "mlkr": Job(keyed(baselines.mlkr.fit), (2, 2, 1), 500),
    "scml": Job(keyed(baselines.scml.fit), (2, 3, 1)),
    "scml, local": Job(keyed(baselines.scml.fit_local), (2, 3, 1), 500),
    "kpca": Job(lambda x, y: baselines.kpca.fit(x), (3, 1, 0), 300),
    "lfda": Job(baselines.lfda.fit, (2, 3, 1)),
    "rca": Job(baselines.rca.fit, (1, 3, 1)),
    **{name: Job(keyed(getattr(baselines, name).fit), (1, 3, 2)) for name in ("itml", "mmc", "lsml", "sdml")},
    "knn_accuracy": Job(evaluate.knn_accuracy, (2, 1, 0), 2000),
    "one_shot_error": Job(keyed(evaluate.one_shot_error), (1, 1, 1), 2000),
    "few_shot_accuracy": Job(keyed(evaluate.few_shot_accuracy), (1, 1, 0), 2000),
    "retrieval_scores": Job(evaluate.retrieval_scores, (2, 1, 0), 2000),
    "ranking_scores": Job(lambda x, y: evaluate.ranking_scores(x, x + x[::-1]), (2, 1, 0), 2000),
    **{
        name: Job(getattr(evaluate, name), (2, 1, 0), 2000)
        for name in ("pair_auc", "roc_curve", "equal_error_rate", "calibrate_threshold", "pair_risk")
    },
}


def warm_seconds(job, shape):
    """The second call's, unless the first is so long that compilation is lost in it."""
    data = job.arguments(*equal_classes(*shape).values())
    for _ in range(2):
        started = time.perf_counter()
        jax.block_until_ready(job.run(*data))
        if (seconds := time.perf_counter() - started) > 60:
            break
    return round(seconds, 4)


def growth(name):
    """The times at the usual size, then at ten times the rows, the columns and the classes."""
    job = JOBS[name]
    factors = np.vstack([np.ones(3, int), 1 + 9 * np.eye(3, dtype=int)])
    return [warm_seconds(job, shape.tolist()) for shape in factors * (job.rows, COLUMNS, CLASSES)]


def under_limit(name, kind):
    """In a process of its own. It prints the memory that it holds with its data, and later how the job ended."""
    data = JOBS[name].arguments(*equal_classes(*LARGE_SHAPES[kind]).values())
    print(psutil.Process().memory_info().rss, flush=True)
    try:
        jax.block_until_ready(JOBS[name].run(*data))
    except jaxml.TooLargeError:
        return print("refused")
    return print("done")


def watch(name, kind):
    """How the job ended, and its peak in GB beyond the data. One that is still running at the end is stopped."""
    command = [sys.executable, "-Wignore", "-c", "import sys, benchmarks.growth as g; g.under_limit(*sys.argv[1:])"]
    settings = {"env": os.environ | {"JAXML_MEMORY_GB": str(LIMIT_GB)}, "cwd": Path(__file__).parents[1]}
    with psutil.Popen([*command, name, kind], stdout=subprocess.PIPE, text=True, **settings) as process:
        before, peak, end = int(process.stdout.readline()), 0, time.perf_counter() + WATCHED_SECONDS
        while process.poll() is None and time.perf_counter() < end and peak < 4e9 * LIMIT_GB:
            peak = max(peak, process.memory_info().rss - before)
            time.sleep(0.02)
        running = process.poll() is None
        if running:
            process.kill()
        return [process.stdout.read().strip() or ("running" if running else "FAILED"), round(peak / 1e9, 2)]


def main():
    arguments = harness.parser(__doc__)
    arguments.add_argument("--jobs", nargs="+", choices=JOBS)
    arguments.add_argument("--memory", action="store_true", help=f"watch large jobs under a limit of {LIMIT_GB} GB")
    options = arguments.parse_args()
    results, rows = harness.Results("memory" if options.memory else "growth", options), []
    warnings.simplefilter("ignore", RuntimeWarning)
    for name in options.jobs or (["rca"] if options.quick else JOBS):
        if options.memory:
            found = results.measure(name, lambda name: [watch(name, kind) for kind in LARGE_SHAPES], name)
            rows.append([name, *(f"{end}, {peak:.2f} GB{' †' * (peak > LIMIT_GB)}" for end, peak in found)])
            continue
        usual, *larger = results.measure(name, growth, name)
        ratios = zip(np.divide(larger, usual), JOBS[name].powers, strict=True)
        cells = [f"{ratio:.1f} ({10**power}){' †' * bool(ratio > SLACK * 10**power)}" for ratio, power in ratios]
        rows.append([name, JOBS[name].rows, f"{usual:.2g}", *cells])
    if options.memory:
        print(harness.table(["Job", *("{} × {}, {} classes".format(*shape) for shape in LARGE_SHAPES.values())], rows))
    else:
        print(harness.table(["Job", "Rows", "Seconds", *(f"10× the {kind}" for kind in LARGE_SHAPES)], rows))


if __name__ == "__main__":
    main()
