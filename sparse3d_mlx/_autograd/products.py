"""A backend's two products as functions that are differentiable to any order.

Both forward and reverse rules are given: MLX would take a missing one through host code, as zero.
"""

import copy
import functools
import sys
from collections.abc import Callable, Sequence
from typing import cast

import mlx.core as mx
import numpy as np

from sparse3d_shared._backends.choice import Backend
from sparse3d_shared._backends.derivatives import (
    Multiply,
    pull_back_product,
    pull_back_weight_gradient,
)
from sparse3d_shared._backends.map_product import multiply_over, weight_gradient_over
from sparse3d_shared._backends.optional import optional_cpu
from sparse3d_shared._core.plan_ops import HOST
from sparse3d_shared._geometry.neighbours import NeighbourMap, NeighbourTable

from .._arrays.framework import MLX, on_cpu
from .._backends import cpu
from .._backends.portable import outer_sums
from .as_needed import Operand, depending_on

_Product = Callable[[mx.array, mx.array], mx.array]

# Estimates, in multiplications: what repays a rule for each operand, and a linear layer's launch.
_WORTH_SPARING = 1 << 26
_WORTH_A_KERNEL = 1 << 21


def gather_multiply(
    feats: mx.array,
    weight: mx.array,
    bias: mx.array | None,
    neighbours: NeighbourMap,
    backend: Backend,
) -> mx.array:
    """Convolve (N, C_in) features over a map with a (G, C_out / G, K, C_in / G) weight."""
    is_eager = backend.name == "cpu" and len(feats) * weight.size >= _WORTH_SPARING
    return (_sparing_product if is_eager else _product)(feats, weight, bias, neighbours, backend)


def _sparing_product(
    feats: mx.array,
    weight: mx.array,
    bias: mx.array | None,
    neighbours: NeighbourMap,
    backend: Backend,
) -> mx.array:
    """It runs no kernel for the gradient of a network's input, or of a frozen weight."""
    # No later assignment reaches these aliases. `mx.array` would copy the values too.
    feats, weight = copy.copy(feats), copy.copy(weight)
    out = multiply_over(MLX, backend, feats, weight, bias, neighbours)
    shape = out.shape
    unbiased = functools.partial(_product, bias=None, neighbours=neighbours, backend=backend)
    grads = functools.partial(_pull_back, feats, weight, neighbours, backend)
    operands = [
        Operand(feats, lambda grad: grads(grad, (True, False))[0], lambda t: unbiased(t, weight)),
        Operand(weight, lambda grad: grads(grad, (False, True))[1], lambda t: unbiased(feats, t)),
    ]
    if bias is not None:
        operands.append(Operand(bias, _column_sums, lambda t: mx.broadcast_to(t, shape)))
    return depending_on(out, operands)


def _product(
    feats: mx.array,
    weight: mx.array,
    bias: mx.array | None,
    neighbours: NeighbourMap,
    backend: Backend,
) -> mx.array:
    def unbiased(feats: mx.array, weight: mx.array) -> mx.array:
        return _product(feats, weight, None, neighbours, backend)

    @mx.custom_function
    def product(feats: mx.array, weight: mx.array, bias: mx.array | None = None) -> mx.array:
        return multiply_over(MLX, backend, feats, weight, bias, neighbours)

    @product.vjp
    def pull_back(primals: Sequence[mx.array], grad: mx.array, _: mx.array) -> list[mx.array]:
        feats, weight, *bias = primals
        grads = _pull_back(feats, weight, neighbours, backend, grad, (True, True))
        return [*grads, *(_column_sums(grad) for _ in bias)]

    @product.jvp
    def push_forward(primals: Sequence[mx.array], tangents: Sequence[mx.array | None]) -> mx.array:
        tangent = _product_rule(unbiased, primals, tangents)
        return tangent if len(tangents) < 3 or tangents[2] is None else tangent + tangents[2]

    @product.vmap
    def over_batch(primals: Sequence[mx.array], axes: Sequence[int | None]) -> tuple[mx.array, int]:
        def one(feats: mx.array, weight: mx.array, bias: mx.array | None = None) -> mx.array:
            return _product(feats, weight, bias, neighbours, backend)

        return each_in_turn(one, primals, axes)

    return cast(mx.array, product(feats, weight) if bias is None else product(feats, weight, bias))


def linear(feats: mx.array, weight: mx.array, bias: mx.array | None) -> mx.array:
    """`feats @ weight.T + bias`, with the parameters' gradients summed over rows in blocks."""

    def plain(feats: mx.array, weight: mx.array, bias: mx.array | None = None) -> mx.array:
        return feats @ weight.T if bias is None else mx.addmm(bias, feats, weight.T)

    if feats.size == 0 or weight.size == 0 or not MLX.is_floating(feats):
        return plain(feats, weight, bias)
    if (backend := backend_for_linear(feats, weight, bias)) is not None:
        rows, (outputs, inputs) = feats.reshape(-1, feats.shape[-1]), weight.shape
        grouped = weight.reshape(1, outputs, 1, inputs)
        out = gather_multiply(rows, grouped, bias, each_row_alone(len(rows)), backend)
        return out.reshape(*feats.shape[:-1], outputs)
    product = mx.custom_function(plain)

    @product.vjp
    def pull_back(primals: Sequence[mx.array], grad: mx.array, _: mx.array) -> list[mx.array]:
        feats, weight, *bias = primals
        outputs, inputs = (side.reshape(-1, side.shape[-1]) for side in (grad, feats))
        if on_cpu():
            sums = outer_sums(MLX.widened(outputs), MLX.widened(inputs), 1).squeeze(0)
        else:
            sums = outputs.T @ inputs
        grads = [grad @ weight, sums, *(_column_sums(outputs) for _ in bias)]
        return [each.astype(primal.dtype) for each, primal in zip(grads, primals, strict=True)]

    return cast(mx.array, product(feats, weight) if bias is None else product(feats, weight, bias))


def each_row_alone(rows: int) -> NeighbourMap:
    """The map over which a convolution is a linear layer."""
    itself = np.arange(rows, dtype=np.int32)[:, None]
    return NeighbourMap(NeighbourTable(HOST, itself, rows, symmetric=True))


def backend_for_linear(feats: mx.array, weight: mx.array, bias: mx.array | None) -> Backend | None:
    """Without Apple's Accelerate, MLX multiplies matrices far slower than a convolution's tiles."""
    is_suited = (
        sys.platform != "darwin"
        and weight.ndim == 2
        and feats.size * len(weight) >= _WORTH_A_KERNEL
        and (weight.dtype, weight.shape[1:]) == (feats.dtype, feats.shape[-1:])
        and (bias is None or (bias.dtype, bias.shape) == (feats.dtype, weight.shape[:1]))
    )
    return optional_cpu(lambda: cpu.load(feats, weight, bias)) if is_suited else None


def _pull_back(
    feats: mx.array,
    weight: mx.array,
    neighbours: NeighbourMap,
    backend: Backend,
    grad: mx.array,
    needed: Sequence[bool],
) -> list[mx.array]:
    table = neighbours.table
    weight_gradient = functools.partial(_weight_gradient, table, backend, weight.shape[0])
    products = _multiply_over(table, backend), weight_gradient
    return pull_back_product(*products, feats, weight, neighbours.backwards, grad, needed)


def _multiply_over(table: NeighbourTable, backend: Backend) -> Multiply:
    return lambda feats, weight, backwards: _product(
        feats, weight, None, NeighbourMap(table, backwards), backend
    )


def _weight_gradient(
    table: NeighbourTable, backend: Backend, groups: int, outputs: mx.array, inputs: mx.array
) -> mx.array:
    again = functools.partial(_weight_gradient, table, backend, groups)

    @mx.custom_function
    def product(outputs: mx.array, inputs: mx.array) -> mx.array:
        return weight_gradient_over(MLX, backend, outputs, inputs, table, groups)

    @product.vjp
    def pull_back(primals: Sequence[mx.array], grad: mx.array, _: mx.array) -> list[mx.array]:
        outputs, inputs = primals
        return pull_back_weight_gradient(_multiply_over(table, backend), outputs, inputs, grad)

    @product.jvp
    def push_forward(primals: Sequence[mx.array], tangents: Sequence[mx.array | None]) -> mx.array:
        return _product_rule(again, primals, tangents)

    @product.vmap
    def over_batch(primals: Sequence[mx.array], axes: Sequence[int | None]) -> tuple[mx.array, int]:
        return each_in_turn(again, primals, axes)

    return cast(mx.array, product(outputs, inputs))


def each_in_turn(
    product: Callable[..., mx.array], primals: Sequence[mx.array], axes: Sequence[int | None]
) -> tuple[mx.array, int]:
    """The `vmap` rule. MLX cannot batch `mx.depends`, which bounds a product's memory."""
    operands = list(zip(primals, axes, strict=True))
    count = next(array.shape[axis] for array, axis in operands if axis is not None)
    results = [
        product(*(array if axis is None else mx.take(array, n, axis) for array, axis in operands))
        for n in range(count)
    ]
    return mx.stack(results), 0


def _product_rule(
    product: _Product, primals: Sequence[mx.array], tangents: Sequence[mx.array | None]
) -> mx.array:
    left, right = primals[:2]
    left_tangent, right_tangent = tangents[:2]
    if right_tangent is None:
        return product(mx.zeros_like(left) if left_tangent is None else left_tangent, right)
    tangent = product(left, right_tangent)
    return tangent if left_tangent is None else tangent + product(left_tangent, right)


def _column_sums(grad: mx.array) -> mx.array:
    return MLX.reduce("sum", MLX.widened(grad), (0,)).astype(grad.dtype)
