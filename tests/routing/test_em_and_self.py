import math

import pytest
import torch
from support.helpers import assert_matches_float64
from torch.distributions import Normal
from torch.testing import assert_close

from caps_plugins import Capsules, create_routing


def compute_reference_em(routing, votes, activation):
    """Procedure 1 of Hinton et al. 2018."""
    coupling = torch.full_like(votes[..., 0], 1 / routing.out_caps)
    for iteration in range(1, routing.iterations + 1):
        assigned = (coupling * activation[..., None])[..., None]
        mass = assigned.sum(dim=1, keepdim=True)
        mean = (assigned * votes).sum(dim=1, keepdim=True) / mass
        sigma = (
            (assigned * (votes - mean) ** 2).sum(dim=1, keepdim=True) / mass + routing.min_variance
        ).sqrt()
        cost = ((routing.beta_u[:, None] + sigma.log()) * mass).sum(dim=3)
        presence = (0.01 * (1 - 0.95**iteration) * (routing.beta_a - cost)).sigmoid()
        coupling = (presence.log() + Normal(mean, sigma).log_prob(votes).sum(dim=3)).softmax(dim=2)
    return torch.cat([mean[:, 0], presence[:, 0, :, None]], dim=2)


@pytest.mark.parametrize(("iterations", "dim"), [(1, 16), (3, 5), (3, 21)])
def test_em_equals_the_papers_procedure(iterations, dim):
    routing = create_routing("em", 90, 4, 3, dim, iterations=iterations, inverse_temperature=0.01)
    routing.beta_u.data, routing.beta_a.data = torch.randn(2, 3)

    def compute_actual(votes, activation):
        pose, presence = routing.route(votes, activation, 1.0)
        return torch.cat([pose, presence[..., None]], dim=2)

    inputs = torch.randn(2, 90, 3, dim), torch.rand(2, 90)
    assert_matches_float64(
        compute_actual,
        lambda *float64_inputs: compute_reference_em(routing, *float64_inputs),
        *inputs,
    )


def test_em_votes_are_matrix_products():
    routing, pose = create_routing("em", 5, 16, 3, 16), torch.randn(2, 5, 16)
    assert_close(routing.votes(pose), (pose.view(2, 5, 1, 4, 4) @ routing.weight).flatten(3))


@pytest.mark.parametrize("presence", [1.0, 0.0])
def test_em_with_identical_votes(presence):
    routing, vote = create_routing("em", 6, 4, 3, 4, iterations=5), torch.tensor([1.0, -2, 30, 0])
    votes, activation = (
        vote.repeat(1, 6, 3, 1).requires_grad_(),
        torch.full((1, 6), presence, requires_grad=True),
    )
    pose, new_activation = routing.route(votes, activation, 1.0)
    (pose.sum() + new_activation.sum()).backward()
    assert_close(pose, presence * vote.expand(1, 3, 4))
    assert all(tensor.isfinite().all() for tensor in (new_activation, votes.grad, activation.grad))


@pytest.mark.parametrize("in_caps", [5, None])
def test_self_routing_equals_the_papers_equations(in_caps):
    routing, pose, activation = (
        create_routing("self", in_caps, 4, 3, 6),
        torch.randn(5, 4),
        torch.rand(5),
    )
    parents = routing(Capsules(pose[None], activation[None]))
    for j in range(3):
        assigned, votes = [], []
        for i in range(5):
            weight_index = i if in_caps else 0
            logits = (
                routing.route_weight[weight_index] @ pose[i] + routing.route_bias[weight_index]
            ).tolist()
            assigned.append(math.exp(logits[j]) / sum(map(math.exp, logits)) * activation[i])
            votes.append(assigned[-1] * pose[i] @ routing.weight[j, weight_index])
        assert_close(parents.pose[0, j], sum(votes) / sum(assigned))
        assert_close(parents.activation[0, j], sum(assigned) / activation.sum())


@pytest.mark.parametrize("name", ["em", "self"])
def test_static_shape_path_equals_grouping_by_size(name, monkeypatch):
    routing = create_routing(name, None, 4, 3, 5).double()
    children = Capsules(torch.randn(14, 4).double().requires_grad_(), torch.rand(14).double())
    arguments = children, torch.tensor([0, 6, 6, 7, 14, 14]), 8

    def compute_outputs_and_gradients():
        parents = routing.forward_packed(*arguments)
        total = sum(tensor.sin().sum() for tensor in parents)
        gradients = torch.autograd.grad(total, [children.pose, *routing.parameters()])
        return parents, routing.compute_packed_coupling(*arguments), gradients

    expected = compute_outputs_and_gradients()
    monkeypatch.setattr(f"{type(routing).__module__}.can_group_by_size", lambda ptr: False)
    assert_close(compute_outputs_and_gradients(), expected)
    first_set = Capsules(*(tensor[None, :6] for tensor in children))
    assert_close(expected[1][:6], routing.coupling(first_set)[0])
