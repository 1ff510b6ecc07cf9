"""Affine, rotated and overlapping digits, generated from MNIST with fixed seeds."""

from abc import abstractmethod
from itertools import combinations
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from caps_plugins.data.image_datasets import MNIST
from caps_plugins.data.image_warps import make_affine_matrices, warp_images
from caps_plugins.ops.frames import make_grid_points

_CHUNK_SIZE = 1000
_OVERLAP_SHIFT = 4


def _sample_uniform(
    generator: torch.Generator, limit: float, count: int, center: float = 0.0
) -> Tensor:
    return center + limit * (2 * torch.rand(count, generator=generator) - 1)


class _DigitCanvas(MNIST):
    """MNIST, centered on a black square with sides of `canvas_size` pixels."""

    canvas_size: ClassVar[int]

    def get_contents(self, source: Any) -> tuple[Tensor, Any, Any]:
        images, _, labels = super().get_contents(source)
        padding = (self.canvas_size - images.shape[-1]) // 2
        return functional.pad(images, [padding] * 4), "0123456789", labels

    @property
    def metainfo(self) -> dict[str, Any]:
        """The class names, and the `image_size` to which `caps predict` resizes files."""
        return {**super().metainfo, "image_size": [self.canvas_size] * 2}

    def create_generator(self) -> torch.Generator:
        """Return a random number generator whose seed depends only on the split."""
        return torch.Generator().manual_seed(("train", "val", "test").index(self.split))


class _WarpedDigits(_DigitCanvas):
    """Digits that each get one random warp from `sample_warps` when they are loaded."""

    def __init__(
        self,
        root: str | Path | None = None,
        split: str = "train",
        *,
        warp: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__(root, split, **options)
        if split != "train" if warp is None else warp:
            generator = self.create_generator()
            for indices in torch.from_numpy(self.indices).split(_CHUNK_SIZE):
                images = self.images[indices]
                self.images[indices] = warp_images(images, *self.sample_warps(images, generator))

    @abstractmethod
    def sample_warps(self, images: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return the matrices and shifts of `warp_images` for `images`, `[B, 1, H, W]`."""


class AffineMNIST(_WarpedDigits):
    """Digits under affNIST's transformations, as `[1, 40, 40]` uint8 tensors.

    A digit is rotated by up to 20 degrees, sheared by up to 0.2, scaled by 0.8 to 1.2 along each
    axis, and shifted to any position at which it is inside the image. All are uniform and seeded.

    Args:
        root: MNIST's torchvision `root`, or its parent.
        split: `"train"`, `"val"` or `"test"`.
        warp: Whether the digits are transformed, or else upright and centered. By default those of
            `"val"` and `"test"` are transformed.
        **options: `download`, `val_fraction` and `transform`, passed to `MNIST`.
    """

    canvas_size = 40

    def sample_warps(self, images: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        count = len(images)
        matrices = make_affine_matrices(
            rotation=_sample_uniform(generator, 20, count),
            shear=_sample_uniform(generator, 0.2, count),
            scale_x=_sample_uniform(generator, 0.2, count, center=1),
            scale_y=_sample_uniform(generator, 0.2, count, center=1),
        )
        points = make_grid_points(self.canvas_size, self.canvas_size, matrices)
        positions = matrices @ points.T  # [B, 2, H * W]
        lower, upper = positions.where(images.flatten(2) > 0, 0).aminmax(dim=2)
        limit = (self.canvas_size - 1) / 2
        fractions = torch.rand(count, 2, generator=generator)
        return matrices, torch.lerp(-limit - lower, limit - upper, fractions)


class RotatedMNIST(_WarpedDigits):
    """Digits rotated by a uniform, seeded angle of any size, as `[1, 40, 40]` uint8 tensors.

    Args:
        root: MNIST's torchvision `root`, or its parent.
        split: `"train"`, `"val"` or `"test"`.
        warp: Whether the digits are rotated. By default those of `"val"` and `"test"` are.
        **options: `download`, `val_fraction` and `transform`, passed to `MNIST`.
    """

    canvas_size = 40

    def sample_warps(self, images: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        return make_affine_matrices(_sample_uniform(generator, 180, len(images))), torch.zeros(2)


class OverlappingMNIST(_DigitCanvas):
    """Two overlaid digits of different classes, as `[1, 36, 36]` uint8 tensors (MultiMNIST).

    Each digit gets one seeded partner from its own split. Both are shifted by up to 4 pixels along
    each axis, and their sum is clipped. The 45 classes are the unordered pairs, such as `"2+7"`, so
    a prediction is correct only if both digits are.

    Args:
        root: MNIST's torchvision `root`, or its parent.
        split: `"train"`, `"val"` or `"test"`.
        **options: `download`, `val_fraction` and `transform`, passed to `MNIST`.
    """

    canvas_size = 28 + 2 * _OVERLAP_SHIFT

    def __init__(
        self, root: str | Path | None = None, split: str = "train", **options: Any
    ) -> None:
        super().__init__(root, split, **options)
        generator, indices = self.create_generator(), torch.from_numpy(self.indices)
        images, digits = self.images[indices], torch.from_numpy(self.labels[self.indices])
        partners = self._sample_partners(digits, generator)
        for chunk in torch.arange(len(indices)).split(_CHUNK_SIZE):
            shifts = torch.randint(2 * _OVERLAP_SHIFT + 1, (2, len(chunk), 2), generator=generator)
            first, second = (
                warp_images(images[rows], torch.eye(2), shift - _OVERLAP_SHIFT)
                for rows, shift in zip((chunk, partners[chunk]), shifts, strict=True)
            )
            self.images[indices[chunk]] = first + second.minimum(255 - first)

        pairs = list(combinations(range(10), 2))
        pair_labels = np.zeros((10, 10), np.int64)
        pair_labels[np.triu_indices(10, k=1)] = range(len(pairs))
        self.labels[self.indices] = (pair_labels + pair_labels.T)[digits, digits[partners]]
        self.classes = [f"{first}+{second}" for first, second in pairs]

    def _sample_partners(self, digits: Tensor, generator: torch.Generator) -> Tensor:
        """Return for each of `digits`, `[N]`, the index of a random digit of another class."""
        if len(digits.unique()) < 2:
            raise ValueError(f"The {self.split} split of {self.root} needs 2 classes, but has 1.")
        partners = torch.arange(len(digits))
        while (is_same_class := digits[partners] == digits).any():
            count = int(is_same_class.sum())
            partners[is_same_class] = torch.randint(len(digits), (count,), generator=generator)
        return partners
