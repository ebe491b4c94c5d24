"""Giving classes the public paths that pickles store, so that private files are free to move."""

from collections.abc import Mapping
from typing import Any


def publish(module: str, objects: Mapping[str, Any]) -> None:
    """Have pickles name each object as `module.name`. That module must export it so."""
    for name, value in objects.items():
        value.__module__, value.__qualname__ = module, name


def publish_classes(namespace: Mapping[str, Any]) -> None:
    """`publish` the classes in a package's `__all__` that its private modules define."""
    package = namespace["__name__"]
    for name in namespace["__all__"]:
        value = namespace[name]
        if isinstance(value, type) and value.__module__.startswith(f"{package}._"):
            publish(package, {name: value})
