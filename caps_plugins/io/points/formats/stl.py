"""STL through trimesh, with the truncation checks that it lacks."""

import io
import re
from pathlib import Path

import numpy as np

from caps_plugins.io.points.cloud import RawCloud
from caps_plugins.io.points.errors import FormatError, check_size
from caps_plugins.io.points.text.line_reader import open_lines

_HEADER_BYTES, _TRIANGLE_BYTES = 84, 50  # Bytes.
_VERTEX = re.compile(r"\n[ \t]*(vertex[ \t].*)")


def read_stl(path: Path) -> RawCloud:
    """Read the text or binary STL file `path`, with three points per triangle."""
    from trimesh.exchange.stl import load_stl

    with path.open("rb") as file:
        head = file.read(_HEADER_BYTES + _TRIANGLE_BYTES)
    count, size = int.from_bytes(head[80:_HEADER_BYTES], "little"), path.stat().st_size
    # A binary file may start with "solid" too, so its length decides.
    trailing_bytes = size - _HEADER_BYTES - count * _TRIANGLE_BYTES
    if not 0 <= trailing_bytes < _TRIANGLE_BYTES and (text := _read_text(path)) is not None:
        # Remove the unused facet normals, since trimesh logs a traceback for `1.#IND`.
        rows = _VERTEX.findall(text)
        mesh = load_stl(io.BytesIO("\n".join(["solid", *rows, "endsolid"]).encode()))
        vertex_count = len(rows)
    else:
        if size < _HEADER_BYTES or b"\0" not in head:
            raise FormatError(
                'it is not an STL file: neither binary, nor text that starts with "solid".'
            )
        check_size(count, _TRIANGLE_BYTES, size - _HEADER_BYTES, "triangles")
        if trailing_bytes >= _TRIANGLE_BYTES:
            raise FormatError(
                f"{trailing_bytes:,} bytes follow the {count:,} triangles that its header declares."
            )
        with path.open("rb") as file:
            mesh = load_stl(
                io.BytesIO(file.read(size - trailing_bytes)) if trailing_bytes else file
            )
        vertex_count = 3 * count

    pos = mesh.get("vertices", np.empty((0, 3), np.float32))
    if len(pos) != vertex_count or vertex_count % 3:
        raise FormatError(f"its {vertex_count:,} vertices do not form complete triangles.")
    return RawCloud(pos, faces=np.arange(vertex_count).reshape(-1, 3))


def _read_text(path: Path) -> str | None:
    """Return the lowercase text of `path`, or None for a binary file."""
    with open_lines(path) as lines:
        try:
            text = lines.read().lower().strip()
        except FormatError:
            return None
    if not text.startswith("solid"):
        return None
    if "endsolid" not in text.rstrip("\x1a\n").rpartition("\n")[2]:
        raise FormatError('truncated file: its last line is not "endsolid".')
    return text
