"""Validation and resolution of a training config, before anything is written."""

import inspect
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, NamedTuple

from mmengine.config import Config
from mmengine.runner import set_random_seed

from caps_plugins import data, registry
from caps_plugins.distributed import get_launcher, get_world_size
from caps_plugins.engine.configs import get_dataset_configs
from caps_plugins.engine.hooks.model_config import resolve_model_config
from caps_plugins.engine.training.parallel import check_sync_batchnorm, select_device


class PreparedConfig(NamedTuple):
    """A resolved config, and the training dataset that was built to resolve it."""

    cfg: Config
    dataset: Any


def prepare_training_config(
    cfg: Config, *, download: bool = False, dataset_meta: Mapping[str, Any] | None = None
) -> PreparedConfig:
    """Return a copy of `cfg` in which every value that depends on the data is resolved.

    Args:
        cfg: The config, with its overrides applied. It is not modified.
        download: Let a torchvision dataset download its files.
        dataset_meta: The `metainfo` in the checkpoint of a resumed run, which records its split.
    """
    cfg = deepcopy(cfg)
    _check_components(cfg)
    check_sync_batchnorm(cfg.get("sync_bn"), select_device(cfg.get("device"), get_launcher()))
    dataset = _build_training_dataset(cfg, download, dataset_meta)
    cfg.model = resolve_model_config(cfg.model, dataset)
    _keep_only_batch(cfg, dataset)
    _disable_empty_validation(cfg, dataset)
    cfg.launcher = get_launcher()
    cfg.setdefault("runner_type", "caps_plugins.CapsRunner")
    return PreparedConfig(cfg, dataset)


def restore_split(dataset_cfg: dict, dataset_meta: Mapping[str, Any] | None) -> dict:
    """Return a copy of `dataset_cfg` that reproduces the split recorded in `dataset_meta`."""
    if not dataset_meta:
        return dict(dataset_cfg)
    return data.add_dataset_meta(dataset_cfg, _get_dataset_class(dataset_cfg), dataset_meta)


def _get_dataset_class(dataset_cfg: dict) -> Any:
    name = dataset_cfg["type"]
    return registry.DATASETS.get(name) if isinstance(name, str) else name


def _check_components(cfg: Config) -> None:
    """Raise ValueError for a missing section, or an unknown `type` that mmengine would build."""
    for key in ("model", "train_dataloader", "train_cfg", "optim_wrapper"):
        if not cfg.get(key):
            raise ValueError(f"The config has no `{key}`. Start from `caps config NAME`.")
    sections = {
        registry.MODELS: [cfg.model],
        registry.DATASETS: get_dataset_configs(cfg),
        registry.OPTIM_WRAPPERS: [cfg.optim_wrapper],
        registry.OPTIMIZERS: [cfg.optim_wrapper.get("optimizer")],
        registry.PARAM_SCHEDULERS: [cfg.get("param_scheduler")],
        registry.METRICS: [cfg.get("val_evaluator"), cfg.get("test_evaluator")],
        registry.HOOKS: [*(cfg.get("default_hooks") or {}).values(), cfg.get("custom_hooks")],
    }
    for components, values in sections.items():
        for value in values:
            for component_cfg in value if isinstance(value, list | tuple) else [value]:
                components.check_type(component_cfg)


def _build_training_dataset(
    cfg: Config, download: bool, dataset_meta: Mapping[str, Any] | None
) -> Any:
    dataset_cfg = restore_split(cfg.train_dataloader.dataset, dataset_meta)
    if download:
        if "download" not in inspect.signature(_get_dataset_class(dataset_cfg)).parameters:
            raise ValueError(
                f"--download is for torchvision's datasets, not {dataset_cfg['type']}."
            )
        dataset_cfg["download"] = True
    if (seed := (cfg.get("randomness") or {}).get("seed")) is not None:
        set_random_seed(seed)  # The run trains on this object.
    return registry.DATASETS.build(dataset_cfg)


def _keep_only_batch(cfg: Config, dataset: Any) -> None:
    """Turn `drop_last` off if the dataset is smaller than one batch."""
    loader = cfg.train_dataloader
    if loader.get("drop_last") and len(dataset) < loader.get("batch_size", 1) * get_world_size():
        loader.drop_last = False


def _disable_empty_validation(cfg: Config, dataset: Any) -> None:
    """Remove validation if its split would be empty because training needs every sample."""
    validation = (cfg.get("val_dataloader") or {}).get("dataset", {})
    training = cfg.train_dataloader.dataset
    is_same_source = all(validation.get(key) == training.get(key) for key in ("type", "root"))
    is_split = is_same_source and validation.get("split") == "val"
    if (
        is_split
        and isinstance(dataset, data.LabelledDataset)
        and len(dataset) == len(dataset.labels)
    ):
        cfg.val_dataloader = cfg.val_cfg = cfg.val_evaluator = None
