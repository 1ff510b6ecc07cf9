"""The one writer of output files: atomic, and never replacing a file unless told to."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

_TEMPORARY_PREFIX = ".partial-"


def check_output_path(path: Path, *, overwrite: bool) -> None:
    """Raise OSError unless `write_atomically` can write `path`. Call it before long work.

    Args:
        path: The output file. Its directory need not exist.
        overwrite: Accept an existing file. A directory is never accepted.
    """
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a directory. Pass the path of an output file.")
    if not overwrite and os.path.lexists(path):
        raise _make_exists_error(path)
    _check_parent_directory(path)


def check_output_directory(path: Path, file_names: Collection[str], *, overwrite: bool) -> None:
    """Raise OSError unless `write_directory_atomically` can write `path`.

    Args:
        path: The output directory. It may exist if it is empty.
        file_names: The names of the files that will be written in it.
        overwrite: Accept a directory that contains only files named in `file_names`.
    """
    if path.is_symlink() or (path.exists() and not path.is_dir()):
        raise FileExistsError(f"{path} already exists and is not a directory. Pass another path.")
    entries = sorted(path.iterdir()) if path.is_dir() else []
    if others := [entry for entry in entries if entry.name not in file_names or entry.is_dir()]:
        raise FileExistsError(
            f"{path} already exists and contains {others[0].name}. Pass a new or empty directory."
        )
    if entries and not overwrite:
        raise _make_exists_error(path)
    _check_parent_directory(path)


def sync_file(path: Path) -> None:
    """Wait until `path` is on disk, so that a power failure cannot leave an empty file."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def write_atomically(path: Path, *, overwrite: bool = False) -> Iterator[Path]:
    """Yield a temporary path that is renamed to `path` once it is complete and on disk.

    Args:
        path: The output file, whose directory is created if needed. The temporary path is in that
            directory, has the same suffix, and is unique to this call.
        overwrite: Replace an existing file. Otherwise it raises FileExistsError.
    """
    check_output_path(path, overwrite=overwrite)
    path.parent.mkdir(parents=True, exist_ok=True)
    # The name is truncated to stay within the file system's limit of 255 bytes.
    temporary_path = path.with_name(f"{_TEMPORARY_PREFIX}{uuid4().hex[:8]}-{path.name[-50:]}")
    try:
        yield temporary_path
        sync_file(temporary_path)
        check_output_path(path, overwrite=overwrite)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def write_directory_atomically(
    path: Path, file_names: Collection[str], *, overwrite: bool = False
) -> Iterator[Path]:
    """Yield a nonexistent path whose directory is renamed to `path` once it is on disk.

    Args:
        path: The output directory. It may exist if it is empty.
        file_names: The names of the files that the caller writes in the directory.
        overwrite: Replace a directory that contains only files named in `file_names`.
    """
    check_output_directory(path, file_names, overwrite=overwrite)
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=_TEMPORARY_PREFIX, dir=path.parent) as scratch_directory:
        new_path, old_path = Path(scratch_directory, "new"), Path(scratch_directory, "old")
        yield new_path
        for name in file_names:
            sync_file(new_path / name)
        check_output_directory(path, file_names, overwrite=overwrite)
        if path.exists() and path.samefile(Path.cwd()):
            # Renaming it would leave this process and its shell in a deleted directory.
            for name in file_names:
                (new_path / name).replace(path / name)
            return
        try:
            if path.exists():
                path.rename(old_path)
            new_path.rename(path)
        finally:
            if old_path.exists() and not path.exists():
                old_path.rename(path)


def _make_exists_error(path: Path) -> FileExistsError:
    return FileExistsError(f"{path} already exists. Pass --overwrite, or another output path.")


def _check_parent_directory(path: Path) -> None:
    ancestor = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if not ancestor.is_dir():
        raise NotADirectoryError(f"{path} cannot be written: {ancestor} is not a directory.")
    if not os.access(ancestor, os.W_OK | os.X_OK):
        raise PermissionError(f"{path} cannot be written: {ancestor} is not writable.")
