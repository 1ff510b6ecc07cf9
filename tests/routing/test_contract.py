"""Properties of every registered routing."""

from itertools import product

import pytest
import torch
from support.helpers import assert_near
from torch.testing import assert_close

from caps_plugins import Capsules, create_routing, list_routings, register_routing
from caps_plugins.layers import CapsuleLinear, PointCapA
from caps_plugins.losses import MarginLoss
from caps_plugins.ops import squash
from caps_plugins.registry import MODELS, ROUTINGS
from caps_plugins.routing import VoteRouting, base, factory

parametrize_routings = pytest.mark.parametrize("name", list_routings())
SET_ROUTINGS = ["dynamic", "em", "euclidean", "self"]


def make_children(*shape):
    return Capsules.from_vectors(squash(torch.randn(shape)))


@parametrize_routings
def test_samples_are_independent(name):
    routing = create_routing(name, 7, 16, 3, 16).eval()
    pose, activation = make_children(2, 7, 16)
    pose[1] *= 100
    assert_close(
        routing(Capsules(pose, activation)).pose[:1],
        routing(Capsules(pose[:1], activation[:1])).pose,
    )


@parametrize_routings
def test_couplings_of_each_child_sum_to_one(name):
    coupling = create_routing(name, 7, 16, 3, 16).coupling(make_children(2, 5, 7, 16))
    assert coupling.shape == (2, 5, 7, 3)
    assert_close(coupling.sum(dim=-1), torch.ones(2, 5, 7))
    assert coupling.std() > 0


@parametrize_routings
def test_built_from_an_mmengine_config(name):
    sizes = dict(in_caps=7, in_dim=16, out_caps=3, out_dim=16)
    layer = MODELS.build(dict(type="CapsuleLinear", routing=dict(type=name), **sizes))
    routing = ROUTINGS.build(dict(type=name, **sizes))
    routing.load_state_dict(layer.routing.state_dict())
    capsules = make_children(2, 7, 16)
    assert_close(layer(capsules), routing(capsules))


@parametrize_routings
def test_wrong_shape_is_rejected(name):
    with pytest.raises(ValueError, match=r"\[\.\.\., B, N=7, D=16\], got \[2, 8, 16\]"):
        create_routing(name, 7, 16, 3, 16)(make_children(2, 8, 16))


@pytest.mark.parametrize(
    ("name", "shared"), [*product(list_routings(), [False]), *product(SET_ROUTINGS, [True])]
)
@pytest.mark.parametrize("count", [64, 1152, 8192])
@pytest.mark.slow
def test_starts_unsaturated_and_learns(name, shared, count):
    layer = CapsuleLinear(None if shared else count, 8, 10, 16, name)
    capsules = Capsules.from_vectors(squash(torch.randn(4, count, 8) + torch.randn(4, 1, 8)))
    optimizer, losses = torch.optim.Adam(layer.parameters(), 1e-3), []
    lengths = layer(capsules).activation
    assert lengths.mean() > 0.02
    assert lengths.max() < 0.8
    for _ in range(20):
        optimizer.zero_grad()
        losses.append(MarginLoss()(layer(capsules).activation, torch.arange(4)))
        losses[-1].backward()
        optimizer.step()
    # Self-routing's scores are a softmax of what 20 steps of 1e-3 can add to its logits.
    assert losses[-1] < (0.99 if name == "self" else 0.95) * losses[0]


@parametrize_routings
@pytest.mark.slow
def test_fits_one_example_of_each_of_100_classes(name):
    layer, capsules, target = (
        CapsuleLinear(32, 8, 100, 8, name),
        make_children(100, 32, 8),
        torch.arange(100),
    )
    optimizer = torch.optim.Adam(layer.parameters(), 1e-2)
    for _ in range(40):
        optimizer.zero_grad()
        MarginLoss()(layer(capsules).activation, target).backward()
        optimizer.step()
    assert_close(layer(capsules).activation.argmax(dim=1), target)


@pytest.mark.parametrize("routing", ["em", "self", dict(type="dynamic", backend="torch")])
@pytest.mark.slow
def test_sliced_routing_saves_no_votes_and_equals_dense_result(monkeypatch, routing):
    layer, capsules = CapsuleLinear(2000, 2, 200, 4, routing), make_children(6, 2000, 2)
    dense = layer(capsules).pose
    (dense_grad,) = torch.autograd.grad(dense.sum(), layer.routing.weight)

    monkeypatch.setattr(base, "MAX_MATERIALIZED_VOTES", 2000 * 200 * 4)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.numel()) or t, lambda t: t
    ):
        sliced = layer(capsules).pose
    assert sum(saved) < base.MAX_MATERIALIZED_VOTES
    assert_near(sliced, dense)
    assert_near(torch.autograd.grad(sliced.sum(), layer.routing.weight)[0], dense_grad)


def test_custom_routing_works_in_layers():
    @register_routing("mean")
    class MeanRouting(VoteRouting):
        def route(self, votes, activation, scale):
            return Capsules.from_vectors(squash(scale * votes.sum(dim=1) / self.out_caps))

    try:
        assert ROUTINGS.get("mean") is MeanRouting
        custom, builtin = (
            PointCapA(3, 4, 5, "mean"),
            PointCapA(3, 4, 5, dict(type="dynamic", iterations=1)),
        )
        custom.load_state_dict(builtin.state_dict())
        x, ptr = torch.randn(9, 3), torch.tensor([0, 2, 9])
        assert_close(custom(x, ptr), builtin(x, ptr))
        with pytest.raises(ValueError, match="already registered by DynamicRouting"):
            register_routing("dynamic")(MeanRouting)
    finally:
        del factory.ROUTING_CLASSES["mean"]


def test_unknown_name_suggests_closest_match():
    with pytest.raises(
        ValueError, match=r"Unknown routing 'euclidian'\. Did you mean 'euclidean'\? Choices: ctn"
    ):
        create_routing("euclidian", 1, 1, 1, 1)
