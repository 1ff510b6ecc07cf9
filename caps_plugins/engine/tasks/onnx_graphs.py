"""Modules that give a task the dense inputs and named outputs of an ONNX graph."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize


class OnnxGraph(nn.Module, ABC):
    """A module whose `forward` takes named tensors and returns a dict of tensors.

    Attributes:
        dynamic_axes: The names of the input axes whose size is not fixed, by axis index.
    """

    dynamic_axes: ClassVar[dict[int, str]]

    @abstractmethod
    def make_example_inputs(self, batch_size: int, point_count: int) -> dict[str, Tensor]:
        """Return random arguments of `forward`, with `point_count` points where that applies."""


class ImageGraph(OnnxGraph):
    """Normalizes uint8 `images`, `[B, C, H, W]`, and returns the outputs of `task.infer`.

    Args:
        task: An `ImageTask`.
        image_shape: `(C, H, W)`.
    """

    dynamic_axes: ClassVar = {0: "batch"}

    def __init__(self, task: Any, image_shape: tuple[int, int, int]) -> None:
        super().__init__()
        self.task, self.image_shape = task, image_shape

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        result = self.task.infer(self.task.data_preprocessor({"images": images}))
        return {"scores": result.scores, "embedding": result.embedding, **result.extras}

    def make_example_inputs(self, batch_size: int, point_count: int) -> dict[str, Tensor]:
        return {"images": torch.randint(256, (batch_size, *self.image_shape), dtype=torch.uint8)}


class CloudGraph(OnnxGraph):
    """Takes clouds of equal size: `pos`, `[B, P, 3]`, and optionally `x`, `[B, P, channels]`.

    Args:
        task: A `PointCloudTask`, whose `select_onnx_outputs` names the outputs.
        channels: The number of features per point.
    """

    dynamic_axes: ClassVar = {0: "batch", 1: "points"}

    def __init__(self, task: Any, channels: int) -> None:
        super().__init__()
        self.task, self.channels = task, channels

    def forward(self, pos: Tensor, x: Tensor | None = None) -> dict[str, Tensor]:
        batch_size, point_count = pos.shape[:2]
        batch = torch.arange(batch_size)[:, None].expand(batch_size, point_count).flatten()
        features = None if x is None else x.flatten(0, 1)
        output = self.task.network(features, pos.flatten(0, 1), batch, batch_size)
        return self.task.select_onnx_outputs(output, batch_size, point_count)

    def make_example_inputs(self, batch_size: int, point_count: int) -> dict[str, Tensor]:
        """Return points on ellipsoids inside the unit sphere, with unit-length features."""
        directions = normalize(torch.randn(batch_size, point_count, 3), dim=2)
        inputs = {"pos": directions * (0.3 + 0.7 * torch.rand(batch_size, 1, 3))}
        if self.channels:
            inputs["x"] = normalize(torch.randn(batch_size, point_count, self.channels), dim=2)
        return inputs
