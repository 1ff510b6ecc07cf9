"""Time each layer and second-generation model at a typical size and at ten times that size.

The baseline is the same module on the PyTorch reference path, forward and backward.
"""

from collections.abc import Callable
from functools import partial
from unittest.mock import patch

import timm
import torch
from harness import (
    print_machine,
    print_speedup_header,
    print_speedups,
    restart_with_allocator_settings,
)
from pykdtree.kdtree import KDTree
from torch import nn

from caps_plugins import Capsules, NCapsV2, PointCapsV2, ops
from caps_plugins.engine.benchmarking.timing import Work, time_implementations
from caps_plugins.engine.benchmarking.workloads import make_surface_clouds
from caps_plugins.layers import CapsuleAggregation, CapsuleConv2d, CapsuleHead, CapsuleLinear


def make_step(module: nn.Module, *inputs: object) -> Work:
    def run_step() -> None:
        output = module(*inputs)
        module.zero_grad()
        (output[0] if isinstance(output, tuple) else output).sum().backward()

    return run_step


def force_reference_path(work: Work) -> Work:
    """Simulate an export, during which `backend="auto"` selects the reference path."""
    return patch("torch.compiler._is_exporting_flag", True)(work)


def make_capsules(*shape: int) -> Capsules:
    pose, activation = Capsules.from_vectors(ops.squash(torch.randn(shape)))
    return Capsules(pose.requires_grad_(), activation.requires_grad_())


def make_layer_steps(scale: int) -> dict[str, Work]:
    steps = {}
    for routing in ("dynamic", "euclidean", "em", "self"):
        layer = CapsuleLinear(200, 8, 12, 16, routing)
        steps[f"CapsuleLinear, {routing}"] = make_step(layer, make_capsules(24 * scale, 200, 8))
    for routing in ("dynamic", "em", "self", "ctn"):
        layer = CapsuleConv2d(6, 16, 8, 16, routing=routing)
        steps[f"CapsuleConv2d, {routing}"] = make_step(layer, make_capsules(4 * scale, 9, 9, 6, 16))
    steps["CapsuleHead"] = make_step(CapsuleHead(384, 37), torch.randn(12 * scale, 384, 7, 7))
    row_count = 3000 * scale
    aggregation_inputs = (
        torch.randn(row_count, 48, requires_grad=True),
        torch.randint(12, (row_count,)),
    )
    steps["CapsuleAggregation"] = make_step(CapsuleAggregation(48, 24, 12), *aggregation_inputs)
    pos = make_surface_clouds(4 * scale, 1500)[1]
    batch = torch.arange(len(pos)).repeat_interleave(1500)
    steps["PointCapsV2"] = make_step(PointCapsV2(40), None, pos.flatten(0, 1), batch)
    return steps


def make_image_steps(scale: int) -> dict[str, Work]:
    images = torch.randn(12 * scale, 3, 32, 32)
    control = NCapsV2(3, 10, blocks=((4, 2), (8, 2), (16, 1)), stem_stride=1, routing=None)
    models = {"caps_plugins": timm.create_model("ncapsv2_nano"), "no routing": control}
    return {
        n: make_step(m.to(memory_format=torch.channels_last), images) for n, m in models.items()
    }


def make_sampling_steps(scale: int) -> dict[str, Work]:
    pos, ptr = make_surface_clouds(4, 1500 * scale)[1].flatten(0, 1), torch.arange(5) * 1500 * scale
    sample = partial(ops.farthest_points, pos, ptr, 512)
    return {"caps_plugins": sample, "reference path": partial(sample, "torch")}


def make_search_steps(scale: int) -> dict[str, Work]:
    pos, ptr = make_surface_clouds(4, 1500 * scale)[1], torch.arange(5) * 1500 * scale
    points = pos[:, :512].contiguous()
    pairs = list(zip(points.numpy(), pos.numpy(), strict=True))
    return {
        "caps_plugins": partial(ops.k_nearest, pos.flatten(0, 1), ptr, points, 16),
        "pykdtree": lambda: [
            KDTree(references).query(queries, 16) for references, queries in pairs
        ],
    }


def benchmark_both_sizes(name: str, implementations: Callable[[int], dict[str, Work]]) -> None:
    for scale in (1, 10):
        print_speedups(f"{name}, {scale}x", time_implementations(implementations(scale), 3), {})


if __name__ == "__main__":
    restart_with_allocator_settings()
    torch.manual_seed(0)
    print_machine()
    print_speedup_header("Layers and models")
    steps_by_scale = {scale: make_layer_steps(scale) for scale in (1, 10)}
    for name in steps_by_scale[1]:
        benchmark_both_sizes(
            name,
            lambda s, n=name: {
                "caps_plugins": steps_by_scale[s][n],
                "reference path": force_reference_path(steps_by_scale[s][n]),
            },
        )
    benchmark_both_sizes("ncapsv2_nano", make_image_steps)
    benchmark_both_sizes("farthest_points", make_sampling_steps)
    benchmark_both_sizes("k_nearest", make_search_steps)
