"""ShapeNetPart and ShapeNet Core13. Both are y up."""

import json
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from caps_plugins.data.cache import read_cached
from caps_plugins.data.cloud_dataset import CloudDataset, Clouds, find_shards
from caps_plugins.data.clouds import build_table, warn_dropped_points
from caps_plugins.data.file_discovery import find_data_directory
from caps_plugins.data.splits import SPLITS, compute_class_ranks
from caps_plugins.io import read_shard, read_table


class _Category(NamedTuple):
    name: str
    synset: str
    part_count: int
    train_count: int  # The number of shapes in the official training split.


_CATEGORIES = (
    _Category("Airplane", "02691156", 4, 1958),
    _Category("Bag", "02773838", 2, 54),
    _Category("Cap", "02954340", 2, 39),
    _Category("Car", "02958343", 4, 659),
    _Category("Chair", "03001627", 4, 2658),
    _Category("Earphone", "03261776", 3, 49),
    _Category("Guitar", "03467517", 3, 550),
    _Category("Knife", "03624134", 2, 277),
    _Category("Lamp", "03636649", 4, 1118),
    _Category("Laptop", "03642806", 2, 324),
    _Category("Motorbike", "03790512", 6, 125),
    _Category("Mug", "03797390", 2, 130),
    _Category("Pistol", "03948459", 3, 209),
    _Category("Rocket", "04099429", 3, 46),
    _Category("Skateboard", "04225987", 3, 106),
    _Category("Table", "04379243", 3, 3835),
)
_FIRST_PARTS = np.cumsum([0, *(category.part_count for category in _CATEGORIES)]).tolist()
_LABELS = {category.synset: label for label, category in enumerate(_CATEGORIES)}
_LISTS = "train_test_split"

_CORE13 = {
    "bench": "02828884",
    "cabinet": "02933112",
    "car": "02958343",
    "cellphone": "04401088",
    "chair": "03001627",
    "couch": "04256520",
    "firearm": "04090263",
    "lamp": "03636649",
    "monitor": "03211117",
    "plane": "02691156",
    "speaker": "03691459",
    "table": "04379243",
    "watercraft": "04530566",
}


class ShapeNetPart(CloudDataset):
    """ShapeNetPart's 16 classes on the official splits, with `part`, `[P]`, from 0 to 49.

    It reads HDF5 shards, `.pts` with `.seg` files, or text files with normals.

    Args:
        root: The data set's directory, or its parent.
        split: `"train"`, `"val"` or `"test"`.
        label_fraction: Train on this fraction of the 12,137 official training shapes, in the
            official class proportions, with at least one per class. The subsets are nested.
        label_seed: The seed that selects those shapes.
        val_fraction: 0 also trains on the validation split, as most papers do.
        **options: `normals`, `up` and `transform`, passed to `CloudDataset`. All points are kept.
    """

    def __init__(
        self,
        root: str | Path | None = None,
        split: str = "train",
        *,
        label_fraction: float = 1.0,
        label_seed: int = 0,
        val_fraction: float | None = None,
        **options: Any,
    ) -> None:
        if not 0 < label_fraction <= 1:
            raise ValueError(f"label_fraction must be above 0 and at most 1, got {label_fraction}.")
        if val_fraction is not None and (val_fraction or label_fraction < 1):
            raise ValueError(
                "ShapeNetPart has its own validation split, so val_fraction can only be 0, with"
                f" all labels, got {val_fraction}. Remove it."
            )
        self.root, marker = find_data_directory(
            root,
            {"*_hdf5_file_list.txt": "*", _LISTS: "*", "*.h5": "shapenet*part*"},
            f"ShapeNetPart's HDF5 shards, or its directories of points beside {_LISTS}",
        )
        self.is_sharded = marker != _LISTS
        self.label_fraction, self.label_seed = label_fraction, label_seed
        self.has_validation = val_fraction is None
        super().__init__(split, **options)

    def read_clouds(self, train: bool) -> Clouds:
        read_split = self._read_shards if self.is_sharded else self._read_files
        labels, tables = read_split("train" if train else "test")
        self.val_start = len(labels)
        if train:
            val_labels, val_tables = read_split("val")
            labels, tables = labels + val_labels, tables + val_tables
        return [category.name for category in _CATEGORIES], np.array(labels, np.int64), tables

    def get_up_axis(self, clouds: Clouds) -> str:
        return self.up or "y"

    def select_indices(self) -> np.ndarray:
        train, val = np.split(
            np.arange(len(self.labels)),
            [self.val_start if self.has_validation else len(self.labels)],
        )
        if self.split == "val":
            return val
        if self.label_fraction == 1:
            return train
        return _select_labeled_subset(self.labels[train], self.label_fraction, self.label_seed)

    @property
    def read_options(self) -> dict[str, Any]:
        return {**super().read_options, "limit": None}  # Every point of a file gets a label.

    @property
    def metainfo(self) -> dict[str, Any]:
        return {**super().metainfo, "parts_per_class": [c.part_count for c in _CATEGORIES]}

    def _read_shards(self, split: str) -> tuple[list[int], list[np.ndarray]]:
        labels, tables = [], []
        for path in find_shards(self.root / f"{split}_hdf5_file_list.txt", split):
            shard = read_shard(path, normals=self.normals, parts=True)
            for index, (table, label) in enumerate(zip(*shard, strict=True)):
                if not 0 <= label < len(_CATEGORIES):
                    raise ValueError(f"{path} must contain labels from 0 to 15, got {label}.")
                _check_parts(table[:, -1], label, _FIRST_PARTS[label], f"Cloud {index} of {path}")
                tables.append(build_table(table[:, :3], table[:, 3:]))
            labels += shard.labels.tolist()
        return labels, tables

    def _read_files(self, split: str) -> tuple[list[int], list[np.ndarray]]:
        shapes, *later_splits = (
            _list_shapes(path)
            for name in SPLITS[SPLITS.index(split) :]
            if (path := self.root / _LISTS / f"shuffled_{name}_file_list.json").exists()
            or name == split
        )
        # The official lists name some shapes in two splits. They stay only in the held-out one.
        held_out = {name for other_shapes in later_splits for _, name in other_shapes}
        shapes = [(synset, name) for synset, name in shapes if name not in held_out]
        labels = [_LABELS[synset] for synset, _ in shapes]
        if not any(self.root.glob("*/points")):
            self.columns = "x y z nx ny nz part" if self.normals else None
            texts = [(self.root / synset / f"{name}.txt",) for synset, name in shapes]
            results = read_cached(partial(_read_text, normals=self.normals), texts)
            return labels, [table for (table,) in results]
        if self.normals:
            raise ValueError(
                f"The .pts files in {self.root} have no normals. Set normals=False, or use the"
                " archive whose name ends in _normal."
            )
        pairs = [
            (self.root / s / "points" / f"{n}.pts", self.root / s / "points_label" / f"{n}.seg")
            for s, n in shapes
        ]
        return labels, [table for (table,) in read_cached(partial(_read_pair), pairs)]


class ShapeNetCore13(CloudDataset):
    """AtlasNet's clouds of 13 ShapeNet classes, in `customShapeNet/<synset>/ply/`.

    As in AtlasNet and 3D-PointCapsNet, the test set is the last fifth of each class, by name.

    Args:
        root: `customShapeNet`, or its parent.
        split: `"train"`, `"val"` or `"test"`.
        **options: `points`, `normals`, `up`, `val_fraction` and `transform`, passed to
            `CloudDataset`.
    """

    def __init__(
        self, root: str | Path | None = None, split: str = "train", **options: Any
    ) -> None:
        self.root, _ = find_data_directory(root, {"0*/ply": "*"}, "customShapeNet/<synset>/ply/")
        super().__init__(split, **options)

    def read_clouds(self, train: bool) -> Clouds:
        class_paths = []
        for name, synset in _CORE13.items():
            directory = self.root / synset / "ply"
            if not (paths := sorted(directory.glob("[0-9a-zA-Z]*.ply"))):
                raise FileNotFoundError(f"{directory} has no .ply of a {name}. Unpack it again.")
            boundary = len(paths) * 4 // 5
            class_paths.append(paths[:boundary] if train else paths[boundary:])
        labels = np.repeat(np.arange(len(class_paths)), list(map(len, class_paths)))
        tables, _ = self.read_files([path for paths in class_paths for path in paths])
        return list(_CORE13), labels, tables

    def get_up_axis(self, clouds: Clouds) -> str:
        return self.up or "y"


def _list_shapes(list_path: Path) -> list[tuple[str, str]]:
    """Return the synset and name of each shape in a split list, sorted."""
    try:
        entries = [entry.split("/") for entry in json.loads(list_path.read_bytes())]
        shapes = sorted((synset, name) for *_, synset, name in entries)
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(
            f'{list_path} must be a JSON list of "shape_data/<synset>/<shape>" ({error}).'
        ) from error
    if unknown := [synset for synset, _ in shapes if synset not in _LABELS]:
        raise ValueError(f"{list_path} lists the synset {unknown[0]!r}, which ShapeNetPart lacks.")
    return shapes


def _read_text(path: Path, *, normals: bool) -> list[np.ndarray]:
    rows, label = _read_columns(path, "x y z nx ny nz part"), _LABELS[path.parent.name]
    _check_parts(rows[:, 6], label, _FIRST_PARTS[label], path)
    return [_build_finite_table(rows if normals else rows[:, [0, 1, 2, 6]], path)]


def _read_pair(points: Path, parts: Path) -> list[np.ndarray]:
    """Read a `.pts` file with its `.seg` file, whose part IDs start at 1 in each class."""
    pos, part_ids = _read_columns(points, "x y z"), _read_columns(parts, "part")
    if len(part_ids) != len(pos):
        raise ValueError(
            f"{parts} must label the {len(pos)} points of {points.name}, got {len(part_ids)} IDs."
        )
    label = _LABELS[points.parents[1].name]
    _check_parts(part_ids, label, 1, parts)
    return [_build_finite_table(np.hstack([pos, part_ids - 1 + _FIRST_PARTS[label]]), points)]


def _read_columns(path: Path, names: str) -> np.ndarray:
    rows = read_table(path)
    if rows.shape[1] != len(names.split()):
        raise ValueError(f"{path} must have the columns {names!r}, got {rows.shape[1]} columns.")
    return rows


def _build_finite_table(rows: np.ndarray, path: Path) -> np.ndarray:
    finite_rows = rows[np.isfinite(rows).all(axis=1)]
    if not len(finite_rows):
        raise ValueError(f"{path} is empty: it has no finite point.")
    warn_dropped_points(path, len(rows) - len(finite_rows))
    return build_table(finite_rows[:, :3], finite_rows[:, 3:])


def _check_parts(parts: np.ndarray, label: int, first: int, source: str | Path) -> None:
    category = _CATEGORIES[label]
    last = first + category.part_count - 1
    if (invalid := parts[parts != parts.round().clip(first, last)]).size:
        raise ValueError(
            f"{source} must have part IDs of its class, {category.name}, from {first} to {last},"
            f" got {invalid[0]:g}."
        )


def _select_labeled_subset(labels: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Select one shape per class, and apportion the others by Webster's method."""
    official = np.array([category.train_count for category in _CATEGORIES])
    ranks = compute_class_ranks(labels, seed)
    priorities = np.where(ranks, (ranks + 0.5) / official[labels], 0)
    count = max(round(fraction * official.sum()), len(np.unique(labels)))
    return np.sort(priorities.argsort(kind="stable")[:count])
