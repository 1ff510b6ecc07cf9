"""Progress bars for long work. They are hidden unless the caller enables them."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_is_enabled = ContextVar("is_progress_enabled", default=False)


@contextmanager
def show_progress() -> Iterator[None]:
    """Show the library's progress bars on standard error within this context."""
    token = _is_enabled.set(True)
    try:
        yield
    finally:
        _is_enabled.reset(token)


def create_progress_bar(description: str, unit: str, total: int | None = None) -> Any:
    """Return a `tqdm` bar that counts `unit` up to `total`, and appears after a delay."""
    from tqdm import tqdm

    interval = 0.5 if sys.stderr.isatty() else 30
    return tqdm(
        desc=ascii(description)[1:-1],  # A file name may contain control characters.
        total=total,
        unit=f" {unit}",
        unit_scale=unit == "points",
        leave=False,
        delay=interval,
        mininterval=interval,
        maxinterval=60,
        disable=not _is_enabled.get(),
    )
