"""Linear RVML on sparse rows, beside scikit-learn's Ridge. Each measurement runs in a new process."""

import functools
import json
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np
from scipy.sparse import csr_array
from sklearn.feature_extraction.text import TfidfTransformer, TfidfVectorizer
from sklearn.linear_model import Ridge

from benchmarks import harness
from jaxml import datasets, evaluate, rvml

LAM = 1e-4


def newsgroups():
    data, tfidf = datasets.load("news20"), TfidfTransformer(sublinear_tf=True)
    parts = ([data[f"{name}_{side}"] for name in ("data", "indices", "indptr")] for side in ("train", "test"))
    x, x_test = (csr_array(tuple(each), (len(each[2]) - 1, 30_000), np.float32) for each in parts)
    return tfidf.fit_transform(x), data["y_train"], tfidf.transform(x_test), data["y_test"]


def intents(path):
    """CLINC150 (Larson and others, 2019), as words and pairs of words."""
    data, tfidf = json.loads(path.read_text()), TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, dtype=np.float32)
    (texts, y), (test_texts, y_test) = (zip(*data[side], strict=True) for side in ("train", "test"))
    names, y = np.unique(y, return_inverse=True)
    return tfidf.fit_transform(texts), y, tfidf.transform(test_texts), np.searchsorted(names, y_test)


def million_columns():
    """Ten classes, each of which draws a fifth of its 50 entries from a thousand columns of its own."""
    random, y = np.random.default_rng(0), np.arange(202_000) % 10
    columns = np.hstack([random.integers(10**6, size=(len(y), 40)), random.integers(1000, size=(len(y), 10))])
    columns[:, 40:] += 1000 * y[:, None]
    entries = np.full(columns.size, 50**-0.5, np.float32), np.int32(columns.ravel()), np.int32(50 * np.arange(202_001))
    x = csr_array(entries, (len(y), 10**6))
    return x[2000:], y[2000:], x[:2000], y[:2000]


def ridge(x, y):
    points = np.eye(y.max() + 1, dtype=np.float32)[y]
    return Ridge(alpha=LAM * len(y), solver="sparse_cg").fit(x, points).predict


SETS = {"20 Newsgroups": newsgroups, "200,000 × 1,000,000": million_columns}
METHODS = {
    "`Ridge`, λ = 1e-4": ridge,
    "`rvml.fit`, λ = 1e-4": lambda x, y: rvml.fit(x, y, lam=LAM, standardize=False).metric,
    "`rvml.fit`, default λ": lambda x, y: rvml.fit(x, y, standardize=False).metric,
}


def run(load, method):
    """The seconds of a first call and of the best later one, the peak GB, and the 10-NN accuracy."""
    (x, y, x_test, y_test), times = load(), []
    for _ in range(3):
        start = time.perf_counter()
        embed = jax.block_until_ready(METHODS[method](x, y))
        times.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return times[0], min(times[1:]), peak, 100 * float(evaluate.knn_accuracy(embed(x), y, embed(x_test), y_test, k=10))


def in_new_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(run, *arguments).result()


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--clinc", type=Path, help="data/data_full.json, from a clone of clinc/oos-eval")
    options = parser.parse_args()
    sets = SETS | ({"CLINC150": functools.partial(intents, options.clinc)} if options.clinc else {})
    results, rows = harness.Results("sparse_rows", options), []
    for name in list(sets)[: 1 if options.quick else None]:
        for method in METHODS:
            found = results.measure(f"{name}: {method}", in_new_process, sets[name], method)
            rows.append((name, method, *(f"{value:.3g}" for value in found)))
    print(harness.table(("Set", "Call", "First call (s)", "Later calls (s)", "Peak GB", "10-NN accuracy"), rows))


if __name__ == "__main__":
    main()
