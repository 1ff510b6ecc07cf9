"""Finds a data set's directory, and the class, split and object of each file in it."""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatch
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

import numpy as np

_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_IGNORED_NAMES = {"__macosx", "desktop.ini", "thumbs.db", "work_dirs"}
_DOCUMENT_STEMS = {"citation", "copying", "licence", "license", "note", "notes", "readme"}


class ClassFile(NamedTuple):
    """A sample file.

    Attributes:
        path: The file's path.
        class_name: The name of its class directory, in NFC.
        split: The split that its directory names, or None.
        object_name: Equal for the files of one object in a class.
    """

    path: Path
    class_name: str
    split: str | None
    object_name: str = ""


def is_ignored(name: str) -> bool:
    """Return whether `name` is hidden, or is created by an operating system, an editor or a run."""
    return name.startswith((".", "~$")) or name.lower() in _IGNORED_NAMES


def find_data_directory(
    root: str | Path | None, layouts: Mapping[str, str], expected: str
) -> tuple[Path, str]:
    """Return the directory that contains a data set, `root` or a child, and the matching marker.

    Args:
        root: The user's data directory.
        layouts: Maps a marker, a glob that matches in the data set's directory, to a pattern for
            the names of the children to search. Earlier markers take precedence.
        expected: A description of the contents, for error messages.
    """
    advice = f"Pass --data DIR, a directory with {expected}."
    if root is None:
        raise ValueError(f"No data directory was given. {advice}")
    root = Path(root).expanduser()
    if not root.is_dir():
        raise FileNotFoundError(f"The data directory {root} does not exist. {advice}")
    for marker in layouts:
        if any(root.glob(marker)):
            return root, marker
    entries = sorted(path for path in root.iterdir() if not is_ignored(path.name))
    for marker, pattern in layouts.items():
        children = (path for path in entries if fnmatch(path.name.lower(), pattern.lower()))
        matches = [path for path in children if any(path.glob(marker))]
        if len(matches) > 1:
            raise ValueError(
                f"Both {matches[0]} and {matches[1]} match. Pass one of them as --data."
            )
        if matches:
            return matches[0], marker
    contents = ", ".join(path.name for path in entries[:5]) or "nothing"
    raise FileNotFoundError(
        f"{root} has no {' or '.join(layouts)} (it contains {contents}). {advice}"
    )


def walk_files(directory: Path, ancestors: tuple[str, ...] = ()) -> Iterator[Path]:
    """Yield the files under `directory`, sorted, following links, without ignored files and notes.

    Args:
        directory: The directory to search.
        ancestors: The resolved paths of the directories being searched, to stop at a link cycle.
    """
    if (resolved := os.path.realpath(directory)) in ancestors:
        return
    for entry in sorted(os.scandir(directory), key=lambda entry: normalize("NFC", entry.name)):
        if is_ignored(entry.name):
            continue
        path = directory / entry.name
        if entry.is_dir():
            yield from walk_files(path, (*ancestors, resolved))
        elif not (
            path.suffix.lower() in ("", ".md", ".txt") and path.stem.lower() in _DOCUMENT_STEMS
        ):
            yield path


def find_class_files(
    root: Path, is_sample: Callable[[Path], bool], *, strict: bool = True
) -> list[ClassFile]:
    """Return the samples in `<class>/`, `<class>/<split>/` or `<split>/<class>/`, at any depth.

    One warning counts all other files in subdirectories of `root`.

    Args:
        root: The data set's directory.
        is_sample: Returns whether a path is a sample.
        strict: Raise ValueError for a sample outside the split directories, instead of skipping it.
    """
    paths = [path for path in walk_files(root) if path.parent != root or is_sample(path)]
    # macOS decomposes accents, so without NFC a copied directory would name another class.
    directories = {
        path: [normalize("NFC", name) for name in path.parts[len(root.parts) : -1]]
        for path in paths
        if path.parent != root and is_sample(path)
    }
    splits = {
        path: [_SPLIT_NAMES.get(name.lower()) for name in names[:2]]
        for path, names in directories.items()
    }
    # `train/a.ply` and `train/test/a.ply` belong to a class named "train".
    is_split_first = any(len(pair) == 2 and pair[0] and not pair[1] for pair in splits.values())
    files, subdirectories = [], []
    for path, names in directories.items():
        first_split, second_split = [*splits[path], None][:2]
        if not is_split_first:
            files.append(ClassFile(path, names[0], second_split))
            subdirectories.append(names[2 if second_split else 1 :])
        elif first_split and len(names) > 1:
            files.append(ClassFile(path, names[1], first_split))
            subdirectories.append(names[2:])
        elif strict and not first_split:
            raise ValueError(
                f"{root} has split directories, but {path} is in none of them. Move it, or rename"
                " a class that is called train, val or test."
            )
    if files:
        warn_skipped_files(sorted(set(paths).difference(file.path for file in files)))
    return assign_object_names(files, subdirectories)


def assign_object_names(
    files: Sequence[ClassFile], subdirectories: Sequence[Sequence[str]]
) -> list[ClassFile]:
    """Name each file's object: its first directory below the class directory, or else its stem.

    A directory is not an object if it is named after the file's format or class, or if all files
    of a split are in a directory of that name, such as `images`.

    Args:
        files: The files.
        subdirectories: For each file, the directory names below its class directory.
    """
    directories = []
    for file, names in zip(files, subdirectories, strict=True):
        excluded = file.path.suffix[1:].lower(), file.class_name.lower()
        directories.append([name for name in names if name.lower() not in excluded])
    prefix_lengths = {
        split: count_common_directories(
            [names for file, names in zip(files, directories, strict=True) if file.split == split]
        )
        for split in {file.split for file in files}
    }
    named_files = []
    for file, names in zip(files, directories, strict=True):
        name = [*names, normalize("NFC", file.path.stem)][prefix_lengths[file.split]]
        named_files.append(file._replace(object_name=name.casefold()))
    return named_files


def count_common_directories(directories: Sequence[Sequence[str]]) -> int:
    """Return the number of leading names that all of `directories` have in common."""
    levels = zip(*directories, strict=False)
    return len(list(takewhile(lambda names: len(set(names)) == 1, levels)))


def warn_skipped_files(paths: Sequence[Path]) -> None:
    """Warn once with the number of skipped `paths` for each suffix, if there are any."""
    if paths:
        counts = Counter(path.suffix.lower() or "without suffix" for path in paths)
        summary = ", ".join(f"{count} {suffix}" for suffix, count in counts.most_common(8))
        warnings.warn(
            f"Skipped {len(paths)} files ({summary}), such as {paths[0]}: they are not samples in"
            " a supported format, or not in a class directory.",
            stacklevel=2,
        )


def get_labels(files: Sequence[ClassFile], classes: Sequence[str]) -> np.ndarray:
    """Return each file's index in `classes`, `[len(files)]`."""
    class_indices = {name: index for index, name in enumerate(classes)}
    return np.array([class_indices[file.class_name] for file in files], np.int64)
