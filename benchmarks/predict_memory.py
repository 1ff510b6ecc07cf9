"""Measure peak memory and time of `caps predict` on 100 and 1,000 files. Fails if memory grows.

Usage: python benchmarks/predict_memory.py MODEL, with a point cloud model. Linux only.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from caps_plugins.io import write_ply

POINT_COUNT = 20_000
MAX_GROWTH_RATIO = 1.03  # Tolerance for allocator noise.


def measure_prediction(model: str, directory: Path, file_count: int) -> float:
    """Print the measurements, and return the peak memory in MB."""
    directory.mkdir()
    generator = np.random.default_rng(0)
    for index in range(file_count):
        pos = generator.normal(size=(POINT_COUNT, 3)).astype(np.float32)
        write_ply(directory / f"{index}.ply", pos, np.zeros((POINT_COUNT, 3), np.uint8))
    command = [sys.executable, "-m", "caps_plugins.cli", "predict", model, str(directory)]
    start_time = time.perf_counter()
    process = subprocess.Popen(
        [*command, "--json", "--parts", "--embedding"], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("caps predict failed.")
    peak = usage.ru_maxrss / 1000
    print(f"{file_count:5} files  {peak:6.0f} MB  {time.perf_counter() - start_time:5.1f} s")
    return peak


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        small_peak, large_peak = (
            measure_prediction(sys.argv[1], Path(temporary_directory, str(n)), n)
            for n in (100, 1000)
        )
    raise SystemExit(large_peak > MAX_GROWTH_RATIO * small_peak)
