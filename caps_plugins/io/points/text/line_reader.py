"""A text file, line by line for its header and in blocks for its body."""

import json
import re
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import numpy as np

from caps_plugins.io.points.errors import FormatError, check_count, make_truncation_error

BLOCK_SIZE = 1 << 22  # Characters.
MAX_LINE_LENGTH = 1 << 20

_BLANK_LINES = re.compile(r"(?:[ \t]*+(?:#.*)?\n)*+")


class LineReader:
    """A reader of the open text `file` that tracks `line_number` for error messages."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._buffer = ""
        self.line_number = 0

    def __iter__(self) -> Iterator[str]:
        """Yield the next header lines, without line terminators."""
        while line := self._read_line():
            self.line_number += 1
            yield line.rstrip("\n")

    def push_back(self, lines: list[str]) -> None:
        """Return the last `lines` read to the stream, as the start of the body."""
        self._buffer = "".join(f"{line}\n" for line in lines)
        self.line_number -= len(lines)

    def iterate_blocks(self) -> Iterator[tuple[str, int]]:
        """Yield the remaining text as blocks of complete lines, with each first line's number."""
        while block := self._read_block():
            yield block, self.line_number + 1
            self.line_number += _count_lines(block)

    def read(self) -> str:
        """Return the remaining text."""
        return "".join(block for block, _ in self.iterate_blocks())

    def parse_rows[Part: Sized](
        self, count: int, unit: str, parse: Callable[[str, int], Part]
    ) -> list[Part]:
        """Parse `count` rows with `parse(block, first_line)`. `unit` names them in errors."""
        parts, parsed_count = [], 0
        while parsed_count < count:
            block = self._read_block()
            if not block:
                raise make_truncation_error(count, parsed_count, unit)
            start = _BLANK_LINES.match(block).end()  # type: ignore[union-attr]
            self.line_number += block.count("\n", 0, start)
            block = block[start:]
            line_count = _count_lines(block)
            if line_count > count - parsed_count:
                line_count = count - parsed_count
                self._buffer = block.split("\n", line_count)[-1]
                block = block[: -len(self._buffer)]
            if block:
                parts.append(parse(block, self.line_number + 1))
                parsed_count += len(parts[-1])
                check_count(parsed_count, unit)
            self.line_number += line_count
        return parts

    def check_no_more_rows(self) -> None:
        """Raise FormatError if a numeric row follows the declared rows."""
        for block, first_line in self.iterate_blocks():
            if match := re.search(r"^[ \t]*([-+.\d]|nan|inf)", block, re.I | re.M):
                line = first_line + block.count("\n", 0, match.start())
                raise FormatError("it has more rows than its header declares.", line)

    def _read_block(self) -> str:
        block, self._buffer = self._buffer, ""
        if len(block) < BLOCK_SIZE // 16:
            block = "".join((block, self._file.read(BLOCK_SIZE), self._read_line()))
        if "\0" in block:
            line = self.line_number + 1 + block.count("\n", 0, block.index("\0"))
            raise FormatError("expected text, got NUL bytes. The file is corrupt.", line)
        return block if not block or block.endswith("\n") else block + "\n"

    def _read_line(self) -> str:
        line = self._file.readline(MAX_LINE_LENGTH)
        if len(line) == MAX_LINE_LENGTH:
            raise FormatError(f"a line is longer than the limit of {MAX_LINE_LENGTH:,} characters.")
        return line


def _count_lines(block: str) -> int:
    """Count newlines, several times as fast as `str.count`."""
    return int(np.count_nonzero(np.frombuffer(block.encode(), np.uint8) == ord("\n")))


@contextmanager
def open_lines(path: Path) -> Iterator[LineReader]:
    """Open `path` as Unicode text. Another code page affects only comments and titles."""
    with path.open(encoding=detect_encoding(path), errors="replace") as file:
        yield LineReader(file)


def detect_encoding(path: Path) -> str:
    """Return the UTF encoding that the first bytes of `path` indicate."""
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4))
