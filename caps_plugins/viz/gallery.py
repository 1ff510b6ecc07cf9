"""The demo's figure of inputs and model outputs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from caps_plugins.viz.clouds import plot_points
from caps_plugins.viz.scene import DECODED_COLOR, INPUT_COLOR, get_part_colors

_ROW_LABELS = (
    "PointCaps: input",
    "PointCaps: routed parts",
    "PointCaps: reconstruction from\none class capsule",
    "NCaps: input",
    "NCaps: most active\ncapsule type",
)


class CloudExample(NamedTuple):
    """Class names, `points` `[P, 3]` with z up, `parts` `[P]` and `reconstruction` `[Q, 3]`."""

    target: str
    predicted: str
    points: np.ndarray
    parts: np.ndarray
    reconstruction: np.ndarray


class ImageExample(NamedTuple):
    """Class names, a grayscale `image`, `[H, W]`, and its most active capsule types, `[H', W']`."""

    target: str
    predicted: str
    image: np.ndarray
    type_map: np.ndarray


def plot_gallery(
    clouds: Sequence[CloudExample], images: Sequence[ImageExample], path: str | Path
) -> None:
    """Save a figure to `path` with one column per example: `clouds` above and `images` below."""
    column_count = max(len(clouds), len(images))
    figure = Figure(figsize=(2 * column_count + 0.6, 2.1 * len(_ROW_LABELS)), layout="constrained")
    grid = figure.subplots(len(_ROW_LABELS), column_count, squeeze=False)
    for axes in grid.flat:
        axes.set(xticks=[], yticks=[], frame_on=False, aspect="equal")
    for axes, label in zip(grid[:, 0], _ROW_LABELS, strict=True):
        axes.set_ylabel(label)

    for (input_axes, part_axes, decoded_axes), cloud in zip(grid[:3].T, clouds, strict=False):
        _set_title(input_axes, cloud)
        plot_points(input_axes, cloud.points, INPUT_COLOR)
        plot_points(part_axes, cloud.points, get_part_colors(cloud.parts))
        plot_points(decoded_axes, cloud.reconstruction, DECODED_COLOR)
    for (input_axes, type_axes), image in zip(grid[3:].T, images, strict=False):
        _set_title(input_axes, image)
        input_axes.imshow(image.image, cmap="gray", vmin=0, vmax=255)
        type_axes.imshow(get_part_colors(image.type_map))
    figure.savefig(path, dpi=100)


def _set_title(axes: Any, example: CloudExample | ImageExample) -> None:
    is_correct = example.target == example.predicted
    title = example.target if is_correct else f"{example.target}, predicted {example.predicted}"
    axes.set_title(title, color="black" if is_correct else "firebrick", parse_math=False)
