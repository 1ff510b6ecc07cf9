"""Static figures of point clouds."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from caps_plugins.viz.scene import (
    AZIMUTH,
    DECODED_COLOR,
    ELEVATION,
    Panel,
    Scene,
    escape_surrogates,
)


def plot_points(
    axes: Any, points: np.ndarray, colors: str | np.ndarray, radius: float = 1.0
) -> None:
    """Plot a cloud in orthographic projection, from far to near.

    Args:
        axes: The Matplotlib axes.
        points: `[P, 3]`, with z up.
        colors: One `"#rrggbb"` color, or uint8 `[P, 3]`.
        radius: The distance from the origin that reaches the edge of `axes`.
    """
    screen_x, screen_y, depth = _project_points(points / radius)
    order = np.argsort(-depth)
    point_colors = colors if isinstance(colors, str) else colors[order] / 255
    marker_area = 9 * min(1, 2048 / len(points)) ** 0.5
    axes.scatter(screen_x[order], screen_y[order], c=point_colors, s=marker_area, lw=0)
    axes.set(xlim=(-1.05, 1.05), ylim=(-1.05, 1.05))


def plot_scene(scene: Scene, path: str | Path) -> None:
    """Save `scene` to the image file `path`, with the panels in one row and a row per sweep."""
    rows = [scene.panels]
    for title, offsets, clouds in scene.sweeps:
        steps = zip(offsets, clouds, strict=True)
        rows.append([Panel(f"{title} {step:+g}", cloud, DECODED_COLOR) for step, cloud in steps])
    heights = [3.4 if len(scene.panels) > 1 else 8] + [2.2] * len(scene.sweeps)
    figure = Figure(figsize=(11, sum(heights) + 0.7), layout="constrained")
    figure.suptitle(escape_surrogates(scene.title), parse_math=False)
    figure.supxlabel(scene.note, fontsize="small", parse_math=False)
    grid = figure.add_gridspec(len(rows), height_ratios=heights)
    for row_index, panels in enumerate(rows):
        row_axes = grid[row_index].subgridspec(1, len(panels)).subplots(squeeze=False)[0]
        for axes, panel in zip(row_axes, panels, strict=True):
            axes.set(xticks=[], yticks=[], frame_on=False, aspect="equal")
            axes.set_title(panel.title, fontsize="medium", parse_math=False)
            plot_points(axes, panel.points, panel.colors, scene.radius)
            for endpoints, color in panel.lines:
                axes.plot(*_project_points(endpoints / scene.radius)[:2], color=color)
    if scene.legend:
        handles = [Patch(color=color) for _, color in scene.legend]
        names, column_count = [name for name, _ in scene.legend], len(handles) // 32 + 1
        legend = figure.legend(handles, names, loc="outside right center", ncols=column_count)
        for text in legend.get_texts():
            text.set_parse_math(False)
    figure.savefig(path, dpi=100)


def _project_points(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return screen x, screen y and depth of `[..., 3]` points, with the leading axes reversed."""
    x, y, z = points.T
    forward = y * np.cos(AZIMUTH) - x * np.sin(AZIMUTH)
    return (
        x * np.cos(AZIMUTH) + y * np.sin(AZIMUTH),
        z * np.cos(ELEVATION) + forward * np.sin(ELEVATION),
        forward * np.cos(ELEVATION) - z * np.sin(ELEVATION),
    )
