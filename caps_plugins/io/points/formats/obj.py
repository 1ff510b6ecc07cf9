"""OBJ's `v`, `vn` and `f` statements. The files that it names are never opened.

trimesh's reader counts negative indices from the end of the file, which corrupts files of several
objects, and it drops and repeats vertices.
"""

import re
from pathlib import Path

import numpy as np

from caps_plugins.io.points.cloud import RawCloud, check_vertex_indices
from caps_plugins.io.points.errors import FormatError
from caps_plugins.io.points.polygons import Polygons
from caps_plugins.io.points.text.line_reader import open_lines
from caps_plugins.io.points.text.row_parser import RowParser

_COMMENT = re.compile(r"#(?<!1\.#).*")  # Old Windows programs write NaN as `1.#IND`.
_STATEMENTS = {key: re.compile(rf"\n{key}[ \t](.*)") for key in ("v", "vn", "f")}
_INDENT = re.compile(r"\n[ \t]+")
_AFTER_VERTEX = re.compile(r"/\S*")
_NORMAL_INDEX = re.compile(r"/[^ /]*+/[-\d]")
_BEFORE_NORMAL = re.compile(r" [^ /]*/[^ /]*/")


def read_obj(path: Path) -> RawCloud:
    """Read all objects in `path` as one mesh, with one point per `v` line."""
    with open_lines(path) as lines:
        text = _INDENT.sub("\n", _COMMENT.sub("", "\n" + lines.read())).replace("\\\n", " ")
    vertices, normal_rows, faces = (pattern.findall(text) for pattern in _STATEMENTS.values())
    if not vertices:
        raise FormatError("it has no line that starts with v, so it is empty or not an OBJ file.")
    has_colors = all(len(row.split()) >= 6 for row in vertices)
    table = _parse_numbers(text, "v", vertices, 6 if has_colors else 3)
    pos, colors = table[:, :3], table[:, 3:] if has_colors else None
    normals = _parse_numbers(text, "vn", normal_rows, 3)
    cloud = RawCloud(pos, normals if len(normals) == len(pos) else None, colors)
    if not faces:
        return cloud

    # Indices count from 1, so a 0 can end each face.
    face_text = " " + " 0 ".join(faces).replace("\t", " ") + " 0"
    polygons = _parse_faces(text, "v", _AFTER_VERTEX.sub("", face_text), len(faces))
    if polygons.sizes[-1] < 3:
        raise FormatError("its last face is truncated.")
    cloud.faces = polygons.triangulate(pos)
    has_normal: slice | np.ndarray
    if len(normals) and _NORMAL_INDEX.search(face_text):
        if face_text.count("/") == 2 * len(polygons.vertex_indices) and "/ " not in face_text:
            normal_text, has_normal = _BEFORE_NORMAL.sub(" ", face_text), slice(None)
        else:  # Only some face vertices name a normal. The others get a placeholder index.
            tokens = [token.split("/") for token in face_text.split()]
            names = [t[2] if len(t) == 3 else "0" if t == ["0"] else "" for t in tokens]
            normal_text = " ".join(name or "1" for name in names)
            has_normal = np.flatnonzero([bool(name) for name in names if name != "0"])
        indices = _parse_faces(text, "vn", normal_text, len(faces)).vertex_indices[has_normal]
        check_vertex_indices(indices, len(normals))
        vertex_indices = polygons.vertex_indices[has_normal]
        cloud.normals = _average_normals(normals[indices], vertex_indices, len(pos))
    return cloud


def _find_offsets(text: str, key: str) -> list[int]:
    return [match.start() for match in _STATEMENTS[key].finditer(text)]


def _parse_numbers(text: str, key: str, rows: list[str], column_count: int) -> np.ndarray:
    parser = RowParser(
        7, range(column_count), column_count
    )  # At most x, y, z, a color and an opacity.
    try:
        table = parser("\n".join(rows) + "\n", 0)
    except FormatError as error:
        line = text.count("\n", 0, _find_offsets(text, key)[error.line or 0] + 1)
        raise FormatError(str(error), line) from None
    if len(table) != len(rows):
        raise FormatError(f"a {key} line has no numbers. The file is corrupt or truncated.")
    return table


def _parse_faces(text: str, key: str, face_text: str, count: int) -> Polygons:
    try:
        indices = np.loadtxt([face_text], np.int64, ndmin=1)
    except ValueError as error:
        cause = str(error).partition(" at row")[0]
        raise FormatError(f"a face has an invalid vertex index: {cause}.") from None
    ends = np.flatnonzero(indices == 0)
    if len(ends) != count:
        raise FormatError("a face has the index 0, but OBJ counts from 1.")
    sizes, vertex_indices = np.diff(ends, prepend=-1) - 1, indices[indices != 0]
    if (vertex_indices < 0).any():  # Negative indices are relative to the face's line.
        preceding_counts = np.searchsorted(_find_offsets(text, key), _find_offsets(text, "f"))
        vertex_indices = np.where(
            vertex_indices < 0,
            vertex_indices + np.repeat(preceding_counts, sizes) + 1,
            vertex_indices,
        )
    return Polygons(sizes, vertex_indices - 1)


def _average_normals(
    normals: np.ndarray, vertex_indices: np.ndarray, vertex_count: int
) -> np.ndarray:
    """Return each vertex's unit mean over the normals that its faces assign to it."""
    sums = np.stack([np.bincount(vertex_indices, axis, vertex_count) for axis in normals.T], axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(1e-300)
