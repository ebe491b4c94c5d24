"""The framework-free layer under `sparse3d` and `sparse3d_mlx`."""

from ._arrays import merge_duplicates, voxelize
from ._backends import BackendWarning, use_backend
from ._version import __version__

__all__ = ["BackendWarning", "__version__", "merge_duplicates", "use_backend", "voxelize"]
