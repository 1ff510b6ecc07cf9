"""Properties of every layer with every registered routing, and of individual layers."""

import copy
from itertools import product

import pytest
import torch
from mmengine.registry import MODELS
from support.helpers import assert_near
from torch.testing import assert_close
from torch_geometric.nn import GraphConv, MultiAggregation

from caps_plugins import CapsNet, CapsuleClassifier, Capsules, list_routings
from caps_plugins.layers import CapsuleAggregation, CapsuleConv2d, CapsuleLinear, PrimaryCapsules

OUTPUT_SIZES = dict(out_caps=3, out_dim=4)
PTR = torch.tensor([0, 9, 18], device="cpu")

# Each layer's options, and the shape of two samples. The first half of the rows is one sample.
LAYERS = {
    "CapsuleLinear": (dict(in_caps=12, in_dim=4, **OUTPUT_SIZES), (2, 12, 4)),
    "CapsuleConv2d": (
        dict(in_caps=2, in_dim=4, padding=1, stride=2, **OUTPUT_SIZES),
        (2, 4, 3, 2, 4),
    ),
    "CapsuleHead": (dict(in_channels=6, num_classes=3, caps=4, dim=4, class_dim=4), (2, 6, 3, 3)),
    "CapsuleAggregation": (dict(in_channels=4, **OUTPUT_SIZES), (18, 4)),
    "PointCapA": (dict(in_dim=4, **OUTPUT_SIZES), (18, 4)),
    "PointCapB": (dict(in_dim=4, **OUTPUT_SIZES), (2, 3, 5, 4)),
}
UNSUPPORTED = {
    *product(["CapsuleAggregation", "PointCapA", "PointCapB"], ["ctn"]),
    *product(["PointCapB"], ["em", "self"]),
}
SUPPORTED = [pair for pair in product(LAYERS, list_routings()) if pair not in UNSUPPORTED]


def build_layer(name, routing):
    return MODELS.build(
        dict(type=f"caps_plugins.{name}", routing=dict(type=routing), **LAYERS[name][0])
    )


def run_layer(layer, name, x):
    """Return all outputs of the layer, with one row per sample."""
    if name == "CapsuleAggregation":
        return layer(x, ptr=PTR)
    if name == "PointCapA":
        output = layer(x, PTR)
    else:
        output = layer(x if name == "CapsuleHead" else Capsules(x, x[..., 0].sigmoid()))
    return torch.cat([tensor.flatten(1) for tensor in output], dim=1)


@pytest.fixture(params=SUPPORTED, ids="-".join)
def case(request):
    name, routing = request.param
    return build_layer(name, routing), name, 0.5 * torch.randn(LAYERS[name][1])


@pytest.mark.parametrize(("name", "routing"), sorted(UNSUPPORTED))
def test_unsupported_routing_is_rejected_at_construction(name, routing):
    with pytest.raises(ValueError, match=r"cannot .* [Uu]se '"):
        build_layer(name, routing)


def test_gradients_match_finite_differences(case):
    layer, name, x = case
    layer, x = layer.double(), x.double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: run_layer(layer, name, x), x, fast_mode=True)
    output = run_layer(layer, name, x)
    assert all(
        grad.any()
        for grad in torch.autograd.grad(output, layer.parameters(), torch.randn_like(output))
    )


def test_samples_are_independent(case):
    layer, name, x = case
    changed = torch.cat([x[: len(x) // 2], 100 * x[len(x) // 2 :].flip(-1)])
    first, second = run_layer(layer, name, x), run_layer(layer, name, changed)
    assert_close(first[0], second[0])
    assert not torch.allclose(first[1], second[1])


def test_bfloat16_matches_float32(case):
    layer, name, x = case
    bfloat16_layer, x = layer.bfloat16(), x.bfloat16()
    output = run_layer(bfloat16_layer, name, x)
    assert output.dtype == torch.bfloat16
    float32_layer = copy.deepcopy(bfloat16_layer).float()
    assert_near(output, run_layer(float32_layer, name, x.float()))
    with torch.autocast("cpu", torch.bfloat16):
        assert_near(run_layer(float32_layer, name, x.float()).bfloat16(), output)


@pytest.mark.slow
def test_compiles_to_one_graph(case):
    layer, name, x = case
    torch.compiler.reset()
    compiled = torch.compile(run_layer, fullgraph=True, backend="aot_eager")
    assert_close(compiled(layer, name, x), run_layer(layer, name, x))


def test_state_dict_round_trip(case, request):
    layer, name, x = case
    other = build_layer(*request.node.callspec.params["case"])
    assert not torch.allclose(run_layer(other, name, x), run_layer(layer, name, x))
    other.load_state_dict(layer.state_dict())
    assert_close(run_layer(other, name, x), run_layer(layer, name, x))


def test_convolution_routes_each_window():
    conv, dense = CapsuleConv2d(2, 4, 3, 5, kernel_size=2, stride=2), CapsuleLinear(8, 4, 3, 5)
    dense.load_state_dict(conv.state_dict())
    pose = torch.randn(1, 4, 6, 2, 4)
    window = Capsules.from_vectors(pose[:, 2:4, 4:6].flatten(1, 3))
    assert_close(conv(Capsules.from_vectors(pose)).pose[:, 1, 2], dense(window).pose)


def test_primary_capsules_gate_or_squash_poses():
    features = torch.randn(2, 5, 4, 4)
    gated, squashed = PrimaryCapsules(5, 3, 4), PrimaryCapsules(5, 3, 4, activation="squash")
    conv_output = gated.conv(features)[0, :, 1, 2]
    assert_close(
        gated(features).pose[0, 1, 2],
        conv_output[:12].view(3, 4) * conv_output[12:, None].sigmoid(),
    )
    length = squashed.conv(features)[0, :, 1, 2].view(3, 4).norm(dim=1)
    assert_close(squashed(features).activation[0, 1, 2], length**2 / (1 + length**2))


@pytest.mark.parametrize("routing", ["dynamic", "em", "euclidean", "self"])
def test_aggregation_by_index_or_ptr(routing):
    aggregate, x = CapsuleAggregation(4, 3, 2, routing), torch.randn(7, 4)
    index, order = torch.tensor([0, 0, 0, 1, 1, 3, 3]), torch.randperm(7)
    output = aggregate(x, index, dim_size=5)
    assert_close(aggregate(x[order], index[order], dim_size=5), output)
    assert_close(aggregate(x, ptr=torch.tensor([0, 3, 5, 5, 7, 7])), output)
    assert_close(aggregate(x[5:]), output[3:4])
    assert output.any(dim=1).tolist() == [True, True, False, True, False]


def test_aggregation_in_graph_conv_and_multi_aggregation():
    aggregate, x = CapsuleAggregation(6, 3, 2), torch.randn(4, 6)
    conv, edges = GraphConv(6, 5, aggr=aggregate), torch.tensor([[1, 3, 2, 0], [0, 2, 0, 2]])
    assert_close(conv(x, edges)[0], (conv.lin_rel(aggregate(x[1:3])) + conv.lin_root(x[:1]))[0])
    both = MultiAggregation(["mean", aggregate])(x, edges[1])
    assert_close(both[2], torch.cat([x[1::2].mean(dim=0), aggregate(x[1::2])[0]]))


@pytest.mark.parametrize("backbone", ["test_resnet", "test_vit", "test_convnext", "test_mambaout"])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.slow
def test_head_on_timm_backbones(backbone, frozen):
    model = CapsuleClassifier(backbone, 3, frozen=frozen).train()
    before = copy.deepcopy(model.backbone.state_dict())
    model(torch.randn(2, 3, 160, 160)).sum().backward()
    assert all((p.grad is not None) == p.requires_grad for p in model.parameters())  # As DDP needs.
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert all(map(torch.equal, before.values(), model.backbone.state_dict().values())) == frozen


@pytest.mark.slow
def test_capsule_classifier_passes_options_and_reports_the_backbones_preprocessing():
    model = CapsuleClassifier("test_vit", 3, in_chans=1, backbone_options=dict(img_size=32))
    assert model.data_config["input_size"] == (1, 32, 32)
    assert model.data_config["mean"] == model.data_config["std"] == (0.5,)
    assert model(torch.randn(2, 1, 32, 32)).shape == (2, 3)


def test_capsnet_has_the_papers_size_and_decodes_one_class():
    model, images = CapsNet(), torch.rand(1, 1, 28, 28)
    assert sum(parameter.numel() for parameter in model.parameters()) == 8_215_568
    output = model(images, torch.tensor([4]))
    masked = output.pose * (torch.arange(10) == 4)[:, None]
    assert_close(output.reconstruction.flatten(1), model.decoder(masked.flatten(1)))
