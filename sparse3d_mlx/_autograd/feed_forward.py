"""A residual MLP for inference, whose SiLU and sum are the last steps of the CPU's products.

On a CPU, MLX runs each elementwise operation on one thread, in a pass over memory of its own.
"""

from typing import cast

import mlx.core as mx

from sparse3d_shared._backends.fused_product import Epilogue, FrozenWeight, multiply_fused

from .._arrays.bridge import is_traced
from .._arrays.framework import MLX
from .normalisation import differentiable_like
from .products import backend_for_linear, each_row_alone, linear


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
    hidden = linear(feats, *parameters[:2])
    return [linear(hidden * mx.sigmoid(hidden), *parameters[2:]) + residual]
