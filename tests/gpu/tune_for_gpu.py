"""Runs Triton's autotuner as a large input would, without a GPU, and prints its results as JSON.

Kernels are compiled but not run, and the stand-in timer prefers each kernel's last candidate.
"""

import json

import torch
import triton
from triton.backends.compiler import GPUTarget

from caps_plugins.ops import triton_launch
from caps_plugins.ops.neighborhood import triton_kernels

timed_calls = []


def measure_time(call, quantiles):
    timed_calls.append(call())
    return [1 / len(timed_calls)] * len(quantiles)


class AbsentGPU:
    get_current_device = staticmethod(lambda: 0)
    get_current_stream = staticmethod(lambda device: 0)
    get_current_target = staticmethod(lambda: GPUTarget("cuda", 90, 32))
    get_benchmarker = staticmethod(lambda: measure_time)


run_kernel = triton.JITFunction.run
triton.JITFunction.run = lambda *args, **kwargs: run_kernel(*args, **{**kwargs, "warmup": True})
triton.runtime.driver.set_active(AbsentGPU())
torch.cuda.is_current_stream_capturing = lambda: False
triton_launch.MIN_TUNED_ELEMENTS = 0

points, ptr = torch.zeros(1, 8, 3), torch.tensor([0, 8])
triton_kernels.find_k_nearest(points[0], ptr, points, torch.zeros(8, 2, dtype=torch.int64))
print(json.dumps([len(timed_calls), *triton_launch._tuned_tiles.values()]))
