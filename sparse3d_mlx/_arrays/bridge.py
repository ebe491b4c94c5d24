"""Between MLX and NumPy. MLX's memory is unified, so views work on a GPU too."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np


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
    array = mx.contiguous(mx.zeros(shape, dtype, stream=mx.cpu), stream=mx.cpu)
    return array, to_numpy(array)
