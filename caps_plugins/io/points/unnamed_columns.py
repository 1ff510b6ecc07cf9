"""The layouts that are accepted for a table without column names."""

import numpy as np

from caps_plugins.io.points.cloud import RawCloud
from caps_plugins.io.points.errors import COLUMNS_HINT, FormatError
from caps_plugins.io.points.text.column_names import COLOR, POSITION, parse_columns_option

_SAMPLE_ROWS = 2000


def convert_table(table: np.ndarray, columns: str | None) -> RawCloud:
    """Convert a `[P, 3 or more]` table whose first columns are named by `columns`, if not None."""
    width = table.shape[1]
    names = parse_columns_option(columns, width) if columns else infer_column_names(table)
    return RawCloud.from_fields(dict(zip(complete_names(names, width), table.T, strict=True)))


def complete_names(names: list[str], width: int) -> list[str]:
    """Return `width` unique names, with `column_N` (1-based) for an empty or repeated one."""
    unique: dict[str, None] = {}
    for number, name in enumerate([*names, *[""] * width][:width], 1):
        unique[name if name and name not in unique else f"column_{number}"] = None
    return list(unique)


def infer_column_names(table: np.ndarray, *, is_leica: bool = False) -> list[str]:
    """Name the leading columns of `table`, or raise FormatError unless x, y and z are certain.

    They are certain if no later column can be a coordinate: each is part of a unit normal or a
    color, or contains integers while the first three do not. Normals are never named.

    Args:
        table: `[P, 3 or more]`.
        is_leica: The table is a PTS scan, whose format defines the fourth column as intensity.
    """
    width = table.shape[1]
    if width == 3:
        if _is_row_index(table):
            raise FormatError(f"its first column looks like a row index, not x. {COLUMNS_HINT}")
        return [*POSITION]
    sample = table[np.isfinite(table[:, :3]).all(axis=1)]
    sample = np.nan_to_num(sample[:: len(sample) // _SAMPLE_ROWS + 1].astype(np.float64))
    is_integer = (sample == np.rint(sample)).all(axis=0)
    is_increasing = len(sample) > 3 and (np.diff(sample[:, 0]) > 0).all()
    may_be_index = is_increasing or (is_integer[0] and not is_integer[1:3].any())
    may_be_metadata = is_increasing or is_integer[0] or _has_unit_length(sample[:, :3])
    is_real_valued = not is_integer[:3].any()
    names = [*POSITION]
    if is_leica and width in (4, 7) and not may_be_index:
        names.append("intensity")
    while (start := len(names)) < width:
        triple = sample[:, start : start + 3]
        is_triple = triple.shape[1] == 3 and (is_real_valued or not is_increasing)
        is_color = is_triple and (width - start) % 3 == 0 and triple.min(initial=0) >= 0
        if is_triple and _has_unit_length(triple):
            names += [""] * 3
        elif is_color and is_integer[start : start + 3].all() and triple.max(initial=0) <= 255:
            names += COLOR if start + 3 == width and triple.max(initial=0) > 1 else [""] * 3
        elif is_color and triple.max(initial=0) <= 1 and not may_be_metadata:
            names += [""] * 3
        elif is_real_valued and is_integer[start] and not is_increasing:
            names.append("")
        else:
            raise FormatError(
                f"it is ambiguous which of its {width} unnamed columns are x, y and z. "
                + COLUMNS_HINT
            )
    return names


def _is_row_index(table: np.ndarray) -> bool:
    """Return whether the first column counts up from 0 or 1 beside real-valued columns."""
    first, others = table[:_SAMPLE_ROWS, 0], table[:_SAMPLE_ROWS, 1:]
    is_counter = len(first) > 8 and first[0] in (0, 1) and (first[1:] > first[:-1]).all()
    return bool(
        is_counter and (first == np.rint(first)).all() and (others != np.rint(others)).any()
    )


def _has_unit_length(vectors: np.ndarray) -> bool:
    lengths = np.linalg.norm(vectors, axis=1)
    return bool(lengths.any() and (np.abs(lengths[lengths > 0] - 1) < 0.02).mean() > 0.95)
