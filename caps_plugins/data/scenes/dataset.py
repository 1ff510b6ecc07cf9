"""A directory of scans with a label per point."""

from collections.abc import Callable, Iterator, Sequence
from math import cos, inf, pi, sin
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from caps_plugins.checks import check_choice, check_positive
from caps_plugins.data.file_discovery import walk_files
from caps_plugins.data.scenes.blocks import iterate_blocks
from caps_plugins.data.scenes.class_names import NAMES_FILE, read_label_names
from caps_plugins.data.scenes.features import (
    count_features,
    decode_terrain_heights,
    list_attribute_channels,
)
from caps_plugins.data.scenes.reading import Scan, ScanSource
from caps_plugins.data.scenes.schema import infer_schema
from caps_plugins.data.scenes.tiles import TileIndex, normalize_tiles
from caps_plugins.data.splits import SPLITS
from caps_plugins.io import COPY_SUFFIXES
from caps_plugins.progress import create_progress_bar

# A small dataset is voxelized several times, in random orientations, up to this many points.
_AUGMENTED_POINTS, _MAX_COPIES = 3_600_000, 12
_MAX_STRETCH = 0.15
# Every copy but the first is also thinned, scaled horizontally and tilted.
_MIN_RETAINED_FRACTION, _TILT_DEVIATION = 0.7, 0.03
# Exposure and sensor gain differ between scans, so a tile's values are offset at random.
_RADIOMETRIC_ATTRIBUTES, _RADIOMETRIC_DEVIATION = ("intensity", "red", "green", "blue"), 0.2


class _TrainingBlock(NamedTuple):
    """The voxels of a block: float16 `features`, `[V, C]`, and class `targets`, `[V]`."""

    tiles: TileIndex
    features: np.ndarray
    targets: np.ndarray


class _Tile(NamedTuple):
    """`[N, 3]` centered positions in voxels, `[N, C]` float32 features and `[N]` class indices."""

    pos: np.ndarray
    features: np.ndarray
    targets: np.ndarray


class SceneFolder(Dataset):
    """Labeled scans in `root/train`, and optionally `root/val` and `root/test`.

    A training item is a random tile: a PyG `Data` with `pos`, `[N, 3]`, features `x`, `[N, C]`,
    and class indices `y`, `[N]`, which are -1 for ignored points. A validation or test item is a
    `ScanSource`, because a model reads a file with the schema that it was trained with.

    Args:
        root: The dataset's directory.
        split: `"train"`, `"val"` or `"test"`.
        label_field: The field with the labels. By default `label`, `labels`, `class` or
            `classification`, in any case and with or without the prefix `scalar_`.
        ignore_labels: Label IDs that are neither learned nor scored. Their points remain inputs.
        attributes: The input fields besides the position. By default those of color, intensity
            and return numbers that every training file has.
        voxel_size: The width of a voxel in the files' unit. By default it is measured.
        tile_points: The number of voxels in a tile.
        tiles_per_epoch: The length of the training split.
        mix_probability: The probability that a training tile is made of halves of two tiles, which
            shows objects in new surroundings.
        val_fraction: Without `root/val`, the fraction of each training file, a strip at one end,
            that is the validation split.
        columns: The column names of headerless tables, such as `"x y z intensity label"`.
        up: The files' up axis.
        transform: Applied to each training tile.

    Attributes:
        sources: The files of this split.
        schema: The labels, attributes and scale. Only the training split has it.
    """

    def __init__(
        self,
        root: str | Path | None,
        split: str = "train",
        *,
        label_field: str | None = None,
        ignore_labels: int | Sequence[int] = (),
        attributes: str | Sequence[str] | None = None,
        voxel_size: float | None = None,
        tile_points: int = 2048,
        tiles_per_epoch: int = 400,
        mix_probability: float = 0.5,
        val_fraction: float = 0.15,
        columns: str | None = None,
        up: str = "z",
        transform: Callable[[Any], Any] | None = None,
    ) -> None:
        check_choice("split", split, SPLITS)
        if root is None:
            raise ValueError("SceneFolder needs a root directory with train/. Pass --data.")
        if not 0 < val_fraction < 1:
            raise ValueError(f"val_fraction must be above 0 and below 1, got {val_fraction}.")
        if not 0 <= mix_probability <= 1:
            raise ValueError(f"mix_probability must be from 0 to 1, got {mix_probability}.")
        if voxel_size is not None and not 0 < voxel_size < inf:
            raise ValueError(f"voxel_size must be positive or None, got {voxel_size}.")
        self.root, self.split, self.transform = Path(root).expanduser(), split, transform
        self.tiles_per_epoch = check_positive("tiles_per_epoch", tiles_per_epoch)
        self.mix_probability = mix_probability
        directory, strip = self.root / split, (0.0, 1.0)
        if split != "test" and not (self.root / "val").is_dir():
            directory, boundary = self.root / "train", 1 - val_fraction
            strip = (0.0, boundary) if split == "train" else (boundary, 1.0)
        paths = _find_scans(directory)
        self.sources = [ScanSource(path, label_field, columns, up, strip) for path in paths]
        self.metainfo: dict[str, Any] = {}
        if split != "train":
            return
        self.schema = infer_schema(
            self.sources,
            ignore_labels=[ignore_labels] if isinstance(ignore_labels, int) else ignore_labels,
            attributes=[attributes] if isinstance(attributes, str) else attributes,
            voxel_size=voxel_size,
            tile_points=check_positive("tile_points", tile_points),
        )
        is_las = all(source.has_las_classes() for source in self.sources)
        self.metainfo = {
            "classes": read_label_names(self.root, self.schema.label_ids, is_las=is_las),
            "reading": {"columns": columns, "up": up},
            "model_values": {
                "schema": self.schema._asdict(),
                "network": {"in_channels": count_features(len(self.schema.attributes))},
            },
        }
        self._blocks = list(self._prepare_blocks())
        class_count = len(self.schema.label_ids)
        self._block_counts = np.array(
            [np.bincount(b.targets + 1, minlength=class_count + 1)[1:] for b in self._blocks]
        )

    def __len__(self) -> int:
        return self.tiles_per_epoch if self.split == "train" else len(self.sources)

    def __getitem__(self, index: int) -> Any:
        if not 0 <= index < len(self):
            raise IndexError(f"index must be from 0 to {len(self) - 1}, got {index}.")
        if self.split != "train":
            return self.sources[index]
        from torch_geometric.data import Data

        generator = np.random.default_rng(int(torch.randint(2**62, ())))
        tile = self._sample_tile(generator)
        if generator.random() < self.mix_probability:
            tile = _join_halves(tile, self._sample_tile(generator))
        data = Data(
            x=torch.from_numpy(tile.features),
            y=torch.from_numpy(tile.targets).long(),
            pos=torch.from_numpy(normalize_tiles(tile.pos) @ _sample_rotation(generator)),
        )
        return data if self.transform is None else self.transform(data)

    def _prepare_blocks(self) -> Iterator[_TrainingBlock]:
        schema, generator = self.schema, np.random.default_rng(0)
        with create_progress_bar("Computing features", "files", len(self.sources)) as bar:
            for source in self.sources:
                scan = source.read(schema.attributes, labels=True)
                assert scan.labels is not None
                schema.check_scale(scan)
                targets = schema.encode_labels(scan.labels)
                labeled_fraction = max(1, int(np.count_nonzero(targets >= 0))) / len(targets)
                copy_count = int(_AUGMENTED_POINTS * labeled_fraction / sum(schema.class_counts))
                yield from self._voxelize_randomly(scan, targets, generator)
                for _ in range(min(copy_count, _MAX_COPIES) - 1):
                    yield from self._voxelize_randomly(
                        *_perturb_scan(scan, targets, generator), generator
                    )
                bar.update()

    def _voxelize_randomly(
        self, scan: Scan, targets: np.ndarray, generator: np.random.Generator
    ) -> Iterator[_TrainingBlock]:
        pos = scan.pos @ _sample_horizontal_transform(generator)
        pos[:, 2] += generator.uniform(0, 8 * self.schema.voxel_size)
        for block in iterate_blocks(scan._replace(pos=pos), self.schema.voxel_size):
            count, point_targets = block.interior_count, targets[block.point_rows]
            order = generator.permutation(np.flatnonzero(point_targets >= 0))
            if len(order):  # A voxel's target is that of a random labeled point in it.
                voxel_targets = np.full(count, -1, np.int16)
                voxel_targets[block.point_voxels[order]] = point_targets[order]
                tiles = TileIndex(block.pos[:count].copy(), self.schema.tile_points)
                features = block.features[:count].astype(np.float16)
                yield _TrainingBlock(tiles, features, voxel_targets)

    def _sample_tile(self, generator: np.random.Generator) -> _Tile:
        """Center a tile on a class that is sampled by the square root of its frequency."""

        def sample_index(weights: np.ndarray) -> int:
            return int(generator.choice(len(weights), p=weights / weights.sum()))

        target = sample_index(np.sqrt(self._block_counts.sum(axis=0)))
        tiles, features, targets = self._blocks[sample_index(self._block_counts[:, target])]
        center = tiles.pos[generator.choice(np.flatnonzero(targets == target))]
        rows = tiles.find_nearest(center + generator.normal(0, tiles.tile_points**0.5 / 8, 3))
        pos, x = tiles.pos[rows], features[rows].astype(np.float32)
        for index, name in enumerate(self.schema.attributes):
            if name in _RADIOMETRIC_ATTRIBUTES:
                channels = list_attribute_channels(index, len(self.schema.attributes))
                x[:, channels] += generator.normal(0, _RADIOMETRIC_DEVIATION)
        pos = (pos - pos.mean(axis=0)) @ _sample_horizontal_transform(generator)
        return _Tile(pos, x, targets[rows])


def collate_scans(sources: Sequence[ScanSource]) -> dict[str, Any]:
    """Return `{"data": sources}`, the batch of the validation or test split of a `SceneFolder`."""
    return {"data": list(sources)}


def _find_scans(directory: Path) -> list[Path]:
    files = walk_files(directory) if directory.is_dir() else ()
    paths = [p for p in files if p.suffix.lower() in COPY_SUFFIXES and p.name != NAMES_FILE]
    if not paths:
        raise FileNotFoundError(
            f"Expected labeled scans ({' '.join(COPY_SUFFIXES)}) in {directory}, got none."
        )
    return paths


def _perturb_scan(
    scan: Scan, targets: np.ndarray, generator: np.random.Generator
) -> tuple[Scan, np.ndarray]:
    """Return a thinned, scaled and tilted `scan` and its `targets`. Objects keep their heights."""
    mask = generator.random(len(targets)) < generator.uniform(_MIN_RETAINED_FRACTION, 1.1)
    matrix = np.eye(3, dtype=np.float32)
    matrix[:2, :2] *= generator.uniform(1 - _MAX_STRETCH, 1 + _MAX_STRETCH)
    matrix[:2, 2] = generator.normal(0, _TILT_DEVIATION, 2)
    pos, attributes = scan.pos[mask] @ matrix, scan.attributes[mask]
    return scan._replace(pos=pos, attributes=attributes, labels=None), targets[mask]


def _join_halves(left: _Tile, right: _Tile) -> _Tile:
    """Join the lower half of `left` along x to the upper half of `right`, at one terrain level."""
    halves = []
    for tile, sign in ((left, 1), (right, -1)):
        rows = (sign * tile.pos[:, 0]).argsort()[: (len(tile.pos) + (sign > 0)) // 2 or 1]
        pos, features, targets = (array[rows] for array in tile)
        pos[:, 0] -= pos[-1, 0]
        pos[:, 2] -= np.median(pos[:, 2] - decode_terrain_heights(features))
        halves.append((pos, features, targets))
    return _Tile(*map(np.concatenate, zip(*halves, strict=True)))


def _sample_rotation(generator: np.random.Generator) -> np.ndarray:
    """Return the `[3, 3]` matrix of a random rotation about z."""
    angle = generator.uniform(0, 2 * pi)
    return np.array([[cos(angle), sin(angle), 0], [-sin(angle), cos(angle), 0], [0, 0, 1]], "f4")


def _sample_horizontal_transform(generator: np.random.Generator) -> np.ndarray:
    """Return a random `[3, 3]` rotation, reflection and stretch that preserves heights."""
    scales = generator.uniform(1 - _MAX_STRETCH, 1 + _MAX_STRETCH, 2)
    scales[0] *= generator.choice([-1, 1])
    return _sample_rotation(generator) * np.array([*scales, 1], np.float32)
