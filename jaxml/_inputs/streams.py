"""Reading an iterable of batches."""

import contextlib
import numbers
from collections.abc import Iterable, Iterator
from typing import TypeVar

from jaxml._runtime.progress import bar

T = TypeVar("T")


def _length(batch: object) -> int | None:
    return len(batch) if isinstance(batch, tuple | list) else None


def batches_of(
    batches: Iterable[T], sizes: dict[int, str], name: str, progress: bool | None
) -> Iterator[tuple[int, T]]:
    """Yield each batch with its number, and raise an error if the stream is empty.

    `sizes` maps each allowed tuple length to its description in error messages, such as "(x, y)".
    """
    number = -1
    for number, batch in enumerate(bar(name, progress, batches, unit=" batches")):
        if _length(batch) not in sizes:
            raise ValueError(f"batches must yield tuples {' or '.join(sizes.values())}, but batch {number} is not one.")
        yield number, batch
    if number < 0:
        raise ValueError("batches is empty: it gave 0 batches, and at least 1 is needed.")


@contextlib.contextmanager
def in_batch(number: int) -> Iterator[None]:
    """Add the batch's number to the message of any `ValueError` raised inside the block."""
    try:
        yield
    except ValueError as error:
        error.args = (f"In batch {number}: {error}",) if len(error.args) == 1 else error.args
        raise


def refuse_precomputed(kernel: object) -> None:
    if isinstance(kernel, str) and kernel == "precomputed":
        raise ValueError("A stream has no Gram matrix of all its rows, so it takes no precomputed kernel.")


def require_anchors(kernel: object, anchors: object) -> None:
    refuse_precomputed(kernel)
    if kernel is not None and anchors is None:
        raise ValueError(
            "An exact kernel would keep every row of the stream: pass anchors= as a count, an array or 'auto'."
        )


def require_enough_rows(anchors: object, rows: int) -> None:
    if isinstance(anchors, numbers.Integral) and int(anchors) > rows:
        raise ValueError(
            f"anchors is {anchors}, but they come from the first batch, which has {rows} rows. Pass them as an array."
        )
