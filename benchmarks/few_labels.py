"""RVML with 2 or 5 labels a class and many unlabelled rows, beside the same labels alone."""

import functools
import multiprocessing
import resource
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np
from sklearn.datasets import load_digits
from sklearn.preprocessing import normalize

from benchmarks import harness
from jaxml import adapt, datasets, evaluate, kernels, rvml, virtual_points

# The settings were fixed before the last set was run.
SETS = ("banking77", "mnist", "isolet", "cifar40_dino", "digits")
# In one, a class has 16 times the others' labels. In the other, each class has 0.7 times the rows of the one before.
LOPSIDED = ("digits, lopsided labels", "digits, lopsided classes")
SEEDS = 3
RBF = {"kernel": kernels.rbf, "standardize": False}
EQUAL_SHARES = functools.partial(virtual_points.propagate, shares="equal")
METHODS = {
    "Input": lambda x, y: lambda rows: rows,
    "RVML on the labelled rows": lambda x, y: rvml.fit(x, y, unlabeled=-1, **RBF).metric,
    "Propagated RVML": lambda x, y: rvml.fit(x, y, unlabeled=-1, targets="propagate", **RBF).metric,
    'With `shares="equal"`': lambda x, y: rvml.fit(x, y, unlabeled=-1, targets=EQUAL_SHARES, **RBF).metric,
    "`adapt.fit`": lambda x, y: adapt.fit(x, y, key=jax.random.key(0), unlabeled=-1, new_classes=0).metric,
}


@functools.cache
def load(name):
    data = dict(zip("xy", load_digits(return_X_y=True), strict=True)) if name == "digits" else datasets.load(name)
    if name == "cifar40_dino":
        train, test = np.split(np.random.default_rng(0).permutation(len(data["y"])), [2000])
        x, y, x_test, y_test = data["x"][train], data["y"][train], data["x"][test], data["y"][test]
    else:
        x, y, x_test, y_test = harness.split(data)
    x, x_test = (normalize(np.float32(rows).reshape(len(rows), -1)) for rows in (x, x_test))
    return x, y.astype(int), x_test, y_test.astype(int)


def thinned(x, y):
    classes = (np.flatnonzero(y == label) for label in np.unique(y))
    kept = np.concatenate([rows[: int(np.ceil(len(rows) * 0.7**place))] for place, rows in enumerate(classes)])
    return x[kept], y[kept]


def accuracy(name, method, labels, seed):
    """1-NN on the test rows, among the labelled ones."""
    (x, y, x_test, y_test), random = load(name.partition(",")[0]), np.random.default_rng(seed)
    if name == LOPSIDED[1]:
        (x, y), (x_test, y_test) = thinned(x, y), thinned(x_test, y_test)
    counts = {label: labels * (16 if name == LOPSIDED[0] and label == 0 else 1) for label in np.unique(y)}
    known = np.concatenate([random.permutation(np.flatnonzero(y == label))[:count] for label, count in counts.items()])
    with warnings.catch_warnings(action="ignore"):
        metric = METHODS[method](x, np.where(np.isin(np.arange(len(y)), known), y, -1))
    return 100 * float(evaluate.knn_accuracy(metric(x[known]), y[known], metric(x_test), y_test, k=1))


def cost(rows):
    """The seconds of a first call and of a second one, and the peak GB, with one label in a hundred."""
    random, y = np.random.default_rng(0), np.arange(rows) % 10
    x = normalize(random.standard_normal((rows, 384), np.float32) + np.float32(random.normal(0, 0.4, (10, 384)))[y])
    y[rows // 100 :], times = -1, []
    for _ in range(2):
        start = time.perf_counter()
        fit = rvml.fit(x, y, unlabeled=-1, targets="propagate", anchors=1000, key=jax.random.key(0), **RBF)
        jax.block_until_ready(fit)
        times.append(time.perf_counter() - start)
    return *times, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def main():
    options = harness.parser(__doc__).parse_args()
    results, seeds = harness.Results("few_labels", options), range(1 if options.quick else SEEDS)
    for rows in (5000,) if options.quick else (5000, 50_000):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            found = results.measure(f"cost {rows}", lambda rows=rows: pool.submit(cost, rows).result())
        print("{} rows: {:.1f} s at first, then {:.1f} s, in {:.2f} GB".format(rows, *found))

    def cell(name, method):
        def mean(labels):
            runs = ((name, method, labels, seed) for seed in seeds)
            return np.mean([results.measure(" ".join(map(str, run)), accuracy, *run) for run in runs])

        return f"{'-' if 'adapt' in method else f'{mean(2):.1f}'} / {mean(5):.1f}"

    names = SETS[-1:] if options.quick else SETS + LOPSIDED
    print(harness.table(("Set", *METHODS), [(name, *(cell(name, each) for each in METHODS)) for name in names]))


if __name__ == "__main__":
    main()
