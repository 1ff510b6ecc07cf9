"""Routings: modules that map child capsules to parent capsules, chosen by name or config."""

from caps_plugins.routing.agreement import DynamicRouting, EuclideanRouting
from caps_plugins.routing.base import Routing
from caps_plugins.routing.ctn import CTNRouting
from caps_plugins.routing.em import EMRouting
from caps_plugins.routing.factory import (
    RoutingSpec,
    create_routing,
    list_routings,
    register_routing,
)
from caps_plugins.routing.self_routing import SelfRouting
from caps_plugins.routing.votes import VoteRouting

__all__ = [
    "CTNRouting",
    "DynamicRouting",
    "EMRouting",
    "EuclideanRouting",
    "Routing",
    "RoutingSpec",
    "SelfRouting",
    "VoteRouting",
    "create_routing",
    "list_routings",
    "register_routing",
]
