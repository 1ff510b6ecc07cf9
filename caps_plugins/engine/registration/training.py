"""Registers the hooks, runner, loops and optimizers."""

from timm.optim import Muon

from caps_plugins.engine.registration.discovery import import_submodules
from caps_plugins.registry import OPTIMIZERS

import_submodules("caps_plugins.engine.hooks")
import_submodules("caps_plugins.engine.training")

# Unlike torch's Muon, it accepts convolutions and updates the other parameters with AdamW.
OPTIMIZERS.register_module(module=Muon)
