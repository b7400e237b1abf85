"""What the classic learners share: float64 coordinates in the span of the rows, tuples from labels, and L-BFGS."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jax import Array

from jaxml import learn
from jaxml._inputs import settings
from jaxml._model.result import Fit
from jaxml._pairs.classes import ClassIndex
from jaxml._runtime import host
from jaxml._runtime.driver import Iterate, OwnLoop, Solver, drive, wrap_callback
from jaxml._runtime.limits import require_memory
from jaxml._runtime.progress import warn
from jaxml._runtime.status import Status, status_where
from jaxml._space import starts, tuples
from jaxml._space.space import is_linear, space_of, with_same_pairs
from jaxml.baselines._differences import Differences
from jaxml.baselines._options import DescentOptions, TupleDescentOptions, for_the_space
from jaxml.typing import Labels, Rows

# By default so many pairs of each kind are drawn for each squared class, within these limits.
_PAIRS_PER_SQUARED_CLASS, _PAIRS = 20, (200, 20_000)


T = TypeVar("T")


class Constraints(NamedTuple):
    """Pairs or quadruplets by their row numbers, with weights that sum to 1. Only pairs use `same`."""

    members: tuple[np.ndarray, ...]
    same: np.ndarray
    weights: np.ndarray


def require_room(space: learn.Space) -> None:
    short, long = sorted((len(space), space.dimension))
    job = f"A full matrix on {len(space)} rows in {space.dimension} dimensions"
    require_memory(8 * short * (4 * long + 40 * short), job, "Pass fewer anchors=.", on_host=True)


def least_variance(space: learn.Space) -> float:
    """Below this share of the largest, a direction's variance is the space's rounding."""
    return (64 * np.finfo(space.dtype).eps) ** 2 + 1e-13


def _span(x: np.ndarray, space: learn.Space) -> np.ndarray:
    """Orthonormal axes for the directions in which centred rows differ by more than the space's rounding."""
    values, axes = host.principal_axes(x, x.shape[1])
    least, sizes = least_variance(space) * values[0], (x**2).sum(axis=0)
    if is_linear(space) and (lost := (sizes > 0) & (sizes <= least)).any():
        warn(f"Column {lost.argmax()} is so small beside the others that it is left out: pass standardize=True.")
    kept = max(np.sum(values > least), 1)
    return np.eye(kept) if kept == x.shape[1] else np.linalg.qr(axes[:, :kept])[0]


@dataclasses.dataclass(frozen=True)
class Spanned:
    """A space without the directions in which no rows differ, so that constant and dependent columns do no harm."""

    space: learn.Space
    options: Mapping[str, Any]
    axes: np.ndarray
    x: np.ndarray
    """The centred rows on those axes, which are the space's own if all are needed."""
    weights: np.ndarray

    @staticmethod
    def of(space: learn.Space, options: Mapping[str, object]) -> "Spanned":
        settings.require_eager("This learner", space)
        require_room(space)
        x, weights = (np.array(each, float) for each in (space.coordinates(), space.weights))
        x -= weights @ x / weights.sum()
        axes = _span(x * (weights > 0)[:, None], space)
        return Spanned(space, options, axes, x @ axes, weights)

    @staticmethod
    def from_labels(x: Rows, y: Labels, key: Array | None, options: DescentOptions) -> "Spanned":
        space = learn.space(x, y, key=key, **for_the_space(options, DescentOptions))
        return Spanned.of(with_same_pairs(space), options)

    @staticmethod
    def from_tuples(
        named: dict[str, Rows], same: Labels | None, key: Array | None, options: TupleDescentOptions
    ) -> tuple["Spanned", Constraints]:
        found = tuples.check(named, same, key=key, **for_the_space(options, TupleDescentOptions))
        data = Spanned.of(space_of(found.examples), options)
        return data, Constraints(found.members, np.asarray(found.same), np.asarray(found.weights))

    @property
    def codes(self) -> np.ndarray:
        return np.asarray(self.space.codes)

    def draw_pairs(self, count: int | None, key: Array) -> Constraints:
        """`count` same pairs, then as many different ones, drawn by the rows' weights."""
        if count is None:
            count = int(np.clip(_PAIRS_PER_SQUARED_CLASS * len(np.unique(self.codes)) ** 2, *_PAIRS))
        require_memory(
            64 * settings.count(count, "num_constraints") * self.x.shape[1],
            f"{count} pairs",
            "Pass a smaller num_constraints.",
            on_host=True,
        )
        _, first, place = np.unique(self.codes, return_index=True, return_inverse=True)  # Whatever their names.
        random, classes = settings.host_generator(settings.random_key(key)), ClassIndex.of(first[place])
        place, n = np.argsort(classes.order), len(self.x)
        chances = self.weights * (classes.size > 1)
        a, b = (
            random.choice(n, count, p=chances / chances.sum()),
            random.choice(n, count, p=self.weights / self.weights.sum()),
        )
        mates = classes.first[a] + (place[a] - classes.first[a] + random.integers(1, classes.size[a])) % classes.size[a]
        strangers = (classes.first[b] + random.integers(classes.size[b], n, count)) % n
        members = np.concatenate([a, b]), np.asarray(classes.order)[np.concatenate([mates, strangers])]
        weights = self.weights[members[1]]
        return Constraints(members, np.arange(2 * count) < count, weights / weights.sum())

    def differences(self, left: np.ndarray, right: np.ndarray) -> Differences:
        return Differences(self.x, left, right)

    def fit(self, operator: np.ndarray, last: Iterate, lam: float | None) -> Fit:
        """The result whose embedding is `self.x @ operator`."""
        operator = (self.axes @ operator).astype(self.space.dtype)
        history = last.history if last.steps else np.array([last.objective])
        return self.space.fit(operator, last.objective, status=last.status, lam=lam, history=history, steps=last.steps)

    def solved(
        self, name: str, solver: Solver[T] | OwnLoop[T], operator_of: Callable[[T], np.ndarray], lam: float | None
    ) -> Fit:
        """The result of a solver, from whose state `operator_of` makes an operator on `self.x`."""

        def result(last: Iterate[T]) -> Fit:
            return self.fit(operator_of(last.state), last, lam)

        callback = wrap_callback(self.options.get("callback"), result)
        return result(drive(solver, name, self.options.get("progress"), callback, self.max_steps if self.tol else None))

    @property
    def max_steps(self) -> int:
        return min(settings.count(self.options.get("max_steps", 2000), "max_steps"), 2**30)

    @property
    def tol(self) -> float:
        return float(settings.number(self.options.get("tol", 1e-5), "tol", zero_ok=True)[0])

    def first(self) -> np.ndarray | None:
        """The square operator of a warm start, kept just clear of singular."""
        if self.options.get("init") is None:
            return None
        operator = (
            self.axes.T @ np.asarray(starts.warm_start(self.options["init"], self.space, None), float)[: len(self.axes)]
        )
        matrix = operator @ operator.T
        return np.linalg.cholesky(matrix + 1e-9 * (matrix.trace() or 1) * np.eye(len(matrix)))

    def minimize(
        self,
        name: str,
        objective: Callable[[np.ndarray], tuple[float, np.ndarray]],
        whitener: np.ndarray,
        first: np.ndarray,
        lam: float | None = None,
        rescale: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> Fit:
        """L-BFGS on a square operator, in coordinates that `whitener` takes to its own.

        `objective` gives a value and a gradient, and `rescale` any last change to the operator.
        """
        from scipy.optimize import OptimizeResult, minimize

        start = np.linalg.solve(whitener, first if (warm := self.first()) is None else warm)

        # SciPy takes `tol` relative to the objective only where that is above 1.
        unit = 1e-4 * abs(objective(whitener @ start)[0]) or 1

        def flat(entries: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = objective(whitener @ entries.reshape(start.shape))
            return value / unit, (whitener.T @ gradient).ravel() / unit

        def solve(report: Callable[[Iterate[np.ndarray]], None]) -> Iterate[np.ndarray]:
            counts = itertools.count(1)

            def between(intermediate_result: OptimizeResult) -> None:
                report(Iterate(intermediate_result.x, unit * intermediate_result.fun, next(counts)))

            limits = {"maxiter": self.max_steps, "maxfun": 2**30, "ftol": self.tol, "gtol": 0}
            found = minimize(flat, start.ravel(), jac=True, method="L-BFGS-B", callback=between, options=limits)
            stationary = np.linalg.norm(found.jac) * np.linalg.norm(found.x) <= 1e-4 * max(abs(found.fun), 1 / unit)
            return Iterate(
                found.x,
                unit * found.fun,
                found.nit,
                status_where(found.success or stationary, Status.CONVERGED, Status.OUT_OF_STEPS),
            )

        def operator_of(entries: np.ndarray) -> np.ndarray:
            operator = whitener @ entries.reshape(start.shape)
            return operator if rescale is None else rescale(operator)

        return self.solved(name, solve, operator_of, lam)


def inverse_root(scatter: np.ndarray, shrinkage: float) -> np.ndarray:
    """(scatter + shrinkage × its mean eigenvalue × I)^-½."""
    values, vectors = np.linalg.eigh(scatter)
    values = np.maximum(values, 0)
    return vectors / np.sqrt(values + max(shrinkage, 1e-12) * (values.mean() or 1)) @ vectors.T


def log_det_divergence(operator: np.ndarray) -> tuple[float, np.ndarray]:
    """trace M - log det M - d, for M = T Tᵀ, and its gradient in T."""
    value = np.sum(operator**2) - 2 * np.linalg.slogdet(operator)[1] - len(operator)
    return value, 2 * (operator - np.linalg.inv(operator).T)
