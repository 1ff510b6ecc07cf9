"""NPY and NPZ, never with pickle, and KITTI's headerless float32 rows."""

import math
import shutil
import zipfile
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from caps_plugins.io.points.cloud import RawCloud, split_records
from caps_plugins.io.points.errors import MAX_BYTES, FormatError, check_count, check_size
from caps_plugins.io.points.text.column_names import (
    find_columns,
    has_position,
    parse_columns_option,
)
from caps_plugins.io.points.unnamed_columns import convert_table

_KEYS = {
    "pos": ("pos", "points", "xyz", "vertices", "verts", "positions", "coord", "coords", "pc"),
    "normals": ("normals", "normal", "vertex_normals"),
    "colors": ("colors", "colours", "color", "rgb", "vertex_colors"),
    "faces": ("faces", "face", "triangles"),
}
_MAX_DEFLATE_RATIO = 1032
_MAX_WIDTH = 64
_WIDTH_HINT = 'Pass --columns (columns=) with one name per value of a row, such as "x y z".'


def read_npy(path: Path, columns: str | None, include_fields: bool) -> RawCloud:
    """Read a structured array, or a table whose first columns are named by `columns`."""
    del include_fields  # The fields are views, which cost nothing.
    with path.open("rb") as file:
        array = _read_array(file, path.stat().st_size)
        if file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX:
            raise FormatError("it contains several arrays. Save one cloud per file.")
    return _convert_array(array, columns)


def read_npz(path: Path, columns: str | None, include_fields: bool) -> RawCloud:
    """Read arrays with conventional names, or one array of any name, from an NPZ archive."""
    if not zipfile.is_zipfile(path):
        raise FormatError("it is truncated or not an NPZ file.")
    with zipfile.ZipFile(path) as archive:
        members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}

        def load_array(name: str) -> np.ndarray:
            size = min(members[name].file_size, _MAX_DEFLATE_RATIO * path.stat().st_size, MAX_BYTES)
            with archive.open(members[name]) as file:
                return _read_array(file, size)

        names, by_lowercase = list(members), {name.lower(): name for name in members}
        keys = {
            role: next(filter(None, map(by_lowercase.get, _KEYS[role])), None) for role in _KEYS
        }
        if pos_key := keys.pop("pos") or (names[0] if len(names) == 1 else None):
            cloud = _convert_array(load_array(pos_key), columns)
        elif has_position(names):
            fields = {names[i]: load_array(names[i]).ravel() for i in find_columns(names).values()}
            if len({len(array) for array in fields.values()}) > 1:
                raise FormatError(f"its arrays {list(fields)} differ in length.")
            cloud = RawCloud.from_fields(fields)
        else:
            raise FormatError(f"expected an array named points, pos or xyz, got {names[:12]}.")
        for role, name in keys.items():
            if name and name != pos_key:
                setattr(cloud, role, _check_attribute(role, load_array(name), len(cloud.pos)))
        for name in names if include_fields else ():
            if name not in (pos_key, keys["faces"]) and members[name].filename.endswith(".npy"):
                with archive.open(members[name]) as file:
                    shape, dtype = _read_array_header(file)
                if shape[:1] == (len(cloud.pos),) and not dtype.hasobject:
                    array = load_array(name)
                    cloud.fields[name] = array[:, 0] if shape[1:] == (1,) else array
    return cloud


def read_kitti(path: Path, columns: str | None, include_fields: bool) -> RawCloud:
    """Read float32 rows named by `columns`, or KITTI's 4 values (5 in nuScenes' `.pcd.bin`)."""
    del include_fields
    is_nuscenes = path.name.lower().endswith(".pcd.bin")
    names = columns or "x y z intensity" + " ring" * is_nuscenes
    width, size = len(parse_columns_option(names)), path.stat().st_size
    if size % (4 * width):
        raise FormatError(
            f"its {size:,} bytes are not rows of {width} float32 values, so it is truncated or "
            f"has another layout. {_WIDTH_HINT}"
        )
    check_count(size // (4 * width))
    values = np.fromfile(path, "<f4")
    _check_row_width(values[:8400], width)
    table = values.reshape(-1, width)
    if not columns and not _has_intensity(table):
        raise FormatError(f"the fourth value of its rows is not an intensity. {_WIDTH_HINT}")
    return convert_table(table, names)


def copy_npy(source: Path, destination: Path, records: np.ndarray) -> None:
    """Copy an NPY file, appending `records` as fields of a structured array or as columns."""
    array, fields = np.load(source, mmap_mode="r"), split_records(records)
    if array.dtype.names:
        fields = split_records(array) | {n: v.reshape(array.shape) for n, v in fields.items()}
        dtype = [
            (name, values.dtype, values.shape[array.ndim :]) for name, values in fields.items()
        ]
        output = npy.open_memmap(destination, "w+", np.dtype(dtype), array.shape)
        for name, values in fields.items():
            output[name] = values
    else:
        is_exact = all(np.array_equal(v.astype(array.dtype), v, True) for v in fields.values())
        width = array.shape[-1]
        shape = (*array.shape[:-1], width + len(fields))
        output = npy.open_memmap(destination, "w+", array.dtype if is_exact else np.float64, shape)
        output[..., :width] = array
        for index, values in enumerate(fields.values(), width):
            output[..., index] = values
    output.flush()


def copy_npz(source: Path, destination: Path, records: np.ndarray) -> None:
    """Copy an NPZ archive, adding each field of `records` as an array."""
    shutil.copyfile(source, destination)
    with zipfile.ZipFile(destination, "a", zipfile.ZIP_DEFLATED) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist()]
        if len(names) == 1 and names[0].lower() not in _KEYS["pos"]:
            raise FormatError(f"its array must be named points to add others, got {names[0]!r}.")
        for name, values in split_records(records).items():
            if name in names:
                raise FormatError(f"it already has an array named {name!r}.")
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                npy.write_array(file, values)


def _check_attribute(role: str, array: np.ndarray, point_count: int) -> np.ndarray:
    """Validate and return the normals, colors (without alpha) or faces of an archive."""
    array = array[:, :3] if role == "colors" and array.ndim == 2 else array
    rows, kinds = (array.shape[:1], "iu") if role == "faces" else ((point_count,), "fiu")
    if array.shape != (*rows, 3) or array.dtype.kind not in kinds:
        expected = "[faces, 3] integers" if role == "faces" else f"[{point_count}, 3] numbers"
        raise FormatError(f"its {role} must be {expected}, got {list(array.shape)} {array.dtype}.")
    return array


def _has_intensity(table: np.ndarray) -> bool:
    """Return whether column 4 is non-negative and has a range that the coordinates do not share.

    In rows of another width, it would be a mixture of the coordinates.
    """
    sample = np.nan_to_num(table[:: len(table) // 10_000 + 1])
    pos, intensity = sample[:, :3], sample[:, 3]
    is_distinct = pos.min() < 0 or not 0.1 < pos.max() / intensity.max() < 10
    return bool(intensity.min() >= 0 and (is_distinct or np.ptp(intensity) == 0))


def _check_row_width(values: np.ndarray, width: int) -> None:
    """Raise FormatError if `values` are implausible as float32, or have another period."""
    octets, magnitudes = values.view(np.uint8), np.abs(values[np.isfinite(values)])
    is_text = ((octets >= 9) & (octets < 127)).all() and (octets == 10).any()
    extreme_mask = (magnitudes > 1e12) | ((magnitudes > 0) & (magnitudes < 1e-30))
    if is_text or extreme_mask.sum() > 0.05 * len(values):
        raise FormatError("its bytes are not float32 coordinates, so it is not a KITTI scan.")
    # Column means differ only if the values are split into rows of the correct width.
    values = np.arcsinh(np.nan_to_num(values[: len(values) // 840 * 840], posinf=0, neginf=0))
    if len(values):
        variances = {n: values.reshape(-1, n).mean(axis=0).var() for n in (3, 4, 5, 6, 7, 8)}
        best = max(variances, key=variances.__getitem__)
        if width in variances and variances[best] - variances[width] > 0.1 * values.var() > 0:
            raise FormatError(f"its values repeat in rows of {best}, not {width}. {_WIDTH_HINT}")


def _read_array_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    if file.read(len(npy.MAGIC_PREFIX)) != npy.MAGIC_PREFIX:
        raise FormatError("it is not in NumPy's format. Check its suffix.")
    is_version_1 = file.read(2)[:1] == b"\x01"
    shape, _, dtype = (npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0)(
        file
    )
    return shape, dtype


def _read_array(file: IO[bytes], size: int) -> np.ndarray:
    shape, dtype = _read_array_header(file)
    if dtype.hasobject:
        raise FormatError("it contains pickled objects, which can run code. Save a numeric array.")
    row_count = max(shape, default=1) if all(shape) else 0
    row_bytes = math.prod(shape) // max(row_count, 1) * dtype.itemsize
    check_size(row_count, row_bytes, size - file.tell(), "rows")
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def _convert_array(array: np.ndarray, columns: str | None) -> RawCloud:
    if array.dtype.names:
        return RawCloud.from_fields(split_records(array.ravel()))
    if array.dtype.kind not in "fiu":
        raise FormatError(f"expected real numbers, got {array.dtype}.")
    table = array[0] if array.ndim == 3 and len(array) == 1 else array
    if table.ndim != 2 or not 3 <= table.shape[1] <= _MAX_WIDTH:
        is_transposed = table.ndim == 2 and 3 <= len(table) <= _MAX_WIDTH
        hint = "Transpose it." if is_transposed else "Save one cloud per file."
        raise FormatError(
            f"expected shape [points, 3 to {_MAX_WIDTH}], got {list(array.shape)}. {hint}"
        )
    return convert_table(table, columns)
