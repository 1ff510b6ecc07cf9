"""Readers and writers of point, image and dataset files. None of them imports torch."""

from caps_plugins.io.images import decode_pixels, read_bit_depth, read_image
from caps_plugins.io.norb import read_norb_matrix
from caps_plugins.io.points import (
    COPY_SUFFIXES,
    POINT_SUFFIXES,
    PointCloud,
    copy_with_fields,
    read_point_chunks,
    read_points,
    read_table,
    write_ply,
)
from caps_plugins.io.shards import Shard, read_names, read_shard

__all__ = [
    "COPY_SUFFIXES",
    "POINT_SUFFIXES",
    "PointCloud",
    "Shard",
    "copy_with_fields",
    "decode_pixels",
    "read_bit_depth",
    "read_image",
    "read_names",
    "read_norb_matrix",
    "read_point_chunks",
    "read_points",
    "read_shard",
    "read_table",
    "write_ply",
]
