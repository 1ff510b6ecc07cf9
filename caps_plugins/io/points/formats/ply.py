"""PLY's tables, read by NumPy and pandas.

trimesh's reader rejects binary files of mixed polygons, and accepts truncated text.
"""

import io
import re
import struct
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from caps_plugins.io.points.binary import read_header_bytes, write_extended_rows
from caps_plugins.io.points.cloud import RawCloud
from caps_plugins.io.points.errors import FormatError, check_size, make_truncation_error
from caps_plugins.io.points.formats.ply_header import TYPES, Element, read_header
from caps_plugins.io.points.polygons import Polygons, enumerate_groups, read_polygons
from caps_plugins.io.points.text.copying import LineCopier, open_copier
from caps_plugins.io.points.text.line_reader import MAX_LINE_LENGTH, LineReader, open_lines
from caps_plugins.io.points.text.row_parser import (
    RowParser,
    cast_columns,
    concatenate_rows,
    read_rows,
)

_HEADER_END = re.compile(rb"[\r\n][ \t]*end_header[ \t]*(\r?\n|\r|\Z)")

Table = dict[str, np.ndarray] | Polygons | None


def read_ply(path: Path) -> RawCloud:
    """Read the vertices and faces of the PLY file `path`, and skip its other elements."""
    with open_lines(path) as lines:
        is_text, elements = read_header(lines)
        for element in elements:
            stored = [dtype if size is None else size for _, dtype, size in element.properties]
            min_bytes = len(stored) if is_text else sum(dtype.itemsize for dtype in stored)
            check_size(element.count, min_bytes, path.stat().st_size, element.unit)
        parsed = _read_text(lines, elements) if is_text else _read_binary(path, elements)
        tables = {e.name: table for e, table in zip(elements, parsed, strict=True)}
    if len(tables) < len(elements) or not isinstance(vertices := tables.get("vertex"), dict):
        names = [element.name for element in elements[:12]]
        raise FormatError(f"expected distinct elements, one named vertex, got {names}.")
    cloud = RawCloud.from_fields(vertices)
    if isinstance(faces := tables.get("face"), Polygons):
        cloud.faces = faces.triangulate(cloud.pos)
    return cloud


def copy_ply(source: Path, destination: Path, records: np.ndarray) -> None:
    """Copy a valid PLY file, adding the fields of the `[vertices]` `records` as properties."""
    with open_lines(source) as lines:
        is_text, elements = read_header(lines)
    *preceding, vertex = elements[: [element.name for element in elements].index("vertex") + 1]
    type_names = {code: name for name, code in reversed(TYPES.items())}
    codes = {name: records.dtype[name].str[1:] for name in records.dtype.names or ()}
    declarations = [f"property {type_names[code]} {name}" for name, code in codes.items()]
    if is_text:
        with open_copier(source, destination) as copier:
            _copy_header(copier, declarations)
            copier.copy_rows(sum(element.count for element in preceding))
            copier.extend_rows(records)
        return
    header = read_header_bytes(source, _HEADER_END)
    body = np.memmap(source, np.uint8, "r")[len(header) :]
    start = 0
    for element in preceding:
        start += _read_element(body[start:], element)[1]
    byte_count = _read_element(body[start:], vertex)[1]
    rows = body[start : start + byte_count]
    records = records.astype(records.dtype.newbyteorder(">" if b"binary_big" in header else "<"))
    with destination.open("wb") as file:
        text = io.StringIO(newline="")
        _copy_header(LineCopier(io.StringIO(header.decode("latin-1"), ""), text), declarations)
        file.write(text.getvalue().encode("latin-1") + body[:start].tobytes())
        if any(vertex.list_mask) and vertex.count:
            ends = _locate_properties(rows, vertex)[1][:, -1]
            for row, record in zip(np.split(rows, ends[:-1]), records[:, None], strict=True):
                file.write(row.tobytes() + record.tobytes())
        else:
            write_extended_rows(file, rows.view(f"V{vertex.scalar_dtype.itemsize or 1}"), records)
        file.write(body[start + byte_count :].data)


def _copy_header(copier: LineCopier, declarations: list[str]) -> None:
    """Copy the header, inserting `declarations` after the last vertex property."""
    is_vertex = False
    for line in copier:
        words = line.split()
        if words[:1] in (["element"], ["end_header"]):
            for declaration in declarations if is_vertex else ():
                copier.write_line(declaration)
            is_vertex = words[1:2] == ["vertex"]
        copier.write_line(line)
        if words == ["end_header"]:
            return


def _read_text(lines: LineReader, elements: list[Element]) -> Iterator[Table]:
    for element in elements:
        count, list_mask, dtype = element.count, element.list_mask, element.scalar_dtype
        if (index := element.vertex_list_index) is not None:
            yield read_polygons(lines, count, list_mask[:index])
        elif element.name != "vertex":
            lines.parse_rows(count, element.unit, lambda block, _: re.findall(r"\S.*", block))
            yield None
        elif any(list_mask):  # Multi-view stereo tools list the cameras that observe each vertex.
            parts = lines.parse_rows(count, element.unit, partial(_parse_scalars, list_mask))
            yield cast_columns(concatenate_rows(parts, list_mask.count(False)), dtype)
        else:
            yield cast_columns(read_rows(lines, count, len(list_mask), element.unit), dtype)
    lines.check_no_more_rows()


def _parse_scalars(list_mask: list[bool], block: str, first_line: int) -> np.ndarray:
    """Parse the scalar properties of text rows that also contain lists."""
    rows = []
    for line_number, line in enumerate(block.split("\n"), first_line):
        cells, scalars, index = line.partition("#")[0].split(), [], 0
        for is_list in list_mask if cells else ():
            if index >= len(cells) or (is_list and not cells[index].isdecimal()):
                index = -1
                break
            scalars += [] if is_list else [cells[index]]
            index += 1 + (int(cells[index]) if is_list else 0)
        if index != len(cells):
            raise FormatError("the row does not match the declared properties.", line_number)
        rows.append(" ".join(scalars))
    width = list_mask.count(False)
    return RowParser(width, range(width), width)("\n".join(rows), first_line)


def _read_binary(path: Path, elements: list[Element]) -> Iterator[Table]:
    body = np.fromfile(path, np.uint8, offset=len(read_header_bytes(path, _HEADER_END)))
    for element in elements:
        table, byte_count = _read_element(body, element)
        body = body[byte_count:]
        yield table
    if bytes(body[:MAX_LINE_LENGTH]).strip(b"\0\r\n "):
        raise FormatError(
            f"{len(body):,} bytes follow what its header declares: a count or type is wrong."
        )


def _read_element(body: np.ndarray, element: Element) -> tuple[Table, int]:
    """Return the binary element at the start of `body`, and its size in bytes."""
    return _read_uniform(body, element) or _read_ragged(body, element)


def _read_uniform(body: np.ndarray, element: Element) -> tuple[Table, int] | None:
    """Return a view of the rows and their size in bytes, or None if list lengths differ."""
    fields: list[tuple] = []
    first = _read_list_sizes(body, element, min(element.count, 1))
    sizes = iter(first[0] if len(first) else [0] * sum(element.list_mask))
    for name, dtype, size_type in element.properties:
        if size_type is None:
            fields.append((name, dtype))
        else:
            fields += [(f"#{name}", size_type), (name, dtype, (int(next(sizes)),))]
    row = np.dtype(fields)
    byte_count = element.count * row.itemsize
    if byte_count > len(body):
        if any(element.list_mask):
            return None
        raise make_truncation_error(element.count, len(body) // row.itemsize, element.unit)
    rows = body[:byte_count].view(row)
    if any((rows[name] != rows[name][:1]).any() for name, *_ in fields if name[0] == "#"):
        return None
    if (index := element.vertex_list_index) is None:
        return {name: rows[name] for name in element.scalar_dtype.names or ()}, byte_count
    name = element.properties[index].name
    return Polygons(rows[f"#{name}"], rows[name].astype(np.int64).ravel()), byte_count


def _locate_properties(body: np.ndarray, element: Element) -> tuple[list[np.ndarray], np.ndarray]:
    """Return each property's `[rows]` item counts, and the `[rows, properties]` end offsets."""
    sizes = iter(_read_list_sizes(body, element, element.count).T)
    ones = np.ones(element.count, np.int64)
    counts = [next(sizes) if is_list else ones for is_list in element.list_mask]
    spans = [
        (0 if size_type is None else size_type.itemsize) + count * dtype.itemsize
        for count, (_, dtype, size_type) in zip(counts, element.properties, strict=True)
    ]
    return counts, np.stack(spans, axis=1).cumsum().reshape(element.count, -1)


def _read_ragged(body: np.ndarray, element: Element) -> tuple[Table, int]:
    """Gather the properties of rows whose lists differ in length."""
    counts, ends = _locate_properties(body, element)

    def gather_property(index: int) -> np.ndarray:
        dtype, (group_index, offset) = (
            element.properties[index].dtype,
            enumerate_groups(counts[index]),
        )
        unaligned_view = np.ndarray(max(len(body) - dtype.itemsize + 1, 0), dtype, body, 0, (1,))
        return unaligned_view[
            ends[group_index, index] + (offset - counts[index][group_index]) * dtype.itemsize
        ]

    if (list_index := element.vertex_list_index) is not None:
        return Polygons(counts[list_index], gather_property(list_index)), int(ends[-1, -1])
    scalars = [
        (i, each.name) for i, each in enumerate(element.properties) if each.size_type is None
    ]
    return {name: gather_property(index) for index, name in scalars}, int(ends[-1, -1])


def _read_list_sizes(body: np.ndarray, element: Element, count: int) -> np.ndarray:
    """Return the `[count, lists]` list lengths. Each row's offset depends on the previous row."""
    steps, scalar_bytes = [], 0
    for _, dtype, size_type in element.properties:
        if size_type is None:
            scalar_bytes += dtype.itemsize
        else:
            code = (
                size_type.str[0].replace("|", "<")
                + {1: "B", 2: "H", 4: "I", 8: "Q"}[size_type.itemsize]
            )
            steps.append(
                (scalar_bytes, struct.Struct(code).unpack_from, size_type.itemsize, dtype.itemsize)
            )
            scalar_bytes = 0
    sizes, index, data = [], 0, body.data
    for row in range(count if steps else 0):
        for skipped_bytes, unpack, prefix, item_size in steps:
            index += skipped_bytes + prefix
            size = unpack(data, index - prefix)[0] if index <= len(data) else 0
            sizes.append(size)
            index += size * item_size
        index += scalar_bytes
        if index > len(data):
            raise make_truncation_error(element.count, row, element.unit)
    return np.array(sizes, np.int64).reshape(count, len(steps))
