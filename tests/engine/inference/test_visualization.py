import json
import re
from base64 import b64decode

import numpy as np
import pytest
from PIL import Image
from support.datasets import write_off

from caps_plugins import cli, engine, io
from caps_plugins.viz.scene import get_part_colors

pytestmark = pytest.mark.slow


@pytest.fixture
def scan(tmp_path):
    points = np.random.default_rng(0).normal(size=(90, 3)) + 5e6
    io.write_ply(tmp_path / "scan.ply", points)
    return tmp_path / "scan.ply", points


def test_show_writes_figure_page_and_colored_points(cloud_run, scan, tmp_path, capsys):
    file, points = scan
    assert cli.main(["show", str(cloud_run), str(file), "--out", str(tmp_path / "out")]) == 0
    figure, page, ply = (tmp_path / f"out/scan.caps.{suffix}" for suffix in ("png", "html", "ply"))
    assert capsys.readouterr().out.splitlines() == list(map(str, (figure, page, ply)))

    expected, colored_cloud = engine.Predictor(cloud_run)(file), io.read_points(ply)
    colors = get_part_colors(expected.parts)
    assert np.array_equal(colored_cloud.pos, points)
    assert np.array_equal(colored_cloud.colors, colors)
    scene = json.loads(re.search(r'application/json">(.*?)</script', page.read_text())[1])
    assert scene["title"] == f"scan.ply: {expected.label} ({expected.score:.2f})"
    assert len(scene["panels"]) == 7  # Input, parts, reconstruction and four sweeps.
    page_colors = np.frombuffer(b64decode(scene["panels"][1]["colors"]), np.uint8).reshape(-1, 3)
    assert np.array_equal(np.unique(page_colors, axis=0), np.unique(colors, axis=0))
    assert (np.asarray(Image.open(figure))[..., :3] == colors[0]).all(axis=2).any()


def test_colored_points_of_a_mesh_cover_its_surface(segmenter_run, tmp_path):
    write_off(tmp_path / "face.off", np.eye(3), [[0, 1, 2]])
    (ply,) = engine.show(segmenter_run, tmp_path / "face.off", tmp_path / "face.ply")
    assert len(np.unique(io.read_points(ply).pos, axis=0)) > 1000


@pytest.mark.parametrize(
    ("out", "message"), [("scan.ply", "is the input"), ("a.jpg", "must be a directory")]
)
def test_show_rejects_invalid_output_even_with_overwrite(cloud_run, scan, out, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        engine.show(cloud_run, scan[0], tmp_path / out, overwrite=True)
    assert np.array_equal(io.read_points(scan[0]).pos, scan[1])


def test_show_replaces_a_file_only_with_overwrite(cloud_run, scan, tmp_path):
    (out := tmp_path / "scan2.ply").write_text("user data")
    command = ["show", str(cloud_run), str(scan[0]), "--out", str(out)]
    assert (cli.main(command), out.read_text()) == (1, "user data")
    assert cli.main([*command, "--overwrite"]) == 0
    assert np.array_equal(io.read_points(out).pos, scan[1])


def test_images_with_one_stem_get_distinct_figures(image_run, tmp_path):
    colors = {"$a^$.png": (201, 7, 9), "$a^$.bmp": (7, 201, 9)}
    figures = []
    for name, color in colors.items():
        Image.new("RGB", (30, 30), color).save(tmp_path / name)
        figures += engine.show(image_run, tmp_path / name, tmp_path)
    assert [figure.name for figure in figures] == ["$a^$.caps.png", "$a^$_2.caps.png"]
    for figure, color in zip(figures, colors.values(), strict=True):
        assert (np.asarray(Image.open(figure).convert("RGB")) == color).all(axis=2).mean() > 0.05
    with pytest.raises(ValueError, match=r"must be a directory or end in \.png, got"):
        engine.show(image_run, tmp_path / name, tmp_path / "page.html")
