"""Stateless capsule functions, each with a PyTorch reference and fused kernels."""

from caps_plugins.ops.chamfer.api import chamfer_distance
from caps_plugins.ops.neighborhood.api import edge_max, farthest_points, k_nearest
from caps_plugins.ops.routing.api import (
    point_coupling,
    route,
    route_coupling,
    route_linear,
    route_points,
)
from caps_plugins.ops.squash import squash

__all__ = [
    "chamfer_distance",
    "edge_max",
    "farthest_points",
    "k_nearest",
    "point_coupling",
    "route",
    "route_coupling",
    "route_linear",
    "route_points",
    "squash",
]
