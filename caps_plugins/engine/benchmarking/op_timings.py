"""The timings of the ops against their baselines."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from caps_plugins import ops
from caps_plugins.engine.benchmarking import timing, workloads
from caps_plugins.engine.benchmarking.timing import Work, add_backward
from caps_plugins.ops.packing import make_uniform_ptr


def time_routing(device: torch.device, divisor: int) -> Iterator[str]:
    """Yield the routing ops' tables. Batch sizes are divided by `divisor`."""
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    cloud_count, sample_count = max(1, 32 // divisor), max(1, 128 // divisor)
    points = workloads.make_point_inputs([2048] * cloud_count, 64, 64, 32, device, dtype)
    votes, x, weight = (
        (scale * torch.randn(shape, device=device)).requires_grad_()
        for scale, *shape in (
            (0.1, sample_count, 1152, 10, 16),
            (0.3, sample_count, 1152, 8),
            (0.1, 1152, 10, 16, 8),
        )
    )
    cases: dict[str, tuple] = {
        f"`route_points`, {cloud_count} x 2048 x 64 into 64 x 32, {dtype}": (
            ops.route_points,
            workloads.route_points_by_equations,
            points,
            {"eager": 8},
        ),
        f"`route`, {sample_count} x 1152 into 10 x 16": (
            ops.route,
            workloads.route_by_equations,
            (votes,),
            {},
        ),
        f"`route_linear`, {sample_count} x 1152 x 8 into 10 x 16": (
            ops.route_linear,
            workloads.route_linear_by_equations,
            (x, weight),
            {},
        ),
    }
    yield timing.format_speedup_header("Routing: 3 iterations, forward and backward")
    memory_rows = []
    for name, (function, equations, inputs, targets) in cases.items():
        functions = {
            "caps_plugins": function,
            "eager": equations,
            "compiled": torch.compile(equations, dynamic=False),
        }
        works = {key: add_backward(value, *inputs) for key, value in functions.items()}
        yield from _compare(name, works, {**targets, "compiled": 2}, device)
        if device.type == "cuda":
            peaks = [_measure_peak_megabytes(work) for work in works.values()]
            memory_rows.append(timing.format_row(name, *peaks))
            graphs = {key: timing.capture_graph(work) for key, work in works.items()}
            yield from _compare(
                "The same, each as a CUDA graph", graphs, {**targets, "compiled": 2}, device
            )
    if memory_rows:
        yield timing.format_header(
            "Peak memory", "Work", "caps_plugins, MB", "Eager, MB", "Compiled, MB"
        )
        yield from memory_rows


def time_point_ops(device: torch.device, divisor: int) -> Iterator[str]:
    """Yield the table of Chamfer, sampling and kNN, beside PyTorch3D if it is installed."""
    yield timing.format_speedup_header("Point ops: float32, Chamfer with its gradient")
    cloud_count = max(1, 32 // divisor)
    for shape in ((cloud_count, 2048), (max(1, 4 // divisor), 50_000 // divisor)):
        x, y = workloads.make_surface_clouds(*shape, device)
        names = {"auto": "caps_plugins", "chunked": "plain PyTorch"} | (
            {"pytorch3d": "PyTorch3D"} if find_spec("pytorch3d") else {}
        )
        works = {
            name: add_backward(partial(_compute_chamfer, backend=backend), x, y)
            for backend, name in names.items()
        }
        yield from _compare("Chamfer, {} x {}".format(*shape), works, {"PyTorch3D": 2}, device)

    clouds = workloads.make_surface_clouds(cloud_count, 1024, device)[1]
    pos, ptr = clouds.flatten(0, 1), make_uniform_ptr(clouds)
    cases: dict[str, tuple[Callable, Callable[[Any], object]]] = {
        f"`farthest_points`, {cloud_count} x 1024 to 512": (
            partial(ops.farthest_points, pos, ptr, 512),
            lambda pytorch3d_ops: pytorch3d_ops.sample_farthest_points(clouds, K=512),
        ),
        f"`k_nearest`, {cloud_count} x 1024, k = 16": (
            partial(ops.k_nearest, pos, ptr, clouds, 16),
            lambda pytorch3d_ops: pytorch3d_ops.knn_points(clouds, clouds, K=16),
        ),
    }
    for name, (function, baseline) in cases.items():
        works = {"caps_plugins": function, "plain PyTorch": partial(function, backend="torch")}
        if find_spec("pytorch3d"):
            import pytorch3d.ops

            works["PyTorch3D"] = partial(baseline, pytorch3d.ops)
        yield from _compare(name, works, {"PyTorch3D": 2}, device)


def _compute_chamfer(x: Tensor, y: Tensor, backend: str) -> Tensor:
    return ops.chamfer_distance(x, y, backend=backend)[0]


def _compare(
    name: str, works: Mapping[str, Work], targets: Mapping[str, float], device: torch.device
) -> Iterator[str]:
    times = timing.time_implementations(works, repeats=5)
    return timing.format_speedups(name, times, targets if device.type == "cuda" else {})


def _measure_peak_megabytes(work: Work) -> float:
    torch.cuda.reset_peak_memory_stats()
    allocated = torch.cuda.memory_allocated()
    work()
    return (torch.cuda.max_memory_allocated() - allocated) / 1e6
