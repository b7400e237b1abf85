"""Learning SCML's weights over a set of bases, global and local, and the results that they make."""

import dataclasses

import numpy as np
import optax
from jax import Array

from jaxml._descent import loop, optimizers, stopping
from jaxml._inputs import settings
from jaxml._model import stored
from jaxml._model.local_metric import LocalMetric
from jaxml._model.metric import Metric
from jaxml._model.result import Fit, shared_fields
from jaxml._runtime import host
from jaxml._runtime.driver import Callback, Iterate, Solver, drive, wrap_callback
from jaxml._runtime.limits import require_memory
from jaxml._runtime.padding import pad_rows, pad_zeros, padded_size
from jaxml._runtime.pytree import pytree
from jaxml._runtime.status import Status, status_where
from jaxml._runtime.tracing import to_device, to_host
from jaxml._runtime.types import AnyArray
from jaxml._space import starts
from jaxml.baselines import _sparse_weights, _triplets
from jaxml.baselines._triplets import TripletProblem, Triplets
from jaxml.learn import Space

_GLOBAL_RATE, _LOCAL_RATE = 0.5, 0.02
_ROWS_PER_BATCH = 128
# Beside a margin of 1, an objective this small is 0.
_NEGLIGIBLE = 1e-5


@stored.kind("scml_fit", "bases basis_weights")
@pytree
class SCMLFit(Fit):
    """A `Fit` that also lists the bases that it kept."""

    bases: Array
    """Unit vectors in the scaled inputs or the kernel's coordinates, as columns."""
    basis_weights: Array


def require_room(space: Space, num_bases: int) -> None:
    size = 8 * (2 * len(space) + 3 * num_bases) * num_bases + 16 * len(space) * space.dimension
    require_memory(size, f"SCML on {len(space)} rows and {num_bases} bases", "Pass a smaller num_bases.", on_host=True)


@dataclasses.dataclass(frozen=True)
class Composition:
    space: Space
    x: np.ndarray
    bases: np.ndarray
    triplets: Triplets
    key: Array
    lam: AnyArray
    optimizer: optax.GradientTransformation | None
    batch_size: int | None
    max_steps: int
    tol: float
    progress: bool | None

    def _problem(self, bases: np.ndarray, size: float, location: np.ndarray | None = None) -> TripletProblem:
        n, count = padded_size(len(self.x)), len(self.triplets.rows)
        triplets, size = pad_zeros(self.triplets, padded_size(count)), size if self.optimizer is None else 1
        projections, location = pad_rows((self.x @ bases, location), n)
        return TripletProblem(projections, triplets, np.int32(count), self.lam, self.x.dtype.type(size), location)

    def _by_batches(
        self, problem: TripletProblem, first: np.ndarray, callback: Callback[Iterate], baseline: float = loop.NEGLIGIBLE
    ) -> Iterate:
        optimizer = optimizers.UNIT_ADAM if self.optimizer is None else optimizers.keyed(self.optimizer)
        rule = stopping.rule(self.optimizer is None, self.max_steps, self.tol, 25)
        count = len(self.triplets.rows)
        batch = self.batch_size or (count if optimizers.wants_whole_batch(self.optimizer) else _ROWS_PER_BATCH)
        sampler = loop.Uniform(np.int32(count), batch) if batch < count else None
        solver = loop.descend(problem, to_device(first), optimizer, rule, sampler, self.key, baseline)
        found = drive(solver, "SCML", self.progress, callback, rule.warns_after)
        return to_host(found._replace(objective=_triplets.total(problem, found.state)))

    def _by_newton_steps(self, first: np.ndarray) -> Solver[np.ndarray]:
        for count, step in enumerate(
            _sparse_weights.steps(self.x, self.bases, self.triplets, float(self.lam), first), 1
        ):
            yield (last := Iterate(step.weights.astype(self.x.dtype), step.objective, count))
            if (converged := step.gap <= self.tol * step.objective + _NEGLIGIBLE) or count >= self.max_steps:
                break
        return last._replace(status=status_where(converged, Status.CONVERGED, Status.OUT_OF_STEPS))

    def _even_weight(self) -> float:
        """The weight for all bases that puts the first far row at about the margin."""
        gaps = self.x[self.triplets.rows] - self.x[self.triplets.others[:, self.triplets.shares.shape[1]]]
        return 1 / (np.sum((gaps @ self.bases) ** 2, axis=1).mean() or 1)

    def _warm_weights(self, init: Metric) -> np.ndarray:
        """The weights whose matrix is nearest to the metric's."""
        from scipy.optimize import nnls

        along = np.sum(
            (np.asarray(starts.warm_start(init, self.space, None))[: self.space.dimension].T @ self.bases) ** 2, 0
        )
        factor = np.linalg.cholesky((self.bases.T @ self.bases).astype(float) ** 2 + 1e-5 * np.eye(len(along)))
        return nnls(factor.T, np.linalg.solve(factor, along), maxiter=30 * len(along))[0]

    def global_weights(self, init: Metric | None = None, callback: Callback[Iterate] = None) -> Iterate:
        stopping.rule(True, self.max_steps, self.tol, 1)  # This checks both, whichever solver follows.
        count, dtype = self.bases.shape[1], self.x.dtype
        first = None if init is None else self._warm_weights(init)
        if self.batch_size is not None:
            settings.count(self.batch_size, "batch_size")
        if self.optimizer is not None or self.batch_size is not None or not self.tol:
            even = self._even_weight()
            first = np.full(count, even, dtype) if first is None else first.astype(dtype)
            return self._by_batches(self._problem(self.bases, _GLOBAL_RATE * even), first, callback)
        solver = self._by_newton_steps(np.zeros(count) if first is None else first)
        return drive(solver, "SCML", self.progress, callback, self.max_steps)

    def _fit(self, operator: np.ndarray, last: Iterate) -> Fit:
        return self.space.fit(
            operator, last.objective, status=last.status, lam=self.lam, history=last.history, steps=last.steps
        )

    def result(self, last: Iterate) -> SCMLFit:
        weights = np.asarray(last.state)
        used = np.flatnonzero(weights) if weights.any() else [0]
        operator = self.bases[:, used] * np.sqrt(weights[used])
        fit = self._fit(host.narrowed(operator), last)
        return SCMLFit(
            **shared_fields(fit), bases=to_device(self.bases[:, used]), basis_weights=to_device(weights[used])
        )

    def local(self, location: Metric, z: np.ndarray, callback: Callback[Fit]) -> Fit:
        """From the global weights. `z` is the rows under `location`."""
        first = self.global_weights()
        used = np.flatnonzero(first.state) if first.state.any() else [0]
        # At unit length, slopes and intercepts move the weights alike.
        unit, roots = 1 / (np.sqrt(np.sum(z**2, axis=1).mean()) or z.dtype.type(1)), np.sqrt(first.state[used])
        location = dataclasses.replace(location, weights=to_device(np.asarray(location.weights) * unit))
        extra = (0, 0), (0, min(padded_size(len(used)), self.bases.shape[1]) - len(used))
        bases, parameters = (
            np.pad(self.bases[:, used], extra),
            np.pad(np.pad(roots[None], extra), ((z.shape[1], 0), (0, 0))),
        )

        def result(last: Iterate) -> Fit:
            learned = np.asarray(last.state)
            kept = np.flatnonzero(learned.any(axis=0)) if learned.any() else [0]
            fit = self._fit(bases[:, kept] * learned.any(), last)
            parts = to_device((learned[:-1, kept], learned[-1, kept]))
            return dataclasses.replace(fit, metric=LocalMetric(fit.metric.with_threshold(1.0), location, *parts))  # type: ignore[arg-type]

        problem = self._problem(
            bases, _LOCAL_RATE * np.sqrt(np.mean(roots**2)), np.pad(z * unit, ((0, 0), (0, 1)), constant_values=1)
        )
        return result(self._by_batches(problem, parameters, wrap_callback(callback, result), baseline=1.0))
