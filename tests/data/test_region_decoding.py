from io import BytesIO

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torchvision.transforms import v2

from caps_plugins.data import ImageFolder, load_image
from caps_plugins.data.image_folder import load_transformed_image
from caps_plugins.io import read_image
from caps_plugins.io.images import read_image_region


def encode_image(file_format="JPEG", mode="RGB", orientation=1, seed=0):
    """Return a smooth image of 403 x 301 pixels."""
    pixels = np.random.default_rng(seed).integers(256, size=(4, 5, 3), dtype=np.uint8)
    exif, file = Image.Exif(), BytesIO()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(pixels).resize((403, 301)).convert(mode).save(file, file_format, exif=exif)
    return file.getvalue()


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    "options", [{}, {"mode": "L"}, {"mode": "CMYK"}, {"orientation": 6}, {"file_format": "PNG"}]
)
def test_crop_without_reduction_equals_the_unmerged_pipeline(options, channels):
    content = encode_image(**options)
    pipeline = v2.Compose([v2.RandomResizedCrop((210, 220)), v2.RandomHorizontalFlip()])
    for seed in range(3):
        torch.manual_seed(seed)
        actual = load_transformed_image(BytesIO(content), pipeline, channels, None, name="image")
        torch.manual_seed(seed)
        assert torch.equal(actual, pipeline(load_image(BytesIO(content), channels)))


@pytest.mark.parametrize(
    ("min_size", "factor"), [((121, 10), 1), ((10, 160), 2), ((40, 40), 4), ((1, 1), 8)]
)
def test_jpeg_region_is_reduced_as_far_as_min_size_allows(min_size, factor):
    content = encode_image()
    actual = read_image_region(BytesIO(content), lambda *_: (16, 40, 240, 320), min_size)
    region = read_image(BytesIO(content))[16:256, 40:360]
    expected = np.asarray(Image.fromarray(region).reduce(factor))
    assert actual.shape == (240 // factor, 320 // factor, 3)
    assert np.abs(actual.astype(int) - expected).mean() < 2


def test_truncated_jpeg_is_an_error_that_names_the_file():
    file = BytesIO(encode_image()[:2000])
    with pytest.raises(ValueError, match=r"cat\.jpg is not a readable image"):
        load_transformed_image(file, v2.RandomResizedCrop(32), 3, None, name="cat.jpg")


def test_subclass_with_a_custom_sample_method_is_not_bypassed(tmp_path):
    class BlackImages(ImageFolder):
        def sample(self, index):
            return torch.zeros_like(super().sample(index))

    for seed, split in enumerate(("train", "test")):
        (directory := tmp_path / split / "cat").mkdir(parents=True)
        (directory / "0.jpg").write_bytes(encode_image(seed=seed))
    options = {"val_fraction": 0, "transform": v2.RandomResizedCrop(8)}
    assert ImageFolder(tmp_path, **options)[0][0].any()
    assert not BlackImages(tmp_path, **options)[0][0].any()
