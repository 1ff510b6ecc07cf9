"""How many kernels a call launches, and that it reads no value, on tensors that have none."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from caps_plugins import PointCaps, PointCapsV2
from caps_plugins.ops import backends
from caps_plugins.ops.routing.loop import Inputs

triton_backend = pytest.importorskip("caps_plugins.ops.routing.triton_backend")


class OpRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not (function.is_view or function.namespace == "prim" or "empty" in function.name()):
            self.names.append(function.name())
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("shapes", "forward_count", "total_count"),
    [
        ([(65536, 64), (64, 32, 64), (64, 32)], 8, 17),
        ([(32 * 1152, 10, 16)], 6, 12),
        ([(32, 1152, 8), (1152, 10, 16, 8)], 6, 12),
    ],
    ids=["route_points", "route", "route_linear"],
)
def test_routing_launches_at_most_three_kernels_per_iteration(
    shapes, forward_count, total_count, monkeypatch
):
    kernels = []
    monkeypatch.setattr(
        "caps_plugins.ops.triton_launch.launch",
        lambda kernel, grid, tiles, *_, **__: kernels.append(kernel) or tiles[0],
    )
    with torch.device("meta"):
        inputs = Inputs(*[*map(torch.empty, shapes), None, None][:3], torch.arange(33))
        router = triton_backend.create_router(inputs, torch.ones(32), True, 3)
    with OpRecorder() as recorder:
        pose, sums = router.forward()
        assert (len(kernels), recorder.names) == (forward_count, [])
        router.backward(sums, pose)
    assert len(kernels) == total_count
    assert len(recorder.names) <= 10


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "fused_op_count"), [(PointCaps, 5), (PointCapsV2, 13)])
def test_forward_pass_on_cuda_uses_fused_ops_and_reads_nothing(
    model_type, fused_op_count, monkeypatch
):
    monkeypatch.setattr(backends, "_is_kernel_verified", lambda *_, **__: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    with FakeTensorMode(), torch.device("cuda"), torch.no_grad():  # Reading a value would raise.
        model, pos, batch = (
            model_type(num_classes=40),
            torch.randn(2048, 3),
            torch.arange(2048) // 1024,
        )
        with OpRecorder() as recorder:
            model(None, pos, batch, 2)
    assert sum(name.startswith("caps_plugins::") for name in recorder.names) == fused_op_count
    assert len(recorder.names) < 300
