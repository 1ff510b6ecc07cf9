"""Robustness and reconstruction experiments on a model's test split."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from inspect import signature
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from mmengine.evaluator import Evaluator
from mmengine.utils import is_seq_of
from scipy.spatial import KDTree
from tqdm import tqdm

from caps_plugins.atomic_write import write_atomically
from caps_plugins.checks import check_choice
from caps_plugins.data import AddNoise, AddOutliers, LabelledDataset, collate_clouds, collate_images
from caps_plugins.data.image_warps import IMAGE_WARPS, warp_images
from caps_plugins.data.sampling import select_scattered_rows
from caps_plugins.devices import resolve_device
from caps_plugins.engine.checkpoint.loading import TrainedModel
from caps_plugins.engine.configs import ConfigSource
from caps_plugins.engine.evaluation.corruption_suites import check_modality
from caps_plugins.engine.evaluation.dataset_config import configure_test_dataset
from caps_plugins.engine.evaluation.report import check_figure_path
from caps_plugins.engine.tasks.cloud_task import get_network_inputs
from caps_plugins.engine.tasks.point_cloud import compute_chamfer_distances
from caps_plugins.registry import DATASETS, METRICS
from caps_plugins.viz.robustness import plot_robustness

_DEFAULT_NOISE, _DEFAULT_OUTLIERS = (0.05, 0.1, 0.15, 0.2), (0.1, 0.2, 0.4, 0.6)
_DEFAULT_WARPS: Mapping[str, Sequence[float]] = {
    "rotation": (-90, -60, -30, -15, 15, 30, 60, 90),
    "shear": (-0.6, -0.3, 0.3, 0.6),
    "scale": (0.5, 0.75, 1.25, 1.5),
    "shift": (2, 4, 8),
}


class _EvaluationContext:
    """A trained task of one of the `modalities` on a device, with its test dataset."""

    def __init__(
        self,
        model: str | Path,
        data: str | Path | None,
        config: ConfigSource | None,
        device: str | torch.device | None,
        modalities: Sequence[str] = ("point_cloud",),
    ) -> None:
        device = resolve_device(device)
        trained = TrainedModel.open(model, config)
        self.cfg = trained.cfg
        self.task: Any = trained.build().to(device)
        check_modality(model, self.task, modalities)
        configure_test_dataset(trained, data)
        dataset_config = dict(self.cfg.test_dataloader.dataset)
        name = dataset_config["type"]
        if "warp" in signature(DATASETS.get(name) if isinstance(name, str) else name).parameters:
            dataset_config["warp"] = False  # Otherwise two transformations would be compounded.
        self.dataset = DATASETS.build(dataset_config)
        if isinstance(self.dataset, LabelledDataset) and self.task.classes:
            self.dataset.relabel(self.task.classes)

    def iterate_batches(self) -> Iterator[list[tuple[Any, int]]]:
        """Yield shuffled batches, because datasets are sorted by class. The RNG is seeded."""
        batch_size = self.cfg.test_dataloader.get("batch_size", 32)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            order = torch.randperm(len(self.dataset))
            # Nearly equal sizes, so that the last batch has more than one cloud.
            chunks = order.tensor_split(max(1, len(order) // max(2, batch_size)))
            for chunk in tqdm(chunks, unit="batch", leave=False, disable=None):
                yield [self.dataset[index] for index in chunk.tolist()]

    def build_evaluator(self) -> Evaluator:
        """Return a new evaluator with the config's test metrics."""
        configs = self.cfg.test_evaluator
        evaluator = Evaluator(
            [METRICS.build(cfg) for cfg in (configs if is_seq_of(configs, dict) else [configs])]
        )
        evaluator.dataset_meta = getattr(self.dataset, "metainfo", {})
        return evaluator


@torch.no_grad()
def robustness(
    model: str | Path,
    *,
    data: str | Path | None = None,
    out: str | Path | None = None,
    config: ConfigSource | None = None,
    noise: Sequence[float] | None = None,
    outliers: Sequence[float] | None = None,
    warps: Mapping[str, Sequence[float]] | None = None,
    device: str | torch.device | None = None,
    overwrite: bool = False,
) -> dict[str, list[dict[str, float]]]:
    """Evaluate a model on corrupted test clouds (PointCaps, Fig. 4) or transformed test images.

    Corruptions and transformations are applied after the test pipeline.

    Args:
        model: A work directory, a checkpoint, an export or a zoo name.
        data: The dataset's directory. By default the one used in training.
        out: A .png, .svg or .pdf file for a figure of the results. By default none is written.
        config: The training config, if it uses components that this package does not register.
        noise: For clouds, standard deviations for `AddNoise`. By default 0.05 to 0.2.
        outliers: For clouds, fractions for `AddOutliers`. By default 0.1 to 0.6.
        warps: For images, the values of any of `"rotation"` (`degrees`), `"shear"` (`slope`),
            `"scale"` (`factor`) and `"shift"` (`pixels`). By default a range of each.
        device: The device that runs the model. By default CUDA if it is available.
        overwrite: Replace `out` if it exists.

    Returns:
        For clouds, under `"noise"` and `"outliers"`, one row per severity, starting with the clean
        data. A row has `std` or `fraction`, and the metrics. Reconstructions are compared with
        clean clouds. For images, under each warp's name, one row per value in ascending order,
        including the unchanged images. A row has the warp's parameter and the metrics.
    """
    figure_path = None if out is None else check_figure_path(out, overwrite=overwrite)
    context = _EvaluationContext(model, data, config, device, ("point_cloud", "image"))
    if context.task.modality == "image":
        if noise is not None or outliers is not None:
            raise ValueError(f"noise and outliers apply to clouds, but {model} takes images.")
        results = _evaluate_warped_images(context, _DEFAULT_WARPS if warps is None else warps)
    elif warps is not None:
        raise ValueError(f"warps applies to images, but {model} takes point clouds.")
    else:
        results = _evaluate_corrupted_clouds(
            context,
            _DEFAULT_NOISE if noise is None else noise,
            _DEFAULT_OUTLIERS if outliers is None else outliers,
        )
    if figure_path is not None:
        with write_atomically(figure_path, overwrite=overwrite) as temporary_path:
            plot_robustness({Path(model).absolute().name: results}, temporary_path)
    return results


def _evaluate_warped_images(
    context: _EvaluationContext, warps: Mapping[str, Sequence[float]]
) -> dict[str, list[dict]]:
    if not warps:
        raise ValueError(f"warps must contain one of {', '.join(IMAGE_WARPS)}, but is empty.")
    maps: dict[tuple[str, float], tuple[torch.Tensor, torch.Tensor]] = {}
    for name, values in warps.items():
        check_choice("warp", name, IMAGE_WARPS)
        lower_limit = 0 if name == "scale" else -math.inf
        if not all(lower_limit < value < math.inf for value in values):
            raise ValueError(
                f"warps[{name!r}] must be finite and above {lower_limit}, got {list(values)}."
            )
        warp = IMAGE_WARPS[name]
        maps |= {(name, value): warp.make_map(value) for value in values if value != warp.identity}

    clean_evaluator = context.build_evaluator()
    evaluators = {key: context.build_evaluator() for key in maps}
    for samples in context.iterate_batches():
        batch = collate_images(samples)
        clean_evaluator.process(context.task.val_step(batch))
        for key, evaluator in evaluators.items():
            images = warp_images(batch["images"], *maps[key])
            evaluator.process(context.task.val_step({**batch, "images": images}))

    sample_count, results = len(context.dataset), {}
    clean = clean_evaluator.evaluate(sample_count)
    metrics = {key: evaluator.evaluate(sample_count) for key, evaluator in evaluators.items()}
    for name, values in warps.items():
        warp = IMAGE_WARPS[name]
        values = sorted({warp.identity, *values})
        rows = [metrics.get((name, value), clean) for value in values]
        results[name] = _make_rows(warp.parameter, values, rows)
    return results


def _evaluate_corrupted_clouds(
    context: _EvaluationContext, noise: Sequence[float], outliers: Sequence[float]
) -> dict[str, list[dict]]:
    corruptions: list[Callable] = [
        AddNoise(0.0),
        *(AddNoise(std) for std in noise),
        *(AddOutliers(fraction=fraction) for fraction in outliers),
    ]
    evaluators = [context.build_evaluator() for _ in corruptions]
    for samples in context.iterate_batches():
        for corrupt, evaluator in zip(corruptions, evaluators, strict=True):
            batch = collate_clouds([(corrupt(cloud), label) for cloud, label in samples])
            batch["data"].clean_pos = torch.cat([cloud.pos for cloud, _ in samples])
            evaluator.process(context.task.val_step(batch))

    clean, *corrupted = (evaluator.evaluate(len(context.dataset)) for evaluator in evaluators)
    return {
        "noise": _make_rows("std", [0.0, *noise], [clean, *corrupted[: len(noise)]]),
        "outliers": _make_rows("fraction", [0.0, *outliers], [clean, *corrupted[len(noise) :]]),
    }


def _make_rows(key: str, severities: Sequence[float], metrics: Sequence[dict]) -> list[dict]:
    return [{key: severity, **row} for severity, row in zip(severities, metrics, strict=True)]


@torch.no_grad()
def reconstruction(
    model: str | Path,
    *,
    data: str | Path | None = None,
    config: ConfigSource | None = None,
    device: str | torch.device | None = None,
) -> dict[str, float]:
    """Measure how much of a point cloud autoencoder's reconstruction comes from its latent.

    Args:
        model: A work directory, a checkpoint, an export or a zoo name.
        data: The dataset's directory. By default the one used in training.
        config: The training config, if it uses components that this package does not register.
        device: The device that runs the model. By default CUDA if it is available.

    Returns:
        Mean Chamfer distances to the test clouds, times 1000. `own_latent` is the test metric.
        `other_latent` decodes another cloud's latent: if it is as low, the decoder copies its
        input through the skip connection. `latent_alone` omits the skip connection.
        `two_samplings` estimates the distance of a new sample of the true surface.
    """
    context = _EvaluationContext(model, data, config, device)
    network = context.task.network
    if not hasattr(context.task, "compute_skip_features"):
        raise ValueError(f"{model} has no reconstruction. Pass a PointAutoencoder.")
    if len(context.dataset) < 2:
        raise ValueError("Swapping latents needs at least 2 test clouds, got 1.")
    distances: dict[str, list[float]] = defaultdict(list)
    for samples in context.iterate_batches():
        batch = context.task.data_preprocessor(collate_clouds(samples))["data"]
        inputs = get_network_inputs(batch)
        output = network(*inputs)
        skip = context.task.compute_skip_features(*inputs)
        reconstructions = {
            "own_latent": output.reconstruction,
            "other_latent": network.decode(output.latent.roll(1, dims=0), *skip),
            "latent_alone": network.decoder(output.latent) if skip else output.reconstruction,
        }
        for name, clouds in reconstructions.items():
            distances[name] += compute_chamfer_distances(clouds, batch.pos, batch.batch).tolist()
        point_count = output.reconstruction.shape[1]
        distances["two_samplings"] += [
            estimate_resampling_distance(cloud.pos.numpy(), point_count) for cloud, _ in samples
        ]
    return {name: 1000 * fmean(values) for name, values in distances.items()}


def estimate_resampling_distance(points: np.ndarray, point_count: int) -> float:
    """Estimate the Chamfer distance from `points`, `[P, 3]`, to a new sample of their surface.

    Each point is an independent sample relative to the others. Its nearest neighbor among all
    points gives one direction of the distance, and among `point_count` of them gives the other.
    """
    subset = points[select_scattered_rows(len(points), point_count)]
    distances = (
        KDTree(cloud).query(cloud, k=[min(2, len(cloud))])[0] for cloud in (points, subset)
    )
    return float(sum(np.square(distance).mean() for distance in distances))
