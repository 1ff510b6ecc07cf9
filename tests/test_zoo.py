import json
import shutil

import numpy as np
import pytest
import timm
import torch
import trimesh
from PIL import Image, ImageDraw, ImageOps
from scipy.spatial.transform import Rotation
from torch.testing import assert_close

import caps_plugins
from caps_plugins import engine, zoo
from caps_plugins.engine.checkpoint.format import to_serializable

FASHION = "ncapsv2_nano_fashion_mnist"


@pytest.fixture
def table(tmp_path):
    """Write a mesh of a tabletop center z = 0.7 on four legs."""
    leg_centers = [(x, y, 0.35) for x in (-0.55, 0.55) for y in (-0.35, 0.35)]
    legs = [
        trimesh.creation.box((0.06, 0.06, 0.7)).apply_translation(center) for center in leg_centers
    ]
    top = trimesh.creation.box((1.3, 0.85, 0.04)).apply_translation((0, 0, 0.72))
    trimesh.util.concatenate([top, *legs]).export(tmp_path / "table.stl")
    return tmp_path / "table.stl"


@pytest.fixture
def trousers(tmp_path):
    image = Image.new("L", (112, 112))
    outline = [(36, 2), (76, 2), (80, 110), (63, 110), (56, 36), (49, 110), (32, 110)]
    ImageDraw.Draw(image).polygon(outline, fill=190)
    image.save(tmp_path / "trousers.png")
    return tmp_path / "trousers.png"


def test_zoo_is_small_and_every_file_is_indexed():
    files = [path for path in zoo.ROOT.rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) <= 25e6
    listed = {f"{name}/{file}" for name, entry in zoo.index().items() for file in entry["sha256"]}
    assert {path.relative_to(zoo.ROOT).as_posix() for path in files} == {"index.json", *listed}


@pytest.mark.parametrize("name", zoo.list_models())
def test_entry_matches_its_config_and_both_loaders(name):
    entry, network = zoo.index()[name], caps_plugins.create_model(name, pretrained=True)
    stored = json.loads((zoo.get_directory(name) / "config.json").read_bytes())["caps_plugins"][
        "config"
    ]
    shipped = json.loads(json.dumps(to_serializable(engine.load_config(entry["config"]).model)))
    assert stored["model"] == shipped
    if name.startswith("point"):  # An image export adds the resizing of its dataset.
        pipeline = engine.load_config(entry["config"]).test_dataloader.dataset.pipeline
        assert stored["test_dataloader"]["dataset"]["pipeline"] == pipeline
    assert sum(p.numel() for p in network.parameters()) == entry["parameters"]
    assert_close(network.state_dict(), engine.load_model(name).network.state_dict())


def test_modified_file_fails_its_checksum(tmp_path, monkeypatch):
    monkeypatch.setattr(zoo, "ROOT", shutil.copytree(zoo.ROOT, tmp_path / "zoo"))
    with (zoo.ROOT / FASHION / "model.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"\1\2\3\4")
    with pytest.raises(ValueError, match="does not match its checksum"):
        engine.load_model(FASHION)
    with pytest.raises(ValueError, match="does not match its checksum"):
        timm.create_model("ncapsv2_nano", pretrained=True)


@pytest.mark.parametrize("points", [512, 8192])
def test_classifier_recognizes_table_at_any_density(table, points):
    predictor = engine.Predictor("pointcapsv2_modelnet40")
    predictor.input.read_options["points"] = points
    assert predictor(table).label == "table"


@pytest.mark.parametrize("name", [name for name in zoo.list_models() if "pointcaps" in name])
def test_stray_point_does_not_change_a_prediction(name, table, tmp_path):
    points = trimesh.load(table).sample(1000, seed=0)
    np.save(tmp_path / "clean.npy", points)
    np.save(tmp_path / "stray.npy", np.vstack([points, [40, 0, 0]]))
    predictor = engine.Predictor(name, up="z")
    clean, stray = (predictor(tmp_path / file) for file in ("clean.npy", "stray.npy"))
    assert (stray.label.lower(), len(stray.parts)) == ("table", 1001)
    assert stray.score == pytest.approx(clean.score, abs=0.02)


@pytest.mark.parametrize("name", [name for name in zoo.list_models() if name.startswith("point")])
def test_cloud_model_flags_noise_and_accepts_a_table(name, table, tmp_path):
    np.save(tmp_path / "noise.npy", np.random.default_rng(0).normal(size=(1024, 3)))
    predictor = engine.Predictor(name, up="z")
    assert predictor(tmp_path / "noise.npy").in_distribution is False
    assert predictor(table).in_distribution is True


def test_scan_classifier_recognizes_a_rotated_table_on_a_floor(table, tmp_path):
    floor = np.random.default_rng(0).uniform(-0.8, 0.8, (200, 3)) * [1, 1, 0]
    rotation = Rotation.random(rng=0)
    points = np.vstack([trimesh.load(table).sample(800, seed=0), floor])
    np.save(tmp_path / "scan.npy", 1000 * rotation.apply(points))
    prediction = engine.Predictor("pointcaps_scan_modelnet40")(tmp_path / "scan.npy")
    assert prediction.label == "table"
    assert prediction.extras["up"] @ rotation.apply([0, 0, 1]) > 0.95


def test_image_model_flags_an_inverted_image(trousers, tmp_path):
    ImageOps.invert(Image.open(trousers)).save(tmp_path / "inverted.png")
    predictor = engine.Predictor(FASHION)
    assert predictor(tmp_path / "inverted.png").in_distribution is False


def test_segmenter_separates_tabletop_and_legs(table):
    predictor = engine.Predictor("pointcapsv2_shapenetpart", up="z")
    pos = predictor.prepare(table).pos
    output = predictor.model.network(None, pos)
    assert predictor.classes[output.scores.argmax()] == "Table"
    parts, below_top = output.logits.argmax(dim=1), pos[:, 2].max() - pos[:, 2]
    assert (parts[below_top < 0.01] == 47).float().mean() > 0.95
    assert (parts[below_top > 0.2] == 48).float().mean() > 0.95


@pytest.mark.parametrize("name", ["ncapsv2_nano", "ncapsv2_nano.fashion_mnist"])
def test_timm_and_predictor_give_equal_scores(name, trousers):
    predictor = engine.Predictor(FASHION)
    result, model = predictor(trousers), timm.create_model(name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    scores = model(transform(Image.open(trousers))[None])[0].softmax(dim=0)
    assert result.label == "Trouser"
    assert_close(
        scores, torch.tensor([result.scores[c] for c in predictor.classes]), atol=0.01, rtol=0
    )


def test_pretrained_weights_adapt_to_other_inputs_and_classes():
    adapted = timm.create_model("ncapsv2_nano", pretrained=True, in_chans=3, num_classes=0).eval()
    original, images = (
        timm.create_model("ncapsv2_nano", pretrained=True).eval(),
        torch.randn(2, 1, 28, 28),
    )
    features = original.forward_head(original.forward_features(images), pre_logits=True)
    assert_close(adapted(images.expand(-1, 3, -1, -1)), features, atol=1e-3, rtol=1e-3)
    assert timm.create_model("ncapsv2_nano").in_chans == 3
