"""Multithreaded parsing. NumPy and pandas release the GIL while they work.

`ops.cpu.threads` is not used because it imports torch.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

_MAX_THREADS = 4
_MIN_CHUNK_SIZE = 1 << 19  # Rows or characters.


def map_chunks[Result](function: Callable[[int, int], Result], size: int) -> list[Result]:
    """Split `range(size)` evenly over threads and return each `function(start, stop)` in order."""
    chunk_count = min(os.cpu_count() or 1, _MAX_THREADS, size // _MIN_CHUNK_SIZE)
    if chunk_count < 2:
        return [function(0, size)]
    offsets = [size * index // chunk_count for index in range(chunk_count + 1)]
    with ThreadPoolExecutor(chunk_count - 1) as pool:
        pending = pool.map(function, offsets[1:-1], offsets[2:])
        return [function(0, offsets[1]), *pending]
