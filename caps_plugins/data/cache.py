"""A disk cache of the arrays that are read from data files."""

import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from hashlib import sha256
from io import BytesIO
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
from tqdm import tqdm

from caps_plugins.distributed import get_rank

_MAX_LISTED_FAILURES = 20
_DIGEST_SIZE = sha256().digest_size


def read_cached(
    reader: partial[Any], sources: Sequence[tuple[Path, ...]], unit: str = "files"
) -> list[Sequence[np.ndarray]]:
    """Return `reader(*source)` for each source, from the cache where possible.

    An entry's key is the reader, its keyword arguments and the paths. The entry is valid while the
    files and the code that read them are unchanged, and is otherwise overwritten.

    Args:
        reader: Reads the paths of one source, and returns arrays.
        sources: The paths of each source.
        unit: The plural name of a source, for the progress bar and the error message.

    Raises:
        ValueError: One error that lists every source that cannot be read.
    """
    directory, is_writable = _get_cache_directory(), True
    reader_key = (reader.func.__qualname__, sorted(reader.keywords.items()))
    results, failures = [], []
    disable = True if get_rank() else None  # None shows the bar only on a terminal.
    for source in tqdm(sources, "Reading", unit=f" {unit}", delay=1, leave=False, disable=disable):
        try:
            version = _get_version(source)  # First, so a change during the read invalidates it.
            key = ascii((reader_key, [*map(os.path.abspath, source)]))
            entry = directory / sha256(key.encode()).hexdigest()
            arrays = _load_entry(entry, version)
            if arrays is None:
                arrays = reader(*source)
                is_writable = is_writable and _store_entry(entry, version, arrays)
            results.append(arrays)
        except FileNotFoundError as error:
            failures.append(f"{error.filename or source[0]} is missing.")
        except (OSError, ValueError) as error:
            failures.append(str(error))
    if len(failures) == 1:
        raise ValueError(failures[0])
    if failures:
        lines = [f"{len(failures)} of {len(sources)} {unit} cannot be read. Fix or remove them:"]
        lines += failures[:_MAX_LISTED_FAILURES]
        if len(failures) > _MAX_LISTED_FAILURES:
            lines.append(f"... and {len(failures) - _MAX_LISTED_FAILURES} more.")
        raise ValueError("\n  ".join(lines))
    return results


def _get_cache_directory() -> Path:
    cache_home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    root = os.environ.get("CAPS_CACHE") or f"{cache_home}/caps_plugins"
    return Path(os.path.expanduser(root), "clouds")


@cache
def _get_code_digest() -> bytes:
    package = Path(__file__).parents[1]
    sources = sorted(path for name in ("data", "io") for path in (package / name).rglob("*.py"))
    return sha256(b"".join(map(Path.read_bytes, sources)) + np.__version__.encode()).digest()


def _get_version(source: tuple[Path, ...]) -> bytes:
    """Identify the state of the files. `cp -p` can keep a size and an mtime, but not a ctime."""
    states = [(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, source)]
    return _get_code_digest() + repr(states).encode()


def _load_entry(entry: Path, version: bytes) -> Sequence[np.ndarray] | None:
    """Return an entry's arrays, or None if it is missing, stale or corrupt."""
    try:
        content = entry.read_bytes()
    except OSError:
        return None
    digest, body = content[:_DIGEST_SIZE], content[_DIGEST_SIZE:]
    if digest != sha256(version + body).digest():
        return None
    stream, arrays = BytesIO(body), []
    while stream.tell() < len(body):
        arrays.append(np.load(stream))
    return arrays


def _store_entry(entry: Path, version: bytes, arrays: Sequence[np.ndarray]) -> bool:
    """Write an entry atomically. Warn and return False if the cache is not writable."""
    stream = BytesIO()
    for array in arrays:
        np.save(stream, array)
    body = stream.getvalue()
    temporary_path = entry.with_name(f".{uuid4().hex}")  # Other processes may write the entry too.
    try:
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        temporary_path.write_bytes(sha256(version + body).digest() + body)
        temporary_path.replace(entry)
    except OSError as error:
        warnings.warn(
            f"Reading without a cache: {entry.parent} is not writable ({error.strerror}). Set"
            " CAPS_CACHE to another directory.",
            stacklevel=2,
        )
        return False
    finally:
        with suppress(OSError):
            temporary_path.unlink()
    return True
