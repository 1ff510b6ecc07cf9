"""Metrics over a task's per-sample results."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch
from mmengine.evaluator import BaseMetric

from caps_plugins.checks import check_positive
from caps_plugins.registry import METRICS


class SampleMetric(BaseMetric):
    """A metric that stores one summary per sample, so that it can also be reported per class."""

    default_prefix = ""  # No prefix on the keys. `None` would log a warning.

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        """Store the summary of each result in `data_samples`."""
        self.results += map(self.summarize_sample, data_samples)

    @abstractmethod
    def summarize_sample(self, result: dict) -> Any:
        """Return the values of one sample's `result` that `compute_metrics` needs."""


@METRICS.register_module()
class Accuracy(SampleMetric):
    """`accuracy` over samples and `class_accuracy`, the mean over classes, in percent.

    Args:
        topk: One or more values of k. Each k above 1 adds `accuracy_top<k>`, the percentage of
            samples whose target is among the k highest scores.
        **options: `collect_device`, `prefix` and `collect_dir` of mmengine's `BaseMetric`.
    """

    def __init__(self, *, topk: int | Sequence[int] = 1, **options: Any) -> None:
        super().__init__(**options)
        values = topk if isinstance(topk, Sequence) else [topk]
        self.topk = [k for k in values if check_positive("topk", k) > 1]

    def summarize_sample(self, result: dict) -> tuple[int, bool, list[bool]]:
        has_scores = result["predicted"] >= 0  # It is -1 if the scores are NaN.
        is_in_top_k = [has_scores and result["target_rank"] < k for k in self.topk]
        return result["target"], result["predicted"] == result["target"], is_in_top_k

    def compute_metrics(self, results: list) -> dict[str, float]:
        targets, is_correct, is_in_top_k = zip(*results, strict=True)
        metrics = {"accuracy": 100 * fmean(is_correct)}
        for k, column in zip(self.topk, zip(*is_in_top_k, strict=True), strict=True):
            metrics[f"accuracy_top{k}"] = 100 * fmean(column)
        return {**metrics, "class_accuracy": 100 * _average_over_classes(targets, is_correct)}


@METRICS.register_module()
class PartIoU(SampleMetric):
    """Part segmentation metrics in percent. The dataset's `metainfo` needs `parts_per_class`.

    `accuracy` is over all points. A shape's IoU is the mean over its category's parts, where a
    part that is neither present nor predicted counts as 1. `instance_miou` is the mean over
    shapes, and `class_miou` is the mean of the categories' means.
    """

    def summarize_sample(self, result: dict) -> tuple[int, float, int, int]:
        part_counts = (self.dataset_meta or {}).get("parts_per_class")
        if part_counts is None:
            raise ValueError("PartIoU needs `parts_per_class` in the dataset's metainfo.")
        category = result["target"]
        parts = sum(part_counts[:category]) + torch.arange(part_counts[category])[:, None]
        predicted, target = result["predicted_parts"], result["target_parts"]
        intersection = ((predicted == parts) & (target == parts)).sum(dim=1).double()
        union = ((predicted == parts) | (target == parts)).sum(dim=1)
        iou = torch.where(union > 0, intersection / union, 1).mean().item()
        return category, iou, int((predicted == target).sum()), len(target)

    def compute_metrics(self, results: list) -> dict[str, float]:
        categories, ious, correct_counts, point_counts = zip(*results, strict=True)
        return {
            "accuracy": 100 * sum(correct_counts) / sum(point_counts),
            "instance_miou": 100 * fmean(ious),
            "class_miou": 100 * _average_over_classes(categories, ious),
        }


@METRICS.register_module()
class ChamferDistance(SampleMetric):
    """`chamfer_x1000`: the mean distance from reconstruction to input, in PointCaps' unit."""

    def summarize_sample(self, result: dict) -> float:
        return result["chamfer"]

    def compute_metrics(self, results: list) -> dict[str, float]:
        return {"chamfer_x1000": 1000 * fmean(results)}


@METRICS.register_module()
class SceneIoU(SampleMetric):
    """`miou` and `accuracy` in percent, from the confusion matrix of all scans' labeled points.

    `miou` is the mean IoU of the classes that the scans contain.
    """

    def summarize_sample(self, result: dict) -> np.ndarray:
        return result["confusion"]

    def compute_metrics(self, results: list) -> dict[str, float]:
        confusion = np.sum(results, axis=0)
        if not confusion.any():
            raise ValueError(
                "No evaluated point has a label that the model was trained on. Check --data and"
                " --label-field."
            )
        ious = [row["iou"] for row in compute_point_metrics(confusion).values()]
        return {"miou": fmean(ious), "accuracy": float(100 * confusion.trace() / confusion.sum())}


def compute_point_metrics(confusion: np.ndarray) -> dict[int, dict[str, float]]:
    """Return `points`, and `iou`, `precision` and `recall` in percent, for each present class.

    Args:
        confusion: `[K, K]` point counts with a row per true class.
    """
    columns = (confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0))
    return {
        index: {
            "points": actual,
            "iou": 100 * correct / (actual + predicted - correct),
            "precision": 100 * correct / max(1, predicted),
            "recall": 100 * correct / actual,
        }
        for index, (correct, actual, predicted) in enumerate(np.stack(columns, axis=1).tolist())
        if actual
    }


def _average_over_classes(targets: Iterable[int], values: Iterable[float]) -> float:
    values_by_class = defaultdict(list)
    for target, value in zip(targets, values, strict=True):
        values_by_class[target].append(value)
    return fmean(map(fmean, values_by_class.values()))
