import pytest
import torch
from support.helpers import assert_matches_float64
from torch.nn import functional

from caps_plugins.ops.convolution import StridedConvolution


@pytest.mark.parametrize(
    ("kernel_size", "stride", "padding"), [((3, 3), (2, 2), (1, 1)), ((2, 3), (3, 2), (0, 2))]
)
def test_values_and_gradients_equal_conv2d(kernel_size, stride, padding):
    x = torch.randn(2, 5, 9, 12).contiguous(memory_format=torch.channels_last)
    assert_matches_float64(
        lambda *inputs: StridedConvolution.apply(*inputs, stride, padding),
        lambda *inputs: functional.conv2d(*inputs, stride, padding),
        x,
        torch.randn(7, 5, *kernel_size),
        torch.randn(7),
    )


def test_second_derivatives_are_correct():
    inputs = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True)
        for shape in ((1, 2, 4, 3), (2, 2, 3, 3), (2,))
    ]
    assert torch.autograd.gradgradcheck(
        lambda *inputs: StridedConvolution.apply(*inputs, (2, 2), (1, 1)), inputs
    )
