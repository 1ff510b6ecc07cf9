"""mmengine registries with the scope `caps_plugins`. mmengine imports this module by its name."""

from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any

from mmengine import registry as root

from caps_plugins.checks import check_choice
from caps_plugins.routing.factory import ROUTING_CLASSES


class Registry(root.Registry):
    """A registry whose error for an unknown name lists the registered names."""

    def list_local_names(self) -> set[str]:
        """Return the names registered in this scope."""
        self.import_from_location()
        return set(self.module_dict)

    def has_local_name(self, name: str) -> bool:
        """Return whether `name` is registered in this scope."""
        return name in self.list_local_names()

    def list_names(self) -> set[str]:
        """Return the names that a config can use without a scope: this scope's and mmengine's."""
        if self.parent is None:
            return self.list_local_names()
        self.parent.import_from_location()
        return self.list_local_names() | set(self.parent.module_dict)

    def check_type(self, cfg: Any) -> None:
        """Raise ValueError if `cfg["type"]` is not registered. Other scopes are not checked."""
        name = cfg.get("type") if isinstance(cfg, dict) and "_scope_" not in cfg else None
        if not isinstance(name, str) or "." in (name := name.removeprefix(f"{self.scope}.")):
            return
        if not self.has_local_name(name):
            check_choice(self.name, name, self.list_names())

    def build(self, cfg: dict, *args: Any, **kwargs: Any) -> Any:
        """Build `cfg`, resolving its `type` in this scope even inside another project's run."""
        self.check_type(cfg)
        name = cfg.get("type")
        if isinstance(name, str) and "_scope_" not in cfg and name in self.module_dict:
            cfg = {**cfg, "type": self.module_dict[name]}
        return super().build(cfg, *args, **kwargs)


class ModelRegistry(Registry):
    """A registry that also builds timm models by name, and networks with `num_classes=None`."""

    def build(self, cfg: dict, *args: Any, **kwargs: Any) -> Any:
        """Build `cfg`. With `num_classes=None`, build a placeholder for `ModelSetupHook`."""
        if cfg.get("num_classes", 0) is None:
            no_download = {"pretrained": False} if "pretrained" in cfg else {}
            placeholder = self.build({**cfg, "num_classes": 2, **no_download}, *args, **kwargs)
            placeholder.register_forward_pre_hook(_reject_placeholder_call)
            return placeholder
        if not is_timm_model(cfg.get("type")):
            return super().build(cfg, *args, **kwargs)
        import timm

        network: Any = timm.create_model(cfg["type"], **{k: cfg[k] for k in cfg if k != "type"})
        network.is_init = True  # mmengine would call timm's `init_weights` on pretrained weights.
        return network


class TransformRegistry(Registry):
    """A registry that adds torchvision's transforms, which are slow to import, on demand."""

    def list_local_names(self) -> set[str]:
        import_module("caps_plugins.engine.registration.image_transforms")
        return super().list_local_names()

    def has_local_name(self, name: str) -> bool:
        self.import_from_location()
        return name in self.module_dict or super().has_local_name(name)

    def get(self, key: str) -> Any:
        """Return the class or factory registered as `key`, or `None`."""
        if isinstance(key, str):
            self.has_local_name(key.removeprefix(f"{self.scope}."))
        return super().get(key)


def build_transforms(steps: Iterable[Any]) -> list[Callable]:
    """Return `steps` with each config replaced by the transform that `TRANSFORMS` builds."""
    return [step if callable(step) else TRANSFORMS.build(step) for step in steps]


def _reject_placeholder_call(*_: Any) -> None:
    raise ValueError("num_classes=None needs `caps train` or ModelSetupHook. Set it to a number.")


def is_timm_model(name: Any) -> bool:
    """Return whether `name` is a timm model, such as `"resnet18.a1_in1k"`, and not in `MODELS`."""
    if not isinstance(name, str) or name.removeprefix("caps_plugins.") in MODELS.list_names():
        return False
    import timm

    return timm.is_model(name)


def _create_child(
    parent: root.Registry, module_name: str, registry_class: type[Registry] = Registry
) -> Registry:
    """Create a registry that imports `engine.registration.<module_name>` on first use."""
    locations = [f"caps_plugins.engine.registration.{module_name}"]
    return registry_class(parent.name, parent=parent, scope="caps_plugins", locations=locations)


# Networks, layers, losses, task models and preprocessors.
MODELS = _create_child(root.MODELS, "models", ModelRegistry)
DATASETS = _create_child(root.DATASETS, "datasets")
TRANSFORMS = _create_child(root.TRANSFORMS, "datasets", TransformRegistry)
FUNCTIONS = _create_child(root.FUNCTIONS, "datasets")
DATA_SAMPLERS = _create_child(root.DATA_SAMPLERS, "datasets")
METRICS = _create_child(root.METRICS, "metrics")
HOOKS = _create_child(root.HOOKS, "training")
LOOPS = _create_child(root.LOOPS, "training")
RUNNERS = _create_child(root.RUNNERS, "training")
OPTIMIZERS = _create_child(root.OPTIMIZERS, "training")
OPTIM_WRAPPERS = _create_child(root.OPTIM_WRAPPERS, "training")
PARAM_SCHEDULERS = _create_child(root.PARAM_SCHEDULERS, "training")

ROUTINGS = Registry("routing", scope="caps_plugins")
ROUTINGS._module_dict = ROUTING_CLASSES  # Shared with `register_routing`. There is no setter.

# mmengine warns whenever it builds from a registry that lacks the default scope.
for _parent in (
    root.EVALUATOR,
    root.LOG_PROCESSORS,
    root.MODEL_WRAPPERS,
    root.OPTIM_WRAPPER_CONSTRUCTORS,
    root.VISBACKENDS,
    root.VISUALIZERS,
    root.WEIGHT_INITIALIZERS,
):
    Registry(_parent.name, parent=_parent, scope="caps_plugins")
