"""SiLU and a residual sum as the last step of the CPU's products.

MLX's own run on one thread, and without Apple's Accelerate its sigmoid takes one value at a time.
"""

import sys
from typing import cast

import mlx.core as mx

from sparse3d_shared._backends.fused_product import Epilogue, FrozenWeight, multiply_fused
from sparse3d_shared._backends.optional import optional_cpu

from .._arrays.bridge import is_traced
from .._arrays.framework import MLX
from .._backends import cpu
from .normalisation import differentiable_like
from .products import backend_for_linear, each_row_alone, linear

_WORTH_A_KERNEL = 1 << 15  # An estimate of the values that repay a launch.


def fused_silu(feats: mx.array) -> mx.array:
    """SiLU of (N, C) features. Many are made the residual of a product whose input is zeros."""
    rows, channels = feats.shape
    is_suited = sys.platform != "darwin" and channels > 1 and feats.size >= _WORTH_A_KERNEL
    backend = optional_cpu(lambda: cpu.load(feats)) if is_suited else None
    if backend is None:
        return _silu(feats)

    def by_kernels(feats: mx.array) -> list[mx.array]:
        zeros = mx.zeros((rows, 1), feats.dtype)
        weight = FrozenWeight(mx.zeros((1, channels, 1, 1), feats.dtype), None)
        last = Epilogue(feats, "silu")
        return [multiply_fused(MLX, backend, (zeros,), weight, each_row_alone(rows), last)]

    return cast(mx.array, differentiable_like(by_kernels, lambda feats: [_silu(feats)])(feats)[0])


def fused_feed_forward(
    feats: mx.array, residual: mx.array, *parameters: mx.array
) -> mx.array | None:
    """`residual + second(silu(first(feats)))`, or None if no kernel suits.

    `parameters` are the first layer's weight and bias, then the second's. A derivative computes
    the result again, by the formula.
    """
    operands = feats, residual, *parameters
    if any(operand.dtype != feats.dtype for operand in operands):
        return None
    backend = backend_for_linear(feats, *parameters[:2])
    if backend is None or is_traced(*operands):
        return None
    rows = each_row_alone(len(feats))

    def product(feats: mx.array, weight: mx.array, bias: mx.array, last: Epilogue) -> mx.array:
        frozen = FrozenWeight(weight[None, :, None], bias)
        return multiply_fused(MLX, backend, (feats,), frozen, rows, last)

    def by_kernels(feats: mx.array, residual: mx.array, *parameters: mx.array) -> list[mx.array]:
        first, first_bias, second, second_bias = parameters
        hidden = product(feats, first, first_bias, Epilogue(activation="silu"))
        return [product(hidden, second, second_bias, Epilogue(residual))]

    return cast(mx.array, differentiable_like(by_kernels, _by_formula)(*operands)[0])


def _by_formula(feats: mx.array, residual: mx.array, *parameters: mx.array) -> list[mx.array]:
    return [linear(_silu(linear(feats, *parameters[:2])), *parameters[2:]) + residual]


def _silu(feats: mx.array) -> mx.array:
    return feats * mx.sigmoid(feats)
