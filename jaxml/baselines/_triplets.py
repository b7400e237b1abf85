"""SCML's objective: a triplet hinge on weighted sums of squared projections."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxml._runtime.blocks import sum_rows
from jaxml._runtime.numerics import dot, safe_sqrt
from jaxml._runtime.pytree import pytree, static
from jaxml._solvers import training as _training
from jaxml._solvers.classmates import neighbors_by_class


@pytree
class Triplets:
    """Each row with each of its near classmates and each of its near impostors."""

    projections: Any
    others: Any
    """For each row, the numbers of its `k` classmates, then of its impostors."""
    shares: Any
    """The weight of each (row, classmate, impostor). 0 if there is no such triplet, and 1 a row on average."""
    lam: Any
    location: Any = None
    """With a column of ones, for the local model. None for the global one."""
    draws: int = static(default=0)

    @staticmethod
    def of(x: np.ndarray, codes: Any, bases: np.ndarray, k: int, impostors: int, lam: Any, draws: int) -> "Triplets":
        # One length for both searches lets them share a compilation.
        (near, has_near), (far, has_far) = (
            [np.asarray(table)[:, :count] for table in neighbors_by_class(x, codes, max(k, impostors), same)]
            for count, same in ((k, True), (impostors, False))
        )
        exist = has_near[:, :, None] & has_far[:, None]
        shares = exist * x.dtype.type(len(x) / exist.sum())
        return Triplets(x @ bases, np.hstack([near, far]), shares, lam, None, draws)

    def even_weights(self) -> np.ndarray:
        """Equal weights that put the nearest impostor at about the margin."""
        gaps = self.projections - self.projections[self.others[:, self.shares.shape[1]]]
        return np.full(gaps.shape[1], 1 / (np.sum(gaps**2, axis=1).mean() or 1), gaps.dtype)

    def loss(self, parameters: Any, bits: Any = ()) -> Any:
        n, width = len(self.others), self.others.shape[1] * self.projections.shape[1]
        rows = _training.pick(bits, n) if len(bits) else np.arange(n, dtype=np.int32)
        return sum_rows(_cost, (self, parameters, 1 / len(rows)), rows, width=width, least=256)


def _cost(shared: tuple[Triplets, Array, float], counted: Array, rows: Array) -> Array:
    """The rows' part of the objective, each with its `fraction` of the penalty."""
    triplets, parameters, fraction = shared
    weights, size = parameters, parameters.sum()
    if triplets.location is not None:
        weights = dot(triplets.location[rows], parameters) ** 2
        size = safe_sqrt(jnp.sum(parameters**2, axis=0)).sum()
    gaps = triplets.projections[rows, None] - triplets.projections[triplets.others[rows]]
    near, far = jnp.split(dot(gaps**2, weights[..., None])[..., 0], [triplets.shares.shape[1]], axis=1)
    hinges = jnp.sum(triplets.shares[rows] * jax.nn.relu(1 + near[:, :, None] - far[:, None]), axis=(1, 2))
    return fraction * jnp.sum(counted * (hinges + triplets.lam * size))
