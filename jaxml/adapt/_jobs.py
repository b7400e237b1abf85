"""The kinds of evidence that pairs can give. Each has its own batches, loss and held-out score."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxml import evaluate
from jaxml._inputs import arrays
from jaxml._runtime import host
from jaxml._runtime.blocks import sample_index
from jaxml._runtime.numerics import dot, nonzero, safe_sqrt
from jaxml._runtime.padding import padded_batch
from jaxml._runtime.tracing import constant
from jaxml._runtime.types import AnyArray
from jaxml._selection import copies
from jaxml._selection.contest import closeness
from jaxml.adapt._linear_maps import DECAYS

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Embed = Callable[[np.ndarray], AnyArray]
Scorer = Callable[[Embed, Embed], np.ndarray]
"""From what embeds queries and what embeds documents, a score for each held-out case. Their mean is the job's score."""

_DOCUMENTS_PER_BATCH, _PAIRS_PER_BATCH, _QUERIES_PER_BATCH = 1024, 2048, 256
# A larger corpus is embedded and searched in parts of this size.
_CORPUS_PART = 2**15
_CUTOFF = 10
_NEWTON_STEPS = 12


@dataclasses.dataclass(frozen=True)
class Job(abc.ABC):
    """Pair i is `queries[left[i]]` with `documents[right[i]]`. Its methods take the numbers of some pairs."""

    queries: np.ndarray
    documents: np.ndarray
    left: np.ndarray
    right: np.ndarray
    values: np.ndarray
    """Each pair's flag or grade."""

    decays: ClassVar[tuple[float, ...]] = DECAYS[1], DECAYS[2], DECAYS[0], DECAYS[3]
    """The strengths of the pull toward the start, with the usual best first."""

    def rows(self, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return arrays.flat(self.queries[self.left[pairs]]), arrays.flat(self.documents[self.right[pairs]])

    def alike(self, pairs: np.ndarray) -> np.ndarray:
        """Those that count as matches, for the closed forms."""
        return pairs

    def to_score(self, held: np.ndarray, most: int) -> np.ndarray:
        """The pairs behind at most so many cases, out of shuffled ones."""
        return held[:most]

    def is_enough(self, pairs: np.ndarray) -> bool:
        """Whether they can be trained on, or scored."""
        return len(pairs) > 1

    @abc.abstractmethod
    def batch_size(self, pairs: np.ndarray) -> int: ...

    @abc.abstractmethod
    def batch(self, pairs: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray, object]:
        """Query rows, document rows, and what `loss` needs to know of them."""

    @staticmethod
    @abc.abstractmethod
    def loss(a: Array, b: Array, known: object, temperature: Array) -> Array:
        """From embeddings whose inner products are their similarities."""

    @abc.abstractmethod
    def scorer(self, held: np.ndarray, clusters: np.ndarray) -> tuple[Scorer, np.ndarray]:
        """The scorer, and the cluster of each case that it scores."""


@dataclasses.dataclass(frozen=True)
class Matches(Job):
    """Each pair is a match, and the other pairs' documents are wrong answers. It is scored by the reciprocal rank."""

    negatives: np.ndarray | None = None
    """For triplets, a known wrong answer for each pair."""

    @functools.cached_property
    def _hashes(self) -> list[np.ndarray]:
        return [copies.hashes(x) for x in (self.queries, self.documents, self.negatives) if x is not None]

    def _gathered(self, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Queries, their documents with the matches first, and which documents count against each query."""
        query, documents = self._hashes[0][pairs], np.concatenate([each[pairs] for each in self._hashes[1:]])
        # Neither a copy of a query or of its match, nor another match of the same query, is a wrong answer.
        allowed = (documents != query[:, None]) & (documents != documents[: len(pairs), None])
        allowed[:, : len(pairs)] &= query != query[:, None]
        allowed &= np.isin(np.arange(len(documents)), np.unique(documents, return_index=True)[1])
        np.fill_diagonal(allowed, True)
        a, b = self.rows(pairs)
        return a, b if self.negatives is None else np.concatenate([b, arrays.flat(self.negatives[pairs])]), allowed

    def batch_size(self, pairs: np.ndarray) -> int:
        return min(len(pairs), _DOCUMENTS_PER_BATCH // (1 if self.negatives is None else 2))

    def batch(self, pairs: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray, object]:
        return self._gathered(random.choice(pairs, self.batch_size(pairs), replace=False))

    @staticmethod
    def loss(a: Array, b: Array, known: object, temperature: Array) -> Array:
        logits = jnp.where(jnp.asarray(known), dot(a / temperature, b.T), -jnp.inf)
        return jnp.mean(jax.nn.logsumexp(logits, axis=1) - (a * b[: len(a)]).sum(axis=1) / temperature)

    def scorer(self, held: np.ndarray, clusters: np.ndarray) -> tuple[Scorer, np.ndarray]:
        (queries, documents, allowed), own = self._gathered(held), clusters[held]
        if self.negatives is not None:  # A triplet names its own negative, and its group's other rows may be matches.
            allowed &= np.tile((own[:, None] != own) | np.eye(len(held), dtype=bool), 2)

        def reciprocal_ranks(first: Embed, second: Embed) -> np.ndarray:
            """As in `ranking_scores`, a tie gives the mean over its orders."""
            close = closeness(first(queries), second(documents))
            own = close.diagonal()[:, None]
            ahead, through = (np.sum(found & allowed, axis=1) for found in (close > own, close >= own))
            harmonic = np.append(0, np.cumsum(1 / np.arange(1, len(documents) + 1)))
            return (harmonic[through] - harmonic[ahead]) / np.maximum(through - ahead, 1)

        return reciprocal_ranks, own


class Judgements(Job):
    """The pairs are a query's relevant documents, and the rest of the corpus is not. It is scored by nDCG@10."""

    @functools.cached_property
    def _grades(self) -> "csr_array":
        from scipy.sparse import csr_array

        return csr_array((self.values, (self.left, self.right)), (len(self.queries), len(self.documents)))

    @functools.cached_property
    def _own_copies(self) -> "csr_array":
        """Marks the documents that are copies of a query. Unless they are judged, they are no answers to it."""
        from scipy.sparse import eye_array

        kinds = np.unique(np.append(copies.hashes(self.queries), copies.hashes(self.documents)), return_inverse=True)[1]
        of_kind = eye_array(len(kinds), format="csr")[kinds]
        equal = of_kind[: len(self.queries)] @ of_kind[len(self.queries) :].T
        return equal > (self._grades > 0)

    def to_score(self, held: np.ndarray, most: int) -> np.ndarray:
        """One pair for each query. The first pairs alone would favour the queries that have many."""
        queries, first_pairs = np.unique(self.left[held], return_index=True)
        return held[first_pairs[sample_index(len(queries), most)]]

    def batch_size(self, pairs: np.ndarray) -> int:
        return len(pairs) * _QUERIES_PER_BATCH // max(len(np.unique(self.left[pairs])), _QUERIES_PER_BATCH)

    def batch(self, pairs: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray, object]:
        asked = random.permutation(np.unique(self.left[pairs]))[:_QUERIES_PER_BATCH]
        chosen = random.permutation(pairs[np.isin(self.left[pairs], asked)])[: 2 * _DOCUMENTS_PER_BATCH]
        others = random.choice(len(self.documents), min(len(self.documents), _DOCUMENTS_PER_BATCH), replace=False)
        queries, documents = np.unique(self.left[chosen]), np.union1d(self.right[chosen], others)
        # Padding gives the batches few shapes. Its queries have no target, and its documents are not counted.
        a = self.queries[padded_batch(queries).x]
        b = self.documents[padded_batch(documents, size=-(-len(documents) // 512) * 512).x]
        shape = len(a), len(b)
        targets, counted = np.zeros(shape, np.float32), np.zeros(shape, bool)
        places = np.searchsorted(queries, self.left[chosen]), np.searchsorted(documents, self.right[chosen])
        targets[places] = self.values[chosen]
        # A query's other relevant documents, which were not chosen or are held out, must not count against it.
        spared = (self._grades[queries] + self._own_copies[queries])[:, documents].toarray() > 0
        counted[: len(queries), : len(documents)] = ~spared
        targets /= host.nonzero(targets.sum(axis=1, keepdims=True))
        return arrays.flat(a), arrays.flat(b), (targets, counted | (targets > 0))

    @staticmethod
    def loss(a: Array, b: Array, known: object, temperature: Array) -> Array:
        targets, counted = jax.tree.leaves(known)
        logits = jnp.where(counted, dot(a / temperature, b.T), -1e9)
        return optax.softmax_cross_entropy(logits, targets).sum() / targets.sum()

    def _leaders(self, z: AnyArray, embed: Embed, depth: int) -> np.ndarray:
        """Documents among which are each query's `depth` nearest in the whole corpus."""
        if len(rows := np.arange(len(self.documents))) <= _CORPUS_PART:
            return rows
        found, numbers = np.zeros((len(z), 0)), np.zeros((len(z), 0), int)
        for part in np.array_split(rows, -(-len(rows) // _CORPUS_PART)):
            far, index = evaluate.knn_search(embed(arrays.flat(self.documents[part])), z, min(depth, len(part)))
            found, numbers = np.hstack([found, far]), np.hstack([numbers, part[np.asarray(index)]])
            order = np.argsort(found, axis=1, kind="stable")[:, :depth]
            found, numbers = (np.take_along_axis(each, order, axis=1) for each in (found, numbers))
        return numbers.ravel()

    def scorer(self, held: np.ndarray, clusters: np.ndarray) -> tuple[Scorer, np.ndarray]:
        queries, first_pairs = np.unique(self.left[held], return_index=True)
        a, relevant, exclude = arrays.flat(self.queries[queries]), self._grades[queries], self._own_copies[queries]
        depth = _CUTOFF + int(np.diff(exclude.indptr).max())

        def ndcg(first: Embed, second: Embed) -> np.ndarray:
            # No other document can change a query's score in the whole corpus.
            pool = np.union1d(relevant.indices, self._leaders(z := first(a), second, depth))
            scores = evaluate.ranking_scores(
                z, second(arrays.flat(self.documents[pool])), _CUTOFF, relevant=relevant[:, pool],
                exclude=exclude[:, pool], by_query=True, progress=False,
            )  # fmt: skip
            assert scores.by_query is not None
            return scores.by_query.ndcg_at_k

        return ndcg, clusters[held[first_pairs]]


def _standardized(values: Array) -> Array:
    return (values - values.mean()) / nonzero(safe_sqrt(values.var()))


class Scored(Job):
    """Each pair comes with a number that says how alike its rows are."""

    def alike(self, pairs: np.ndarray) -> np.ndarray:
        return pairs[self.values[pairs] > self.values[pairs].mean()]

    def is_enough(self, pairs: np.ndarray) -> bool:
        return len(pairs) > 2 and len(self.alike(pairs)) > 1

    def batch_size(self, pairs: np.ndarray) -> int:
        return min(len(pairs), _PAIRS_PER_BATCH)

    def batch(self, pairs: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray, object]:
        chosen = random.choice(pairs, self.batch_size(pairs), replace=False)
        return *self.rows(chosen), np.float32(self.values[chosen])

    def distances(self, pairs: np.ndarray, first: Embed, second: Embed) -> np.ndarray:
        a, b = self.rows(pairs)
        return np.linalg.norm(np.asarray(first(a), float) - np.asarray(second(b), float), axis=1)


class Flags(Scored):
    """Each pair is the same, 1, or different, 0. It is scored by average precision."""

    decays = DECAYS[2], DECAYS[1], DECAYS[3]

    @functools.cached_property
    def _matches(self) -> Matches:
        return Matches(self.queries, self.documents, self.left, self.right, self.values)

    def batch(self, pairs: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray, object]:
        (*matches, allowed), (*listed, same) = (
            self._matches.batch(self.alike(pairs), random),
            super().batch(pairs, random),
        )
        a, b = map(np.concatenate, zip(matches, listed, strict=True))
        return a, b, (allowed, same)

    @staticmethod
    def loss(a: Array, b: Array, known: object, temperature: Array) -> Array:
        """The listed pairs bring hard negatives, and the same pairs among themselves bring many more."""
        allowed, same = jax.tree.leaves(known)
        n = len(allowed)
        return Matches.loss(a[:n], b[:n], allowed, temperature) + Flags._logistic((a[n:] * b[n:]).sum(axis=1), same)

    @staticmethod
    def _logistic(similarities: Array, same: Array) -> Array:
        """The logistic loss, at the slope and bias that suit this batch best. Newton's method finds those."""
        inputs = jnp.column_stack([_standardized(similarities), jnp.ones(len(same))])

        def newton(_: int, line: Array) -> Array:
            chances = jax.nn.sigmoid(dot(fixed := constant(inputs), line))
            curvature = dot(fixed.T * chances * (1 - chances), fixed) + jnp.eye(2)
            return line - jnp.linalg.solve(curvature, dot(chances - same, fixed) + line)

        line = jax.lax.fori_loop(0, _NEWTON_STEPS, newton, jnp.zeros(2, inputs.dtype))
        return optax.sigmoid_binary_cross_entropy(dot(inputs, line.at[0].max(1.0)), same).mean()

    def scorer(self, held: np.ndarray, clusters: np.ndarray) -> tuple[Scorer, np.ndarray]:
        same = self.values[held] > 0

        def precisions(first: Embed, second: Embed) -> np.ndarray:
            far = self.distances(held, first, second)
            return np.divide(*(np.searchsorted(np.sort(each), far[same], "right") for each in (far[same], far)))

        return precisions, clusters[held[same]]


class Grades(Scored):
    """Each pair has a graded similarity. It is scored by Spearman's correlation."""

    decays = 2e-3, 6e-3, 6e-4

    @staticmethod
    def loss(a: Array, b: Array, known: object, temperature: Array) -> Array:
        return 1 - jnp.mean(_standardized((a * b).sum(axis=1)) * _standardized(jnp.asarray(known)))

    def scorer(self, held: np.ndarray, clusters: np.ndarray) -> tuple[Scorer, np.ndarray]:
        from scipy.stats import rankdata

        def ranks(values: np.ndarray) -> np.ndarray:
            found = rankdata(values)
            return (found - found.mean()) / (found.std() or 1)

        def agreements(first: Embed, second: Embed) -> np.ndarray:
            ours = ranks(-self.distances(held, first, second))
            return (1 - (ours - ranks(self.values[held])) ** 2 / 2) * ours.any()

        return agreements, clusters[held]
