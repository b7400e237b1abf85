"""Searches on rows with ties or tight clusters, beside the same search on Gaussian rows. All times are warm."""

import functools
import timeit

import jax
import numpy as np

from benchmarks import harness
from jaxml import evaluate

ROWS, QUERIES, COLUMNS = 20_000, 4000, 64


def sets(random):
    def normal(rows=ROWS):
        return random.standard_normal((rows, COLUMNS), np.float32)

    def clusters(count, width):
        return normal(count)[random.integers(count, size=ROWS)] + width * normal()

    return {
        "Gaussian rows": normal(),
        "Sign codes": np.sign(normal()),
        "20 copies a row": random.permutation(normal(ROWS // 20).repeat(20, axis=0)),
        "100 clusters of width 0.01": clusters(100, 0.01),
        "10 clusters of width 0.01": clusters(10, 0.01),
        "10 clusters of width 0.001": clusters(10, 0.001),
        "300 clusters of width 0.001": clusters(300, 0.001),
        "2000 copies a row": clusters(10, 0),
    }


def seconds(call, *arguments):
    return min(timeit.repeat(lambda: jax.block_until_ready(call(*arguments)), number=1, repeat=8))


def minus_dot(a, b):
    return -a @ b.T


def main():
    options = harness.parser(__doc__).parse_args()
    results, data = harness.Results("hard_neighbours", options), sets(np.random.default_rng(0))
    times = {name: results.measure(name, seconds, evaluate.knn_search, z, z[:QUERIES], 10) for name, z in data.items()}
    rows = [(f"`knn_search`: {name}", time, time / times["Gaussian rows"]) for name, time in times.items()]
    documents = data["Gaussian rows"] / np.linalg.norm(data["Gaussian rows"], axis=1, keepdims=True)
    queries = documents[:1000] + 0.3 * data["Gaussian rows"][-1000:]
    plain, dot = (
        results.measure(name, seconds, functools.partial(evaluate.ranking_scores, dissimilarity=by), queries, documents)
        for name, by in (("Euclidean ranking", None), ("Ranking by a dot product", minus_dot))
    )
    rows += [("`ranking_scores`", plain, 1), ("`ranking_scores`, by a dot product", dot, dot / plain)]
    print(
        harness.table(
            ("Job", "Seconds", "Ratio"), [(name, f"{time:.2f}", f"{ratio:.1f}") for name, time, ratio in rows]
        )
    )


if __name__ == "__main__":
    main()
