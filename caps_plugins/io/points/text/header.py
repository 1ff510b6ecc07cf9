"""The column names and units in the lines above a text table."""

import re
from itertools import product, takewhile

from caps_plugins.io.points.cloud import make_degrees_error
from caps_plugins.io.points.errors import COLUMNS_HINT, FormatError
from caps_plugins.io.points.text.column_names import (
    POSITION,
    UNIT,
    find_columns,
    get_role,
    has_position,
)
from caps_plugins.io.points.text.row_parser import RowParser, is_comment, split_cells

_ANGLE = re.compile(
    r"(?<![a-z])(lat(itude)?|lon(g|gitude)?|lng|az(imuth)?|theta|phi|deg(rees?)?|rad)(?![a-z])|°",
    re.I,
)


def find_header(preamble: list[str], parser: RowParser) -> tuple[int, list[str]] | None:
    """Return the index and names of the last line of `preamble` that names x, y and z, or None."""
    for index, line in reversed(list(enumerate(preamble))):
        content = line.lstrip("#/% ")
        texts = dict.fromkeys((content.rpartition(": ")[2], content))  # As in "columns: x y z".
        for text, separator in product(texts, dict.fromkeys((parser.separator, ",", None))):
            text = text if separator else re.sub(r"(?<=\S)\s+(?=[(\[])", "", text)
            if not has_position(names := split_cells(text, separator)):
                continue
            if not parser.min_width <= len(names) <= parser.max_width:
                # A later name may have several words, as CloudCompare's "Scalar field" does.
                known = list(takewhile(get_role, names))
                if not (has_position(known) and len(known) <= parser.min_width < len(names)):
                    if is_comment(line) or not (separator or get_role(names[0])):
                        continue
                    raise FormatError(
                        f"the header names {len(names)} columns, but the rows have "
                        f"{parser.min_width}. Name every column, and use one decimal mark."
                    )
                names = names if separator else known
            _check_units(names, [split_cells(row, separator) for row in preamble[index + 1 :]])
            return index, names
    return None


def check_unknown_header(preamble: list[str], parser: RowParser, columns: str | None) -> None:
    """Raise FormatError if `preamble` names angles, or other columns while `columns` is None."""
    for line in [line for line in preamble if re.search(r"[^\W\d]", line)][-2:]:
        names = split_cells(UNIT.sub("", line).lstrip("#/% "), parser.separator)
        is_header = parser.min_width <= len(names) <= parser.max_width
        if is_header and _ANGLE.search(line):
            raise make_degrees_error()
        is_title = is_comment(line) or any(name.isdecimal() for name in names)
        if is_header and not columns and (not is_title or any(map(get_role, names))):
            raise FormatError(f"expected columns x, y and z, got {names[:12]}. {COLUMNS_HINT}")


def _check_units(names: list[str], later_lines: list[list[str]]) -> None:
    """Raise FormatError unless the names, and any row of units, give x, y and z one length unit."""
    indices = [find_columns(names)[axis] for axis in POSITION]
    unit_rows = [["".join(UNIT.findall(name)) for name in names], *later_lines]
    for row in (row for row in unit_rows if len(row) > max(indices)):
        units = {row[index].strip("()[]_/ ").lower() for index in indices} - {""}
        if _ANGLE.search(" ".join(units)):
            raise make_degrees_error()
        # Abbreviate the units that are spelled out: "millimeters" to "mm", "feet" to "ft".
        units = {re.sub(r"illi|enti|ilo|et(er|re)s?|ee|oo|ch(es)?", "", unit) for unit in units}
        if len(units & {"m", "mm", "cm", "km", "um", "µm", "ft", "in"}) > 1:
            raise FormatError(f"x, y and z must have one unit, got {sorted(units)}. Convert them.")
