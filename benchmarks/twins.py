"""Times each step that has a host version beside its JAX core. Every measurement runs in a new process."""

import itertools
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import jax
import numpy as np

from benchmarks import harness
from jaxml import evaluate, kernels, maurer, rvml
from jaxml._model import kernel as _kernel
from jaxml._model.features import Chain
from jaxml._neighbors import classmates
from jaxml._space import anchors, coordinates

LATER_CALLS = 3


def labelled(rows, columns, classes=10):
    random, y = np.random.default_rng(0), np.arange(rows, dtype=np.int32) % classes
    return (random.normal(size=(classes, columns))[y] + random.normal(size=(rows, columns))).astype(np.float32), y


def gaussian(columns):
    return _kernel.at_width(_kernel.bind(kernels.rbf, np.float32)[0], np.float32(0.25 / columns))


def cholesky(rows, columns):
    x = labelled(rows, columns)[0]
    return lambda: coordinates.exact(gaussian(columns), Chain(()), x, np.ones(rows, bool))


def pivoting(rows, columns):
    x = labelled(rows, columns)[0]
    return lambda: anchors.pivots(
        gaussian(columns), Chain(()), x.__getitem__, rows, np.random.default_rng(0), 1e-4, 1024, False
    )


def neighbours(rows, columns):
    x, y = labelled(rows, columns)
    return lambda: classmates.neighbors_by_class(x, y, 3, True)


def rankings(rows, columns):
    x, y = labelled(rows, columns)
    return lambda: evaluate.retrieval_scores(x, y)


def blocks(rows, columns):
    x, y = labelled(rows, columns)
    return lambda: rvml.fit(x, y, lam=1e-3)


def blocks_of_new_sizes(rows, columns):
    (x, y), sizes = labelled(rows, columns), itertools.count(rows, -1)
    return lambda: rvml.fit(x[: (size := next(sizes))], y[:size], lam=1e-3)


def descent(rows, columns):
    x, y = labelled(rows, columns)
    return lambda: maurer.fit(x, y, key=jax.random.key(0))


# Each step's job, its size, and the name to replace so that the core runs instead.
STEPS = {
    "Exact Cholesky factor": (cholesky, (4000, 256), "_space.coordinates.gaussian_factor", lambda *_: None),
    "Anchor pivoting": (pivoting, (20_000, 32), "_space.anchors._HostFactor", anchors._DeviceFactor),
    "Classmates by a table": (neighbours, (178, 13), "_neighbors.classmates._TABLE_ROWS", 0),
    "Classmates by k-d trees": (neighbours, (20_000, 4), "_neighbors.classmates._TREE_COLUMNS", 0),
    "Long rankings": (rankings, (5000, 64), "_neighbors.ranking._SHORT", np.inf),
    "Row blocks": (blocks, (1_000_000, 100), "_runtime.blocks._on_host", lambda *_: False),
    "Row blocks, a new row count each call": (
        blocks_of_new_sizes,
        (100_000, 100),
        "_runtime.blocks._on_host",
        lambda *_: False,
    ),
    "Descent driver": (descent, (178, 13), "_descent.loop.under_transform", lambda *_: True),
}


def seconds(step, by_core, shrink):
    """The time of the first call, and the least of the later ones."""
    job, (rows, columns), name, replacement = STEPS[step]
    call, times = job(max(rows // shrink, 178), columns), []
    jax.block_until_ready(jax.jit(lambda x: x + 1)(0))  # Starting JAX is no part of either version.
    if by_core:
        mock.patch(f"jaxml.{name}", replacement).start()
    for _ in range(1 + LATER_CALLS):
        start = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    return times[0], min(times[1:])


def in_new_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(seconds, *arguments).result()


def main():
    options = harness.parser(__doc__).parse_args()
    results, rows = harness.Results("twins", options), []
    for step, (_, size, *_) in STEPS.items():
        host, core = (
            results.measure(f"{step}: {name}", in_new_process, step, name == "core", 10 if options.quick else 1)
            for name in ("host", "core")
        )
        ratios = (f"{slow / fast:.1f}× ({fast:.2g} s)" for slow, fast in zip(core, host, strict=True))
        rows.append((step, "{:,} × {}".format(*size), *ratios))
    print(harness.table(("Step", "Rows × columns", "First call", "Later calls"), rows))


if __name__ == "__main__":
    main()
