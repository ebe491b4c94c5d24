"""Run programs written for other sparse-convolution libraries on sparse3d, unchanged."""

from . import _importer, _loading
from ._redirect import redirect_cuda

__all__ = ["install", "redirect_cuda"]


def install(library: str, *, version: str | None = None) -> None:
    """Make another library's imports resolve to adapters over sparse3d, in this process.

    Call it before importing that library or a model that uses it. Calling it again does nothing.
    The command `sparse3d run` does this for a whole program and its workers.

    Args:
        library: "spconv", "minkowski", "torchsparse", "trellis" or "trellis2", or a package that
            their models use: "torch_scatter", "flash_attn", "torch_cluster", "pcdet", "pointops",
            "pointnet2", "det3d", "o_voxel" or "cumesh".
        version: For "torchsparse", "2.1" (the default) or "1.4".

    Raises:
        RuntimeError: The real module is imported already, or another version is installed.
    """
    _importer.provide(library, *_loading.load(library, version))
