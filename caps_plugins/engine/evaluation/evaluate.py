"""Evaluation of a trained model on the test split."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from caps_plugins.data import LabelledDataset
from caps_plugins.devices import resolve_device
from caps_plugins.distributed import get_launcher
from caps_plugins.engine.checkpoint.format import (
    EMBEDDED_CONFIG_KEYS,
    get_class_names,
    load_weights,
)
from caps_plugins.engine.checkpoint.loading import TrainedModel
from caps_plugins.engine.configs import ConfigSource
from caps_plugins.engine.evaluation.dataset_config import configure_test_dataset
from caps_plugins.engine.evaluation.report import PerClassCollector, Report
from caps_plugins.engine.tasks.base import BaseTask
from caps_plugins.engine.training.runner import CapsRunner


def test(
    model: str | Path,
    *,
    data: str | Path | None = None,
    config: ConfigSource | None = None,
    options: Mapping[str, Any] | None = None,
    device: str | torch.device | None = None,
    topk: int | Sequence[int] | None = None,
) -> dict[str, float]:
    """Return a trained model's metrics on the test split, by name.

    Args:
        model: A work directory, a checkpoint, an export or a zoo name.
        data: The dataset's directory. By default the one used in training.
        config: The training config, if it uses components that this package does not register.
        options: Config overrides by dotted key, such as `{"test_dataloader.batch_size": 8}`.
        device: The device that runs the model. By default CUDA if it is available.
        topk: Values of k for a classifier's `accuracy_top<k>` metrics.
    """
    report = evaluate(model, data=data, config=config, options=options, device=device, topk=topk)
    return report.metrics


def evaluate(
    model: str | Path,
    *,
    data: str | Path | None = None,
    config: ConfigSource | None = None,
    options: Mapping[str, Any] | None = None,
    device: str | torch.device | None = None,
    topk: int | Sequence[int] | None = None,
) -> Report:
    """Return a trained model's test metrics, per-class metrics and confusion matrix.

    Args:
        model: A work directory, a checkpoint, an export or a zoo name.
        data: The dataset's directory. By default the one used in training.
        config: The training config, if it uses components that this package does not register.
        options: Config overrides by dotted key, such as `{"test_dataloader.batch_size": 8}`.
        device: The device that runs the model. By default CUDA if it is available.
        topk: Values of k for a classifier's `accuracy_top<k>` metrics.
    """
    device = resolve_device(device)
    trained = TrainedModel.open(model, config)
    configure_test_dataset(trained, data, options)
    if topk is not None:
        _set_topk(trained.cfg.test_evaluator, topk)
    is_in_work_dir = trained.path.is_file() and trained.path.with_name("run.log").exists()
    work_dir = trained.path.parent if is_in_work_dir else None
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch_directory:
        runner = CapsRunner(
            **{key: trained.cfg[key] for key in EMBEDDED_CONFIG_KEYS},
            work_dir=scratch_directory,
            test_cfg={},
            default_scope="caps_plugins",
            default_hooks={"checkpoint": None},
            launcher=get_launcher(),
            randomness={"seed": 0},
            cfg={"device": str(device)},
        )
        task: Any = runner.bare_model
        load_weights(task, trained.checkpoint, trained.path)
        classes = get_class_names(trained.checkpoint)
        dataset = runner.test_dataloader.dataset
        if isinstance(dataset, LabelledDataset) and classes:
            dataset.relabel(classes)
        if not isinstance(task, BaseTask):  # Any other mmengine model has metrics only.
            return Report(runner.test(), {}, np.zeros((0, 0), np.int64), [], work_dir)
        task.classes = classes
        collector = PerClassCollector(task, runner.test_evaluator.metrics)
        runner.test_evaluator.metrics.append(collector)
        return collector.build_report(runner.test(), trained.dataset_meta, work_dir)


def _set_topk(evaluator_config: Any, topk: int | Sequence[int]) -> None:
    metrics = [evaluator_config] if isinstance(evaluator_config, dict) else evaluator_config
    names = [str(metric.get("type")).removeprefix("caps_plugins.") for metric in metrics]
    if "Accuracy" not in names:
        raise ValueError(f"topk needs Accuracy in test_evaluator, got {', '.join(names)}.")
    metrics[names.index("Accuracy")]["topk"] = topk
