"""Discovery of components, so that a new public class or module needs no registration code."""

from collections.abc import Callable, Collection
from importlib import import_module
from inspect import isabstract, isclass
from pkgutil import iter_modules
from types import ModuleType
from typing import Any


def list_public_classes(
    package: ModuleType, base: type, exclude: Collection[str] = ()
) -> list[type]:
    """Return the concrete subclasses of `base` in `package.__all__`, without loading `exclude`."""
    members = (getattr(package, name) for name in package.__all__ if name not in exclude)
    return [m for m in members if isclass(m) and issubclass(m, base) and not isabstract(m)]


def import_submodules(package_name: str) -> None:
    """Import every module of a package, which runs their `register_module` decorators."""
    for module in iter_modules(import_module(package_name).__path__):
        import_module(f"{package_name}.{module.name}")


def make_lazy_factory(module_name: str, class_name: str) -> Callable[..., Any]:
    """Return a function named `class_name` that imports that class and instantiates it."""

    def build(**options: Any) -> Any:
        return getattr(import_module(module_name), class_name)(**options)

    build.__name__ = class_name
    return build
