"""Adapting to matches, flags, graded similarities, judgements or triplets: from the user's arguments to a job."""

import numpy as np
from jax import Array

from jaxml._inputs import arrays, frames, judgements, labels, settings
from jaxml._runtime.placement import gather_shards
from jaxml.adapt import _choice, _jobs, _wild_rows
from jaxml.adapt._choice import AdaptedFit
from jaxml.adapt._pair_search import PairSearch, SideNames
from jaxml.typing import Judgements, Labels, Numbers, Rows

# Short vectors have noisier cosines, and triplets bring hard negatives, so both take a softer softmax.
_TEMPERATURE, _SOFTER = 0.05, 0.1


def _by_name(named: dict[str, Rows], sides: str) -> tuple[dict[str, Rows], SideNames]:
    """The sets with their frames' columns in one order where they can share one, and each side's names for them."""
    (first, queries), *rest = named.items()
    documents, names = frames.together(dict(rest))
    if sides == "shared":
        named, names = frames.together(named)
        return named, (names, names)
    if names is not None and set(names) == set(frames.names_of(queries) or ()):  # The documents may stay as they are.
        queries = frames.matched(queries, names, first)
    return {first: queries} | documents, (frames.names_of(queries), names)


def _checked(named: dict[str, Rows], key: Array, sides: str, rank: int | None) -> list[np.ndarray]:
    settings.require_eager("adapt", named, key)
    settings.choice(sides, "sides", ("shared", "queries", "both"))
    if sides == "queries" and rank is not None:
        raise ValueError('sides="queries" leaves the documents as they are, so rank= cannot shorten them. Use "both".')
    found, names = [np.asarray(gather_shards(arrays.rows(x, name))) for name, x in named.items()], list(named)
    if sides == "shared" and found[0][0].size != found[1][0].size:
        raise ValueError(
            f"{names[0]} has {found[0][0].size} features but {names[1]} has {found[1][0].size}. "
            'For a map between two spaces, pass sides="both" or sides="queries".'
        )
    for index in range(1 if sides == "shared" else 2, len(found)):
        arrays.same_layout(found[index - 1], names[index - 1], found[index], names[index])
    if sides == "queries" and arrays.is_blurred(found[1], arrays.float_type(found[1])):
        raise ValueError(
            f'sides="queries" leaves {names[1]} as they are, but they lie so far from 0 that float32 would blur them. '
            "Subtract their mean from both sides first."
        )
    _choice.check_rank(rank, min(x[0].size for x in found))
    return found


def _listed_pairs(
    named: dict[str, np.ndarray], scores: Numbers | None, groups: Labels | None
) -> tuple[_jobs.Job, np.ndarray | None]:
    """Row i of each array is pair i."""
    (first_name, first), values = next(iter(named.items())), np.ones(0)
    for name, x in named.items():
        arrays.same_length(first, first_name, x, name)
    sources = None if groups is None else labels.group_codes(groups, first, first_name)
    tame = np.all([_wild_rows.are_tame(x, name) for name, x in named.items()], axis=0)
    queries, documents, *negatives = (x if tame.all() else x[tame] for x in named.values())
    own, sources = np.arange(len(queries)), None if sources is None else sources[tame]
    if scores is None:
        return _jobs.Matches(queries, documents, own, own, values, *negatives), sources
    given = np.asarray(arrays.columns(scores, "scores"), float)
    arrays.same_length(first, first_name, given, "scores")
    if given.shape[1] > 1:
        raise ValueError(
            f"scores must have one number a pair, but its shape is {given.shape}. For a matrix, use relevant=."
        )
    if (levels := len(np.unique(values := given[tame, 0]))) < 2:
        raise ValueError("scores is the same for every pair. If they are all matches, leave it out.")
    kind = _jobs.Flags if levels == 2 else _jobs.Grades
    return kind(queries, documents, own, own, (values - values.min()) / np.ptp(values)), sources


def _judged(
    queries: np.ndarray, documents: np.ndarray, relevant: Judgements, groups: Labels | None
) -> tuple[_jobs.Job, np.ndarray | None]:
    grades = judgements.grades(relevant, "relevant", (len(queries), len(documents)))
    sources = None if groups is None else labels.group_codes(groups, queries, "queries")
    asked, kept = _wild_rows.are_tame(queries, "queries"), _wild_rows.are_tame(documents, "documents")
    if not (grades := grades[asked][:, kept].tocoo()).nnz:
        raise ValueError("relevant gives no query a document.")
    queries, documents = (x if tame.all() else x[tame] for x, tame in ((queries, asked), (documents, kept)))
    job = _jobs.Judgements(queries, documents, grades.row, grades.col, grades.data)
    return job, None if sources is None else sources[asked][grades.row]


def fit_pairs(
    queries: Rows,
    documents: Rows,
    *,
    key: Array,
    scores: Numbers | None = None,
    relevant: Judgements | None = None,
    sides: str = "shared",
    rank: int | None = None,
    groups: Labels | None = None,
    linear: bool = False,
    progress: bool | None = None,
) -> AdaptedFit:
    """Choose a metric for search or matching on held-out pairs, then fit it on everything.

    If no candidate is clearly better than the input, that is kept, with a warning.

    Args:
        queries: Embeddings.
        documents: By default, row i is a match for query i, and the other rows serve as wrong answers.
        key: Draws the folds and the batches.
        scores: For each such pair, whether it is the same, or a grade that is higher for more alike. The metric's
            threshold then has the best F1 on held-out pairs. For that, a grade in the upper half of the range is same.
        relevant: Makes `documents` a corpus, and says which are relevant to each query, as in `ranking_scores`.
        sides: "shared" learns one map for both. "queries" leaves the documents as they are, so that an index need not
            be rebuilt. "both" learns a map for each. With the last two, the widths of the sides may differ.
        rank: The number of columns to shrink to. The input's principal components then take its place as the baseline.
        groups: The source of each row of `queries`. Pairs of one source are held out together. So are pairs that
            share a query, a document or a near copy of one, which are found without this.
        linear: Keep to a matrix and an offset, for `metric.affine`.
        progress: None shows a bar on long jobs that someone watches, True always, False never.

    Returns:
        An `AdaptedFit`. Embed queries with its `metric`, and documents with its `document_metric`.

    Examples:
        >>> import jax
        >>> queries, noise = np.random.default_rng(0).normal(size=(2, 300, 8))
        >>> found = fit_pairs(queries, queries + noise * np.repeat([0.1, 2.0], 4), key=jax.random.key(0))
        >>> found.after > found.before
        True
    """
    settings.require_eager("adapt", scores, groups)
    if scores is not None and relevant is not None:
        raise ValueError("Pass scores=, for listed pairs, or relevant=, for a corpus, but not both.")
    named, names = _by_name({"queries": queries, "documents": documents}, sides)
    first, second = _checked(named, key, sides, rank)
    if relevant is None:
        job, sources = _listed_pairs({"queries": first, "documents": second}, scores, groups)
    else:
        job, sources = _judged(first, second, relevant, groups)
    temperature = _TEMPERATURE if rank is None else _SOFTER
    return PairSearch(job, settings.random_key(key), sides, rank, linear, temperature, progress).fit(sources, names)


def fit_triplets(
    anchor: Rows,
    positive: Rows,
    negative: Rows,
    *,
    key: Array,
    sides: str = "shared",
    rank: int | None = None,
    groups: Labels | None = None,
    linear: bool = False,
    progress: bool | None = None,
) -> AdaptedFit:
    """Like `fit_pairs`, with a known wrong answer for each query among the negatives.

    Args:
        anchor: Embeddings, which are the queries.
        positive: Row i is a match for anchor i.
        negative: Row i is not a match for anchor i.
        groups: Triplets that share a label here are held out together. Classes as groups make the choice
            favour new classes over known ones. The other arguments are those of `fit_pairs`.

    Returns:
        An `AdaptedFit`.

    Examples:
        >>> import jax
        >>> anchor, noise, negative = np.random.default_rng(0).normal(size=(3, 300, 8))
        >>> found = fit_triplets(anchor, anchor + noise * np.repeat([0.1, 2.0], 4), negative, key=jax.random.key(0))
        >>> found.after > found.before
        True
    """
    named, names = _by_name({"anchor": anchor, "positive": positive, "negative": negative}, sides)
    job, sources = _listed_pairs(dict(zip(named, _checked(named, key, sides, rank), strict=True)), None, groups)
    return PairSearch(job, settings.random_key(key), sides, rank, linear, _SOFTER, progress).fit(sources, names)
