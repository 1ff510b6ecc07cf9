"""Training curves."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator


def plot_curves(history: Mapping[str, Mapping[int, float]], path: str | Path) -> None:
    """Save training curves, with one panel for all losses and one for all accuracies.

    Args:
        history: Values by name, such as `"train/loss"` or `"val/accuracy"`, and then by epoch.
        path: The output image file.
    """
    panels: dict[str, list[str]] = {}
    for name in history:
        title = (
            "validation accuracy (%)" if "accuracy" in name else name.replace("val/", "validation ")
        )
        panels.setdefault("training loss" if name.startswith("train/") else title, []).append(name)

    figure = Figure(figsize=(4.2 * len(panels), 3.4), layout="constrained")
    for axes, (title, names) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        for name in names:
            axes.plot(
                list(history[name]), list(history[name].values()), ".-", label=name.split("/")[-1]
            )
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        if len(names) > 1:
            axes.legend()
    figure.savefig(path, dpi=110)
