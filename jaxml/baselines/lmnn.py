"""Large-margin nearest neighbours."""

import dataclasses
from collections.abc import Callable

import optax
from jax import Array
from jax.typing import ArrayLike

from jaxml import learn
from jaxml._inputs import arrays, settings
from jaxml._model.kernel import PRECOMPUTED, is_named
from jaxml._model.metric import Metric
from jaxml._model.result import failed_unless
from jaxml._pairs.row_losses import on_embeddings
from jaxml._runtime.functions import Function
from jaxml._runtime.jit import jit
from jaxml._runtime.numerics import nonzero
from jaxml._runtime.padding import trim
from jaxml._runtime.placement import gather_shards
from jaxml._runtime.status import Status
from jaxml._runtime.types import AnyArray
from jaxml._space import examples as _examples
from jaxml._space import starts
from jaxml._space.examples import scaled
from jaxml._space.space import Sampled, sampled, space_of, with_same_pairs
from jaxml.baselines._large_margin import row_loss, target_neighbors
from jaxml.typing import Anchors, Features, Kernel, Label, Labels, Numbers, Rows

__all__ = ["fit", "objective"]

_MOST_VARIANCE = 16.0


@jit("rank", "full")
def _start(for_axes: Sampled, sample: Sampled, nearest: Array, exist: Array, rank: int, full: bool) -> Array:
    """The principal axes, scaled to put target neighbours near the margin unless that spreads the rest far beyond it.

    From a much smaller start, descent distorts the metric as it grows and stalls short of the optimum.
    """
    operator, (coordinates, rows, weights) = starts.principal(for_axes, rank, full), sample
    z, mates, counted = coordinates.embed(operator, rows), coordinates.embed(operator, nearest[rows]), weights > 0
    pull = (exist[rows] * ((z - mates) ** 2).sum(axis=1)).mean(where=counted)
    variance = z.var(axis=0, where=counted[:, None]).sum()
    return operator / nonzero(pull.clip(min=variance / _MOST_VARIANCE)) ** 0.5


@dataclasses.dataclass(frozen=True)
class _LargeMargin(learn.RowLoss):
    smooth_function: Function
    nearest: AnyArray
    """Each row's first target neighbour."""
    exist: AnyArray

    def defaults(self, space: learn.Space) -> learn.Defaults:
        # A few rows with many impostors carry the gradient, and larger sets have more extreme ones.
        batch_size = min(max(len(self.nearest) // 24, 128), 1024)
        return learn.Defaults(name="LMNN", batch_size=batch_size, padded=True)

    def smooth_loss(self, space: learn.Space) -> Callable[..., Array]:
        return learn.RowLoss(self.smooth_function).loss(space, None)

    def start(self, space: learn.Space, rank: int, key: Array | None) -> AnyArray:
        samples = starts.for_axes(space, rank), sampled(space, starts.SAMPLE_ROWS)
        return trim(_start(*samples, self.nearest, self.exist, rank, rank == space.dimension), space.dimension)


def objective(z: Array, y: Labels, neighbors: Array, push: float = 0.5) -> Array:
    """Compute LMNN's loss: the mean over rows i of Σⱼ (1 - push) d²(i, j) + push Σₗ [1 + d²(i, j) - d²(i, l)]₊.

    Args:
        z: Row i is the embedding of example i.
        y: Entry i is the label of example i. The index l runs over the rows of other classes.
        neighbors: The index j runs over the target neighbours `neighbors[i]`, where -1 marks a missing one.
        push: The second term, which pushes impostors away, has this weight.

    Returns:
        The mean.

    Examples:
        >>> objective([[0.0], [1.0], [9.0]], [0, 0, 1], [[1], [0], [-1]]).item()
        0.333...
    """
    targets = gather_shards(arrays.numbers(neighbors, "neighbors"))
    return on_embeddings(row_loss(targets, targets >= 0, push), z, y)


def fit(
    x: Rows,
    y: Labels,
    *,
    key: Array,
    kernel: Kernel | None = None,
    anchors: Anchors | None = None,
    rank: int | None = None,
    k: int = 3,
    push: ArrayLike = 0.5,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int | None = None,
    max_steps: int = 5000,
    tol: float = 0.02,
    standardize: bool | str = "auto",
    features: Features | None = None,
    sample_weight: Numbers | None = None,
    unlabeled: Label | None = None,
    num_classes: int | None = None,
    init: Metric | None = None,
    callback: Callable[[learn.DescentFit], bool | None] | None = None,
    progress: bool | None = None,
) -> learn.DescentFit:
    """Pull each row's `k` nearest classmates in, and push other classes a margin beyond them.

    It minimises `objective`. `learn.space` and `learn.minimize` describe the arguments that all learners share.

    Args:
        rank: The embedding has this many dimensions. The default is 128, or the feature space's dimension if that is
            less.
        k: Each row has this many target neighbours. They are chosen once, in the scaled input space.
        push: The term that pushes impostors away has this weight, between 0 and 1.
        batch_size: Each step compares this many rows with all the others. The default grows with the data, from 128 to
            1024.
        sample_weight: A row's weight applies both to its own terms and to those in which it is an impostor.

    Returns:
        A `DescentFit`.

    Examples:
        >>> import jax
        >>> x = [[0.0, 0.0], [0.1, 5.0], [1.0, 0.1], [1.1, 4.9]]
        >>> fit(x, [0, 0, 1, 1], key=jax.random.key(0)).metric.same(x[0], x).tolist()
        [True, True, False, False]

    References:
        Weinberger and Saul, Distance Metric Learning for Large Margin Nearest Neighbor Classification, JMLR 10, 2009.
    """
    key, k, (share, valid) = settings.random_key(key), settings.count(k, "k"), settings.share(push, "push")
    examples = _examples.check(
        x, y, kernel=kernel, anchors=anchors, key=key, standardize=standardize, features=features,
        sample_weight=sample_weight, unlabeled=unlabeled, num_classes=num_classes, progress=progress,
    )  # fmt: skip
    space = with_same_pairs(space_of(examples := scaled(examples)))
    # A precomputed kernel has no input space but its own.
    precomputed = is_named(examples.kernel, PRECOMPUTED)
    targets, exist = space.pad(target_neighbors(examples, k, space.coordinates() if precomputed else None))
    exact, smooth = (row_loss(targets, exist, share.astype(space.dtype), each) for each in (False, True))
    loss = _LargeMargin(exact, smooth, targets[:, 0], exist[:, 0])
    found = learn.minimize(
        loss, space, key=key, rank=rank, init=init,
        optimizer=optimizer, batch_size=batch_size, max_steps=max_steps, tol=tol, callback=callback, progress=progress,
    )  # fmt: skip
    return failed_unless(valid, Status.BAD_INPUT, found)
