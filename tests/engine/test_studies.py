"""The few-label, robustness and reconstruction experiments on one small autoencoder."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from support.datasets import write_shapenetpart
from torch_geometric.data import Data

from caps_plugins import cli, engine
from caps_plugins.data import collate_clouds
from caps_plugins.engine.studies import estimate_resampling_distance, reconstruction
from caps_plugins.ops import chamfer_distance
from caps_plugins.registry import DATASETS

pytestmark = pytest.mark.slow


def train_small_model(config, root, name, epochs=2, **options):
    sizes = {"model.network.num_points": 32, "model.network.parts": 8}
    options = {**sizes, "train_cfg.max_epochs": epochs, "train_dataloader.batch_size": 8, **options}
    return engine.train(config, data=root / "data", work_dir=root / name, options=options)


def train_probe(root, name, **options):
    return train_small_model("pointcaps_shapenetpart_1pct_quick", root, name, **options)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("clouds")
    write_shapenetpart(root / "data")
    # With fewer epochs the latents are so small that the decoder's rounding hides them.
    source = train_small_model("pointcaps_shapenetpart_quick", root, "autoencoder", epochs=12)
    train_probe(root, "probe", epochs=8, load_from=str(source))
    return root


def test_probe_learns_with_a_frozen_encoder(root):
    before, after = (engine.load_model(root / run).state_dict() for run in ("autoencoder", "probe"))
    frozen = [name for name in after if ".head." not in name]
    assert frozen == [name for name in before if ".decoder." not in name]
    assert all(torch.equal(before[name], after[name]) for name in frozen)
    assert engine.test(root / "probe")["accuracy"] > 70  # Chance is 35.
    assert not (root / "probe" / "best.pth").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"load_from": None}, "load_from names none"), ({"model.network.parts": 4}, "does not match")],
)
def test_probe_rejects_missing_or_mismatched_weights(root, options, message):
    with pytest.raises(ValueError, match=message):
        train_probe(root, "rejected", **{"load_from": str(root / "autoencoder"), **options})


@pytest.mark.parametrize(
    ("run", "metric"), [("autoencoder", "chamfer_x1000"), ("probe", "accuracy")]
)
def test_robustness_starts_from_clean_metrics(root, run, metric, tmp_path):
    options = dict(out=tmp_path / "results.png", noise=[3.0], outliers=[1.0])
    results = engine.robustness(root / run, **options)
    (clean, noisy), (_, replaced) = results["noise"], results["outliers"]
    assert clean == pytest.approx({"std": 0, **engine.test(root / run)}, rel=1e-4)
    assert (noisy["std"], replaced["fraction"]) == (3, 1)
    assert len({clean[metric], noisy[metric], replaced[metric]}) == 3
    assert Image.open(tmp_path / "results.png").width > 500


def test_robustness_writes_no_file_by_default(root, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["robustness", str(root / "autoencoder"), "--json", "--device", "cpu"]) == 0
    results = json.loads(capsys.readouterr().out)
    assert [row["std"] for row in results["noise"]] == [0, 0.05, 0.1, 0.15, 0.2]
    assert not list(tmp_path.iterdir())


def test_reconstruction_is_compared_with_the_clean_cloud(root):
    model = engine.load_model(root / "autoencoder")
    data = collate_clouds([(Data(pos=torch.randn(32, 3)), 0)])["data"]
    data.clean_pos = model(data).reconstruction[0]
    assert model(data, mode="predict")[0]["chamfer"] == 0


def test_reconstruction_matches_the_test_metric(root):
    results, metrics = reconstruction(root / "autoencoder"), engine.test(root / "autoencoder")
    assert results["own_latent"] == pytest.approx(metrics["chamfer_x1000"], rel=1e-4)
    assert len(set(results.values())) == 4
    with pytest.raises(ValueError, match="has no reconstruction"):
        reconstruction(root / "probe")


def test_resampling_estimate_matches_independent_samples():
    first, second = (
        torch.nn.functional.normalize(torch.randn(20, n, 3), dim=2) for n in (512, 128)
    )
    estimate = np.mean([estimate_resampling_distance(cloud.numpy(), 128) for cloud in first])
    assert estimate == pytest.approx(chamfer_distance(first, second)[0].item(), rel=0.05)


def test_training_split_may_exclude_the_first_sample(root):
    minimal_labels = {"train_dataloader.dataset.label_fraction": 0.001}
    for seed in range(9):
        options = {**minimal_labels, "train_dataloader.dataset.label_seed": seed}
        cfg = engine.load_config(
            "pointcaps_shapenetpart_quick", data=root / "data", options=options
        )
        if 0 not in DATASETS.build(cfg.train_dataloader.dataset).indices:
            break
    else:
        pytest.fail("Every seed kept the first shape.")
    run = train_small_model(
        "pointcaps_shapenetpart_quick", root, "without_first", epochs=1, **options
    )
    assert (run / "epoch_1.pth").exists()


def test_robustness_suite_reports_each_scan_defect(cloud_run, capsys):
    assert cli.main(["robustness", str(cloud_run), "--suite", "upright", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["upright"]
    assert rows["clean"]["accuracy"] == engine.test(cloud_run)["accuracy"]
    assert rows["gaussian_noise"]["accuracy"] < rows["clean"]["accuracy"]
