"""The hook that calibrates `in_distribution` when training ends."""

from collections.abc import Iterable, Iterator
from copy import copy, deepcopy
from itertools import batched, islice
from statistics import median_low
from typing import Any

import torch
from mmengine.dist import master_only
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from caps_plugins.atomic_write import write_atomically
from caps_plugins.checks import check_positive
from caps_plugins.data.base import LabelledDataset
from caps_plugins.data.cleaning import select_points
from caps_plugins.data.scan_simulation import sample_non_objects
from caps_plugins.engine.checkpoint.format import load_weights, set_calibration
from caps_plugins.engine.checkpoint.loading import find_model
from caps_plugins.engine.checkpoint.reader import read_checkpoint
from caps_plugins.engine.hooks.transfer import get_unwrapped_model
from caps_plugins.engine.tasks.base import BaseTask
from caps_plugins.engine.tasks.calibration import Calibration
from caps_plugins.registry import HOOKS

_NON_OBJECT_COUNT, _MAX_NON_OBJECT_POINT_COUNT = 128, 4096


@HOOKS.register_module()
class CalibrationHook(Hook):
    """After training, adds a `Calibration` to the checkpoint that the work directory resolves to.

    It does nothing without a validation split.

    Args:
        sample_count: The largest number of training samples, and of validation samples, to embed.
    """

    priority = "LOWEST"

    def __init__(self, sample_count: int = 1024) -> None:
        self.sample_count = check_positive("sample_count", sample_count)

    @master_only
    def after_train(self, runner: Runner) -> None:
        """Embed both splits with the checkpoint's weights, and rewrite the checkpoint."""
        task = get_unwrapped_model(runner)
        if runner.val_loop is None or not (isinstance(task, BaseTask) and task.has_embedding):
            return
        try:
            path = find_model(runner.work_dir)
        except FileNotFoundError:  # The config disables checkpoints.
            return
        checkpoint, task = read_checkpoint(path), deepcopy(task)
        load_weights(task, checkpoint, path)
        calibration = fit_calibration(
            task.eval(), runner.train_dataloader.dataset, runner.val_dataloader, self.sample_count
        )
        if calibration is not None:
            set_calibration(checkpoint, calibration.serialize())
            with write_atomically(path, overwrite=True) as temporary_path:
                torch.save(checkpoint, temporary_path)


@torch.no_grad()
def fit_calibration(
    task: BaseTask, training_set: Any, validation_loader: DataLoader, sample_count: int
) -> Calibration | None:
    """Calibrate `task` on seeded subsets. Return `None` if an embedding is not finite.

    Args:
        task: The model, in eval mode.
        training_set: A map-style dataset, or a stream, whose first samples are used.
        validation_loader: The validation set, and the transform and collation for both sets.
        sample_count: The largest number of samples of each set.
    """
    validation_set: Any = validation_loader.dataset
    training_set = copy(training_set)
    if hasattr(validation_set, "transform"):  # Predictions have no augmentation either.
        training_set.transform = validation_set.transform

    def embed(samples: Iterable) -> Tensor:
        chunks = batched(samples, validation_loader.batch_size or 1)
        batches = (task.data_preprocessor(validation_loader.collate_fn(list(c))) for c in chunks)
        return torch.cat([task.infer(batch).embedding.cpu() for batch in batches])

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        splits = [_iterate_subset(split, sample_count) for split in (training_set, validation_set)]
        if task.modality == "point_cloud" and isinstance(training_set, LabelledDataset):
            splits.append(_generate_non_objects(training_set))
        embeddings = [embed(split) for split in splits]
    is_finite = all(tensor.isfinite().all() for tensor in embeddings)
    return Calibration.fit(*embeddings) if is_finite else None


def _iterate_subset(dataset: Any, count: int) -> Iterator:
    if isinstance(dataset, IterableDataset):
        return islice(dataset, count)
    return map(dataset.__getitem__, torch.randperm(len(dataset))[:count].tolist())


def _generate_non_objects(dataset: LabelledDataset) -> Iterator:
    """Yield samples of `dataset` whose points are replaced by noise or scenes, then transformed."""
    clouds, labels = zip(*_iterate_subset(dataset, _NON_OBJECT_COUNT), strict=True)
    rows = torch.arange(min(median_low(len(c.pos) for c in clouds), _MAX_NON_OBJECT_POINT_COUNT))
    resized = [select_points(cloud, rows * len(cloud.pos) // len(rows)) for cloud in clouds]
    generated = sample_non_objects(torch.stack([cloud.pos for cloud in resized]))
    for cloud, pos, label in zip(resized, generated, labels, strict=True):
        cloud.pos = pos
        yield dataset.transform(cloud) if dataset.transform else cloud, label
