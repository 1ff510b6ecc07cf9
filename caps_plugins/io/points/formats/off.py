"""OFF: a table of vertices and one of faces.

trimesh's reader drops colors and normals, and accepts a file whose faces are truncated.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from caps_plugins.io.points.cloud import RawCloud
from caps_plugins.io.points.errors import FormatError, check_size, make_truncation_error
from caps_plugins.io.points.polygons import read_polygons
from caps_plugins.io.points.text.line_reader import open_lines
from caps_plugins.io.points.text.row_parser import RowParser, concatenate_rows

# In thousands of ModelNet's files the counts follow without a space, as in `OFF490 518 0`.
_KEYWORD = re.compile(
    r"(?:(?P<texture>ST)?(?P<color>C)?(?P<normal>N)?C?OFF)?(?P<rest>[\d\s]*)", re.I
)


def read_off(path: Path) -> RawCloud:
    """Read the text OFF file `path`, with any of the ST, C and N prefixes."""
    with open_lines(path) as lines:
        texts = (text for line in lines if (text := line.partition("#")[0].strip()))
        keyword, vertex_count, face_count = _read_header(texts)
        check_size(vertex_count, 5, path.stat().st_size, "vertices")
        first = next(texts, None) if vertex_count else "0 0 0 0 0 0"
        if first is None:
            raise make_truncation_error(vertex_count, 0, "vertices")
        lines.push_back([first] if vertex_count else [])
        color_start = 6 if keyword["normal"] else 3
        width = max(len(first.split()), color_start)
        has_colors = (
            "C" in keyword[0].upper() and width - 2 * bool(keyword["texture"]) >= color_start + 3
        )
        column_count = color_start + 3 * has_colors
        parser = RowParser(width, range(column_count), column_count)
        table = concatenate_rows(lines.parse_rows(vertex_count, "vertices", parser), column_count)
        polygons = read_polygons(lines, face_count)
        lines.check_no_more_rows()
    return RawCloud(
        table[:, :3],
        table[:, 3:6] if keyword["normal"] else None,
        table[:, color_start:] if has_colors else None,
        polygons.triangulate(table[:, :3]),
    )


def _read_header(texts: Iterator[str]) -> tuple[re.Match[str], int, int]:
    first = next(texts, "")
    keyword = _KEYWORD.fullmatch(first)
    if keyword is None:
        raise FormatError(f"expected a first line of OFF, COFF or NOFF, got {first[:30]!r}.")
    counts = (keyword["rest"].strip() or next(texts, "")).split()
    if len(counts) not in (2, 3) or not all(count.isdecimal() for count in counts):
        raise FormatError(
            f"expected the numbers of vertices, faces and edges, got {' '.join(counts)[:40]!r}."
        )
    return keyword, int(counts[0]), int(counts[1])
