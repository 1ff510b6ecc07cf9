"""Writing of new point files."""

from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from caps_plugins.atomic_write import write_atomically
from caps_plugins.io.points.text.column_names import COLOR, POSITION


def write_ply(
    path: str | Path, pos: ArrayLike, colors: ArrayLike | None = None, *, overwrite: bool = True
) -> None:
    """Atomically write a binary PLY file. float64 coordinates keep their precision.

    Args:
        path: The output file.
        pos: `[P, 3]` coordinates.
        colors: `[P, 3]` integers from 0 to 255.
        overwrite: Replace an existing file, as `np.save` does. Otherwise raise FileExistsError.
    """
    pos = np.asarray(pos)
    if pos.ndim != 2 or pos.shape[1] != 3:
        raise ValueError(f"pos must have shape [P, 3], got {list(pos.shape)}.")
    types = ("float", "<f4") if np.can_cast(pos.dtype, np.float32) else ("double", "<f8")
    fields = [(name, *types, column) for name, column in zip(POSITION, pos.T, strict=True)]
    if colors is not None:
        colors = np.asarray(colors)
        if colors.shape != pos.shape:
            raise ValueError(f"colors must have shape {list(pos.shape)}, got {list(colors.shape)}.")
        if colors.dtype.kind not in "iu" or not np.array_equal(colors, colors.astype(np.uint8)):
            raise ValueError(
                f"colors must be integers from 0 to 255, got others, as {colors.dtype}."
            )
        fields += [
            (name, "uchar", "u1", column) for name, column in zip(COLOR, colors.T, strict=True)
        ]

    rows = np.empty(len(pos), [(name, dtype) for name, _, dtype, _ in fields])
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(pos)}"]
    for name, type_name, _, column in fields:
        rows[name] = column
        header.append(f"property {type_name} {name}")
    with write_atomically(Path(path), overwrite=overwrite) as output, output.open("wb") as file:
        file.write("\n".join([*header, "end_header", ""]).encode())
        file.write(rows.data)
