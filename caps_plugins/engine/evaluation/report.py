"""Per-class metrics and the confusion matrix of an evaluation."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from mmengine.evaluator import BaseMetric

from caps_plugins.atomic_write import check_output_path, write_atomically
from caps_plugins.engine.evaluation.metrics import SampleMetric, compute_point_metrics
from caps_plugins.engine.tasks.base import BaseTask


def check_figure_path(path: str | Path, *, overwrite: bool) -> Path:
    """Return `path` with `~` expanded, or raise unless a figure can be written there.

    Args:
        path: A .png, .svg or .pdf file.
        overwrite: Accept an existing file.
    """
    path = Path(path).expanduser()
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"The figure's path must end in .png, .svg or .pdf, got {path}.")
    check_output_path(path, overwrite=overwrite)
    return path


class Report(NamedTuple):
    """The result of `evaluate`. Under `torchrun`, only rank 0 gets more than `metrics`.

    Attributes:
        metrics: The metrics over all samples.
        per_class: For each class in the test data, its number of `samples` and their metrics.
            For scenes, its number of `points` and their `iou`, `precision` and `recall`.
        confusion: `[K, K]` counts with a row per true class and a column per predicted class. A
            segmenter's matrix counts points by part.
        names: The `K` names of the rows and columns.
        work_dir: The work directory that contains the checkpoint, or `None` if there is none.
    """

    metrics: dict[str, float]
    per_class: dict[str, dict[str, float]]
    confusion: np.ndarray
    names: list[str]
    work_dir: Path | None

    def draw(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Save the confusion matrix as a figure.

        Args:
            path: A .png, .svg or .pdf file.
            overwrite: Replace an existing file. Otherwise it raises FileExistsError.
        """
        from caps_plugins.viz.confusion import plot_confusion

        path = check_figure_path(path, overwrite=overwrite)
        with write_atomically(path, overwrite=overwrite) as temporary_path:
            plot_confusion(self.confusion, self.names, temporary_path)


class PerClassCollector(BaseMetric):
    """Collects the per-class results from all ranks. It adds no key to the evaluator's metrics.

    Args:
        task: The evaluated model, which defines the confusion matrix.
        metrics: The evaluator's metrics. Each `SampleMetric` is recomputed per class.
    """

    default_prefix = ""

    def __init__(self, task: BaseTask, metrics: Sequence[BaseMetric]) -> None:
        super().__init__(collect_device="gpu")  # mmengine's name for the process group.
        self.task = task
        self.metrics = [metric for metric in metrics if isinstance(metric, SampleMetric)]
        self.summaries_by_class: dict[int, list[list]] = defaultdict(list)
        self.pair_counts: Counter[tuple[int, int]] = Counter()

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        for result in data_samples:
            summaries = [metric.summarize_sample(result) for metric in self.metrics]
            pair_counts = self.task.count_confusions(result)
            self.results.append((result.get("target"), pair_counts, summaries))

    def compute_metrics(self, results: list) -> dict[str, float]:
        for target, pair_counts, summaries in results:
            if target is not None:
                self.summaries_by_class[target].append(summaries)
            self.pair_counts.update(pair_counts)
        return {}

    def build_report(
        self, metrics: dict[str, float], dataset_meta: Mapping[str, Any], work_dir: Path | None
    ) -> Report:
        """Return the report of a finished evaluation.

        Args:
            metrics: The evaluator's metrics.
            dataset_meta: The training dataset's `metainfo`.
            work_dir: The work directory that contains the checkpoint, if any.
        """
        names = self.task.get_confusion_names(dataset_meta)
        size = 1 + max(map(max, self.pair_counts), default=-1)
        names = [*names, *map(str, range(len(names), size))]
        confusion = np.zeros((len(names), len(names)), np.int64)
        for (target, predicted), count in self.pair_counts.items():
            if predicted >= 0:  # NaN scores have no predicted class.
                confusion[target, predicted] = count
        class_names = self.task.class_names
        per_class = {
            class_names[target]: self._compute_class_metrics(summaries)
            for target, summaries in sorted(self.summaries_by_class.items())
        }
        if not per_class:  # A scene has per-point labels only.
            per_class = {names[i]: row for i, row in compute_point_metrics(confusion).items()}
        return Report(metrics, per_class, confusion, names, work_dir)

    def _compute_class_metrics(self, summaries: list[list]) -> dict[str, float]:
        row: dict[str, float] = {"samples": len(summaries)}
        for metric, column in zip(self.metrics, zip(*summaries, strict=True), strict=True):
            row |= metric.compute_metrics(list(column))
        # Within one class, a mean over classes repeats the mean over samples.
        return {name: value for name, value in row.items() if not name.startswith("class_")}
