"""Synthetic data sets that need no download, for the demo and the tests."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from caps_plugins.checks import check_positive
from caps_plugins.data.base import LabelledDataset

if TYPE_CHECKING:
    from torch_geometric.data import Data

Random = np.random.Generator


class _Generated(LabelledDataset):
    """`size` samples with one seed each. Training and test seeds are disjoint."""

    generators: ClassVar[dict[str, Callable[[Random], np.ndarray]]]

    def __init__(self, split: str = "train", *, size: int = 600, **options: Any) -> None:
        self.size = check_positive("size", size)
        super().__init__(split, **options)

    def load(self, train: bool) -> tuple[list[str], np.ndarray]:
        self.seed = int(train)
        return list(self.generators), np.arange(self.size) % len(self.generators)

    def generate_shape(self, index: int) -> tuple[np.ndarray, Random]:
        random = np.random.default_rng([self.seed, index])
        return list(self.generators.values())[index % len(self.generators)](random), random


def _sample_boxes(random: Random, *boxes: tuple[float, ...]) -> np.ndarray:
    """Sample 224 to 288 points on `boxes`, each given as its center and half extents."""
    centers, half_extents = np.hsplit(np.array(boxes), 2)
    areas = (half_extents.prod(axis=1, keepdims=True) / half_extents).ravel()
    count = random.integers(224, 289)
    box, axis = np.divmod(random.choice(len(areas), count, p=areas / areas.sum()), 3)
    unit = random.uniform(-1, 1, (count, 3))
    unit[np.arange(count), axis] = random.choice([-1, 1], count)
    return centers[box] + half_extents[box] * unit


def _build_table_boxes(width: float, depth: float, height: float) -> list[tuple[float, ...]]:
    offsets = [(0.9 * width * i, 0.9 * depth * j) for i in (-1, 1) for j in (-1, 1)]
    legs = [(x, y, -height / 2, 0.05, 0.05, height / 2) for x, y in offsets]
    return [(0, 0, 0, width, depth, 0.03), *legs]


def _sample_table(random: Random) -> np.ndarray:
    return _sample_boxes(
        random, *_build_table_boxes(*random.uniform((0.6, 0.4, 0.6), (1.0, 0.7, 1.1)))
    )


def _sample_chair(random: Random) -> np.ndarray:
    side, legs, back = random.uniform((0.35, 0.5, 0.3), (0.5, 0.9, 0.55))
    return _sample_boxes(
        random, *_build_table_boxes(side, side, legs), (0, side, back, side, 0.03, back)
    )


def _sample_shelf(random: Random) -> np.ndarray:
    width, depth, height = random.uniform((0.4, 0.15, 0.7), (0.7, 0.3, 1.0))
    boards = [(0, 0, z * height, width, depth, 0.02) for z in (-1, 0, 1)]
    return _sample_boxes(
        random, *boards, *((x * width, 0, 0, 0.02, depth, height) for x in (-1, 1))
    )


def _sample_airplane(random: Random) -> np.ndarray:
    length, span, chord = random.uniform((0.8, 0.7, 0.14), (1.1, 1.1, 0.24))
    body, wings = (0, 0, 0, length, 0.08, 0.08), (0.15, 0, 0, chord, span, 0.02)
    return _sample_boxes(random, body, wings, (-length, 0, 0.25, 0.12, 0.02, 0.25))


def _sample_ring(random: Random) -> np.ndarray:
    major_angle, minor_angle = random.uniform(0, 2 * np.pi, (2, random.integers(224, 289)))
    minor_radius = random.uniform(0.1, 0.35)
    radius = 1 + minor_radius * np.cos(minor_angle)
    return np.stack(
        [
            radius * np.cos(major_angle),
            radius * np.sin(major_angle),
            minor_radius * np.sin(minor_angle),
        ],
        1,
    )


def _sample_cone(random: Random) -> np.ndarray:
    area_fraction, angle_fraction = random.uniform(0, 1, (2, random.integers(224, 289)))
    radius, angle = np.sqrt(area_fraction), 2 * np.pi * angle_fraction
    height = random.uniform(1.2, 2.6)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle), -height * radius], axis=1)


class GeneratedClouds(_Generated):
    """Six classes of synthetic shapes with `pos`, `[224 to 288, 3]`, z up, in random proportions.

    Args:
        split: `"train"`, `"val"` or `"test"`.
        size: The number of training and validation samples together, and of test samples.
        **options: `val_fraction` and `transform`, passed to `LabelledDataset`.
    """

    generators: ClassVar = {
        "aeroplane": _sample_airplane,
        "chair": _sample_chair,
        "cone": _sample_cone,
        "ring": _sample_ring,
        "shelf": _sample_shelf,
        "table": _sample_table,
    }

    @property
    def metainfo(self) -> dict[str, Any]:
        return {**super().metainfo, "reading": {"points": 256, "normals": False, "up": "z"}}

    def sample(self, index: int) -> Data:
        from torch_geometric.data import Data

        points, random = self.generate_shape(index)
        rotated = (points[:, 0] + 1j * points[:, 1]) * np.exp(1j * random.uniform(-0.3, 0.3))
        points = np.stack([rotated.real, rotated.imag, points[:, 2]], axis=1)
        return Data(pos=torch.from_numpy(points + random.normal(0, 0.01, points.shape)).float())


def _make_polygon_generator(
    vertex_count: int, inner_radius: float = 1.0
) -> Callable[[Random], np.ndarray]:
    """Return a generator of complex polygon vertices, every second one at `inner_radius`."""

    def sample_vertices(random: Random) -> np.ndarray:
        angles = 2 * np.pi * (np.arange(vertex_count) / vertex_count + random.uniform())
        return np.resize([1.0, inner_radius], vertex_count) * np.exp(1j * angles)

    return sample_vertices


class GeneratedImages(_Generated):
    """Five classes of noisy polygons in random poses, as `[1, 32, 32]` uint8 tensors.

    Args:
        split: `"train"`, `"val"` or `"test"`.
        size: The number of training and validation samples together, and of test samples.
        **options: `val_fraction` and `transform`, passed to `LabelledDataset`.
    """

    generators: ClassVar = {
        "disc": _make_polygon_generator(32),
        "square": _make_polygon_generator(4),
        "triangle": _make_polygon_generator(3),
        "cross": _make_polygon_generator(8, 0.35),
        "star": _make_polygon_generator(12, 0.5),
    }

    def sample(self, index: int) -> Tensor:
        vertices, random = self.generate_shape(index)
        vertices = random.uniform(18, 26) * vertices + complex(*random.uniform(26, 38, 2))
        image = Image.new("L", (64, 64))
        outline = [(vertex.real, vertex.imag) for vertex in vertices]
        ImageDraw.Draw(image).polygon(outline, fill=int(random.integers(140, 230)))
        noisy = np.asarray(image.reduce(2)) + random.normal(20, 10, (32, 32))
        return torch.from_numpy(noisy.clip(0, 255).astype(np.uint8))[None]
