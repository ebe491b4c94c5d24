"""Reducing rows over a `RowMap`, differentiable to any order."""

import functools
import math
from collections.abc import Callable
from typing import Any, cast

import mlx.core as mx

from sparse3d_shared._backends.row_reduce import (
    max_derivative,
    reduce_rows_portable,
    reduction_kernel,
)
from sparse3d_shared._geometry.row_maps import RowMap

from .._arrays.framework import MLX
from .._backends import backend_for


def reduce_rows(op: str, rows: RowMap, feats: mx.array) -> mx.array:
    """The "sum" or "max" of the (N, *C) features that each target of `rows` lists."""
    if not MLX.is_floating(feats):
        return reduce_rows_portable(MLX, op, rows, feats)
    flat = feats.reshape(feats.shape[0], math.prod(feats.shape[1:]))
    reduced = _reduce(reduction_kernel(MLX, backend_for(feats)), op, rows, flat)
    return reduced.reshape(rows.target_count, *feats.shape[1:])


def _reduce(
    kernel: Callable[..., mx.array], op: str, rows: RowMap, *operands: mx.array
) -> mx.array:
    again = functools.partial(_reduce, kernel)

    @mx.custom_function
    def reduced(*operands: mx.array) -> mx.array:
        return kernel(op, rows, *operands)

    # MLX hands these rules a lone array for one operand, and a sequence for several.
    @reduced.vjp
    def pull_back(primals: Any, grad: mx.array, _: mx.array) -> Any:
        if op == "max":
            return max_derivative(MLX, again, rows, mx.stop_gradient(primals), grad, backwards=True)
        if op == "sum":
            return again(op, rows.transposed(), grad)
        pulled = again(op, rows.transposed(), grad, primals[2], primals[1])
        return pulled, mx.zeros_like(primals[1]), mx.zeros_like(primals[2])

    @reduced.jvp
    def push_forward(primals: Any, tangents: Any) -> mx.array:
        if op == "max":
            feats = mx.stop_gradient(primals)
            return max_derivative(MLX, again, rows, feats, tangents, backwards=False)
        if op == "sum":
            return again(op, rows, tangents)
        tangent = mx.zeros_like(primals[0]) if tangents[0] is None else tangents[0]
        return again(op, rows, tangent, *primals[1:])

    @reduced.vmap
    def over_batch(primals: Any, axes: Any) -> tuple[mx.array, int]:
        """Channels never meet, so the batch runs as more of them."""
        batched = list(zip(primals, axes, strict=True)) if op == "tied" else [(primals, axes)]
        count = next(array.shape[axis] for array, axis in batched if axis is not None)
        out = again(op, rows, *(_batch_as_channels(*each, count) for each in batched))
        return out.reshape(rows.target_count, count, operands[0].shape[1]), 1

    return cast(mx.array, reduced(*operands))


def _batch_as_channels(array: mx.array, axis: int | None, count: int) -> mx.array:
    array = mx.repeat(array[:, None], count, 1) if axis is None else mx.moveaxis(array, axis, 1)
    return array.flatten(1)
