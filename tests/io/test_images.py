"""Images with more than 8 bits per sample."""

import struct
import zlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from caps_plugins.io import read_bit_depth, read_image

LEVELS = np.arange(256, dtype=np.uint16).reshape(16, 16)


def encode_rgb_png(values):
    header = struct.pack(">IIBBBBB", *values.shape[1::-1], 16, 2, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (b"IHDR" + header, b"IDAT" + data, b"IEND")
    )


@pytest.mark.parametrize("bit_depth", [8, 12, 16])
@pytest.mark.parametrize("suffix", ["png", "tiff", "pgm"])
def test_grayscale_range_is_preserved(tmp_path, suffix, bit_depth):
    Image.fromarray(LEVELS << (bit_depth - 8)).save(path := tmp_path / f"a.{suffix}")
    assert read_bit_depth(path) == bit_depth
    assert_array_equal(read_image(path, 1, bit_depth=bit_depth)[..., 0], LEVELS)


@pytest.mark.parametrize("bit_depth", [8, 12, 16])
def test_color_range_is_preserved(tmp_path, bit_depth):
    expected = np.stack([LEVELS, LEVELS.T, 255 - LEVELS], axis=2)
    (path := tmp_path / "a.png").write_bytes(encode_rgb_png(expected << (bit_depth - 8)))
    assert read_bit_depth(path) == bit_depth
    assert_array_equal(read_image(path, bit_depth=bit_depth), expected)


def test_bit_depth_clips_16_bit_images_and_ignores_8_bit_images(tmp_path):
    Image.fromarray(LEVELS << 8).save(tmp_path / "16.png")
    Image.fromarray(LEVELS.astype(np.uint8)).save(tmp_path / "8.png")
    assert read_image(tmp_path / "16.png", 1, bit_depth=12)[1:].min() == 255
    assert read_bit_depth(tmp_path / "8.png") is None
    assert_array_equal(read_image(tmp_path / "8.png", 1, bit_depth=12)[..., 0], LEVELS)
