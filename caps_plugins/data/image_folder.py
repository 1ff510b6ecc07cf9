"""Image files in one directory per class. A sample is a `[C, H, W]` uint8 tensor."""

import os
import warnings
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from io import BytesIO
from itertools import chain
from pathlib import Path
from typing import IO, Any
from unicodedata import normalize

import numpy as np
import torch
from torch import Tensor

from caps_plugins.checks import check_choice
from caps_plugins.data.base import LabelledDataset, Transform
from caps_plugins.data.cache import read_cached
from caps_plugins.data.file_dataset import FileDataset
from caps_plugins.data.file_discovery import (
    ClassFile,
    find_class_files,
    find_data_directory,
    is_ignored,
)
from caps_plugins.data.fingerprints import compute_image_fingerprint
from caps_plugins.io import read_bit_depth, read_image
from caps_plugins.io.images import read_image_region

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm"),
    *(".tif", ".tiff", ".webp", ".gif", ".jfif", ".avif"),
)


def load_image(
    file: str | Path | IO[bytes],
    channels: int = 3,
    bit_depth: int | None = None,
    *,
    name: str | None = None,
) -> Tensor:
    """Read an image as the image data sets do, into a `[channels, H, W]` uint8 tensor.

    Args:
        file: A path or a binary file.
        channels: 3 for RGB, 1 for gray.
        bit_depth: The number of significant bits of a 16-bit image, from `metainfo["bit_depth"]`.
            None uses all 16. It has no effect on an 8-bit image.
        name: The file's name in error messages.
    """
    pixels = read_image(file, channels, name=name, bit_depth=bit_depth)
    return torch.from_numpy(pixels).permute(2, 0, 1)


def load_transformed_image(
    file: str | Path | IO[bytes],
    transform: Transform | None,
    channels: int,
    bit_depth: int | None,
    *,
    name: str,
) -> Any:
    """Return `transform` of `load_image`, merging a leading `RandomResizedCrop` into the decoding.

    The crop is the same. A JPEG crop of at least twice the output size is decoded at reduced scale.

    Args:
        file: A path or a binary file.
        transform: A function of the image, such as torchvision's `Compose`, or None.
        channels: 3 for RGB, 1 for gray.
        bit_depth: The number of significant bits of a 16-bit image. None uses all 16.
        name: The file's name in error messages.
    """
    from torchvision.transforms import Compose, v2

    pipeline: Any = transform
    steps = pipeline.transforms if type(pipeline) in (Compose, v2.Compose) else [pipeline]
    if not steps or type(crop := steps[0]) is not v2.RandomResizedCrop:
        image = load_image(file, channels, bit_depth, name=name)
        return image if transform is None else transform(image)

    def select_region(height: int, width: int) -> tuple[int, int, int, int]:
        box = crop.make_params([torch.empty(0, height, width)])
        return box["top"], box["left"], box["height"], box["width"]

    pixels = read_image_region(
        file, select_region, crop.size, channels, name=name, bit_depth=bit_depth
    )
    region = torch.from_numpy(pixels).permute(2, 0, 1)
    image = v2.functional.resize(region, crop.size, crop.interpolation, antialias=crop.antialias)
    for step in steps[1:]:
        image = step(image)
    return image


def is_image_file(path: str | Path) -> bool:
    """Return whether `path` has the suffix of a supported image format."""
    return str(path).lower().endswith(IMAGE_SUFFIXES)


def scan_images(paths: Sequence[Path], read_bytes: Callable[[Path], bytes]) -> list[np.ndarray]:
    """Decode images in threads. Return their fingerprints, `[N, 3]`, and bit depths, 0 if 8-bit."""

    def scan_image(path: Path) -> tuple[np.ndarray, int]:
        content = read_bytes(path)
        bit_depth = read_bit_depth(BytesIO(content), name=str(path))
        pixels = read_image(BytesIO(content), name=str(path), bit_depth=bit_depth)
        return compute_image_fingerprint(pixels), bit_depth or 0

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return [np.array(column) for column in zip(*pool.map(scan_image, paths), strict=True)]


class ImageFileDataset(FileDataset):
    """The base class of data sets of image files, which use one range for all 16-bit images.

    Args:
        split: `"train"`, `"val"` or `"test"`.
        dataset_meta: The `metainfo` of a run's training set, or None for a new run.
        published_counts: The numbers of training and test images of a published 8-bit data set.
        **options: `val_fraction` and `transform`, passed to `LabelledDataset`.

    Attributes:
        bit_depth: The number of significant bits of the 16-bit images, or None if there are none.
        is_published: Whether the images match `published_counts`, and so were only listed.
        locations: What `get_image_file` needs to open each loaded image, in the order of `labels`.
    """

    min_val_count = 1
    channels = 3
    locations: list[Any]

    def __init__(
        self,
        split: str,
        dataset_meta: Mapping[str, Any] | None,
        published_counts: Sequence[int] | None,
        **options: Any,
    ) -> None:
        if published_counts is not None and np.shape(published_counts) != (2,):
            raise ValueError(
                "published_counts must be the numbers of training and test images, such as"
                f" (1281167, 50000), got {published_counts!r}."
            )
        self.dataset_meta, self.is_published = dataset_meta, False
        self.bit_depth: int | None = None
        self._recorded_counts = (dataset_meta or {}).get("published_counts")
        # A run keeps the method of splitting that it started with.
        has_record = "split_record" in (dataset_meta or {})
        self._counts = [] if has_record else list(self._recorded_counts or published_counts or ())
        super().__init__(split, **options)

    @abstractmethod
    def list_images(self, split_name: str) -> dict[str, list[Any]]:
        """Return the image locations by class in the directory or archive `split_name`, if any."""

    @abstractmethod
    def load_by_content(self, train: bool) -> tuple[list[str], np.ndarray]:
        """Implement `load` with `select_files`, and set `locations`."""

    @abstractmethod
    def scan_files(self, files: list[ClassFile]) -> Mapping[Path, tuple[np.ndarray, int]]:
        """Return the fingerprint and the bit depth of each file, by path."""

    @abstractmethod
    def get_image_file(self, index: int) -> tuple[str | Path | IO[bytes], str]:
        """Return the path or binary file of the loaded image at `index`, and its name."""

    def sample(self, index: int) -> Tensor:
        file, name = self.get_image_file(index)
        return load_image(file, self.channels, self.bit_depth, name=name)

    def load_transformed(self, index: int) -> Any:
        if type(self).sample is not ImageFileDataset.sample:  # A subclass has a custom decoder.
            return super().load_transformed(index)
        file, name = self.get_image_file(index)
        return load_transformed_image(
            file, self.transform, self.channels, self.bit_depth, name=name
        )

    def load(self, train: bool) -> tuple[list[str], np.ndarray]:
        for split_name in () if not self._counts else ["train"] if train else ["test", "val"]:
            images = self.list_images(split_name)
            class_sizes = [len(locations) for locations in images.values()]
            if sum(class_sizes) == self._counts[0 if train else 1]:
                self.is_published, self.locations = True, [*chain(*images.values())]
                return list(images), np.repeat(np.arange(len(images)), class_sizes)
        if self._recorded_counts and train:
            raise ValueError(
                f"{self.root} must have the {self._counts[0]} training images of the run's"
                " published_counts, or its validation split would change. Check --data."
            )
        if self._recorded_counts:
            warnings.warn(
                "The run used published_counts and recorded no fingerprints, so copies of its"
                f" training images in {self.root} are not excluded from the test.",
                stacklevel=2,
            )
        return self.load_by_content(train)

    def select_indices(self) -> np.ndarray:
        return (LabelledDataset if self.is_published else FileDataset).select_indices(self)

    def read_fingerprints(self, files: list[ClassFile]) -> np.ndarray:
        results = self.scan_files(files)
        fingerprints, bit_depths = zip(*(results[file.path] for file in files), strict=True)
        self.bit_depth = int(max(bit_depths)) or None
        if self.dataset_meta:
            self.bit_depth = self.dataset_meta.get("bit_depth")
        return np.array(fingerprints)

    @property
    def metainfo(self) -> dict[str, Any]:
        if self.is_published:
            return {"classes": self.classes, "published_counts": self._counts}
        return super().metainfo | ({"bit_depth": self.bit_depth} if self.bit_depth else {})


class ImageFolder(ImageFileDataset):
    """Images in `<split>/<class>/`, `<class>/<split>/` or `<class>/`, as `[C, H, W]` uint8.

    The test split is the `test` directory, else `val`, else about a fifth of each class, selected
    by content. The validation split is `val` if `test` also exists, else part of the training data.
    Copies of an image, and files in one subdirectory of a class, are never in different splits.

    Args:
        root: The data set's directory.
        split: `"train"`, `"val"` or `"test"`.
        channels: 3 for RGB, 1 for gray.
        dataset_meta: The `metainfo` of a run's training set. Its 16-bit range applies, files keep
            their split from that run, and without a test directory `"test"` is every file that
            the run has not used.
        published_counts: The numbers of training and test images of a published 8-bit data set,
            such as ImageNet's `(1281167, 50000)`. A split directory with exactly that many is used
            as published, without decoding it to find copies. Other data is split by content.
        **options: `val_fraction` and `transform`, passed to `LabelledDataset`.
    """

    def __init__(
        self,
        root: str | Path | None = None,
        split: str = "train",
        *,
        channels: int = 3,
        dataset_meta: Mapping[str, Any] | None = None,
        published_counts: Sequence[int] | None = None,
        **options: Any,
    ) -> None:
        check_choice("number of channels", channels, (1, 3))
        expected = "<class>/<image>, or train/<class>/<image> and test/ or val/"
        self.root, _ = find_data_directory(root, {"*": ""}, expected)
        self.channels = channels
        super().__init__(split, dataset_meta, published_counts, **options)

    def list_images(self, split_name: str) -> dict[str, list[Any]]:
        # Paths stay strings: a million `Path` objects take several times the time and memory.
        images = {
            normalize("NFC", directory.name): sorted(
                entry.path
                for entry in os.scandir(directory)
                if is_image_file(entry.name) and not is_ignored(entry.name)
            )
            for directory in sorted(self.root.glob(f"{split_name}/*/"))
            if not is_ignored(directory.name)
        }
        return {name: paths for name, paths in images.items() if paths}

    def load_by_content(self, train: bool) -> tuple[list[str], np.ndarray]:
        if not (files := find_class_files(self.root, is_image_file, strict=False)):
            raise FileNotFoundError(
                f"{self.root} must contain a subdirectory of images ({', '.join(IMAGE_SUFFIXES)})"
                " for each class, got none."
            )
        result = self.select_files(files, sorted({file.class_name for file in files}), train)
        self.locations = [file.path for file in self.files]
        return result

    def scan_files(self, files: list[ClassFile]) -> Mapping[Path, tuple[np.ndarray, int]]:
        # One cache entry per image would take a disk block for 20 bytes.
        directories = defaultdict(list)
        for file in files:
            directories[file.path.parent].append(file.path)
        sources = [tuple(paths) for paths in directories.values()]
        results = read_cached(partial(_scan_image_files), sources, "directories")
        return {
            path: (fingerprint, bit_depth)
            for paths, arrays in zip(sources, results, strict=True)
            for path, fingerprint, bit_depth in zip(paths, *arrays, strict=True)
        }

    def get_image_file(self, index: int) -> tuple[str | Path, str]:
        return self.locations[index], str(self.locations[index])


def _scan_image_files(*paths: Path) -> list[np.ndarray]:
    return scan_images(paths, Path.read_bytes)
