"""Every candidate that pairs allow, from one training set, sharing what can be shared."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxml._inputs import arrays, settings
from jaxml._model.features import Hubs, Shift, chain
from jaxml._model.metric import Metric
from jaxml._runtime import host
from jaxml._runtime.blocks import sample_index, with_settings
from jaxml._runtime.numerics import dot, unit_rows
from jaxml._runtime.padding import widened
from jaxml._runtime.tracing import to_device
from jaxml.adapt import _choice
from jaxml.adapt._candidates import MOMENT_ROWS
from jaxml.adapt._jobs import Job, Judgements
from jaxml.adapt._linear_maps import STEPS, LinearMaps, contrastive_changes, principal, whitener

_HUB_ROWS, _HUB_NEIGHBOURS = 8192, 3


class Maps(NamedTuple):
    """What embeds each side. For a shared map, both are the same object."""

    queries: Metric
    documents: Metric


class Start(NamedTuple):
    """A matrix for each side, on that side's centred rows. A shared start has only one, and None is the identity."""

    sides: tuple[LinearMaps, ...]
    matrices: tuple[np.ndarray | None, ...]

    def maps(self) -> Maps:
        parts = zip(self.sides, self.matrices, strict=True)
        metrics = [side.metric(np.eye(side.width) if matrix is None else matrix) for side, matrix in parts]
        return Maps(metrics[0], metrics[-1])


def _on_the_sphere(loss: Callable[..., Array], changes: list[Array], batch: tuple) -> Array:
    """Each side goes through its start plus its change, and is then scaled to unit length."""
    starts, a, b, *rest = batch

    def embed(rows: Array, side: int) -> Array:
        return unit_rows(
            rows + dot(rows, changes[side]) if starts[side] is None else dot(rows, starts[side] + changes[side])
        )

    return loss(embed(a, 0), embed(b, -1), *rest)


def _toward_documents(loss: Callable[..., Array], changes: list[Array], batch: tuple) -> Array:
    """Only the queries move, by a matrix and a shift. Two more columns make the inner product 1 - d² / 2."""
    a, start, b, *rest = batch
    moved = start + dot(a, changes[0][:-1]) + changes[0][-1]
    halves = [0.5 - (rows**2).sum(axis=1) / 2 for rows in (moved, b)]
    return loss(
        jnp.column_stack([moved, halves[0], jnp.ones(len(a))]),
        jnp.column_stack([b, jnp.ones(len(b)), halves[1]]),
        *rest,
    )


@dataclasses.dataclass(frozen=True, eq=False)
class PairMaps:
    job: Job
    pairs: np.ndarray
    """The pairs to train on."""
    key: Array
    linear: bool
    rank: int | None
    temperature: float
    epochs: int = 1

    def _sample(self, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.job.rows(np.sort(settings.host_generator(self.key).permutation(pairs)[: MOMENT_ROWS // 2]))

    @functools.cached_property
    def _typical(self) -> tuple[np.ndarray, np.ndarray]:
        """Rows that stand for each side. Of a corpus, the judged documents are only a part."""
        queries, documents = self._sample(self.pairs)
        if isinstance(self.job, Judgements):
            queries = queries[np.sort(arrays.distinct_rows(queries)[0])]
            documents = arrays.flat(self.job.documents[sample_index(len(self.job.documents), MOMENT_ROWS // 2)])
        return queries, documents

    @functools.cached_property
    def _matched(self) -> tuple[np.ndarray, np.ndarray]:
        return self._sample(self.job.alike(self.pairs))

    @functools.cached_property
    def _pooled(self) -> LinearMaps:
        return LinearMaps(np.concatenate(self._typical), self.linear)

    @functools.cached_property
    def _apart(self) -> tuple[LinearMaps, LinearMaps]:
        queries, documents = self._typical
        return LinearMaps(queries, self.linear), LinearMaps(documents, self.linear)

    @functools.cached_property
    def _within(self) -> Callable[[float], np.ndarray]:
        return whitener(np.subtract(*map(self._pooled.centred, self._matched)))

    @functools.cached_property
    def _across(self) -> tuple[Callable[[float], np.ndarray], Callable[[float], np.ndarray], np.ndarray]:
        """Each side's whitener, and the cross-covariance of the matches."""
        a, b = (side.centred(rows) / side.radius for side, rows in zip(self._apart, self._matched, strict=True))
        return whitener(a), whitener(b), a.T @ b / len(a)

    def kept(self) -> Maps:
        """The input or, with a rank, its principal components."""
        if self.rank is None:
            metric = _choice.identity(self.job.documents)
        else:
            metric = principal(np.concatenate(self._typical), self.rank)
        return Maps(metric, metric)

    def identity(self, sides: int) -> Start:
        return Start((self._pooled,) * sides, (None,) * sides)

    def whitening(self, weight: float) -> Start:
        """Shrinks the directions in which matches differ. With a rank, it keeps those in which they agree most."""
        matrix = self._within(weight)
        if self.rank is not None:
            a, b = map(self._pooled.directions, self._matched)
            axes = np.linalg.eigh(matrix @ (a.T @ b + b.T @ a) @ matrix)[1][:, ::-1]
            matrix = widened(matrix @ axes[:, : self.rank], self.rank)
        return Start((self._pooled,), (matrix,))

    def cosine(self) -> Start:
        """The principal components, at unit length."""
        rows = self._pooled.directions(np.concatenate(self._typical))
        return Start(
            (self._pooled,), (widened(np.linalg.eigh(rows.T @ rows)[1][:, ::-1][:, : self.rank], self.rank or 0),)
        )

    def cca(self, weight: float) -> Start:
        """Canonical correlations, with each side's covariance shrunk and each direction weighted by its correlation."""
        first, second, cross = self._across
        left, values, right = np.linalg.svd(first(weight) @ cross @ second(weight), full_matrices=False)
        matrices = first(weight) @ left * values**0.5, second(weight) @ right.T * values**0.5
        columns = self.rank or min(self.job.queries[0].size, self.job.documents[0].size)
        parts = zip(matrices, self._apart, strict=True)
        return Start(self._apart, tuple(widened(matrix[:, :columns], columns) / side.radius for matrix, side in parts))

    def _changes(
        self, loss: Callable[..., Array], prepare: Callable[..., tuple], shapes: list[tuple[int, int]], decay: float
    ) -> list[np.ndarray]:
        random, dtype = settings.host_generator(self.key), arrays.float_type(self.job.queries)
        steps = self.epochs * int(np.clip(len(self.pairs) // self.job.batch_size(self.pairs), STEPS, 4 * STEPS))

        def draw() -> tuple:
            a, b, known = self.job.batch(self.pairs, random)
            return *prepare(a, b), known, dtype.type(self.temperature)

        zeros = [np.zeros(shape, dtype) for shape in shapes]
        return contrastive_changes(with_settings(loss, (type(self.job).loss,)), draw, zeros, decay, steps)

    def descended(self, start: Start, decay: float) -> Maps:
        """The start, with its columns at mean length 1, plus the change that lowers the job's loss."""
        sides = start.sides
        matrices = [
            None if m is None else (m / host.nonzero(np.linalg.norm(m, axis=0).mean())).astype(sides[0].dtype)
            for m in start.matrices
        ]
        filled = [np.eye(side.width) if m is None else m for side, m in zip(sides, matrices, strict=True)]
        changes = self._changes(
            _on_the_sphere,
            lambda a, b: (matrices, sides[0].directions(a), sides[-1].directions(b)),
            [m.shape for m in filled],
            decay,
        )
        # Without the scaling to unit length, two maps must still put their sides at one scale.
        units = [1.0 if sides[0] is sides[-1] else side.radius for side in sides]
        return Start(
            sides, tuple((m + change) / unit for m, change, unit in zip(filled, changes, units, strict=True))
        ).maps()

    def onto_documents(self, weight: float | None, decay: float | None) -> Maps:
        """An affine map of the queries alone. It starts from a regression with that `weight`, or from the identity."""
        own, other = self._apart
        inputs, dtype = other if weight is None else own, own.dtype
        back = np.eye(other.width) if other.axes is None else other.axes.T
        matrix = np.eye(other.width)
        if weight is not None:
            matrix = self._across[0](weight) @ self._across[0](weight) @ self._across[2]
            # A regression shrinks its predictions toward the mean, where the nearest documents are the same for all.
            matrix /= host.nonzero(np.linalg.norm(own.centred(self._matched[0]) / own.radius @ matrix, axis=1).mean())
        start, change = matrix.astype(dtype), np.zeros((inputs.width + 1, other.width))

        def prepare(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, ...]:
            a = inputs.centred(a) / inputs.radius
            return a, a if weight is None else a @ start, other.centred(b) / other.radius

        if decay is not None:
            (change,) = self._changes(_toward_documents, prepare, [change.shape], decay)
        whole = (change[:-1] if weight is None else matrix + change[:-1]) @ back * other.radius / inputs.radius
        whole = whole if inputs.axes is None else inputs.axes @ whole
        whole = whole + np.eye(len(whole)) if weight is None else whole
        offset = Shift.by(-(other.shift.offset + other.radius * change[-1] @ back))
        documents = _choice.identity(self.job.documents)
        moved = chain(Metric(inputs.shift, whole.astype(dtype)), offset)
        return Maps(to_device(Metric(moved, documents.weights, 1.0, whole.shape[:1])), documents)

    def with_hubs(self, maps: Maps, seen: list[np.ndarray]) -> Maps:
        """Pushes crowded rows away from the other side. `seen` has, for each side, the pairs whose rows count."""
        sides = (self.job.queries, self.job.left), (self.job.documents, self.job.right)
        banks = []
        for metric, (rows, numbers), pairs in zip(maps, sides, seen, strict=True):
            numbers = np.unique(numbers[pairs])
            rows = rows[numbers[sample_index(len(numbers), 4 * _HUB_ROWS)]]
            rows = rows[arrays.distinct_rows(rows)[0]]
            banks.append(np.asarray(metric(arrays.flat(rows[sample_index(len(rows), _HUB_ROWS)]))))
        identity = np.eye(banks[0].shape[1] + 2, dtype=banks[0].dtype)
        stages = (Hubs(bank, side, min(_HUB_NEIGHBOURS, len(bank))) for side, bank in enumerate(banks[::-1]))
        return Maps(
            *(
                to_device(Metric(chain(m, stage), identity, 1.0, m.input_shape))
                for m, stage in zip(maps, stages, strict=True)
            )
        )
