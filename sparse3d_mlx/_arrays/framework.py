"""MLX's side of the shared tensor logic."""

from collections.abc import Hashable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from sparse3d_shared._core.framework import Framework

from .bridge import from_numpy, to_numpy

_SUM_BLOCK = 16


class _Mlx(Framework):
    xp = mx
    array_type = mx.array
    array_name = "mlx.core.array"
    conversion = "mlx.core.array"

    def device(self, array: mx.array) -> Hashable:
        return "unified memory"

    def is_floating(self, array: mx.array) -> bool:
        return mx.issubdtype(array.dtype, mx.floating)

    def is_integer(self, array: mx.array) -> bool:
        return mx.issubdtype(array.dtype, mx.integer)

    def take(self, array: mx.array, rows: mx.array) -> mx.array:
        if array.size == 0 or rows.size == 0:  # MLX refuses some empty gathers.
            return array[:0].reshape((rows.size, *array.shape[1:]))
        return mx.take(array, rows, axis=0)

    def place(self, array: mx.array, rows: mx.array, count: int) -> mx.array:
        if count >= 2**31:
            raise ValueError(f"An MLX array holds under 2^31 rows, got {count}. Crop it first.")
        if array.size == 0:
            return self.zeros((count, *array.shape[1:]), array)
        return super().place(array, rows, count)

    def reduce(
        self, op: str, array: mx.array, axes: tuple[int, ...], keepdims: bool = False
    ) -> mx.array:
        # On a CPU, MLX adds rows one by one, and over a million of them loses three digits.
        while op == "sum" and 0 in axes and len(array) > 4 * _SUM_BLOCK:
            whole = len(array) // _SUM_BLOCK * _SUM_BLOCK
            blocks = array[:whole].reshape((whole // _SUM_BLOCK, _SUM_BLOCK, *array.shape[1:]))
            array = mx.concatenate([blocks.sum(1), array[whole:]])
        return super().reduce(op, array, axes, keepdims)

    def attend(self, batches: Sequence[tuple[Any, ...]]) -> list[mx.array]:
        return [
            mx.fast.scaled_dot_product_attention(q, k, v, scale=q.shape[-1] ** -0.5, mask=mask)
            for q, k, v, mask in batches
        ]

    def to_plan(self, array: mx.array) -> np.ndarray:
        return to_numpy(array)

    def from_plan(self, array: np.ndarray, like: mx.array) -> mx.array:
        return from_numpy(array)


MLX = _Mlx()
