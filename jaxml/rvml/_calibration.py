"""From held-out scores to probabilities: softmax(t · scores + b), with one t and a bias for each class."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxml._runtime.jit import jit
from jaxml._runtime.numerics import dot, nonzero, safe_sqrt, weighted_mean
from jaxml._runtime.tracing import varying_like

# The penalties are ½ ‖b‖² and half this times t², beside the summed log-loss. They keep separable classes finite.
_PENALTY_ON_SCALE = 0.01
# Scores that are no better than chance can give a negative t, which would reverse the metric's own answer.
_LEAST_SCALE = 1e-3
_MOST_STEPS, _HALVINGS, _ENOUGH = 50, 10, 1e-2


def _loss(parameters: Array, scores: Array, truth: Array, weights: Array) -> Array:
    logits = parameters[0] * scores + parameters[1:]
    penalty = (_PENALTY_ON_SCALE * parameters[0] ** 2 + jnp.sum(parameters[1:] ** 2)) / 2
    return dot(weights, jax.nn.logsumexp(logits, axis=1) - jnp.sum(truth * logits, axis=1)) + penalty


def _conjugate_gradients(diagonal: Array, system: Callable[[Array], Array], right: Array) -> Array:
    """Preconditioned by the system's `diagonal`. JAX's own cannot run under `shard_map`'s checks."""

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, found, residual, direction, size = state
        length = size / nonzero(dot(direction, product := system(direction)))
        residual -= length * product
        remaining = dot(residual, residual / diagonal)
        turned = residual / diagonal + remaining / nonzero(size) * direction
        return count + 1, found + length * direction, residual, turned, remaining

    start: tuple[Array, ...] = jnp.int32(0), 0 * right, right, right / diagonal, dot(right, right / diagonal)
    enough = float(jnp.finfo(right.dtype).eps) ** 1.2 * start[-1]
    start = varying_like(start, right, diagonal)
    return lax.while_loop(lambda state: (state[0] < _MOST_STEPS) & (state[-1] > enough), step, start)[1]


def _newton_step(parameters: Array, scores: Array, truth: Array, weights: Array) -> tuple[Array, Array]:
    """The step and the gain that it promises. Conjugate gradients keep its cost linear in the classes."""
    slope = jax.grad(_loss)(parameters, scores, truth, weights)
    chances = jax.nn.softmax(parameters[0] * scores + parameters[1:])
    centred = scores - jnp.sum(chances * scores, axis=1, keepdims=True)
    along_scale = dot(weights, jnp.sum(chances * centred**2, axis=1)) + _PENALTY_ON_SCALE
    mixed, totals = dot(weights, chances * centred), dot(weights, chances) + 1

    def curvature(change: Array) -> Array:
        biases = mixed * change[0] + totals * change[1:] - dot(weights * dot(chances, change[1:]), chances)
        return jnp.append(along_scale * change[0] + dot(mixed, change[1:]), biases)

    diagonal = lax.stop_gradient(jnp.append(along_scale, totals - dot(weights, chances**2)))
    step = lax.custom_linear_solve(curvature, slope, functools.partial(_conjugate_gradients, diagonal), symmetric=True)
    return step, dot(slope, step) / 2


def _minimum(scores: Array, truth: Array, weights: Array) -> Array:
    fixed, lengths = lax.stop_gradient((scores, truth, weights)), 0.5 ** jnp.arange(_HALVINGS, dtype=scores.dtype)
    enough = _ENOUGH * float(jnp.finfo(scores.dtype).eps / jnp.finfo("float32").eps) ** 0.5

    def descend(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, parameters, _ = state
        step, gain = _newton_step(parameters, *fixed)
        tried = parameters - lengths[:, None] * step
        return count + 1, tried[lax.map(lambda at: _loss(at, *fixed), tried).argmin()], gain

    def goes_on(state: tuple[Array, ...]) -> Array:
        return (state[0] < _MOST_STEPS) & (state[2] > enough)

    start: tuple[Array, ...] = jnp.int32(0), jnp.zeros(scores.shape[1] + 1, scores.dtype), lengths[0] * jnp.inf
    found = lax.while_loop(goes_on, descend, varying_like(start, *fixed))[1]
    # At the minimum, one more step has the minimum's own derivative.
    return found - _newton_step(found, scores, truth, weights)[0]


@jit()
def calibrate(scores: Array, codes: Array, weights: Array) -> tuple[Array, Array]:
    """t and b, from the held-out `scores` of rows in the classes `codes`."""
    truth, weights = (
        jax.nn.one_hot(codes, scores.shape[1], dtype=scores.dtype),
        weights * (weights > 0).sum() / weights.sum(),
    )
    mean, shares = weighted_mean(scores, weights), weighted_mean(truth, weights)
    # A large λ shrinks the scores, so the penalty on t applies to scores with the spread of the class points.
    spread, usual = (weighted_mean(jnp.sum(each**2, axis=1), weights) for each in (scores - mean, truth - shares))
    unit = nonzero(safe_sqrt(spread / nonzero(usual)))
    found = _minimum((scores - mean) / unit + shares, truth, weights)
    scale = jnp.maximum(found[0], _LEAST_SCALE) / unit
    return scale, found[1:] + found[0] * shares - scale * mean
