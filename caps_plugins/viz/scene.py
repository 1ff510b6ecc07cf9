"""The description of a point cloud figure. Importing it does not import Matplotlib."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

AZIMUTH, ELEVATION = np.radians(35), np.radians(22)  # The view from the front right and above.
INPUT_COLOR, DECODED_COLOR = "#696969", "#4682b4"


class Lines(NamedTuple):
    """Line segments, such as the axes of coordinate frames.

    Attributes:
        endpoints: `[S, 2, 3]`, in the coordinates of the panel's points.
        color: `"#rrggbb"`.
    """

    endpoints: np.ndarray
    color: str


class Panel(NamedTuple):
    """One plotted cloud.

    Attributes:
        title: The caption.
        points: `[P, 3]`, with z up.
        colors: One `"#rrggbb"` color, or uint8 `[P, 3]`.
        lines: Segments drawn over the points.
    """

    title: str
    points: np.ndarray
    colors: str | np.ndarray
    lines: Sequence[Lines] = ()


class Sweep(NamedTuple):
    """The decoded clouds, `points` `[S, P, 3]`, at `S` `offsets` of one latent element."""

    title: str
    offsets: Sequence[float]
    points: np.ndarray


class Scene(NamedTuple):
    """A figure's `title`, footer `note`, `panels` and `sweeps`, all at the first panel's scale.

    Its `legend` has a name and a `"#rrggbb"` color for each label.
    """

    title: str
    note: str
    panels: list[Panel]
    sweeps: list[Sweep]
    legend: Sequence[tuple[str, str]] = ()

    @property
    def radius(self) -> float:
        """The largest norm of a point in the first panel, or 1 if that is 0."""
        return float(np.linalg.norm(self.panels[0].points, axis=1).max()) or 1.0


def get_part_colors(parts: np.ndarray) -> np.ndarray:
    """Map part indices to uint8 RGB, `[..., 3]`. Any 10 consecutive parts differ in hue."""
    from matplotlib import colormaps

    hues = colormaps["tab10"](parts % 10, bytes=True)[..., :3].astype(float)
    lightness = np.array([0, 0.45, -0.4, 0.2, -0.2, 0.6, -0.55])[parts // 10 % 7, None]
    return (hues + np.abs(lightness) * (255 * (lightness > 0) - hues)).astype(np.uint8)


def make_legend(names: Mapping[int, str]) -> list[tuple[str, str]]:
    """Return the legend of `names` by part index, in the colors of `get_part_colors`."""
    colors = get_part_colors(np.array(list(names), int))
    return [
        (escape_surrogates(name), f"#{color.tobytes().hex()}")
        for name, color in zip(names.values(), colors, strict=True)
    ]


def escape_surrogates(text: str) -> str:
    """Escape the surrogates that `text` contains if it has a file name that is not UTF-8."""
    return text.encode(errors="backslashreplace").decode()
