"""The trained models that ship with the package. Each is a directory written by `caps export`."""

import json
from hashlib import sha256
from pathlib import Path
from typing import Any

from caps_plugins.checks import check_choice

_PACKAGE = Path(__file__).parent
# A wheel has the zoo inside the package, a checkout beside it.
ROOT = _PACKAGE / "zoo_files" if (_PACKAGE / "zoo_files").is_dir() else _PACKAGE.parent / "registry"


def index() -> dict[str, dict[str, Any]]:
    """Return each entry's checksums, results, training command, hardware and data license."""
    return json.loads((ROOT / "index.json").read_bytes())


def list_models() -> list[str]:
    """Return the names of the zoo's entries."""
    return list(index())


def get_directory(name: str) -> Path:
    """Return the directory of the entry `name`, after verifying its files' checksums."""
    check_choice("zoo entry", name, list_models())
    for file, expected in index()[name]["sha256"].items():
        if sha256((ROOT / name / file).read_bytes()).hexdigest() != expected:
            raise ValueError(
                f"{ROOT / name / file} does not match its checksum. Reinstall caps_plugins."
            )
    return ROOT / name
