"""SCML's linear programme, by proximal Newton steps on a working set of bases.

The bases are so alike that first-order steps spread the weight over hundreds of them. Here the hinge
is smoothed around its current slopes, as in an augmented Lagrangian, and each step solves the
quadratic model exactly under w ≥ 0, which leaves true zeros. The slopes bound the optimum from below.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxml._runtime import host
from jaxml.baselines._triplets import Triplets

_WIDTHS = (1.0, 0.5, 0.1)  # The first smoothing width, its factor a round, and the least.
_ENTERING = 24
_CURVATURE_TRIPLETS = 4096
_BLOCK_NUMBERS = 2**20
_SHORTEST = 1e-6


class Step(NamedTuple):
    weights: np.ndarray
    objective: float
    gap: float
    """A bound on how far `objective` is above the optimum, if the optimal weights sum to at most twice these."""


class _Programme:
    x: np.ndarray
    bases: np.ndarray

    def __init__(self, x: np.ndarray, bases: np.ndarray, triplets: Triplets, lam: float) -> None:
        self.projections, self.triplets, self.lam = x @ bases, triplets, lam
        # Sums over pairs are taken in whichever has fewer columns: the rows, or their projections.
        self.x, self.bases = (x, bases) if x.shape[1] < bases.shape[1] else (self.projections, np.eye(bases.shape[1]))
        self.x = self.x.astype(float)

    def violations(self, weights: np.ndarray) -> np.ndarray:
        used, (rows, others) = np.flatnonzero(weights), (self.triplets.rows, self.triplets.others)
        z = (self.x @ host.narrowed(self.bases[:, used] * np.sqrt(weights[used]))).astype(self.projections.dtype)
        size, squares = max(_BLOCK_NUMBERS // (others.shape[1] * max(z.shape[1], 1)), 1), []
        for start in range(0, len(rows), size):
            gaps = z.take(others[start : start + size], axis=0) - z[rows[start : start + size], None]
            squares.append(np.einsum("ijk,ijk->ij", gaps, gaps))
        return self.triplets.violations(np.concatenate(squares))

    def gradient(self, pulls: np.ndarray) -> np.ndarray:
        """Of the sum of `pulls` times the violations, plus the penalty."""
        from scipy.sparse import csr_array

        table = np.hstack([np.einsum("ijk->ij", pulls), -np.einsum("ijk->ik", pulls)])
        (rows, others), count = (self.triplets.rows, self.triplets.others), len(self.x)
        starts = np.arange(len(rows) + 1) * others.shape[1]
        links = csr_array((table.ravel().astype(float), others.ravel(), starts), shape=(len(rows), count))
        degrees = np.bincount(rows, table.sum(axis=1), count) + np.bincount(others.ravel(), table.ravel(), count)
        left, pulled = self.x[rows], links @ self.x
        if self.x.shape[1] == self.bases.shape[1]:
            return degrees @ self.x**2 - 2 * np.einsum("ij,ij->j", left, pulled) + self.lam
        scatter = (self.x.T * degrees) @ self.x - 2 * left.T @ pulled
        return np.einsum("ij,ij->j", self.bases, scatter @ self.bases) + self.lam

    def rows_of(self, flat: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """How those triplets' violations grow with those weights, times the roots of their shares."""
        places, near, far = np.unravel_index(flat, self.triplets.shares.shape)
        projections, others = self.projections.take(columns, axis=1), self.triplets.others
        k = self.triplets.shares.shape[1]
        own, close, distant = (
            projections.take(rows, axis=0)
            for rows in (self.triplets.rows[places], others[places, near], others[places, k + far])
        )
        slopes = (distant - close) * (2 * own - close - distant)
        return np.sqrt(self.triplets.shares.ravel()[flat])[:, None] * slopes


def _newton_point(curvature: np.ndarray, gradient: np.ndarray, weights: np.ndarray) -> np.ndarray:
    from scipy.optimize import nnls

    unit = np.sqrt(curvature.diagonal())
    factor = np.linalg.cholesky(curvature / unit / unit[:, None])
    target = factor.T @ (unit * weights) - np.linalg.solve(factor, gradient / unit)
    return nnls(factor.T, target, maxiter=30 * len(weights))[0] / unit


def steps(x: np.ndarray, bases: np.ndarray, triplets: Triplets, lam: float, first: np.ndarray) -> Iterator[Step]:
    """The best weights so far, step after step, from the weights `first`."""
    programme, shares, random = (
        _Programme(x, bases, triplets, lam),
        np.asarray(triplets.shares),
        np.random.default_rng(0),
    )

    def some(flags: np.ndarray, columns: np.ndarray) -> np.ndarray:
        flat = np.flatnonzero(flags)
        chosen = flat if len(flat) <= _CURVATURE_TRIPLETS else random.choice(flat, _CURVATURE_TRIPLETS, replace=False)
        return programme.rows_of(chosen, columns) * np.float64(len(flat) / max(len(chosen), 1)) ** 0.5

    rows = some(shares, np.arange(len(first)))
    energy = np.einsum("ij,ij->j", rows, rows)
    energy += 1e-12 * energy.max() or 1
    weights, violations, width, damping = first, programme.violations(first), _WIDTHS[0], 1e-3
    centre, best, lower = np.full_like(shares, 0.0), Step(first, np.inf, np.inf), 0.0
    while True:
        slopes = np.clip(centre + violations / width, 0, 1)
        gradient, gain = programme.gradient(shares * slopes), float(np.vdot(shares, slopes))
        objective = float(np.vdot(shares, np.maximum(violations, 0))) + lam * weights.sum()
        shortfall = max(-gradient.min(), 0)
        lower = max(lower, gain * lam / (lam + shortfall) if lam or shortfall else gain)
        best = Step(weights, objective, 0) if objective <= best.objective else best
        nearly = gain - 2 * shortfall * best.weights.sum() if best.weights.any() else 0
        yield best._replace(gap=best.objective - max(lower, nearly))

        entering = np.argsort(np.where(weights > 0, np.inf, gradient / np.sqrt(energy)))[:_ENTERING]
        working = np.union1d(np.flatnonzero(weights), entering[gradient[entering] < 0])
        if not len(working):
            centre = slopes
            continue
        rows = some((slopes > 0) & (slopes < 1) & (shares > 0), working)
        curvature, target = (rows.T @ rows + np.diag(damping * energy[working])) / width, np.zeros_like(weights)
        target[working] = _newton_point(curvature, gradient[working], weights[working])
        change, promised = programme.violations(target) - violations, -gradient @ (target - weights)
        length = _line_search(
            centre + violations / width, change / width, shares, lam * (target - weights).sum() / width
        )
        weights, violations = weights + length * (target - weights), violations + length * change
        damping = np.clip(damping * (0.25 if length == 1 else 4 if length < 0.5 else 1), 1e-9, 1)
        if promised < 1e-3 * objective:
            centre, width = np.clip(centre + violations / width, 0, 1), max(width * _WIDTHS[1], _WIDTHS[2])


def _line_search(raw: np.ndarray, rate: np.ndarray, shares: np.ndarray, penalty: float) -> float:
    """A length up to 1 near where the smoothed objective is least."""
    felt = np.maximum(raw, raw + rate) > 0
    raw, rate, shares = raw[felt], rate[felt], shares[felt]

    def value(length: float) -> float:
        slopes = np.clip(reached := raw + length * rate, 0, 1)
        return float(shares @ (slopes * (reached - slopes / 2))) + penalty * length

    length, least, start = 1.0, value(1.0), value(0.0)
    while length > _SHORTEST and ((halved := value(length / 2)) < least or least >= start):
        length, least = length / 2, halved
    return length
