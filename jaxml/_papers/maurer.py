"""A. Maurer, "Learning Similarity with Operator-valued Large-margin Classifiers", JMLR 9, 2008.

Inputs lie in a Hilbert space, with diameter at most 1. An operator T calls x and x' the same if ‖Tx - Tx'‖ < 1. It
gives the pseudo-metric ‖Tx - Tx'‖, the Mahalanobis matrix M = T*T and the kernel ⟨Mx, x'⟩. A pair has r = +1 if it is
the same and -1 if it is different. Its margin is t = r (1 - ‖T(x - x')‖²), and the risk is the share of pairs with
t ≤ 0, which `evaluate.pair_risk` counts.

Here `operator` is T transposed, of shape (dimension, rank), so the embeddings of the rows x are z = x @ operator.
With a kernel, x are coordinates in the kernel's space. The paper's kernel is ½ exp(-4 ‖x/‖x‖ - x'/‖x'‖‖²), which is
`kernels.normalized_rbf`. Its spectra are the singular values of T, with their sum, root sum of squares and largest,
and the essential rank, which counts those above 2% of the largest. `Metric.spectrum` gives them.
"""

import math
from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxml._runtime.gradient_step import gradient_step
from jaxml._runtime.numerics import ones_where
from jaxml._runtime.pytree import pytree
from jaxml._runtime.types import AnyArray
from jaxml.typing import Loss, Regularizer

Cost = Callable[[Array, Array], Array]
"""From the pairs' squared distances and whether they are the same, a cost for each."""


class Pairs(Protocol):
    """A sample of pairs, with weights p that sum to 1.

    Listed pairs weigh the same. From labels, same and different pairs weigh half each, and no point is its own pair.
    """

    def mean(self, cost: Cost, z: AnyArray) -> Array:
        """Σ p cost(‖T(x - x')‖², r = +1), from the embeddings z."""


@pytree
class Terms:
    """The objective's settings."""

    lam: AnyArray
    num_examples: AnyArray
    """m: the number of listed pairs, or of labelled examples."""
    margin: tuple[AnyArray, AnyArray]
    """γ, for same pairs and for different ones."""
    loss: Loss
    """f, as a function of t / γ. The paper's is `hinge`."""
    regularizer: Regularizer
    """The paper's is ‖T*T‖_F, `regularizers.gram_norm`. Its cheaper one is ‖T‖_F² = trace M, `regularizers.trace`."""

    @property
    def strength(self) -> AnyArray:
        """λ / √m."""
        return self.lam / self.num_examples**0.5


def hinge(scaled_margins: Array) -> Array:
    """f(t) = max(0, 1 - t / γ), from t / γ. Its Lipschitz constant in t is 1 / γ."""
    return jax.nn.relu(1 - scaled_margins)


def pair_loss(squared_distances: Array, same: Array, margin: tuple[ArrayLike, ArrayLike], loss: Loss) -> Array:
    """f(t) for each pair, with t = r (1 - ‖T(x - x')‖²)."""
    r_over_gamma = ones_where(same) * (1 / margin[0]) - ones_where(~same) * (1 / margin[1])
    return loss((1 - squared_distances) * r_over_gamma)


def penalty(operator: AnyArray, terms: Terms) -> Array:
    """(λ / √m) ‖T*T‖_F, or whichever regulariser `terms` has."""
    return terms.regularizer(jnp.asarray(operator)) * terms.strength


def objective(operator: AnyArray, z: AnyArray, pairs: Pairs, terms: Terms) -> Array:
    """The mean of f(t) over the pairs, plus (λ / √m) ‖T*T‖_F. It is convex in M, but not in T."""
    cost = jax.tree_util.Partial(pair_loss, margin=terms.margin, loss=terms.loss)
    return pairs.mean(cost, z) + penalty(operator, terms)


def step(
    operator: Array,
    opt_state: optax.OptState,
    optimizer: optax.GradientTransformationExtraArgs,
    embed: Callable[[Array], AnyArray],
    pairs: Pairs,
    terms: Terms,
    same_batch: bool = False,
) -> tuple[Array, optax.OptState, Array]:
    """One step on a batch of pairs, whose embeddings are `embed(operator)`. It also returns the objective before it.

    The paper's algorithm is plain gradient descent at rate θ, on one pair at a time. Let vᵢ be the rows of T,
    aᵢ = ⟨vᵢ, x - x'⟩ and wᵢ = 2 Σⱼ ⟨vᵢ, vⱼ⟩ vⱼ / ‖T*T‖_F. The step is

        vᵢ ← vᵢ - θ (λ / √m) wᵢ - 2θ (r / γ) aᵢ (x - x'),  with the last term only if t < γ.

    The paper prints the last vⱼ as vᵢ, and has θ for 2θ in the last term. Its step is thus ours at θ / 2, with 2λ.
    `maurer.fit` is a loop over this step, and its default optimiser whitens the gradient.
    """

    def on_batch(operator: Array) -> Array:
        return objective(operator, embed(operator), pairs, terms)

    return gradient_step(on_batch, operator, opt_state, optimizer, same_batch)


def risk_bound(mean_hinge: float, norm: float, margin: float, m: int, delta: float, form: str) -> dict[str, float]:
    """Three terms whose sum bounds the risk with probability 1 - δ, for m independent pairs and `norm` ‖T*T‖_F ≥ 1:

        risk ≤ mean f + (a ‖T*T‖_F / γ + √(b ln(2 ‖T*T‖_F / δ))) / √m

    γ is the smaller of the two margins. The author's "talk" has a = 8 and b = 1.
    Theorem 1 of the "paper" is tighter, with a = 4 and b = ½.
    """
    a, b = {"talk": (8, 1), "paper": (4, 0.5)}[form]
    return {
        "empirical_risk": mean_hinge,
        "complexity": a * norm / margin / math.sqrt(m),
        "confidence": math.sqrt(b * math.log(2 * norm / delta) / m),
    }


def lower_bound(scatter: AnyArray, gain: Array, strength: AnyArray, regularizer: str) -> Array:
    """A lower bound on the optimum over all M, by convex duality. It is ours, and not in the paper.

    For any α in [0, 1]ᵐ and with u = x - x', pass the `scatter` G = Σ p α (r / γ) uuᵀ and the `gain` Σ p α (1 - r / γ).
    Let (-G)₊ keep the positive eigenvalues of -G. The bound is then gain · min(1, (λ / √m) / ‖(-G)₊‖_F). For the trace,
    the largest eigenvalue takes the place of that norm, and for ‖T*T‖_F² the bound is gain - ‖(-G)₊‖_F² / (4λ / √m).
    `regularizer` is the name of one of those three.

    A good α is the slope of a smoothed hinge at each pair, and 1 for same pairs if γ ≥ 1. The gap is the objective less
    this bound. `maurer.solve_convex` closes it, by descent on T or by the paper's second way: gradient steps on M,
    projection on the positive semidefinite cone, and a square root.
    """
    pull = jax.nn.relu(-jnp.linalg.eigvalsh(scatter))
    if regularizer == "squared_gram_norm":
        return gain - jnp.sum(pull**2) / (4 * strength)
    return gain * jnp.minimum(1, strength / (pull.max() if regularizer == "trace" else jnp.linalg.norm(pull)))
