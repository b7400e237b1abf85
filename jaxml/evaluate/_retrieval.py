"""How well the nearest gallery rows match each query's class or classes."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxml._inputs import arrays, labels, settings
from jaxml._runtime.compilation import compiled
from jaxml._runtime.numerics import dot, segment_sum
from jaxml._runtime.padding import padded_size
from jaxml._runtime.progress import bar
from jaxml._runtime.pytree import describe
from jaxml._runtime.tracing import accelerator_path, namespace, to_device
from jaxml._solvers import ranking
from jaxml.evaluate._embeddings import Dissimilarity, embeddings, raw_rows
from jaxml.typing import Labels, Numbers, Rows


class _Means(NamedTuple):
    precision_at_k: float
    recall_at_k: float
    """The share of the R rows that are among the first k."""
    hit_rate_at_k: float
    """The share of queries with a match among the first k, which deep metric learning calls Recall@k."""
    r_precision: float
    map_at_r: float
    skipped: int
    """The queries left out because R is 0."""


class Retrieval(_Means):
    """Means over the queries, as a named tuple. R is the number of gallery rows that match a query."""

    mean_average_precision: float | None = None
    """Over the whole ranking, if `full_map` asked for it."""
    by_class: "dict[Any, Retrieval] | None" = None
    """The same for the queries of each label, if `by_class` asked for it."""

    def __repr__(self) -> str:
        full = {} if self.mean_average_precision is None else {"mean_average_precision": self.mean_average_precision}
        return describe("Retrieval", **self._asdict(), **full)


def _summary(sums: np.ndarray, scored: int, queries: int, full: bool) -> Retrieval:
    *means, whole = (sums / scored).tolist()
    found = Retrieval._make([*means, int(queries - scored)])
    if full:
        found.mean_average_precision = whole
    return found


def _by_query(index: Any, codes: Any, wanted: Any, own: Any, r: Any, k: int) -> Array:
    """Each query's scores. `codes` are classes, or words of bits for rows with several."""
    xp, ranks = namespace(index), np.arange(1, index.shape[1] + 1, dtype=r.dtype)
    matches = codes[index] == wanted[:, None] if codes.ndim == 1 else (codes[index] & wanted[:, None]).any(axis=2)
    matches &= index != own[:, None]
    precisions = matches * xp.cumsum(matches, axis=1, dtype="int32").astype(r.dtype)
    found, early = matches[:, :k].sum(axis=1), ranks <= r[:, None]
    sums = [found, (matches & early).sum(axis=1), dot(precisions * early, 1 / ranks), dot(precisions, 1 / ranks)]
    recall, *rest = (total / r for total in sums)
    return xp.column_stack([found / k, recall, found > 0, *rest])


_on_device = compiled(("k",))(_by_query)


def _single_labels(y_gallery: Any, y_query: Any) -> tuple[Any, ...]:
    codes, wanted = labels.encode_together(y_gallery, "y_gallery", y_query, "y_query")
    return codes, wanted, np.bincount(codes, minlength=wanted.max() + 1)[wanted]


def _several_labels(y_gallery: Any, y_query: Any) -> tuple[Any, ...]:
    flags, asked = labels.flags(y_gallery, "y_gallery"), labels.flags(y_query, "y_query")
    arrays.same_width(asked, "y_query", flags, "y_gallery")
    (kinds, counts), (questions, place) = (
        np.unique(flags, axis=0, return_counts=True),
        np.unique(asked, axis=0, return_inverse=True),
    )
    blocks = np.array_split(questions.astype(np.float32), 1 + len(questions) * len(kinds) // 2**22)
    relevant = np.concatenate([(block @ kinds.T.astype(np.float32) > 0) @ counts for block in blocks])
    return np.packbits(flags, axis=1), np.packbits(asked, axis=1), relevant[place.ravel()]


def _own_rows(in_gallery: Any, queries: Any, gallery: Any) -> np.ndarray:
    own = np.asarray(arrays.numbers(in_gallery, "in_gallery"))
    arrays.same_length(queries, "z_query", own, "in_gallery")
    if own.ndim != 1 or own.dtype.kind not in "iu" or own.min() < -1 or own.max() >= len(gallery):
        raise ValueError(
            f"in_gallery must hold each query's gallery row, from 0 to {len(gallery) - 1}, or -1 for none."
        )
    return own.astype(np.int32)


def retrieval_scores(
    z_gallery: Rows,
    y_gallery: Labels,
    z_query: Rows | None = None,
    y_query: Labels | None = None,
    k: int = 1,
    *,
    in_gallery: Numbers | None = None,
    dissimilarity: Dissimilarity | None = None,
    full_map: bool = False,
    by_class: bool = False,
    progress: bool | None = None,
) -> Retrieval:
    """Precision, recall and hit rate at `k`, R-precision and MAP@R.

    Args:
        z_gallery: The embeddings to search.
        y_gallery: One label a row, or a matrix of flags with a column for each label. Rows that share one match.
        z_query: Without queries, each gallery row is a query among the others.
        y_query: Their labels, in the same form.
        k: Where the scores at k cut the ranking.
        in_gallery: For queries that are in the gallery too, each one's row there, or -1. It is not retrieved.
        dissimilarity: `dissimilarity(query_rows, gallery_rows)` replaces the Euclidean distance.
        full_map: Also rank the whole gallery, for `mean_average_precision`.
        by_class: Also give the scores of each label's queries.

    Returns:
        A `Retrieval`. Queries with no match in the gallery are left out and counted.

    Example:
        >>> scores = retrieval_scores([[0.0], [1.0], [9.0]], ["a", "a", "b"])
        >>> scores.map_at_r, scores.skipped
        (1.0, 1)

    References:
        Musgrave, Belongie and Lim, A Metric Learning Reality Check, ECCV 2020.
    """
    if (z_query is None) != (y_query is None) or (z_query is None and in_gallery is not None):
        raise ValueError("Pass both z_query and y_query, or neither. in_gallery needs both.")
    settings.not_traced("retrieval_scores", z_gallery, y_gallery, z_query, y_query)
    named = {"z_gallery": z_gallery} | ({} if z_query is None else {"z_query": z_query})
    found, measure = embeddings(**named) if dissimilarity is None else raw_rows(dissimilarity, **named)
    gallery, queries, y_query = found[0], found[-1], y_gallery if y_query is None else y_query
    several = labels.are_flags(y_gallery)
    codes, wanted, relevant = (_several_labels if several else _single_labels)(y_gallery, y_query)
    arrays.same_length(gallery, "z_gallery", codes, "y_gallery")
    arrays.same_length(queries, "z_query", wanted, "y_query")
    own = np.arange(len(queries), dtype=np.int32) if z_query is None else np.full(len(queries), -1, np.int32)
    own = own if in_gallery is None else _own_rows(in_gallery, queries, gallery)
    relevant = relevant - (own >= 0) * ((codes[own] & wanted).any(axis=1) if several else codes[own] == wanted)
    if settings.count(k, "k") > (available := len(gallery) - bool(own.max() >= 0)):
        raise ValueError(f"k is {k}, but there are only {available} rows to choose from.")
    if not len(scored := np.flatnonzero(relevant)):
        raise ValueError(f"None of the {len(queries)} queries has a gallery row of its class.")

    # A few depths let galleries share a program.
    depth = len(gallery) if full_map else min(padded_size(max(k, int(relevant.max())), least=4), len(gallery))
    table, resident = np.zeros((len(queries), 6)), to_device(codes) if accelerator_path() else None
    with bar("retrieval", progress, total=len(scored), unit=" queries") as shown:
        excluded, measure = own if own.max() >= 0 else None, None if dissimilarity is None else measure  # type: ignore[assignment]
        for rows, index in ranking.in_blocks(queries, gallery, scored, depth, excluded, measure):
            if isinstance(index, np.ndarray) or resident is None:
                table[rows] = _by_query(
                    np.asarray(index), codes, wanted[rows], own[rows], relevant[rows].astype(float), k
                )
            else:
                table[rows] = _on_device(index, resident, wanted[rows], own[rows], relevant[rows].astype(np.float32), k)
            shown.update(len(rows))
    result = _summary(table.sum(axis=0), len(scored), len(queries), full_map)
    if by_class:
        result.by_class = _for_each_label(
            np.column_stack([table, relevant > 0, np.ones(len(table))]), y_query, full_map
        )
    return result


def _for_each_label(table: np.ndarray, y: Any, full: bool) -> dict[Any, Retrieval]:
    """`table` has each query's scores, whether it was scored, and 1."""
    if labels.are_flags(y):
        sums = labels.flags(y, "y_query").T @ table
        names = list(range(len(sums)))
    else:
        classes, codes = np.unique(labels.values(y), return_inverse=True)
        names, sums = classes.tolist(), segment_sum(table, codes, len(classes))
    return {name: _summary(row[:-2], row[-2], row[-1], full) for name, row in zip(names, sums, strict=True) if row[-2]}
