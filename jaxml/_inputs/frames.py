"""The names of a frame's columns, by which its numbers are matched to another frame's or to a metric's."""

from typing import Any

import numpy as np

Names = tuple[str | int, ...]


def names_of(x: object) -> Names | None:
    """For a frame of pandas, Polars or Arrow. Other rows have no names."""
    attribute = next((each for each in ("column_names", "columns") if hasattr(type(x), each)), None)
    if attribute is None:
        return None
    return tuple(int(name) if isinstance(name, int | np.integer) else str(name) for name in getattr(x, attribute))


def _are_text(names: Names) -> bool:
    """Whole numbers are what a frame has when nobody named its columns."""
    return any(isinstance(name, str) for name in names)


def places(own: Names | None, wanted: Names | None, name: str, owner: str) -> list[int] | None:
    """Where the `wanted` columns are among a frame's `own`, or None if it is to be read by position."""
    if own is None or wanted is None or own == wanted:
        return None
    place_of = {column: place for place, column in enumerate(own)}
    missing = [column for column in wanted if column not in place_of]
    if not (_are_text(own) and _are_text(wanted)) and (missing or len(own) != len(wanted)):
        return None
    cure = "To read its columns by position, pass it as an array."
    if missing:
        raise ValueError(f"{name} lacks the column {missing[0]!r}, which {owner} has. {cure}")
    if len(place_of) < len(own) or len(set(wanted)) < len(wanted):
        raise ValueError(f"{name} and {owner} differ in their columns, and some names are repeated. {cure}")
    return [place_of[column] for column in wanted]


def matched(x: Any, wanted: Names | None, name: str, owner: str = "the training data") -> Any:
    """A frame, or one row of it, with just the `wanted` columns in their order. Other rows are left as they are."""
    if wanted is None:
        return x
    if hasattr(type(x), "iloc") and x.ndim == 1:  # A Series is one row only if its index names the columns.
        is_row = _are_text(wanted) and not set(wanted).isdisjoint(index := tuple(map(str, x.index)))
        return x.iloc[places(index, tuple(map(str, wanted)), name, owner) or slice(None)] if is_row else x
    if (order := places(names_of(x), wanted, name, owner)) is None:
        return x
    return x.iloc[:, order] if hasattr(type(x), "iloc") else x.select(list(wanted))


def together(named: dict[str, Any]) -> tuple[dict[str, Any], Names | None]:
    """Several sets of rows, with every frame matched to the first, and the names that they then share.

    Frames with no name in common, such as the two sides of a join, go by position and share none.
    """
    owner = next((name for name, x in named.items() if names_of(x) is not None), "")
    if (wanted := names_of(named.get(owner))) is None:
        return named, None
    apart = {name for name, x in named.items() if set(wanted).isdisjoint(names_of(x) or wanted)}
    found = {name: x if name in apart else matched(x, wanted, name, owner) for name, x in named.items()}
    return found, None if apart else wanted
