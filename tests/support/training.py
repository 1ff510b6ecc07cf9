"""Helpers that train tiny runs of the demo configs."""

from mmengine.hooks import Hook

from caps_plugins import engine
from caps_plugins.engine.training.runner import CapsRunner
from support.helpers import make_tiny_options

# A no-op in place of CurvesHook, whose plot takes longer than a tiny run.
NO_CURVES = {"default_hooks.curves": dict(type="DistSamplerSeedHook")}
TINY_POINTCAPS = {"num_points": 32, "stem_dim": 8, "parts": 4, "entity_dim": 4, "class_dim": 4}


def train_demo(config, work_dir, epochs=2, resume=False, **changes):
    options = make_tiny_options(config, epochs, **changes)
    return engine.train(config, work_dir=work_dir, resume=resume, options=options)


def train_with_hook(hook, config, work_dir, epochs=2, runner_class=CapsRunner, **changes):
    cfg = engine.load_config(config, options=make_tiny_options(config, epochs, **changes))
    cfg.work_dir = str(work_dir)
    runner = runner_class.from_cfg(cfg)
    runner.register_hook(hook)
    runner.train()
    return runner


def make_directory_options(epochs=1, **changes):
    """Return options that make `pointcaps_folder` train in about a second."""
    network = {f"model.network.{key}": value for key, value in TINY_POINTCAPS.items()}
    return {**network, **NO_CURVES, "train_cfg.max_epochs": epochs, **changes}


def read_files(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def get_history(checkpoint):
    return checkpoint["message_hub"]["runtime_info"]["history"]


class EpochCallbackHook(Hook):
    """Call `callback(runner)` once `epoch` epochs have completed."""

    def __init__(self, epoch, callback):
        self.epoch, self.callback = epoch, callback

    def before_train_epoch(self, runner):
        if runner.epoch == self.epoch:
            self.callback(runner)


def raise_interrupt(runner):
    raise KeyboardInterrupt
