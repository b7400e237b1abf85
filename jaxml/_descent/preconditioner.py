"""A preconditioner for the steps of a descent."""

from jax import Array

from jaxml._runtime.numerics import dot
from jaxml._runtime.pytree import describe, pytree
from jaxml._runtime.types import AnyArray


@pytree
class Preconditioner:
    """The symmetric matrix P = `rest · I + axes diag(extra) axesᵀ`. The optimiser works on P⁻¹ T in place of T.

    A whitening one, the inverse square root of the rows' covariance, keeps correlated columns from slowing a descent.
    """

    axes: AnyArray
    """Orthonormal directions in the space's coordinates, as columns."""
    extra: AnyArray
    """For each of the axes, how far P's eigenvalue along it is above `rest`."""
    rest: AnyArray
    """P's eigenvalue in all other directions."""

    def __call__(self, operator: AnyArray) -> Array:
        """P times `operator`."""
        return dot(self.axes, self.extra[:, None] * dot(self.axes.T, operator)) + self.rest * operator

    def __repr__(self) -> str:
        return describe("Preconditioner", **vars(self))


def inverse(forward: Preconditioner) -> Preconditioner:
    return Preconditioner(forward.axes, 1 / (forward.rest + forward.extra) - 1 / forward.rest, 1 / forward.rest)
