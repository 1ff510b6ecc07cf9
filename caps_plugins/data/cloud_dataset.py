"""The base class of point cloud data sets, which keep their clouds in memory with z up."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any

import numpy as np

from caps_plugins.data.base import LabelledDataset
from caps_plugins.data.cache import read_cached
from caps_plugins.data.clouds import (
    check_read_options,
    convert_table_to_data,
    read_cloud,
    rotate_to_z_up,
    warn_dropped_points,
)
from caps_plugins.data.file_discovery import is_ignored
from caps_plugins.io import read_names

if TYPE_CHECKING:
    from torch_geometric.data import Data

# The class names, each cloud's label, and each cloud's table on the files' axes.
Clouds = tuple[list[str], np.ndarray, list[np.ndarray]]


class CloudDataset(LabelledDataset):
    """A data set of `(Data, class index)` pairs, with centered float32 `pos`, `[P, 3]`, z up.

    Args:
        split: `"train"`, `"val"` or `"test"`.
        points: The number of points sampled from a mesh, and the maximum number for a scan.
        normals: Return each cloud's normals as `x`, `[P, 3]`.
        up: The files' up axis. The default is that of the published data set.
        **options: `val_fraction` and `transform`, passed to `LabelledDataset`.
    """

    tables: dict[int, np.ndarray]
    # Arguments of `load_cloud` that subclasses set.
    columns: str | None = None
    mirror = False

    def __init__(
        self,
        split: str = "train",
        *,
        points: int = 2048,
        normals: bool = False,
        up: str | None = None,
        **options: Any,
    ) -> None:
        check_read_options(points, up, None)
        self.points, self.normals, self.up = points, normals, up
        super().__init__(split, **options)
        self.tables = {index: self.tables[index] for index in self.indices.tolist()}

    def read_files(self, paths: Sequence[Path]) -> tuple[list[np.ndarray], np.ndarray]:
        """Return each point file's table, and the content fingerprints, `[len(paths), D]`."""
        reader = partial(read_cloud, points=self.points, normals=self.normals, columns=self.columns)
        results = read_cached(reader, [(path,) for path in paths])
        if affected := [path for path, result in zip(paths, results, strict=True) if result[2]]:
            others = f" and {len(affected) - 1} more files" if len(affected) > 1 else ""
            warn_dropped_points(f"{affected[0]}{others}", sum(int(result[2]) for result in results))
        return [result[0] for result in results], np.array([result[1] for result in results])

    @abstractmethod
    def read_clouds(self, train: bool) -> Clouds:
        """Read the training or the test data."""

    def get_up_axis(self, clouds: Clouds) -> str:
        """Return the up axis of the files that `clouds` were read from."""
        return self.up or "z"

    def load(self, train: bool) -> tuple[list[str], np.ndarray]:
        classes, labels, tables = clouds = self.read_clouds(train)
        self.up = up = self.get_up_axis(clouds)
        self.tables = {
            index: rotate_to_z_up(table, up, self.mirror) for index, table in enumerate(tables)
        }
        return classes, labels

    def sample(self, index: int) -> Data:
        return convert_table_to_data(self.tables[index])

    @property
    def read_options(self) -> dict[str, Any]:
        """The arguments with which `load_cloud` reads a file as this data set does."""
        return {
            "points": self.points,
            "normals": self.normals,
            "up": self.up,
            "mirror": self.mirror,
            "limit": self.points,
            "columns": self.columns,
        }

    @property
    def metainfo(self) -> dict[str, Any]:
        return {**super().metainfo, "reading": self.read_options}


def find_shards(list_path: Path, split: str) -> list[Path]:
    """Return the HDF5 shards in `list_path`, or if it is missing, its siblings named `split`."""
    directory = list_path.parent
    if list_path.is_file():
        # The public lists contain paths from their authors' checkouts, with either separator.
        paths = [directory / PureWindowsPath(line).name for line in read_names(list_path)]
        if not paths:
            raise ValueError(f"{list_path} is empty. It must have one shard per line.")
    else:
        paths = sorted(p for p in directory.glob(f"*{split}*.h5") if not is_ignored(p.name))
    if missing := [path for path in paths if not path.is_file()]:
        raise FileNotFoundError(
            f"{list_path} lists {missing[0].name!r}, which is not in {directory}. It must have one"
            " shard per line."
        )
    if len(set(paths)) < len(paths):  # Its clouds would be in both train and val.
        raise ValueError(f"{list_path} must list each shard once, got a duplicate.")
    if not paths:
        raise FileNotFoundError(f"{directory} has no {split} shard, such as ply_data_{split}0.h5.")
    return paths
