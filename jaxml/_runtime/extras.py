"""Optional dependencies."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import into the command that mends it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This part of jaxml needs {error.name}, from the '{extra}' extra of jaxml-metric. "
            f'In a clone of the repository, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
