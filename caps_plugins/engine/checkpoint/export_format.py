"""An export on disk: a directory with `config.json` and `model.safetensors`."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load, save

from caps_plugins.engine.checkpoint.format import (
    PACKAGE_KEY,
    Checkpoint,
    StateDict,
    check_format,
    make_export_checkpoint,
)

EXPORT_CONFIG, EXPORT_WEIGHTS = "config.json", "model.safetensors"


def write_export(directory: Path, config: dict[str, Any], weights: StateDict) -> None:
    """Create `directory`, and write `config` as JSON and the network's `weights` into it."""
    directory.mkdir()
    # Not `save_file`, whose files only their owner can read.
    (directory / EXPORT_WEIGHTS).write_bytes(save(weights, metadata={"format": "pt"}))
    (directory / EXPORT_CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def read_export(directory: Path) -> Checkpoint:
    """Read the export in `directory` as a checkpoint that contains only the network's weights."""
    config_path, weights_path = directory / EXPORT_CONFIG, directory / EXPORT_WEIGHTS
    try:
        metadata = json.loads(config_path.read_bytes())[PACKAGE_KEY]
        check_format(directory, make_export_checkpoint(metadata, {}))
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise ValueError(
            f"{config_path} is not the config that `caps export` writes ({error!r})."
            " Export the model again."
        ) from error
    try:
        return make_export_checkpoint(metadata, load(weights_path.read_bytes()))
    except SafetensorError as error:
        raise ValueError(
            f"{weights_path} is truncated or not in safetensors format ({error}). Copy it again."
        ) from error
