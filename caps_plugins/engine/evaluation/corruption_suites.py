"""Evaluation of a point cloud model under the defects of real scans, and on ModelNet-C."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from caps_plugins import data as datasets
from caps_plugins.checks import check_choice
from caps_plugins.data import corruptions
from caps_plugins.data.scan_simulation import IGNORED_PART
from caps_plugins.devices import resolve_device
from caps_plugins.engine.checkpoint.loading import TrainedModel
from caps_plugins.engine.configs import ConfigSource
from caps_plugins.engine.evaluation.dataset_config import configure_test_dataset
from caps_plugins.engine.evaluation.metrics import PartIoU
from caps_plugins.registry import DATASETS, build_transforms

SUITES = ("upright", "rotated", "modelnet_c")
_POINT_COUNT, _MODELNET40_CLASS_COUNT = 1024, 40
_MIN_UP_COSINE = math.cos(math.radians(10))
_SCAN_DEFECTS: dict[str, Callable] = {
    "clean": datasets.SubsamplePoints(_POINT_COUNT),  # It has no effect at this point.
    "stray_point": corruptions.add_stray_point,
    "outliers_10": partial(corruptions.add_uniform_outliers, fraction=0.1),
    "floor_20": partial(corruptions.add_floor, fraction=0.2),
    "floor_33": partial(corruptions.add_floor, fraction=0.33),
    "adjacent_object": partial(corruptions.add_adjacent_object, fraction=0.3),
    "half": corruptions.crop_half,
    "single_view": corruptions.crop_single_view,
    "gaussian_noise": corruptions.replace_with_noise,
}

type Table = dict[str, dict[str, float]]


class _Condition(NamedTuple):
    suite: str
    name: str
    corrupt: Callable
    level: int = 0


class _CorruptedClouds(Dataset):
    """Every test cloud under each condition in turn, after the model's test pipeline."""

    def __init__(self, dataset: Any, conditions: list[_Condition], transforms: list) -> None:
        self.dataset, self.conditions, self.transforms = dataset, conditions, transforms
        self.subsample = datasets.SubsamplePoints(_POINT_COUNT, random=False)
        self.normalize = datasets.NormalizeSphere()

    def __len__(self) -> int:
        return len(self.conditions) * len(self.dataset)

    def __getitem__(self, position: int) -> tuple[Any, int]:
        condition_index, index = divmod(position, len(self.dataset))
        condition = self.conditions[condition_index]
        cloud, label = self._load(index)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(index + len(self.dataset) * condition.level)
            arguments = [self._load_other()] if condition.name == "adjacent_object" else []
            cloud = condition.corrupt(cloud, *arguments)
            is_rotated = condition.suite == "rotated"
            rotation = corruptions.sample_rotation() if is_rotated else torch.eye(3)
            cloud = corruptions.apply_matrix(cloud, rotation)
            for transform in self.transforms:
                cloud = transform(cloud)
        cloud.true_up, cloud.condition = rotation[None, :, 2], torch.tensor([condition_index])
        return cloud, label

    def _load(self, index: int) -> tuple[Any, int]:
        cloud, label = self.dataset[index]
        return self.normalize(self.subsample(cloud)), label

    def _load_other(self) -> Any:
        return self._load(int(torch.randint(len(self.dataset), ())))[0]


def check_modality(model: str | Path, task: Any, modalities: Sequence[str]) -> None:
    """Raise ValueError unless `task`, which was loaded from `model`, has one of `modalities`."""
    modality = getattr(task, "modality", None)
    if modality == "scene":
        raise ValueError(
            f"{model} is a scene model, which this experiment does not support: it corrupts single"
            " objects in the unit sphere. Use caps test to evaluate it."
        )
    if modality not in modalities:
        expected = " or ".join(modalities).replace("_", " ")
        raise ValueError(f"This experiment needs a {expected} model, but {model} is not one.")


@torch.no_grad()
def evaluate_corruptions(
    model: str | Path,
    *,
    suites: Sequence[str] = SUITES,
    data: str | Path | None = None,
    config: ConfigSource | None = None,
    device: str | torch.device | None = None,
) -> dict[str, Table]:
    """Evaluate a point cloud model on test clouds that are corrupted before its test pipeline.

    Args:
        model: A work directory, a checkpoint, an export or a zoo name.
        suites: Any of `"upright"` (the defects of scans), `"rotated"` (the same under uniformly
            random rotations) and `"modelnet_c"`.
        data: The dataset's directory. By default the one used in training.
        config: The training config, if it uses components that this package does not register.
        device: The device that runs the model. By default CUDA if it is available.

    Returns:
        Percentages by suite, corruption and metric: `accuracy`, or `instance_miou` for a
        segmenter, `in_distribution` for a calibrated model, and `up_within_10_degrees` for one that
        estimates the up axis. `"modelnet_c"` omits the last, averages over levels and has a row
        `"mean"`. With 40 classes it also has `corruption_error`, relative to DGCNN, whose mean is
        the mCE.
    """
    for suite in suites:
        check_choice("suite", suite, SUITES)
    device = resolve_device(device)
    trained = TrainedModel.open(model, config)
    task = trained.build().to(device)
    check_modality(model, task, ("point_cloud",))
    configure_test_dataset(trained, data)
    dataset_config = dict(trained.cfg.test_dataloader.dataset)
    steps = dataset_config.pop("pipeline", ())
    dataset = DATASETS.build(dataset_config)
    if isinstance(dataset, datasets.LabelledDataset) and task.classes:
        dataset.relabel(task.classes)
    conditions = _list_conditions(suites)
    loader = DataLoader(
        _CorruptedClouds(dataset, conditions, build_transforms(steps)),
        batch_size=256 if device.type == "cuda" else 16,
        collate_fn=datasets.collate_clouds,
        num_workers=min(8, torch.get_num_threads()) if device.type == "cuda" else 0,
    )

    values: dict = defaultdict(lambda: defaultdict(list))
    for batch in tqdm(loader, unit="batch", leave=False, disable=None):
        condition_indices = batch["data"].condition.tolist()
        for metric, column in _score_batch(task, batch, getattr(dataset, "metainfo", {})).items():
            for index, value in zip(condition_indices, column.tolist(), strict=True):
                values[conditions[index][:2]][metric].append(value)
    tables: dict[str, Table] = {suite: {} for suite in suites}
    for (suite, name), columns in values.items():
        tables[suite][name] = {metric: 100 * fmean(column) for metric, column in columns.items()}
    if "modelnet_c" in tables:
        _summarize_modelnet_c(tables["modelnet_c"], len(task.class_names))
    return tables


def _list_conditions(suites: Sequence[str]) -> list[_Condition]:
    conditions = []
    for suite in dict.fromkeys(suites):
        if suite != "modelnet_c":
            conditions += [_Condition(suite, *item) for item in _SCAN_DEFECTS.items()]
            continue
        conditions += [
            _Condition(suite, name, partial(corrupt, level=level), level)  # type: ignore[call-arg]
            for name, (corrupt, _) in corruptions.MODELNET_C.items()
            for level in corruptions.MODELNET_C_LEVELS
        ]
    return conditions


def _score_batch(task: Any, batch: dict, dataset_meta: dict) -> dict[str, Tensor]:
    """Return each metric's `[B]` values from 0 to 1."""
    batch = task.data_preprocessor(batch)
    clouds = batch["data"]
    result = task.infer(batch, category=clouds.y if task.accepts_category else None).cpu()
    clouds = clouds.cpu()
    if task.accepts_category and "part" in clouds:
        scores = {"instance_miou": _compute_part_ious(result.parts, clouds, dataset_meta)}
    else:
        scores = {"accuracy": result.scores.argmax(dim=1) == clouds.y}
    if (calibration := getattr(task, "calibration", None)) is not None:
        scores["in_distribution"] = calibration.accepts(result.embedding)
    if "up" in result.extras:
        cosines = (result.extras["up"] * clouds.true_up).sum(dim=1)
        scores["up_within_10_degrees"] = cosines > _MIN_UP_COSINE
    return scores


def _compute_part_ious(predicted: Tensor, clouds: Any, dataset_meta: dict) -> Tensor:
    """Return each cloud's mean IoU over the points that the corruption did not add."""
    metric, ious = PartIoU(), []
    metric.dataset_meta = dataset_meta
    labels = torch.stack([predicted, clouds.part]).split(clouds.ptr.diff().tolist(), dim=1)
    for category, pair in zip(clouds.y.tolist(), labels, strict=True):
        predicted, target = pair[:, pair[1] != IGNORED_PART]
        result = {"target": category, "predicted_parts": predicted, "target_parts": target}
        ious.append(metric.summarize_sample(result)[1])
    return torch.tensor(ious)


def _summarize_modelnet_c(table: Table, class_count: int) -> None:
    for name, row in table.items():
        row.pop("up_within_10_degrees", None)  # `true_up` does not follow the rotate corruption.
        if class_count == _MODELNET40_CLASS_COUNT and "accuracy" in row:
            baseline_accuracy = corruptions.MODELNET_C[name][1]
            row["corruption_error"] = (100 - row["accuracy"]) / (100 - baseline_accuracy)
    rows = list(table.values())
    table["mean"] = {metric: fmean(row[metric] for row in rows) for metric in rows[0]}
