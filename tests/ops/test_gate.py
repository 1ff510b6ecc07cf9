from functools import partial

import pytest
import torch
from support.helpers import assert_matches_float64
from torch.testing import assert_close

from caps_plugins.ops.gate.api import apply_gate
from caps_plugins.ops.gate.reference import apply_gate as reference

kernels = pytest.mark.parametrize("backend", ["numba", "triton"], indirect=True)


def test_reference_is_a_gated_group_norm():
    pose, activation = torch.randn(2, 5, 3, 4), torch.rand(2, 5, 3)
    normal = torch.nn.functional.group_norm(pose.flatten(2).mT, 3).mT.reshape(pose.shape)
    assert_close(reference(pose, activation, 1e-5), normal * activation[..., None])


@pytest.mark.parametrize("eps", [None, 1e-5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(3, 5, 7), (1, 40, 41, 5, 16), (3, 300, 2, 21)])
@kernels
def test_kernel_equals_float64(backend, eps, dtype, shape):
    inputs = (2 + torch.randn(shape)).to(dtype), torch.rand(shape[:-1]).to(dtype)
    assert_matches_float64(
        partial(apply_gate, backend=backend, eps=eps), partial(reference, eps=eps), *inputs
    )


@kernels
def test_large_offset_causes_no_cancellation(backend):
    inputs = 100 + torch.randn(1, 5000, 2, 16), torch.rand(1, 5000, 2)
    assert_matches_float64(
        partial(apply_gate, backend=backend, eps=1e-5), partial(reference, eps=1e-5), *inputs
    )


def test_second_derivatives_match_reference():
    inputs = [
        torch.rand(shape, dtype=torch.float64, requires_grad=True)
        for shape in ((1, 3, 2, 2), (1, 3, 2))
    ]
    assert torch.autograd.gradgradcheck(partial(apply_gate, eps=1e-5, backend="numba"), inputs)


@kernels
@pytest.mark.slow
def test_custom_op_passes_opcheck(backend):
    pose = torch.randn(2, 9, 3, 5)[..., :4].requires_grad_()
    results = torch.library.opcheck(
        torch.ops.caps_plugins.gate, (pose, torch.rand(2, 9, 3), 1e-5, backend)
    )
    assert set(results.values()) == {"SUCCESS"}
