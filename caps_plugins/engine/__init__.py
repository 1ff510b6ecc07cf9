"""The mmengine adapters. Each `caps` command is one function of this package."""

import lazy_loader

# `__init__.pyi` lists the public names. A command imports only what it uses.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
