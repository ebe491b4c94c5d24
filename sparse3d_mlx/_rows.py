"""Folding rows over a `RowMap`, differentiable to any order."""

import functools
import math
from typing import Any, cast

import mlx.core as mx

from sparse3d_shared._cpu import load_kernels
from sparse3d_shared._cpu.teams import Team, default_thread_count
from sparse3d_shared._folding import fold_stock, max_derivative
from sparse3d_shared._row_maps import RowMap

from ._backends import backend_for
from ._bridge import is_traced, new_output, to_numpy
from ._framework import MLX

_TEAM = Team(default_thread_count)


def fold(op: str, rows: RowMap, feats: mx.array) -> mx.array:
    """The "sum" or "max" of the (N, *C) features that each target of `rows` lists."""
    if not MLX.is_floating(feats):
        return fold_stock(MLX, op, rows, feats)
    flat = feats.reshape(feats.shape[0], math.prod(feats.shape[1:]))
    folded = _fold(backend_for(feats).name == "cpu", op, rows, flat)
    return folded.reshape(rows.target_count, *feats.shape[1:])


def _fold(uses_kernel: bool, op: str, rows: RowMap, *operands: mx.array) -> mx.array:
    again = functools.partial(_fold, uses_kernel)

    @mx.custom_function
    def folded(*operands: mx.array) -> mx.array:
        # A derivative can be traced where its forward pass was not.
        if not uses_kernel or is_traced(*operands):
            return fold_stock(MLX, op, rows, *operands)
        dtype = operands[0].dtype
        out, view = new_output((rows.target_count, operands[0].shape[1]), dtype)
        precision = str(dtype).rpartition(".")[2]
        load_kernels().fold_rows(_TEAM, precision, op, rows, view, *map(to_numpy, operands))
        return out

    # MLX hands these rules a lone array for one operand, and a sequence for several.
    @folded.vjp
    def pull_back(primals: Any, grad: mx.array, _: mx.array) -> Any:
        if op == "max":
            return max_derivative(MLX, again, rows, mx.stop_gradient(primals), grad, backwards=True)
        if op == "sum":
            return again(op, rows.transposed(), grad)
        pulled = again(op, rows.transposed(), grad, primals[2], primals[1])
        return pulled, mx.zeros_like(primals[1]), mx.zeros_like(primals[2])

    @folded.jvp
    def push_forward(primals: Any, tangents: Any) -> mx.array:
        if op == "max":
            feats = mx.stop_gradient(primals)
            return max_derivative(MLX, again, rows, feats, tangents, backwards=False)
        if op == "sum":
            return again(op, rows, tangents)
        tangent = mx.zeros_like(primals[0]) if tangents[0] is None else tangents[0]
        return again(op, rows, tangent, *primals[1:])

    return cast(mx.array, folded(*operands))
