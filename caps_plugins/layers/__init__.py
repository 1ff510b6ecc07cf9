"""Capsule layers. A layer selects the children of each parent, and its routing combines them."""

import lazy_loader

# `__init__.pyi` lists the public names. Only `CapsuleAggregation` imports PyG.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
