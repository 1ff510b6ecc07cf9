import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation
from support.datasets import write_point_folder, write_shapenetpart
from support.training import NO_CURVES
from torch.nn.functional import normalize
from torch_geometric.data import Data

from caps_plugins import engine
from caps_plugins.data import collate_clouds
from caps_plugins.data.scan_simulation import IGNORED_PART
from caps_plugins.engine.evaluation.corruption_suites import evaluate_corruptions
from caps_plugins.engine.tasks.scan_augmentation import ScanPreprocessor


def augment_spheres(**probabilities):
    torch.manual_seed(0)
    clouds = [normalize(torch.randn(count, 3), dim=1) for count in (256, 200, 300)]
    samples = [(Data(pos=pos, x=pos, part=(pos[:, 0] > 0).long()), 0) for pos in clouds]
    return ScanPreprocessor(probabilities, point_count=256)(collate_clouds(samples), True)["data"]


@pytest.mark.parametrize("defect", ["floor", "clusters", "adjacent_object"])
def test_preprocessor_keeps_attributes_with_their_points(defect):
    batch = augment_spheres(crop=0.5, holes=0.5, **{defect: 1.0})
    mask = batch.object_mask

    assert batch.ptr.tolist() == [0, 256, 512, 768]
    assert 0.3 < mask.float().mean() < 1
    assert torch.equal(batch.pos[mask], batch.x[mask])
    assert torch.equal(batch.part, (batch.pos[:, 0] > 0).long().where(mask, IGNORED_PART))


def test_non_objects_have_no_class():
    batch = augment_spheres(non_object=1.0)

    assert not batch.has_class.any()
    assert not batch.object_mask.any()


def test_invalid_probabilities_are_rejected():
    with pytest.raises(ValueError, match="sum of at most 1"):
        ScanPreprocessor({"crop": 0.6, "holes": 0.6})
    with pytest.raises(ValueError, match="flor"):
        ScanPreprocessor({"flor": 0.1})


@pytest.fixture(scope="module")
def scan_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scan")
    write_point_folder(directory / "data", ("flat", "tall"), clouds=20, points=100)
    config = engine.load_config("pointcaps_scan_modelnet40")
    for split in ("train", "val", "test"):
        dataset = config[f"{split}_dataloader"].dataset
        dataset.pop("name")
        dataset.update(type="PointFolder", val_fraction=0.2)
    config.model.data_preprocessor.point_count = 100
    config.model.network.update(
        num_classes=None, samples=[24], widths=[16], depths=[0], neighbor_count=8, head_width=16
    )
    options = {"train_cfg.max_epochs": 2, "train_dataloader.batch_size": 8, **NO_CURVES}
    return engine.train(
        config, data=directory / "data", work_dir=directory / "run", options=options
    )


@pytest.mark.slow
@pytest.mark.parametrize("up", ["z", "y"])
def test_poses_are_in_the_coordinates_of_the_file(scan_run, tmp_path, up):
    points = np.random.default_rng(0).uniform(size=(300, 3)) * [1, 2, 3]
    rotation, offset = Rotation.random(rng=1), np.array([6e5, 5e6, 100])
    moved_points = 10 * rotation.apply(np.vstack([points, [50, 0, 0]])) + offset
    np.save(tmp_path / "original.npy", points)
    np.save(tmp_path / "moved.npy", moved_points)

    original = engine.Predictor(scan_run)(tmp_path / "original.npy")
    moved = engine.Predictor(scan_run, up=up)(tmp_path / "moved.npy")

    actual, expected = moved.extras, original.extras
    assert moved.scores == pytest.approx(original.scores, abs=1e-4)
    assert KDTree(moved_points).query(actual["part_centers"])[0].max() < 1e-4
    assert_allclose(actual["center"] - offset, 10 * rotation.apply(expected["center"]), atol=1e-2)
    assert_allclose(actual["up"], rotation.apply(expected["up"]), atol=1e-3)
    frames = expected["part_frames"] @ rotation.as_matrix().T
    assert_allclose(actual["part_frames"], frames, atol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda points: points[:5], "at least 16 distinct points, got 5"),
        (lambda points: 0 * points, "at least 16 distinct points, got 1"),
        (lambda points: (points + 5e6).astype(np.float32), "Save the file in float64"),
        (lambda points: np.vstack([points, [1e10, 0, 0]]), "Remove the points"),
    ],
)
def test_degenerate_clouds_are_rejected(scan_run, tmp_path, convert, message):
    np.save(tmp_path / "a.npy", convert(np.random.default_rng(0).uniform(0, 3, size=(300, 3))))

    with pytest.raises(ValueError, match=rf"a\.npy: .*{message}"):
        engine.Predictor(scan_run)(tmp_path / "a.npy")


@pytest.mark.slow
def test_show_plots_frames_and_votes(scan_run, tmp_path):
    np.save(tmp_path / "a.npy", np.random.default_rng(0).uniform(size=(100, 3)))

    (page,) = engine.show(scan_run, tmp_path / "a.npy", tmp_path / "a.html")

    for title in ("part frames", "center votes and up axis", "reconstruction"):
        assert f'"title": "{title}"' in page.read_text()


@pytest.mark.slow
def test_onnx_has_the_poses(scan_run, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    pos = torch.rand(200, 3, generator=torch.Generator().manual_seed(0))

    session = onnxruntime.InferenceSession(engine.export(scan_run, tmp_path / "model.onnx"))
    scores, up = session.run(["scores", "up"], {"pos": pos[None].numpy()})

    expected = engine.load_model(scan_run).network.requires_grad_(False)(None, pos)
    assert_allclose(scores, expected.scores, atol=1e-4)
    assert_allclose(up, expected.geometry.up, atol=1e-3)


@pytest.mark.slow
def test_corruption_suites_agree_for_an_invariant_model(scan_run):
    tables = evaluate_corruptions(scan_run, suites=["upright", "rotated"])

    assert tables["upright"]["clean"]["accuracy"] == engine.test(scan_run)["accuracy"]
    assert tables["rotated"] == tables["upright"]


@pytest.mark.slow
def test_modelnet_c_rotation_leaves_an_invariant_model_unchanged(scan_run):
    table = evaluate_corruptions(scan_run, suites=["modelnet_c"])["modelnet_c"]
    mean = table.pop("mean")

    assert set(mean) == {"accuracy", "in_distribution"}
    assert table["rotate"]["accuracy"] == pytest.approx(engine.test(scan_run)["accuracy"])
    assert mean["accuracy"] == pytest.approx(sum(row["accuracy"] for row in table.values()) / 7)


@pytest.fixture(scope="module")
def segmenter_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scan_segmenter")
    write_shapenetpart(directory / "data", train=1, points=64)
    config = engine.load_config("pointcaps_scan_shapenetpart")
    config.model.data_preprocessor.point_count = 64
    config.model.network.update(
        samples=[48, 16], widths=[16, 16], depths=[0, 0], neighbor_count=8, head_width=16, width=16
    )
    config.param_scheduler = []  # The warm-up is longer than this run.
    options = {"train_cfg.max_epochs": 12, "train_dataloader.batch_size": 8, **NO_CURVES}
    return engine.train(
        config, data=directory / "data", work_dir=directory / "run", options=options
    )


@pytest.mark.slow
def test_segmenter_labels_every_point_in_any_pose(segmenter_run, tmp_path):
    points = np.random.default_rng(0).uniform(size=(300, 3)) * [1, 2, 3]
    points = np.vstack([points, [50, 0, 0]])
    rotation, offset = Rotation.random(rng=1), np.array([6e5, 5e6, 100])
    np.save(tmp_path / "original.npy", points)
    np.save(tmp_path / "moved.npy", 10 * rotation.apply(points) + offset)

    predictor = engine.Predictor(segmenter_run)
    original, moved = (predictor(tmp_path / name) for name in ("original.npy", "moved.npy"))

    assert len(original.parts) == 301
    assert len(set(original.parts)) > 1
    assert np.array_equal(moved.parts, original.parts)
    assert KDTree(points).query(original.extras["part_centers"])[0].max() < 1e-4
    expected_center = 10 * rotation.apply(original.extras["center"])
    assert_allclose(moved.extras["center"] - offset, expected_center, atol=1e-2)
    assert_allclose(moved.extras["up"], rotation.apply(original.extras["up"]), atol=1e-3)


@pytest.mark.slow
def test_segmenter_show_plots_named_parts_and_frames(segmenter_run, tmp_path):
    np.save(tmp_path / "a.npy", np.random.default_rng(0).uniform(size=(100, 3)))
    label = engine.Predictor(segmenter_run)(tmp_path / "a.npy").label

    (page,) = engine.show(segmenter_run, tmp_path / "a.npy", tmp_path / "a.html")

    assert f"a.npy: {label}" in page.read_text()
    assert '"title": "parts ' in page.read_text()
    assert '"title": "part frames"' in page.read_text()
    assert '"title": "reconstruction"' not in page.read_text()


@pytest.mark.slow
def test_segmenter_onnx_matches_the_network(segmenter_run, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    pos = torch.rand(3, 150, 3, generator=torch.Generator().manual_seed(0))

    session = onnxruntime.InferenceSession(engine.export(segmenter_run, tmp_path / "model.onnx"))
    part_scores, center = session.run(["part_scores", "center"], {"pos": pos.numpy()})

    network = engine.load_model(segmenter_run).network.requires_grad_(False)
    expected = network(None, pos.flatten(0, 1), torch.arange(3).repeat_interleave(150))
    assert_allclose(part_scores.reshape(450, -1), expected.logits.softmax(dim=1), atol=1e-4)
    assert_allclose(center, expected.geometry.center, atol=1e-4)
