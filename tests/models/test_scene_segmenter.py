import pytest
import torch
from torch.testing import assert_close

from caps_plugins import PointCapsSceneSegmenter

pytestmark = pytest.mark.slow
each_routing = pytest.mark.parametrize("routing", ["euclidean", None])


def make_model(routing):
    sizes = dict(samples=[32, 16], widths=[8, 8], depths=[1, 0], width=8, parts=4)
    return PointCapsSceneSegmenter(3, 2, routing=routing, **sizes)


@each_routing
def test_logits_do_not_depend_on_point_order_or_other_clouds(routing):
    model, x, pos = make_model(routing).eval(), torch.randn(105, 2), torch.randn(105, 3)
    batch, order = (torch.arange(105) >= 100).long(), torch.randperm(105)
    expected = torch.cat([model(x[:100], pos[:100]), model(x[100:], pos[100:])])
    assert_close(model(x[order], pos[order], batch[order]), expected[order])


@each_routing
def test_every_parameter_gets_a_gradient(routing):
    model = make_model(routing)
    logits = model(torch.randn(200, 2), torch.randn(200, 3), torch.arange(200) // 50)
    logits.backward(torch.randn_like(logits))
    assert [name for name, p in model.named_parameters() if not p.grad.any()] == []


def test_input_statistics_are_those_of_all_training_batches():
    model, x = make_model(None), torch.randn(4, 50, 2) + 3 * torch.randn(4, 1, 2)
    for features in x:
        model(features, torch.randn(50, 3))
    model.eval()(100 * x[0], torch.randn(50, 3))
    variance, mean = torch.var_mean(x, dim=(0, 1), correction=0)
    assert_close(model.input_norm(x[0]), (x[0] - mean) / variance.sqrt())


@pytest.mark.parametrize("point_count", [5, 200])
def test_backbone_receives_the_mean_embedding_around_each_sampled_point(point_count, monkeypatch):
    model, calls = make_model(None).eval(), []
    embed = model.backbone.embed
    monkeypatch.setattr(model.backbone, "embed", lambda *args: calls.append(args) or embed(*args))
    model.stem.register_forward_hook(lambda module, inputs, output: calls.append(output.relu()))
    pos = torch.randn(point_count, 3)
    model(torch.randn(point_count, 2), pos)
    embedding, (features, sample, *_) = calls
    nearest = sample[(pos[:, None] - sample).norm(dim=2).argmin(dim=1)]
    expected = [embedding[(nearest == point).all(dim=1)].mean(dim=0) for point in sample]
    assert_close(features, torch.stack(expected))
    assert torch.equal(embed(features, sample).sample[0], sample)


def test_positions_suffice_and_autocast_is_supported():
    model = PointCapsSceneSegmenter(3, samples=[32, 16], widths=[8, 8], depths=[0, 0]).eval()
    pos = torch.randn(100, 3)
    expected = model(None, pos)
    with torch.autocast("cpu"):
        assert_close(model(None, pos).float(), expected, atol=0.02, rtol=0)
