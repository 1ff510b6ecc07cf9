"""The config that a checkpoint embeds, restricted to registered components."""

from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

from mmengine.config import Config

from caps_plugins import registry
from caps_plugins.engine.checkpoint.format import Checkpoint, get_embedded_config
from caps_plugins.engine.configs import ConfigSource, load_config

# Config keys whose value makes mmengine or timm import a module or open a file or URL.
_LOADING_KEYS = frozenset(
    {"_scope_", "collect_dir", "constructor", "custom_imports", "init_cfg", "runner_type"}
    | {"cache_dir", "checkpoint_path", "pretrained_cfg", "pretrained_cfg_overlay"}
)
_INFERENCE_REGISTRIES = (
    registry.MODELS,
    registry.ROUTINGS,
    registry.DATASETS,
    registry.METRICS,
    registry.FUNCTIONS,
    registry.TRANSFORMS,  # Last, because it imports torchvision for a name that it lacks.
)


class _InferenceTypes:
    """The names that an embedded config may use as a `type`."""

    def __contains__(self, name: Any) -> bool:
        registries = _INFERENCE_REGISTRIES
        return name == "DefaultSampler" or any(item.has_local_name(name) for item in registries)


def load_embedded_config(
    checkpoint: Checkpoint, path: Path, trusted_config: ConfigSource | None
) -> Config:
    """Return a config that is safe to build and that describes the checkpoint's model.

    mmengine imports and calls any dotted name that a config gives as a `type`. A checkpoint may
    come from anyone, so its config can name registered components only.

    Args:
        checkpoint: The loaded checkpoint.
        path: Its path, for error messages.
        trusted_config: A config to use instead of the embedded one, without that restriction.
    """
    embedded = get_embedded_config(checkpoint)
    if trusted_config is not None:
        cfg = load_config(trusted_config)
        network = cfg.model.get("network", {})
        if embedded and network:
            _copy_resolved_values(embedded["model"], cfg.model)
    elif embedded is None:
        raise ValueError(f"{path} embeds no config. Pass the training config with --config.")
    else:
        for key, value in find_unsafe_entries(_omit_timm_name(embedded), _InferenceTypes()):
            raise ValueError(
                f"{path} asks for {key}={value!r}, which caps_plugins has not registered. If you"
                " trust the run, pass its config.py with --config."
            )
        cfg = Config(embedded)
        (cfg.test_dataloader or {}).get("dataset", {}).pop("download", None)
    if "pretrained" in cfg.model.get("network", {}):
        cfg.model.network.pretrained = False  # The checkpoint's weights replace the backbone's.
    return cfg


def _copy_resolved_values(embedded_model: dict, model_cfg: Any) -> None:
    """Fill in the class count, the scene schema and the normalization that training resolved."""
    if model_cfg.get("schema", {}) is None:
        model_cfg.schema = embedded_model.get("schema")
        model_cfg.network.in_channels = embedded_model["network"].get("in_channels")
    if model_cfg.network.get("num_classes", 0) is None:
        model_cfg.network.num_classes = embedded_model["network"]["num_classes"]
    resolved = embedded_model.get("data_preprocessor") or {}
    if statistics := {key: resolved[key] for key in ("mean", "std") if key in resolved}:
        configured = model_cfg.get("data_preprocessor") or {"type": "ImagePreprocessor"}
        model_cfg.data_preprocessor = statistics | dict(configured)


def _omit_timm_name(config: dict) -> dict:
    """Return `config` without the network's `type` if timm builds that, which imports nothing."""
    network = config["model"].get("network")
    if not isinstance(network, dict) or not registry.is_timm_model(network.get("type")):
        return config
    arguments = {key: value for key, value in network.items() if key != "type"}
    return {**config, "model": {**config["model"], "network": arguments}}


def find_unsafe_entries(config: Any, allowed_types: Container[str]) -> Iterator[tuple[str, Any]]:
    """Yield each `(key, value)` in the nested `config` that could load code or files.

    Args:
        config: Dicts, lists and tuples of config values.
        allowed_types: The names that a `type` key may have, with or without this package's scope.
    """
    if isinstance(config, dict):
        for key, value in config.items():
            is_unknown_type = key == "type" and not (
                isinstance(value, str) and value.removeprefix("caps_plugins.") in allowed_types
            )
            if key in _LOADING_KEYS or is_unknown_type:
                yield key, value
            yield from find_unsafe_entries(value, allowed_types)
    elif isinstance(config, list | tuple):
        for item in config:
            yield from find_unsafe_entries(item, allowed_types)
    elif isinstance(config, str) and "{{" in config:
        yield "template", config  # mmengine would substitute it into the source of a `config.py`.
