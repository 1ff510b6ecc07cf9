import json
import re
from base64 import b64decode

import numpy as np
from PIL import Image

from caps_plugins.viz.clouds import plot_scene
from caps_plugins.viz.confusion import plot_confusion
from caps_plugins.viz.page import write_page
from caps_plugins.viz.scene import Lines, Panel, Scene, get_part_colors


def read_page_scene(path):
    return json.loads(re.search(r'application/json">(.*?)</script', path.read_text())[1])


def test_titles_are_not_interpreted_as_markup_or_math(tmp_path):
    name = '</script><!--<b id="x"> $\\no{math$ SCENE_AS_JSON'
    scene = Scene(name, name, [Panel(name, np.zeros((1, 3)), "#000000")], [])
    plot_scene(scene, tmp_path / "scene.png")  # It would raise on invalid math text.
    write_page(scene, tmp_path / "scene.html")
    assert read_page_scene(tmp_path / "scene.html")["title"] == name
    assert "<b " not in (tmp_path / "scene.html").read_text()


def test_lines_are_drawn_at_the_scale_of_the_points(tmp_path):
    endpoints = np.array([[[0.0, 0, 0], [0, 0, 2]]])
    panel = Panel("", 4 * np.eye(3), "#000000", [Lines(endpoints, "#ff0000")])
    plot_scene(Scene("", "", [panel], []), tmp_path / "scene.png")
    red_mask = (np.asarray(Image.open(tmp_path / "scene.png"))[..., :3] == (255, 0, 0)).all(axis=2)
    assert red_mask.any(axis=0).sum() <= 3 < 50 < red_mask.any(axis=1).sum()  # A vertical line.
    write_page(Scene("", "", [panel], []), tmp_path / "scene.html")
    (lines,) = read_page_scene(tmp_path / "scene.html")["panels"][0]["lines"]
    assert np.frombuffer(b64decode(lines["endpoints"]), "<f4").tolist() == [0, 0, 0, 0, 0, 0.5]


def test_64_parts_have_distinct_colors():
    assert len(np.unique(get_part_colors(np.arange(64)), axis=0)) == 64


def test_confusion_labels_are_truncated_and_not_parsed_as_math(tmp_path):
    plot_confusion(np.array([[1, 0], [0, 0]]), [r"$\no{such$", "b" * 300], tmp_path / "a.png")
    assert max(Image.open(tmp_path / "a.png").size) < 1000
