"""Hooks that fit a model and its initial weights to the data, on any mmengine runner."""

from typing import Any

from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from mmengine.optim import BaseOptimWrapper
from mmengine.runner import Runner
from torch import nn

from caps_plugins.engine.checkpoint import format as schema
from caps_plugins.engine.checkpoint.transfer import match_class_names, transfer_weights
from caps_plugins.engine.configs import list_inherited_options
from caps_plugins.engine.hooks.model_config import get_dataset_classes, resolve_model_config
from caps_plugins.registry import HOOKS


def get_unwrapped_model(runner: Runner) -> Any:
    """Return the runner's model without its DDP wrapper."""
    return runner.model.module if is_model_wrapper(runner.model) else runner.model


def is_training(runner: Runner) -> bool:
    """Return whether `runner.train()` has been called, from `before_run` on."""
    return isinstance(runner.optim_wrapper, BaseOptimWrapper)


def is_resuming(runner: Runner, checkpoint: schema.Checkpoint) -> bool:
    """Return whether `runner` loads `checkpoint` to continue its run, not as initial weights."""
    is_requested = getattr(runner, "is_resuming", runner.cfg.get("resume"))
    return bool(is_requested) and is_training(runner) and schema.is_resumable(checkpoint)


def _get_dataset(runner: Runner) -> Any:
    """Return the dataset whose labels the model must predict."""
    if is_training(runner):
        return runner.train_dataloader.dataset
    has_test_data = runner.cfg.get("test_dataloader")
    return (runner.test_dataloader if has_test_data else runner.val_dataloader).dataset


@HOOKS.register_module()
class ModelSetupHook(Hook):
    """Resolve `num_classes=None` and a timm backbone's normalization once the data is loaded.

    mmengine builds the model before the data, so the hook builds the model, the optimizer and the
    schedulers again if the config leaves such a value open. `caps train` resolves them in advance.
    """

    priority = "HIGHEST"

    def before_run(self, runner: Runner) -> None:
        cfg = runner.cfg
        for key, value in list_inherited_options(cfg).items() if is_training(runner) else ():
            raise ValueError(f"{key} must equal the training dataset's. Set it to {value!r}.")
        if not isinstance(cfg.get("model"), dict) or not isinstance(cfg.model.get("network"), dict):
            return
        needs_classes = cfg.model.network.get("num_classes", 0) is None
        if not (needs_classes or is_training(runner) or cfg.get("train_dataloader")):
            return  # An embedded config, which is complete.
        model_cfg = resolve_model_config(cfg.model, _get_dataset(runner) if needs_classes else None)
        if model_cfg == cfg.model:
            return
        cfg.model = model_cfg
        runner.set_randomness(runner.seed, deterministic=runner.deterministic)
        model: nn.Module = runner.build_model(cfg.model)
        runner.model = runner.wrap_model(cfg.get("model_wrapper_cfg"), model)
        if is_training(runner):
            runner.optim_wrapper = runner.build_optim_wrapper(cfg.optim_wrapper)
            schedulers, runner.param_schedulers = cfg.get("param_scheduler"), None
            runner.scale_lr(runner.optim_wrapper, runner.auto_scale_lr)
            if schedulers is not None:
                runner.param_schedulers = runner.build_param_scheduler(schedulers)


@HOOKS.register_module()
class ClassMatchingHook(Hook):
    """Rearrange the weights in `load_from` so that each class keeps its own, matched by name.

    A class that the checkpoint lacks keeps its initial weights.

    Args:
        strict: If false, modules that only the checkpoint has are dropped, and those that only the
            model has keep their initial weights.
    """

    priority = "HIGHEST"  # Before `EMAHook` copies the weights.

    def __init__(self, strict: bool = True) -> None:
        self.strict = strict

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        model = get_unwrapped_model(runner)
        weights = schema.get_complete_state_dict(checkpoint, model)
        source_names = schema.get_class_names(checkpoint)
        target_names = get_dataset_classes(_get_dataset(runner)) if source_names else None
        if source_names and target_names and source_names != target_names:
            if is_resuming(runner, checkpoint):
                raise ValueError("The resumed run was trained on other classes than this data's.")
            new_names = sorted({*match_class_names(source_names, target_names)} - {*source_names})
            if new_names and not is_training(runner):
                raise ValueError(f"The model in load_from has no class {new_names[0]!r}.")
            runner.logger.info(f"Classes that load_from lacks: {new_names}")
            weights = transfer_weights(checkpoint, model, target_names)
        if not self.strict:
            weights = {key: weights.get(key, value) for key, value in model.state_dict().items()}
        schema.set_state_dict(checkpoint, weights)
