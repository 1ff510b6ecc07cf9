"""Avoids traversing the libraries' objects, which takes a quarter of a one-file prediction."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the cycle collector, and afterwards treat the new objects as long-lived."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.unfreeze()  # Every object is now in the oldest generation, without a traversal.
        if was_enabled:
            gc.enable()


def skip_final_collection() -> None:
    """Exclude all objects from the collections that follow, as an `atexit` handler."""
    if "triton" not in sys.modules:  # Its bindings print every object that outlives Python.
        gc.freeze()
