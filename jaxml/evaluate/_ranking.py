"""Retrieval scores (MRR, recall and nDCG), which measure how high each query's relevant documents are ranked."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxml._inputs import arrays, judgements, settings
from jaxml._inputs.settings import nan_unless
from jaxml._neighbors import ranking
from jaxml._runtime.blocks import map_rows, with_settings
from jaxml._runtime.numerics import dot, nonzero
from jaxml._runtime.placement import gather_shards
from jaxml._runtime.tracing import broadcasting, in_float64, is_traced, under_transform
from jaxml._runtime.types import AnyArray, Flag
from jaxml.evaluate import _results, _ties
from jaxml.evaluate._embeddings import Dissimilarity, Embeddings, count_beside, embeddings, mean
from jaxml.typing import Judgements, Rows

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# The first pass ranks at least this many documents. Most queries have a relevant one among them and need no more.
_FIRST_DEPTH = 32
_SCORES_AT_K = 5


class _JudgementTable(NamedTuple):
    """Relevance grades in a fixed-shape table that can be traced, with one row per query."""

    grades: AnyArray
    documents: AnyArray | None
    """The document that each grade is for, or None if there is a column for every document."""

    def dense(self, shape: tuple[int, ...]) -> AnyArray:
        if self.documents is None:
            return self.grades
        return jnp.zeros(shape, self.grades.dtype).at[jnp.arange(shape[0])[:, None], self.documents].max(self.grades)


def _listed(given: Judgements, name: str, shape: tuple[int, int]) -> tuple[_JudgementTable, Flag]:
    """The relevance grades in a static shape, for use under a trace, and whether they are valid."""
    if not is_traced(given):
        sparse = judgements.grades(given, name, shape)
        lengths = np.diff(sparse.indptr)
        filled = np.arange(lengths.max()) < lengths[:, None]
        grades, numbers = np.zeros(filled.shape), np.zeros(filled.shape, np.int32)
        grades[filled], numbers[filled] = sparse.data, sparse.indices
        return _JudgementTable(grades, numbers), True
    table = gather_shards(arrays.numbers(given, name))
    if judgements.lists_documents(table, shape):
        table = arrays.flat(table)
        return _JudgementTable(np.ones(table.shape), table), (table.min() >= 0) & (table.max() < shape[1])
    if table.shape != shape:
        raise judgements.wrong_shape(name, table.shape, shape)
    return _JudgementTable(table.astype(float), None), ((table >= 0) & jnp.isfinite(table)).all()


def _discounted(gains: AnyArray) -> AnyArray:
    return dot(gains, (1 / np.log2(np.arange(gains.shape[-1]) + 2)).astype(gains.dtype))


def _moved_last(excluded: Array, values: AnyArray, gains: Array) -> tuple[Array, ...]:
    order = jnp.argsort(excluded, axis=1, stable=True)
    return tuple(jnp.take_along_axis(each, order, axis=1) for each in (excluded, values, gains))


def _by_query(counts: AnyArray, best: AnyArray, cuts: tuple[int, ...], at: _ties.Expected) -> Array:
    """Return each query's reciprocal rank, five scores at each cutoff, and whether it has a relevant document.

    `counts` holds each query's number of relevant documents, and `best` its highest grades in descending order.
    """
    places = np.arange(1, at.hit.shape[1] + 1)
    reciprocal_rank = (at.first_hit / places).sum(axis=1)
    recalls = [at.hit[:, :k].sum(axis=1) / nonzero(counts) for k in cuts]
    ndcgs = [_discounted(at.gain[:, :k]) / nonzero(_discounted(best[:, :k])) for k in cuts]
    precisions = [at.hit[:, :k].sum(axis=1) / k for k in cuts]
    maps = [(at.hits_so_far[:, :k] / places[:k]).sum(axis=1) / nonzero(counts) for k in cuts]
    mrrs = [(at.first_hit[:, :k] / places[:k]).sum(axis=1) for k in cuts]
    return jnp.column_stack([reciprocal_rank, *recalls, *ndcgs, *precisions, *maps, *mrrs, counts > 0])


def _of_whole_ranking(
    cuts: tuple[int, ...], ranked: ranking.Ranked, _: None, asked: tuple[_JudgementTable, _JudgementTable | None]
) -> AnyArray:
    # Without the barrier, XLA would sort constant judgements while it compiles, and very slowly.
    (relevant, exclude), (values, rows), excluded = lax.optimization_barrier(asked), ranked, None
    grades = relevant.dense(rows.shape) * (1 if exclude is None else exclude.dense(rows.shape) == 0)
    gains = jnp.take_along_axis(grades, rows, axis=1)
    if exclude is not None:
        excluded, values, gains = _moved_last(
            jnp.take_along_axis(exclude.dense(rows.shape), rows, 1) > 0, values, gains
        )
    best = lax.top_k(grades, min(max(cuts), rows.shape[1]))[0]
    return _ties.scored(functools.partial(_by_query, (grades > 0).sum(axis=1), best, cuts), values, gains, excluded)


def _of_lists(
    cuts: tuple[int, ...], spare: Array, values: Array, gains: Array, excluded: Array | None, counts: Array, best: Array
) -> tuple[AnyArray, AnyArray]:
    """The scores from the top of each ranking, and whether a longer list could change them.

    Up to `spare` places of a list may be `excluded`.
    """
    if excluded is not None:
        excluded, values, gains = _moved_last(excluded, values, gains)
    depth = values.shape[1]
    needed = jnp.maximum(max(cuts), 1 + jnp.where(gains.any(axis=1), (gains > 0).argmax(axis=1), depth))
    last = values[:, jnp.maximum(depth - spare - 1, 0), None]
    is_cut = ((values < last) & (jnp.arange(depth) < depth - spare)).sum(axis=1) < needed
    return _ties.scored(functools.partial(_by_query, counts, best, cuts), values, gains, excluded), is_cut


def _on_host(
    z: Embeddings, grades: "csr_array", exclude: "csr_array | None", cuts: tuple[int, ...], progress: bool | None
) -> np.ndarray:
    """Compute per-query scores from the top documents, ranking the whole corpus only for queries that need it."""
    (documents, queries), spare = z.sets, 0 if exclude is None else int(np.diff(exclude.indptr).max())
    grades = grades if exclude is None else grades - grades.multiply(exclude > 0)
    counts, k = (grades > 0).sum(axis=1), max(cuts)
    if not counts.any():
        raise ValueError(f"relevant gives no query a document{' that is not excluded' * (exclude is not None)}.")
    best = np.zeros((len(queries), min(k, counts.max())))
    for highest, row in zip(best, np.split(grades.data, grades.indptr[1:-1]), strict=True):
        highest[: len(row)] = np.sort(row)[::-1][: len(highest)]

    def of_block(rows: np.ndarray, ranked: ranking.Ranked) -> tuple[AnyArray, AnyArray]:
        found = rows[:, None], np.asarray(ranked.rows)
        barred = None if exclude is None else exclude[found].toarray() > 0
        score = functools.partial(map_rows, with_settings(_of_lists, (cuts,)), width=4 * ranked.rows.shape[1])
        return in_float64(
            score, spare, np.asarray(ranked.values), grades[found].toarray(), barred, counts[rows], best[rows]
        )

    depth = max(k + 1 + spare, _FIRST_DEPTH)
    table, scored = np.zeros((len(queries), 2 + _SCORES_AT_K * len(cuts))), np.flatnonzero(counts)
    return ranking.in_two_passes(of_block, table, queries, documents, scored, depth, None, z.dissimilarity, progress)


@broadcasting()
def ranking_scores(
    z_queries: Rows,
    z_documents: Rows,
    k: int | Sequence[int] = 10,
    *,
    relevant: Judgements | None = None,
    exclude: Judgements | None = None,
    by_query: bool = False,
    dissimilarity: Dissimilarity | None = None,
    progress: bool | None = None,
) -> _results.Ranking:
    """Evaluate nearest-neighbour retrieval by MRR, and by recall, nDCG, precision, MAP and MRR at k, as trec_eval does.

    A query with no relevant document is left out and counted in `skipped`, where trec_eval would score it 0.
    Where documents tie, each score is averaged over all their possible orders, as in scikit-learn.
    Under a trace, every query ranks all the documents, which takes longer than an eager call on a large corpus.

    Args:
        z_queries: Each row is the embedding of a query.
        z_documents: Each row is the embedding of a document. By default document i is the only one relevant to
            query i, and any further documents are distractors.
        k: The scores at k count this many top documents. For several values, each is a dictionary keyed by k.
        relevant: This gives each query's relevant documents, by row number. Pass one for each query, a list for each
            query, a dictionary {query: {document: grade}}, or a dense or sparse matrix of grades, queries by documents.
        exclude: These documents, such as the query itself, are removed from a query's ranking. It takes the same
            forms as `relevant`.
        by_query: If True, the result's `by_query` also holds each query's own scores.
        dissimilarity: `dissimilarity(query_rows, document_rows)` replaces the Euclidean distance.
        progress: True shows a progress bar and False hides it. None shows one on long, interactive jobs.

    Returns:
        A `Ranking`.

    Examples:
        >>> ranking_scores([[0.0], [1.0]], [[0.8], [3.0]], k=1)
        Ranking(mrr=0.75, recall_at_k=0.5, ndcg_at_k=0.5, skipped=0)
        >>> ranking_scores([[0.0]], [[1.0], [2.0], [3.0]], k=(1, 2), relevant=[[1, 2]], exclude=[[0]]).recall_at_k
        {1: 0.5, 2: 1.0}

    References:
        Järvelin and Kekäläinen, Cumulated Gain-based Evaluation of IR Techniques, ACM TOIS 20, 2002.
    """
    z = embeddings({"z_documents": z_documents, "z_queries": z_queries}, dissimilarity)
    (documents, queries), valid, several = z.sets, z.valid, bool(arrays.shape(k))
    shape, cuts = (len(queries), len(documents)), tuple(settings.count(each, "k") for each in (k if several else [k]))  # type: ignore[union-attr]
    if not cuts:
        raise ValueError("k must be a number, or a list of at least one.")
    if relevant is None and len(queries) > len(documents):
        raise ValueError(f"Query i goes with document i, but there are {shape[0]} queries and {shape[1]} documents.")
    relevant = np.arange(len(queries)) if relevant is None else relevant
    table: AnyArray
    if under_transform(z, [each for each in (relevant, exclude) if not isinstance(each, dict)]):
        grades, valid_grades = _listed(relevant, "relevant", shape)
        barred, valid_barred = (None, True) if exclude is None else _listed(exclude, "exclude", shape)
        score, valid = with_settings(_of_whole_ranking, (cuts,)), valid & valid_grades & valid_barred
        table = ranking.map_ranked(score, None, (grades, barred), queries, documents, shape[1], None, z.dissimilarity)
    else:
        sparse = None if exclude is None else judgements.grades(exclude, "exclude", shape)
        table = _on_host(z, judgements.grades(relevant, "relevant", shape), sparse, cuts, progress)

    def result(columns: list[Any], skipped: Any) -> _results.Ranking:
        parts = (columns[start : start + len(cuts)] for start in range(1, len(columns), len(cuts)))
        recall, ndcg, *others = (dict(zip(cuts, part, strict=True)) if several else part[0] for part in parts)
        return _results.Ranking._make([columns[0], recall, ndcg, skipped, *others, None])

    sums, scored = table.sum(axis=0), table[:, -1] > 0
    means = [mean(total / sums[-1], valid) for total in sums[:-1]]
    each = result([nan_unless(scored & valid, column) for column in table.T[:-1]], ~scored) if by_query else None
    return result(means, count_beside(means[0], (~scored).sum()))._replace(by_query=each)
