"""The result of reading a point file, and the normalization that every format shares."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from caps_plugins.io.points.binary import stack_columns
from caps_plugins.io.points.errors import FormatError, check_count
from caps_plugins.io.points.text.column_names import COLOR, NORMAL, POSITION, find_columns

_MIN_POINTS_FOR_STATISTICS = 16
_MAX_COORDINATE = 3.4e38  # Some sensors write the largest float32 for a missing measurement.


class _Geometry(NamedTuple):
    pos: np.ndarray
    normals: np.ndarray | None = None
    colors: np.ndarray | None = None
    faces: np.ndarray | None = None
    dropped: int = 0


class PointCloud(_Geometry):
    """The valid points of a file. It unpacks as `pos, normals, colors, faces, dropped`.

    Attributes:
        pos: `[P, 3]`, in the file's order, coordinates and precision.
        normals: `[P, 3]` as stored, or None. A non-finite normal becomes zero.
        colors: `[P, 3]` uint8, or None.
        faces: `[F, 3]` int64 row indices of `pos`, or None.
        dropped: The number of invalid points: non-finite, withheld, or zero depth.
        fields: Every per-point field by name, `[P]` or `[P, K]`, in the file's dtype. It is empty
            unless the file was read with `fields=True`.
        valid_mask: `[P + dropped]` bool, true for the file's rows that are in `pos`.
    """

    fields: Mapping[str, np.ndarray] = {}
    valid_mask: np.ndarray

    def expand_to_file_rows(self, values: np.ndarray, fill_value: float) -> np.ndarray:
        """Expand `[P]` `values` to `[P + dropped]`, with `fill_value` in the dropped rows."""
        expanded = np.full(len(self.valid_mask), fill_value, values.dtype)
        expanded[self.valid_mask] = values
        return expanded


@dataclass
class RawCloud:
    """Every row of a file in its stored dtypes. See `PointCloud` for the shapes.

    Attributes:
        withheld_mask: `[rows]` bool, true for the points that the file marks as deleted.
    """

    pos: np.ndarray
    normals: np.ndarray | None = None
    colors: np.ndarray | None = None
    faces: np.ndarray | None = None
    fields: dict[str, np.ndarray] = field(default_factory=dict)
    withheld_mask: np.ndarray | None = None

    @classmethod
    def from_fields(cls, fields: dict[str, np.ndarray]) -> "RawCloud":
        """Select the coordinates, normals and colors among `fields` by name."""
        names = [name for name, values in fields.items() if values.ndim == 1]
        columns = {role: fields[names[index]] for role, index in find_columns(names).items()}
        pos, normals, colors = (
            stack_columns([columns[role] for role in roles]) if columns.keys() >= {*roles} else None
            for roles in (POSITION, NORMAL, COLOR)
        )
        if pos is None:
            raise FormatError(f"expected columns named x, y and z, got {names[:12]}.")
        if pos.dtype.kind not in "fiu":
            raise FormatError(f"expected real numbers as coordinates, got {pos.dtype}.")
        return cls(pos, normals, colors, fields=fields)


def split_records(records: np.ndarray) -> dict[str, np.ndarray]:
    """Return a view of each field of the structured array `records`."""
    return {name: records[name] for name in records.dtype.names or ()}


def normalize_point_cloud(raw: RawCloud, *, include_fields: bool) -> PointCloud:
    """Drop the invalid points of `raw` and convert its arrays to the dtypes of `PointCloud`."""
    check_count(len(raw.pos))
    pos = _convert_to_floats(raw.pos)
    faces = raw.faces if raw.faces is not None and len(raw.faces) else None
    valid_mask = np.ones(len(pos), bool)
    if not float(np.vdot(pos, pos)) < _MAX_COORDINATE**2:  # Faster than a test of each value.
        valid_mask &= (np.abs(pos) < _MAX_COORDINATE).all(axis=1)
    if raw.withheld_mask is not None:
        valid_mask &= ~raw.withheld_mask
    if faces is None:
        valid_mask[_find_zero_depth_rows(pos, valid_mask)] = False
    dropped = len(pos) - int(np.count_nonzero(valid_mask))
    rows = valid_mask if dropped else slice(None)
    _check_not_geographic(pos, valid_mask)
    if faces is not None:
        check_vertex_indices(faces, len(pos))
        faces = np.ascontiguousarray(faces, np.int64)
        if dropped:
            faces = (np.cumsum(valid_mask) - 1)[faces[valid_mask[faces].all(axis=1)]]
    normals = None if raw.normals is None else _convert_to_floats(raw.normals[rows])
    if normals is not None and not np.isfinite(np.vdot(normals, normals)):
        normals = np.where(np.isfinite(normals).all(axis=1, keepdims=True), normals, 0)
    colors = None if raw.colors is None else convert_colors(raw.colors[rows])
    faces = faces if faces is not None and len(faces) else None
    cloud = PointCloud(pos[rows], normals, colors, faces, dropped)
    cloud.valid_mask = valid_mask
    cloud.fields = {
        name: np.array(values[rows], values.dtype.newbyteorder("="))
        for name, values in raw.fields.items()
        if include_fields
    }
    return cloud


def check_vertex_indices(indices: np.ndarray, vertex_count: int) -> None:
    """Raise FormatError unless all `indices` are in `range(vertex_count)`."""
    if indices.size and (indices.min() < 0 or indices.max() >= vertex_count):
        raise FormatError(
            f"a face uses a vertex that is not among the file's {vertex_count:,}. Export it again."
        )


def make_degrees_error() -> FormatError:
    """Return the error for coordinates that are angles."""
    return FormatError(
        "its coordinates are angles, such as longitude and latitude, not lengths. "
        "Project or convert them to Cartesian x, y and z."
    )


def _check_not_geographic(pos: np.ndarray, valid_mask: np.ndarray) -> None:
    """Raise FormatError if the `[P, 3]` `pos` has x and y in degrees and z in a length unit.

    A degree is about 100 km, so such a scan is over 1000 times as tall as it is wide.
    """
    step = len(pos) // 1000 + 1
    sample = pos[::step][valid_mask[::step]]
    if len(sample) >= _MIN_POINTS_FOR_STATISTICS and 1 < np.abs(sample[:, :2]).max() <= 360:
        extent = np.ptp(sample, axis=0)
        if extent[:2].all() and 1000 * extent[:2].max() < extent[2]:
            raise make_degrees_error()


def _find_zero_depth_rows(pos: np.ndarray, valid_mask: np.ndarray) -> np.ndarray:
    """Return the indices of the `0 0 0` rows that sensors write for a missing measurement.

    The origin is a valid point if it is the only location, or occurs once and is near the others.
    """
    indices = np.flatnonzero(pos[:, 2] == 0)
    indices = indices[~pos[indices].any(axis=1) & valid_mask[indices]]
    if not len(indices) or len(indices) == np.count_nonzero(valid_mask):
        return indices[:0]
    if len(indices) > 1:
        return indices
    others = pos[valid_mask & pos.any(axis=1)]
    lower, upper = others.min(axis=0), others.max(axis=0)
    is_isolated = np.maximum(lower, -upper).max() > (upper - lower).max() / 2
    return indices if is_isolated and len(others) >= _MIN_POINTS_FOR_STATISTICS else indices[:0]


def _convert_to_floats(values: np.ndarray) -> np.ndarray:
    dtype = np.float32 if np.can_cast(values.dtype, np.float32) else np.float64
    return np.require(values, dtype, ["C_CONTIGUOUS", "WRITEABLE", "ALIGNED"])


def infer_color_bit_depth(max_value: float) -> int:
    """Return the first of 8, 10, 12 and 16 bits that fits a file's largest color, `max_value`.

    16-bit fields often contain fewer bits. Other depths would rescale a scan that is merely dark.
    """
    return next((depth for depth in (8, 10, 12) if max_value <= 2**depth), 16)


def convert_colors(colors: np.ndarray, bit_depth: int | None = None) -> np.ndarray:
    """Convert `colors` that are fractions, or have `bit_depth` bits (None infers it), to uint8."""
    if colors.dtype.itemsize == 1:
        return np.ascontiguousarray(colors).view(np.uint8)
    if colors.dtype.kind == "f":
        colors = np.nan_to_num(colors, posinf=0, neginf=0)
        colors = np.rint(colors * 255 if colors.max(initial=0) < 1.5 else colors)
    colors = colors // 2 ** ((bit_depth or infer_color_bit_depth(colors.max(initial=0))) - 8)
    return np.ascontiguousarray(colors.clip(0, 255), np.uint8)
