"""The fine-tuning command: a config derived from a trained model, passed to `train`."""

import math
from collections.abc import Mapping
from inspect import signature
from pathlib import Path
from typing import Any

from mmengine.config import Config
from torch import nn

from caps_plugins import zoo
from caps_plugins.engine.checkpoint.format import NETWORK_PREFIX, get_read_options
from caps_plugins.engine.checkpoint.loading import TrainedModel, find_model
from caps_plugins.engine.configs import DATALOADERS, get_config_directory, load_config
from caps_plugins.engine.hooks.model_config import get_timm_data_config
from caps_plugins.engine.training.train import train
from caps_plugins.models.class_axes import find_class_axes
from caps_plugins.registry import MODELS, is_timm_model

# For each segmentation network: the classifier with the same encoder, and a config that trains it.
_SEGMENTER_CLASSIFIERS = {
    "PointCapsProbe": ("PointCaps", "pointcaps_modelnet40"),
    "PointCapsScanSegmenter": ("PointCapsScan", "pointcaps_scan_modelnet40"),
    "PointCapsSegmenter": ("PointCaps", "pointcaps_modelnet40"),
    "PointCapsV2Segmenter": ("PointCapsV2", "pointcapsv2_modelnet40"),
}
_SEGMENTER_ARGUMENTS = ("parts_per_class", "stem", "width")
_PRETRAINED_LR_FACTOR = 0.1


def finetune(
    model: str | Path,
    *,
    data: str | Path,
    work_dir: str | Path | None = None,
    freeze: bool = False,
    resume: bool = False,
    device: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Path:
    """Fine-tune a trained model as a classifier of the classes in `data`.

    The input size, normalization and read options come from `model`. Its classifier is rebuilt,
    and a class with a known name starts from its trained weights.

    Args:
        model: A zoo name, a work directory, a checkpoint, an export, or the name of a timm model,
            which gets a capsule head.
        data: A directory of point files or images, with a subdirectory for each class.
        work_dir: The output directory. By default `work_dirs/<model>_<data>`.
        freeze: Train only the classifier.
        resume: Continue the run in `work_dir`.
        device: Such as `"cpu"` or `"cuda:1"`. By default CUDA if it is available.
        options: Config values by dotted key, such as `{"train_cfg.max_epochs": 5}`.

    Returns:
        The work directory.
    """
    cfg = make_finetuning_config(model, freeze=freeze)
    names = (Path(path).expanduser().absolute().name for path in (model, data))
    cfg.work_dir = f"work_dirs/{'_'.join(names)}"
    return train(cfg, data=data, work_dir=work_dir, resume=resume, device=device, options=options)


def make_finetuning_config(model: str | Path, *, freeze: bool = False) -> Config:
    """Return the config that fine-tunes `model`, or with `freeze` only its classifier."""
    try:
        find_model(model)
    except FileNotFoundError as error:
        if not (is_timm_model(str(model)) or str(model).startswith(("hf-hub:", "local-dir:"))):
            raise FileNotFoundError(f"{error} A timm model's name also works.") from error
        return _make_timm_config(str(model), freeze)

    trained = TrainedModel.open(model)
    task = trained.build()
    if not hasattr(getattr(task, "network", None), "reset_classifier"):
        raise ValueError(f"The network in {trained.path} has no `reset_classifier` method.")
    cfg = _load_recipe(task.modality)
    is_zoo_entry = trained.path.parent == zoo.ROOT
    cfg.load_from = trained.path.name if is_zoo_entry else str(trained.path.absolute())
    if classifier_cfg := _convert_segmenter(trained.cfg.model.network):
        cfg.model, cfg.default_hooks.class_matching.strict = classifier_cfg, False
        network = MODELS.build(cfg.model.network)
    else:
        cfg.model, network = trained.cfg.model, task.network
        cfg.val_evaluator = cfg.test_evaluator = trained.cfg.test_evaluator
    if "up_weight" in signature(MODELS.get(cfg.model.type)).parameters:
        cfg.model.up_weight = 0.0  # That loss assumes upright training clouds.
    if task.modality == "image":
        _inherit_image_input(cfg, trained, task)
    else:
        _inherit_cloud_input(cfg, trained)
    if "frozen" in cfg.model.network:
        cfg.model.network.frozen = freeze

    new_modules = dict(network.named_children()).keys() - dict(task.network.named_children())
    head_names = {key.partition(".")[0] for key in find_class_axes(network)}
    if layer_name := _find_probe_layer(network, cfg.model):
        cfg.custom_hooks.append({"type": "LinearProbeHook", "layer": layer_name})
        if freeze:
            head_names = {name for name in head_names if not layer_name.startswith(name)}
            head_names.add(layer_name)
    _configure_head(cfg, sorted(head_names | new_modules), freeze)
    cfg.model.network.num_classes = None
    return cfg


def _load_recipe(modality: str) -> Config:
    return load_config(get_config_directory() / "_base_" / f"finetune_{modality}.py")


def _make_timm_config(name: str, freeze: bool) -> Config:
    cfg = _load_recipe("image")
    cfg.model = load_config("capsule_head_folder").model
    cfg.model.network.update(backbone=name, frozen=freeze)
    data_config: Any = get_timm_data_config(cfg.model.network)
    channels, *size = data_config["input_size"]
    cfg.model.network.in_chans = channels
    resized = [math.floor(side / data_config["crop_pct"]) for side in size]
    is_squashed = data_config["crop_mode"] == "squash" or size[0] != size[1]
    resize = {"type": "Resize", "size": resized if is_squashed else resized[0]}
    resize["interpolation"] = data_config["interpolation"]
    _set_image_pipeline(cfg, [resize, {"type": "CenterCrop", "size": size}], channels, min(size))
    _configure_head(cfg, ["head"], freeze)
    return cfg


def _convert_segmenter(network_cfg: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the model config of a classifier with a segmenter's encoder, or `None` for others."""
    if (name := network_cfg["type"].removeprefix("caps_plugins.")) not in _SEGMENTER_CLASSIFIERS:
        return None
    classifier_type, config_name = _SEGMENTER_CLASSIFIERS[name]
    arguments = {k: value for k, value in network_cfg.items() if k not in _SEGMENTER_ARGUMENTS}
    arguments |= {"type": classifier_type, "num_classes": len(network_cfg["parts_per_class"])}
    return {**load_config(config_name).model, "network": arguments}


def _find_probe_layer(network: Any, model_cfg: Mapping[str, Any]) -> str | None:
    """Return the name of the linear layer that outputs the logits of a softmax, if there is one."""
    loss = model_cfg.get("loss") or model_cfg.get("class_loss") or {}
    layer = network.get_classifier() if hasattr(network, "get_classifier") else None
    uses_softmax = not str(loss.get("type")).endswith(("MarginLoss", "SpreadLoss"))
    if not (uses_softmax and isinstance(layer, nn.Linear) and layer.bias is not None):
        return None
    return next(name for name, module in network.named_modules() if module is layer)


def _configure_head(cfg: Config, head_names: list[str], freeze: bool) -> None:
    """Train the network's modules `head_names` at the full rate, and others slowly or not."""
    factors = {NETWORK_PREFIX: _PRETRAINED_LR_FACTOR} | {
        NETWORK_PREFIX + n: 1.0 for n in head_names
    }
    cfg.optim_wrapper.paramwise_cfg.custom_keys = {k: {"lr_mult": v} for k, v in factors.items()}
    if freeze:
        cfg.custom_hooks[0].trainable = head_names
        cfg.find_unused_parameters = True


def _inherit_cloud_input(cfg: Config, trained: TrainedModel) -> None:
    source = (trained.cfg.test_dataloader or {}).get("dataset", {})
    read_options = {**source, **(get_read_options(trained.checkpoint) or {})}
    # The up axis and the columns describe files, so only a run on a user's files passes them on.
    is_directory_run = str(source.get("type")).endswith("PointFolder")
    keys = ("points", "normals", *(("up", "columns") if is_directory_run else ()))
    shared = {key: read_options[key] for key in keys if read_options.get(key) is not None}
    pipeline = list(source.get("pipeline", ()))
    augmentations = cfg.train_dataloader.dataset.pipeline
    for name in DATALOADERS:
        cfg[name].dataset.update(shared, pipeline=pipeline)
    sampled = [{**s, "random": True} if "random" in s else s for s in pipeline]
    cfg.train_dataloader.dataset.pipeline = [*sampled, *augmentations]


def _inherit_image_input(cfg: Config, trained: TrainedModel, task: Any) -> None:
    inputs = task.build_input_pipeline(trained.cfg, trained.dataset_meta, {})
    pipeline = list(inputs.dataset_config.get("pipeline", ()))
    # The steps that bring a file to the size at which the training images were stored.
    sizing = inputs.transforms[: len(inputs.transforms) - len(pipeline)]
    steps = [{"type": type(step).__name__, "size": list(step.size)} for step in sizing]
    _set_image_pipeline(cfg, steps + pipeline, inputs.channels, min(inputs.compute_output_size()))


def _set_image_pipeline(cfg: Config, pipeline: list[dict], channels: int, size: int) -> None:
    """Use `pipeline` for all splits, and augment by shifts only: a flip can change a class."""
    if channels not in (1, 3):
        raise ValueError(f"The model takes {channels} channels, but image files have 1 or 3.")
    for name in DATALOADERS:
        cfg[name].dataset.update(channels=channels, pipeline=pipeline)
    if "data_preprocessor" in signature(MODELS.get(cfg.model["type"])).parameters:
        source = cfg.model.get("data_preprocessor") or {}
        statistics = {key: source[key] for key in ("mean", "std") if key in source}
        shift = max(1, size // 16)
        cfg.model.data_preprocessor = {
            "type": "AugmentingPreprocessor",
            "shift": shift,
            **statistics,
        }
