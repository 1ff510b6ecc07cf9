"""Time the CPU kernels and models against baselines: python benchmarks/cpu.py [SECTION ...]."""

import argparse
import copy
import math
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import timm
import torch
from harness import (
    print_header,
    print_machine,
    print_row,
    print_speedup_header,
    print_speedups,
    restart_with_allocator_settings,
)
from scipy.spatial import KDTree
from torch import Tensor, nn

from caps_plugins import PointCaps
from caps_plugins.engine.benchmarking.timing import Work, add_backward, time_implementations
from caps_plugins.engine.benchmarking.workloads import (
    compute_cdist_chamfer,
    make_point_inputs,
    make_surface_clouds,
    route_by_equations,
    route_linear_by_equations,
    route_points_by_equations,
)
from caps_plugins.layers import CapsuleLinear
from caps_plugins.losses import ChamferLoss, MarginLoss
from caps_plugins.ops import chamfer_distance, route, route_linear, route_points, squash
from caps_plugins.ops.cpu.simd import HAS_BFLOAT16_DOT_PRODUCT
from caps_plugins.routing import CTNRouting
from caps_plugins.routing.ctn_reference import compute_literal_ctn

# (B, N, C, M, D), without C for votes. The kernels were not tuned on the last two of each.
POINT_SHAPES = (
    (8, 2048, 64, 64, 32),
    (16, 1024, 64, 64, 16),
    (1, 2048, 64, 64, 32),
    (12, 900, 48, 40, 16),
    (5, 1300, 35, 21, 12),
    (24, 500, 20, 50, 24),
)
VOTE_SHAPES = (
    (128, 1152, 10, 16),
    (16, 1152, 10, 16),
    (32, 128, 40, 32),
    (32, 4, 512, 32),
    (2, 16, 4, 8),
    (7, 333, 23, 12),
    (1, 5000, 30, 8),
)
LINEAR_SHAPES = (
    (128, 1152, 8, 10, 16),
    (16, 1152, 8, 10, 16),
    (32, 128, 8, 40, 16),
    (1, 1152, 8, 10, 16),
    (3, 700, 12, 21, 10),
    (200, 72, 16, 8, 16),
)


def measure_matmul_gflops() -> float:
    """Return the GFLOP/s of the faster of BLAS and oneDNN on a large float32 matrix product."""
    left, right = torch.randn(4096, 1024), torch.randn(1024, 1024)
    image = left.view(1, 64, 64, 1024).permute(0, 3, 1, 2)
    libraries = {
        "BLAS": partial(torch.mm, left, right),
        "oneDNN": partial(torch.conv2d, image, right[..., None, None]),
    }
    return 2 * left.numel() * 1024 / min(time_implementations(libraries).values()) / 1e6


def time_routing(function: Callable, equations: Callable, *inputs: Tensor) -> dict[str, float]:
    """Time `function` beside the eager and compiled `equations`, forward and backward."""
    torch.compiler.reset()  # After 8 shapes, Dynamo would run the equations eagerly.
    functions = {
        "caps_plugins": function,
        "eager": equations,
        "compiled": torch.compile(equations, dynamic=False),  # Its fastest mode.
    }
    return time_implementations({name: add_backward(f, *inputs) for name, f in functions.items()})


def benchmark_points() -> None:
    print_speedup_header("route_points: 3 iterations, forward and backward")
    lower_bound_rows = []
    for shape in POINT_SHAPES:
        cloud_count, point_count, *layer_sizes = shape
        inputs = make_point_inputs([point_count] * cloud_count, *layer_sizes)
        times = time_routing(route_points, route_points_by_equations, *inputs)
        work = "{} x {} x {} into {} x {}".format(*shape)
        print_speedups(work, times, {"compiled": 3})
        lower_bound_rows.append((work, times["caps_plugins"], 4 * 2 * math.prod(shape) / 1e6))
        if HAS_BFLOAT16_DOT_PRODUCT:
            works = {
                "caps_plugins": add_backward(torch.autocast("cpu")(route_points), *inputs),
                "caps_plugins in float32": add_backward(route_points, *inputs),
            }
            print_speedups(f"{work}, autocast", time_implementations(works), {})
    rate = measure_matmul_gflops()
    title = f"Lower bound: four matrix products at {rate:.0f} GFLOP/s"
    print_header(title, "Work", "Lower bound, ms", "Time / lower bound")
    for work, milliseconds, megaflops in lower_bound_rows:
        print_row(work, megaflops / rate, f"{milliseconds * rate / megaflops:.2f}")


def benchmark_votes() -> None:
    print_speedup_header("route: 3 iterations, forward and backward")
    for shape in VOTE_SHAPES:
        times = time_routing(route, route_by_equations, (0.1 * torch.randn(shape)).requires_grad_())
        targets = {"compiled": 1.5} if times["compiled"] > 1 else {}
        print_speedups("{} x {} into {} x {}".format(*shape), times, targets)


def benchmark_linear() -> None:
    print_speedup_header("route_linear: 3 iterations, forward and backward")
    for shape in LINEAR_SHAPES:
        x = squash(torch.randn(shape[:3])).requires_grad_()
        weight = CapsuleLinear(*shape[1:]).routing.weight
        times = time_routing(route_linear, route_linear_by_equations, x, weight)
        print_speedups("{} x {} x {} into {} x {}".format(*shape), times, {"compiled": 2})


def benchmark_chamfer() -> None:
    def search_trees(tree: type, x: Tensor, y: Tensor, **options: int) -> None:
        for queries, references in zip(x.detach().numpy(), y.numpy(), strict=True):
            tree(queries).query(references, **options)
            tree(references).query(queries, **options)

    print_speedup_header("chamfer_distance: forward and backward, against trees that only search")
    for cloud_count, point_count in (
        (16, 1024),
        (16, 2048),
        (2, 16384),
        (1, 200_000),
        (1, 1_000_000),
    ):
        x, y = make_surface_clouds(cloud_count, point_count)
        implementations = {"caps_plugins": add_backward(lambda *xy: chamfer_distance(*xy)[0], x, y)}
        if find_spec("pykdtree"):
            from pykdtree import kdtree

            implementations["pykdtree"] = partial(search_trees, kdtree.KDTree, x, y)
        else:
            implementations["SciPy"] = partial(
                search_trees, KDTree, x, y, workers=torch.get_num_threads()
            )
        targets = {"pykdtree": 3, "PyTorch3D": 50} if point_count <= 2048 else {"pykdtree": 1}
        if point_count <= 2048:
            implementations["torch.cdist"] = add_backward(compute_cdist_chamfer, x, y)
        if point_count <= 2048 and find_spec("pytorch3d"):
            baseline = partial(chamfer_distance, backend="pytorch3d")
            implementations["PyTorch3D"] = add_backward(
                lambda *xy, baseline=baseline: baseline(*xy)[0], x, y
            )
        print_speedups(
            f"{cloud_count} x {point_count}",
            time_implementations(implementations, 5 if point_count < 10**6 else 1),
            targets,
        )


def benchmark_pointcaps() -> None:
    pos, target = make_surface_clouds(16, 1024)[1], torch.randint(40, (16,))
    batch = torch.arange(16).repeat_interleave(1024)

    def make_step(backend: str) -> Work:
        euclidean, dynamic = (dict(type=name, backend=backend) for name in ("euclidean", "dynamic"))
        model = PointCaps(40, routing=euclidean, entity_routing=dynamic, class_routing=dynamic)
        optimizer = torch.optim.RAdam(model.parameters(), foreach=True)

        def run_step() -> None:
            output = model(None, pos.flatten(0, 1), batch, target=target)
            distance = ChamferLoss(backend=backend)(output.reconstruction, pos)
            optimizer.zero_grad()
            (MarginLoss()(output.scores, target) + 0.5 * distance).backward()
            optimizer.step()

        return run_step

    print_speedup_header("PointCaps at the paper's size")
    times = time_implementations(
        {"caps_plugins": make_step("auto"), "reference path": make_step("torch")}, 5
    )
    print_speedups("a training step, 16 x 1024", times, {"reference path": 4})


def benchmark_ncaps() -> None:
    folded = timm.create_model("ncaps")
    literal = copy.deepcopy(folded)
    for module in literal.modules():
        if isinstance(module, CTNRouting):
            module.forward = partial(compute_literal_ctn, module)
        elif isinstance(module, nn.Conv2d):  # The stock convolution, not a subclass's.
            module.forward = partial(nn.Conv2d.forward, module)
    models = {
        "caps_plugins": (folded, 300),
        "literal": (literal, 300),
        "resnet50 at 224": (timm.create_model("resnet50"), 224),
    }

    def make_step(model: nn.Module, size: int, training: bool) -> Work:
        model.to(memory_format=torch.channels_last).train(training)
        images = torch.randn(8, 3, size, size).contiguous(memory_format=torch.channels_last)
        if training:
            return lambda: torch.autograd.grad(model(images).sum(), model.parameters())
        return torch.inference_mode()(lambda: model(images))

    print_speedup_header("ncaps at 300 x 300: 8 images, channels last")
    for work, training in (("forward and backward", True), ("inference", False)):
        times = time_implementations(
            {name: make_step(*model, training) for name, model in models.items()}
        )
        print_speedups(work, times, {"literal": 2, "resnet50 at 224": 1.5})


SECTIONS = {
    "points": benchmark_points,
    "votes": benchmark_votes,
    "linear": benchmark_linear,
    "chamfer": benchmark_chamfer,
    "pointcaps": benchmark_pointcaps,
    "ncaps": benchmark_ncaps,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    section_names = parser.parse_args().sections or list(SECTIONS)
    if unknown := set(section_names) - set(SECTIONS):
        parser.error(f"unknown section {unknown.pop()}")
    restart_with_allocator_settings()
    torch.manual_seed(0)
    print_machine()
    for name in section_names:
        SECTIONS[name]()
