"""Capsule networks for timm, PyTorch Geometric and mmengine."""

from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import lazy_loader
from wrapt import register_post_import_hook

__version__ = "0.4.0"

# `__init__.pyi` lists the public names. They load on first use, so `caps --help` skips torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def _restore_find_loader(mmengine_misc: Any) -> None:
    """Give mmengine's mmcv probe a `pkgutil.find_loader`, which Python 3.14 removed."""
    mmengine_misc.pkgutil = SimpleNamespace(find_loader=find_spec)


# Each hook runs now if its module is loaded, and otherwise when that module is imported.
register_post_import_hook(lambda _: import_module(f"{__name__}.models.timm_entries"), "timm")
register_post_import_hook(_restore_find_loader, "mmengine.utils.dl_utils.misc")
