import pytest
import torch
from torch.testing import assert_close

from caps_plugins.ops.invariants import reference
from caps_plugins.ops.invariants.api import compute_invariants


def make_inputs(dtype=torch.float32):
    torch.manual_seed(0)
    pos = torch.randn(3, 41, 3, dtype=dtype) / 3**0.5
    return pos, torch.randint(41, (3, 19, 7)), torch.randint(19, (3, 19, 7))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_fused_kernel_matches_reference(dtype):
    pos, support, graph = make_inputs(dtype)
    expected = reference.compute_invariants(pos.double(), support, graph)

    assert_close(compute_invariants(pos, support, graph), [tensor.to(dtype) for tensor in expected])


def test_equal_points_give_finite_features():
    pos, support, graph = make_inputs()

    assert all(output.isfinite().all() for output in compute_invariants(0 * pos, support, graph))


def test_positions_get_a_gradient():
    pos, support, graph = make_inputs(torch.float64)

    def compute_features(points):
        return compute_invariants(points, support, graph)[:2]

    assert torch.autograd.gradcheck(compute_features, pos.requires_grad_(), fast_mode=True)


def test_indices_out_of_range_are_rejected():
    pos, support, graph = make_inputs()

    with pytest.raises(IndexError, match="from 0 to 18"):
        compute_invariants(pos, support, graph + 5)
