"""XYZ, PTS, TXT, ASC and CSV tables."""

import re
from pathlib import Path

import numpy as np

from caps_plugins.io.points.cloud import RawCloud
from caps_plugins.io.points.errors import (
    COLUMNS_HINT,
    FormatError,
    check_count,
    make_truncation_error,
)
from caps_plugins.io.points.text.column_names import find_columns, parse_columns_option
from caps_plugins.io.points.text.dialect import detect_dialect
from caps_plugins.io.points.text.header import check_unknown_header, find_header
from caps_plugins.io.points.text.line_reader import LineReader, open_lines
from caps_plugins.io.points.text.row_parser import (
    RowParser,
    concatenate_rows,
    is_comment,
    is_number,
    split_cells,
)
from caps_plugins.io.points.unnamed_columns import complete_names, infer_column_names

_SUMMARY_ROW = re.compile(
    r"\n[ \t\",;|]*((grand |sub)?totals?|summe|gesamt|sum|mean|average|avg|median|centroid|std"
    r"|(min|max)(imum)?)(?![-\w])",
    re.I,
)
_TRAILING_TOTAL = re.compile(
    r"^[^#/\n]*\d[ \t\",;|]+((grand |sub)?totals?|sum)[\"\s]*$", re.I | re.M
)


def read_numbers(path: Path) -> np.ndarray:
    """Read every numeric column of the table in `path` as `[rows, columns]` float64."""
    with open_lines(path) as lines:
        return _read_rows(lines, detect_dialect(lines, min_numbers=1)[0], trim=True)


def read_text(path: Path, columns: str | None, include_fields: bool) -> RawCloud:
    """Read a table whose names come from its header, `columns`, or a certain layout."""
    return parse_text(path, columns, include_fields)[0]


def parse_text(
    path: Path, columns: str | None, include_fields: bool
) -> tuple[RawCloud, list[str], RowParser]:
    """Return the result of `read_text`, the names of all columns, and the parser of the rows."""
    with open_lines(path) as lines:
        parser, preamble = detect_dialect(lines, min_numbers=3)
        names = []
        if header := find_header(preamble, parser):
            parser.header, names = split_cells(preamble[header[0]], parser.separator), header[1]
            parser.max_width = max(parser.max_width, len(names))
        else:
            check_unknown_header(preamble, parser, columns)
            names = parse_columns_option(columns, parser.max_width) if columns else []
        if names:
            indices = find_columns(names).values()
            parser.columns = sorted({*indices, *(parser.columns if include_fields else ())})
            parser.min_width = max(parser.min_width, parser.columns[-1] + 1)
        table = _read_rows(lines, parser, trim=not names)
    if not names:
        if parser.separator == "," and table.shape[1] > 5 and (table == np.rint(table)).all():
            raise FormatError(f"its commas may be separators or decimal marks. {COLUMNS_HINT}")
        is_leica = path.suffix.lower() == ".pts" and (bool(parser.counts) or table.shape[1] == 7)
        inferred = dict(
            zip(parser.columns, infer_column_names(table, is_leica=is_leica), strict=True)
        )
        names = [inferred.get(index, "") for index in range(parser.max_width)]
    names = complete_names(names, parser.max_width)
    raw = RawCloud.from_fields({names[i]: c for i, c in zip(parser.columns, table.T, strict=True)})
    return raw, names, parser


def _read_rows(lines: LineReader, parser: RowParser, *, trim: bool) -> np.ndarray:
    """Parse the remaining lines. With `trim`, remove leading columns that are entirely empty."""
    parts, row_count = [], 0
    for block, first_line in lines.iterate_blocks():
        if parser.columns[0] > 0:  # A label in the unparsed first column raises no other error.
            _check_no_summary_row(block, first_line, parser.separator)
        _check_no_trailing_total(block, first_line)
        parts.append(parser(block, first_line))
        check_count(row_count := row_count + len(parts[-1]))
    if parser.counts and sum(parser.counts) > row_count:
        raise make_truncation_error(sum(parser.counts), row_count, "rows")
    table = concatenate_rows(parts, len(parser.columns))
    while trim and table.shape[1] > 3 and np.isnan(table[:, 0]).all():
        table, parser.columns = table[:, 1:], parser.columns[1:]
    return table


def _check_no_trailing_total(block: str, first_line: int) -> None:
    """Raise FormatError if one of the last rows of `block` has a total's label in its last cell."""
    tail = "\n".join(block[-2000:].splitlines()[-8:])
    if match := _TRAILING_TOTAL.search(tail):
        line = first_line + block.count("\n", 0, block.rindex(match[0].rstrip()))
        raise FormatError("expected a point, got a summary row. Delete it.", line)


def _check_no_summary_row(block: str, first_line: int, separator: str | None) -> None:
    """Raise FormatError for a row labeled as a total, or last rows without the others' ID."""
    match = _SUMMARY_ROW.search("\n" + block)
    rows = [row for row in block.rstrip().rsplit("\n", 8)[1:] if not is_comment(row)]
    rows = [row for row in rows if sum(map(is_number, split_cells(row, separator))) >= 3]
    has_id = [is_number(split_cells(row, separator)[0]) for row in rows]
    if match or (3 <= sum(has_id) < len(rows) and all(has_id[: sum(has_id)])):
        offset = match.start() if match else block.rindex(rows[sum(has_id)])
        line = first_line + block.count("\n", 0, offset)
        raise FormatError("expected a point, got a summary row. Delete it.", line)
