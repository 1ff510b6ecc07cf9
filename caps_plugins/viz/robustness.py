"""The figure of metrics under corruptions of clouds or transformations of images."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from caps_plugins.viz.scene import escape_surrogates

# The key of each corruption's severity in a result row, and its axis label.
_SEVERITY_AXES = {
    "noise": ("std", "standard deviation of the noise"),
    "outliers": ("fraction", "fraction of points replaced by outliers"),
    "rotation": ("degrees", "rotation (degrees)"),
    "shear": ("slope", "shear"),
    "scale": ("factor", "scale"),
    "shift": ("pixels", "shift along both axes (pixels)"),
}
_METRIC_LABELS = {
    "accuracy": "accuracy (%)",
    "instance_miou": "instance mIoU (%)",
    "chamfer_x1000": "Chamfer to the clean cloud (x 1000)",
}


def plot_robustness(studies: Mapping[str, Mapping[str, list[dict]]], path: str | Path) -> None:
    """Save a figure with a row per metric and a column per corruption.

    Args:
        studies: Results of `engine.robustness`, by their name in the legend.
        path: The output image file.
    """
    corruptions = [name for name in _SEVERITY_AXES if all(name in r for r in studies.values())]
    if not (studies and corruptions):
        raise ValueError(f"studies must have a corruption in common, got {list(studies)}.")
    first_rows = [results[corruptions[0]][0] for results in studies.values()]
    common_metrics = [
        name
        for name in first_rows[0]
        if name != _SEVERITY_AXES[corruptions[0]][0] and all(name in row for row in first_rows)
    ]
    metrics = [name for name in common_metrics if name in _METRIC_LABELS] or common_metrics
    figure = Figure(
        figsize=(max(8.4, 3.2 * len(corruptions)), 3.1 * len(metrics) + 0.4), layout="constrained"
    )
    grid = figure.subplots(
        len(metrics), len(corruptions), squeeze=False, sharex="col", sharey="row"
    )
    for row_axes, metric in zip(grid, metrics, strict=True):
        row_axes[0].set_ylabel(_METRIC_LABELS.get(metric, metric))
        for axes, corruption in zip(row_axes, corruptions, strict=True):
            severity, label = _SEVERITY_AXES[corruption]
            for results in studies.values():
                rows = results[corruption]
                axes.plot([row[severity] for row in rows], [row[metric] for row in rows], ".-")
            axes.set_xlabel(label)
            axes.locator_params(axis="x", nbins=6)
            axes.grid(alpha=0.3)
            axes.label_outer()
    names = [escape_surrogates(name) for name in studies]
    legend = figure.legend(
        grid[0, 0].lines, names, loc="outside upper center", ncols=max(3, len(corruptions))
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.savefig(path, dpi=110)
