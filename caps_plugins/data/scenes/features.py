"""Multi-scale features of voxels. None depends on the horizontal direction, except by the grid."""

import numpy as np

from caps_plugins.data.scenes.terrain import compute_terrain_heights, erode_grid

# Cell sides in voxels. A window has 3 cells along each axis.
_NEIGHBORHOOD_CELL_SIZES = (1.0, 2.0, 4.0, 8.0)
_HEIGHT_CELL_SIZES = (1, 3, 8, 24, 64)
_SHAPE_CHANNELS, _HEIGHT_CHANNELS = 8, 3
# A height `h` above the terrain is compressed to `asinh(_HEIGHT_GAIN * h)`. That value is also
# encoded as ramps from 0 to 1 over consecutive intervals, in which a threshold is easy to learn.
_HEIGHT_GAIN, _RAMP_WIDTH = 4, 0.45
_RAMP_COUNTS = (14, 5)  # For the stiff surface, up to 43 voxels, and for the flexible one.
_TERRAIN_CHANNELS = sum(_RAMP_COUNTS) + 2 * len(_RAMP_COUNTS)


def count_features(attribute_count: int) -> int:
    """Return the number of channels of `compute_features` for `attribute_count` attributes."""
    neighborhood_channels = len(_NEIGHBORHOOD_CELL_SIZES) * (_SHAPE_CHANNELS + attribute_count)
    height_channels = _HEIGHT_CHANNELS * len(_HEIGHT_CELL_SIZES)
    return attribute_count + neighborhood_channels + height_channels + _TERRAIN_CHANNELS


def list_attribute_channels(index: int, attribute_count: int) -> list[int]:
    """Return the channels with attribute `index` of `attribute_count`, and with its means."""
    stride = _SHAPE_CHANNELS + attribute_count
    return [index + stride * scale for scale in range(1 + len(_NEIGHBORHOOD_CELL_SIZES))]


def decode_terrain_heights(features: np.ndarray) -> np.ndarray:
    """Return the `[V]` heights above the stiff terrain surface, in voxels, of `[V, C]` features."""
    return np.sinh(features[:, -_TERRAIN_CHANNELS].astype(np.float32)) / _HEIGHT_GAIN


def compute_features(pos: np.ndarray, attributes: np.ndarray) -> np.ndarray:
    """Return the attributes, multi-scale shapes and relative heights, and the terrain encoding.

    Args:
        pos: `[V, 3]` float32 positions of one block, in voxels.
        attributes: `[V, A]` float32 standard scores.

    Returns:
        `[V, count_features(A)]` float32.
    """
    from caps_plugins.data.scenes.numba_kernels import compute_keys, describe_neighborhoods

    start = attributes.shape[1]
    features = np.empty((len(pos), count_features(start)), np.float32)
    features[:, :start] = attributes
    for cell_size in _NEIGHBORHOOD_CELL_SIZES:
        keys, stop = compute_keys(pos, cell_size), start + _SHAPE_CHANNELS + attributes.shape[1]
        out = features[:, start:stop]
        describe_neighborhoods(pos, attributes, keys, keys.argsort(), cell_size, out)
        start = stop
    x, y, z = np.ascontiguousarray(pos.T)
    heights = np.concatenate([_compute_heights(x, y, z, size) for size in _HEIGHT_CELL_SIZES])
    features[:, start:-_TERRAIN_CHANNELS] = np.log1p(2 * heights, out=heights).T
    del heights
    _encode_terrain(pos, features[:, -_TERRAIN_CHANNELS:])
    return features


def _encode_terrain(pos: np.ndarray, out: np.ndarray) -> None:
    """Write each surface's compressed height, its support and its ramps to `out`, `[V, C]`."""
    from caps_plugins.data.scenes.numba_kernels import encode_ramps

    start = 0
    for heights, support, count in zip(*compute_terrain_heights(pos), _RAMP_COUNTS, strict=True):
        compressed = np.arcsinh(_HEIGHT_GAIN * heights)
        out[:, start], out[:, start + 1] = compressed, support
        encode_ramps(compressed / _RAMP_WIDTH + 1, out[:, start + 2 : start + 2 + count])
        start += 2 + count


def _compute_heights(x: np.ndarray, y: np.ndarray, z: np.ndarray, cell_size: int) -> np.ndarray:
    """Return `[3, V]` heights: above the window's minimum, above its opening, below its maximum.

    The morphological opening of the cells' minima follows a slope.
    """
    rows, columns = (np.floor(axis / cell_size).astype(np.int64) for axis in (x, y))
    rows, columns = rows - rows.min(), columns - columns.min()
    shape = rows.max() + 1, columns.max() + 1
    cells = rows * shape[1] + columns
    minima, negated_maxima = np.full((2, shape[0] * shape[1]), np.inf, np.float32)
    np.minimum.at(minima, cells, z)
    np.minimum.at(negated_maxima, cells, -z)
    eroded = erode_grid(minima.reshape(shape), 1)
    opened = -erode_grid(np.where(np.isfinite(minima).reshape(shape), -eroded, np.inf), 1)
    dilated = -erode_grid(negated_maxima.reshape(shape), 1)
    return np.stack([z - eroded.take(cells), z - opened.take(cells), dilated.take(cells) - z])
