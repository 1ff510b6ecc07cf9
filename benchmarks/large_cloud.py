"""Classify one large cloud with the paper's PointCaps: python benchmarks/large_cloud.py.

The target is linear time, and a process peak below 1,500 MB at a million points. Linux only.
"""

import time
from functools import partial

import torch
from harness import print_header, print_machine, print_row
from memory import read_memory_status, run_in_new_process

from caps_plugins import PointCaps

LIMIT_MEGABYTES = 1500


@torch.no_grad()
def classify_cloud(point_count: int) -> tuple[float, float, float]:
    """Return the process's peak memory in MB, the CPU seconds and the scores' relative error."""
    torch.manual_seed(0)
    model, cloud = PointCaps(40).eval(), torch.randn(1000, 3)
    expected = model(None, cloud).scores  # This also loads the kernels.
    large_cloud = cloud.repeat(point_count // len(cloud), 1)  # Repetition preserves the scores.
    start = time.process_time()
    scores = model(None, large_cloud).scores
    seconds = time.process_time() - start
    return (
        read_memory_status("VmHWM"),
        seconds,
        ((scores - expected).norm() / expected.norm()).item(),
    )


if __name__ == "__main__":
    print_machine()
    print_header(
        "One cloud", "Points", "Peak, MB", "CPU seconds", "Seconds per million", "Error", "Target"
    )
    for point_count in (125_000, 250_000, 500_000, 1_000_000):
        peak, seconds, error = run_in_new_process(partial(classify_cloud, point_count))
        verdict = f"{LIMIT_MEGABYTES} MB ({'met' if peak < LIMIT_MEGABYTES else 'missed'})"
        print_row(f"{point_count:,}", peak, seconds, seconds * 1e6 / point_count, error, verdict)
