"""How well the nearest gallery rows match each query's class."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxml._inputs import arrays, labels, settings
from jaxml._runtime.blocks import pad_rows
from jaxml._runtime.progress import bar
from jaxml._runtime.pytree import describe
from jaxml._solvers.neighbors import nearest
from jaxml.evaluate._embeddings import embeddings

_BLOCK_NEIGHBOURS = 2**21


class Retrieval(NamedTuple):
    """Means over the queries. R is the number of gallery rows of a query's class."""

    precision_at_k: float
    recall_at_k: float
    """The share of the R rows that are among the first k."""
    hit_rate_at_k: float
    """The share of queries with a match among the first k, which deep metric learning calls Recall@k."""
    r_precision: float
    map_at_r: float
    skipped: int
    """The queries left out because R is 0."""

    def __repr__(self) -> str:
        return describe("Retrieval", **self._asdict())


def retrieval_scores(
    z_gallery: Any,
    y_gallery: Any,
    z_query: Any = None,
    y_query: Any = None,
    k: int = 1,
    *,
    progress: bool | None = None,
) -> Retrieval:
    """Precision, recall and hit rate at `k`, R-precision and MAP@R (Musgrave, Belongie and Lim 2020).

    With no queries, each gallery row is a query among the others.

    >>> scores = retrieval_scores([[0.0], [1.0], [9.0]], ["a", "a", "b"])
    >>> scores.map_at_r, scores.skipped
    (1.0, 1)
    """
    if (z_query is None) != (y_query is None):
        raise ValueError("Pass both z_query and y_query, or neither.")
    settings.not_traced("retrieval_scores", z_gallery, y_gallery, z_query, y_query)
    within = z_query is None
    gallery, queries = embeddings(z_gallery=z_gallery, z_query=z_gallery if within else z_query)
    codes, wanted = labels.encode_together(y_gallery, "y_gallery", y_gallery if within else y_query, "y_query")
    arrays.same_length(gallery, "z_gallery", codes, "y_gallery")
    arrays.same_length(queries, "z_query", wanted, "y_query")
    if settings.count(k, "k") > len(gallery) - within:
        raise ValueError(f"k is {k}, but there are only {len(gallery) - within} rows to choose from.")
    relevant = np.bincount(codes, minlength=wanted.max() + 1)[wanted] - within
    scored = np.flatnonzero(relevant)
    if not len(scored):
        raise ValueError(f"None of the {len(queries)} queries has a gallery row of its class.")

    depth = max(k, int(relevant.max()))
    ranks, size = np.arange(1, depth + 1), min(max(_BLOCK_NEIGHBOURS // depth, 1), len(scored), 8192)
    gallery, queries, totals = jax.device_put(gallery), np.asarray(queries), np.zeros(5)
    for start in bar("retrieval", progress, range(0, len(scored), size)):
        rows = scored[start : start + size]
        padded = pad_rows(rows, size)
        index = np.asarray(nearest(queries[padded], gallery, depth, padded if within else None)[1])[: len(rows)]
        matches, r = codes[index] == wanted[rows, None], relevant[rows]
        found, early = matches[:, :k].sum(axis=1), matches & (ranks <= r[:, None])
        average_precision = (early * early.cumsum(axis=1) / ranks).sum(axis=1) / r
        totals += np.sum([found / k, found / r, found > 0, early.sum(axis=1) / r, average_precision], axis=1)
    return Retrieval._make([*(totals / len(scored)).tolist(), len(queries) - len(scored)])
