"""The HDF5 shards of ModelNet and ShapeNetPart, and the text files beside them."""

import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

from caps_plugins.io.optional_dependency import import_optional_package


class Shard(NamedTuple):
    """The labeled point clouds of one HDF5 file.

    Attributes:
        clouds: `[P, C]` float32 arrays. The columns are x, y, z, any normal, and any part ID.
        labels: `[len(clouds)]` int64 class IDs.
    """

    clouds: list[np.ndarray]
    labels: np.ndarray


def read_names(path: str | Path) -> list[str]:
    """Read the UTF-8 file `path`, one name per line, skipping blank lines and # or // comments."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} must be UTF-8 text ({error}). Save it as UTF-8.") from error
    names = (line.strip() for line in text.splitlines())
    return [name for name in names if name and not name.startswith(("#", "//"))]


def read_shard(path: str | Path, *, normals: bool = False, parts: bool = False) -> Shard:
    """Read the `data` and `label` arrays of an HDF5 shard. Drop non-finite points with a warning.

    Args:
        path: The HDF5 file, whose `data` has shape `[clouds, P, 3]`.
        normals: Append the three columns of `normal` to each cloud.
        parts: Append the part IDs in `pid` to each cloud.
    """
    h5py = import_optional_package("h5py", path)
    keys = ["label", "data"] + ["normal"] * normals + ["pid"] * parts
    try:
        with h5py.File(path, "r") as file:
            if missing := [key for key in keys if key not in file]:
                hint = " Set normals=False." if missing == ["normal"] else ""
                raise ValueError(f"{path} must contain {keys}, got {sorted(file)}.{hint}")
            labels, *columns = (file[key][()] for key in keys)
    except OSError as error:
        raise ValueError(f"{path} is not a readable HDF5 file ({error}). Copy it again.") from error

    shapes = [list(array.shape) for array in columns[: 1 + normals]]
    if any(len(shape) != 3 or shape != [labels.size, shapes[0][1], 3] for shape in shapes):
        raise ValueError(
            f"{path} must contain [clouds, points, 3] for {labels.size} labels, got {shapes[-1]}."
        )
    if parts:
        if list(columns[-1].shape) != shapes[0][:2]:
            raise ValueError(
                f"{path} must contain a pid for each point, {shapes[0][:2]}, got"
                f" {list(columns[-1].shape)}."
            )
        columns[-1] = columns[-1][..., None]
    if not np.array_equal(labels, np.round(labels)):
        raise ValueError(f"{path} must contain integer labels, got fractions or NaN.")
    points = np.concatenate(columns, axis=2, dtype=np.float32)
    finite = np.asarray(np.isfinite(points).all(axis=2))
    if not finite.any(axis=1).all():
        empty = int(finite.any(axis=1).argmin())
        raise ValueError(f"Cloud {empty} of {path} is empty: it has no finite point. Remove it.")
    if not finite.all():
        warnings.warn(
            f"{path}: dropped {(~finite).sum()} points that are not finite.", stacklevel=2
        )
    clouds = [
        cloud if mask.all() else cloud[mask] for cloud, mask in zip(points, finite, strict=True)
    ]
    return Shard(clouds, labels.reshape(-1).astype(np.int64))
