"""Parsing of numeric rows: by block with NumPy or pandas, and by line where they fail."""

import csv
import io
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial

import numpy as np

from caps_plugins.io.points.errors import FormatError
from caps_plugins.io.points.text.column_names import POSITION, get_role
from caps_plugins.io.points.text.line_reader import LineReader
from caps_plugins.io.points.threads import map_chunks

_MIN_PANDAS_CHARACTERS = 1 << 16  # Below it, NumPy is faster.
_MAX_CAST_ERROR = 1e-6
_NAN_SPELLINGS = ("nan", "NaN", "NAN", "-nan", "NA", "N/A", "#N/A", "null", "NULL", "None")
_NUMBER = re.compile(r"[-+\u2212]?((\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|inf(inity)?)", re.I)
_MISSING = re.compile(r"[-+]?(nan(\(\w*\))?|1\.#\w+)|#?n/?a|null|none", re.I)
_GROUPED = re.compile(r"[-+]?\d{1,3}([.,'\s]\d{3})+([.,]\d*)?")
END_COMMENT = re.compile(r"\s#(?!N/A)")


@lru_cache(maxsize=256)
def is_number(cell: str) -> bool:
    """Return whether `cell` is a number, a NaN marker or a number with thousands separators."""
    return bool(_NUMBER.fullmatch(cell) or _MISSING.fullmatch(cell) or _GROUPED.fullmatch(cell))


def is_comment(line: str) -> bool:
    """Return whether the entire `line` is a comment."""
    return line.lstrip().startswith(("#", "//", "%")) and not line.startswith("#N/A")


def split_cells(line: str, separator: str | None, *, keep_trailing: bool = False) -> list[str]:
    """Split `line` at `separator` (None: whitespace), dropping trailing empty cells by default."""
    if "#" in line and '"' not in line:
        line = END_COMMENT.split(line, maxsplit=1)[0]
    if '"' in line:
        line = line if separator else " ".join(line.split())
        cells = next(csv.reader([line], delimiter=separator or " ", skipinitialspace=True))
    else:
        cells = line.split(separator)
    cells = [cell.strip(" \t\xa0\x1a\ufeff'") for cell in cells]
    while cells and not cells[-1] and not keep_trailing:
        cells.pop()
    return cells


@dataclass
class RowParser:
    """A callable that parses `(block, first_line)` into `[rows, len(columns)]` float64.

    Attributes:
        max_width: The maximum number of cells in a row.
        columns: The indices of the cells to return.
        min_width: The minimum number of cells in a row.
        separator: The cell separator, or None for whitespace.
        decimal: The decimal mark. If it is empty, the first block determines it.
        header: The cells of a header to skip, which repeats in concatenated files.
        counts: The values of the count lines so far, or None if they are not allowed.
    """

    max_width: int
    columns: Sequence[int]
    min_width: int
    separator: str | None = None
    decimal: str = "."
    header: list[str] = field(default_factory=list)
    counts: list[int] | None = None

    def __call__(self, block: str, first_line: int) -> np.ndarray:
        if not self.decimal:
            self.decimal = "," if "," in block and "." not in block else "."
        if not block.isspace():
            with suppress(ValueError):
                return self._parse_block(block)
        rows = (self._parse_line(*item) for item in enumerate(block.split("\n"), first_line))
        return np.array([row for row in rows if row]).reshape(-1, len(self.columns))

    def is_row(self, line: str, cells: list[str]) -> bool:
        """Return whether `line`, split into `cells`, is not blank, a comment, header or count."""
        is_count = self.counts is not None and len(cells) == 1 and cells[0].isdecimal()
        return bool(cells) and not (is_count or is_comment(line) or cells == self.header)

    def _parse_block(self, block: str) -> np.ndarray:
        if "#" in block or "%" in block:
            raise ValueError("A comment could be parsed as a row.")
        if self.decimal == "," and ("." in block or self.separator == ","):
            raise ValueError("A mark has two meanings.")
        if len(block) >= _MIN_PANDAS_CHARACTERS:
            return concatenate_rows(
                map_chunks(partial(self._parse_with_pandas, block), len(block)), len(self.columns)
            )
        lines = block.replace(self.decimal, ".").split("\n")
        table = np.loadtxt(lines, delimiter=self.separator, comments=None, ndmin=2)
        self._check_width(table.shape[1])
        return table if len(self.columns) == table.shape[1] else table[:, self.columns]

    def _parse_with_pandas(self, block: str, start: int, stop: int) -> np.ndarray:
        """Parse the lines of `block` that end between the offsets `start` and `stop`."""
        import pandas as pd

        end = block.rfind("\n", 0, stop) + 1 if stop < len(block) else stop
        block = block[block.rfind("\n", 0, start) + 1 : end]
        line = block[: block.index("\n")]
        # Splitting at single spaces is about twice as fast as at any blank space.
        spaces = [" ", r"\s+"] if line.split(" ") == line.split() else [r"\s+"]
        for separator in [self.separator] if self.separator else spaces:
            with suppress(ValueError):
                frame = pd.read_csv(
                    io.BytesIO(block.encode()),
                    sep=separator,
                    decimal=self.decimal,
                    header=None,
                    keep_default_na=False,
                    na_values=_NAN_SPELLINGS,
                    low_memory=False,
                )
                self._check_width(frame.shape[1])
                # pandas pads a short row with empty text, so the last required column reveals it.
                indices = sorted({*self.columns, self.min_width - 1})
                table = (frame if len(indices) == frame.shape[1] else frame[indices]).to_numpy()
                if table.dtype.kind in "fi":
                    return table[:, : len(self.columns)].astype(np.float64, copy=False)
        raise ValueError("pandas rejected the block.")

    def _check_width(self, width: int) -> None:
        if not self.min_width <= width <= self.max_width:
            raise ValueError("The rows have another width.")

    def _parse_line(self, line_number: int, line: str) -> list[float] | None:
        cells = split_cells(line, self.separator)
        if not self.is_row(line, cells):
            if self.counts is not None and len(cells) == 1 and cells[0].isdecimal():
                self.counts.append(int(cells[0]))
            return None
        cell_count = len(cells) if self.separator is None else line.count(self.separator) + 1
        if self.separator == "\t" and cell_count < self.min_width:
            cells = split_cells(line, None)
            cell_count = len(cells)
        if cell_count < self.min_width or len(cells) > self.max_width:
            raise FormatError(
                f"expected {self.min_width} values, got {cell_count} in {line.strip()[:60]!r}. "
                "The row is corrupt or the file is truncated.",
                line_number,
            )
        cells += [""] * (self.min_width - len(cells))
        return [self._parse_cell(cells[index], line_number) for index in self.columns]

    def _parse_cell(self, cell: str, line_number: int) -> float:
        if not cell or _MISSING.fullmatch(cell):
            return math.nan
        if not _NUMBER.fullmatch(cell):
            hint = " Save it without thousands separators." if is_number(cell) else ""
            raise FormatError(f"expected a number, got {cell[:40]!r}.{hint}", line_number)
        if ("," if self.decimal == "." else ".") in cell:
            raise FormatError(
                f"{cell!r} is ambiguous, since the decimal mark here is {self.decimal!r}. "
                "Save it with one decimal mark and no thousands separators.",
                line_number,
            )
        return float(cell.replace(",", ".").replace("\u2212", "-"))


def concatenate_rows(parts: Sequence[np.ndarray], width: int) -> np.ndarray:
    """Concatenate zero or more `[rows, width]` `parts`."""
    return parts[0] if len(parts) == 1 else np.concatenate([*parts, np.empty((0, width))])


def read_rows(lines: LineReader, count: int, width: int, unit: str) -> np.ndarray:
    """Read `[count, width]` whitespace-separated numbers. `unit` names the rows in errors."""
    parser = RowParser(width, range(width), width)
    return concatenate_rows(lines.parse_rows(count, unit, parser), width)


def cast_columns(table: np.ndarray, dtype: np.dtype) -> dict[str, np.ndarray]:
    """Name and cast the columns of `table` as the structured `dtype` declares, unless it is lossy.

    Writers declare `float` and print map coordinates with more digits than float32 has. x, y and z
    then stay float64, as does any other column whose values the cast would change.
    """
    columns = dict(zip(dtype.names or (), table.T, strict=True))
    fields = {name: column.astype(dtype[name]) for name, column in columns.items()}
    position_names = [name for name in columns if (get_role(name) or " ")[0] in POSITION]
    for name, column in columns.items():
        if dtype[name].kind != "f":
            fields[name] = fields[name] if np.array_equal(fields[name], column) else column
        elif np.fmax.reduce(np.abs(fields[name] - column), initial=0) > _MAX_CAST_ERROR:
            names = position_names if name in position_names else [name]
            fields |= {key: columns[key] for key in names}
    return fields
