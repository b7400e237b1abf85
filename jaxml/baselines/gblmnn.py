"""Gradient-boosted LMNN."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxml._inputs import settings
from jaxml._model.features import chain
from jaxml._model.forest import Forest, Tree
from jaxml._model.metric import Metric, embed
from jaxml._model.result import Fit
from jaxml._neighbors.classmates import neighbors_by_class
from jaxml._pairs.row_losses import mean_over_rows
from jaxml._runtime import host
from jaxml._runtime.driver import Iterate, Solver, drive, wrap_callback
from jaxml._runtime.functions import Function
from jaxml._runtime.jit import jit
from jaxml._runtime.limits import require_memory
from jaxml._space import examples as _examples
from jaxml._space import supervision
from jaxml._space.examples import in_one_place, scaler_of
from jaxml._space.frame import frame_of
from jaxml._space.wild_values import already_warned
from jaxml.baselines import lmnn
from jaxml.baselines._grower import Grower, require_room
from jaxml.baselines._large_margin import row_loss
from jaxml.typing import Features, Label, Labels, Numbers, Rows

__all__ = ["fit"]

_HALVINGS = 20
_MAX_DEPTH = 12


@jit()
def _value_and_slope(z: Array, loss: Function, codes: Array, weights: Array) -> tuple[Array, Array]:
    return jax.value_and_grad(lambda z: mean_over_rows(loss, z, codes, weights))(z)


def fit(
    x: Rows,
    y: Labels,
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
    features: Features | None = None,
    sample_weight: Numbers | None = None,
    unlabeled: Label | None = None,
    num_classes: int | None = None,
    init: Metric | None = None,
    callback: Callable[[Fit], bool | None] | None = None,
    progress: bool | None = None,
) -> Fit:
    """Start from LMNN's map and add `num_trees` trees, each fitted to the negative gradient of its loss.

    Fitting needs the `trees` extra, but using the metric does not, since it holds only arrays. The arguments not listed
    here are those of `lmnn.fit`.

    Args:
        num_trees: This many regression trees are added, one after another.
        depth: Each tree has this depth, which can be at most 12.
        learning_rate: This multiplies the gradient of the loss summed over rows. It is halved whenever a tree would
            raise the loss.
        callback: It is called with the fit so far after each tree, and returns True to stop.

    Returns:
        A `Fit` whose `history` has the objective after each tree, and whose `steps` counts the trees.

    Examples:
        >>> x = [[0.0, 0.0], [0.1, 5.0], [1.0, 0.1], [1.1, 4.9]]
        >>> fit(x, [0, 0, 1, 1], key=jax.random.key(0), num_trees=3).history.shape
        (3,)

    References:
        Kedem, Tyree, Weinberger, Sha and Lanckriet, Non-linear Metric Learning, NIPS 2012.
    """
    settings.require_eager("GB-LMNN", x, y, key, push, learning_rate, sample_weight)
    key, num_trees = settings.random_key(key), settings.count(num_trees, "num_trees")
    rate = float(settings.number(learning_rate, "learning_rate")[0])
    if settings.count(depth, "depth") > _MAX_DEPTH:
        raise ValueError(f"depth must be at most {_MAX_DEPTH}, since trees are stored complete; got {depth}.")
    require_memory(num_trees * 2**depth * 64, f"Keeping {num_trees} trees", "Pass a smaller num_trees.", on_host=True)
    shared: dict[str, Any] = {"standardize": standardize, "features": features, "sample_weight": sample_weight}
    shared |= {"unlabeled": unlabeled, "num_classes": num_classes}
    examples = _examples.check(x, y, **shared)
    require_room(examples.rows, examples.x.shape[1], depth)
    examples = _examples.scaled(examples)
    scaler, frame, (rows, codes, weights) = scaler_of(examples), frame_of(examples), in_one_place(examples)
    scaled, n = np.asarray(embed(scaler, rows)), examples.rows
    grower = Grower(scaled[:n], depth, settings.host_generator(key), np.asarray(weights[:n]))
    with already_warned():
        start = lmnn.fit(
            x,
            y,
            key=key,
            rank=rank,
            k=k,
            push=push,
            max_steps=max_steps,
            tol=tol,
            init=init,
            progress=progress,
            **shared,
        )
    linear = np.asarray(start.metric.weights)
    loss = row_loss(*neighbors_by_class(scaled, codes, k, True, weights), np.asarray(push, scaled.dtype))

    def at(z: np.ndarray) -> list[np.ndarray]:
        return list(map(np.asarray, _value_and_slope(z, loss, codes, weights)))

    def boost(z: np.ndarray, rate: float) -> Solver[tuple[list[Tree], np.ndarray]]:
        """Its state is the trees so far, and the rows' embeddings."""
        value, slope = at(z)
        trees: list[Tree] = []
        for _ in range(num_trees):
            tree, change = grower.grow(
                -float(supervision.count(examples)) * slope[:n] / host.nonzero(np.asarray(weights))[:n, None]
            )
            moved = z.copy()  # Its padding stays where it is.
            for step in [*(rate / 2**attempt for attempt in range(_HALVINGS)), 0.0]:
                moved[:n] = z[:n] + step * change
                if step and (reached := at(moved))[0] <= value:
                    z, (value, slope), rate = moved, reached, step
                    break
            trees.append(tree._replace(leaves=step * tree.leaves))
            yield Iterate((trees, z), value, np.int32(len(trees)))
        return Iterate((trees, z), value, np.int32(num_trees), start.status)

    def result(last: Iterate[tuple[list[Tree], np.ndarray]]) -> Fit:
        trees, z = last.state
        forest = Forest(linear, *map(np.stack, zip(*trees, strict=True)))
        features, identity = chain(scaler, forest), np.eye(z.shape[1], dtype=z.dtype)
        return frame.fit(
            features,
            identity,
            z[frame.index],
            last.objective,
            last.status,
            history=last.history,
            steps=last.steps,
        )

    return result(drive(boost(scaled @ linear, rate), "GB-LMNN", progress, wrap_callback(callback, result)))
