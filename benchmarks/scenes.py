"""Time and peak memory of labeling a large LAZ file, which is a grid of copies of one tile.

Usage: python benchmarks/scenes.py MODEL TILE.laz MILLIONS_OF_POINTS
"""

import argparse
import math
import resource
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import laspy
import numpy as np

from caps_plugins import engine


def write_mosaic(tile_path: Path, path: Path, min_point_count: float) -> int:
    """Write adjacent copies of the scan in `tile_path` to `path`, and return the point count."""
    tile = laspy.read(tile_path)
    copy_count = math.ceil(min_point_count / len(tile))
    with laspy.open(path, "w", header=tile.header) as writer:
        for index in range(copy_count):
            points = tile.points.copy()
            for axis, step in zip("XY", divmod(index, math.isqrt(copy_count)), strict=True):
                points[axis] = points[axis] + step * (np.ptp(points[axis]) + 1)
            writer.write_points(points)
    return copy_count * len(tile)


def main() -> None:
    """Label the tile once to compile the kernels, then measure the mosaic from file to file."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("tile", type=Path)
    parser.add_argument("millions", type=float)
    args = parser.parse_args()
    with TemporaryDirectory() as directory:
        path, out = Path(directory, "mosaic.laz"), Path(directory, "labeled")
        point_count = write_mosaic(args.tile, path, 1e6 * args.millions)
        engine.label_scans(args.model, args.tile, out)
        wall_start, cpu_start = time.perf_counter(), time.process_time()
        (result,) = engine.label_scans(args.model, path, out)
        if isinstance(result, engine.Failure):
            raise result.error
        wall_time, cpu_time = time.perf_counter() - wall_start, time.process_time() - cpu_start
    peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # Kibibytes on Linux.
    print(
        f"{point_count:,} points: {wall_time:.1f} s, {cpu_time:.1f} CPU s,"
        f" {point_count / cpu_time:,.0f} points per CPU second, peak {peak_bytes / 1e9:.2f} GB"
    )


if __name__ == "__main__":
    main()
