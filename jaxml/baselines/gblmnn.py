"""Gradient-boosted LMNN (Kedem, Tyree, Weinberger, Sha and Lanckriet, NIPS 2012)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxml._inputs import settings
from jaxml._model.features import chain
from jaxml._model.forest import Forest, Grower
from jaxml._model.metric import embed
from jaxml._model.result import Fit
from jaxml._runtime.compilation import compiled
from jaxml._runtime.progress import bar
from jaxml.baselines import _neighborhoods, lmnn
from jaxml.baselines._large_margin import LargeMargin, target_neighbors

__all__ = ["fit"]

_HALVINGS = 20
_MAX_DEPTH = 12


@compiled()
def _value_and_slope(z: Array, row_loss: LargeMargin, codes: Array) -> tuple[Array, Array]:
    return jax.value_and_grad(lambda z: _neighborhoods.mean_loss(row_loss, z, codes))(z)


def fit(
    x: Any,
    y: Any,
    *,
    key: Array,
    num_trees: int = 50,
    depth: int = 4,
    learning_rate: float = 0.01,
    rank: int | None = None,
    k: int = 3,
    push: float = 0.5,
    max_steps: int = 5000,
    tol: float = 0.02,
    standardize: bool | str = "auto",
    features: Callable[..., Array] | None = None,
    progress: bool | None = None,
) -> Fit:
    """Start from LMNN's map and add `num_trees` trees, each fitted to the negative gradient of its loss.

    `learning_rate` multiplies the gradient of the loss summed over rows, and is halved whenever a
    tree would raise the loss. `max_steps` and `tol` are LMNN's. Fitting needs the `trees` extra; the
    metric is plain arrays and does not.

    >>> x = jnp.array([[0.0, 0.0], [0.1, 5.0], [1.0, 0.1], [1.1, 4.9]])
    >>> fit(x, [0, 0, 1, 1], key=jax.random.key(0), num_trees=3).history.shape
    (3,)
    """
    settings.not_traced("GB-LMNN", x, y, key)
    key, num_trees = settings.random_key(key), settings.count(num_trees, "num_trees")
    rate = float(settings.number(learning_rate, "learning_rate")[0])
    if settings.count(depth, "depth") > _MAX_DEPTH:
        raise ValueError(f"depth must be at most {_MAX_DEPTH}, since trees are stored complete; got {depth}.")
    examples = _neighborhoods.check(x, y, standardize=standardize, features=features)
    scaled = np.asarray(embed(examples.scaler, examples.x))
    grower = Grower(scaled, depth, settings.host_generator(key))
    start = lmnn.fit(
        scaled,
        examples.codes,
        key=key,
        rank=rank,
        k=k,
        push=push,
        max_steps=max_steps,
        tol=tol,
        standardize=False,
        progress=progress,
    )
    linear = np.asarray(start.metric.weights)
    row_loss = LargeMargin(*target_neighbors(examples, k), scaled.dtype.type(push))

    z, trees, history = scaled @ linear, [], []
    value, slope = _value_and_slope(z, row_loss, examples.codes)
    for _ in bar("GB-LMNN", progress, range(num_trees), unit=" trees"):
        tree, change = grower.grow(-len(z) * np.asarray(slope))
        for attempt in range(_HALVINGS):
            step = rate / 2**attempt
            reached = _value_and_slope(z + step * change, row_loss, examples.codes)
            if reached[0] <= value:
                z, (value, slope), rate = z + step * change, reached, step
                break
        else:
            step = 0.0
        trees.append(tree._replace(leaves=step * tree.leaves))
        history.append(value)
    forest = jax.device_put(Forest(linear, *map(np.stack, zip(*trees, strict=True))))  # type: ignore[arg-type]
    metric = examples.metric(chain(examples.scaler, forest), jnp.eye(z.shape[1], dtype=z.dtype))
    return Fit(metric, value, start.converged, None, jax.device_put(np.array(history)))
