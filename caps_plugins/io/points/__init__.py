"""Point clouds and meshes. Each format's library is imported on first use."""

from caps_plugins.io.points.cloud import PointCloud
from caps_plugins.io.points.copying import COPY_SUFFIXES, copy_with_fields
from caps_plugins.io.points.reading import (
    POINT_SUFFIXES,
    read_point_chunks,
    read_points,
    read_table,
)
from caps_plugins.io.points.writing import write_ply

__all__ = [
    "COPY_SUFFIXES",
    "POINT_SUFFIXES",
    "PointCloud",
    "copy_with_fields",
    "read_point_chunks",
    "read_points",
    "read_table",
    "write_ply",
]
