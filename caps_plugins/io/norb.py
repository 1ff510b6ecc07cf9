"""NORB's binary matrices, which are not MATLAB files, despite their suffix."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

_TYPES: dict[int, np.dtype] = {0x1E3D4C55: np.dtype("u1"), 0x1E3D4C54: np.dtype("<i4")}


def read_norb_matrix(path: Path) -> np.ndarray:
    """Read the uint8 or int32 array in the NORB file `path`, which may be gzip-compressed.

    The header is a magic number, the rank, and at least three dimension sizes.
    """
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        magic, rank = struct.unpack_from("<II", content)
        dtype, shape = _TYPES[magic], struct.unpack_from(f"<{rank}I", content, 8)
        return (
            np.frombuffer(content, dtype, math.prod(shape), 8 + 4 * max(3, rank))
            .reshape(shape)
            .copy()
        )
    except (
        KeyError,
        ValueError,
        OverflowError,
        EOFError,
        struct.error,
        zlib.error,
        gzip.BadGzipFile,
    ) as error:
        raise ValueError(
            f"{path} is not a complete uint8 or int32 NORB matrix. Download it again."
        ) from error
