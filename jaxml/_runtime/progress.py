"""Progress bars and warnings. The host drives them between compiled calls, so compiled code never sees one."""

import contextlib
import contextvars
import functools
import importlib.util
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

_QUIET_SECONDS = 1.0

_silenced: contextvars.ContextVar[tuple[str, ...]] = contextvars.ContextVar("silenced", default=())


def bar(name: str, progress: bool | None, items: Iterable[object] | None = None, **options: object) -> Any:
    """A tqdm bar: always if `progress`, never if False, and for None on long jobs that someone watches."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not (watched if progress is None else progress):
        return _Hidden(items)
    # `tqdm.auto` would warn in a notebook that lacks the widgets.
    tqdm = importlib.import_module("tqdm.auto" if importlib.util.find_spec("ipywidgets") else "tqdm").tqdm
    return tqdm(items, desc=name, delay=0 if progress else _QUIET_SECONDS, leave=False, **options)


class _Hidden(contextlib.AbstractContextManager["_Hidden"]):
    """Importing and starting tqdm takes longer than a small fit."""

    n = 0

    def __init__(self, items: Iterable[object] | None) -> None:
        self._items = items

    def __iter__(self) -> Iterator[object]:
        return iter(() if self._items is None else self._items)

    def __exit__(self, *_: object) -> None:
        return None

    def update(self, *_: object, **__: object) -> None:
        return None

    set_postfix = update


@contextlib.contextmanager
def silenced(*beginnings: str) -> Iterator[None]:
    """Drop the library's warnings that begin in one of these ways, or all of them, and NumPy's of overflow.

    Python's own filters belong to the whole process, so changing them would affect the user's other threads.
    """
    token = _silenced.set(_silenced.get() + (beginnings or ("",)))
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        _silenced.reset(token)


def warn(message: str) -> None:
    """A `RuntimeWarning` that points at the first caller outside the library."""
    if message.startswith(_silenced.get()):
        return
    frame, level = sys._getframe(), 1
    passed_over = str(Path(__file__).parents[1]) + os.sep, functools.__file__  # Cached properties call through it.
    while frame.f_back is not None and frame.f_code.co_filename.startswith(passed_over):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)
