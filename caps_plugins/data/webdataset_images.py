"""Images streamed from WebDataset shards."""

import json
import tarfile
from collections.abc import Iterator
from importlib.util import find_spec
from io import BytesIO
from itertools import islice
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from caps_plugins.checks import check_choice, check_positive
from caps_plugins.data.base import Transform
from caps_plugins.data.file_discovery import find_data_directory
from caps_plugins.data.image_folder import IMAGE_SUFFIXES, load_transformed_image
from caps_plugins.data.splits import SPLITS
from caps_plugins.distributed import get_rank, get_world_size
from caps_plugins.io import read_bit_depth

_SHUFFLE_BUFFER_SIZE, _SHUFFLE_INITIAL_SIZE = 8192, 2048
_RANGE_SAMPLE_COUNT = 256

# A sample's name for error messages, its encoded image and its label.
_Record = tuple[str, bytes, int]


class WebDatasetImages(IterableDataset):
    """A stream of `([3, H, W] uint8, class index)` pairs from shards with timm's `_info.json`.

    Each process and worker reads a contiguous range of the epoch's samples, so no sample is
    repeated. The data loader takes `sampler=None`.

    Args:
        root: The directory of `_info.json`, whose splits are `train` and `validation`.
        split: `"val"` is the last `val_shards` training shards, `"train"` is the others, and
            `"test"` is the `validation` shards.
        num_classes: The number of classes. Shards store class indices without names.
        val_shards: The number of training shards that are held out for `"val"`. It may be 0
            for `"train"`.
        bit_depth: The number of significant bits of 16-bit images. By default it is measured on
            the first 256 training images, and a later image that exceeds it is an error.
        transform: Applied to each image.
    """

    def __init__(
        self,
        root: str | Path | None = None,
        split: str = "train",
        *,
        num_classes: int = 1000,
        val_shards: int = 8,
        bit_depth: int | None = None,
        transform: Transform | None = None,
    ) -> None:
        check_choice("split", split, SPLITS)
        if find_spec("webdataset") is None:
            raise ImportError("WebDataset shards need another package. Run: pip install webdataset")
        expected = "WebDataset shards and timm's _info.json"
        self.root, _ = find_data_directory(root, {"_info.json": ""}, expected)
        self.split, self.transform, self.num_classes = split, transform, num_classes
        self.rank, self.world_size, self.batch_size = get_rank(), get_world_size(), 1
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()  # For persistent workers.

        shards, self._label_key = self._read_info("validation" if split == "test" else "train")
        min_shards, boundary = int(split == "val"), len(shards) - val_shards
        if split != "test" and not min_shards <= val_shards < len(shards):
            raise ValueError(
                f"val_shards must be from {min_shards} to {len(shards) - 1}, got {val_shards}."
            )
        self.shards = {"train": shards[:boundary], "val": shards[boundary:]}.get(split, shards)
        if missing := [name for name, _ in self.shards if not (self.root / name).is_file()]:
            raise FileNotFoundError(f"_info.json lists {missing[0]}, which is not in {self.root}.")
        self.bit_depth = bit_depth or self._measure_bit_depth()
        self._checks_range = bit_depth is None
        self.metainfo: dict[str, Any] = {"classes": [str(index) for index in range(num_classes)]}
        if self.bit_depth:
            self.metainfo["bit_depth"] = self.bit_depth

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch, which seeds the order of the training shards."""
        self._epoch.fill_(epoch)

    def set_batch_size(self, batch_size: int) -> None:
        """Set the data loader's `batch_size`, so that only one worker ends with a partial batch."""
        self.batch_size = check_positive("batch_size", batch_size)

    def __len__(self) -> int:
        """Return one process's sample count in training, and the total in evaluation."""
        sample_count = sum(length for _, length in self.shards)
        return sample_count // self.world_size if self.split == "train" else sample_count

    def __iter__(self) -> Iterator[tuple[Tensor, int]]:
        import webdataset

        shards = self.shards
        if self.split == "train":
            order = np.random.default_rng(int(self._epoch)).permutation(len(shards))
            shards = [shards[index] for index in order]
        records = self._read_range(shards, *self._get_worker_range())
        if self.split == "train":
            rng = Random(int(torch.randint(2**31, ())))
            records = webdataset.shuffle(_SHUFFLE_BUFFER_SIZE, _SHUFFLE_INITIAL_SIZE, rng)(records)
        for name, content, label in records:
            if self.bit_depth and self._checks_range:
                self._check_range(name, content, self.bit_depth)
            file = BytesIO(content)
            yield load_transformed_image(file, self.transform, 3, self.bit_depth, name=name), label

    def _read_info(self, split: str) -> tuple[list[tuple[str, int]], str | None]:
        """Return the name and length of each shard of `split`, and the JSON key of the label."""
        path = self.root / "_info.json"
        try:
            info = json.loads(path.read_bytes())["splits"][split]
            shards = list(zip(info["filenames"], info["shard_lengths"], strict=True))
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(
                f"{path} must define splits.{split}.filenames and shard_lengths ({error!r})."
            ) from error
        if len(dict(shards)) < len(shards):
            raise ValueError(f"{path} must list each {split} shard once, got a duplicate.")
        return shards, info.get("alt_label")

    def _get_worker_range(self) -> tuple[int, int]:
        """Return the range of sample indices that this worker of this process reads."""
        if self.split == "train":  # Every process must take the same number of steps.
            start, count = self.rank * len(self), len(self)
        else:
            count, remainder = divmod(len(self), self.world_size)
            start = self.rank * count + min(self.rank, remainder)
            count += self.rank < remainder
        worker = get_worker_info()
        index, worker_count = (worker.id, worker.num_workers) if worker else (0, 1)
        batch_count = -(-count // self.batch_size)
        first, last = (
            start + min(count, batch_count * boundary // worker_count * self.batch_size)
            for boundary in (index, index + 1)
        )
        return first, last

    def _read_range(
        self, shards: list[tuple[str, int]], start: int, stop: int
    ) -> Iterator[_Record]:
        """Yield the records from `start` to `stop` of the concatenated `shards`."""
        for name, length in shards:
            if max(start, 0) < min(stop, length):
                records = self._read_shard(self.root / name, length)
                yield from islice(records, max(start, 0), stop if stop < length else None)
            start, stop = start - length, stop - length

    def _read_samples(self, path: Path) -> Iterator[tuple[str, bytes, dict[str, Any]]]:
        """Yield each sample's name, encoded image and fields."""
        from webdataset.tariterators import group_by_keys, tar_file_expander

        try:
            with path.open("rb") as stream:
                for fields in group_by_keys(
                    tar_file_expander([{"url": str(path), "stream": stream}])
                ):
                    name = f"{fields['__key__']} in {path}"
                    keys = [key for key in fields if f".{key}" in IMAGE_SUFFIXES]
                    if not keys:
                        raise ValueError(f"{name} has no image ({', '.join(IMAGE_SUFFIXES)}).")
                    yield name, fields[keys[0]], fields
        except tarfile.TarError as error:
            raise ValueError(f"{path} is not a complete tar archive ({error}).") from error

    def _read_shard(self, path: Path, length: int) -> Iterator[_Record]:
        count = 0
        for name, content, fields in self._read_samples(path):
            count += 1
            if count <= length:
                yield name, content, self._parse_label(name, fields)
        if count != length:
            raise ValueError(f"_info.json declares {length} samples in {path}, but it has {count}.")

    def _parse_label(self, name: str, fields: dict[str, Any]) -> int:
        try:
            key = self._label_key
            label = int(json.loads(fields["json"])[key] if key else fields["cls"])
        except (KeyError, ValueError, TypeError) as error:
            raise ValueError(f"{name} has no integer label ({error!r}).") from error
        if not 0 <= label < self.num_classes:
            raise ValueError(f"{name} has the label {label}, but num_classes={self.num_classes}.")
        return label

    def _measure_bit_depth(self) -> int | None:
        """Measure the first training shard if it is present, so that all splits agree."""
        splits = json.loads((self.root / "_info.json").read_bytes())["splits"]
        names = [*splits.get("train", {}).get("filenames", ())[:1], *dict(self.shards[:1])]
        paths = [path for name in names if (path := self.root / name).is_file()]
        samples = islice(self._read_samples(paths[0]), _RANGE_SAMPLE_COUNT) if paths else ()
        depths = (read_bit_depth(BytesIO(content), name=name) for name, content, _ in samples)
        return max(filter(None, depths), default=None)

    def _check_range(self, name: str, content: bytes, bit_depth: int) -> None:
        if (actual := read_bit_depth(BytesIO(content), name=name) or 0) > bit_depth:
            raise ValueError(
                f"{name} has {actual}-bit values, but the first training images have {bit_depth}."
                " Set bit_depth on each data set."
            )
