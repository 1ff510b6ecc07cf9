"""Checks that a config continues the run that wrote a checkpoint."""

import math
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from mmengine.config import Config
from torch.utils.data import IterableDataset

from caps_plugins import registry
from caps_plugins.distributed import get_world_size
from caps_plugins.engine.checkpoint import format as schema
from caps_plugins.engine.checkpoint.config_text import parse_config_text
from caps_plugins.engine.checkpoint.embedded_config import find_unsafe_entries
from caps_plugins.engine.configs import apply_overrides
from caps_plugins.engine.hooks.model_config import get_dataset_classes

# The dotted keys that determine a run's weights or its best score, and the exceptions among them.
_IDENTITY_KEYS = (
    *("model.*", "train_dataloader.*", "optim_wrapper.*", "param_scheduler*", "auto_scale_lr.*"),
    *("custom_hooks*", "randomness.seed", "sync_bn", "val_dataloader.dataset.*", "val_evaluator*"),
    *("default_hooks.checkpoint.save_best", "default_hooks.checkpoint.rule"),
)
_VARIABLE_KEYS = (
    *("*.root", "*.data_root", "*.download", "*.backend", "*.precision", "*.fused", "*.foreach"),
    *("*.num_workers", "*.pin_memory", "*.persistent_workers", "*.prefetch_factor", "*.timeout"),
    "*.published_counts*",  # The checkpoint's `dataset_meta` determines the split.
    *("train_dataloader.batch_size", "train_dataloader.drop_last"),  # Checked separately.
)


def replay_overrides(cfg: Config, overrides: list[dict[str, Any]]) -> None:
    """Apply the `data` and `options` of a run's earlier invocations to `cfg`, in place.

    They come from a file in the work directory, so options that could load code are skipped.
    `check_resumable` then reports the difference.
    """
    registries = [v for v in vars(registry).values() if isinstance(v, registry.Registry)]
    allowed_types = set().union(*(components.list_names() for components in registries))
    for override in overrides:
        options = {}
        for key, value in override["options"].items():
            nested = value
            for name in reversed(key.split(".")):
                nested = {name: nested}
            if not any(find_unsafe_entries(nested, allowed_types)):
                options[key] = value
        apply_overrides(cfg, data=override["data"], options=options)


def check_resumable(cfg: Config, dataset: Any, checkpoint: schema.Checkpoint, path: Path) -> None:
    """Raise ValueError unless the prepared `cfg` and its `dataset` continue `checkpoint`'s run."""
    if not schema.is_resumable(checkpoint):
        raise ValueError(f"{path} contains no optimizer state. Resume from an epoch_N.pth.")
    if get_dataset_classes(dataset) != schema.get_class_names(checkpoint):
        raise ValueError(f"{path} was trained on other classes than this data's. Check --data.")
    progress, stored = schema.get_progress(checkpoint), schema.get_training_config(checkpoint)
    if stored and stored.get("train_dataloader"):
        # Releases that did not record the world size also removed `load_from` on resuming.
        extra_keys = ("load_from",) if progress.world_size else ()
        _check_identity(stored, parse_config_text(cfg.pretty_text) or {}, extra_keys, path)
        _check_batch_size(stored["train_dataloader"], cfg.train_dataloader, progress, path)
    if (step_count := _count_epoch_steps(cfg.train_dataloader, dataset)) is not None:
        check_epoch_length(progress, step_count, path)
    if cfg.train_cfg.get("max_epochs", math.inf) < progress.epoch:
        raise ValueError(
            f"train_cfg.max_epochs is {cfg.train_cfg.max_epochs}, but {path} has completed"
            f" {progress.epoch} epochs. Set it to at least {progress.epoch}."
        )
    schema.load_weights(registry.MODELS.build(cfg.model), checkpoint, path)


def check_epoch_length(progress: schema.Progress, step_count: int, path: str | Path) -> None:
    """Raise ValueError unless the run in `path` had `step_count` steps per epoch."""
    if progress.iteration != progress.epoch * step_count:
        raise ValueError(
            f"{path} had {progress.iteration // progress.epoch} steps per epoch, but this run has"
            f" {step_count}. Resume with the same data, or start a new run with load_from={path}."
        )


def _check_identity(stored: dict, current: dict, extra_keys: tuple[str, ...], path: Path) -> None:
    old, new = dict(_flatten_config(stored)), dict(_flatten_config(current))
    for pattern in (*_IDENTITY_KEYS, *extra_keys):
        for key in sorted(key for key in old.keys() | new.keys() if fnmatchcase(key, pattern)):
            is_variable = any(fnmatchcase(key, variable) for variable in _VARIABLE_KEYS)
            if old.get(key) != new.get(key) and not is_variable:
                raise ValueError(
                    f"Cannot resume {path}: {key} is {new.get(key)!r}, but the run used"
                    f" {old.get(key)!r}. Restore that value, or start a new run from its weights"
                    f" with another --work-dir and --cfg-options load_from={path}."
                )


def _flatten_config(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the leaves of a nested config by dotted key. List indices are keys, too."""
    if isinstance(value, Mapping | list | tuple):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flatten_config(item, f"{key}.{name}" if key else str(name))
    elif key.endswith(".type") and isinstance(value, str):
        yield key, value.removeprefix("caps_plugins.")
    else:
        yield key, value


def _check_batch_size(
    stored_loader: Mapping, loader: Mapping, progress: schema.Progress, path: Path
) -> None:
    old_size = stored_loader.get("batch_size", 1) * (progress.world_size or get_world_size())
    new_size = loader.get("batch_size", 1) * get_world_size()
    if old_size != new_size:
        raise ValueError(
            f"Cannot resume {path}: train_dataloader.batch_size times the number of processes is"
            f" {new_size}, but the run used {old_size}."
        )


def _count_epoch_steps(loader: Mapping, dataset: Any) -> int | None:
    """Return the length of the data loader, or `None` if only building it can tell."""
    is_default = (loader.get("sampler") or {}).get("type") == "DefaultSampler"
    is_customized = loader.get("batch_sampler") or loader.get("num_batch_per_epoch")
    if not is_default or is_customized or isinstance(dataset, IterableDataset):
        return None
    batch_count = math.ceil(len(dataset) / get_world_size()) / loader.get("batch_size", 1)
    return math.floor(batch_count) if loader.get("drop_last") else math.ceil(batch_count)
