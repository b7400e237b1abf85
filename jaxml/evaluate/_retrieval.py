"""How well the nearest gallery rows match each query's class or classes."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxml._inputs import arrays, labels, settings
from jaxml._neighbors import ranking
from jaxml._pairs.classes import ClassIndex
from jaxml._runtime.blocks import map_rows, with_settings
from jaxml._runtime.numerics import nonzero
from jaxml._runtime.padding import padded_batch
from jaxml._runtime.placement import gather_shards
from jaxml._runtime.tracing import (
    broadcasting,
    in_float64,
    is_traced,
    to_device,
    to_host,
    under_transform,
)
from jaxml._runtime.types import AnyArray, Flag
from jaxml.evaluate import _results, _ties
from jaxml.evaluate._embeddings import Dissimilarity, Embeddings, count_beside, embeddings, mean, unsharded
from jaxml.typing import Labels, Numbers, Rows


class _Queries(NamedTuple):
    """What each query looks for."""

    codes: AnyArray
    """Its class, or words of bits for rows with several labels."""
    own: AnyArray
    """Its own row in the gallery, or -1."""
    relevant: AnyArray | None
    """R. If the labels are traced it is None, and the matches are counted in a ranking of the whole gallery."""


def _by_query(k: int, ranked: ranking.Ranked, codes: AnyArray, queries: _Queries) -> AnyArray:
    """Each query's five scores, its average precision, and whether it has any match in the gallery."""
    index = ranked.rows
    own = index == queries.own[:, None]
    theirs, wanted = codes[index], queries.codes[:, None]
    matches = (jnp.any(theirs & wanted, axis=-1) if codes.ndim > 1 else jnp.equal(theirs, wanted)) & ~own
    r = matches.sum(axis=1) if queries.relevant is None else queries.relevant
    ranks = jnp.arange(1, index.shape[1] + 1, dtype=float)

    def score(at: _ties.Expected) -> Array:
        found, early, precisions = at.hit[:, :k].sum(axis=1), ranks <= r[:, None], at.hits_so_far * (1 / ranks)
        sums = [found, *(each.sum(axis=1) for each in (at.hit * early, precisions * early, precisions))]
        recall, *rest = (total / nonzero(r) for total in sums)
        return jnp.column_stack([found / k, recall, at.first_hit[:, :k].sum(axis=1), *rest, r > 0])

    return _ties.scored(score, ranked.values, matches, own)


def _is_unsettled(k: int, ranked: ranking.Ranked, queries: _Queries) -> AnyArray:
    """Whether a query's list ends within a tie that its scores depend on."""
    assert queries.relevant is not None
    return _ties.is_cut(ranked.values, jnp.maximum(k, queries.relevant))


def _scored(k: int, codes: AnyArray, rows: Array, values: Array, queries: _Queries) -> tuple[AnyArray, AnyArray]:
    ranked = ranking.Ranked(values, rows)
    return _by_query(k, ranked, codes, queries), _is_unsettled(k, ranked, queries)


def _flag_words(y: Labels, name: str) -> tuple[AnyArray, Flag]:
    """A matrix of flags as bits, and whether it held only 0 and 1."""
    if not is_traced(y):
        return np.packbits(labels.flags(y, name), axis=1), True
    table = arrays.rows(y, name)
    return jnp.packbits(table > 0, axis=1), ((table == 0) | (table == 1)).all()


def _codes(y_gallery: Labels, y_query: Labels, rows: int) -> tuple[AnyArray, AnyArray, Flag]:
    """The labels of the gallery and the queries in a form that `_match` compares, and whether they are valid."""
    if not labels.are_flags(y_gallery, rows):
        codes, wanted = labels.encode_together(y_gallery, "y_gallery", y_query, "y_query")
        return codes, wanted, labels.are_classes(codes, wanted)
    (codes, valid), (wanted, valid_too) = _flag_words(y_gallery, "y_gallery"), _flag_words(y_query, "y_query")
    arrays.same_width(
        arrays.numbers(y_query, "y_query"), "y_query", arrays.numbers(y_gallery, "y_gallery"), "y_gallery"
    )
    return codes, wanted, valid & valid_too


def _count_matches(codes: np.ndarray, wanted: np.ndarray, own: np.ndarray) -> np.ndarray:
    """R for each query. Knowing it beforehand keeps the rankings short."""
    if codes.ndim == 1:
        found = np.bincount(codes, minlength=wanted.max() + 1)[wanted]
    else:
        kinds, counts = np.unique(codes, axis=0, return_counts=True)
        questions, place = np.unique(wanted, axis=0, return_inverse=True)
        kinds, questions = (np.unpackbits(each, axis=1).astype(np.float32) for each in (kinds, questions))
        blocks = np.array_split(questions, 1 + len(questions) * len(kinds) // 2**22)
        found = np.concatenate([(block @ kinds.T > 0) @ counts for block in blocks])[place.ravel()]
    return found - (own >= 0) * ((codes[own] & wanted).any(axis=-1) if codes.ndim > 1 else codes[own] == wanted)


def _own_rows(in_gallery: Numbers, queries: AnyArray, gallery: AnyArray) -> tuple[AnyArray, Flag]:
    own = to_host(gather_shards(arrays.numbers(in_gallery, "in_gallery")))
    arrays.same_length(queries, "z_query", own, "in_gallery")
    valid = settings.require(
        own.ndim == 1 and own.dtype.kind in "iu" and (own.min() >= -1) & (own.max() < len(gallery)),
        f"in_gallery must hold each query's gallery row, from 0 to {len(gallery) - 1}, or -1 for none.",
    )
    return own.astype(np.int32), valid


def _table(z: Embeddings, codes: AnyArray, asked: _Queries, k: int, full_map: bool, progress: bool | None) -> AnyArray:
    """The rows of `_by_query` for all queries."""
    gallery, queries, depth = z.sets[0], z.sets[-1], len(z.sets[0])
    if asked.relevant is not None and not full_map:
        depth = min(max(k, int(asked.relevant.max())) + 1, depth)
    excluded = asked.own if is_traced(asked.own) or asked.own.max() >= 0 else None
    if asked.relevant is None or under_transform(z):
        score, check = with_settings(_by_query, (k,)), with_settings(_is_unsettled, (k,))
        return ranking.map_ranked(score, codes, asked, queries, gallery, depth, excluded, z.dissimilarity, check)
    relevant, padded = asked.relevant, to_device(padded_batch(codes).x)

    def of_block(rows: np.ndarray, ranked: ranking.Ranked) -> tuple[AnyArray, AnyArray]:
        block = _Queries(asked.codes[rows], asked.own[rows], relevant[rows])
        score = functools.partial(map_rows, with_settings(_scored, (k,)), width=4 * ranked.rows.shape[1])
        return in_float64(score, padded, ranked.rows, ranked.values, block)

    table, scored = np.zeros((len(queries), 7)), np.flatnonzero(relevant)
    return ranking.in_two_passes(of_block, table, queries, gallery, scored, depth, excluded, z.dissimilarity, progress)


def _summary(sums: AnyArray, skipped: AnyArray, full_map: bool, valid: Flag) -> _results.Retrieval:
    """From the sum of some rows of the table."""
    *means, average_precision = (mean(total / sums[-1], valid) for total in sums[:-1])
    skipped = count_beside(average_precision, skipped)
    return _results.Retrieval._make([*means, skipped, average_precision if full_map else None, None])


def _for_each_label(
    table: AnyArray, y: Labels, scored: AnyArray, full_map: bool, valid: Flag
) -> dict[Any, _results.Retrieval]:
    """The scores of each label that has a `scored` query."""
    if labels.are_flags(y, len(table)):
        members = dict(enumerate(map(np.flatnonzero, labels.flags(y, "y_query").T)))
    else:
        classes, codes = labels.unique(labels.values(y))
        members = dict(zip(classes.tolist(), ClassIndex.of(codes).members(), strict=True))
    return {
        name: _summary(table[rows].sum(axis=0), (~scored[rows]).sum(), full_map, valid)
        for name, rows in members.items()
        if scored[rows].any()
    }


@broadcasting()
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
) -> _results.Retrieval:
    """Precision, recall and hit rate at `k`, R-precision and MAP@R.

    Where gallery rows tie, each score is its mean over their orders.
    If the labels or `in_gallery` are traced, every query ranks the whole gallery. Closing over them is faster.

    Args:
        z_gallery: The embeddings to search.
        y_gallery: One label a row, or a matrix of flags with a column for each label. Rows that share one match.
        z_query: Without queries, each gallery row is a query among the others.
        y_query: Their labels, in the same form.
        k: Where the scores at k cut the ranking.
        in_gallery: For queries that are in the gallery too, each one's row there, or -1. It is not retrieved.
        dissimilarity: `dissimilarity(query_rows, gallery_rows)` replaces the Euclidean distance.
        full_map: Also rank the whole gallery, for `mean_average_precision`.
        by_class: Also give the scores of each label's queries. The labels and `in_gallery` cannot then be traced.

    Returns:
        A `Retrieval`. Queries with no match in the gallery are left out and counted.

    Examples:
        >>> scores = retrieval_scores([[0.0], [1.0], [9.0]], ["a", "a", "b"])
        >>> scores.map_at_r, scores.skipped
        (1.0, 1)

    References:
        Musgrave, Belongie and Lim, A Metric Learning Reality Check, ECCV 2020.
    """
    if (z_query is None) != (y_query is None) or (z_query is None and in_gallery is not None):
        raise ValueError("Pass both z_query and y_query, or neither. in_gallery needs both.")
    z = embeddings({"z_gallery": z_gallery} | ({} if z_query is None else {"z_query": z_query}), dissimilarity)
    gallery, queries, y_gallery = z.sets[0], z.sets[-1], unsharded(y_gallery)
    y_query = y_gallery if y_query is None else unsharded(y_query)
    codes, wanted, valid = _codes(y_gallery, y_query, len(gallery))
    arrays.same_length(gallery, "z_gallery", codes, "y_gallery")
    arrays.same_length(queries, "z_query", wanted, "y_query")
    if in_gallery is None:
        in_gallery = np.arange(len(queries)) if z_query is None else np.full(len(queries), -1)
    own, valid_rows = _own_rows(in_gallery, queries, gallery)
    available = len(gallery) - (not is_traced(own) and bool(own.max() >= 0))
    if (k := settings.count(k, "k")) > available:
        raise ValueError(f"k is {k}, but there are only {available} rows to choose from.")
    valid = valid & z.valid & valid_rows & (k < len(gallery) or own.max() < 0)

    relevant = None if is_traced(codes, wanted, own) else _count_matches(*map(np.asarray, (codes, wanted, own)))
    if relevant is None and by_class:
        raise ValueError("by_class needs to read the labels and in_gallery: close over them instead of tracing them.")
    if relevant is not None and not relevant.any():
        raise ValueError(f"None of the {len(queries)} queries has a gallery row of its class.")
    table = _table(z, codes, _Queries(wanted, own, relevant), k, full_map, progress)
    scores = _summary(table.sum(axis=0), (table[:, -1] == 0).sum(), full_map, valid)
    if by_class and relevant is not None:
        return scores._replace(by_class=_for_each_label(table, y_query, relevant > 0, full_map, valid))
    return scores
