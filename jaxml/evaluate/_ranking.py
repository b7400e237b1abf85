"""How high each query's own documents are ranked."""

from typing import Any, NamedTuple

import numpy as np

from jaxml._inputs import arrays, settings
from jaxml._runtime.progress import bar
from jaxml._runtime.pytree import describe
from jaxml._solvers import ranking
from jaxml.evaluate._embeddings import Dissimilarity, embeddings, raw_rows
from jaxml.typing import Numbers, Rows

# Most queries find a document this early, which spares them a ranking of all.
_FIRST_DEPTH = 32


class Ranking(NamedTuple):
    """Means over the queries."""

    mrr: float
    """1 over the rank of the first relevant document, however far down it is."""
    recall_at_k: float
    ndcg_at_k: float
    """With a document's grade as its gain."""
    skipped: int
    """The queries left out for having no relevant document."""

    def __repr__(self) -> str:
        return describe("Ranking", **self._asdict())


def _grades(relevant: Any, queries: int, documents: int) -> Any:
    from scipy.sparse import csr_array, issparse

    if relevant is None and queries > documents:
        raise ValueError(f"Query i goes with document i, but there are {queries} queries and {documents} documents.")
    given = np.arange(queries) if relevant is None else relevant
    given = given if issparse(given) else np.asarray(arrays.numbers(given, "relevant"))
    if given.shape == (queries,) and given.dtype.kind in "iu" and given.min() >= 0 and given.max() < documents:
        return csr_array((np.ones(queries), (np.arange(queries), given)), shape=(queries, documents))
    if given.shape != (queries, documents) or not given.min() >= 0:
        raise ValueError(
            f"relevant must hold a document's number for each of {queries} queries, or grades of at least 0 "
            f"in a matrix of shape {(queries, documents)}; got shape {given.shape}."
        )
    return csr_array(given, dtype=float)


def ranking_scores(
    z_queries: Rows,
    z_documents: Rows,
    k: int = 10,
    *,
    relevant: Numbers | Rows | None = None,
    dissimilarity: Dissimilarity | None = None,
    progress: bool | None = None,
) -> Ranking:
    """The mean reciprocal rank, and recall and nDCG at `k`, of a search by distance. Ties go to the earlier document.

    Args:
        z_queries: The queries' embeddings.
        z_documents: The documents'. By default document i is the one for query i, and any more are distractors.
        k: Where recall and nDCG cut the ranking.
        relevant: Each query's document by number, or a dense or sparse matrix of grades, queries by documents.
        dissimilarity: `dissimilarity(query_rows, document_rows)` replaces the Euclidean distance.

    Returns:
        A `Ranking`.

    Example:
        >>> ranking_scores([[0.0], [1.0]], [[0.8], [3.0]], k=1)
        Ranking(mrr=0.75, recall_at_k=0.5, ndcg_at_k=0.5, skipped=0)

    References:
        Järvelin and Kekäläinen, Cumulated Gain-based Evaluation of IR Techniques, ACM TOIS 20, 2002.
    """
    settings.not_traced("ranking_scores", z_queries, z_documents)
    named = {"z_documents": z_documents, "z_queries": z_queries}
    (documents, queries), measure = embeddings(**named) if dissimilarity is None else raw_rows(dissimilarity, **named)
    grades, k = _grades(relevant, len(queries), len(documents)), min(settings.count(k, "k"), len(documents))
    counts, discounts = (grades > 0).sum(axis=1), 1 / np.log2(np.arange(k) + 2)
    if not len(scored := np.flatnonzero(counts)):
        raise ValueError("relevant gives no query a document.")
    table, left = np.zeros((len(queries), 3)), scored
    with bar("ranking", progress, total=len(scored), unit=" queries") as shown:
        for depth in (min(max(k, _FIRST_DEPTH), len(documents)), len(documents)):
            for rows, index in ranking.in_blocks(queries, documents, left, depth, None, dissimilarity and measure):
                gains = grades[rows[:, None], np.asarray(index)].toarray()
                found = gains.any(axis=1)
                table[rows] = np.column_stack(
                    [found / (1 + (gains > 0).argmax(axis=1)), (gains[:, :k] > 0).sum(axis=1), gains[:, :k] @ discounts]
                )
                shown.update(found.sum())
            left = left[table[left, 0] == 0]
    best = [np.sort(row)[::-1][:k] for row in np.split(grades.data, grades.indptr[1:-1])]
    ideal = np.array([best[row] @ discounts[: len(best[row])] for row in scored])
    means = (table[scored] / np.column_stack([np.ones(len(scored)), counts[scored], ideal])).mean(axis=0)
    return Ranking._make([*means.tolist(), len(queries) - len(scored)])
