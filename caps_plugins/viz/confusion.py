"""The figure of a confusion matrix."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from caps_plugins.viz.scene import escape_surrogates

_METADATA_TITLE = "caps_plugins confusion matrix"
# With more classes than these, tick labels and cell counts would overlap.
_MAX_LABELED_CLASSES, _MAX_ANNOTATED_CLASSES = 100, 20


def plot_confusion(counts: np.ndarray, names: Sequence[str], path: str | Path) -> None:
    """Save a confusion matrix whose cells are shaded by their percentage of the row.

    Args:
        counts: `[K, K]`, with a row per true class and a column per predicted class.
        names: The `K` class names.
        path: The output image file.
    """
    class_count = len(names)
    is_annotated = class_count <= _MAX_ANNOTATED_CLASSES
    percentages = 100 * counts / np.maximum(1, counts.sum(axis=1, keepdims=True))
    height = 3 + (0.45 if is_annotated else 0.16) * min(class_count, _MAX_LABELED_CLASSES)
    figure = Figure(figsize=(height + 1, height), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(percentages, cmap="Blues", vmin=0, vmax=100, interpolation="nearest")
    figure.colorbar(image, label="percentage of the row", shrink=0.7)
    axes.set(xlabel="predicted", ylabel="true")
    if class_count <= _MAX_LABELED_CLASSES:
        labels = [escape_surrogates(name if len(name) <= 24 else f"{name[:23]}…") for name in names]
        style: dict[str, Any] = {"parse_math": False, "fontsize": 9 if is_annotated else 8}
        axes.set_xticks(range(class_count), labels, rotation=90, **style)
        axes.set_yticks(range(class_count), labels, **style)
    for row, column in np.argwhere(counts) if is_annotated else ():
        color = "white" if percentages[row, column] > 55 else "black"
        text = str(counts[row, column])
        axes.text(column, row, text, color=color, ha="center", va="center", fontsize=8)
    figure.savefig(path, dpi=110, metadata={"Title": _METADATA_TITLE})


def is_confusion_figure(path: Path) -> bool:
    """Return whether `path` is a PNG file that `plot_confusion` wrote, judging by its metadata."""
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return image.info.get("Title") == _METADATA_TITLE
    except (OSError, Image.DecompressionBombError):
        return False
