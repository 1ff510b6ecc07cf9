"""The figure of a model's output for one image."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from caps_plugins.viz.scene import escape_surrogates, get_part_colors

_PLOTTED_SCORE_COUNT = 5


def plot_image(
    title: str,
    pixels: np.ndarray,
    type_maps: Sequence[np.ndarray],
    scores: Mapping[str, float],
    path: str | Path,
    *,
    reconstruction: np.ndarray | None = None,
    sweeps: Mapping[str, Mapping[str, np.ndarray]] | None = None,
) -> None:
    """Save a figure of an image, its most active capsule types and its highest scores.

    Args:
        title: The image's caption.
        pixels: uint8 `[H, W, C]`.
        type_maps: For each routing layer, the most active capsule type per position, `[H', W']`.
        scores: Scores from 0 to 1 by class name.
        path: The output image file.
        reconstruction: A decoder's output from 0 to 1, `[H, W, C]`.
        sweeps: Decoded images like `reconstruction`, by the pose parameter that is varied and then
            by its value. Each parameter gets one row, and all have equally many values.
    """
    panel_count = len(type_maps) + (reconstruction is not None)
    heights = [3.4, *([1.4 * len(sweeps)] if sweeps else [])]
    figure = Figure(figsize=(3 * panel_count + 7, sum(heights)), layout="constrained")
    rows = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    image_axes, *layer_axes, score_axes = rows[0].subplots(1, panel_count + 2)
    if reconstruction is not None:
        _plot_decoded_image(layer_axes.pop(0), reconstruction, "reconstruction")
    if sweeps:
        for row_axes, (name, images) in zip(
            rows[1].subplots(len(sweeps), len(next(iter(sweeps.values()))), squeeze=False),
            sweeps.items(),
            strict=True,
        ):
            row_axes[0].set_ylabel(name)
            for axes, (value, image) in zip(row_axes, images.items(), strict=True):
                _plot_decoded_image(axes, image, value)
    image_axes.imshow(pixels, cmap="gray", vmin=0, vmax=255)
    image_axes.set_title(escape_surrogates(title), parse_math=False)
    for layer, (axes, type_map) in enumerate(zip(layer_axes, type_maps, strict=True), start=1):
        axes.imshow(get_part_colors(type_map))
        axes.set_title(f"most active type, routing {layer}")
    for axes in (image_axes, *layer_axes):
        axes.set_axis_off()
    names = sorted(scores, key=lambda name: -scores[name])[:_PLOTTED_SCORE_COUNT]
    score_axes.barh(range(len(names)), [scores[name] for name in names])
    labels = [escape_surrogates(name) for name in names]
    score_axes.set_yticks(range(len(names)), labels, parse_math=False)
    score_axes.set(xlim=(0, 1), title="scores")
    score_axes.invert_yaxis()
    figure.savefig(path, dpi=100)


def _plot_decoded_image(axes: Axes, image: np.ndarray, title: str) -> None:
    axes.imshow(image, cmap="gray", vmin=0, vmax=1)
    axes.set(title=title, xticks=[], yticks=[])
