"""What must hold on the user's hardware: each check gives a relative error and its limit."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from caps_plugins import ops
from caps_plugins.engine.benchmarking import training, workloads
from caps_plugins.ops.verification import (
    compare_with_reference,
    compute_relative_error,
    measure_error,
)

type Check = tuple[str, Callable[[], float], float]

_LIMITS = {torch.float32: 1e-4, torch.bfloat16: 2e-2}
_ROUTING = {"euclidean": True, "iterations": 3}
_SIZES: dict[str, dict[str, int]] = {
    "route": {"caps": 10, "pose_size": 16, **_ROUTING},
    "route_points": {"caps": 19, "pose_size": 5, "channels": 13, **_ROUTING},
    "route_linear": {"caps": 70, "pose_size": 17, "in_dim": 8, **_ROUTING},
    "chamfer_distance": {"coordinates": 3, "norm": 2},
    "farthest_points": {},
    "k_nearest": {"k": 16},
    "edge_max": {"width": 48, "neighbor_count": 16},
    "apply_gate": {"caps": 12, "dim": 16, "normalizes": True},
}


def list_checks(device: torch.device) -> Iterator[Check]:
    """Yield each check's name, the function that returns its error, and the error's limit."""
    backend = "triton" if device.type == "cuda" else "numba"
    for op, sizes in _SIZES.items():
        check = partial(measure_error, op, device, torch.float32, backend, **sizes)
        yield f"`{op}` against float64", check, _LIMITS[torch.float32]
    if device.type != "cuda":
        return
    inputs = workloads.make_point_inputs([4099, 0, 1, 777], 64, 64, 32, device, torch.bfloat16)
    check = partial(compare_with_reference, ops.route_points, *inputs)
    yield "`route_points`, large and ragged, bfloat16", check, _LIMITS[torch.bfloat16]
    yield "`auto` under `fullgraph=True` against Triton", partial(_compare_compiled, *inputs), 0.0
    yield "`route` past 2³¹ elements", partial(_compare_large_offsets, device), 0.0
    yield "Replayed training steps against mmengine's", partial(_compare_training, device), 1e-2


def _compare_compiled(*inputs: Any) -> float:
    compiled = torch.compile(ops.route_points, fullgraph=True, backend="aot_eager")
    expected = partial(ops.route_points, backend="triton")(*inputs)
    return compute_relative_error([compiled(*inputs)], [expected])


def _compare_large_offsets(device: torch.device) -> float:
    """Route three equal samples, of which the last starts past 2³¹. It needs 13 GB."""
    if torch.cuda.mem_get_info(device)[0] < 16e9:
        raise MemoryError
    votes = torch.randn(1, 2**22, 16, 16, device=device, dtype=torch.bfloat16).mul_(0.3)
    votes = votes.repeat(3, 1, 1, 1).requires_grad_()
    pose = ops.route(votes, backend="triton", scale=2**-8)
    (grad,) = torch.autograd.grad(pose.sum(), votes)
    return compute_relative_error([pose[2], grad[2, -4096:]], [pose[0], grad[0, -4096:]])


def _compare_training(device: torch.device) -> float:
    """Compare the losses of 24 steps under a schedule. The result is NaN if none was replayed."""
    make_config = partial(
        training.make_config,
        "pointcaps_modelnet40",
        device,
        12,
        (1024, 3),
        device_data=False,
        param_scheduler=[{"type": "LinearLR", "start_factor": 0.1, "by_epoch": False}],
    )
    actual, step = training.run_training(make_config())
    expected, _ = training.run_training(make_config(cuda_graph=False))
    error = compute_relative_error(actual.losses, expected.losses)
    return math.nan if step is None else error
