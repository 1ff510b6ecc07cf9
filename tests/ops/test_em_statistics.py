import pytest
import torch
from torch.testing import assert_close

from caps_plugins.ops.em_statistics import custom_op, reference


def make_inputs(dim):
    """Return votes, center, weights and two coefficients. No size is a multiple of a block."""
    shapes = (2, 11, 3, dim), (2, 3, dim), (2, 11, 3), (2, 3, dim), (2, 3, dim)
    votes, center, *others = (torch.randn(shape, dtype=torch.float64) for shape in shapes)
    return votes.requires_grad_(), center, *(tensor.requires_grad_() for tensor in others)


def assert_same_values_and_grads(actual, expected, inputs):
    assert_close(actual, expected)
    grad_output = torch.randn_like(actual)
    assert_close(*(torch.autograd.grad(out, inputs, grad_output) for out in (actual, expected)))


@pytest.mark.parametrize("dim", [5, 19])
def test_moments_match_reference(dim):
    votes, center, weights, *_ = make_inputs(dim)
    actual = torch.stack(custom_op.compute_moments(votes, center, weights))
    expected = torch.stack(reference.compute_moments(votes, center, weights))
    assert_same_values_and_grads(actual, expected, (votes, weights))


@pytest.mark.parametrize("dim", [5, 19])
def test_quadratic_matches_reference(dim):
    votes, center, _, linear, square = make_inputs(dim)
    actual = custom_op.evaluate_quadratic(votes, center, linear, square)
    expected = reference.evaluate_quadratic(votes, center, linear, square)
    assert_same_values_and_grads(actual, expected, (votes, linear, square))


@pytest.mark.slow
def test_custom_ops_pass_opcheck():
    votes, center, weights, *_ = make_inputs(5)
    torch.library.opcheck(torch.ops.caps_plugins.em_statistics, (votes, center, weights, None))
