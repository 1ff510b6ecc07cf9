"""Access to the binary records that follow a text header."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.lib.stride_tricks import as_strided

from caps_plugins.io.points.errors import FormatError
from caps_plugins.io.points.threads import map_chunks

_MAX_HEADER_BYTES = 1 << 20
_CACHED_ROWS = 1 << 14


def read_header_bytes(path: Path, header_end: re.Pattern[bytes]) -> bytes:
    """Read `path` up to the end of the first match of `header_end`."""
    with path.open("rb") as file:
        head = file.read(_MAX_HEADER_BYTES)
    if (match := header_end.search(head)) is None:
        raise FormatError(f"its header must be ASCII, of at most {_MAX_HEADER_BYTES:,} bytes.")
    return head[: match.end()]


def write_extended_rows(file: BinaryIO, rows: np.ndarray, records: np.ndarray) -> None:
    """Write the bytes of each of the contiguous `[P]` `rows`, followed by those of its record."""
    for start in range(0, len(rows), _CACHED_ROWS):
        parts = (array[start : start + _CACHED_ROWS] for array in (rows, records))
        file.write(np.hstack([part.view(np.uint8).reshape(len(part), -1) for part in parts]).data)


def stack_columns(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Stack three `[P]` `columns` as `[P, 3]`, without a copy if they are already contiguous."""
    first, count = columns[0], len(columns[0])
    block = as_strided(first, (count, 3), (first.strides[0], first.itemsize))
    is_adjacent = _are_adjacent(columns)  # Only then may `block` be read.
    if is_adjacent and block.flags.c_contiguous:
        return block
    stacked = np.empty((count, 3), first.dtype if is_adjacent else np.result_type(*columns))

    def copy_rows(start: int, stop: int) -> None:
        if is_adjacent and first.itemsize > 1:  # Copy each row as one element, which is faster.
            row = f"V{3 * first.itemsize}"
            stacked[start:stop].view(row)[:] = block[start:stop].view(row)
            return
        # Blocks of rows stay in the cache while their three columns are copied.
        for row_start in range(start, stop, _CACHED_ROWS):
            rows = slice(row_start, min(row_start + _CACHED_ROWS, stop))
            for axis, column in enumerate(columns):
                stacked[rows, axis] = column[rows]

    map_chunks(copy_rows, count)
    return stacked


def _are_adjacent(columns: Sequence[np.ndarray]) -> bool:
    first = columns[0]
    return first.base is not None and all(
        column.base is first.base
        and (column.dtype, column.strides) == (first.dtype, first.strides)
        and column.ctypes.data == first.ctypes.data + index * first.itemsize
        for index, column in enumerate(columns)
    )
