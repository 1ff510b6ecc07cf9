"""PCL's PCD format. Only `binary_compressed` data requires pypcd4."""

import io
import re
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

from caps_plugins.io.optional_dependency import import_optional_package
from caps_plugins.io.points.binary import read_header_bytes, write_extended_rows
from caps_plugins.io.points.cloud import RawCloud, split_records
from caps_plugins.io.points.errors import FormatError, check_size, make_truncation_error
from caps_plugins.io.points.text.copying import LineCopier, open_copier
from caps_plugins.io.points.text.line_reader import LineReader, open_lines
from caps_plugins.io.points.text.row_parser import cast_columns, read_rows

_HEADER_END = re.compile(rb"\n[ \t]*DATA[ \t]+\w+[ \t]*(\r?\n|\Z)", re.I)
_FIELD_KEYS = ("FIELDS", "SIZE", "TYPE", "COUNT")
_KEYS = (*_FIELD_KEYS, "WIDTH", "HEIGHT", "POINTS", "DATA", "VERSION", "VIEWPOINT")
_MAX_LZF_RATIO = 88  # Three bytes can encode 264.
_MAX_VALUES_PER_POINT = 100_000
_PADDING = "_padding"


class _Header(NamedTuple):
    dtype: np.dtype
    point_count: int
    encoding: str


def read_pcd(path: Path) -> RawCloud:
    """Read the ascii, binary or binary_compressed PCD file `path`."""
    with open_lines(path) as lines:
        header = _read_header(lines)
        names = header.dtype.names or ()
        color_name = next((name for name in ("rgb", "rgba") if name in names), None)
        if header.encoding == "ascii":
            check_size(header.point_count, len(names), path.stat().st_size)
            table = read_rows(lines, header.point_count, len(names), "points")
            lines.check_no_more_rows()
            if color_name and header.dtype[color_name] == np.float32:
                column = table[:, names.index(color_name)]  # Its bits may be printed as an integer.
                integer_mask = (column >= 1) & (column < 2**32)
                bits = np.where(integer_mask, column.astype("u4"), column.astype("f4").view("u4"))
                column[:] = 0
                fields = cast_columns(table, header.dtype) | {color_name: bits.view("f4")}
            else:
                fields = cast_columns(table, header.dtype)
        else:
            fields = split_records(_read_binary(path, header))
    cloud = RawCloud.from_fields({n: v for n, v in fields.items() if not n.startswith(_PADDING)})
    if color_name and fields[color_name].itemsize == 4:
        bgra = np.ascontiguousarray(fields[color_name]).view(np.uint8).reshape(-1, 4)
        cloud.colors = bgra[:, 2::-1]
    return cloud


def copy_pcd(source: Path, destination: Path, records: np.ndarray) -> None:
    """Copy a valid PCD file in its encoding, adding the fields of the `[points]` `records`."""
    with open_lines(source) as lines:
        header = _read_header(lines)
    if header.encoding == "ascii":
        with open_copier(source, destination) as copier:
            _copy_header(copier, records.dtype, len(header.dtype.descr))
            copier.extend_rows(records)
        return
    rows, text = _read_binary(source, header), io.StringIO(newline="")
    original = io.StringIO(read_header_bytes(source, _HEADER_END).decode("latin-1"), "")
    _copy_header(LineCopier(original, text), records.dtype, len(header.dtype.descr))
    with destination.open("wb") as file:
        file.write(text.getvalue().encode("latin-1"))
        if header.encoding == "binary":
            write_extended_rows(file, rows, records)
        elif len(rows):
            file.write(_compress_body(source, rows, records))


def _copy_header(copier: LineCopier, added: np.dtype, value_count: int) -> None:
    """Copy the header, declaring the fields of `added` after the `value_count` existing values."""
    names = list(added.names or ())
    values = {
        "FIELDS": names,
        "SIZE": [str(added[name].itemsize) for name in names],
        "TYPE": [added[name].kind.upper() for name in names],
        "COUNT": ["1"] * len(names),
    }
    for line in copier:
        words = line.partition("#")[0].split()
        key = words[0].upper().replace("COLUMNS", "FIELDS") if words else ""
        if key == "DATA":  # Older versions omit SIZE and TYPE, which the added fields require.
            for name, default in (("SIZE", "4"), ("TYPE", "F")):
                if name in values:
                    copier.write_line(" ".join([name, *[default] * value_count, *values[name]]))
        copier.write_line(" ".join(words + values.pop(key)) if key in values else line)
        if key == "DATA":
            return


def _read_header(lines: LineReader) -> _Header:
    entries: dict[str, list[str]] = {}
    for key, *values in (words for line in lines if (words := line.partition("#")[0].split())):
        key = key.upper().replace("COLUMNS", "FIELDS")
        if key not in _KEYS or not values:
            raise FormatError(f"expected a PCD header, got {key[:20]!r}.", lines.line_number)
        entries[key] = values
        if key == "DATA":
            break
    if "DATA" not in entries or "FIELDS" not in entries:
        raise FormatError("truncated file: its header lacks FIELDS or DATA.")
    field_count, encoding = len(entries["FIELDS"]), entries["DATA"][0].lower()
    if encoding not in ("ascii", "binary", "binary_compressed"):
        raise FormatError(f"DATA must be ascii, binary or binary_compressed, got {encoding!r}.")
    for key, default in (("SIZE", "4"), ("TYPE", "F"), ("COUNT", "1")):
        if (count := len(entries.setdefault(key, [default] * field_count))) != field_count:
            raise FormatError(f"its header has {field_count} FIELDS but {count} of {key}.")
    if sum(abs(int(count)) for count in entries["COUNT"]) > _MAX_VALUES_PER_POINT:
        raise FormatError(f"a point exceeds the limit of {_MAX_VALUES_PER_POINT:,} values.")
    fields: list[tuple[str, str]] = []
    for name, size, code, repeats in zip(*(entries[key] for key in _FIELD_KEYS), strict=True):
        if code.upper() not in ("F", "I", "U"):
            raise FormatError(f"TYPE must be F, I or U, got {code[:20]!r}.")
        name = f"{_PADDING}{len(fields)}" if name == "_" else name
        names = [name] if int(repeats) == 1 else [f"{name}_{i}" for i in range(int(repeats))]
        fields += [(each, f"<{code.lower()}{size}") for each in names]
    width, height = (int(entries.get(key, ["1"])[0]) for key in ("WIDTH", "HEIGHT"))
    return _Header(np.dtype(fields), int(entries.get("POINTS", [width * height])[0]), encoding)


def _read_binary(path: Path, header: _Header) -> np.ndarray:
    body = np.fromfile(path, np.uint8, offset=len(read_header_bytes(path, _HEADER_END)))
    dtype, point_count, encoding = header
    size = point_count * dtype.itemsize
    if encoding == "binary" or not size:
        check_size(point_count, dtype.itemsize, len(body))
        if body[size:].tobytes().strip(b"\0\r\n "):  # PCL pads files with zeros.
            raise FormatError(f"it has more than the {point_count:,} declared points.")
        return body[:size].view(dtype)
    compressed_size, raw_size = struct.unpack_from("<II", bytes(body[:8]).ljust(8, b"\xff"))
    if compressed_size > len(body) - 8:
        raise make_truncation_error(compressed_size, max(len(body) - 8, 0), "compressed bytes")
    check_size(point_count, dtype.itemsize, min(raw_size, compressed_size * _MAX_LZF_RATIO))
    if raw_size != size:
        raise FormatError(f"its header declares {size:,} bytes of points, but it has {raw_size:,}.")
    # The data is stored field by field, so pypcd4 can decompress it as one column of bytes.
    byte_header = (
        f"FIELDS byte\nSIZE 1\nTYPE U\nCOUNT 1\nWIDTH {size}\nHEIGHT 1\nPOINTS {size}\n"
        "DATA binary_compressed\n"
    )
    file = io.BufferedReader(io.BytesIO(byte_header.encode() + body.tobytes()))
    data = import_optional_package("pypcd4", path).PointCloud.from_fileobj(file).pc_data["byte"]
    records, offset = np.empty(point_count, dtype), 0
    for name in dtype.names or ():
        records[name] = np.frombuffer(data, dtype[name], point_count, offset)
        offset += records[name].nbytes
    return records


def _compress_body(path: Path, *tables: np.ndarray) -> bytes:
    """Return the binary_compressed body for the fields of the structured arrays `tables`."""
    data = b"".join(v.tobytes() for table in tables for v in split_records(table).values())
    # The explicit output limit lets incompressible data grow, as the format allows.
    compressed = import_optional_package("lzf", path).compress(data, len(data) * 17 // 16 + 64)
    return struct.pack("<II", len(compressed), len(data)) + compressed
