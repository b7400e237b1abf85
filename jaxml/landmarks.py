"""Choosing a few diverse rows, as the destinations of a transport."""

from jax import Array
from jax.typing import ArrayLike

from jaxml._inputs import arrays, settings
from jaxml._runtime.placement import gather_shards
from jaxml._runtime.tracing import as_jax
from jaxml._transport.landmarks import diverse_rows
from jaxml.typing import Rows

__all__ = ["select"]


def select(
    x: Rows, min_count: int = 1, *, count: int | None = None, radius: ArrayLike | None = None, method: str = "sum"
) -> Array:
    """Choose landmarks greedily, starting from the row of largest norm.

    Args:
        x: The landmarks are chosen among these rows.
        min_count: Selection stops once there are at least this many landmarks and every row is within `radius` of one.
        count: If this is given, exactly this many landmarks are chosen instead.
        radius: Every row must be this close to a landmark. The default is the mean distance between rows.
        method: "sum", the paper's rule, adds the row with the largest sum of distances to those chosen. "farthest" adds
            the row farthest from its nearest landmark, and needs far fewer landmarks.

    Returns:
        Row numbers. Under `jit` with no `count`, one entry a row, padded with -1.

    Examples:
        >>> select([[0.0], [1.0], [9.0], [10.0]]).tolist()
        [3, 0]

    References:
        Kar and Jain, Similarity-based Learning via Data Driven Embeddings, NIPS 2011.
    """
    rows, origin = arrays.about_origin(gather_shards(arrays.columns(x, "x")))
    settings.choice(method, "method", ("sum", "farthest"))
    least = settings.count(min_count, "min_count") if count is None else settings.count(count, "count")
    reach = None if radius is None else settings.number(radius, "radius", rows.dtype, zero_ok=True)[0]
    return as_jax(diverse_rows(rows, origin, least, count is not None, reach, method))
