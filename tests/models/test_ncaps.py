from functools import partial

import pytest
import timm
import torch
from PIL import Image
from support.helpers import assert_near
from timm.data import create_transform, resolve_model_data_config
from timm.layers import LayerNorm2d
from timm.models import save_for_hf
from timm.optim import param_groups_layer_decay
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import caps_plugins
from caps_plugins.routing import CTNRouting
from caps_plugins.routing.ctn_reference import compute_literal_ctn

NAMES = ["ncaps", "ncaps_cifar", "ncapsv2_small"]
parametrize_entries = pytest.mark.parametrize("name", NAMES)
SMALL_OPTIONS = dict(
    blocks=[(4, 4, 4), (2, 3, 4), (3, 3, 3), (2, 2, 2)], stem_channels=8, num_classes=7
)


def get_small_options(name):
    return (
        {**SMALL_OPTIONS, "blocks": [(4, 1), (2, 2), (3, 1), (2, 1)]}
        if "v2" in name
        else SMALL_OPTIONS
    )


@pytest.fixture(params=NAMES)
def model(request):
    return timm.create_model(request.param, **get_small_options(request.param)).eval()


@pytest.fixture
def images():
    return torch.randn(2, 3, 96, 100)  # Large enough for the fused gate.


@pytest.mark.parametrize(
    ("name", "sizes", "types", "parameters", "gmacs"),
    [
        ("ncaps", [150, 75, 38, 19, 10], [16, 16, 32, 32], 7.3e6, 2.9),
        ("ncaps_cifar", [16, 8, 4, 2, 1], [64, 48, 48, 48], 27e6, 0.4),
    ],
)
@pytest.mark.slow
def test_entries_match_table_one(name, sizes, types, parameters, gmacs):
    model = timm.create_model(name, device="meta").eval()
    for module in model.modules():
        if isinstance(module, CTNRouting):  # The paper counts the unfolded equations.
            module.forward = partial(compute_literal_ctn, module)
    image = torch.empty(8, *model.default_cfg["input_size"], device="meta")
    with FlopCounterMode(display=False) as counter:
        maps = model.forward_intermediates(image, intermediates_only=True)
    assert [m.shape[-1] for m in maps] == sizes
    assert [m.shape[1] / 17 for m in maps[1:]] == types
    assert sum(p.numel() for p in model.parameters()) == pytest.approx(parameters, rel=0.05)
    assert counter.get_total_flops() / 8 / 2e9 == pytest.approx(gmacs, rel=0.15)


@pytest.mark.parametrize("name", [*NAMES, "ncapsv2_nano", "ncapsv2_tiny"])
@pytest.mark.slow
def test_factory_arguments_give_pooled_features(name):
    model = timm.create_model(name, num_classes=0, in_chans=1, drop_path_rate=0.1, drop_rate=0.1)
    features = model(torch.randn(2, 1, 33, 40))
    assert features.shape == (2, model.head_hidden_size)
    assert not torch.allclose(*features)


def test_samples_are_independent(model, images):
    images[1] *= 100
    assert_close(model(images)[:1], model(images[:1]))


def test_checkpointing_gives_every_parameter_the_same_gradient(model, images):
    baseline = torch.autograd.grad(model(images).square().sum(), model.parameters())
    model.set_grad_checkpointing()
    assert_close(torch.autograd.grad(model(images).square().sum(), model.parameters()), baseline)
    assert all(grad.any() for grad in baseline)


def test_drop_path_skips_whole_samples_in_training_only():
    layer = timm.create_model("ncaps", drop_path_rate=0.5, **SMALL_OPTIONS).blocks[3].first
    capsules = caps_plugins.Capsules(torch.randn(200, 2, 2, 2, 16), torch.rand(200, 2, 2, 2))
    is_unchanged = (layer(capsules).pose == capsules.pose).flatten(1)
    assert 70 < is_unchanged.all(dim=1).sum() == is_unchanged.any(dim=1).sum() < 130
    assert not (layer.eval()(capsules).pose == capsules.pose).any()


@parametrize_entries
def test_features_only_equals_intermediates_and_survives_pruning(name, images):
    torch.manual_seed(1)
    full = timm.create_model(name, **get_small_options(name)).eval()
    maps = full.forward_intermediates(images, intermediates_only=True)
    torch.manual_seed(1)
    backbone = timm.create_model(name, features_only=True, **get_small_options(name)).eval()
    assert_close(backbone(images), maps)
    assert backbone.feature_info.channels() == [m.shape[1] for m in maps]
    full.prune_intermediate_layers([0, 2])
    assert_close(full(images), maps[2])


def test_reset_classifier_keeps_features_and_dtype(model, images):
    features = model.forward_head(model.forward_features(images), pre_logits=True)
    model.reset_classifier(0)
    assert_close(model(images), features)
    model.double().reset_classifier(3)
    assert_near(model(images.double()), model.get_classifier()(features.double()), 1e-4)


@pytest.mark.parametrize(
    "convert",
    [
        lambda model: timm.models.create_feature_extractor(model, {"head.fc": "output"}),
        lambda model: torch.compile(model, fullgraph=True, backend="aot_eager"),
    ],
    ids=["fx", "compile"],
)
@pytest.mark.slow
def test_traced_models_match_eager(model, images, convert):
    output = convert(model)(images)
    assert_close(output["output"] if isinstance(output, dict) else output, model(images))


def test_bfloat16_matches_float32(model, images):
    expected = model(images)
    logits = model.bfloat16()(images.bfloat16())
    assert logits.dtype == torch.bfloat16
    assert_near(logits, expected)


@parametrize_entries
def test_local_dir_round_trip(name, images, tmp_path):
    model = timm.create_model(name, **get_small_options(name)).eval()
    save_for_hf(model, tmp_path, model_args=get_small_options(name), safe_serialization=True)
    assert_close(
        timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()(images), model(images)
    )


def test_layer_decay_rises_with_depth(model):
    groups = param_groups_layer_decay(model, layer_decay=0.5)
    scale = {p: group["lr_scale"] for group in groups for p in group["params"]}
    scales = [scale[next(part.parameters())] for part in (model.stem, *model.blocks, model.head)]
    assert scales == [0.5**depth for depth in (5, 4, 3, 2, 1, 0)]


def test_v2_control_has_equal_parameter_count():
    routed, baseline = (caps_plugins.NCapsV2(routing=routing) for routing in ("ctn", None))
    sizes = [sum(p.numel() for p in model.parameters()) for model in (routed, baseline)]
    assert sizes[1] == pytest.approx(sizes[0], rel=0.05)
    assert not any(isinstance(module, CTNRouting) for module in baseline.modules())


def test_invalid_input_is_rejected(model):
    with pytest.raises(RuntimeError, match="No pretrained weights exist for ncaps"):
        timm.create_model("ncaps", pretrained=True)
    with pytest.raises(ValueError, match=r"\[B, C=3, H, W\], got \[1, 1, 8, 8\]"):
        model(torch.zeros(1, 1, 8, 8))


@pytest.mark.parametrize("name", timm.list_models("ncaps*"))
def test_entry_takes_class_count_from_saved_config(name):
    with torch.device("meta"):
        saved = timm.create_model(name, pretrained_cfg_overlay=dict(num_classes=7))
        default = timm.create_model(name)
    assert saved.num_classes == 7
    assert default.num_classes == (1000 if name in ("ncaps", "ncapsv2_small") else 10)


@parametrize_entries
@pytest.mark.parametrize("output_stride", [8, 16, 32])
def test_output_stride_limits_the_feature_strides(name, output_stride):
    options = dict(output_stride=output_stride, features_only=True, **get_small_options(name))
    backbone = timm.create_model(name, **options).eval()
    expected = [min(2**level, output_stride) for level in range(1, 6)]
    assert backbone.feature_info.reduction() == expected
    assert [64 // level.shape[2] for level in backbone(torch.randn(1, 3, 64, 64))] == expected


def test_dilated_network_samples_the_strided_networks_features():
    options = dict(
        blocks=[(2, 1)] * 3, routing=None, num_classes=0
    )  # CTN normalizes over positions.
    strided, dilated = (caps_plugins.NCapsV2(output_stride=n, **options).eval() for n in (None, 4))
    dilated.load_state_dict(strided.state_dict())
    images = torch.randn(1, 3, 64, 64)
    assert_close(dilated.forward_features(images)[..., ::4, ::4], strided.forward_features(images))
    with pytest.raises(ValueError, match="stem_stride=2 times a power of 2, got 12"):
        caps_plugins.NCapsV2(output_stride=12)


@parametrize_entries
@pytest.mark.parametrize(
    ("norm_layer", "act_layer"), [("layernorm2d", "silu"), (LayerNorm2d, nn.SiLU)]
)
def test_norm_layer_and_act_layer_replace_the_defaults(name, norm_layer, act_layer):
    options = dict(norm_layer=norm_layer, act_layer=act_layer, img_size=48)
    model = timm.create_model(name, **options, **get_small_options(name))
    types = {type(module) for module in model.modules()}
    assert {LayerNorm2d, nn.SiLU} <= types
    assert not types & {nn.BatchNorm2d, nn.ReLU, nn.GELU, timm.layers.GELU}
    model(torch.randn(2, 3, 48, 48)).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_pretrained_entry_accepts_the_inputs_of_timms_scripts():
    gray, rgb = (timm.create_model("ncapsv2_nano", True, in_chans=n).eval() for n in (None, 3))
    image = Image.fromarray(torch.randint(256, (28, 28), dtype=torch.uint8).numpy())
    logits = []
    for model, mode in ((gray, "L"), (rgb, "RGB")):
        transform = create_transform(**resolve_model_data_config(model))
        logits.append(model(transform(image.convert(mode))[None]))
    assert_near(*logits)


def test_label_names_are_the_zoo_entrys_until_the_class_count_changes():
    expected = caps_plugins.create_model("ncapsv2_nano_fashion_mnist").classes
    original, resized = (timm.create_model("ncapsv2_nano", True, num_classes=n) for n in (10, 3))
    assert list(original.pretrained_cfg["label_names"]) == expected
    assert "label_names" not in resized.pretrained_cfg


@pytest.mark.slow
def test_inductor_matches_eager_outputs_and_gradients():
    model = caps_plugins.NCapsV2(num_classes=3, blocks=[(2, 1)], stem_channels=8)
    images, results = torch.randn(2, 3, 64, 64), []
    for run in (torch.compile(model, fullgraph=True, backend="inductor"), model):
        logits = run(images)
        gradients = torch.autograd.grad(logits.square().sum(), model.parameters())
        results.append((logits, torch.cat([gradient.flatten() for gradient in gradients])))
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected)
