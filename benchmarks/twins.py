"""Times whole public calls with and without each step's second version. Every measurement runs in a new process."""

import itertools
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import jax
import numpy as np

from benchmarks import harness
from jaxml import evaluate, kernels, maurer, rvml
from jaxml._space import anchors
from jaxml.baselines import lfda, scml
from jaxml.evaluate import _tally

LATER_CALLS = 3
_SHRINKING = itertools.count()


def labelled(rows, columns, classes=10):
    random, y = np.random.default_rng(0), np.arange(rows, dtype=np.int32) % classes
    return (random.normal(size=(classes, columns))[y] + random.normal(size=(rows, columns))).astype(np.float32), y


def with_fewer_rows_each_time(x, y, key):
    size = len(x) - next(_SHRINKING)
    return rvml.fit(x[:size], y[:size], lam=1e-3)


CALLS = {
    "`rvml.fit`": lambda x, y, key: rvml.fit(x, y, lam=1e-3),
    "`rvml.fit`, with a new row count each call": with_fewer_rows_each_time,
    "`rvml.fit`, anchored": lambda x, y, key: rvml.fit(x, y, key=key, kernel=kernels.rbf, anchors="auto", lam=1e-4),
    "`rvml.cross_validate`": lambda x, y, key: rvml.cross_validate(x, y, key=key),
    "`maurer.fit`": lambda x, y, key: maurer.fit(x, y, key=key),
    "`maurer.fit`, RBF": lambda x, y, key: maurer.fit(x, y, key=key, kernel=kernels.rbf),
    "`scml.fit`": lambda x, y, key: scml.fit(x, y, key=key),
    "`lfda.fit`": lambda x, y, key: lfda.fit(x, y),
    "`retrieval_scores`": lambda x, y, key: evaluate.retrieval_scores(x, y),
    "`pair_auc`": lambda x, y, key: evaluate.pair_auc(x, y),
}

# Each step's public call and size, and the name to replace so that only the first version runs.
STEPS = {
    "Small steps in NumPy": ("`rvml.fit`", (178, 13), "_runtime.compilation.is_small", lambda *_: False),
    "Row blocks": (
        "`rvml.fit`, with a new row count each call",
        (100_000, 100),
        "_runtime.blocks._on_host",
        lambda *_: False,
    ),
    "A descent's chunks": ("`maurer.fit`", (178, 13), "_descent.loop.under_transform", lambda *_: True),
    "Exact Cholesky factor": ("`maurer.fit`, RBF", (4000, 256), "_space.coordinates.gaussian_factor", lambda *_: None),
    "Anchor pivoting": ("`rvml.fit`, anchored", (20_000, 32), "_space.anchors._HostFactor", anchors._DeviceFactor),
    "Classmates by a table": ("`scml.fit`", (178, 13), "_neighbors.classmates._TABLE_ROWS", 0),
    "Classmates by k-d trees": ("`scml.fit`", (4000, 4), "_neighbors.classmates._TREE_COLUMNS", 0),
    "Long rankings": ("`retrieval_scores`", (5000, 64), "_neighbors.ranking._SHORT", np.inf),
    "Sorting pairs' distances": ("`pair_auc`", (2000, 64), "evaluate._tally.of_listed", _tally._of_listed_in_jax),
    "Finding copies": ("`rvml.cross_validate`", (500, 13), "_selection.copies._TABLE_ROWS", 0),
    "LFDA class by class": ("`lfda.fit`", (5000, 64), "baselines.lfda._pulls_by_class", lfda._pulls),
}


def seconds(step, by_core, shrink):
    """The time of the first call, and the least of the later ones."""
    call, (rows, columns), name, replacement = STEPS[step]
    data, times = (*labelled(max(rows // shrink, 178), columns), jax.random.key(0)), []
    jax.block_until_ready(jax.jit(lambda x: x + 1)(0))  # Starting JAX is no part of either version.
    if by_core:
        mock.patch(f"jaxml.{name}", replacement).start()
    for _ in range(1 + LATER_CALLS):
        start = time.perf_counter()
        jax.block_until_ready(CALLS[call](*data))
        times.append(time.perf_counter() - start)
    return times[0], min(times[1:])


def in_new_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(seconds, *arguments).result()


def main():
    options = harness.parser(__doc__).parse_args()
    results, rows = harness.Results("twins", options), []
    for step, (call, size, *_) in STEPS.items():
        host, core = (
            results.measure(f"{step}: {name}", in_new_process, step, name == "core", 10 if options.quick else 1)
            for name in ("host", "core")
        )
        ratios = (f"{slow / fast:.1f}× ({fast:.2g} s)" for slow, fast in zip(core, host, strict=True))
        rows.append((step, call, "{:,} × {}".format(*size), *ratios))
    print(harness.table(("Step", "Call", "Rows × columns", "First call", "Later calls"), rows))


if __name__ == "__main__":
    main()
