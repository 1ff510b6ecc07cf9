"""Polygonal faces and their triangulation."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from caps_plugins.io.points.cloud import check_vertex_indices
from caps_plugins.io.points.errors import FormatError
from caps_plugins.io.points.text.line_reader import LineReader


@dataclass
class Polygons:
    """Faces, as `[F]` vertex counts `sizes` and `[sizes.sum()]` concatenated `vertex_indices`."""

    sizes: np.ndarray
    vertex_indices: np.ndarray

    def __len__(self) -> int:
        return len(self.sizes)

    def triangulate(self, pos: np.ndarray) -> np.ndarray:
        """Return `[T, 3]` triangles of the `[P, 3]` `pos`. Faces under three vertices give none."""
        check_vertex_indices(self.vertex_indices, len(pos))
        sizes, vertex_indices = (
            self.sizes.astype(np.int64),
            self.vertex_indices.astype(np.int64, copy=False),
        )
        if (sizes == 3).all():
            return vertex_indices.reshape(-1, 3)
        starts = np.cumsum(sizes) - sizes
        group_index, offset = enumerate_groups((sizes - 2).clip(0))
        first = starts[group_index]
        fans = vertex_indices[np.stack([first, first + offset + 1, first + offset + 2], axis=1)]

        # The triangle fan of a concave polygon contains a triangle with negative signed area.
        a, b, c = (pos[column].astype(np.float64) for column in fans.T)
        areas = np.cross(b - a, c - a)
        normals = np.stack([np.bincount(group_index, axis, len(sizes)) for axis in areas.T], axis=1)
        normals = normals / np.linalg.norm(normals, axis=1, keepdims=True)
        signed_areas, magnitudes = (
            (areas * normals[group_index]).sum(axis=1),
            np.linalg.norm(areas, axis=1),
        )
        total = np.bincount(group_index, magnitudes, len(sizes))
        planar = (
            np.bincount(group_index, np.abs(signed_areas), len(sizes)) > 0.9 * total
        )  # A non-planar polygon has no defined interior.
        concave = np.unique(
            group_index[(signed_areas < -1e-9 * total[group_index]) & planar[group_index]]
        )
        outlines = [vertex_indices[starts[face] : starts[face] + sizes[face]] for face in concave]
        clipped = [_clip_ears(pos, *each) for each in zip(outlines, normals[concave], strict=True)]
        return np.concatenate([fans[~np.isin(group_index, concave)], *clipped])


def enumerate_groups(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the group index and the index within the group of each item, given group `sizes`."""
    group_index = np.repeat(np.arange(len(sizes)), sizes)
    return group_index, np.arange(len(group_index)) - (np.cumsum(sizes) - sizes)[group_index]


def read_polygons(lines: LineReader, count: int, preceding_lists: Sequence[bool] = ()) -> Polygons:
    """Read text rows of a vertex count and that many indices, which other values may follow.

    Args:
        lines: The file, positioned at the first face.
        count: The number of faces.
        preceding_lists: For each property before the vertex count, whether it is a list.
    """

    def parse_block(block: str, first_line: int) -> Polygons:
        rows = block.split("\n")
        with suppress(ValueError):
            if not preceding_lists:
                table = np.loadtxt(rows, np.int64, ndmin=2)
                sizes = table[:, 0]
                if 0 <= sizes[0] < table.shape[1] and (sizes == sizes[0]).all():
                    return Polygons(sizes, table[:, 1 : sizes[0] + 1].ravel())
        cells = ((n, row.partition("#")[0].split()) for n, row in enumerate(rows, first_line))
        faces = [
            _parse_face(row, preceding_lists, line_number) for line_number, row in cells if row
        ]
        vertex_indices = np.array([index for face in faces for index in face], np.int64)
        return Polygons(np.array([len(face) for face in faces], np.int64), vertex_indices)

    empty = np.empty(0, np.int64)
    parts = [Polygons(empty, empty), *lines.parse_rows(count, "faces", parse_block)]
    return Polygons(
        np.concatenate([part.sizes for part in parts]),
        np.concatenate([part.vertex_indices for part in parts]),
    )


def _parse_face(cells: list[str], preceding_lists: Sequence[bool], line_number: int) -> list[int]:
    with suppress(ValueError, IndexError):
        index = 0
        for is_list in preceding_lists:
            index += 1 + (max(int(cells[index]), 0) if is_list else 0)
        size = int(cells[index])
        vertex_indices = list(map(int, cells[index + 1 : index + 1 + size]))
        if len(vertex_indices) == size:
            return vertex_indices
    raise FormatError(
        f"expected a face's size and that many vertex indices, got {' '.join(cells)[:60]!r}. "
        "The file is corrupt or truncated.",
        line_number,
    )


def _clip_ears(pos: np.ndarray, outline: np.ndarray, normal: np.ndarray) -> np.ndarray:
    from mapbox_earcut import triangulate_float64

    axis = int(np.abs(normal).argmax())
    planar = np.ascontiguousarray(pos[outline][:, [(axis + 1) % 3, (axis + 2) % 3]], np.float64)
    ears = triangulate_float64(planar, np.array([len(outline)], np.uint32)).reshape(-1, 3)
    u, v = (planar[ears[:, index]] - planar[ears[:, 0]] for index in (1, 2))
    is_reversed = (u[:, 0] * v[:, 1] - u[:, 1] * v[:, 0]).sum() * normal[axis] < 0
    return outline[ears[:, ::-1] if is_reversed else ears]
