"""Detection of a text table's separator, decimal mark and first row."""

import re
from collections import Counter
from itertools import islice

from caps_plugins.io.points.errors import FormatError
from caps_plugins.io.points.text.line_reader import LineReader
from caps_plugins.io.points.text.row_parser import RowParser, is_comment, is_number, split_cells

_SAMPLE_ROWS = 6
_MAX_PREAMBLE_LINES = 10_000
_MIXED_COMMAS = re.compile(r"\d, +[-+]?\d+,\d|\d,\d+, +[-+]?\d")
_SEPARATORS = (";", "|", ",", "\t")  # In order of priority. Whitespace is last.


def detect_dialect(lines: LineReader, min_numbers: int) -> tuple[RowParser, list[str]]:
    """Advance `lines` to the first row, which has at least `min_numbers` numbers.

    Returns:
        A parser of every column that is numeric or starts empty, and the lines before the row.
    """
    head, separators = _read_head(lines, min_numbers)
    separator = Counter(reversed(separators.values())).most_common(1)[0][0]
    word_counts = {len(head[index].split()) for index in separators}
    if separator == "\t" and len(word_counts) == 1 and any("\t\t" in head[i] for i in separators):
        separator = None  # These tabs align the columns and do not delimit empty cells.
    sample = {index: split_cells(head[index], separator) for index in separators}
    masks = Counter(map(_get_number_mask, sample.values()))
    mask = max(masks, key=lambda mask: (sum(mask) >= min_numbers, masks[mask], sum(mask)))
    numeric = [index for index, is_numeric in enumerate(mask) if is_numeric]
    start = next(
        index
        for index, line in enumerate(head)
        if _is_row(line, separator, mask) or _is_row(line, separators.get(index, separator), ())
    )
    rows = [cells for index, cells in sample.items() if index >= start]
    if separator == "," and _has_pandas_header(rows):
        numeric = [index for index, name in enumerate(rows.pop(0)) if name]
        del sample[start]
        head[start], mask, start = "", _get_number_mask(rows[0]), start + 1
    lines.push_back(head[start:])

    typical = next(index for index, cells in sample.items() if _get_number_mask(cells) == mask)
    if separator == "," and _MIXED_COMMAS.search(line := head[typical]) and "." not in line:
        raise FormatError("commas are both separators and decimal marks.", typical + 1)
    width = max(map(len, rows)) if len(mask) > numeric[-1] + 1 else len(mask)
    width = max(width, len(split_cells(head[typical], separator, keep_trailing=True)))
    numbers = [cells[index] for cells in rows for index in numeric if index < len(cells)]
    marks = Counter(re.findall(r"([.,])[^.,\n]*$", "\n".join(numbers), re.MULTILINE))
    decimal = max(".,", key=marks.__getitem__) if marks or separator == "," else ""
    if decimal == "," and _may_have_thousands(rows):
        raise FormatError("its commas may be thousands separators. Save it with decimal points.")
    empty = [index for index, cell in enumerate(sample[typical][: numeric[-1]]) if not cell]
    parser = RowParser(width, sorted({*numeric, *empty}), numeric[-1] + 1, separator, decimal)
    preamble = (split_cells(line, separator) for line in head[:start])
    parser.counts = [int(c[0]) for c in preamble if len(c) == 1 and c[0].isdecimal()][-1:] or None
    return parser, head[:start]


def _read_head(lines: LineReader, min_numbers: int) -> tuple[list[str], dict[int, str | None]]:
    """Return the first lines, and the best separator of each possible row by line index."""
    head: list[str] = []
    separators: dict[int, str | None] = {}
    for line in islice(lines, _MAX_PREAMBLE_LINES):
        if "\0" in line:
            raise FormatError("expected a text table, got binary data. Check its suffix.")
        if not is_comment(line):
            options = [*(mark for mark in _SEPARATORS if mark in line), None]
            scores = {option: _score_separator(line, option, min_numbers) for option in options}
            if scores[best := max(options, key=scores.__getitem__)] >= 0:
                separators[len(head)] = best
        head.append(line)
        if len(separators) == _SAMPLE_ROWS:
            break
    if not separators:
        last_line = "\n".join(head).strip().rpartition("\n")[2][:60]
        raise FormatError(f"it has no row with {min_numbers} numbers. Last line: {last_line!r}.")
    return head, separators


def _score_separator(line: str, separator: str | None, min_numbers: int) -> int:
    """Count the characters that parse as numbers, or return -1 for too few numbers."""
    numbers = [cell for cell in split_cells(line, separator) if is_number(cell)]
    if separator == ",":  # In `1,500 200,250 300,750`, spaces are not thousands separators.
        numbers = [cell for cell in numbers if len(cell.split()) == 1]
    return len("".join(numbers).replace(",", "")) if len(numbers) >= min_numbers else -1


def _get_number_mask(cells: list[str]) -> tuple[bool, ...]:
    return tuple(map(is_number, cells))


def _is_row(line: str, separator: str | None, expected: tuple[bool, ...]) -> bool:
    """Distinguish rows from titles. A corrupt row is a row, so that it is reported."""
    mask = _get_number_mask(split_cells(line, separator))
    if is_comment(line) or not mask:
        return False
    match_count = sum(map(min, mask, expected))
    if 2 * match_count > sum(expected) and (len(mask) == len(expected) or mask[0] == expected[0]):
        return True
    return len(mask) > 1 and all(mask)


def _may_have_thousands(rows: list[list[str]]) -> bool:
    """Detect a mixture such as `1,234` and `567`, and nothing else, in the first three columns."""
    cells = [cell for row in rows for cell in [*filter(is_number, row)][:3]]
    is_grouped = all(re.fullmatch(r"-?(0|[1-9]\d{0,2}(,\d{3})?)", cell) for cell in cells)
    return is_grouped and "," in "".join(cells) and any(re.fullmatch(r"-?\d{3}", c) for c in cells)


def _has_pandas_header(rows: list[list[str]]) -> bool:
    """Detect `0,1,2` above rows of floats, which pandas writes for unnamed columns."""
    first, *rest = rows
    start = 0 if first[0] else 1
    is_range = first[start:] == [str(index) for index in range(len(first) - start)]
    has_integers = any(cell.lstrip("-").isdecimal() for cells in rest for cell in cells[start:])
    return is_range and len(first) > 2 and bool(rest) and not has_integers
