"""The input pipeline of image files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from torch import Tensor

from caps_plugins.data import load_image
from caps_plugins.data.image_folder import IMAGE_SUFFIXES
from caps_plugins.engine.tasks.input_pipeline import InputPipeline, PreparedSample

# These datasets store square images of one size, so their pipelines do not resize to it.
_STORED_SIZES = {
    "CIFAR10": 32,
    "CIFAR100": 32,
    "FashionMNIST": 28,
    "GeneratedImages": 32,
    "MNIST": 28,
    "SVHN": 32,
    "SmallNORB": 96,
}


class ImagePipeline(InputPipeline):
    """Reads images at the training dataset's stored size. A sample is uint8 `[C, H, W]`.

    Args:
        config: The model's config, with `test_dataloader`.
        dataset_meta: The training dataset's `metainfo`, with optional `image_size` and `bit_depth`.
        channels: The network's number of input channels.
    """

    suffixes = IMAGE_SUFFIXES

    def __init__(self, config: Config, dataset_meta: Mapping[str, Any], channels: int) -> None:
        from torchvision.transforms import v2

        super().__init__(config)
        self.channels = channels
        self.read_options = {"bit_depth": dataset_meta.get("bit_depth")}
        side = _STORED_SIZES.get(str(self.dataset_config["type"]).removeprefix("caps_plugins."))
        size = [side, side] if side else dataset_meta.get("image_size")
        # `image_size` comes from a few files, so a directory that is cropped may have other sizes.
        sizing_types = v2.Resize if side else v2.Resize | v2.CenterCrop | v2.RandomCrop
        if size and not any(isinstance(transform, sizing_types) for transform in self.transforms):
            resize = v2.Resize(size[0] if size[0] == size[1] else size)
            self.transforms = [resize, v2.CenterCrop(size), *self.transforms]

    def prepare(self, path: Path, *, parts: bool = False) -> PreparedSample:
        if self.channels not in (1, 3):
            raise ValueError(f"{path} must have {self.channels} channels, but is grayscale or RGB.")
        sample = self.apply_transforms(load_image(path, self.channels, **self.read_options))
        return PreparedSample(sample, sample[0].numel())

    def collate(self, samples: list[Tensor]) -> dict[str, Any]:
        return {"images": torch.stack(samples)}

    def can_batch(self, first: Tensor, second: Tensor) -> bool:
        return first.shape == second.shape

    def compute_output_size(self) -> tuple[int, int]:
        """Return the height and width of a square image after the transforms."""
        image = torch.zeros(self.channels, 224, 224, dtype=torch.uint8)
        return tuple(self.apply_transforms(image).shape[1:])
