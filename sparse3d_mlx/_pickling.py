"""Pickling float64 arrays, which MLX's own pickles round to float32."""

import copy
import pkgutil
from typing import Any

import mlx.core as mx
import numpy as np


class Float64Array:
    """Stands for an array, and becomes one again when it is unpickled or deep-copied."""

    def __init__(self, array: mx.array) -> None:
        self._array = array

    def __reduce__(self) -> Any:
        return mx.array, (np.array(self._array), _Float64())

    def __deepcopy__(self, memo: dict[int, Any]) -> mx.array:
        return copy.deepcopy(self._array, memo)  # Not through NumPy, which would cut a gradient.


class _Float64:
    """Stands for the dtype, which cannot be pickled."""

    def __reduce__(self) -> Any:
        return pkgutil.resolve_name, ("mlx.core:float64",)
