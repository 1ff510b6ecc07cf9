"""NCaps and NCapsV2. See docs/models/papers.md for departures from the paper."""

from caps_plugins.models.ncaps.network import NCaps
from caps_plugins.models.ncaps.v2 import NCapsV2

__all__ = ["NCaps", "NCapsV2"]
