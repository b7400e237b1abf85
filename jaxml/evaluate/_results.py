"""What the retrieval scores return."""

from typing import Any, NamedTuple

from jaxml._runtime.pytree import describe


class Retrieval(NamedTuple):
    """Means over the queries. R is the number of gallery rows that match a query."""

    precision_at_k: float
    recall_at_k: float
    """The share of the R rows that are among the first k."""
    hit_rate_at_k: float
    """The share of queries with a match among the first k, which deep metric learning calls Recall@k."""
    r_precision: float
    map_at_r: float
    skipped: int
    """The queries left out because R is 0."""
    mean_average_precision: float | None = None
    """Over the whole ranking, if `full_map` asked for it."""
    by_class: "dict[Any, Retrieval] | None" = None
    """The same for the queries of each label, if `by_class` asked for it."""

    def __repr__(self) -> str:
        shown = {name: value for name, value in self._asdict().items() if value is not None and name != "by_class"}
        return describe("Retrieval", **shown)


class Ranking(NamedTuple):
    """Retrieval scores averaged over the queries. For several k, each score at k is a dictionary keyed by k."""

    mrr: float
    """The reciprocal rank of the first relevant document, with no cutoff."""
    recall_at_k: Any
    """The share of the relevant documents in the top k."""
    ndcg_at_k: Any
    """The nDCG of the top k, with a document's grade as its gain."""
    skipped: int
    """The number of queries left out because they have no relevant document."""
    precision_at_k: Any = None
    """The share of the top k that is relevant."""
    map_at_k: Any = None
    """The sum of the precisions at the relevant documents in the top k, over the number of all relevant ones."""
    mrr_at_k: Any = None
    """The reciprocal rank of the first relevant document, or 0 if it is not in the top k."""
    by_query: "Ranking | None" = None
    """With `by_query=True`, a `Ranking` whose fields have one entry per query. A skipped query scores NaN."""

    def __repr__(self) -> str:
        scores = {"mrr": self.mrr}
        for name, value in (("recall_at", self.recall_at_k), ("ndcg_at", self.ndcg_at_k)):
            scores |= {f"{name}_{k}": each for k, each in (value if isinstance(value, dict) else {"k": value}).items()}
        return describe("Ranking", **scores, skipped=self.skipped)
