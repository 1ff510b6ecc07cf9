"""A scene as one interactive HTML page that needs no network."""

import json
from base64 import b64encode
from importlib.resources import files
from pathlib import Path

import numpy as np

from caps_plugins.viz.scene import AZIMUTH, DECODED_COLOR, ELEVATION, Scene, escape_surrogates


def write_page(scene: Scene, path: str | Path) -> None:
    """Write `scene` to the HTML file `path`. The page inserts titles as text, never as markup."""

    def encode_array(array: np.ndarray) -> str:
        return b64encode(array.tobytes()).decode()

    def encode_points(points: np.ndarray) -> str:
        return encode_array((points / scene.radius).astype("<f4"))

    panels: list[dict] = [
        {
            "title": title,
            "frames": [encode_points(points)],
            "colors": colors if isinstance(colors, str) else encode_array(colors),
            "lines": [{"endpoints": encode_points(ends), "color": color} for ends, color in lines],
        }
        for title, points, colors, lines in scene.panels
    ]
    panels += [
        {
            "title": title,
            "frames": list(map(encode_points, points)),
            "colors": DECODED_COLOR,
            "offsets": list(offsets),
        }
        for title, offsets, points in scene.sweeps
    ]
    content = {
        "title": escape_surrogates(scene.title),
        "note": scene.note,
        "panels": panels,
        "legend": list(scene.legend),
        "azimuth": AZIMUTH,
        "elevation": ELEVATION,
    }
    scene_json = json.dumps(content).replace("<", "\\u003c")  # No text can close the script tag.
    template = files("caps_plugins.viz").joinpath("page.html").read_text(encoding="utf-8")
    Path(path).write_text(template.replace("SCENE_AS_JSON", scene_json), encoding="utf-8")
