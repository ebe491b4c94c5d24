"""Run models written for TRELLIS, TRELLIS.2 or spconv on sparse3d, unchanged."""

import importlib

from sparse3d_shared._core.checks import check_choice

from ._importer import provide

__all__ = ["install"]

_LIBRARIES = ("trellis2", "trellis", "spconv")


def install(library: str) -> None:
    """Make another library's imports resolve to adapters over sparse3d, in this process.

    Call it before importing that library or a model that uses it. Calling it again does nothing.

    Args:
        library: "trellis2" provides `trellis2.modules.sparse` and `flex_gemm`; "trellis" provides
            `trellis.modules.sparse`; "spconv" provides `spconv` and `cumm.tensorview`.

    Raises:
        RuntimeError: The real module is imported already.
    """
    check_choice("library", library, _LIBRARIES)
    provide(library, importlib.import_module(f"{__name__}._{library}").modules())
