"""The framework-free layer under `sparse3d` and `sparse3d_mlx`."""

from ._backends.choice import BackendWarning, use_backend
from ._core.naming import publish_classes as _publish_classes
from ._io.conversion import ConversionReport
from ._ops.numpy_api import merge_duplicates, voxelize
from ._version import __version__

__all__ = [
    "BackendWarning",
    "ConversionReport",
    "__version__",
    "merge_duplicates",
    "use_backend",
    "voxelize",
]

_publish_classes(globals())
