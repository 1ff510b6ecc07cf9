"""Line-by-line copies of text files with values appended to each row."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TextIO

import numpy as np

from caps_plugins.io.points.text.dialect import detect_dialect
from caps_plugins.io.points.text.line_reader import detect_encoding, open_lines
from caps_plugins.io.points.text.row_parser import END_COMMENT, RowParser, is_comment, split_cells
from caps_plugins.io.points.text.table import parse_text

_BATCH_ROWS = 1 << 14


class LineCopier:
    """An iterator over the lines of `source` that writes to `destination` with the same newline."""

    def __init__(self, source: TextIO, destination: TextIO) -> None:
        self._source, self._destination, self._newline = source, destination, "\n"

    def __iter__(self) -> Iterator[str]:
        for line in self._source:
            content = line.rstrip("\r\n")
            self._newline = line[len(content) :] or self._newline
            yield content

    def write_line(self, line: str) -> None:
        """Write `line` and the terminator of the last line read."""
        self._destination.write(line + self._newline)

    def copy_rows(self, count: int) -> None:
        """Copy the next `count` rows, and the blank lines and comments between them."""
        for line in islice(self._iterate_rows(RowParser(0, [], 0), []), count):
            self.write_line(line)

    def extend_rows(self, records: np.ndarray, parser: RowParser | None = None) -> None:
        """Append one of `records` to each row, in the dialect of `parser` (default: spaces)."""
        parser = parser or RowParser(0, [], 0)
        rows = self._iterate_rows(parser, list(records.dtype.names or ()))
        for start in range(0, len(records), _BATCH_ROWS):
            batch = records[start : start + _BATCH_ROWS]
            columns = [batch[name].astype(str).tolist() for name in batch.dtype.names or ()]
            for values in zip(*columns, strict=True):
                cells = [value.replace(".", parser.decimal) for value in values]
                if parser.decimal == parser.separator:
                    cells = [f'"{cell}"' for cell in cells]
                self.write_line(_append_cells(next(rows), cells, parser))

    def _iterate_rows(self, parser: RowParser, names: list[str]) -> Iterator[str]:
        """Yield the rows and copy the other lines, appending `names` to a repeated header."""
        for line in self:
            if parser.is_row(line, cells := split_cells(line, parser.separator)):
                yield line
            elif cells and cells == parser.header:
                self.write_line(_append_cells(line, names, parser))
            else:
                self.write_line(line)


@contextmanager
def open_copier(source: Path, destination: Path) -> Iterator[LineCopier]:
    """Yield a copier that keeps the encoding of `source`. Unread lines are copied on exit."""
    encoding = detect_encoding(source)
    with (
        source.open(encoding=encoding, errors="surrogateescape", newline="") as reader,
        destination.open("w", encoding=encoding, errors="surrogateescape", newline="") as writer,
    ):
        yield LineCopier(reader, writer)
        writer.writelines(reader)


def copy_text(source: Path, destination: Path, records: np.ndarray, columns: str | None) -> None:
    """Copy a text table with the fields of `records` as new columns, named in a header line."""
    _, names, parser = parse_text(source, columns, include_fields=False)
    with open_lines(source) as lines:
        preamble = detect_dialect(lines, min_numbers=3)[1]
    added_names = list(records.dtype.names or ())
    with open_copier(source, destination) as copier:
        has_header = False
        for parsed_line, line in zip(preamble, copier, strict=False):
            if line and not parsed_line:  # pandas' `0,1,2` header, which the new one replaces.
                continue
            cells = split_cells(line, parser.separator)
            if cells == parser.header and len(cells) == parser.max_width and not is_comment(line):
                line, has_header = _append_cells(line, added_names, parser), True
            copier.write_line(line)
        if not has_header:
            separator = parser.separator or " "
            names = [f'"{name}"' if separator in name else name for name in names + added_names]
            copier.write_line(("" if separator in ",;" else "# ") + separator.join(names))
        copier.extend_rows(records, parser)


def _append_cells(line: str, cells: list[str], parser: RowParser) -> str:
    """Pad `line` to the table's width and append `cells`, before any trailing comment."""
    match = END_COMMENT.search(line) if '"' not in line else None
    content, comment = (line[: match.start()], line[match.start() :]) if match else (line, "")
    padding = parser.max_width - len(split_cells(content, parser.separator, keep_trailing=True))
    filler = [""] * padding if parser.separator else ["nan"] * padding
    return (parser.separator or " ").join([content, *filler, *cells]) + comment
