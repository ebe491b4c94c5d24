"""Run models written for other sparse-convolution libraries on sparse3d, unchanged."""

import importlib

from sparse3d_shared._core.checks import check_choice

from ._importer import after_import, provide
from ._registry import ADAPTERS as _ADAPTERS

__all__ = ["install"]


def install(library: str, *, version: str | None = None) -> None:
    """Make another library's imports resolve to adapters over sparse3d, in this process.

    Call it before importing that library or a model that uses it. Calling it again does nothing.

    Args:
        library: "trellis2" provides `trellis2.modules.sparse` and `flex_gemm`; "trellis" provides
            `trellis.modules.sparse`; "spconv" provides `spconv` and `cumm.tensorview`.
        version: For a library whose versions differ, the one to follow. The default is the latest.

    Raises:
        RuntimeError: The real module is imported already, or another version is installed.
    """
    check_choice("library", library, tuple(_ADAPTERS))
    versions = _ADAPTERS[library].versions
    adapter = importlib.import_module(f"{__name__}._{library}")
    if versions:
        version = versions[0] if version is None else version
        check_choice("version", version, versions)
        provide(library, adapter.modules(version), version)
    elif version is None:
        provide(library, adapter.modules())
    else:
        raise ValueError(f"The {library} adapter has one version; leave out version={version!r}.")
    for name, adjust in getattr(adapter, "AFTER_IMPORT", {}).items():
        after_import(name, adjust)
