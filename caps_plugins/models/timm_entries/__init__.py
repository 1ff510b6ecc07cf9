"""Registers this package's timm entries. It is imported with timm, so the networks need no timm."""

from caps_plugins.models.timm_entries import ncaps as ncaps
from caps_plugins.models.timm_entries import ncaps_affine as ncaps_affine
