"""Decoding of image files to 8-bit arrays."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from caps_plugins.checks import check_choice

_COLOR_16_BIT_MODE = re.compile(r"RGB[AX]?;16[BLN]")


def read_image(
    file: str | Path | IO[bytes],
    channels: int = 3,
    *,
    name: str | None = None,
    bit_depth: int | None = None,
) -> np.ndarray:
    """Read an image, apply its EXIF orientation and composite any transparency over white.

    Args:
        file: A path or an open binary file.
        channels: 1 for grayscale or 3 for RGB.
        name: The file's name in error messages. The default is `file`.
        bit_depth: The number of significant bits of a 16-bit image, from 8 to 16 (the default).
            Values from 0 to `2**bit_depth - 1` map to 0 to 255, and larger ones are clipped.
            Use one value for a whole dataset. It has no effect on an 8-bit image.

    Returns:
        `[H, W, channels]` uint8.
    """
    check_choice("number of channels", channels, (1, 3))
    with _open_image(file, name) as image:
        return decode_pixels(image, channels, bit_depth=bit_depth)


def read_image_region(
    file: str | Path | IO[bytes],
    select_region: Callable[[int, int], tuple[int, int, int, int]],
    min_size: Sequence[int],
    channels: int = 3,
    *,
    name: str | None = None,
    bit_depth: int | None = None,
) -> np.ndarray:
    """Read a region of the result of `read_image`, possibly at 1/2, 1/4 or 1/8 of its resolution.

    The JPEG decoder skips most of its work at these scales.

    Args:
        file: A path or an open binary file.
        select_region: Maps the image's height and width to a top, left, height and width.
        min_size: The height and width below which the region is not reduced.
        channels: 1 for grayscale or 3 for RGB.
        name: The file's name in error messages. The default is `file`.
        bit_depth: The number of significant bits of a 16-bit image, from 8 to 16 (the default).

    Returns:
        `[H, W, channels]` uint8.
    """
    check_choice("number of channels", channels, (1, 3))
    with _open_image(file, name) as image:
        if image.format != "JPEG" or image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            pixels = decode_pixels(image, channels, bit_depth=bit_depth)
            top, left, height, width = select_region(*pixels.shape[:2])
            return pixels[top : top + height, left : left + width]
        top, left, height, width = select_region(image.height, image.width)
        max_factor = max(1, min(height // min_size[0], width // min_size[1]))
        factor = max(value for value in (1, 2, 4, 8) if value <= max_factor)
        image.draft(None, (image.width // factor, image.height // factor))
        left, top, right, bottom = (x // factor for x in (left, top, left + width, top + height))
        return _convert_to_array(image.crop((left, top, right, bottom)), channels)


def read_bit_depth(file: str | Path | IO[bytes], *, name: str | None = None) -> int | None:
    """Return the bit length (8 to 16) of a 16-bit image's largest value, or None if it is 8-bit.

    Args:
        file: A path or an open binary file. Only the header of an 8-bit image is decoded.
        name: The file's name in error messages. The default is `file`.
    """
    with _open_image(file, name) as image:
        values = _decode_16_bit_values(image)
    return None if values is None else max(int(values[..., :3].max()).bit_length(), 8)


def decode_pixels(
    image: Image.Image, channels: int = 3, *, bit_depth: int | None = None
) -> np.ndarray:
    """Apply an image's EXIF orientation and composite any transparency over white.

    Args:
        image: A Pillow image.
        channels: 1 for grayscale or 3 for RGB.
        bit_depth: The number of significant bits of a 16-bit image, from 8 to 16 (the default).

    Returns:
        `[H, W, channels]` uint8.
    """
    if bit_depth is not None and bit_depth not in range(8, 17):
        raise ValueError(f"bit_depth must be from 8 to 16, got {bit_depth}")
    if (values := _decode_16_bit_values(image)) is None:
        image = ImageOps.exif_transpose(image)
    else:
        shifts = np.array([(bit_depth or 16) - 8] * 3 + [8], np.uint16)  # Alpha has 16 bits.
        pixels = (values >> shifts[: values.shape[2]]).clip(max=255).astype(np.uint8)
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return _convert_to_array(image, channels)


def _convert_to_array(image: Image.Image, channels: int) -> np.ndarray:
    mode = "L" if channels == 1 else "RGB"
    return np.atleast_3d(np.array(image if image.mode == mode else image.convert(mode)))


@contextmanager
def _open_image(file: str | Path | IO[bytes], name: str | None) -> Iterator[Image.Image]:
    try:
        # Pillow requests an open file's descriptor, which a tar member does not have.
        with Image.open(BytesIO(file.read()) if hasattr(file, "read") else file) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(
            f"{name or file} is not a readable image ({error}). Replace or remove it."
        ) from error


def _decode_16_bit_values(image: Image.Image) -> np.ndarray | None:
    """Return the oriented `[H, W, C]` uint16 values, or None for an 8-bit image."""
    if image.mode.startswith("I") or image.mode == "F":  # A 16-bit PGM file has mode "I".
        values = np.atleast_3d(np.asarray(ImageOps.exif_transpose(image)))
        if image.mode == "F" or values.min() < 0 or values.max() > 65535:
            raise ValueError("its pixels are not integers from 0 to 65535, so have no fixed range")
        return values.astype(np.uint16)
    if not isinstance(image, ImageFile.ImageFile) or not image.tile or image.fp is None:
        return None
    if not _COLOR_16_BIT_MODE.search(str(image.tile[0].args)):
        return None
    # Pillow keeps only the high byte of 16-bit color. The opposite byte order gives the low byte.
    image.fp.seek(0)
    with Image.open(BytesIO(image.fp.read())) as swapped:
        swapped.tile = [tile._replace(args=_swap_byte_order(tile.args)) for tile in swapped.tile]
        high, low = (np.asarray(ImageOps.exif_transpose(each)) for each in (image, swapped))
    return high.astype(np.uint16) << 8 | low


def _swap_byte_order[Arguments](arguments: Arguments) -> Arguments | str | tuple:
    """Swap the byte order in a decoder's raw mode, which is `arguments` or its first item."""
    if isinstance(arguments, tuple):
        return (_swap_byte_order(arguments[0]), *arguments[1:])
    mode = str(arguments)
    is_little_endian = mode[-1] == "L" or (mode[-1] == "N" and np.little_endian)
    return mode[:-1] + ("B" if is_little_endian else "L")
