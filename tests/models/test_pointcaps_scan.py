import pytest
import torch
from torch.testing import assert_close

from caps_plugins.models.pointcaps_scan import PointCapsScan, PointCapsScanSegmenter

TINY = dict(samples=(48, 16), widths=(16, 24), depths=(1, 1), neighbor_count=8, head_width=16)
SIZES = [90, 30, 64]  # The second cloud has fewer points than the first level.


def make_batch():
    torch.manual_seed(0)
    batch = torch.repeat_interleave(torch.tensor(SIZES))
    return torch.randn(len(batch), 3, dtype=torch.float64) * torch.tensor([1, 2, 3]), batch


def make_orthogonal_matrix(determinant):
    matrix = torch.linalg.qr(torch.randn(3, 3, dtype=torch.float64)).Q
    return matrix * determinant * matrix.det().sign()


@pytest.mark.parametrize("determinant", [1, -1])
@pytest.mark.parametrize("options", [{}, {"iterations": 1}, {"pooling": "max"}])
def test_scores_are_invariant_and_geometry_is_equivariant(determinant, options):
    pos, batch = make_batch()
    network = PointCapsScan(5, **TINY, **options).double().eval()
    matrix, order = make_orthogonal_matrix(determinant), torch.randperm(len(pos))

    def transform(points):
        return 250 * points @ matrix - 1000

    original = network(None, pos, batch)
    moved = network(None, transform(pos)[order], batch[order])

    assert_close(moved.scores, original.scores)
    assert_close(moved.latent, original.latent)
    assert_close(moved.reconstruction, transform(original.reconstruction))
    actual, expected = moved.geometry, original.geometry
    assert torch.equal(order[actual.part_rows], expected.part_rows)
    assert_close(actual.coupling, expected.coupling)
    assert_close(actual.center, transform(expected.center))
    assert_close(actual.part_centers, transform(pos[expected.part_rows]))
    assert_close(actual.up, expected.up @ matrix)
    assert_close(actual.part_frames[:, :, :2], expected.part_frames[:, :, :2] @ matrix)
    assert_close(actual.part_frames.det(), torch.ones_like(actual.coupling))


def test_segmenter_is_invariant():
    pos, batch = make_batch()
    network = PointCapsScanSegmenter([2, 3], width=16, **TINY).double().eval()
    order, category = torch.randperm(len(pos)), torch.tensor([0, 1, 1])
    moved = 0.01 * pos @ make_orthogonal_matrix(1) + 5

    actual = network(None, moved[order], batch[order], category=category).logits
    expected = network(None, pos, batch, category=category).logits

    assert_close(actual, expected[order])
    assert expected[batch == 0, 2:].isneginf().all()
    assert expected[batch == 0, :2].isfinite().all()


def test_clouds_of_a_batch_are_independent_and_use_their_features():
    pos, batch = make_batch()
    x = torch.rand(len(pos), 2, dtype=torch.float64)
    network = PointCapsScan(5, 2, **TINY).double().eval()

    together = network(x, pos, batch, 4)
    alone = network(x[batch == 1], pos[batch == 1])

    assert_close(together.latent[1:2], alone.latent)
    assert not torch.allclose(network(1 - x, pos, batch).latent, together.latent[:3])
    assert (together.scores[3] == 0).all()


def test_routing_lowers_the_coupling_of_parts_that_disagree():
    pos, batch = make_batch()
    network = PointCapsScan(5, **TINY).double().eval()
    routed = network(None, pos, batch).geometry
    network.routing.iterations = 1
    unrouted = network(None, pos, batch).geometry

    errors = (unrouted.center_votes - unrouted.center[:, None]).norm(dim=2)
    gain = routed.coupling / unrouted.coupling

    assert (gain.gather(1, errors.argmax(dim=1, keepdim=True)) < 1).all()
    assert (gain.gather(1, errors.argmin(dim=1, keepdim=True)) > 1).all()


def test_edge_encoder_pools_equally_in_training_and_evaluation():
    encoder = PointCapsScan(5).backbone.stages[1].edge_encoder
    edges = torch.randn(3, 200, 5, 16)  # More points than one chunk.

    assert_close(encoder.train()(edges), encoder.eval()(edges))


def test_invalid_levels_are_rejected():
    with pytest.raises(ValueError, match="one entry per level"):
        PointCapsScan(5, samples=(32, 16))
    with pytest.raises(ValueError, match="at least neighbor_count=16"):
        PointCapsScan(5, samples=(64, 32, 8))
