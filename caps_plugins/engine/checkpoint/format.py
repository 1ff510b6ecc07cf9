"""The checkpoint schema. No other module spells out its keys.

A checkpoint is mmengine's dict, restricted to the types that `weights_only=True` loads:

    state_dict                  the task model's weights
    optimizer, param_schedulers training state, in `epoch_N.pth` only
    message_hub.runtime_info    `best_score` and `history`
    meta.epoch, meta.iter       completed epochs and iterations
    meta.cfg                    the full config as text, which is parsed and never executed
    meta.dataset_meta           `classes`, `reading`, `image_size`, `parts_per_class`
    meta.caps_plugins           `format`, `config`, `max_iters`, `world_size`, `metrics`,
                                `calibration`
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from caps_plugins.engine.checkpoint.config_text import parse_config_text

type Checkpoint = dict[str, Any]
type StateDict = dict[str, Tensor]

FORMAT_VERSION = 1
BEST_CHECKPOINT = "best.pth"
LAST_CHECKPOINT_POINTER = "last_checkpoint"  # A text file that mmengine's own tools read.
PACKAGE_KEY = "caps_plugins"
NETWORK_PREFIX = "network."
# The config sections that a checkpoint embeds, so that it can be tested without the config file.
EMBEDDED_CONFIG_KEYS = ("model", "test_dataloader", "test_evaluator")
# Keys of mmengine's message hub, which saves its runtime info with each checkpoint.
BEST_SCORE_KEY, HISTORY_KEY = "best_score", "history"


class Progress(NamedTuple):
    """How far a run had come. A field is `None` if the checkpoint does not record it.

    Attributes:
        epoch: The number of completed epochs.
        iteration: The number of completed iterations.
        max_iters: The number of iterations that the run was configured for.
        world_size: The number of processes.
    """

    epoch: int
    iteration: int
    max_iters: int | None
    world_size: int | None


def list_epoch_checkpoints(work_dir: str | Path) -> dict[int, Path]:
    """Return the `epoch_N.pth` files in `work_dir` by epoch, oldest first."""
    matches = ((re.fullmatch(r"epoch_(\d+)\.pth", p.name), p) for p in Path(work_dir).glob("*.pth"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def find_resume_path(work_dir: str | Path, load_from: str | Path | None) -> str | None:
    """Return the checkpoint that `resume=True` continues from, or `None` if there is none yet.

    That is the last one in `work_dir`, unless `load_from` is an epoch checkpoint or the only file.
    """
    source, paths = Path(load_from or ""), list(list_epoch_checkpoints(work_dir).values())
    if source.is_file() and (source.name.startswith("epoch_") or not paths):
        return str(source)
    return str(paths[-1]) if paths else None


def _get_package_meta(checkpoint: Checkpoint) -> dict[str, Any]:
    return checkpoint.get("meta", {}).get(PACKAGE_KEY, {})


def get_state_dict(checkpoint: Checkpoint) -> StateDict:
    """Return the weights of `checkpoint`, which may also be a bare state dict."""
    return checkpoint.get("state_dict", checkpoint)


def get_complete_state_dict(checkpoint: Checkpoint, model: nn.Module) -> StateDict:
    """Return the weights of `checkpoint`. An export omits the losses' buffers: `model` has them."""
    if checkpoint.get("network_only") is not True:
        return get_state_dict(checkpoint)
    omitted = {k: v for k, v in model.state_dict().items() if not k.startswith(NETWORK_PREFIX)}
    return omitted | get_state_dict(checkpoint)


def set_state_dict(checkpoint: Checkpoint, state_dict: StateDict) -> None:
    """Replace the weights of `checkpoint` in place."""
    if "state_dict" not in checkpoint:
        checkpoint.clear()
    checkpoint["state_dict"] = state_dict


def get_dataset_meta(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the training dataset's `metainfo`, or an empty dict."""
    return checkpoint.get("meta", {}).get("dataset_meta") or {}


def set_dataset_meta(checkpoint: Checkpoint, dataset_meta: Mapping[str, Any]) -> None:
    """Replace the training dataset's `metainfo` in `checkpoint`."""
    checkpoint.setdefault("meta", {})["dataset_meta"] = dataset_meta


def get_class_names(checkpoint: Checkpoint) -> list[str] | None:
    """Return the names of the training classes in label order, if they are recorded."""
    class_names = get_dataset_meta(checkpoint).get("classes")
    return None if class_names is None else list(class_names)


def get_read_options(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """Return the options with which the training files were read, if they are recorded."""
    return get_dataset_meta(checkpoint).get("reading")


def get_image_size(checkpoint: Checkpoint) -> list[int] | None:
    """Return `[height, width]` of the stored training images, if they had one size."""
    return get_dataset_meta(checkpoint).get("image_size")


def get_parts_per_class(checkpoint: Checkpoint) -> list[int] | None:
    """Return each class's number of parts, for a model trained on part labels."""
    return get_dataset_meta(checkpoint).get("parts_per_class")


def get_training_config(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """Return the run's full config as plain values. It is untrusted: compare it, never build it."""
    config_text = checkpoint.get("meta", {}).get("cfg")
    return parse_config_text(config_text) if isinstance(config_text, str) else None


def get_embedded_config(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """Return the `EMBEDDED_CONFIG_KEYS` sections, unchecked. `load_embedded_config` checks them."""
    config = _get_package_meta(checkpoint).get("config") or get_training_config(checkpoint)
    if not config or not config.get("model"):
        return None
    return {key: config.get(key) for key in EMBEDDED_CONFIG_KEYS}


def get_progress(checkpoint: Checkpoint) -> Progress:
    """Return the position of a training checkpoint in its run."""
    meta, package_meta = checkpoint["meta"], _get_package_meta(checkpoint)
    return Progress(meta["epoch"], meta["iter"], *map(package_meta.get, Progress._fields[2:]))


def get_validation_metric(checkpoint: Checkpoint, name: str) -> float | None:
    """Return the validation metric `name` of the weights in a `best.pth`, if it is recorded."""
    runtime_info = checkpoint.get("message_hub", {}).get("runtime_info", {})
    history = runtime_info.get(HISTORY_KEY, {}).get(f"val/{name}", {})
    metrics = _get_package_meta(checkpoint).get("metrics", {})
    return metrics.get(name, history.get(checkpoint.get("meta", {}).get("epoch")))


def get_calibration(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """Return the serialized `Calibration` of the weights, if there is one."""
    return _get_package_meta(checkpoint).get("calibration")


def set_calibration(checkpoint: Checkpoint, calibration: dict[str, Any]) -> None:
    """Store the serialized `Calibration` of the weights in `checkpoint`."""
    checkpoint.setdefault("meta", {}).setdefault(PACKAGE_KEY, {})["calibration"] = calibration


def is_resumable(checkpoint: Checkpoint) -> bool:
    """Return whether `checkpoint` contains optimizer state."""
    return "optimizer" in checkpoint


def check_format(path: str | Path, checkpoint: Checkpoint) -> None:
    """Raise ValueError if `checkpoint`, read from `path`, is in a later release's format."""
    if (version := _get_package_meta(checkpoint).get("format", 1)) > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format {version}, but this release reads up to {FORMAT_VERSION}."
            " Upgrade caps_plugins."
        )


def load_weights(
    model: nn.Module, checkpoint: Checkpoint, path: str | Path, *, strict: bool = True
) -> None:
    """Load the weights of `checkpoint`, read from `path`, into the task model `model`.

    Raises:
        ValueError: If a shape differs, or with `strict`, if a key is missing or unexpected.
    """
    try:
        model.load_state_dict(get_complete_state_dict(checkpoint, model), strict=strict)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:200]
        raise ValueError(
            f"state_dict in {path} does not match the model ({cause}). Use the training config."
        ) from error


def remove_executable_config(checkpoint: Checkpoint) -> None:
    """Delete `meta["config"]`, which `Runner.resume` would execute as Python."""
    checkpoint.get("meta", {}).pop("config", None)


def _describe_config(cfg: Any) -> dict[str, Any]:
    config = {key: cfg.get(key) for key in EMBEDDED_CONFIG_KEYS}
    return {"format": FORMAT_VERSION, "config": to_serializable(config)}


def finalize_checkpoint(checkpoint: Checkpoint, cfg: Any, **run_info: Any) -> None:
    """Add this package's metadata to mmengine's `checkpoint` and make it serializable, in place.

    Args:
        checkpoint: The dict that `Runner.save_checkpoint` is about to write.
        cfg: The run's config, whose `EMBEDDED_CONFIG_KEYS` are embedded.
        **run_info: The optional fields of `Progress`, and the weights' validation `metrics`.
    """
    message_hub = checkpoint["message_hub"]
    message_hub["log_scalars"] = {}  # HistoryBuffer objects. The log has their values.
    message_hub["resumed_keys"] = dict.fromkeys(message_hub["runtime_info"], True)
    checkpoint["meta"][PACKAGE_KEY] = _describe_config(cfg) | run_info
    for key in checkpoint.keys() - {"state_dict", "ema_state_dict"}:
        checkpoint[key] = to_serializable(checkpoint[key])


def make_export_metadata(cfg: Any, dataset_meta: Mapping[str, Any]) -> dict[str, Any]:
    """Return what an export stores under `PACKAGE_KEY`: `format`, `config` and `dataset_meta`."""
    return _describe_config(cfg) | {"dataset_meta": to_serializable(dataset_meta)}


def make_export_checkpoint(metadata: dict[str, Any], network_weights: StateDict) -> Checkpoint:
    """Return an export's `metadata` and `network_weights` in the form of a checkpoint."""
    return {
        "meta": {PACKAGE_KEY: metadata, "dataset_meta": metadata["dataset_meta"]},
        "state_dict": {NETWORK_PREFIX + name: value for name, value in network_weights.items()},
        "network_only": True,
    }


def to_serializable(value: Any) -> Any:
    """Convert `value` to the types that `weights_only=True` accepts, dropping functions."""
    if isinstance(value, Mapping):
        named = {k: getattr(v, "__name__", v) if k == "type" else v for k, v in value.items()}
        return {key: to_serializable(item) for key, item in named.items() if not callable(item)}
    if isinstance(value, list | tuple):
        return (tuple if isinstance(value, tuple) else list)(map(to_serializable, value))
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    is_primitive = value is None or isinstance(value, bool | int | float | str | Tensor)
    return value if is_primitive else str(value)
