"""Registers networks, layers, losses and task models, without importing PyG or training code."""

from importlib.util import find_spec

from torch import nn

import caps_plugins
from caps_plugins import layers, losses
from caps_plugins.engine.checkpoint import mmengine_loader  # noqa: F401
from caps_plugins.engine.registration.discovery import (
    import_submodules,
    list_public_classes,
    make_lazy_factory,
)
from caps_plugins.models.point_decoder import PointDecoder
from caps_plugins.registry import MODELS

import_submodules("caps_plugins.engine.tasks")
if find_spec("caps_plugins.engine.openmmlab"):
    import_submodules("caps_plugins.engine.openmmlab")

_SUBPACKAGES_AND_FUNCTIONS = [name for name in dir(caps_plugins) if name.islower()]
for _component in (
    *list_public_classes(caps_plugins, nn.Module, exclude=_SUBPACKAGES_AND_FUNCTIONS),
    *list_public_classes(layers, nn.Module, exclude=["CapsuleAggregation"]),
    *list_public_classes(losses, nn.Module),
    make_lazy_factory("caps_plugins.layers", "CapsuleAggregation"),  # A subclass of a PyG class.
    PointDecoder,
    nn.CrossEntropyLoss,
):
    MODELS.register_module(module=_component)
