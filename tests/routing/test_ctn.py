import pytest
import torch
from support.helpers import assert_near

from caps_plugins import Capsules, create_routing
from caps_plugins.routing.ctn_reference import compute_literal_ctn


@pytest.mark.parametrize("positions", [(), (3,), (5, 4), (40, 41)])
@pytest.mark.parametrize("mix", [True, False])
@pytest.mark.parametrize("vote", [True, False])
def test_folded_equals_literal(positions, mix, vote):
    routing = create_routing("ctn", 5, 16, 7, 16, mix=mix, vote=vote)
    for parameter in routing.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    children = Capsules(torch.randn(2, *positions, 5, 16), torch.rand(2, *positions, 5))
    inputs = [*(tensor.requires_grad_() for tensor in children), *routing.parameters()]

    folded, literal = routing(children), compute_literal_ctn(routing, children)
    grad_outputs = [torch.randn_like(tensor) for tensor in folded]
    grads = [torch.autograd.grad(parents, inputs, grad_outputs) for parents in (folded, literal)]
    for actual, expected in zip((*folded, *grads[0]), (*literal, *grads[1]), strict=True):
        assert_near(actual, expected, 1e-5)


@pytest.mark.parametrize("gains", [(1.0, -1.0), (0.0, 0.0)])
def test_gains_summing_to_zero_stay_finite(gains):
    routing = create_routing("ctn", 2, 4, 3, 4)
    routing.gain.data = torch.tensor(gains)
    pose, _ = routing(Capsules(torch.randn(2, 6, 2, 4), torch.rand(2, 6, 2)))
    pose.square().sum().backward()
    assert pose.isfinite().all()
    assert all(parameter.grad.isfinite().all() for parameter in routing.parameters())


def test_vote_first_normalizes_the_votes():
    routing = create_routing("ctn", 5, 16, 7, 16, vote_first=True)
    routing.to_activation.weight.data.zero_()
    pose, activation = torch.randn(2, 9, 5, 16), torch.rand(2, 9, 5)
    scaled = routing(Capsules(pose, 10 * activation)).pose  # The usual order gates after its norm.
    assert_near(scaled, routing(Capsules(pose, activation)).pose, 1e-2)
    assert scaled.std() > 0.1


def test_variable_child_count_is_rejected():
    with pytest.raises(ValueError, match="in_caps cannot be None"):
        create_routing("ctn", None, 4, 3, 4)


def test_per_sample_and_forward_mode_gradients_equal_literal():
    routing = create_routing("ctn", 3, 4, 2, 4)
    pose, activation = torch.randn(5, 2, 6, 3, 4), torch.rand(2, 6, 3)

    def differentiate(forward):
        def compute_loss(pose):
            return forward(Capsules(pose, activation)).pose.square().sum()

        _, tangent = torch.func.jvp(compute_loss, (pose[0],), (pose[1],))
        return torch.vmap(torch.func.grad(compute_loss))(pose), tangent

    expected_results = differentiate(lambda children: compute_literal_ctn(routing, children))
    for actual, expected in zip(differentiate(routing), expected_results, strict=True):
        assert_near(actual, expected, 1e-4)
