"""Tiny trained runs. Tests share them, so they must not modify them."""

import numpy as np
import pytest
from PIL import Image
from support.datasets import write_point_folder, write_shapenetpart
from support.training import NO_CURVES, TINY_POINTCAPS

from caps_plugins import engine


def _train_run(config, directory, network, **options):
    options |= {f"model.network.{key}": value for key, value in network.items()}
    options |= {"train_cfg.val_interval": 100, **NO_CURVES}
    return engine.train(
        config, data=directory / "data", work_dir=directory / "run", options=options
    )


@pytest.fixture(scope="session")
def cloud_run(tmp_path_factory):
    """A classifier of "=flat" (long in x) and "tall" (long in z), on files whose up axis is y."""
    directory = tmp_path_factory.mktemp("clouds")
    write_point_folder(directory / "data", ("=flat", "tall"), clouds=20, points=100)
    pipeline = [dict(type="NormalizeSphere"), dict(type="SubsamplePoints", count=32, random=False)]
    options = {"train_cfg.max_epochs": 25, "default_hooks.checkpoint.interval": 25}
    options |= {f"{s}_dataloader.dataset.pipeline": pipeline for s in ("train", "val", "test")}
    options["train_dataloader.dataset"] = dict(up="y", points=64)  # The other splits inherit it.
    return _train_run("pointcaps_folder", directory, dict(TINY_POINTCAPS, stem_dim=16), **options)


def _train_segmenter(config, directory, **network):
    """Train with normals, and few routing iterations because each lengthens the ONNX graph."""
    write_shapenetpart(directory / "data")
    options = {"train_dataloader.dataset.normals": True}
    options |= {"train_cfg.max_epochs": 2, "train_dataloader.batch_size": 8}
    network |= dict(in_channels=3, routing=dict(type="euclidean", iterations=2))
    return _train_run(config, directory, network, **options)


@pytest.fixture(scope="session")
def segmenter_run(tmp_path_factory):
    one_iteration, directory = dict(type="dynamic", iterations=1), tmp_path_factory.mktemp("parts")
    return _train_segmenter(
        "pointcaps_shapenetpart_full_quick",
        directory,
        **TINY_POINTCAPS,
        class_routing=one_iteration,
        entity_routing=one_iteration,
    )


@pytest.fixture(scope="session")
def v2_segmenter_run(tmp_path_factory):
    one_level = dict(samples=[16], widths=[8], depths=[0], neighbours=8, parts=4)
    return _train_segmenter("pointcapsv2_shapenetpart", tmp_path_factory.mktemp("v2"), **one_level)


@pytest.fixture(scope="session")
def image_run(tmp_path_factory):
    """NCaps with EMA, on red and green images of many sizes."""
    directory, random = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for split, image_count in (("train", 12), ("test", 3)):
        for channel, name in enumerate(("red", "green")):
            (directory / "data" / split / name).mkdir(parents=True)
            for index in range(image_count):
                pixels = random.integers(100, size=(5, 6, 3)) + 150 * np.eye(3)[channel]
                image = Image.fromarray(pixels.astype("u1")).resize((40 + 7 * index, 50))
                image.save(directory / "data" / split / name / f"{index}.png")
    pipeline = [dict(type="Resize", size=23), dict(type="CenterCrop", size=20)]
    options = {f"{s}_dataloader.dataset.pipeline": pipeline for s in ("train", "val", "test")}
    options |= {
        "train_cfg.max_epochs": 5,
        "train_dataloader.batch_size": 4,
        "optim_wrapper.optimizer.lr": 0.03,
        "default_hooks.checkpoint.interval": 5,
        "custom_hooks": [dict(type="EMAHook", momentum=0.3)],
    }
    network = dict(blocks=[(2, 2, 2)], pose_dim=4, stem_channels=4, head_hidden_size=None)
    return _train_run("ncaps_folder", directory, network, **options)
