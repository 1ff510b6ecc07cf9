"""Compiles every kernel as the ops would launch it, without a GPU: compile_for_gpu.py ARCH [CASE].

Prints a JSON line for each. It needs its own process, since the tests' Triton is an interpreter.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from caps_plugins.ops import backends, triton_launch
from caps_plugins.ops.verification import CASES

EUCLIDEAN = dict(euclidean=True, iterations=3)
# Op, dtype and sizes. Cases without a space in their name are the shipped models' shapes.
COMPILED_CASES = {
    "pointcaps": ("route_points", torch.bfloat16, dict(caps=64, pose_size=32, channels=64)),
    "capsnet_votes": ("route", torch.float32, dict(caps=10, pose_size=16)),
    "capsnet": ("route_linear", torch.float32, dict(caps=10, pose_size=16, in_dim=8)),
    "chamfer": ("chamfer_distance", torch.float32, dict(coordinates=3, norm=2)),
    "sampling": ("farthest_points", torch.float32, {}),
    "search": ("k_nearest", torch.float32, dict(k=16)),
    "pooling": ("edge_max", torch.bfloat16, dict(width=48, neighbor_count=16)),
    "gate": ("apply_gate", torch.bfloat16, dict(caps=12, dim=16, normalizes=True)),
    "many parents": ("route", torch.bfloat16, dict(caps=512, pose_size=32)),
    "largest sizes": ("route_points", torch.float32, dict(caps=70, pose_size=64, channels=256)),
    "all ones": ("route_points", torch.float16, dict(caps=1, pose_size=1, channels=1)),
}


class AbsentGPU:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)


def compile_kernel(kernel, grid, tiles, element_count, *args, **constants):
    compiled = kernel.warmup(*args, grid=grid(tiles[0]), **constants, **tiles[0])
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack_bytes = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    report = dict(case=case, kernel=compiled.name, shared=compiled.metadata.shared)
    ptx = compiled.asm["ptx"]
    report |= dict(tensor_cores="mma" in ptx, atomics=bool(re.search(r"\b(atom|red)\.", ptx)))
    print(json.dumps(report | dict(registers=registers, stack_bytes=stack_bytes)), flush=True)
    for tensor in args:  # Nothing ran, and the caller indexes with the results.
        if isinstance(tensor, torch.Tensor) and tensor.dtype == torch.int64:
            tensor.data.fill_(1)
    return tiles[0]


triton.runtime.driver.set_active(AbsentGPU())
triton_launch.launch = compile_kernel
triton_launch.MIN_TUNED_ELEMENTS = 0  # Selects the tiles of large inputs.
backends._get_triton_unsupported_reason = lambda *_: None

for case in sys.argv[2:] or COMPILED_CASES:
    op, dtype, sizes = COMPILED_CASES[case]
    options = EUCLIDEAN if op.startswith("route") else {}
    function, inputs = CASES[op](lambda *shape: torch.randn(shape).to(dtype), **sizes, **options)  # noqa: B023
    inputs = [tensor.requires_grad_(tensor.is_floating_point()) for tensor in inputs]
    if (output := function(*inputs, backend="triton")).requires_grad:
        output.sum().backward()
