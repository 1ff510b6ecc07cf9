import pytest
import torch

from caps_plugins.engine.tasks.batch_augmentation import AugmentingPreprocessor, apply_mixup


def augment_images(images, training=True, **options):
    preprocessor = AugmentingPreprocessor(mean=[0.0], std=[1 / 255], **options)
    return preprocessor({"images": images}, training)["images"].round()


def test_shift_and_flip_are_per_image_and_training_only():
    images = torch.zeros(300, 1, 5, 8, dtype=torch.uint8)
    images[:, :, 2, 1] = 9
    positions = augment_images(images, shift=1, flip=True).nonzero()
    assert positions[:, 0].tolist() == list(range(300))
    expected = {(row, column) for row in (1, 2, 3) for column in (0, 1, 2, 5, 6, 7)}
    assert set(map(tuple, positions[:, 2:].tolist())) == expected
    assert torch.equal(augment_images(images, False, shift=1, flip=True, erase=1.0), images.float())


def test_erase_replaces_one_box_with_the_given_probability():
    erased_mask = augment_images(torch.zeros(400, 3, 20, 40, dtype=torch.uint8), erase=0.25).any(
        dim=1
    )
    rows, columns = erased_mask.any(dim=2).sum(dim=1), erased_mask.any(dim=1).sum(dim=1)
    assert torch.equal(erased_mask.sum(dim=(1, 2)), rows * columns)
    assert 70 < rows.count_nonzero() < 130
    assert 3 <= rows[rows > 0].min() < rows.max() <= 12


def compute_spot_centroid(**options):
    """Return a spot's centroid as a complex number. It starts 10 pixels right of the center."""
    images = torch.zeros(200, 1, 31, 61, dtype=torch.uint8)
    images[:, :, 14:17, 39:42] = 255
    with torch.autocast("cpu"):  # As in a training step.
        intensity = augment_images(images, **options)[:, 0]
    positions = torch.arange(-30, 31) + 1j * torch.arange(-15, 16)[:, None]
    return (intensity * positions).sum(dim=(1, 2)) / intensity.sum(dim=(1, 2))


def test_rotation_preserves_distances_and_covers_its_range():
    centroid = compute_spot_centroid(rotate=40)
    assert (centroid.abs() - 10).abs().max() < 0.1
    assert (
        -40.5
        < centroid.angle().rad2deg().min()
        < -35
        < 35
        < centroid.angle().rad2deg().max()
        < 40.5
    )


def test_zoom_covers_its_range():
    centroid = compute_spot_centroid(zoom=1.25)
    assert 7.9 < centroid.real.min() < 8.3 < 12 < centroid.real.max() < 12.6
    assert centroid.imag.abs().max() < 1e-3


def test_unwarped_images_are_unchanged():
    images = torch.randint(256, (400, 1, 28, 28), dtype=torch.uint8)
    unchanged_mask = (
        (augment_images(images, rotate=20, zoom=1.2, warp=0.25) == images).flatten(1).all(dim=1)
    )
    assert 270 < unchanged_mask.sum() < 330
    with pytest.raises(ValueError, match="warp must be from 0 to 1, got 25"):
        AugmentingPreprocessor(warp=25)


def test_mixup_blends_images_and_targets_with_one_beta_weight():
    images, target = torch.eye(3).view(3, 1, 1, 3), torch.arange(3)
    weights = []
    for _ in range(1000):
        blended_images, soft_target = apply_mixup(images, target, 3, alpha=0.2)
        weights.append(soft_target[0, 2])
    torch.testing.assert_close(blended_images.view(3, 3), soft_target)
    expected = (1 - weights[-1]) * torch.eye(3) + weights[-1] * torch.eye(3).roll(1, dims=0)
    torch.testing.assert_close(soft_target, expected)
    variance, mean = torch.var_mean(torch.stack(weights))
    assert mean.item() == pytest.approx(0.5, abs=0.04)
    assert variance.item() == pytest.approx(1 / (4 * (2 * 0.2 + 1)), abs=0.015)
    with pytest.raises(ValueError, match="from 0 to 1, got 0 to 2"):
        apply_mixup(images, target, 2, alpha=0.2)
