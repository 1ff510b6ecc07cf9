"""A run's work directory: its selection, its lock, and which files in it the run may replace."""

import errno
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from mmengine.config import Config

from caps_plugins.atomic_write import write_atomically
from caps_plugins.distributed import get_rank
from caps_plugins.engine.checkpoint.format import (
    BEST_CHECKPOINT,
    LAST_CHECKPOINT_POINTER,
    PACKAGE_KEY,
    list_epoch_checkpoints,
)
from caps_plugins.engine.hooks.progress import CURVES_FILE

CONFIG_FILE, LOG_FILE, MANIFEST_FILE, LOCK_FILE = "config.py", "run.log", "run.json", ".lock"
# Config keys that describe one invocation. They are never written to `config.py`.
RUN_STATE_KEYS = ("work_dir", "resume", "launcher", "device")
_OUTPUT_FILES = (
    *(CONFIG_FILE, LOG_FILE, MANIFEST_FILE),
    *(CURVES_FILE, BEST_CHECKPOINT, LAST_CHECKPOINT_POINTER),
)
_CONFIG_HEADER = "# Written by caps_plugins, which never replaces an edited copy. Checksum: {}\n"


def get_owning_work_dir(cfg: Config) -> Path | None:
    """Return the work directory whose `config.py` was loaded as `cfg`, if there is one."""
    path = Path(cfg.filename or "run").absolute()
    return path.parent if path.name == CONFIG_FILE and _is_work_dir(path.parent) else None


def select_work_dir(cfg: Config, requested: str | Path | None) -> Path:
    """Return `requested`, else the run that owns `cfg`, its `work_dir`, or `work_dirs/<name>`."""
    default = cfg.get("work_dir") or f"work_dirs/{Path(cfg.filename or 'run').stem}"
    return Path(requested or get_owning_work_dir(cfg) or default).expanduser().absolute()


def read_overrides(work_dir: Path) -> list[dict[str, Any]] | None:
    """Return the `data` and `options` of each invocation of the run, or `None` without a record."""
    try:
        return list(json.loads((work_dir / MANIFEST_FILE).read_bytes())[PACKAGE_KEY]["overrides"])
    except (
        FileNotFoundError,
        IsADirectoryError,
        NotADirectoryError,
        ValueError,
        LookupError,
        TypeError,
    ):
        return None


def _is_work_dir(directory: Path) -> bool:
    """Return whether a run wrote to `directory`. A bare runner writes no manifest."""
    has_run_files = all(
        (directory / name).is_file() for name in (LOG_FILE, LAST_CHECKPOINT_POINTER)
    )
    return has_run_files or read_overrides(directory) is not None


def check_work_dir(work_dir: Path, *, resume: bool) -> Path | None:
    """Raise unless training in `work_dir` would replace only this run's own files.

    Returns:
        The checkpoint to resume from, or `None` to start at the first epoch.
    """
    # Listed before the manifest is read, since rank 0 writes the manifest before these files.
    existing_names = [name for name in _OUTPUT_FILES if os.path.lexists(work_dir / name)]
    checkpoints = list(list_epoch_checkpoints(work_dir).values())
    is_work_dir = _is_work_dir(work_dir)
    if checkpoints and not resume:
        raise FileExistsError(
            f"{work_dir} already contains a run. Add --resume, or pass another --work-dir."
        )
    if not checkpoints and BEST_CHECKPOINT in existing_names:
        raise FileExistsError(
            f"{work_dir} contains {BEST_CHECKPOINT}, but no epoch_N.pth to resume from. Pass"
            " another --work-dir."
        )
    if resume and not checkpoints and not is_work_dir:
        raise FileNotFoundError(
            f"{work_dir} contains no run to resume. Check --work-dir, or remove --resume."
        )
    # Checkpoints that were copied on their own may come with these, which resuming preserves.
    preserved_names = (CONFIG_FILE, BEST_CHECKPOINT) if checkpoints else ()
    for name in () if is_work_dir else existing_names:
        if name not in preserved_names:
            raise FileExistsError(
                f"{work_dir / name} exists, and training would replace it. Pass another --work-dir."
            )
    return checkpoints[-1] if checkpoints else None


def write_overrides(work_dir: Path, overrides: list[dict[str, Any]]) -> None:
    """Write the manifest, which marks `work_dir` as a run's and records its `overrides`."""
    with write_atomically(work_dir / MANIFEST_FILE, overwrite=True) as path:
        text = json.dumps({PACKAGE_KEY: {"overrides": overrides}}, indent=2)
        path.write_text(text + "\n", encoding="utf-8")


def _add_header(config_text: bytes) -> bytes:
    return _CONFIG_HEADER.format(sha256(config_text).hexdigest()[:16]).encode() + config_text


def write_config(work_dir: Path, cfg: Config) -> None:
    """Write `cfg` without its run state to `config.py`, unless someone else wrote that file."""
    path = work_dir / CONFIG_FILE
    if os.path.lexists(path):
        content = path.read_bytes() if path.is_file() and not path.is_symlink() else b""
        if content != _add_header(content.partition(b"\n")[2]):
            return
    values = {key: value for key, value in cfg.to_dict().items() if key not in RUN_STATE_KEYS}
    with write_atomically(path, overwrite=True) as temporary_path:
        temporary_path.write_bytes(_add_header(Config(values).pretty_text.encode()))


@contextmanager
def lock_work_dir(work_dir: Path) -> Iterator[None]:
    """Create and lock `work_dir`. The system releases the lock if the process is killed."""
    lock = FileLock(work_dir / LOCK_FILE, timeout=0)
    try:
        if get_rank() == 0:
            work_dir.mkdir(parents=True, exist_ok=True)
            lock.acquire()
            for name in (*_OUTPUT_FILES, "epoch_*.pth"):
                for path in work_dir.glob(f".partial*-{name}"):  # Left by a killed process.
                    path.unlink()
        yield
    except Timeout as error:
        if error.lock_file != lock.lock_file:
            raise
        raise FileExistsError(
            f"Another run is training in {work_dir} now. Stop it, or pass another --work-dir."
        ) from error
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OSError(
            f"Cannot write to {work_dir} ({error.strerror}). Completed epochs are saved: free disk"
            " space or move the directory, then add --resume."
        ) from error
    finally:
        lock.release()
