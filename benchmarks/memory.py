"""Measure the memory use of routing: python benchmarks/memory.py. Linux only."""

import multiprocessing
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
from harness import print_header, print_machine, print_row

from caps_plugins import Capsules, create_routing
from caps_plugins.engine.benchmarking.timing import Work, add_backward
from caps_plugins.engine.benchmarking.workloads import make_point_inputs
from caps_plugins.layers import CapsuleLinear
from caps_plugins.losses import MarginLoss
from caps_plugins.ops import route_points, squash


def read_memory_status(field: str) -> float:
    """Return `field` of /proc/self/status in MB."""
    return (
        int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6
    )


def measure_peak_growth(work: Work) -> tuple[float, float]:
    """Return the peak growth of resident memory during `work` in MB, and its time in seconds."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = read_memory_status("VmRSS"), time.perf_counter()
    work()
    return read_memory_status("VmHWM") - before, time.perf_counter() - start


def run_in_new_process(function: Callable) -> tuple:
    """Call `function` in a new process, whose allocator has no cached memory to reuse."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function).result()


def measure_point_routing(sizes: list[int]) -> tuple[float, float]:
    route_on_numba = partial(route_points, backend="numba")
    add_backward(route_on_numba, *make_point_inputs([9], 64, 64, 32))()  # Loads the kernels.
    return measure_peak_growth(add_backward(route_points, *make_point_inputs(sizes, 64, 64, 32)))


def measure_many_classes() -> tuple[float, float]:
    def run_step(layer: CapsuleLinear, batch_size: int) -> None:
        children = Capsules.from_vectors(
            squash(torch.randn(batch_size, 1152, 8, requires_grad=True))
        )
        MarginLoss()(layer(children).activation, torch.arange(batch_size)).backward()

    run_step(CapsuleLinear(1152, 8, 2, 16), 2)
    layer = CapsuleLinear(1152, 8, 1000, 16)
    growth, seconds = measure_peak_growth(partial(run_step, layer, 128))
    return growth - layer.routing.weight.nbytes / 1e6, seconds


def measure_saved_tensors(name: str) -> float:
    """Return the MB saved for backward by one layer of 32 types on `[8, 16, 16]`, less weights."""
    routing, sizes = create_routing(name, 32, 16, 32, 16), {}
    children = Capsules(
        *(
            torch.rand(8, 16, 16, 32, *trailing_shape, requires_grad=True)
            for trailing_shape in ((16,), ())
        )
    )

    def record_storage(tensor: torch.Tensor) -> torch.Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        routing(children)
    weights = {parameter.data_ptr() for parameter in routing.parameters()}
    return sum(size for address, size in sizes.items() if address not in weights) / 1e6


if __name__ == "__main__":
    print_machine()
    print_header("Forward and backward", "Work", "Votes, MB", "Peak growth, MB", "Seconds")
    for work, sizes in (("64 x 2048", [2048] * 64), ("1 x 1,000,000", [10**6])):
        growth = run_in_new_process(partial(measure_point_routing, sizes))
        print_row(f"route_points, {work} x 64 into 64 x 32", sum(sizes) * 2048 * 4 / 1e6, *growth)
    work = "CapsuleLinear(1152, 8, 1000, 16) at batch 128, beyond the weight's gradient"
    print_row(work, 128 * 1152 * 1000 * 16 * 4 / 1e6, *run_in_new_process(measure_many_classes))

    print_header(
        "NCaps' Eq. 13 at 32 types", "Saved for backward, MB", "Eq. 11's votes / CTN", "EM / CTN"
    )
    ctn, em = measure_saved_tensors("ctn"), measure_saved_tensors("em")
    print_row(
        f"CTN {ctn:.1f}, EM {em:.0f}",
        f"{8 * 256 * 32 * 32 * 16 * 4 / 1e6 / ctn:.1f}",
        f"{em / ctn:.1f}",
    )
