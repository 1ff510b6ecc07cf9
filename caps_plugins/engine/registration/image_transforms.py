"""Registers torchvision's transforms. `TRANSFORMS` imports this only for a name that it lacks."""

from collections.abc import Callable
from functools import wraps
from inspect import isclass, signature
from typing import Any

import torch
from torchvision.transforms import InterpolationMode, v2

from caps_plugins.registry import TRANSFORMS, build_transforms


def _accept_config_values(transform_class: type) -> Callable[..., Any]:
    """Return a factory that takes `interpolation` and `dtype` as names, `transforms` as configs."""
    if not {"interpolation", "dtype", "transforms"} & signature(transform_class).parameters.keys():
        return transform_class

    @wraps(transform_class, updated=())
    def build(**options: Any) -> Any:
        if isinstance(options.get("interpolation"), str):
            options["interpolation"] = InterpolationMode(options["interpolation"].lower())
        if isinstance(options.get("dtype"), str):
            options["dtype"] = getattr(torch, options["dtype"].removeprefix("torch."))
        if "transforms" in options:
            options["transforms"] = build_transforms(options["transforms"])
        return transform_class(**options)

    return build


for _name, _member in vars(v2).items():
    is_transform = isclass(_member) and v2.Transform in _member.__mro__[1:]
    if is_transform and _name not in TRANSFORMS.module_dict:  # A user's own name takes precedence.
        TRANSFORMS.register_module(_name, module=_accept_config_values(_member))
