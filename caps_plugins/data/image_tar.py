"""Images in uncompressed tar archives, read in place by offset."""

import tarfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from io import BytesIO
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple
from unicodedata import normalize

import numpy as np

from caps_plugins.data.cache import read_cached
from caps_plugins.data.file_discovery import (
    ClassFile,
    assign_object_names,
    count_common_directories,
    find_data_directory,
    is_ignored,
    warn_skipped_files,
)
from caps_plugins.data.image_folder import ImageFileDataset, is_image_file, scan_images
from caps_plugins.data.splits import SPLITS


class _Member(NamedTuple):
    archive: Path
    name: str
    offset: int
    size: int

    def read_bytes(self) -> bytes:
        with self.archive.open("rb") as file:  # Forked workers would share an open file's offset.
            file.seek(self.offset)
            return file.read(self.size)


class ImageTar(ImageFileDataset):
    """Images in `train.tar`, `val.tar` and `test.tar`, as `[3, H, W]` uint8 tensors.

    An archive contains one directory or one nested tar per class, as ImageNet's does. The test
    split is `test.tar`, else `val.tar`, else about a fifth of each class. The validation split is
    `val.tar` if `test.tar` also exists, else part of `train.tar`.

    Args:
        root: The directory of the archives.
        split: `"train"`, `"val"` or `"test"`.
        dataset_meta: The `metainfo` of a run's training set. Its 16-bit range applies, and images
            keep their split from that run.
        published_counts: The numbers of training and test images of a published 8-bit data set,
            such as ImageNet's `(1281167, 50000)`. An archive with exactly that many is used as
            published, without decoding it to find copies. Other data is split by content.
        **options: `val_fraction` and `transform`, passed to `LabelledDataset`.
    """

    def __init__(
        self,
        root: str | Path | None = None,
        split: str = "train",
        *,
        dataset_meta: Mapping[str, Any] | None = None,
        published_counts: Sequence[int] | None = None,
        **options: Any,
    ) -> None:
        markers = {f"{name}.tar": "" for name in (SPLITS if split == "test" else ["train"])}
        self.root, _ = find_data_directory(root, markers, "train.tar, and test.tar or val.tar")
        super().__init__(split, dataset_meta, published_counts, **options)

    def list_images(self, split_name: str) -> dict[str, list[Any]]:
        if not (archive := self.root / f"{split_name}.tar").exists():
            return {}
        members, _ = _read_index(archive)
        directories = [member.name.rpartition("/")[0] for member in members]
        subdirectories = _split_directories(set(directories))
        images = defaultdict(list)
        for directory, member in zip(directories, members, strict=True):
            if names := subdirectories[directory]:
                images[names[0]].append(member)
        return {name: images[name] for name in _sort_naturally(images)}

    def load_by_content(self, train: bool) -> tuple[list[str], np.ndarray]:
        archives = [path for name in SPLITS if (path := self.root / f"{name}.tar").exists()]
        if self.dataset_meta and not train:
            archives = archives[-1:]
        files: list[ClassFile] = []
        locations: dict[Path, _Member] = {}
        self._scan_results: dict[Path, tuple[np.ndarray, int]] = {}
        for archive in archives:
            members, skipped_names = _read_index(archive)
            warn_skipped_files([archive / name for name in skipped_names])
            files += _classify_members(archive, members)
            paths = [archive / member.name for member in members]
            locations |= zip(paths, members, strict=True)
            [arrays] = read_cached(partial(_scan_archive), [(archive,)], "archives")
            self._scan_results |= zip(paths, zip(*arrays, strict=True), strict=True)
        result = self.select_files(files, _sort_naturally({f.class_name for f in files}), train)
        self.locations = [locations[file.path] for file in self.files]
        del self._scan_results
        return result

    def scan_files(self, files: list[ClassFile]) -> Mapping[Path, tuple[np.ndarray, int]]:
        return self._scan_results

    def get_image_file(self, index: int) -> tuple[IO[bytes], str]:
        member = self.locations[index]
        return BytesIO(member.read_bytes()), str(member.archive / member.name)


def _sort_naturally(names: Iterable[str]) -> list[str]:
    """Sort `names` as timm's tar reader does, with `a2` before `a10`."""
    from timm.utils import natural_key

    return sorted(sorted(names), key=natural_key)


def _list_members(file: IO[bytes]) -> Iterator[tuple[PurePosixPath, int, int]]:
    """Yield the path, offset and size of each member. A nested `name.tar` counts as `name/`."""
    with tarfile.open(fileobj=file, mode="r:") as archive:
        for member in archive:
            path = PurePosixPath(member.name.lstrip("/"))
            if member.isdir() or any(map(is_ignored, path.parts)):
                continue
            # A link has no data of its own, so it is listed with size -1 and skipped.
            if member.isfile() and path.suffix.lower() == ".tar":
                for inner_path, offset, size in _list_members(archive.extractfile(member) or file):
                    yield path.with_suffix("") / inner_path, member.offset_data + offset, size
            else:
                yield path, member.offset_data, member.size if member.isfile() else -1


def _index_archive(archive: Path) -> list[np.ndarray]:
    """Return the encoded member names, images first, and the images' offsets and sizes."""
    try:
        with archive.open("rb") as file:
            extents = {str(path): (offset, size) for path, offset, size in _list_members(file)}
    except tarfile.TarError as error:
        raise ValueError(f"{archive} must be a complete, uncompressed tar ({error}).") from error
    images = _sort_naturally(n for n in extents if is_image_file(n) and extents[n][1] >= 0)
    if not images:
        raise ValueError(f"{archive} must contain images, got none.")
    names = "\0".join([*images, *sorted(extents.keys() - images)]).encode(errors="surrogateescape")
    return [np.frombuffer(names, np.uint8), np.array([extents[name] for name in images])]


def _read_index(archive: Path) -> tuple[list[_Member], list[str]]:
    """Return the images of `archive` and the names of its other files, from the cache."""
    [(encoded_names, extents)] = read_cached(partial(_index_archive), [(archive,)], "archives")
    names = encoded_names.tobytes().decode(errors="surrogateescape").split("\0")
    members = list(map(partial(_Member, archive), names, *extents.T.tolist()))
    return members, names[len(members) :]


def _scan_archive(archive: Path) -> list[np.ndarray]:
    members = {archive / member.name: member for member in _read_index(archive)[0]}
    return scan_images(list(members), lambda path: members[path].read_bytes())


def _split_directories(directories: set[str]) -> dict[str, list[str]]:
    """Return the names in each directory path, without those that wrap the whole archive."""
    parts = {path: [*PurePosixPath(normalize("NFC", path)).parts] for path in directories}
    prefix_length = count_common_directories([names[:-1] for names in parts.values()])
    return {path: names[prefix_length:] for path, names in parts.items()}


def _classify_members(archive: Path, members: list[_Member]) -> list[ClassFile]:
    """Take each image's class from its first directory below those that wrap the whole archive."""
    directories = [member.name.rpartition("/")[0] for member in members]
    if not all(directories):
        raise ValueError(
            f"{archive} must contain a directory for each class, got images at its top level."
        )
    subdirectories = _split_directories(set(directories))
    files = [
        ClassFile(archive / member.name, subdirectories[directory][0], archive.stem)
        for member, directory in zip(members, directories, strict=True)
    ]
    return assign_object_names(files, [subdirectories[path][1:] for path in directories])
