"""Selection of a file's reader, and conversion of its errors to one line that names the file."""

import errno
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from caps_plugins.io.points.cloud import PointCloud, RawCloud, normalize_point_cloud
from caps_plugins.io.points.errors import MAX_BYTES, FormatError
from caps_plugins.io.points.formats.arrays import read_kitti, read_npy, read_npz
from caps_plugins.io.points.formats.las import read_las, read_las_chunks
from caps_plugins.io.points.formats.obj import read_obj
from caps_plugins.io.points.formats.off import read_off
from caps_plugins.io.points.formats.pcd import read_pcd
from caps_plugins.io.points.formats.ply import read_ply
from caps_plugins.io.points.formats.stl import read_stl
from caps_plugins.io.points.signatures import HEAD_BYTES, check_signature
from caps_plugins.io.points.text.table import read_numbers, read_text

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS, errno.EIO)
LAS_SUFFIXES = (".las", ".laz")
TEXT_SUFFIXES = (".asc", ".csv", ".pts", ".txt", ".xyz")
_SELF_DESCRIBING_READERS: dict[str, Callable[[Path], RawCloud]] = {
    ".obj": read_obj,
    ".off": read_off,
    ".pcd": read_pcd,
    ".ply": read_ply,
    ".stl": read_stl,
}
_TABLE_READERS: dict[str, Callable[[Path, str | None, bool], RawCloud]] = {
    ".bin": read_kitti,
    ".npy": read_npy,
    ".npz": read_npz,
    **dict.fromkeys(TEXT_SUFFIXES, read_text),
}
POINT_SUFFIXES = tuple(sorted({*LAS_SUFFIXES, *_SELF_DESCRIBING_READERS, *_TABLE_READERS}))


def read_points(
    path: str | Path, *, columns: str | None = None, fields: bool = False
) -> PointCloud:
    """Read a point cloud or mesh, and drop and count its invalid points.

    Args:
        path: A file whose suffix, in either case, is in `POINT_SUFFIXES`.
        columns: The names of the first columns of a headerless table, such as `"x y z nx ny nz"`.
            It is ignored if the file names x, y and z.
        fields: Also return every per-point field, in `PointCloud.fields`.

    Raises:
        OSError: The file cannot be opened.
        ValueError: It is empty, truncated, mislabeled, ambiguous or over a size limit.
    """
    with translate_errors(path := Path(path)):
        return normalize_point_cloud(read_raw_cloud(path, columns, fields), include_fields=fields)


def read_point_chunks(
    path: str | Path,
    *,
    chunk_size: int = 1_000_000,
    columns: str | None = None,
    fields: bool = False,
) -> Iterator[PointCloud]:
    """Yield consecutive chunks of a LAS or LAZ file, or any other point file as one chunk.

    Args:
        path: The point file.
        chunk_size: The maximum number of LAS or LAZ rows per chunk, dropped rows included.
        columns: The names of the first columns of a headerless table.
        fields: Also return every per-point field, in `PointCloud.fields`.
    """
    if chunk_size < 1:
        raise ValueError(f"chunk_size must be at least 1, got {chunk_size}.")
    if (path := Path(path)).suffix.lower() not in LAS_SUFFIXES:
        yield read_points(path, columns=columns, fields=fields)
        return
    chunks = read_las_chunks(path, chunk_size, fields)
    while True:
        with translate_errors(path):  # Its NumPy error state must not extend to the caller.
            if (raw := next(chunks, None)) is None:
                return
            cloud = normalize_point_cloud(raw, include_fields=fields)
        yield cloud


def read_table(path: str | Path) -> np.ndarray:
    """Read every numeric column of the text table `path` as `[rows, columns]` float64, with NaN."""
    with translate_errors(path := Path(path)):
        return np.require(read_numbers(path), requirements=["C_CONTIGUOUS", "WRITEABLE"])


def read_raw_cloud(path: Path, columns: str | None, include_fields: bool) -> RawCloud:
    """Read every row of `path` with the reader for its suffix. See `read_points`."""
    suffix = path.suffix.lower()
    if suffix in LAS_SUFFIXES:
        return read_las(path, include_fields)
    if suffix in _SELF_DESCRIBING_READERS:
        return _SELF_DESCRIBING_READERS[suffix](path)
    if suffix in _TABLE_READERS:
        return _TABLE_READERS[suffix](path, columns, include_fields)
    raise FormatError(f"expected a suffix among {' '.join(POINT_SUFFIXES)}, got {suffix!r}.")


@contextmanager
def translate_errors(path: Path) -> Iterator[None]:
    """Check the size and signature of `path`, and convert parser errors to a ValueError."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"{path}: expected a file, got a directory or device.")
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
    try:
        if not head:
            raise FormatError("the file is empty.")
        if status.st_size > MAX_BYTES:
            raise FormatError(f"its {status.st_size:,} bytes exceed the limit of {MAX_BYTES:,}.")
        check_signature(head, path.suffix.lower())
        with np.errstate(all="ignore"):  # Non-finite points are dropped and counted.
            yield
    except FormatError as error:
        location = "" if error.line is None else f", line {error.line}"
        raise ValueError(f"{path}{location}: {error}") from None
    except MemoryError:
        raise ValueError(f"{path}: its points do not fit in memory.") from None
    except BaseException as error:  # Each library has its own errors for a corrupt file.
        is_panic = type(error).__name__ == "PanicException"  # From Rust, and not an `Exception`.
        is_import_error = isinstance(error.__cause__ or error, ImportError)
        is_disk_error = isinstance(error, OSError) and error.errno in _DISK_ERRORS
        if is_import_error or is_disk_error or not (is_panic or isinstance(error, Exception)):
            raise
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        raise ValueError(f"{path}: it is corrupt or truncated ({cause}).") from error
