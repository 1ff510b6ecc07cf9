import pytest
import torch
from torch.testing import assert_close

from caps_plugins.ops import squash
from caps_plugins.ops.squash import compute_squash_jacobian


def test_squash_matches_worked_value():
    assert_close(squash(torch.tensor([3.0, 4.0])), torch.tensor([0.576923, 0.769231]))


def test_zero_vector_has_zero_value_and_gradient():
    zero = torch.zeros(2, requires_grad=True)
    out = squash(zero)
    out.sum().backward()
    assert out.tolist() == zero.grad.tolist() == [0, 0]


def test_float16_does_not_overflow():
    assert_close(squash(torch.tensor([300.0, 400.0]).half()), torch.tensor([0.6, 0.8]).half())


@pytest.mark.parametrize("length", [0.0, 1e-6, 1.0, 1e4])
def test_jacobian_matches_autograd(length):
    vector = length * torch.randn(5, dtype=torch.float64)
    gain, radial, stretch = compute_squash_jacobian(vector)
    expected = torch.autograd.functional.jacobian(squash, vector)
    assert_close(gain * torch.eye(5) + radial[:, None] * vector, expected, atol=0, rtol=1e-7)
    assert_close(stretch * vector, expected @ vector, atol=0, rtol=1e-6)
