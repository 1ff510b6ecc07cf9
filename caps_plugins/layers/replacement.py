"""Support for replacing a layer of an existing network."""

from typing import Any

from torch import nn


def match_module_state(module: nn.Module, reference: nn.Module) -> Any:
    """Give `module` the device, dtype and training mode of `reference`, and return it."""
    parameter = next(reference.parameters())
    return module.to(parameter.device, parameter.dtype).train(reference.training)
