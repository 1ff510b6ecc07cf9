"""Registration of components. Each registry imports one module of this package on first use."""

from caps_plugins import registry


def list_components() -> dict[str, list[str]]:
    """Return the sorted names that this package registers, by category."""
    categories = {
        "models, layers and losses": registry.MODELS,
        "routings": registry.ROUTINGS,
        "datasets": registry.DATASETS,
        "transforms": registry.TRANSFORMS,
        "metrics": registry.METRICS,
        "hooks": registry.HOOKS,
        "optimizer wrappers": registry.OPTIM_WRAPPERS,
    }
    return {title: sorted(members.list_local_names()) for title, members in categories.items()}
