"""The zoo's NCapsAffine, image robustness and pose sweeps, on digits drawn with Pillow's font."""

import json

import numpy as np
import pytest
import timm
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps
from support.datasets import write_idx
from torch.testing import assert_close

from caps_plugins import cli, engine, registry
from caps_plugins.data import AffineMNIST

ENTRY = "ncaps_affine_mnist"


def draw_digit(digit, size=40):
    image, font = Image.new("L", (size, size)), ImageFont.load_default(24)
    ImageDraw.Draw(image).text((size / 2, size / 2), str(digit), 255, font, anchor="mm")
    return image


def to_batch(image):
    return torch.tensor(np.array(image))[None, None] / 255


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = write_idx(tmp_path_factory.mktemp("digits"), "MNIST", count=20)
    for path in root.glob("MNIST/raw/*images*"):
        pixels = b"".join(draw_digit(index % 10, 28).tobytes() for index in range(20))
        path.write_bytes(path.read_bytes()[:16] + pixels)
    return root


@pytest.fixture(scope="module")
def task():
    return engine.load_model(ENTRY)


@pytest.mark.slow
@pytest.mark.parametrize("digit", [2, 3, 4, 5])
def test_zoo_model_reads_a_transformed_digit_of_either_polarity(digit, tmp_path):
    image = draw_digit(digit).resize((120, 90)).crop((15, 0, 105, 90))
    image = image.rotate(20, Image.Resampling.BILINEAR, translate=(12, -9))
    image.save(tmp_path / "light.png")
    ImageOps.invert(image).save(tmp_path / "dark.jpg")
    predictor = engine.Predictor(ENTRY)
    assert {predictor(tmp_path / name).label for name in ("light.png", "dark.jpg")} == {str(digit)}


def test_timm_loads_the_zoo_weights_for_gray_and_color(task):
    images = to_batch(draw_digit(7))
    assert_close(timm.create_model("ncaps_affine", pretrained=True).eval()(images), task(images))
    color = timm.create_model("ncaps_affine", pretrained=True, in_chans=3).eval()
    assert_close(color(images.expand(-1, 3, -1, -1)), task(images), atol=1e-3, rtol=0)


def test_losses_train_every_parameter():
    task = registry.MODELS.build(engine.load_config(ENTRY).model)
    images = torch.cat([to_batch(draw_digit(digit)) for digit in (2, 7)])
    sum(task(images, torch.tensor([2, 7]), mode="loss").values()).backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in task.parameters())


def test_controls_have_the_size_of_the_model():
    sizes = [
        sum(p.numel() for p in registry.MODELS.build(engine.load_config(name).model).parameters())
        for name in (ENTRY, f"{ENTRY}_no_routing", "cnn_affine_mnist")
    ]
    assert sizes == pytest.approx([sizes[0]] * 3, rel=0.01)


@torch.no_grad()
def test_sweeps_move_the_reconstruction(task):
    images = to_batch(draw_digit(3).rotate(15, Image.Resampling.BILINEAR))
    reconstruction, sweeps = task.decode_sweeps(images)
    assert torch.cosine_similarity(reconstruction.flatten(), images.flatten(), dim=0) > 0.8
    assert_close(sweeps["rotation"]["0"], reconstruction)
    assert_close(sweeps["shift"]["4"], reconstruction.roll((4, 4), (1, 2)), atol=1e-4, rtol=0)
    assert sweeps["scale"]["1.3"].sum() / reconstruction.sum() == pytest.approx(1.3**2, rel=0.02)


@torch.no_grad()
def test_capsnet_sweeps_start_with_the_dimension_that_the_decoder_uses():
    cfg = engine.load_config("capsnet_mnist", options={"model.network": {"channels": 4, "caps": 1}})
    task, images = registry.MODELS.build(cfg.model).eval(), torch.rand(1, 1, 28, 28)
    task.network.decoder[0].weight.view(-1, 10, 16)[..., torch.arange(16) != 11] = 0
    reconstruction, sweeps = task.decode_sweeps(images)
    (name, first), (_, second), *_ = sweeps.items()
    assert name == "pose[11]"
    assert_close(first["+0.00"], reconstruction)
    assert_close(second["+0.25"], reconstruction)
    assert not torch.allclose(first["+0.25"], reconstruction)


@pytest.mark.slow
def test_show_draws_the_sweeps_below_the_scores(tmp_path):
    draw_digit(3).save(tmp_path / "three.png")
    (path,) = engine.show(ENTRY, tmp_path / "three.png", tmp_path)
    sweep_rows = np.asarray(Image.open(path).convert("L"))[340:]
    assert (sweep_rows == 0).mean() > 0.25  # The background of 28 decoded images.


@pytest.mark.slow
def test_robustness_warps_the_untransformed_digits(task, root):
    images = torch.stack([image for image, _ in AffineMNIST(root, "test", warp=False)]) / 255
    expected = [
        100 * (task(images.rot90(turns, (2, 3))).argmax(dim=1) == torch.arange(20) % 10).sum() / 20
        for turns in (-1, 0, 2)
    ]
    rows = engine.robustness(ENTRY, data=root, warps={"rotation": [180, -90]})["rotation"]
    assert [row["degrees"] for row in rows] == [-90, 0, 180]
    assert [row["accuracy"] for row in rows] == pytest.approx(list(map(float, expected)))
    assert expected[1] > expected[2]


@pytest.mark.slow
def test_robustness_command_reports_and_plots_each_warp(root, tmp_path, capsys):
    figure = tmp_path / "warps.png"
    assert cli.main(["robustness", ENTRY, "--data", str(root), "--json", "--out", str(figure)]) == 0
    results = json.loads(capsys.readouterr().out)
    assert list(results) == ["rotation", "shear", "scale", "shift"]
    assert [row["factor"] for row in results["scale"]] == [0.5, 0.75, 1, 1.25, 1.5]
    assert len({row["accuracy"] for row in results["shift"]}) == 1
    assert Image.open(figure).width > 1200


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise": [0.1]}, "apply to clouds"),
        ({"warps": {}}, "is empty"),
        ({"warps": {"rotate": [1]}}, "Did you mean 'rotation'"),
        ({"warps": {"scale": [0]}}, "finite and above 0"),
    ],
)
def test_robustness_rejects_invalid_options(root, options, message):
    with pytest.raises(ValueError, match=message):
        engine.robustness(ENTRY, data=root, **options)
