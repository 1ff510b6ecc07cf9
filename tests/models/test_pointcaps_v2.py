import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from caps_plugins import PointCapsV2, PointCapsV2Segmenter
from caps_plugins.losses import ChamferLoss, LogLoss
from caps_plugins.models.pointcaps_v2.interpolation import interpolate, interpolate_to_input
from caps_plugins.models.pointcaps_v2.patches import make_bezier_basis
from caps_plugins.models.pointcaps_v2.stem import compute_surface_features

SMALL_OPTIONS = dict(
    samples=(32, 8), widths=(8, 16), depths=(1, 1), neighbours=4, parts=4, part_dim=8
)


def make_clouds(*sizes, channels=0):
    pos = torch.cat([torch.randn(size, 3) * torch.rand(3) for size in sizes])
    batch = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    return torch.randn(len(pos), channels) if channels else None, pos, batch


def estimate_statistics(model, channels=0):
    """Estimate running statistics, so that outputs differ between clouds in eval mode."""
    for _ in range(30):
        model(*make_clouds(*[40] * 8, channels=channels))
    return model.eval()


def test_parameter_count_is_within_limit():
    assert sum(p.numel() for p in PointCapsV2(40).parameters()) <= 1.8e6


@pytest.mark.parametrize("size", [90, 11])  # More points than it samples, and fewer.
def test_results_are_invariant_to_batch_order_and_repetition(size):
    model = estimate_statistics(PointCapsV2(5, 2, num_points=30, **SMALL_OPTIONS), channels=2)
    x, pos, batch = make_clouds(size, 17, channels=2)
    latent = model.encode(x, pos, batch)
    assert not torch.allclose(latent[0], latent[1], atol=0.1)
    pos[size:] *= 100
    assert_close(model.encode(x[:size].repeat(3, 1), pos[:size].repeat(3, 1)), latent[:1])
    order = torch.randperm(len(pos))
    shuffled = x[order], pos[order], batch[order]
    assert_close(model(*shuffled).reconstruction[:1], model.decode(latent[:1]))
    coupling = model.backbone.coupling(x, pos, batch)
    assert_close(model.backbone.coupling(*shuffled), coupling[order])
    assert_close(coupling.sum(dim=1), torch.ones(len(pos)))


def test_control_has_equal_parameter_count_and_max_pools_votes():
    routed, control = (
        PointCapsV2(5, routing=name, **SMALL_OPTIONS) for name in ("euclidean", None)
    )
    assert len({sum(p.numel() for p in model.parameters()) for model in (routed, control)}) == 1
    backbone, inputs = estimate_statistics(control).backbone, make_clouds(50, 17)
    votes = backbone.parts.votes(backbone.child_norm(backbone.embed(*inputs).features[-1]))
    assert_close(control(*inputs).pose.flatten(1), functional.silu(votes.amax(dim=1)))
    with pytest.raises(ValueError, match="routing=None, so it does not assign points to parts"):
        backbone.coupling(*inputs)


def test_empty_cloud_scores_zero_and_single_point_has_finite_gradient():
    model = PointCapsV2(5, **SMALL_OPTIONS)
    scores = model.eval()(*make_clouds(20, 0, 1), 4).scores
    assert_close(scores.sum(dim=1), torch.tensor([1.0, 0, 1, 0]))
    model.train()(None, torch.ones(1, 3)).scores[0, 0].backward()
    assert model.classifier[0].weight.grad.isfinite().all()


@pytest.mark.slow
def test_training_fits_classes_and_shapes_with_every_parameter():
    model, (_, pos, batch) = (
        PointCapsV2(4, num_points=40, drop_path_rate=0.1, **SMALL_OPTIONS),
        make_clouds(*[40] * 4),
    )
    optimizer, distances = torch.optim.Adam(model.parameters(), 1e-2), []
    for _ in range(40):
        output = model(None, pos, batch)
        distances.append(ChamferLoss()(output.reconstruction, pos.view(4, 40, 3)))
        optimizer.zero_grad()
        (LogLoss()(output.scores, torch.arange(4)) + distances[-1]).backward()
        optimizer.step()
    assert output.scores.argmax(dim=1).tolist() == [0, 1, 2, 3]
    assert distances[-1] < 0.3 * distances[0]
    assert all(p.grad is not None and p.grad.any() for p in model.parameters())


def test_reset_parameters_reinitializes_every_weight():
    model = PointCapsV2Segmenter([2, 3], **SMALL_OPTIONS)
    for parameter in model.parameters():
        parameter.data.fill_(7)
    model.reset_parameters()
    assert not any((p == 7).any() for p in model.parameters())


def test_point_logits_are_invariant_to_batch_order_and_repetition():
    model, (_, pos, batch) = (
        estimate_statistics(PointCapsV2Segmenter([3, 2], **SMALL_OPTIONS)),
        make_clouds(50, 17),
    )
    category, order = torch.tensor([0, 1]), torch.randperm(67)
    logits = model(None, pos, batch, category=category).logits
    assert torch.equal(logits.isfinite(), torch.tensor([0, 0, 0, 1, 1]) == batch[:, None])
    assert_close(model(None, pos[order], batch[order], category=category).logits, logits[order])
    assert_close(model(None, pos[50:].repeat(2, 1), category=category[1:]).logits[:17], logits[50:])


@pytest.mark.slow
def test_compiles_to_one_graph():
    model, inputs = estimate_statistics(PointCapsV2(5, **SMALL_OPTIONS)), (*make_clouds(50, 17), 2)
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(*inputs), model(*inputs))


def test_surface_features_of_a_flat_cross_match_worked_values():
    pos = 5 + 3 * torch.tensor([[[0.0, 0, 0], [1, 0, 0], [-1, 0, 0], [0, 1, 0], [0, -1, 0]]])
    center, edge = compute_surface_features(pos, torch.arange(5).expand(1, 5, 5))[0, :2]
    assert_close(center, torch.tensor([0.5, 0.5, 0, 0, 0, 0, 0, 0, 0]))
    assert_close(edge[6:], torch.tensor([-0.5, 0, 0]))


def test_interpolation_weights_by_inverse_squared_distance():
    points = torch.tensor([[[0.0, 0, 0], [3, 0, 0]]])
    queries, values = torch.tensor([[3.0, 0, 0], [1, 0, 0]]), torch.tensor([[[10.0], [20]]])
    actual = interpolate(values, points, queries, torch.tensor([0, 2]))
    assert_close(actual, torch.tensor([[20.0], [12]]))


def test_planar_control_grid_gives_evenly_spaced_points():
    side = torch.linspace(0, 1, 4)
    square = make_bezier_basis(32) @ torch.cartesian_prod(side, side)
    assert_close(square[:, 0], (torch.arange(32) + 0.5) / 32)
    assert torch.pdist(square).min() > 0.1


def test_log_loss_is_cross_entropy():
    logits, target = torch.randn(6, 4), torch.randint(4, (6,))
    expected = functional.cross_entropy(logits, target, label_smoothing=0.2)
    assert_close(LogLoss(label_smoothing=0.2)(logits.softmax(dim=1), target), expected)
    assert LogLoss()(torch.eye(2), torch.arange(2)) == 0


def test_invalid_input_is_rejected():
    with pytest.raises(ValueError, match="one entry for each level, got 2, 3 and 3"):
        PointCapsV2(5, samples=(64, 32))
    with pytest.raises(ValueError, match=">= neighbours=16"):
        PointCapsV2(5, samples=(64, 32, 8))
    with pytest.raises(ValueError, match="Build the model with in_channels=3"):
        PointCapsV2(5, **SMALL_OPTIONS)(*make_clouds(9, channels=3))


@pytest.mark.parametrize("routing", ["euclidean", None])
def test_point_features_contain_each_levels_features_and_the_part_context(routing):
    backbone = estimate_statistics(PointCapsV2(5, routing=routing, **SMALL_OPTIONS)).backbone
    inputs = make_clouds(50, 17)
    features, levels = backbone.point_features(*inputs), backbone.embed(*inputs)
    assert features.shape == (67, backbone.point_dim)
    assert_close(
        features[:, :24],
        torch.cat([interpolate_to_input(levels, x) for x in levels.features], dim=1),
    )
    coupling = backbone.coupling(*inputs) if routing else torch.full((67, 4), 0.25)
    expected = (coupling[..., None] * backbone(*inputs).pose[inputs[2]]).sum(dim=1)
    assert_close(features[:, 24:], expected)
