import pytest
import torch
from torchvision.transforms.v2 import functional

from caps_plugins.engine.tasks import rand_augment
from caps_plugins.engine.tasks.batch_augmentation import AugmentingPreprocessor
from caps_plugins.engine.tasks.rand_augment import OPERATIONS, apply_operations, apply_rand_augment


def make_images(channels=3):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(30, 200, (2, channels, 20, 40), generator=generator, dtype=torch.uint8)


def apply_operation(images, name, strength):
    """Apply one operation to the first image only."""
    strengths = torch.zeros(len(OPERATIONS), len(images))
    strengths[OPERATIONS.index(name), 0] = strength
    with torch.autocast("cpu"):  # As in a training step.
        return apply_operations(images, strengths)


def warp_image(image, angle=0.0, translate=(0, 0), shear=(0.0, 0.0)):
    bilinear = functional.InterpolationMode.BILINEAR
    return functional.affine(image, angle, list(translate), 1.0, list(shear), bilinear)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("name", "strength", "reference"),
    [
        ("rotate", 0.5, lambda x: warp_image(x, angle=-15.0)),
        ("shear_x", 1.0, lambda x: warp_image(x, shear=(16.699, 0.0))),  # atan(0.3) in degrees
        ("shear_y", 1.0, lambda x: warp_image(x, shear=(0.0, 16.699))),
        ("translate_x", 1.0, lambda x: warp_image(x, translate=(-18, 0))),
        ("translate_y", -1.0, lambda x: warp_image(x, translate=(0, 9))),
        ("brightness", 1.0, lambda x: functional.adjust_brightness(x, 1.9)),
        ("saturation", -1.0, lambda x: functional.adjust_saturation(x, 0.1)),
        ("contrast", 0.5, lambda x: functional.adjust_contrast(x, 1.45)),
        ("sharpness", 1.0, lambda x: functional.adjust_sharpness(x, 1.9)),
        ("autocontrast", -0.1, functional.autocontrast),
        ("posterize", -0.75, lambda x: functional.posterize(x, 5)),
        ("solarize", 0.5, lambda x: functional.solarize(x, 128)),
    ],
)
def test_operation_matches_torchvision_and_leaves_other_images(name, strength, reference, channels):
    images = make_images(channels)
    actual = apply_operation(images, name, strength)
    error = (actual[0].int() - reference(images[0]).int()).abs()
    if name == "sharpness":  # torchvision does not filter the border.
        error = error[:, 1:-1, 1:-1]
    assert error.max() <= 2  # torchvision truncates, twice for saturation and contrast.
    assert torch.equal(actual[1], images[1])


def test_autocontrast_leaves_a_constant_image():
    images = torch.full((1, 3, 4, 4), 77, dtype=torch.uint8)
    assert torch.equal(apply_operation(images, "autocontrast", 1.0), images)


def test_each_image_gets_its_own_operations_and_strengths(monkeypatch):
    monkeypatch.setattr(rand_augment, "apply_operations", lambda images, strengths: strengths)
    torch.manual_seed(0)
    strengths = apply_rand_augment(torch.zeros(3000, 1, 1, 1), operation_count=2, magnitude=0.6)
    assert strengths.count_nonzero(dim=0).tolist() == [2] * 3000
    assert (strengths.count_nonzero(dim=1) - 500).abs().max() < 80
    assert -0.6 <= strengths.min() < -0.59 < 0.59 < strengths.max() <= 0.6


def test_preprocessor_applies_operations_without_reading_values():
    preprocessor = AugmentingPreprocessor(mean=[0.0], std=[1 / 255], operation_count=12)
    images = make_images()
    assert (preprocessor({"images": images}, True)["images"] - images).abs().mean() > 10
    # A meta tensor has no values, so a host read would raise.
    assert apply_rand_augment(images.to("meta"), 2, 0.5).shape == images.shape


@pytest.mark.parametrize(("name", "value"), [("operation_count", 13), ("magnitude", 9)])
def test_preprocessor_rejects_an_invalid_option(name, value):
    with pytest.raises(ValueError, match=f"{name} must be from 0 to .*, got {value}"):
        AugmentingPreprocessor(**{name: value})
