"""The conversion of a file to a sample like those in the model's test split."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from mmengine.config import Config

from caps_plugins.registry import build_transforms


class PreparedSample(NamedTuple):
    """A file after reading and the test transforms.

    Attributes:
        sample: The input of `InputPipeline.collate`.
        element_count: The sample's number of points or pixels, which limits the batch size.
        nearest_indices: For each valid point of the file, the index of the nearest point in
            `sample`. It is `None` unless per-point outputs were requested.
        file_points: `[P, 3]`, the points of a cloud's `sample` in the coordinates of the file.
    """

    sample: Any
    element_count: int
    nearest_indices: np.ndarray | None = None
    file_points: np.ndarray | None = None


def is_custom_component(component: object) -> bool:
    """Return whether the class of `component` is defined outside this package."""
    return type(component).__module__.partition(".")[0] != "caps_plugins"


class InputPipeline(ABC):
    """Reads, transforms and batches the files of one task.

    Args:
        config: The model's config. Its `test_dataloader.dataset.pipeline` gives the transforms.

    Attributes:
        suffixes: The lowercase suffixes to search for in a directory.
        read_options: The reader's keyword arguments.
        transforms: The transforms that follow reading.
        has_custom_task: Whether the task or its preprocessor is defined outside this package.
    """

    suffixes: Collection[str]

    def __init__(self, config: Config) -> None:
        self.dataset_config: Any = (config.get("test_dataloader") or {}).get("dataset")
        if not self.dataset_config:
            raise ValueError(
                "The model's config has no test_dataloader, whose pipeline is needed to prepare"
                " a file. Pass a config that has one with --config."
            )
        self.read_options: dict[str, Any] = {}
        self.transforms = build_transforms(self.dataset_config.get("pipeline", ()))
        self.has_custom_task = False

    @abstractmethod
    def prepare(self, path: Path, *, parts: bool = False) -> PreparedSample:
        """Read and transform `path`. With `parts`, also map the file's points to the sample's."""

    @abstractmethod
    def collate(self, samples: list[Any]) -> dict[str, Any]:
        """Combine `samples` into the input of the task's `data_preprocessor`."""

    def export_sample(self, sample: Any) -> Any:
        """Return `sample` in the type that the model's datasets return."""
        return sample

    def can_batch(self, first: Any, second: Any) -> bool:
        """Return whether the samples `first` and `second` can be in one batch."""
        return True

    def postprocess_extras(
        self, prepared: PreparedSample, extras: dict[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        """Return one sample's `extras`. Override this to convert them to the file's coordinates."""
        return extras

    def apply_transforms(self, sample: Any) -> Any:
        """Apply the transforms to `sample` with a fixed seed, preserving the caller's RNG state."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            for transform in self.transforms:
                sample = transform(sample)
        return sample
