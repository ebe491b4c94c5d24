"""Reducing rows over a `RowMap`, differentiable to any order."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from sparse3d_shared._backends.row_reduce import (
    max_derivative,
    reduce_rows_portable,
    reduction_kernel,
)
from sparse3d_shared._geometry.row_maps import RowMap

from .._arrays.bridge import stored
from .._arrays.framework import TORCH
from .._backends import backend_for
from .._backends.portable import PORTABLE
from .._private import refuse_recorded_backward
from .products import needs_autograd


def reduce_rows(op: str, rows: RowMap, feats: torch.Tensor) -> torch.Tensor:
    """The "sum" or "max" of the (N, *C) features that each target of `rows` lists."""
    if not feats.is_floating_point() or feats.itemsize < 2:
        return reduce_rows_portable(TORCH, op, rows, feats)
    kernel = reduction_kernel(TORCH, PORTABLE if feats.is_meta else backend_for(feats))
    if feats.ndim == 2:
        return _reduce(kernel, op, rows, feats)
    flat = feats.reshape(feats.shape[0], math.prod(feats.shape[1:]))
    return _reduce(kernel, op, rows, flat).reshape(rows.target_count, *feats.shape[1:])


def pull_back_rows(op: str, rows: RowMap, feats: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    """The gradient of `reduce_rows` for floating-point features."""
    if op == "sum":
        return reduce_rows(op, rows.transposed(), grad)
    again = functools.partial(_reduce, reduction_kernel(TORCH, backend_for(feats)))
    flat = [each.reshape(len(each), math.prod(each.shape[1:])) for each in (feats, grad)]
    return max_derivative(TORCH, again, rows, flat[0], flat[1], backwards=True).view(feats.shape)


def _reduce(
    kernel: Callable[..., torch.Tensor], op: str, rows: RowMap, *operands: torch.Tensor
) -> torch.Tensor:
    if needs_autograd(*operands):
        return _ReduceRows.apply(kernel, op, rows, *operands)
    return kernel(op, rows, *map(stored, operands))


class _ReduceRows(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        kernel: Callable[..., torch.Tensor],
        op: str,
        rows: RowMap,
        *operands: torch.Tensor,
    ) -> torch.Tensor:
        ctx.kernel, ctx.op, ctx.rows = kernel, op, rows
        # Never the result, which the next layer may edit in place.
        ctx.save_for_backward(*(operands if op == "max" else operands[1:]))
        return kernel(op, rows, *map(stored, operands))

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refuse_recorded_backward()
        again, saved = functools.partial(_reduce, ctx.kernel), ctx.saved_tensors
        if ctx.op == "max":
            pulled = max_derivative(TORCH, again, ctx.rows, saved[0].detach(), grad, backwards=True)
            return None, None, None, pulled
        pulled = again(ctx.op, ctx.rows.transposed(), grad, *saved[::-1])
        return None, None, None, pulled, *(None for _ in saved)
