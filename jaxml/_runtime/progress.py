"""Progress bars. The host drives them between compiled calls, so compiled code never sees one."""

import sys
import warnings
from collections.abc import Iterable
from typing import Any

_QUIET_SECONDS = 1.0


def bar(name: str, progress: bool | None, items: Iterable[Any] | None = None, **options: Any) -> Any:
    """A tqdm bar: always if `progress`, never if False, and for None on long jobs that someone watches."""
    with warnings.catch_warnings():
        # A notebook without ipywidgets gets a text bar, which needs no apology.
        warnings.filterwarnings("ignore", message="IProgress not found")
        from tqdm.auto import tqdm

    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    shown = watched if progress is None else progress
    delay = 0 if progress else _QUIET_SECONDS
    return tqdm(items, desc=name, disable=not shown, delay=delay, leave=False, **options)
