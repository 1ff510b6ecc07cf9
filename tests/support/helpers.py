import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]

# Relative error against float64. The 16-bit types are allowed a few rounding errors.
TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}

fused_backends = pytest.mark.parametrize("backend", ["chunked", "numba", "triton"], indirect=True)


def assert_near(actual, expected, tolerance=None):
    assert actual.shape == expected.shape
    error = (actual.double() - expected.double()).norm()
    assert error <= (tolerance or TOLERANCE[actual.dtype]) * expected.double().norm()


def assert_matches_float64(function, reference, *inputs, tolerance=None):
    """Compare values and gradients. `grad_output` is random: ones would hide a transpose."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    float64_leaves = [tensor.detach().double().requires_grad_() for tensor in inputs]
    tolerance = tolerance or TOLERANCE[inputs[0].dtype]
    actual, expected = function(*leaves), reference(*float64_leaves)
    assert_near(actual, expected, tolerance)
    grad_output = torch.randn_like(actual)
    grads = torch.autograd.grad(actual, leaves, grad_output)
    for grad, expected_grad in zip(
        grads, torch.autograd.grad(expected, float64_leaves, grad_output.double()), strict=True
    ):
        assert_near(grad, expected_grad, tolerance)


def make_point_inputs(sizes, caps=19, dim=5, channels=13, dtype=torch.float32):
    ptr = torch.tensor([0, *sizes]).cumsum(0)
    weight = torch.randn(caps, dim, channels) / math.sqrt(channels)
    tensors = torch.randn(sum(sizes), channels), weight, 0.3 * torch.randn(caps, dim)
    return (*(tensor.to(dtype) for tensor in tensors), ptr)


def run_python(*args, env=None, cwd=None, status=0):
    command = [sys.executable, *map(str, args)]
    environment = {k: v for k, v in {**os.environ, **(env or {})}.items() if v is not None}
    process = subprocess.run(
        command, env=environment, cwd=cwd, capture_output=True, text=True, timeout=600
    )
    assert process.returncode == status, process.stdout + process.stderr
    return process


def make_tiny_options(config, epochs=2, **changes):
    """Return options that make a demo config train in about a second."""
    sizes = {f"{split}_dataloader.dataset.size": 36 for split in ("train", "val", "test")}
    if config.startswith("pointcaps"):
        sizes |= {"model.network.num_points": 32, "model.network.parts": 4}
    schedule = {"train_cfg.max_epochs": epochs, "train_cfg.val_interval": 1}
    return {**sizes, **schedule, "train_dataloader.batch_size": 8, **changes}


def format_cfg_options(options):
    return ["--cfg-options", *(f"{key}={value}" for key, value in options.items())]


def load_checkpoint(path):
    return torch.load(path, weights_only=True)


def run_caps_in_two_processes(*args, cwd):
    launcher = "-m torch.distributed.run --nproc-per-node 2 --local-addr 127.0.0.1"
    rendezvous = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 -m caps_plugins.cli"
    return run_python(
        *launcher.split(), *rendezvous.split(), *args, cwd=cwd, env={"CUDA_VISIBLE_DEVICES": ""}
    )
