"""M. Perrot and A. Habrard, "Regressive Virtual Metric Learning", NIPS 2015.

Each example, a row of X, gets a virtual point, a row of V. Ridge regression finds the map L that moves the examples to
their points, and the Mahalanobis matrix is M = LLᵀ. There is no intercept, so the rows must be centred.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import DTypeLike

from jaxml._runtime.gradient_step import gradient_step
from jaxml._runtime.numerics import add_diagonal, dot
from jaxml._runtime.types import AnyArray, Scalar

S = TypeVar("S")
Matrix = Array | Callable[[Array], Array]
"""A matrix or, for an iterative solver, the function that multiplies by it."""
Solve = Callable[[Any, Array], S]
"""From a `Matrix` and right-hand sides, the solution."""


def objective(operator: Array, residuals: Array, shares: Scalar, lam: Scalar) -> Array:
    """‖XL - V‖_F² / n + λ ‖L‖_F², from L and the `residuals` XL - V. Unweighted rows have `shares` of 1 / n."""
    return jnp.sum(shares * jnp.sum(residuals**2, axis=1)) + lam * jnp.sum(operator**2)


def with_ridge(matrix: Matrix, ridge: Scalar) -> Matrix:
    """matrix + ridge I."""
    return (lambda u: matrix(u) + ridge * u) if callable(matrix) else add_diagonal(matrix, ridge)


def primal_solution(covariance: Matrix, cross: Array, lam: Scalar, solve: Solve[S]) -> S:
    """L = (XᵀX + λnI)⁻¹ XᵀV, from the `covariance` XᵀX / n and from `cross`, which is XᵀV / n.

    The usual `solve` is `jnp.linalg.solve`.
    """
    return solve(with_ridge(covariance, lam), cross)


def primal_minimum(operator: Array, cross: Array, target_square: Scalar) -> Array:
    """The objective at that L, which is ‖V‖_F² / n - ⟨L, XᵀV / n⟩. `target_square` is that first term."""
    return jnp.maximum(target_square - jnp.sum(operator * cross), 0)


def kernel_solution(gram: Matrix, v: Array, lam: Scalar, n: Scalar, solve: Solve[S]) -> S:
    """The coefficients A = (K + λnI)⁻¹ V. A new example x is then embedded as k(x, X) A.

    With K = XXᵀ this is the linear problem again, as L = XᵀA. That is the smaller system when X is wide.
    """
    return solve(with_ridge(gram, lam * n), v)


def kernel_minimum(coefficients: Array, v: AnyArray, lam: Array) -> Array:
    """The objective at those coefficients, which is λ ⟨A, V⟩."""
    return lam * jnp.sum(coefficients * v)


def step(
    operator: Array,
    opt_state: optax.OptState,
    optimizer: optax.GradientTransformationExtraArgs,
    residuals: Callable[[Array], Array],
    shares: Scalar,
    lam: Scalar,
    same_batch: bool = False,
) -> tuple[Array, optax.OptState, Array]:
    """One step on a batch, whose XL - V is `residuals(operator)`. It also returns the objective before the step.

    The paper needs no descent. This serves `rvml.fit(optimizer=)`, and your own loop.
    """

    def on_batch(operator: Array) -> Array:
        return objective(operator, residuals(operator), shares, lam)

    return gradient_step(on_batch, operator, opt_state, optimizer, same_batch)


def rbf_gamma(sigma: Array) -> Array:
    """The paper's kernel is exp(-γ ‖x - x'‖²), with γ = 1 / 2σ².

    σ is the mean of the n × n matrix of Euclidean distances, its diagonal included.
    """
    return 0.5 / sigma**2


def class_points(codes: AnyArray, num_classes: int, dtype: DTypeLike) -> Array:
    """The first kind of virtual point: the unit vector of the example's class."""
    return jax.nn.one_hot(codes, num_classes, dtype=dtype)


def transport_points(plan: Array, landmarks: Array) -> Array:
    """The second kind, after Courty, Flamary and Tuia (2014): V = the plan, each row over its sum, times landmarks.

    The landmarks follow Kar and Jain (2011). The first is the example of largest norm, and each next one is the
    unchosen example with the largest sum of distances to those chosen. That goes on until there are at least as many as
    classes, and every example is within σ of one. As an option, ours go by the distance to the nearest one instead.

    The plan has uniform marginals. It minimises the cost C, which is the unsquared distance to the landmarks, with an
    entropy of weight ε = 2, plus η = 10 times the penalty of `class_penalty_slope`.
    """
    return dot(plan, landmarks) / plan.sum(axis=1, keepdims=True)


def class_penalty_slope(mass: Array) -> Array:
    """W = ½ (mass + 0.001)^-½: the slope of Σⱼ Σ_c √mass, where `mass` is what class c sends to landmark j.

    That penalty is concave, so each of ten rounds runs Sinkhorn on C + ηW, with W from the round before, or 0 at first.
    """
    return 0.5 / jnp.sqrt(mass + 0.001)


def consistency_bound(risk: float, x_norm: float, v_norm: float, lam: float, n: int, delta: float) -> dict[str, float]:
    """Three terms whose sum bounds the mean of ‖xL - v‖² on new examples, with probability 1 - δ:

        R + 8 Cᵥ² Cₓ² B / (λn) + (16 Cₓ² / λ + 1) Cᵥ² B √(ln(1 / δ) / 2n),  with B = (1 + Cₓ / √λ)²

    R = ‖XL - V‖_F² / n is the training `risk`, and all examples have ‖x‖ ≤ Cₓ and ‖v‖ ≤ Cᵥ.
    """
    if not lam:
        return {"empirical_risk": risk, "stability": math.inf, "confidence": math.inf}
    growth = (1 + x_norm / math.sqrt(lam)) ** 2
    return {
        "empirical_risk": risk,
        "stability": 8 * v_norm**2 * x_norm**2 * growth / (lam * n),
        "confidence": (16 * x_norm**2 / lam + 1) * v_norm**2 * growth * math.sqrt(-math.log(delta) / (2 * n)),
    }


def pair_bound(consistency: dict[str, float]) -> dict[str, float]:
    """The pair risk of Jin, Wang and Zhou (2009), E[y (d² - γ_y)]₊ with y = ±1, is at most 8 times that bound.

    On the training set, it is at most 8R for any L. Here d is the learned distance, and γ_y are `pair_margins`.
    """
    return {name: 8 * term for name, term in consistency.items()}


def pair_margins(within: AnyArray, across: AnyArray) -> tuple[AnyArray, AnyArray]:
    """γ₊ = 2 max d²(v, v') within a class, and γ₋ = ½ min d²(v, v') across classes, from those squared distances."""
    return 2 * within.max(), across.min() / 2
