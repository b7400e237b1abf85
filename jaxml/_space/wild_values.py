"""The warning that a few wild values have set a column's scale."""

import contextlib
from collections.abc import Callable

import numpy as np

from jaxml._runtime.progress import silenced, warn

# Values this many robust deviations out are wild, if they are rare and at least double their column's deviation.
_WILD, _RARE = 20.0, 0.03
_COLUMNS_INSPECTED = 8


def already_warned() -> contextlib.AbstractContextManager[None]:
    """For a learner that hands rows on to another, which would give the warnings below again."""
    return silenced("Wild values")


def warn_of_wild_rows(
    sample: np.ndarray,
    deviations: np.ndarray,
    standardize: bool,
    column_at: Callable[[int], np.ndarray],
    name: Callable[[int], str],
) -> None:
    """The sample points to columns that may hold wild values, so that only those are read in full."""
    if len(sample) < 1 / _RARE:
        return
    low, median, high = np.sort(sample, axis=0)[[len(sample) * quarter // 4 for quarter in (1, 2, 3)]]
    # Flags, counts and the edges of images are mostly one value, and there a rare other one is not wild.
    robust = np.where((low < median) & (median < high), (high - low) / 1.35, np.inf)
    ratios = deviations / robust
    for column in np.argsort(-ratios)[: min(_COLUMNS_INSPECTED, np.sum(ratios > 1.5))]:
        away = column_at(column).astype(float) - median[column]
        wild = np.abs(away) > _WILD * robust[column]
        # Among many columns, a value matters only if it outweighs all the rest of a usual row.
        others = np.delete(deviations, column).astype(float)
        usual = deviations[column] * np.count_nonzero(others) ** 0.5 if standardize else np.linalg.norm(others)
        if (
            0 < wild.mean() <= _RARE
            and np.nanmax(np.abs(away)) > usual
            and np.nanstd(away) > 2 * np.nanstd(away[~wild])
        ):
            more = f" and {wild.sum() - 1} more" * int(wild.sum() > 1)
            warn(
                f"Wild values in {name(int(np.nanargmax(np.abs(away))))}{more} hold most of the variance of "
                f"column {column}, and may spoil the metric. Drop or clip them, or transform the column."
            )
            return
