"""Training speed through the Runner, from the shipped configs, on random samples."""

import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import timm
import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torchvision.transforms import Compose

from caps_plugins.data import LabelledDataset
from caps_plugins.engine.benchmarking import timing
from caps_plugins.engine.configs import load_config
from caps_plugins.engine.training.runner import CapsRunner
from caps_plugins.registry import DATASETS, MODELS, TRANSFORMS

MODELS.register_module("BenchmarkTimmModel", module=timm.create_model)


@DATASETS.register_module()
class BenchmarkSamples(LabelledDataset):
    """`size` random clouds of shape `[P, 3]` or images of shape `[3, H, W]`, held in memory."""

    def __init__(self, size: int, shape: Sequence[int], pipeline: Sequence[dict] = ()) -> None:
        self.size, self.values = size, torch.randn(8, *shape, generator=torch.Generator())
        transform = Compose([TRANSFORMS.build(step) for step in pipeline])
        super().__init__(val_fraction=0, transform=transform)

    def load(self, train: bool) -> tuple[list[str], np.ndarray]:
        """Return 8 classes, one for each distinct sample."""
        return list("abcdefgh"), np.arange(self.size) % 8

    def sample(self, index: int) -> Any:
        """Return a cloud or a uint8 image."""
        values = self.values[index % 8]
        if values.dim() == 3:
            return (255 * values.sigmoid()).byte()
        from torch_geometric.data import Data

        return Data(pos=values)


class _RecordingHook(Hook):
    """Records each step's loss, and the time of the last epoch. The first one compiles."""

    def __init__(self) -> None:
        self.losses: list[torch.Tensor] = []

    def before_train_epoch(self, runner: Runner) -> None:
        self.start_time = timing.read_clock()

    def after_train_iter(self, runner: Runner, *_: Any, outputs: Any = None, **__: Any) -> None:
        self.losses.append(outputs["loss"].detach())

    def after_train_epoch(self, runner: Runner) -> None:
        seconds = timing.read_clock() - self.start_time
        self.step_milliseconds = 1000 * seconds / len(runner.train_dataloader)


def make_config(
    name: str, device: torch.device, step_count: int, shape: Sequence[int], **options: Any
) -> Config:
    """Return a shipped config that trains for 2 epochs of `step_count` steps on random samples."""
    cfg = load_config(name)
    cfg.merge_from_dict({"device": str(device), "train_cfg.max_epochs": 2, **options})
    loader = cfg.train_dataloader
    pipeline = loader.dataset.pipeline if len(shape) == 2 else []
    size = step_count * loader.batch_size
    loader.dataset = {
        "type": "BenchmarkSamples",
        "size": size,
        "shape": shape,
        "pipeline": pipeline,
    }
    cfg.val_dataloader = cfg.val_cfg = cfg.val_evaluator = cfg.default_hooks.checkpoint = None
    del cfg.default_hooks.progress, cfg.default_hooks.curves
    return cfg


def run_training(cfg: Config) -> tuple[_RecordingHook, Any]:
    """Train, and return the record and the `GraphedStep`, if the run captured one."""
    record = _RecordingHook()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cfg.work_dir:
        cfg.log_level = "ERROR"
        runner = CapsRunner.from_cfg(cfg)
        runner.register_hook(record, "HIGHEST")
        runner.train()
    step = getattr(runner.train_loop, "step", None)
    return record, step if step is not None and step.gradients.graph is not None else None


def time_training(device: torch.device, divisor: int) -> Iterator[str]:
    """Yield the table of step times. Step counts and batch sizes are divided by `divisor`."""
    columns = (
        "Model",
        "Batch",
        "ms per step",
        "Samples per second",
        "Bare graph replay, ms",
        "cuda_graph=False, ms",
    )
    yield timing.format_header("Training through the Runner", *columns)
    resnet = {
        "model.network": {"_delete_": True, "type": "BenchmarkTimmModel", "model_name": "resnet50"}
    }
    cases: dict[str, tuple] = {
        "PointCaps": ("pointcaps_modelnet40", 32, 280, (1024, 3), {}),
        "PointCapsV2": ("pointcapsv2_modelnet40", 32, 280, (1024, 3), {}),
        "`ncaps` at 300": ("ncaps_imagenet", 64, 60, (3, 300, 300), {}),
        "`resnet50` at 224": ("ncaps_imagenet", 64, 60, (3, 224, 224), resnet),
    }
    for name, (config_name, batch_size, step_count, shape, options) in cases.items():
        batch_size, step_count = max(2, batch_size // divisor), max(2, step_count // divisor**2)
        options = {**options, "train_dataloader.batch_size": batch_size}
        record, step = run_training(make_config(config_name, device, step_count, shape, **options))
        cells = [batch_size, record.step_milliseconds, 1000 * batch_size / record.step_milliseconds]
        if step is None:
            yield timing.format_row(name, *cells, "no graph", "")
            continue
        graphs = filter(None, (step.gradients.graph, step.update.graph))
        replay_seconds = sum(timing.measure_seconds(graph.replay, 50) for graph in graphs)
        del step
        cfg = make_config(config_name, device, step_count // 3, shape, cuda_graph=False, **options)
        yield timing.format_row(
            name, *cells, 1000 * replay_seconds, run_training(cfg)[0].step_milliseconds
        )
