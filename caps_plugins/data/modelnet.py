"""ModelNet10 and ModelNet40."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unicodedata import normalize

import numpy as np

from caps_plugins.data.cloud_dataset import CloudDataset, Clouds, find_shards
from caps_plugins.data.clouds import build_table
from caps_plugins.data.file_discovery import (
    ClassFile,
    find_class_files,
    find_data_directory,
    get_labels,
)
from caps_plugins.io import read_names, read_shard

if TYPE_CHECKING:
    from torch_geometric.data import Data

_SHARDS, _TEXT, _MESHES = "*.h5", "modelnet*_shape_names.txt", "*/t*/*.off"


class ModelNet(CloudDataset):
    """ModelNet as HDF5 shards, resampled text with normals, or directories of meshes.

    Copies differ in their axes, which are measured from the classes `table` and `chair`.

    Args:
        root: The data set's directory, or its parent.
        split: `"train"`, `"val"` or `"test"`.
        name: `"modelnet10"` or `"modelnet40"`, if `root` contains both, as the text archive does.
        **options: `points`, `normals`, `up`, `val_fraction` and `transform`, passed to
            `CloudDataset`. `points` does not apply to shards, which keep every point.
    """

    def __init__(
        self,
        root: str | Path | None = None,
        split: str = "train",
        *,
        name: str = "modelnet",
        **options: Any,
    ) -> None:
        self.root, self.layout = find_data_directory(
            root,
            {_SHARDS: f"{name}*", _TEXT: "modelnet*", _MESHES: f"{name}*"},
            "ModelNet's HDF5 shards, its resampled text, or <class>/train/<mesh>.off",
        )
        self.name = name
        super().__init__(split, **options)

    def read_clouds(self, train: bool) -> Clouds:
        split = "train" if train else "test"
        if self.layout == _SHARDS:
            classes, labels, tables = _read_shards(self.root, split, self.normals)
            return classes, labels, [build_table(table[:, :3], table[:, 3:]) for table in tables]
        if self.layout == _TEXT:
            classes, files = _list_text_files(self.root, self.name, split)
            self.columns = "x y z nx ny nz" if self.normals else None
        else:
            meshes = find_class_files(self.root, lambda path: path.suffix.lower() == ".off")
            classes = sorted({file.class_name for file in meshes})
            files = [file for file in meshes if file.split == split]
        tables, _ = self.read_files([file.path for file in files])
        return classes, get_labels(files, classes), tables

    def get_up_axis(self, clouds: Clouds) -> str:
        # Most of a table's area is its top: the skewness is -1.8 on the up axis, and 0 on others.
        axes = ["xyz"[axis] for axis in np.flatnonzero(_compute_skewness(clouds, "table") < -0.5)]
        measured = axes[0] if len(axes) == 1 else None
        if measured and self.up not in (None, measured):  # A model trained on another layout.
            raise ValueError(
                f"The {self.split} data set has up={self.up!r}, but the tables in {self.root}"
                f" have the up axis {measured}. Set {self.split}_dataloader.dataset.up=None."
            )
        is_public = self.layout == _TEXT or "ply_hdf5_2048" in self.root.name
        up = measured or self.up or ("y" if is_public else "z")
        if not (measured or self.up or is_public or self.layout == _MESHES):
            warnings.warn(
                f"{self.root} has no upright tables to measure its up axis, so z is used. Set `up`"
                " on each data set.",
                stacklevel=2,
            )
        if up == "y":
            # Chairs must have the orientation of the meshes, whose skewness on y is -0.35.
            depth = _compute_skewness(clouds, "chair")[2]
            self.mirror = bool(depth < 0) if abs(depth) > 0.1 else is_public
        return up

    def sample(self, index: int) -> Data:
        cloud = super().sample(index)
        if self.layout == _SHARDS:
            cloud._shuffled = True  # See `SubsamplePoints`.
        return cloud


class ModelNetH5(ModelNet):
    """ModelNet's HDF5 shards as stored, neither centered nor rotated. Prefer `ModelNet`.

    Args:
        root: The directory of the shards, or its parent.
        split: `"train"`, `"val"` or `"test"`.
        name: `"modelnet10"` or `"modelnet40"`, if `root` contains both.
        **options: `normals`, `up`, `val_fraction` and `transform`, passed to `CloudDataset`.
    """

    def read_clouds(self, train: bool) -> Clouds:
        if self.layout != _SHARDS:
            raise ValueError(
                f"ModelNetH5 reads HDF5 shards, on their own axes, but {self.root} has none. If"
                f" the model's shards were z up, set {self.split}_dataloader.dataset.type=ModelNet."
            )
        return _read_shards(self.root, "train" if train else "test", self.normals)

    def get_up_axis(self, clouds: Clouds) -> str:
        return self.up or "z"


def _compute_skewness(clouds: Clouds, class_name: str) -> np.ndarray:
    """Return the median skewness, `[3]`, of a class's clouds, or zeros if it has none."""
    classes, labels, tables = clouds
    members = [
        t[:, :3] for t, label in zip(tables, labels, strict=True) if classes[label] == class_name
    ]
    scores = (pos / (pos.std(axis=0, dtype=np.float64) + 1e-30) for pos in members)
    return np.median([(z * z * z).mean(axis=0) for z in scores] or np.zeros((1, 3)), axis=0)


def _list_text_files(directory: Path, name: str, split: str) -> tuple[list[str], list[ClassFile]]:
    """Return the classes and files of a list whose line `bed_0001` is `bed/bed_0001.txt`."""
    if not (matches := sorted(directory.glob(f"{name[:10].lower()}*_shape_names.txt"))):
        raise FileNotFoundError(
            f"{directory} has no {name}_shape_names.txt. Unpack the archive again."
        )
    names_path = matches[-1]  # All 40 classes, unless the name asks for 10.
    list_path = names_path.with_name(names_path.name.replace("shape_names", split))
    classes, shapes = _read_classes(names_path), read_names(list_path)
    names = [normalize("NFC", shape).rpartition("_")[0] for shape in shapes]
    if invalid := [
        s for s, class_name in zip(shapes, names, strict=True) if class_name not in classes
    ]:
        raise ValueError(
            f"{list_path} lists {invalid[0]!r}, whose class is not in {names_path.name}. It needs"
            " one name per line, such as chair_0001."
        )
    if len(set(shapes)) < len(shapes):
        raise ValueError(f"{list_path} must list each shape once, got a duplicate.")
    if split == "train" and (unused := sorted(set(classes) - set(names))):
        raise ValueError(
            f"{names_path} names {unused[0]!r}, of which {list_path.name} lists no shape. It must"
            " have one name per line and no title."
        )
    return classes, [
        ClassFile(directory / class_name / f"{shape}.txt", class_name, split)
        for shape, class_name in zip(shapes, names, strict=True)
    ]


def _read_classes(path: Path) -> list[str]:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing. Write one class name per line.")
    classes = [normalize("NFC", name) for name in read_names(path)]
    if not classes:
        raise ValueError(f"{path} is empty. It must have one class name per line.")
    if len(set(classes)) < len(classes):
        raise ValueError(f"{path} must name each class once, got a duplicate.")
    return classes


def _read_shards(directory: Path, split: str, normals: bool) -> Clouds:
    names_path = directory / "shape_names.txt"
    classes = _read_classes(names_path)
    tables, shard_labels = [], []
    for path in find_shards(directory / f"{split}_files.txt", split):
        shard = read_shard(path, normals=normals)
        if invalid := [label for label in shard.labels if not 0 <= label < len(classes)]:
            raise ValueError(
                f"{path} has the label {invalid[0]}, but {names_path} names classes 0 to"
                f" {len(classes) - 1}. It needs one name per line."
            )
        tables += shard.clouds
        shard_labels.append(shard.labels)
    labels = np.concatenate(shard_labels)
    if (class_count := labels.max(initial=-1) + 1) != len(classes):  # A title shifts every name.
        if split == "train" or not any(directory.glob("*train*.h5")):
            raise ValueError(
                f"{names_path} has {len(classes)} lines, but the {split} labels have {class_count}"
                " classes. It must have one name per line and no title."
            )
        _read_shards(directory, "train", normals=False)  # Raises unless the names match its labels.
    return classes, labels, tables
