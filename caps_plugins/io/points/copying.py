"""Copies of point files with additional per-point fields."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np

from caps_plugins.atomic_write import write_atomically
from caps_plugins.io.points.errors import FormatError
from caps_plugins.io.points.formats.arrays import copy_npy, copy_npz
from caps_plugins.io.points.formats.las import copy_las, read_las_schema
from caps_plugins.io.points.formats.pcd import copy_pcd
from caps_plugins.io.points.formats.ply import copy_ply
from caps_plugins.io.points.reading import (
    LAS_SUFFIXES,
    TEXT_SUFFIXES,
    read_raw_cloud,
    translate_errors,
)
from caps_plugins.io.points.text.copying import copy_text

_COPIERS = {
    **dict.fromkeys(LAS_SUFFIXES, copy_las),
    ".npy": copy_npy,
    ".npz": copy_npz,
    ".pcd": copy_pcd,
    ".ply": copy_ply,
}
COPY_SUFFIXES = tuple(sorted({*_COPIERS, *TEXT_SUFFIXES}))


def copy_with_fields(
    source: str | Path,
    destination: str | Path,
    fields: Mapping[str, np.ndarray],
    *,
    columns: str | None = None,
    overwrite: bool = False,
) -> None:
    """Atomically copy a point file in its own format, with additional per-point fields.

    Every row (invalid ones included), field, face and coordinate reference is preserved. LAS and
    LAZ files are streamed, and get the fields as extra dimensions.

    Args:
        source: A file whose suffix is in `COPY_SUFFIXES`. It is never modified.
        destination: Another file with the same suffix.
        fields: `[rows]` numeric arrays by new name, with one value per row of the file. See
            `PointCloud.expand_to_file_rows`.
        columns: The names of the first columns of a headerless table, as in `read_points`.
        overwrite: Replace an existing `destination`. Otherwise it raises FileExistsError.
    """
    source, destination = Path(source), Path(destination)
    suffix = source.suffix.lower()
    if suffix not in COPY_SUFFIXES:
        raise ValueError(f"{source}: fields can be added only to {' '.join(COPY_SUFFIXES)} files.")
    if destination.suffix.lower() != suffix:
        raise ValueError(f"destination must have the suffix {suffix}, got {destination}.")
    if destination.exists() and destination.samefile(source):
        raise ValueError(f"{destination} is the input file. Pass another output path.")
    records = _pack_records(fields)
    with write_atomically(destination, overwrite=overwrite) as path, translate_errors(source):
        row_count, names = _read_schema(source, columns)
        if row_count != len(records):
            raise FormatError(f"fields must have its {row_count:,} rows, got {len(records):,}.")
        if duplicates := {name.lower() for name in names} & {name.lower() for name in fields}:
            raise FormatError(f"it already has a field named {min(duplicates)!r}.")
        _COPIERS.get(suffix, partial(copy_text, columns=columns))(source, path, records)


def _read_schema(path: Path, columns: str | None) -> tuple[int, list[str]]:
    """Validate `path`, and return its row count and field names."""
    if path.suffix.lower() in LAS_SUFFIXES:
        return read_las_schema(path)
    raw = read_raw_cloud(path, columns, include_fields=True)
    return len(raw.pos), list(raw.fields)


def _pack_records(fields: Mapping[str, np.ndarray]) -> np.ndarray:
    """Pack `fields` as a little-endian structured array of dtypes that every format supports."""
    shapes = {name: list(values.shape) for name, values in fields.items()}
    if len({values.shape for values in fields.values()}) != 1 or any(
        v.ndim != 1 for v in fields.values()
    ):
        raise ValueError(f"fields must be one or more arrays of shape [rows], got {shapes}.")
    dtypes = []
    for name, values in fields.items():
        if not re.fullmatch(r"[A-Za-z]\w{0,30}", name, re.ASCII) or values.dtype.kind not in "biuf":
            raise ValueError(
                "a field must be numeric and named by an ASCII identifier of at most 31 "
                f"characters, got {name!r} of dtype {values.dtype}."
            )
        code = {"b1": "u1", "f2": "f4"}.get(values.dtype.str[1:], values.dtype.str[1:])
        if code in ("i8", "u8") and np.array_equal(values.astype(np.int32), values):
            code = "i4"  # Standard PLY has no 64-bit integers.
        dtypes.append((name, f"<{code}"))
    return np.asarray(np.rec.fromarrays(list(fields.values()), dtype=dtypes))
