"""The derivatives of a backend's two products, which are the same two products again.

Given differentiable forms of the products over one table, these are right to any order.
"""

from collections.abc import Sequence
from typing import Protocol

from .._core.framework import Array


class Multiply(Protocol):
    def __call__(self, feats: Array, weight: Array, backwards: bool, /) -> Array:
        """Gather-multiply with no bias, from the table's sources to its targets or back."""


class WeightGradient(Protocol):
    def __call__(self, target_feats: Array, source_feats: Array, /) -> Array: ...


def pull_back_product(
    multiply: Multiply,
    weight_gradient: WeightGradient,
    feats: Array,
    weight: Array,
    backwards: bool,
    grad: Array,
    needed: Sequence[bool] = (True, True),
) -> list[Array]:
    """The gradients of `multiply`'s features and weight, or None where not needed."""
    grads = [None, None]
    if needed[0]:
        grads[0] = multiply(grad, weight.swapaxes(1, 3), not backwards)
    if needed[1] and backwards:  # The same sum over the same pairs, with no transposed table.
        grads[1] = weight_gradient(feats, grad).swapaxes(1, 3)
    elif needed[1]:
        grads[1] = weight_gradient(grad, feats)
    return grads


def pull_back_weight_gradient(
    multiply: Multiply,
    target_feats: Array,
    source_feats: Array,
    grad: Array,
    needed: Sequence[bool] = (True, True),
) -> list[Array]:
    """The gradients of the weight gradient's two operands, or None where not needed."""
    return [
        multiply(source_feats, grad, False) if needed[0] else None,
        multiply(target_feats, grad.swapaxes(1, 3), True) if needed[1] else None,
    ]
