import torch
from support.helpers import assert_matches_float64

from caps_plugins.ops.projection import InPlaceProjection, project_capsules


def make_inputs(row_count, width, pose_width, parent_count):
    weight = torch.randn(pose_width + parent_count, width) / width**0.5
    feedback = torch.randn(pose_width, parent_count + 3)[:, 3:]
    return torch.randn(row_count, width), weight, torch.randn(len(weight)), feedback


def test_in_place_projection_equals_autograd():
    assert_matches_float64(
        lambda *inputs: torch.cat(InPlaceProjection.apply(*inputs), dim=1),
        lambda *inputs: torch.cat(project_capsules(*inputs), dim=1),
        *make_inputs(97, 21, 30, 5),
    )


def test_second_derivatives_are_correct():
    inputs = [tensor.double().requires_grad_() for tensor in make_inputs(3, 2, 4, 2)]
    assert torch.autograd.gradgradcheck(InPlaceProjection.apply, inputs)
