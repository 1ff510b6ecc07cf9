"""Imports of the packages that are not installed on every Python version."""

from importlib import import_module
from pathlib import Path
from types import ModuleType


def import_optional_package(package: str, path: str | Path) -> ModuleType:
    """Import `package`, or raise a ValueError that names it and the file `path` that needs it."""
    try:
        return import_module(package)
    except ImportError as error:
        raise ValueError(
            f"{path}: this file requires the package {package}, which cannot be imported. Run"
            f" `pip install {package}`, or use Python 3.14 if it has no wheel for your version."
        ) from error
