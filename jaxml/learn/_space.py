"""`learn.space`, which checks the user's arguments and builds a `Space` from them."""

from jax import Array

from jaxml._inputs import arrays
from jaxml._space import examples as _examples
from jaxml._space import supervision
from jaxml._space.space import Space, space_of
from jaxml.typing import Anchors, Features, Kernel, Label, Labels, Numbers, Rows


def space(
    x: Rows,
    y: Labels | None = None,
    *,
    targets: Rows | None = None,
    kernel: Kernel | None = None,
    anchors: Anchors | None = None,
    key: Array | None = None,
    standardize: bool | str = "auto",
    features: Features | None = None,
    sample_weight: Numbers | None = None,
    unlabeled: Label | None = None,
    num_classes: int | None = None,
    progress: bool | None = None,
) -> Space:
    """Check and scale a training set, and put it in Euclidean coordinates u, with ⟨uᵢ, uⱼ⟩ = k(xᵢ, xⱼ).

    Without a kernel, the coordinates are the scaled rows, centred on their mean.

    These arguments have the same meaning in every learner's `fit`.

    Args:
        x: The examples lie along the first axis.
        y: Each row has one label, of any type.
        targets: A regression method predicts these real numbers, which are given for each row.
        kernel: Pass None for a linear space, a function from `jaxml.kernels` or your own, or "precomputed".
        anchors: None uses the exact kernel. A count, "auto" or an array of raw rows gives a low-rank approximation.
        key: A random key is needed to draw anchors.
        standardize: True applies (x - mean) / 3σ to each column. With "auto", columns that are in one unit, such as
            pixels or words, share one σ, and nothing is scaled for a kernel that normalises its input or is your own.
        features: This feature extractor, such as an encoder or another `Metric`, is applied first, in batches.
        sample_weight: Each row has one weight. Only the ratios between weights matter.
        unlabeled: Rows with this value in `y`, such as -1, have no label and are left out. NaN stands for any
            missing value.
        num_classes: Give the number of classes when the labels are traced. They must then be integers from 0.
        progress: True shows a progress bar and False hides it. None shows one on long, interactive jobs.

    Returns:
        A `Space`.

    Examples:
        >>> found = space([[0.0, 1.0], [2.0, 1.0]], ["a", "b"], standardize=False)
        >>> found.coordinates().tolist()
        [[-1.0, 0.0], [1.0, 0.0]]
        >>> found.metric([[3.0], [0.0]]).distance([0.0, 0.0], [1.0, 9.0]).item()
        3.0
    """
    examples = _examples.check(
        x, y, kernel=kernel, anchors=anchors, key=key, standardize=standardize, features=features,
        sample_weight=sample_weight, unlabeled=unlabeled, num_classes=num_classes, progress=progress,
    )  # fmt: skip
    if targets is None:
        return space_of(examples)
    aligned = supervision.aligned(examples, arrays.columns(targets, "targets"), "targets")
    return space_of(examples, arrays.cast_targets(aligned, examples.x.dtype, "targets"))
