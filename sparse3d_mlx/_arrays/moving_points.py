"""Derivatives in the points at which features are read, at no cost unless they are taken.

MLX calls no rule off the path to a differentiated array, so each operand has its own function.
"""

import copy
from collections.abc import Callable, Sequence
from typing import cast

import mlx.core as mx


def moving_points(
    change: Callable[[mx.array, mx.array], mx.array],
    shape: Sequence[int],
    shift: mx.array,
    feats: mx.array,
) -> mx.array:
    """Zeros, with the derivatives of `change(shift, feats)`. See `Framework.with_derivatives`."""
    feats = copy.copy(feats)  # The caller may assign to its array before a rule runs.

    def zeros(_: mx.array) -> mx.array:
        return mx.broadcast_to(mx.zeros((), feats.dtype), shape)

    def moved(shift: mx.array) -> mx.array:
        return change(shift, feats)

    def transposed(shift: mx.array, grad: mx.array) -> mx.array:
        return mx.vjp(lambda feats: change(shift, feats), [mx.zeros_like(feats)], [grad])[1][0]

    by_shift, by_feats = mx.custom_function(zeros), mx.custom_function(zeros)
    by_shift.vjp(lambda shift, grad, _: mx.vjp(moved, [shift], [grad])[1][0])
    by_shift.jvp(lambda shift, tangent: mx.jvp(moved, [shift], [tangent])[1][0])
    # Derivatives in the features are zeros again, with derivatives in the points of their own.
    by_feats.vjp(lambda _, grad, __: moving_points(transposed, feats.shape, shift, grad))
    by_feats.jvp(lambda _, tangent: moving_points(change, shape, shift, tangent))
    return cast(mx.array, by_shift(shift)) + cast(mx.array, by_feats(feats))
