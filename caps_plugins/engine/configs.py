"""Loading of configs, and the overrides that the command line applies to them."""

from argparse import Namespace
from collections.abc import Iterable, Mapping
from copy import deepcopy
from inspect import signature
from pathlib import Path
from typing import Any

from mmengine.config import Config, DictAction

from caps_plugins.checks import check_choice

type ConfigSource = str | Path | Config

DATALOADERS = ("train_dataloader", "val_dataloader", "test_dataloader")
# Dataset arguments that determine how a file is read, and how training data is divided.
_SPLIT_OPTIONS = ("val_fraction", "val_shards", "published_counts")
_READ_OPTIONS = ("up", "normals", "points", "columns", "channels", "bit_depth", "label_field")
# Top-level keys that a runner reads besides the arguments of its constructor.
_EXTRA_RUNNER_KEYS = (
    "activation_checkpointing",
    "compile",
    "cuda_graph",
    "custom_imports",
    "device",
    "device_data",
    "efficient_conv_bn_eval",
    "find_unused_parameters",
    "model_wrapper_cfg",
    "runner_type",
    "sync_bn",
    "tensorboard",
)


def get_config_directory() -> Path:
    """Return the directory of the shipped configs: in a wheel's package, or beside a checkout's."""
    package = Path(__file__).parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def list_configs() -> dict[str, Path]:
    """Return the paths of the shipped configs by name."""
    return {path.stem: path for path in sorted(get_config_directory().glob("[!_]*/*.py"))}


def get_config_path(name: str) -> str:
    """Return the absolute path of the shipped config `name`, for another config's `_base_`.

    mmengine evaluates `_base_` before the rest of the file, so the import must be inline:
    `_base_ = __import__("caps_plugins").engine.get_config_path("pointcaps_folder")`.
    """
    paths = list_configs()
    check_choice("config", name, paths)
    return str(paths[name])


def parse_options(pairs: Iterable[str]) -> dict[str, Any]:
    """Parse `KEY=VALUE` `pairs` in mmengine's syntax: `["a.b=1"]` gives `{"a.b": 1}`."""
    pairs = list(pairs)
    for pair in pairs:
        if pair.find("=") < 1:
            raise ValueError(f"An option must look like train_cfg.max_epochs=5, got {pair!r}.")
    namespace = Namespace(options={})
    DictAction([], "options")(None, namespace, pairs)
    return namespace.options


def load_config(
    config: ConfigSource,
    *,
    data: str | Path | None = None,
    options: Mapping[str, Any] | None = None,
) -> Config:
    """Return a new config with overrides applied.

    Args:
        config: A shipped config's name, a `Config`, or a config file, which is executed.
        data: The `root` directory of every dataset.
        options: Values by dotted key, such as `{"train_cfg.max_epochs": 5}`.
    """
    if isinstance(config, Config):
        cfg = deepcopy(config)
    elif Path(config).is_file():
        cfg = _read_config_file(config)
    elif Path(config).suffix or len(Path(config).parts) > 1:
        raise FileNotFoundError(
            f"There is no config file {config}. `caps list` names the shipped ones."
        )
    else:
        cfg = Config.fromfile(get_config_path(str(config)))
    apply_overrides(cfg, data=data, options=options)
    return cfg


def _read_config_file(path: str | Path) -> Config:
    try:
        return Config.fromfile(path)
    except (AssertionError, ValueError) as error:
        if "caps_plugins::" not in Path(path).read_text(encoding="utf-8"):
            raise
        raise ValueError(
            f"{path} uses `caps_plugins::`, a form that mmengine limits to OpenMMLab's packages."
            ' Write: _base_ = __import__("caps_plugins").engine.get_config_path("NAME")'
        ) from error


def apply_overrides(
    cfg: Config, *, data: str | Path | None, options: Mapping[str, Any] | None
) -> None:
    """Set each dataset's `root` to `data` and merge the dotted `options` into `cfg`, in place.

    The validation and test datasets then follow the training dataset's read and split options.
    """
    for dataset in get_dataset_configs(cfg) if data is not None else ():
        if "root" not in dataset:
            raise ValueError(f"{dataset['type']} has no `root` in this config. Remove --data.")
        dataset["root"] = str(Path(str(data)).expanduser().absolute())
    for section in {key.split(".")[0] for key in options or {}} - set(cfg):
        from mmengine.runner import Runner

        known_keys = {*cfg, *signature(Runner).parameters, *_EXTRA_RUNNER_KEYS}
        check_choice("config key", section, known_keys)
    previous = {name: dict(cfg[name].dataset) for name in DATALOADERS if cfg.get(name)}
    cfg.merge_from_dict(dict(options or {}))
    if isinstance((cfg.get("model") or {}).get("network"), str):  # A timm model's name.
        cfg.model.network = {"type": cfg.model.network, "num_classes": None}
    cfg.merge_from_dict(list_inherited_options(cfg, previous))


def list_inherited_options(
    cfg: Config, previous: Mapping[str, Mapping[str, Any]] | None = None
) -> dict[str, Any]:
    """Return the values, by dotted key, that other datasets must take from the training dataset.

    A dataset with the same `type` and `root` takes the read options that it does not set. A
    `"val"` split also takes the split options: with others it would overlap the training split.

    Args:
        cfg: The config.
        previous: Each data loader's dataset config before the latest overrides. A read option
            that equaled the training dataset's then, and was not overridden, keeps following it.
    """
    if not cfg.get("train_dataloader"):
        return {}
    training, previous = cfg.train_dataloader.dataset, previous or {}
    inherited: dict[str, Any] = {}
    previous_training = previous.get("train_dataloader", training)
    for name in filter(cfg.get, DATALOADERS[1:]):
        dataset = cfg[name].dataset
        if any(dataset.get(key) != training.get(key) for key in ("type", "root")):
            continue
        old = previous.get(name, dataset)
        keys = [
            key
            for key in _READ_OPTIONS
            if key not in dataset or dataset[key] == old.get(key) == previous_training.get(key)
        ]
        for key in _SPLIT_OPTIONS if dataset.get("split") == "val" else ():
            is_overridden = dataset.get(key) != old.get(key)
            if dataset.get(key) != training.get(key) and (is_overridden or key not in training):
                raise ValueError(f"Set {key} in train_dataloader.dataset, not in {name}.dataset.")
            keys.append(key)
        inherited |= {
            f"{name}.dataset.{key}": training[key]
            for key in keys
            if key in training and dataset.get(key) != training[key]
        }
    return inherited


def get_dataset_configs(cfg: Config) -> list[dict]:
    """Return the dataset config of each data loader in `cfg`."""
    return [cfg[name]["dataset"] for name in DATALOADERS if cfg.get(name)]
