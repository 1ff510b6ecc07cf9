"""Losses on class activations and on reconstructions."""

from caps_plugins.losses.chamfer import ChamferLoss
from caps_plugins.losses.classification import LogLoss, MarginLoss, SpreadLoss

__all__ = ["ChamferLoss", "LogLoss", "MarginLoss", "SpreadLoss"]
