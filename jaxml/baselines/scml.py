"""Sparse compositional metric learning (Shi, Bellet and Sha, AAAI 2014), global and local."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax import Array

from jaxml._inputs import settings
from jaxml._model.local_metric import LocalMetric
from jaxml._model.metric import embed
from jaxml._model.result import Fit
from jaxml._runtime.blocks import to_device
from jaxml._runtime.limits import require_memory
from jaxml._solvers import training as _training
from jaxml._space.examples import Examples
from jaxml.baselines import _neighborhoods, kpca
from jaxml.baselines._bases import local_discriminants
from jaxml.baselines._triplets import Triplets

__all__ = ["fit", "fit_local"]

_GLOBAL_RATE = 0.5
_ROWS_A_BATCH = 128
_LOCAL_RATE = 0.02
_LOCATION_RANK = 40
_LOCATION_ANCHORS = 512


class _Global(NamedTuple):
    examples: Examples
    bases: np.ndarray
    triplets: Triplets
    plan: _training.Schedule
    descent: _training.Descent


def _fit_global(
    x: Any,
    y: Any,
    key: Array,
    lam: float,
    num_bases: int,
    k: int,
    impostors: int,
    descent: tuple[Any, int | None, int, float],
    progress: bool | None,
    **shared: Any,
) -> _Global:
    settings.not_traced("SCML", x, y, key)
    key, num_bases = settings.random_key(key), settings.count(num_bases, "num_bases")
    k, impostors = settings.count(k, "k"), settings.count(impostors, "impostors")
    examples = _neighborhoods.check(x, y, **shared)
    n, dtype = len(examples.x), examples.x.dtype
    ridge = settings.number(lam, "lam", dtype, zero_ok=True)[0]
    plan, draws = _neighborhoods.plan_for(n, *descent, default_size=_ROWS_A_BATCH)
    require_memory(
        3 * n * num_bases * dtype.itemsize, f"SCML on {n} rows and {num_bases} bases", "Pass a smaller num_bases."
    )
    scaled = np.asarray(embed(examples.scaler, examples.x))
    bases = local_discriminants(scaled, np.asarray(examples.codes), num_bases, settings.host_generator(key))
    bases = bases.astype(dtype)
    triplets = Triplets.of(scaled, examples.codes, bases, k, impostors, ridge, draws)
    even, triplets = triplets.even_weights(), to_device(triplets)
    found = _training.minimize(
        triplets, even, plan, name="SCML", key=key, progress=progress, rate=_GLOBAL_RATE * even[0], project=jax.nn.relu
    )
    return _Global(examples, bases, triplets, plan, found)


def fit(
    x: Any,
    y: Any,
    *,
    key: Array,
    lam: float = 1e-4,
    num_bases: int = 400,
    k: int = 3,
    impostors: int = 10,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int | None = None,
    max_steps: int = 5000,
    tol: float = 0.01,
    standardize: bool | str = "auto",
    features: Callable[..., Array] | None = None,
    progress: bool | None = None,
) -> Fit:
    """Learn M = Σ wᵢ bᵢ bᵢᵀ with w ≥ 0, over `num_bases` local Fisher discriminants bᵢ.

    It minimises the mean triplet hinge plus `lam` ‖w‖₁. Each row makes triplets with its `k` nearest
    classmates and its `impostors` nearest rows of other classes. Bases of weight 0 are dropped.

    >>> x = np.array([[0.0, 0.0], [0.1, 5.0], [1.0, 0.1], [1.1, 4.9]])
    >>> fit(x, [0, 0, 1, 1], key=jax.random.key(0)).metric.same(x[0], x).tolist()
    [True, True, False, False]
    """
    examples, bases, triplets, _, descent = _fit_global(
        x,
        y,
        key,
        lam,
        num_bases,
        k,
        impostors,
        (optimizer, batch_size, max_steps, tol),
        progress,
        standardize=standardize,
        features=features,
    )
    weights = np.asarray(descent.weights)
    used = np.flatnonzero(weights) if weights.any() else [0]
    metric = examples.metric(examples.scaler, jax.device_put(bases[:, used] * np.sqrt(weights[used])))
    return Fit(metric, triplets.loss(weights), descent.converged, triplets.lam, descent.history)


def fit_local(
    x: Any,
    y: Any,
    *,
    key: Array,
    lam: float = 1e-4,
    num_bases: int = 400,
    k: int = 3,
    impostors: int = 10,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int | None = None,
    max_steps: int = 5000,
    tol: float = 0.01,
    standardize: bool | str = "auto",
    features: Callable[..., Array] | None = None,
    progress: bool | None = None,
) -> Fit:
    """Like `fit`, with weights wᵢ(x) = (⟨aᵢ, z(x)⟩ + cᵢ)² that vary over a kernel PCA embedding z.

    It starts from the global solution, and penalises each basis by the norm of (aᵢ, cᵢ). The result's
    `metric` is a dissimilarity: it has `distance`, `pairwise` and `weights`, and no embedding.

    >>> from jaxml import evaluate
    >>> x, y = np.array([[0.0, 0.0], [0.1, 5.0], [1.0, 0.1], [1.1, 4.9]]), [0, 0, 1, 1]
    >>> evaluate.knn_accuracy(x, y, dissimilarity=fit_local(x, y, key=jax.random.key(0)).metric.pairwise)
    1.0
    """
    examples, bases, triplets, plan, first = _fit_global(
        x,
        y,
        key,
        lam,
        num_bases,
        k,
        impostors,
        (optimizer, batch_size, max_steps, tol),
        progress,
        standardize=standardize,
        features=features,
    )
    inner = kpca.fit(
        examples.x, key=key, rank=_LOCATION_RANK, anchors=_LOCATION_ANCHORS, standardize=examples.standardize
    ).metric
    z, roots = np.asarray(inner(examples.x)), np.sqrt(first.weights)
    # At unit length, slopes and intercepts move the weights alike.
    unit = 1 / (np.sqrt(np.sum(z**2, axis=1).mean()) or z.dtype.type(1))
    triplets = dataclasses.replace(
        triplets, location=jax.device_put(np.pad(z * unit, ((0, 0), (0, 1)), constant_values=1))
    )
    parameters = np.pad(roots[None], ((z.shape[1], 0), (0, 0)))
    rate = _LOCAL_RATE * np.sqrt(np.mean(roots**2))
    descent = _training.minimize(
        triplets,
        parameters,
        plan,
        name="SCML",
        key=settings.random_key(key),
        progress=progress,
        rate=rate,
        baseline=1.0,
    )
    learned = np.asarray(descent.weights)
    used = np.flatnonzero(learned.any(axis=0)) if learned.any() else [0]
    projection = examples.metric(examples.scaler, jax.device_put(bases[:, used]), 1.0)
    location = examples.metric(inner.features, inner.weights * unit, 1.0)
    metric = LocalMetric(projection, location, *jax.device_put((learned[:-1, used], learned[-1, used])))
    return Fit(metric, triplets.loss(learned), descent.converged, triplets.lam, descent.history)  # type: ignore[arg-type]
