"""SCML's objective: a triplet hinge on weighted sums of squared projections."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxml._descent import loop, optimizers
from jaxml._neighbors.classmates import neighbors_by_class
from jaxml._runtime.blocks import sum_rows
from jaxml._runtime.jit import jit
from jaxml._runtime.numerics import dot, safe_sqrt
from jaxml._runtime.pytree import pytree
from jaxml._runtime.types import A, AnyArray, Scalar


@pytree
class Triplets:
    """Some rows, each with near rows that it should be closer to than to some far ones."""

    rows: AnyArray
    others: AnyArray
    """For each of `rows`, the numbers of its near rows, then of its far ones."""
    shares: AnyArray
    """The weight of each (row, near, far), or 0 if there is no such triplet. They sum to 1."""

    @staticmethod
    def of_classes(x: np.ndarray, codes: np.ndarray, weights: np.ndarray, k: int, impostors: int) -> "Triplets":
        # One length for both searches lets them share a compilation.
        (near, has_near), (far, has_far) = (
            [np.asarray(table)[:, :count] for table in neighbors_by_class(x, codes, max(k, impostors), same, weights)]
            for count, same in ((k, True), (impostors, False))
        )
        shares = (has_near[:, :, None] & has_far[:, None]) * weights[:, None, None]
        return Triplets(np.arange(len(x), dtype=np.int32), np.hstack([near, far]), shares / shares.sum())

    def violations(self, squares: A) -> A:
        """1 + d²(row, near) - d²(row, far), from the squared distances to `others`."""
        k = self.shares.shape[1]
        return 1 + squares[:, :k, None] - squares[:, None, k:]


@pytree
class TripletProblem(loop.Problem[Array]):
    """For descent in batches. A step is proximal: it stops a weight, or a basis's whole group, at 0."""

    projections: AnyArray
    triplets: Triplets
    count: np.int32
    """The triplets' rows before their padding."""
    lam: Scalar
    size: Scalar
    """A step's length at rate 1."""
    location: AnyArray | None = None
    """With a column of ones, for the local model. None for the global one."""

    def loss(self, weights: Array, batch: Array | None) -> Array:
        parameters, places = weights, jnp.arange(len(self.triplets.rows)) if batch is None else batch
        width = self.triplets.others.shape[1] * self.projections.shape[1]
        risk = sum_rows(_hinges, (self, parameters), places, width=width, least=256)
        size = parameters.sum() if self.location is None else safe_sqrt(jnp.sum(parameters**2, axis=0)).sum()
        return (risk if batch is None else risk * self.count.astype(risk.dtype) / len(batch)) + self.lam * size

    def steered(self, optimizer: optimizers.Transformation) -> optimizers.Transformation:
        return optimizers.scaled(optimizer, self.size)

    def step(
        self, weights: Array, opt_state: optax.OptState, optimizer: optimizers.Transformation, batch: Array | None
    ) -> tuple[Array, optax.OptState, Array]:
        """No weight may change its sign."""
        moved, opt_state, value = super().step(weights, opt_state, optimizer, batch)
        kept = jax.nn.relu(moved) if self.location is None else moved * (jnp.sum(moved * weights, axis=0) > 0)
        return kept, opt_state, value


def _hinges(shared: tuple[TripletProblem, Array], counted: Array, places: Array) -> Array:
    problem, weights = shared
    chosen = jax.tree.map(lambda table: table[places], problem.triplets)
    if problem.location is not None:
        weights = dot(problem.location[chosen.rows], weights) ** 2
    gaps = problem.projections[chosen.rows, None] - problem.projections[chosen.others]
    violations = chosen.violations(dot(gaps**2, weights[..., None])[..., 0])
    return jnp.sum(counted[:, None, None] * chosen.shares * jax.nn.relu(violations))


@jit()
def total(problem: TripletProblem, parameters: Array) -> Array:
    return problem.loss(parameters, None)
