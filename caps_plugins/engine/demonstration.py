"""`caps demo`: PointCaps and NCaps, trained on generated data."""

from collections.abc import Callable, Mapping
from itertools import count
from os.path import lexists
from pathlib import Path
from typing import Any, NamedTuple

import torch

from caps_plugins.atomic_write import write_atomically
from caps_plugins.data import collate_clouds, collate_images
from caps_plugins.engine.checkpoint.loading import load_model
from caps_plugins.engine.configs import load_config
from caps_plugins.engine.evaluation.evaluate import test
from caps_plugins.engine.training.train import train
from caps_plugins.registry import DATASETS
from caps_plugins.viz.gallery import CloudExample, ImageExample, plot_gallery

_CLOUD_CONFIG, _IMAGE_CONFIG = "pointcaps_demo", "ncaps_demo"
_EXAMPLE_COUNT = 6


class DemoResult(NamedTuple):
    """The test `accuracies` in percent by config name, and the `figure_path` of the examples."""

    accuracies: dict[str, float]
    figure_path: Path


def demo(
    work_dir: str | Path = "work_dirs/demo",
    *,
    options: Mapping[str, Any] | None = None,
    device: str | None = None,
    on_start: Callable[[str], None] | None = None,
) -> DemoResult:
    """Train and test both demo models, and plot examples of their outputs.

    Args:
        work_dir: The output directory. If it is in use, `<work_dir>_2` and so on are tried.
        options: Overrides of both configs by dotted key, such as `{"train_cfg.max_epochs": 1}`.
        device: The device that trains the models. By default CUDA if it is available.
        on_start: Called with each config's name before its training starts.
    """
    directory = _find_unused_directory(Path(work_dir).expanduser().absolute())
    accuracies = {}
    for name in (_CLOUD_CONFIG, _IMAGE_CONFIG):
        if on_start is not None:
            on_start(name)
        run = train(name, work_dir=directory / name, options=options, device=device)
        accuracies[name] = test(run, device=device)["accuracy"]

    clouds = _make_cloud_examples(directory / _CLOUD_CONFIG)
    images = _make_image_examples(directory / _IMAGE_CONFIG)
    figure_path = directory / "demo.png"
    with write_atomically(figure_path) as temporary_path:
        plot_gallery(clouds, images, temporary_path)
    return DemoResult(accuracies, figure_path)


def _find_unused_directory(path: Path) -> Path:
    candidates = (path if n == 1 else path.with_name(f"{path.name}_{n}") for n in count(1))
    return next(
        candidate
        for candidate in candidates
        if not lexists(candidate) or (candidate.is_dir() and not any(candidate.iterdir()))
    )


def _load_task_and_samples(run: Path) -> tuple[Any, list]:
    dataset = DATASETS.build(load_config(run.name).test_dataloader.dataset)
    return load_model(run), [dataset[index] for index in range(_EXAMPLE_COUNT)]


@torch.no_grad()
def _make_cloud_examples(run: Path) -> list[CloudExample]:
    task, samples = _load_task_and_samples(run)
    examples = []
    for cloud, label in samples:
        batch = collate_clouds([cloud])
        result = task.infer(batch, parts=True)
        names = task.classes[label], task.classes[result.scores.argmax()]
        arrays = cloud.pos, result.parts, task(**batch).reconstruction[0]
        examples.append(CloudExample(*names, *(tensor.numpy() for tensor in arrays)))
    return examples


@torch.no_grad()
def _make_image_examples(run: Path) -> list[ImageExample]:
    task, samples = _load_task_and_samples(run)
    predicted = task.infer(task.data_preprocessor(collate_images(samples))).scores.argmax(dim=1)
    return [
        ImageExample(
            task.classes[label],
            task.classes[class_index],
            image[0].numpy(),
            task.compute_capsule_type_maps(image)[0],
        )
        for (image, label), class_index in zip(samples, predicted, strict=True)
    ]
