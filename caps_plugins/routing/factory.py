"""The registry and factory of routings."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from caps_plugins.checks import check_choice
from caps_plugins.routing.base import Routing

RoutingSpec = str | Mapping[str, Any]
RoutingClass = TypeVar("RoutingClass", bound=type[Routing])

# mmengine's ROUTINGS registry is a view of this table, so both share their entries.
ROUTING_CLASSES: dict[str, type[Routing]] = {}


def register_routing(name: str) -> Callable[[RoutingClass], RoutingClass]:
    """Return a class decorator that registers a `Routing` as `name` for layers and configs."""

    def register(routing: RoutingClass) -> RoutingClass:
        if not (isinstance(routing, type) and issubclass(routing, Routing)):
            raise TypeError(f"Routing {name!r} must be a subclass of Routing, got {routing!r}.")
        registered = ROUTING_CLASSES.get(name, routing)
        # Redefining the same class is allowed, since notebooks rerun their cells.
        if (registered.__module__, registered.__qualname__) != (
            routing.__module__,
            routing.__qualname__,
        ):
            raise ValueError(f"Routing {name!r} is already registered by {registered.__name__}.")
        ROUTING_CLASSES[name] = routing
        return routing

    return register


def list_routings() -> list[str]:
    """Return the sorted names of all registered routings."""
    return sorted(ROUTING_CLASSES)


def create_routing(
    routing: RoutingSpec,
    in_caps: int | None,
    in_dim: int,
    out_caps: int,
    out_dim: int,
    **options: Any,
) -> Routing:
    """Create a registered routing.

    Args:
        routing: A routing name, or a config such as `dict(type="dynamic", iterations=2)`.
        in_caps: Number of children. `None` shares one transform among any number of them.
        in_dim: Pose size of a child.
        out_caps: Number of parents.
        out_dim: Pose size of a parent.
        **options: Keyword arguments of the routing class. A config overrides them.
    """
    if isinstance(routing, Mapping):
        options = {**options, **routing}
        routing = options.pop("type", None)
    name = routing.removeprefix("caps_plugins.") if isinstance(routing, str) else routing
    check_choice("routing", name, ROUTING_CLASSES)
    return ROUTING_CLASSES[str(name)](in_caps, in_dim, out_caps, out_dim, **options)
