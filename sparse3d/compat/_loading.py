"""Importing an adapter's package."""

import importlib

from sparse3d_shared._core.checks import check_choice

from ._importer import Adjustment, Modules, after_import
from ._registry import ADAPTERS


def load(library: str, version: str | None) -> tuple[Modules, str | None]:
    """The adapter's tables, and their version. Its adjustments of real modules start now."""
    check_choice("library", library, tuple(ADAPTERS))
    versions = ADAPTERS[library].versions
    if versions:
        version = versions[0] if version is None else version
        check_choice("version", version, versions)
    elif version is not None:
        raise ValueError(f"The {library} adapter has one version; leave out version={version!r}.")
    adapter = importlib.import_module(f"{__package__}._{library}")
    modules = adapter.modules(version) if versions else adapter.modules()
    adjustments: dict[str, Adjustment] = getattr(adapter, "AFTER_IMPORT", {})
    for name, adjust in adjustments.items():
        after_import(name, adjust)
    return modules, version
