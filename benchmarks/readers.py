"""Time the point file readers against raw reads and established libraries.

Usage: python benchmarks/readers.py [--scale 0.1]
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import trimesh
from harness import print_machine, print_speedup_header, print_speedups

from caps_plugins.engine.benchmarking.timing import time_implementations
from caps_plugins.io import read_points, read_table, write_ply

GENERATOR = np.random.default_rng(0)


def compare_readers(work, reader, baseline_name, baseline, target=None):
    times = time_implementations({"caps_plugins": reader, baseline_name: baseline})
    print_speedups(work, times, {baseline_name: target} if target else {})


def benchmark_binary_ply(directory, point_count):
    path, pos = directory / "scan.ply", GENERATOR.standard_normal((point_count, 3), np.float32)
    for name, values, colors in (
        ("float32", pos, None),
        ("float32, colors", pos, GENERATOR.integers(256, size=pos.shape, dtype=np.uint8)),
        ("float64", pos.astype(np.float64), None),
    ):
        write_ply(path, values, colors)
        work, reader = f"Binary PLY, {point_count:,} points, {name}", partial(read_points, path)
        compare_readers(
            work, reader, "fromfile, copy", lambda: np.fromfile(path, np.uint8).copy(), 0.5
        )


def benchmark_text(directory, point_count):
    ply_header = "".join(f"property float {axis}\n" for axis in "xyz")
    ply_header = f"ply\nformat ascii 1.0\nelement vertex {point_count}\n{ply_header}end_header"
    for name, row_count, column_count, separator, file_header, read in (
        ("named.csv", point_count, 3, ",", "x,y,z", read_points),
        ("spaces.xyz", point_count, 6, " ", "", read_points),
        ("text.ply", point_count, 3, " ", ply_header, read_points),
        ("modelnet.txt", 10_000, 6, ",", "", partial(read_points, columns="x y z nx ny nz")),
        ("shapenetpart.txt", 2_700, 7, " ", "", read_table),
    ):
        path, table = directory / name, GENERATOR.normal(size=(row_count, column_count))
        table[:, 3:6] /= np.linalg.norm(table[:, 3:6], axis=1, keepdims=True)  # Unit normals.
        np.savetxt(path, table, "%.6f", separator, header=file_header, comments="")
        options = dict(sep=separator, header=None, skiprows=len(file_header.splitlines()))
        baseline = partial(pd.read_csv, path, **options)
        compare_readers(
            f"{name}, {row_count:,} x {column_count}",
            partial(read, path),
            "read_csv",
            baseline,
            0.67,
        )


def benchmark_meshes(directory):
    for subdivisions in (3, 6):
        mesh = trimesh.creation.icosphere(subdivisions)
        for suffix in ("off", "obj", "ply"):
            mesh.export(path := directory / f"sphere.{suffix}")
            work = f"{suffix.upper()}, {len(mesh.faces):,} faces"
            baseline = partial(trimesh.load_mesh, path, process=False)
            compare_readers(work, partial(read_points, path), "trimesh", baseline)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="the size factor of the large files")
    scale = parser.parse_args().scale
    print_machine()
    print_speedup_header("Reading")
    with tempfile.TemporaryDirectory() as directory:
        benchmark_binary_ply(Path(directory), int(scale * 10_000_000))
        benchmark_text(Path(directory), int(scale * 1_000_000))
        benchmark_meshes(Path(directory))


if __name__ == "__main__":
    main()
