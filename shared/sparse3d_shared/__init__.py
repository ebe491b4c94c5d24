"""The framework-free layer under `sparse3d` and `sparse3d_mlx`."""

from ._backends.choice import BackendWarning, use_backend
from ._ops.numpy_api import merge_duplicates, voxelize
from ._version import __version__

__all__ = ["BackendWarning", "__version__", "merge_duplicates", "use_backend", "voxelize"]
