"""Between MLX and NumPy. MLX's memory is unified, so views work on a GPU too."""

import math
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from sparse3d_shared._backends.cpu.memory import CACHE_LINE

# Smaller outputs gain nothing, and larger ones do not fit on one of MLX's axes.
_ALIGNED_SIZES = range(1 << 16, (1 << 31) - CACHE_LINE)


def is_traced(*arrays: mx.array | None) -> bool:
    """Whether any array has no values yet, as under `mx.compile` or `mx.vmap`. Evaluates them."""
    try:
        mx.eval([array for array in arrays if array is not None])
    except ValueError as error:
        if "transformation" not in str(error):
            raise
        return True
    return False


def to_numpy(array: mx.array) -> np.ndarray:
    """A view of the array. bfloat16 comes as its bits, in uint16.

    MLX cannot tell whether a gradient is being taken. So features cross only inside
    `mx.custom_function`; coordinates, masks and positions, which have no gradient, anywhere.
    """
    if is_traced(array):  # NumPy would otherwise crash the process.
        raise ValueError(
            "Coordinates, masks and positions need values, but this array is traced by mx.compile "
            "or mx.vmap. Build the tensor outside, and pass only its features: x.replace(feats)."
        )
    if array.dtype == mx.bfloat16:
        return to_numpy(array.view(mx.uint16))
    return np.asarray(array)


def from_numpy(array: np.ndarray) -> mx.array:
    """A copy, since MLX must own its memory. Keeps float64, which `mx.array` would round."""
    return mx.array(array, mx.float64 if array.dtype == np.float64 else None)


def new_output(shape: Sequence[int], dtype: mx.Dtype) -> tuple[mx.array, np.ndarray]:
    """A fresh contiguous array, and a view through which a kernel fills it with no copy."""
    size, spare = math.prod(shape), CACHE_LINE // dtype.size
    if size not in _ALIGNED_SIZES:
        array = mx.contiguous(mx.zeros(shape, dtype, stream=mx.cpu), stream=mx.cpu)
        return array, to_numpy(array)
    # On Linux MLX's arrays start within a cache line, so a row's vectors would straddle two.
    with mx.stream(mx.cpu):
        padded = mx.contiguous(mx.zeros((size + spare,), dtype))
        start = -to_numpy(padded).ctypes.data % CACHE_LINE // dtype.size
        array = padded[start : start + size].reshape(shape)
    return array, to_numpy(array)
