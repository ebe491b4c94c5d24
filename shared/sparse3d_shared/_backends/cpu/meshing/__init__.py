"""Kernels that turn triangles into voxels. Positions are float64, in voxels from the grid's corner.

A voxel's key is its rank in (x, y, z) order. Importing a module of this package loads Numba.
"""

import functools
import hashlib
from collections.abc import Callable
from importlib import resources
from typing import Annotated, Any

import numpy as np

from ..arguments import Scratch
from ..jobs import compiled

BoolArray = Annotated[np.ndarray, np.uint8]
Float32Array = Annotated[np.ndarray, np.float32]
Float64Array = Annotated[np.ndarray, np.float64]
Float64Scratch = Annotated[Scratch, np.float64]

# Enough to keep every thread busy when a few tasks are slow.
TASKS = 64


@functools.cache
def mesh_kernel(build: Callable[[str], Any]) -> Any:
    """`compiled`, under a name that changes with these files, which its own digest leaves out."""
    files = sorted(resources.files(__package__).iterdir(), key=lambda file: file.name)
    source = b"".join(file.read_bytes() for file in files if file.name.endswith(".py"))
    return compiled(build, hashlib.sha256(source).hexdigest()[:12])
