"""Scans and meshes in one directory per class."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from caps_plugins.data.cloud_dataset import CloudDataset, Clouds
from caps_plugins.data.file_dataset import FileDataset
from caps_plugins.data.file_discovery import ClassFile, find_class_files, find_data_directory
from caps_plugins.io import POINT_SUFFIXES

_MAX_MATRIX_BYTES = 1024


class PointFolder(CloudDataset, FileDataset):
    """Point files and meshes in `<class>/`, `<class>/<split>/` or `<split>/<class>/`.

    The test split is the `test` directory, else `val`, else about a fifth of each class, selected
    by content. The validation split is `val` if `test` also exists, else part of the training data.
    Copies of a shape, and files in one subdirectory of a class, are never in different splits.

    Args:
        root: The data set's directory.
        split: `"train"`, `"val"` or `"test"`.
        columns: The column names of headerless tables, such as `"x y z nx ny nz"`.
        dataset_meta: The `metainfo` of a run's training set. Files keep their split from that run,
            and without a test directory `"test"` is every file that the run has not used.
        **options: `points`, `normals`, `up` (default z), `val_fraction` and `transform`, passed to
            `CloudDataset`.
    """

    min_val_count = 0  # A class of a few files needs all of them for training.
    splits_by_name_without_record = True

    def __init__(
        self,
        root: str | Path | None = None,
        split: str = "train",
        *,
        columns: str | None = None,
        dataset_meta: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self.root, _ = find_data_directory(root, {"*": ""}, "a subdirectory of files per class")
        self.columns, self.dataset_meta = columns, dataset_meta
        super().__init__(split, **options)

    def read_clouds(self, train: bool) -> Clouds:
        if not (files := find_class_files(self.root, _is_point_file)):
            raise FileNotFoundError(
                f"{self.root} must contain a subdirectory of point files"
                f" ({', '.join(POINT_SUFFIXES)}) for each class, got none."
            )
        self._tables_by_path: dict[Path, np.ndarray] = {}
        classes, labels = self.select_files(files, sorted({f.class_name for f in files}), train)
        tables = [self._tables_by_path[file.path] for file in self.files]
        del self._tables_by_path
        return classes, labels, tables

    def read_fingerprints(self, files: list[ClassFile]) -> np.ndarray:
        paths = [file.path for file in files]
        tables, fingerprints = self.read_files(paths)
        self._tables_by_path.update(zip(paths, tables, strict=True))
        return fingerprints


def _is_point_file(path: Path) -> bool:
    return path.suffix.lower() in POINT_SUFFIXES and not _is_camera_matrix(path)


def _is_camera_matrix(path: Path) -> bool:
    """Return whether a generic table is a 4 x 4 or 3 x 4 pose, a rotation or camera intrinsics."""
    suffix = path.suffix.lower()
    try:
        if suffix not in (".csv", ".npy", ".txt") or path.stat().st_size > _MAX_MATRIX_BYTES:
            return False
        if suffix == ".npy":
            values = np.array(np.load(path, mmap_mode="r"), np.float64)
        else:
            lines = path.read_text("utf-8-sig").translate(str.maketrans(",;[]", "    ")).split("\n")
            rows = [fields for line in lines if (fields := line.partition("#")[0].split())]
            values = np.array(rows, np.float64)
    except (OSError, ValueError, TypeError, EOFError):  # The point reader reports the cause.
        return False
    if values.shape not in ((4, 4), (3, 4), (3, 3), (1, 16), (1, 12), (16, 1), (16,), (12,)):
        return False
    matrix = values.reshape(4 if values.size == 16 else 3, -1)
    if len(matrix) == 4:
        return any(np.allclose(edge, [0, 0, 0, 1]) for edge in (matrix[3], matrix[:, 3]))
    linear = matrix[:, :3]
    is_intrinsic = np.allclose(linear[2], [0, 0, 1]) and linear[1, 0] == 0
    return bool(is_intrinsic or np.allclose(linear @ linear.T, np.eye(3), atol=1e-2))
