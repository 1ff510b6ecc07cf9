import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from torch_geometric.data import Batch, Data

from caps_plugins import Capsules, PointCaps, PointCapsBackbone
from caps_plugins.layers import PointCapA, PointCapB
from caps_plugins.losses import ChamferLoss, MarginLoss
from caps_plugins.models import latents, pointcaps
from caps_plugins.models.pointcaps_segmenters import PointCapsProbe, PointCapsSegmenter
from caps_plugins.ops import route
from caps_plugins.ops.routing.reference import compute_point_votes

SMALL_OPTIONS = dict(
    num_points=32, parts=8, stem_dim=16, entity_dim=8, class_dim=8, decoder_width=8
)


def make_clouds(*sizes):
    return Batch.from_data_list([Data(pos=torch.randn(size, 3) * torch.rand(3)) for size in sizes])


@pytest.fixture
def model():
    """A model with estimated running statistics, so that scores differ between clouds."""
    network, data = PointCaps(5, **SMALL_OPTIONS), make_clouds(*[30] * 8)
    for _ in range(40):
        network(None, data.pos, data.batch)
    return network.eval()


def test_parameter_and_flop_counts_match_paper():
    model, reference = PointCaps(40).eval(), dict(type="euclidean", backend="torch")
    assert sum(p.numel() for p in model.parameters()) == pytest.approx(3.52e6, rel=0.1)
    with FlopCounterMode(display=False) as counter:
        PointCaps(40, routing=reference).eval()(None, torch.randn(1024, 3))
    assert 400e6 < counter.get_total_flops() <= 615e6


def test_scores_are_invariant_to_batch_order_and_repetition(model):
    data = make_clouds(40, 17)
    data.pos[40:] *= 100
    scores = model(None, data.pos, data.batch).scores
    assert not torch.allclose(scores[0], scores[1], atol=1e-2)
    assert_close(model(None, data.pos[:40]).scores, scores[:1])
    assert_close(model(None, data.pos[:40].repeat(3, 1)).scores, scores[:1])
    order = torch.randperm(57)
    assert_close(model(None, data.pos[order], data.batch[order]).scores[0], scores[0])


def test_unsorted_batch_equals_sorted(model):
    pos, order = torch.randn(4, 3), [1, 3, 0, 2]
    unsorted_inputs, sorted_inputs = (
        (None, pos, torch.tensor([1, 0, 1, 0])),
        (None, pos[order], torch.tensor([0, 0, 1, 1])),
    )
    assert_close(model(*unsorted_inputs), model(*sorted_inputs))
    for per_point in (model.backbone.coupling, model.backbone.point_features):
        assert_close(per_point(*unsorted_inputs)[order], per_point(*sorted_inputs))


def test_point_features_contain_coupling_weighted_part_poses(model):
    data = make_clouds(40, 17)
    inputs, backbone = (None, data.pos, data.batch), model.backbone
    parts = backbone(*inputs).pose[data.batch, :8]
    mixed = (backbone.coupling(*inputs)[..., None] * parts).sum(dim=1)
    features = backbone.point_features(*inputs)
    assert features.shape[1] == backbone.point_dim
    assert_close(features, torch.cat([backbone.embed(*inputs).late, mixed], dim=1))


def test_stem_processes_large_cloud_in_blocks(model, monkeypatch):
    pos, sizes = torch.randn(50, 3), []
    expected = model(None, pos)
    monkeypatch.setattr(pointcaps, "_STEM_BLOCK_SIZE", 16)
    model.backbone.stem_late.register_forward_hook(lambda _, __, rows: sizes.append(len(rows)))
    with torch.no_grad():
        assert_close(model(None, pos), expected)
        model.train()(None, pos)  # Batch norm needs all points at once.
    assert sizes == [16, 16, 16, 2, 50]


def test_encode_and_decode_match_forward(model):
    data = make_clouds(40, 17)
    inputs = None, data.pos, data.batch
    output, latent, features = model(*inputs), model.encode(*inputs), model.backbone.embed(*inputs)
    assert_close(latent, output.latent)
    assert_close(model.decode(latent, features), output.reconstruction)
    with pytest.warns(UserWarning, match="Train with skip=False"):
        model.decode(latent)
    with pytest.raises(ValueError, match="features must be None"):
        PointCaps(5, skip=False, **SMALL_OPTIONS).decode(latent, features)


@pytest.mark.slow
def test_segmenter_compiles_to_one_graph():
    model, data = PointCapsSegmenter([3, 2], parts=8, stem_dim=16).eval(), make_clouds(40, 17)
    compiled, inputs = (
        torch.compile(model, fullgraph=True, backend="eager"),
        (None, data.pos, data.batch, 2),
    )
    assert_close(compiled(*inputs), model(*inputs))


def test_latent_sweep_interpolation_and_perturbation():
    start, end = torch.tensor([0.6, 0.0]), torch.tensor([0.0, 0.8])
    assert_close(latents.sweep(start, 1, [-1, 0.5]), torch.tensor([[0.6, -0.6], [0.6, 0.3]]))
    middle = torch.tensor([0.42, 0.56])  # Of length 0.7, where a straight line has 0.5.
    assert_close(latents.interpolate(start, end, 3), torch.stack([start, middle, end]))

    change = latents.perturb(end.expand(200, 2), 0.25) - end
    assert change.count_nonzero(dim=1).tolist() == [1] * 200
    assert_close(change.amax(dim=0), torch.tensor([0.2, 0.2]), atol=0.02, rtol=0)
    assert_close(change.amin(dim=0), torch.tensor([-0.2, -0.2]), atol=0.02, rtol=0)

    gains = torch.tensor([1.0, -3.0, 2.0])
    assert latents.find_strongest_dims(lambda rows: (rows * gains)[:, None], torch.ones(3)) == [
        1,
        2,
        0,
    ]


@pytest.mark.parametrize("network_class", [PointCapsProbe, PointCapsSegmenter])
def test_point_logits_are_invariant_to_batch_order_and_repetition(network_class):
    model, data = (
        network_class([3, 2], num_points=32, parts=8, stem_dim=16).eval(),
        make_clouds(40, 17),
    )
    for parameter in model.head.parameters():
        torch.nn.init.normal_(parameter)
    category, order = torch.tensor([0, 1]), torch.randperm(57)
    logits = model(None, data.pos, data.batch, category=category).logits
    assert torch.equal(logits.isfinite(), torch.tensor([0, 0, 0, 1, 1]) == data.batch[:, None])
    shuffled = model(None, data.pos[order], data.batch[order], category=category)
    assert_close(shuffled.logits, logits[order])
    repeated = model(None, data.pos[40:].repeat(2, 1), category=category[1:])
    assert_close(repeated.logits[:17], logits[40:])

    with torch.autocast("cpu", torch.bfloat16):
        autocast_logits = model(None, data.pos, data.batch, category=category).logits
    assert (autocast_logits.argmax(dim=1) == logits.argmax(dim=1)).float().mean() > 0.9


def test_empty_last_cloud_keeps_its_row(model):
    scores = model(None, torch.randn(3, 3), torch.tensor([0, 0, 1]), dim_size=3).scores
    assert (scores > 0).all(dim=1).tolist() == [True, True, False]
    assert not scores[2].any()


def test_masks_by_the_true_class_only_in_training(model):
    data = make_clouds(20, 20)
    predicted = model(None, data.pos, data.batch).scores.argmax(dim=1)
    target = (predicted + 1) % 5
    for training, decoded_classes in ((False, predicted), (True, target)):
        output = model.train(training)(None, data.pos, data.batch, target=target)
        assert_close(output.latent, output.pose[[0, 1], decoded_classes])


@pytest.mark.parametrize("skip", [False, True])
def test_decoder_without_skip_uses_only_latent(skip):
    model = PointCaps(5, skip=skip, **SMALL_OPTIONS).eval()
    output = model(None, torch.randn(50, 3))
    assert torch.allclose(output.reconstruction, model.decoder(output.latent)) != skip


@pytest.mark.parametrize("sizes", [(20,), (20, 45, 3)])
def test_every_parameter_gets_a_gradient(sizes):
    model, data, target = (
        PointCaps(5, 3, **SMALL_OPTIONS),
        make_clouds(*sizes),
        torch.arange(len(sizes)),
    )
    output = model(torch.randn_like(data.pos), data.pos, data.batch, target=target)
    loss = ChamferLoss()(output.reconstruction, torch.randn(len(sizes), 9, 3))
    (loss + MarginLoss()(output.scores, target)).backward()
    assert [name for name, p in model.named_parameters() if not p.grad.any()] == []


@pytest.mark.parametrize("points", [64, 1152, 8192])
@pytest.mark.slow
def test_scores_start_unsaturated(points):
    data = make_clouds(*[points] * 4)
    scores = PointCaps(10)(None, data.pos, data.batch).scores
    assert scores.min() > 0.02
    assert scores.max() < 0.8


def test_point_cap_a_matches_paper_at_reference_count():
    layer, x = PointCapA(6, 4, 5, reference_points=30), torch.randn(30, 6)
    votes = compute_point_votes(x[None], layer.routing.weight, layer.routing.bias)
    assert_close(layer(x, torch.tensor([0, 30])).pose, route(votes, backend="torch"))


def test_point_cap_b_is_equivariant_to_entity_order():
    layer, capsules, order = (
        PointCapB(6, 3, 5),
        Capsules.from_vectors(torch.randn(2, 7, 4, 6)),
        torch.randperm(7),
    )
    assert_close(
        layer(Capsules(*(t[:, order] for t in capsules))).pose, layer(capsules).pose[:, order]
    )


@pytest.mark.slow
def test_compiles_to_one_graph(model):
    data = make_clouds(40, 17)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(compiled(None, data.pos, data.batch, 2), model(None, data.pos, data.batch))


@pytest.mark.parametrize("network_class", [PointCaps, PointCapsProbe, PointCapsSegmenter])
def test_reset_parameters_reinitializes_every_weight(network_class):
    model = (
        network_class(5, **SMALL_OPTIONS)
        if network_class is PointCaps
        else network_class([3, 2], parts=8)
    )
    for parameter in model.parameters():
        parameter.data.fill_(7)
    model.reset_parameters()
    assert not any((parameter == 7).any() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((None, torch.zeros(2, 9, 3)), r"pos must have shape \[T, C=3\], got \[2, 9, 3\]"),
        ((None, torch.zeros(0, 3)), "got an empty cloud"),
        (
            (None, torch.zeros(4, 3).double()),
            r"weights. dtype torch.float32, got torch.float64",
        ),
        ((torch.zeros(4, 3), torch.zeros(4, 3)), "Build the model with in_channels=3"),
        ((None, torch.zeros(4, 3), torch.zeros(3).long()), r"batch must have shape \[T=4\]"),
        (
            (None, torch.zeros(2, 3), torch.tensor([0, 5]), 2),
            "cloud indices from 0 to 1, got 0 to 5",
        ),
    ],
)
def test_invalid_input_is_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        PointCapsBackbone()(*arguments)
