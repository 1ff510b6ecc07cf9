"""The poses of NCapsAffine follow the image. Weights are random unless a test says otherwise."""

import math

import pytest
import timm
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from caps_plugins import NCapsAffine
from caps_plugins.data.image_warps import make_affine_matrices
from caps_plugins.models.ncaps.affine import render_templates
from caps_plugins.models.ncaps.pose import compute_vote_loss, route_votes
from caps_plugins.ops.frames import compute_moment_frames, make_grid_points

IDENTITY, NO_SHIFT = torch.eye(2), torch.zeros(2)
BLOB_CENTERS = torch.tensor([[-6.0, -9], [0, -9], [6, -9], [-6, -3], [-6, 3], [-6, 9], [1, 1]])


def draw_object(matrix=IDENTITY, shift=NO_SHIFT, size=72):
    """Return a smooth letter F under an affine map, `[1, 1, size, size]`, without resampling."""
    points = (make_grid_points(size, size, matrix) - shift) @ matrix.inverse().T
    return (torch.cdist(points, BLOB_CENTERS) ** 2 / -18).exp().sum(dim=1).view(1, 1, size, size)


def transform_frames(frames, matrix, shift):
    return matrix @ frames + torch.cat([torch.zeros(2, 2), shift[:, None]], dim=1)


def make_directions(degrees):
    radians = torch.tensor(degrees).deg2rad()
    return torch.stack([radians.cos(), radians.sin()], dim=-1)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return NCapsAffine(1, 10, upright_prior=0.0).eval()


def test_moment_frame_follows_any_affine_map():
    matrix, shift = make_affine_matrices(35, 0.4, 1.3, 0.8), torch.tensor([3.5, -2.0])
    original, actual = (
        compute_moment_frames(image[0], isotropy=0)[0]
        for image in (draw_object(), draw_object(matrix, shift))
    )
    expected = transform_frames(original, matrix, shift)
    assert_close(original[:, 2], BLOB_CENTERS.mean(dim=0), atol=1e-3, rtol=0)
    assert_close(actual[:, 2], expected[:, 2], atol=1e-3, rtol=0)
    # The axes are equal up to a rotation, except for the variance of one pixel.
    assert_close(*(f[:, :2] @ f[:, :2].T for f in (actual, expected)), atol=0.1, rtol=0)


@pytest.mark.parametrize("iterations", [1, 3])
@pytest.mark.parametrize("quarter_turns", [1, 2, 3])
def test_poses_follow_quarter_turns_and_shifts(model, quarter_turns, iterations):
    model.stem.capsule.iterations = iterations
    image, matrix = draw_object(), make_affine_matrices(90 * quarter_turns)
    moved, shift = image.rot90(quarter_turns, (2, 3)).roll((-3, 5), (2, 3)), torch.tensor([5.0, -3])
    original, actual = model.forward_capsules(image), model.forward_capsules(moved)
    tolerances = dict(atol=2e-3, rtol=0)
    expected_frame = transform_frames(original.pose.frame, matrix, shift)
    assert_close(actual.pose.frame, expected_frame, **tolerances)
    # A quarter turn passes each part on to the window that is 3 of 12 positions away.
    part_frames, votes = (
        tensor.roll(-3 * quarter_turns, dims=1)
        for tensor in (original.pose.part_frames, original.pose.votes)
    )
    assert_close(
        actual.pose.part_frames, transform_frames(part_frames, matrix, shift), **tolerances
    )
    assert_close(actual.pose.votes, votes @ matrix.T, **tolerances)
    assert_close(actual.logits, original.logits, **tolerances)


def test_part_poses_follow_scale_and_rotation_between_pixels(model):
    matrix, shift = make_affine_matrices(30, 0, 1.4, 1.4), torch.tensor([1.3, -2.6])
    original, actual = (
        model.forward_capsules(image).pose for image in (draw_object(), draw_object(matrix, shift))
    )
    expected = transform_frames(original.part_frames.roll(-1, dims=1), matrix, shift)
    assert_close(actual.part_frames, expected, atol=0.15, rtol=0)  # Pixels.


def test_logits_ignore_polarity_and_normalization(model):
    image = draw_object()
    assert_close(model(3 - 0.5 * image), model(image), atol=1e-3, rtol=0)


def test_rendering_a_crop_in_its_frame_restores_the_image(model):
    image = draw_object(make_affine_matrices(50, 0.3), torch.tensor([6.0, -4.0]))
    pose = model.forward_capsules(image).pose
    rendered = render_templates(pose.crop, pose.frame[:, None], 72, 72)[:, :, 0]
    coverage = render_templates(torch.ones_like(pose.crop), pose.frame[:, None], 72, 72)[:, :, 0]
    is_in_crop = coverage > 0.999
    assert image[is_in_crop].sum() > 0.9 * image.sum()
    assert_close(rendered[is_in_crop], image[is_in_crop] / image.max(), atol=0.06, rtol=0)


def test_routing_selects_the_votes_that_agree():
    votes = 0.9 * make_directions([[[40.0, 100], [130, 40], [40, 160], [40, 80]]])
    logits, prior = torch.zeros(1, 4, 2), torch.zeros(1, 2)
    mean, uniform = route_votes(votes, logits, prior, iterations=1)
    assert_close(mean, normalize(votes.sum(dim=(1, 2)), dim=1))
    assert (uniform == 0.5).all()
    votes[0, 3, 1] = 0.9 * make_directions(-60.0)
    direction, coupling = route_votes(votes, logits, prior, iterations=8)
    assert_close(direction, make_directions([40.0]), atol=0.01, rtol=0)
    assert (coupling[0, range(4), [0, 1, 0, 0]] > 0.98).all()


@pytest.mark.parametrize("sign", [1, -1])
def test_prior_chooses_between_opposite_orientations(sign):
    votes = 0.9 * make_directions([[[25.0, 205]] * 3])
    prior = torch.tensor([[4.0 * sign, 0]])
    direction, _ = route_votes(votes, torch.zeros(1, 3, 2), prior, iterations=3)
    assert_close(direction, sign * make_directions([25.0]), atol=0.01, rtol=0)


@pytest.mark.slow
def test_votes_trained_on_an_upright_object_find_its_rotation(model):
    capsule, image = model.stem.capsule, draw_object()
    optimizer = torch.optim.Adam(capsule.parameters(), lr=3e-3)
    for _ in range(150):
        optimizer.zero_grad()
        compute_vote_loss(capsule.estimate_pose(image)).backward()
        optimizer.step()
    for degrees in (0, 47, 170, -100):
        frame = capsule.estimate_pose(draw_object(make_affine_matrices(degrees))).frame
        assert normalize(frame[0, :, 0], dim=0) @ make_directions(-float(degrees)) > math.cos(0.2)


@pytest.mark.parametrize("pixel", [0.0, 1.0])
def test_blank_image_and_single_pixel_have_finite_gradients(model, pixel):
    images = torch.full((2, 1, 40, 30), 0.3)
    images[:, :, 7, 9] += pixel
    logits, pose, template = model.train().forward_capsules(images)
    (logits.sum() + compute_vote_loss(pose) + template.sum()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_poses_keep_float32_under_autocast(model):
    expected = model.forward_capsules(draw_object()).pose
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(model.forward_capsules(draw_object()).pose, expected)


@pytest.mark.parametrize(
    "options", [{"iterations": -1}, {"upright_prior": math.nan}, {"parts": 0}, {"crop_size": 0}]
)
def test_invalid_argument_is_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        NCapsAffine(**options)


def test_timm_interfaces_agree():
    model, images = timm.create_model("ncaps_affine").eval(), torch.rand(2, 3, 40, 48)
    assert_close(model.forward_capsules(images).logits, model(images))
    backbone = timm.create_model("ncaps_affine", features_only=True).eval()
    backbone.load_state_dict(
        {key.replace(".", "_", 1): value for key, value in model.state_dict().items()}, strict=False
    )
    assert_close(backbone(images), model.forward_intermediates(images, intermediates_only=True))
