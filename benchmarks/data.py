"""Time mesh sampling, dataset loading and sample transforms against PyG, trimesh and timm.

Usage: python benchmarks/data.py [MESH_DIR] [--images DIR]. MESH_DIR contains ModelNet's meshes; by
default, spheres are generated. With --images, only the ImageNet loader is timed, on the images in
DIR, which are first saved as JPEG files of ImageNet's typical size and of a photograph's.
"""

import argparse
import os
import shutil
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import trimesh
from harness import print_header, print_machine, print_row, print_speedup_header, print_speedups
from PIL import Image
from timm.data import ImageDataset, create_transform
from timm.data.loader import fast_collate
from torch_geometric import transforms as pyg
from torch_geometric.data import Batch, Data
from torch_geometric.io import read_off

from caps_plugins import data, engine, registry
from caps_plugins.data.image_folder import is_image_file
from caps_plugins.data.sampling import sample_surface
from caps_plugins.engine.benchmarking.timing import time_implementations

POINT_COUNT = 2048
TARGETS = {"PyG": 2, "trimesh": 2}


def benchmark_sampling() -> None:
    """Time sampling points and normals from a mesh in memory, with no cached face areas."""

    def sample_with_trimesh(vertices: np.ndarray, faces: np.ndarray) -> object:
        mesh = trimesh.Trimesh(vertices, faces, process=False)
        points, face_indices = trimesh.sample.sample_surface(mesh, POINT_COUNT)
        return points, mesh.face_normals[face_indices]

    for subdivisions in (3, 7):
        sphere = trimesh.creation.icosphere(subdivisions)
        vertices, faces = np.array(sphere.vertices), np.array(sphere.faces)
        graph = Data(pos=torch.tensor(vertices).float(), face=torch.tensor(faces.T.copy()))
        implementations = {
            "caps_plugins": partial(sample_surface, vertices, faces, POINT_COUNT),
            "PyG": partial(pyg.SamplePoints(POINT_COUNT, include_normals=True), graph),
            "trimesh": partial(sample_with_trimesh, vertices, faces),
        }
        print_speedups(
            f"Sample {len(faces):,} faces", time_implementations(implementations), TARGETS
        )


def benchmark_loading(root: Path, cache: Path) -> None:
    """Time loading a directory of OFF files as point clouds."""
    paths = sorted(root.glob("*/train/*.off"))

    def load_dataset(cached: bool) -> object:
        if not cached:
            shutil.rmtree(cache, ignore_errors=True)
        return data.ModelNet(root, val_fraction=0, points=POINT_COUNT)

    baselines = {
        "PyG": lambda: [pyg.SamplePoints(POINT_COUNT)(read_off(str(path))) for path in paths],
        "trimesh": lambda: [trimesh.load_mesh(p, process=False).sample(POINT_COUNT) for p in paths],
    }
    times = time_implementations(
        {"caps_plugins": partial(load_dataset, cached=False), **baselines}, repeats=3
    )
    print_speedups(f"Load {len(paths)} meshes", times, TARGETS)
    print_speedups(
        "Load from the cache",
        times | time_implementations({"caps_plugins": partial(load_dataset, cached=True)}),
        {},
    )


def benchmark_training_samples(root: Path) -> None:
    """Time a batch of 32 through the ModelNet pipeline and through PyG's closest equivalent."""
    steps = [data.NormalizeSphere(), data.SubsamplePoints(1024), data.RandomStretch(1.2, 0.05)]
    dataset = data.ModelNet(root, val_fraction=0, points=POINT_COUNT)
    indices = [index % len(dataset) for index in range(32)]
    stored = [dataset[index][0] for index in indices]
    pyg_transform = pyg.Compose(
        [pyg.NormalizeScale(), pyg.FixedPoints(1024, replace=False), pyg.RandomScale((0.8, 1.2))]
    )
    dataset.transform = pyg.Compose(steps)
    times = time_implementations(
        {
            "caps_plugins": lambda: data.collate_clouds([dataset[index] for index in indices]),
            "PyG": lambda: Batch.from_data_list([pyg_transform(cloud) for cloud in stored]),
        }
    )
    print_header(
        "A training sample, from 2048 points to 1024", "caps_plugins, us", "PyG, us", "Target"
    )
    sample_time, baseline = (1000 * total / len(indices) for total in times.values())
    print_row(sample_time, baseline, f"under 100 ({'met' if sample_time < 100 else 'missed'})")


def benchmark_image_loader(root: Path, label: str) -> None:
    """Compare the images per CPU second of a worker's work: decode, augment and collate."""
    config = engine.load_config("ncapsv2_small_imagenet", data=root).train_dataloader.dataset
    loaders = [(registry.DATASETS.build(config), data.collate_images)]
    for policy in (None, "rand-m9-mstd0.5-inc1"):
        options: dict[str, Any] = {"color_jitter": None, "auto_augment": policy}
        transform = create_transform(224, is_training=True, use_prefetcher=True, **options)
        loaders.append((ImageDataset(str(root / "train"), transform=transform), fast_collate))

    def measure_rate(dataset: Any, collate: Callable) -> float:
        start = time.process_time()
        collate([dataset[index] for index in range(len(dataset))])
        return len(dataset) / (time.process_time() - start)

    rates = [[measure_rate(*loader) for loader in loaders] for _ in range(7)]
    own_rate, *baselines = map(statistics.median, zip(*rates, strict=True))
    print_row(label, own_rate, *baselines, f"{own_rate / baselines[0]:.2f}")


def write_jpegs(paths: list[Path], root: Path, size: tuple[int, int]) -> Path:
    """Save `paths` at `size` in the ImageNet layout, with the first as the test split."""
    for index, path in enumerate(paths):
        (directory := root / ("train" if index else "val") / "0").mkdir(parents=True, exist_ok=True)
        with Image.open(path) as image:
            image.convert("RGB").resize(size).save(directory / f"{index}.jpg", quality=96)
    return root


def write_spheres(root: Path) -> Path:
    """Write 10 meshes of 1,280 or 20,480 faces in the ModelNet layout, and return `root`."""
    (root / "sphere" / "train").mkdir(parents=True)
    for index in range(10):
        trimesh.creation.icosphere(3 + 2 * (index % 2)).export(root / f"sphere/train/{index}.off")
    return root


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("meshes", nargs="?", type=Path)
    parser.add_argument("--images", type=Path)
    arguments = parser.parse_args()
    print_machine()
    with TemporaryDirectory() as temporary_directory:
        os.environ["CAPS_CACHE"] = str(cache := Path(temporary_directory, "cache"))
        if arguments.images:
            paths = sorted(filter(is_image_file, arguments.images.rglob("*")))
            baselines = "timm", "timm with RandAugment"
            print_header("Images per CPU second", "JPEG", "caps_plugins", *baselines, "Speedup")
            for size, count in (((500, 375), 64), ((1600, 1200), 8)):
                label = "{} x {}".format(*size)
                root = write_jpegs(paths[: count + 1], Path(temporary_directory, label), size)
                benchmark_image_loader(root, label)
            return
        root = arguments.meshes or write_spheres(Path(temporary_directory, "meshes"))
        print_speedup_header(f"Meshes to {POINT_COUNT} points")
        benchmark_sampling()
        benchmark_loading(root, cache)
        benchmark_training_samples(root)


if __name__ == "__main__":
    main()
